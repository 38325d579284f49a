"""Functions whose arguments are short whatever a model makes of them."""


def tool(name, strict=None, **properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    function = {"name": name, "description": f"Finds the {name}.", "strict": strict}
    function |= {"parameters": schema | {"required": list(properties)}}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


CITIES = ["Paris", 'São "}" Paulo']
WEATHER = tool("weather", city={"enum": CITIES})
CLOCK = tool("clock")
TOOLS = [WEATHER, CLOCK]
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    QUESTION,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {
                "id": "call_0123456789abcdef",
                "type": "function",
                "function": {"name": "weather", "arguments": '{"city": "Paris"}'},
            }
        ],
    },
    {"role": "tool", "tool_call_id": "call_0123456789abcdef", "content": "Sunny and mild"},
]
