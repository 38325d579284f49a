"""Which template and which format a model's chats get."""

import copy
import json
import random
from typing import get_args

import pytest
from msgspec import structs

from tests.chat.samples import QUESTION, TOOLS, assistant, random_call
from tests.support.chat_templates import ENDS, Served, calls_of
from tokenloom import InvalidRequest
from tokenloom.models.template_program import TemplateProgram
from tokenloom.protocol.chat_format import FormatName
from tokenloom.protocol.client_wire import ChatPrompt
from tokenloom.router.chat.formats import NAMED
from tokenloom.router.chat.reader import AnswerReader
from tokenloom.router.chat.writer import write_calls
from tokenloom.router.tokenizer.encoder import PromptEncoder
from tokenloom.router.tokenizer.messages import normalise
from tokenloom.router.tokenizer.template import ChatTemplate

# A template that writes each of the named formats. Granite's asks for it and never writes it.
WRITERS = {
    "hermes": "Qwen-Qwen2.5-7B-Instruct",
    "llama3": "meta-llama-Llama-3.1-8B-Instruct",
    "mistral": "mistralai-Mistral-Nemo-Instruct-2407",
    "mistral-args": "Mistral-Small-3.2-24B-Instruct-2506",
    "qwen-coder": "Qwen3.5-4B",
    "glm": "GLM-4.6",
    "gemma": "google-gemma-4-31B-it",
    "deepseek": "deepseek-ai-DeepSeek-V3.1",
    "kimi": "Kimi-K2-Thinking",
    "lfm": "LFM2.5-8B-A1B",
    "harmony": "openai-gpt-oss-120b",
}
CALL = assistant(calls=[("tide", {"harbour": "Brest"})])
HISTORY = [QUESTION, CALL, {"role": "tool", "tool_call_id": "call_0", "content": "High"}]
ECHO = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


def test_each_named_format_reads_its_familys_template(sources):
    assert NAMED.keys() == set(get_args(FormatName)) == {*WRITERS, "granite"}
    for name, template in WRITERS.items():
        choice = ChatTemplate(TemplateProgram(sources[template]), ENDS, name).choice
        assert (choice.origin, choice.writes_calls) == ("flag", True), name


def test_every_format_reads_what_we_write_in_it(serve):
    rng, schemas = (
        random.Random(0),
        {t["function"]["name"]: t["function"]["parameters"] for t in TOOLS},
    )
    for chat_format in {*NAMED.values(), *(each.template.format for each in serve().values())}:
        for name, arguments in (random_call(rng) for _ in range(5)):
            text = write_calls(
                chat_format.calls, [{"function": {"name": name, "arguments": arguments}}]
            )
            called, *parts = AnswerReader(chat_format, schemas).feed(text, is_last=True)
            assert (called.text, json.loads("".join(p.text for p in parts))) == (name, arguments), (
                text
            )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("LFM2-8B-A1B", '<|tool_call_start|>[tide(harbour="Brest")]<|tool_call_end|>'),
        ("LFM2.5-Instruct", '<|tool_call_start|>[tide(harbour="Brest")]<|tool_call_end|>'),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            '<|tool_call|>[{"name": "tide", "arguments": {"harbour": "Brest"}}]',
        ),
    ],
)
def test_a_template_that_only_asks_for_calls_gets_them_read_and_written(serve, name, text):
    served = serve()[name]
    reply = served.reply(*served.plan([QUESTION], tools=TOOLS), served.tokens(text))
    assert calls_of(reply) == [("tide", {"harbour": "Brest"})]
    assert text in served.prompt(HISTORY, tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ibm-granite-granite-3.3-2B-Instruct", "<think>Hm.</think><response>Yes.</response>"),
        ("Apertus-8B-Instruct", "<|inner_prefix|>Hm.<|inner_suffix|>Yes."),
        ("HuggingFaceTB-SmolLM3-3B", "<think>\nHm.\n</think>\nYes."),
        ("google-gemma-4-31B-it", "<|channel>thought\nHm.<channel|>Yes."),
        (
            "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
            "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Yes.<|END_RESPONSE|>",
        ),
        (
            "unsloth-Apriel-1.5",
            "Here are my reasoning steps:\nHm.\n[BEGIN FINAL RESPONSE]\nYes.\n[END FINAL RESPONSE]",
        ),
        ("IFM-K2-Horizon", "Hm.</ifm|think_fast>Yes."),
    ],
)
def test_reasoning_that_a_template_never_writes_is_read_too(serve, name, text):
    served = serve()[name]
    reply = served.reply(*served.plan([QUESTION], reasoning_effort="medium"), served.tokens(text))
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")


def test_a_budget_gets_the_markers_that_a_worker_would_not_know(serve):
    def markers(name):
        return serve()[name].plan([QUESTION], thinking_budget=5)[1].thinking_markers

    assert markers("Qwen3.5-4B") is None
    assert markers("openai-gpt-oss-120b") == ("<|channel|>analysis<|message|>", "<|end|>")


