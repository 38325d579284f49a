"""The chat templates that models come with."""

import pytest

from tests.support.tools import HISTORY, QUESTION, TOOLS
from tokenloom import InvalidRequest
from tokenloom.router.chat.reader import AnswerReader, Part
from tokenloom.router.tokenizer.messages import normalise
from tokenloom.router.tokenizer.template import ChatTemplate
from tokenloom.router.tokenizer.tools import tool_format

# With the format of its calls, and what comes before the assistant's turn.
FAMILIES = {
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", "<|im_start|>assistant"),
    "Qwen-Qwen3-0.6B": ("hermes", "<|im_start|>assistant"),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", "<|im_start|>assistant"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", "assistant<|end_header_id|>"),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3", "assistant<|end_header_id|>"),
    "meta-llama-Llama-3.3-70B-Instruct": ("llama3", "assistant<|end_header_id|>"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", "[/INST]"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral-args", "[/INST]"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral-args", "[/INST]"),
    "google-gemma-2-2b-it": (None, "<start_of_turn>model"),
    "google-gemma-4-31B-it": (None, "<|turn>model"),
    "Qwen3-Coder": (None, "<|im_start|>assistant"),
}


def load(templates, name):
    return ChatTemplate((templates / f"{name}.jinja").read_text(), "<s>", "</s>")


@pytest.mark.parametrize("name", FAMILIES)
def test_we_read_a_call_as_the_template_writes_it(templates, name):
    template, (style, turn) = load(templates, name), FAMILIES[name]
    assert tool_format(template.source) == style
    text = template.render(normalise(HISTORY), TOOLS)
    assert "Finds the clock." in text and "Sunny and mild" in text
    written = text.split(turn)[1]
    spans = AnswerReader(style or "hermes", ["weather"]).feed(written, is_last=True)
    calls = [span for span in spans if span.kind != "content"]
    assert calls == [Part("call", "weather"), Part("arguments", '{"city": "Paris"}')]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_system_message_reaches_the_model(templates, name):
    text = load(templates, name).render(normalise([HISTORY[0], QUESTION]))
    assert text.index("Be brief.") < text.index(QUESTION["content"])


@pytest.mark.parametrize("name", ["google-gemma-2-2b-it", "mistralai-Mistral-Nemo-Instruct-2407"])
def test_a_templates_refusal_is_passed_on(templates, name):
    with pytest.raises(InvalidRequest, match="must alternate"):
        load(templates, name).render(normalise([QUESTION, QUESTION]))


def test_arguments_reach_the_template_and_cannot_replace_ours(templates):
    qwen = load(templates, "Qwen-Qwen3-0.6B")
    assert qwen.render([QUESTION], None, {"enable_thinking": False}).endswith("</think>\n\n")
    with pytest.raises(InvalidRequest, match="bos_token"):
        qwen.render([QUESTION], None, {"bos_token": ""})
