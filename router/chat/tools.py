"""The tools of a chat, in the shape that chat templates take them, and the choice among them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import Chat, ChatPrompt
from tokenloom.protocol.errors import InvalidRequest, one_line


class Function(Struct):
    """A function that the model may call. With `strict`, its arguments follow `parameters`."""

    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,128}\Z")]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    """An entry of `tools`, or the `tool_choice` that names one."""

    function: Function
    type: Literal["function"] = "function"


_Tools = Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)]


def make_chat(prompt: ChatPrompt, tool_choice: Any, may_call_several: bool) -> Chat:
    """Checks the tools and the choice among them, and joins them to the prompt."""
    try:
        choice = msgspec.convert(tool_choice, Literal["none", "auto", "required"] | Tool)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"tool_choice is not valid: {one_line(str(error))}") from None
    only_tool = choice.function.name if isinstance(choice, Tool) else None
    chat = Chat(
        prompt, choice not in ("none", "auto"), only_tool, may_call_several and not only_tool
    )
    if not callable_functions(chat) or choice == "none":
        prompt.tools = None
    return chat


def callable_functions(chat: Chat) -> list[Function]:
    """Returns the functions that an answer may call. Raises `InvalidRequest`."""
    try:
        functions = [tool.function for tool in msgspec.convert(chat.prompt.tools or [], _Tools)]
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"tools is not valid: {one_line(str(error))}") from None
    by_name = {function.name: function for function in functions}
    if len(by_name) < len(functions):
        raise InvalidRequest("two tools have the same name; rename one")
    if chat.only_tool is not None:
        if chat.only_tool not in by_name:
            name = one_line(chat.only_tool)
            raise InvalidRequest(f"tool_choice names {name}, which is not in tools")
        return [by_name[chat.only_tool]]
    if chat.must_call and not functions:
        raise InvalidRequest('tool_choice is "required", so give some tools')
    return functions