def test_a_named_format_or_an_old_client_overrides_the_templates_own(serve):
    served, prompt = serve()["Qwen3-Coder"], ChatPrompt(HISTORY, TOOLS, reads_any_format=True)
    old = structs.replace(prompt, reads_any_format=False)
    for given, name, call in [
        (prompt, None, "<function=tide>"),
        (prompt, "glm", "<tool_call>tide<arg_key>"),
        (old, None, '<tool_call>\n{"name": "tide"'),
    ]:
        ids, chat_format, *_ = served.encoder.encode_chat(given, served.source, name)
        text = served.model.decode(ids)
        assert (
            call in text and "Gives the tide." in text and ("<function=" in text) == ("=" in call)
        )
        assert call.partition("tide")[0] in chat_format.calls.heads[0]


@pytest.mark.parametrize(
    ("own", "for_tools", "plain", "with_tools", "problem"),
    [
        (None, None, "<|im_start|>user\nWhat", "<|im_start|>user\nWhat", "no chat template"),
        ("chatml", None, "<|im_start|>user\nWhat", "<|im_start|>user\nWhat", ""),
        ("mistral-v7-tekken", None, "[INST]What", "[INST]What", ""),
        (ECHO, f"tooled{ECHO}", "<user>What", "tooled<system>", ""),
        (None, f"tooled{ECHO}", "tooled<user>What", "tooled<system>", ""),
        ("chatml", f"tooled{ECHO}", "tooled<user>What", "tooled<system>", ""),
        (ECHO, "{% broken", "<user>What", "<user>What", "tool_use template is not used"),
        (
            "{% for m in messages %}{{ m.content[0].text }}!{% endfor %}",
            None,
            "Asked!",
            "Asked!",
            "",
        ),
    ],
)
def test_whatever_a_file_has_for_a_template_works(
    vocabularies, own, for_tools, plain, with_tools, problem
):
    tokenizer = copy.copy(vocabularies("gpt-2", "CONTROL"))
    tokenizer.chat_template, tokenizer.tool_template = own, for_tools
    served = Served(own, tokenizer)
    assert plain in (text := served.prompt([QUESTION])) and ("tooled" in text) == (
        "tooled" in plain
    )
    assert with_tools in served.prompt([QUESTION], tools=TOOLS)
    assert problem in (said := served.encoder.own_template_problem()) and bool(said) == bool(
        problem
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for m in messages %}", "line 1 is not valid Jinja"),
        ("{{ raise_exception('never') }}", "never"),
        ("{{ messages.__class__.__mro__() }}", "unsafe"),
        ("{{ .System }} {{ .Prompt }}", "not valid Jinja"),
        ("USER: {prompt} ASSISTANT:", "leaves out the user's message"),
        ("no-such-name", "not the name of one of llama.cpp's templates"),
    ],
)
def test_a_template_that_cannot_work_says_why_and_gives_no_prompt(vocabularies, source, cause):
    tokenizer = copy.copy(vocabularies("gpt-2", "CONTROL"))
    tokenizer.chat_template = source
    encoder = PromptEncoder(tokenizer)
    assert cause in encoder.own_template_problem()
    with pytest.raises(InvalidRequest, match=r"cannot work: .*--chat-template"):
        encoder.encode_chat(ChatPrompt([QUESTION]))


def test_translategemma_takes_its_languages_as_arguments(serve):
    languages = {"source_lang_code": "fr", "target_lang_code": "de"}
    prompt = serve()["google-translategemma-4b-it"].prompt([QUESTION], template_args=languages)
    assert "French (fr) to German (de)" in prompt


def test_arguments_reach_the_template_and_cannot_replace_ours(serve):
    qwen = serve()["Qwen-Qwen3-0.6B"]
    assert qwen.prompt([QUESTION], reasoning_effort="none").endswith("</think>\n\n")
    with pytest.raises(InvalidRequest, match="bos_token"):
        qwen.prompt([QUESTION], template_args={"bos_token": ""})


def test_reasoning_that_a_client_sends_back_inside_the_text_is_treated_as_reasoning(serve):
    served = serve()["Qwen-Qwen3-0.6B"]
    inline, apart = assistant("<think>\nHm.\n</think>\n\nYes."), assistant("Yes.", "Hm.")
    assert served.encode([QUESTION, inline, QUESTION]) == served.encode([QUESTION, apart, QUESTION])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mistralai-Mistral-Nemo-Instruct-2407", "Looking.\n[TOOL_CALLS]["),
        ("Mistral-Small-3.2-24B-Instruct-2506", "Looking.\n[TOOL_CALLS]tide[CALL_ID]"),
        ("meta-llama-Llama-3.1-8B-Instruct", 'Looking.\n{"name": "tide", '),
    ],
)
def test_text_that_a_template_would_drop_goes_before_its_calls(serve, name, expected):
    history = [QUESTION, CALL | {"content": "Looking."}, HISTORY[-1]]
    prompt = serve()[name].prompt(history, tools=TOOLS)
    assert expected in prompt and "<tool_response>" not in prompt


def test_results_are_put_in_the_order_of_their_calls_and_get_their_names():
    calls = assistant(calls=[("tide", {}), ("time", {}), ("wind", {})])
    results = [{"role": "tool", "tool_call_id": i, "content": i} for i in ("call_2", "?", "call_0")]
    paired = [(m["name"], m["content"]) for m in normalise([calls, *results])[1:]]
    assert paired == [("tide", "call_0"), ("time", "?"), ("wind", "call_2")]
