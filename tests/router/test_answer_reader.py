from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.router.chat.reader import AnswerReader

TRICKY = '{"a": "}\\"</tool_call>", "b": {"c": [1]}}'
F, G = [("call", "f"), ("arguments", TRICKY)], [("call", "g"), ("arguments", "{}")]
F_JSON, G_JSON = f'{{"name": "f", "arguments": {TRICKY}}}', '{"name": "g", "arguments": {}}'


def read(style, pieces, **settings):
    reader, joined = AnswerReader(style, ["f", "g"], **settings), []
    for number, piece in enumerate(pieces, 1):
        for kind, text in reader.feed(piece, is_last=number == len(pieces)):
            if joined and joined[-1][0] == kind != "call":
                text = joined.pop()[1] + text
            joined.append((kind, text))
    return joined


@pytest.mark.parametrize(
    ("style", "text", "expected"),
    [
        (None, " <b>Hi</b> \n", None),
        (None, "a <think>b</think>", None),
        (None, "<thin", None),
        (None, f"<tool_call>{G_JSON}</tool_call>", None),
        (None, "<think>\nHm <\n</think>\n\nYes ", [("reasoning", "Hm <"), ("content", "Yes ")]),
        (None, "[THINK]cut short", [("reasoning", "cut short")]),
        (None, "<think>\n\n</think>\n\nYes", [("content", "Yes")]),
        ("hermes", "Use <tool_call> tags, <tool", None),
        ("hermes", '<tool_call>[{"broken": }]</tool_call>', None),
        ("hermes", '<tool_call>{"name": 5}</tool_call>', None),
        (
            "hermes",
            f"Wait.\n<tool_call>\n{F_JSON}\n</tool_call>\n<tool_call>\n{G_JSON}\n</tool_call>\n",
            [("content", "Wait."), *F, *G],
        ),
        (
            "hermes",
            f"<think><tool_call>?</think><tool_call>[{F_JSON}, {G_JSON}]</tool_call>",
            [("reasoning", "<tool_call>?"), *F, *G],
        ),
        ("hermes", f'<tool_call>{{"arguments": {TRICKY}, "name": "f"}}</tool_call>', F),
        ("hermes", '<tool_call>{"name": "g", "arguments": "{}"}</tool_call>', G),
        ("hermes", '<tool_call>{"name": "g"}', G),
        ("hermes", '<tool_call>{"name": "g", "arguments": {"a', [G[0], ("arguments", '{"a')]),
        ("llama3", f'{{"name": "f", "parameters": {TRICKY}}}; {G_JSON}', F + G),
        ("llama3", '<|python_tag|>{"type": "function", "name": "g", "parameters": {}}', G),
        ("llama3", '{"name": "Ada", "parameters": {}}', None),
        ("llama3", ' [{"answer": 1}]', None),
        ("llama3", f"Like so: {G_JSON}", None),
        ("mistral", f'[TOOL_CALLS] [{F_JSON[:-1]}, "id": "abcdefghi"}}, {G_JSON}]', F + G),
        ("mistral-args", f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]abc[ARGS]{{}}", F + G),
        ("mistral-args", "[TOOL_CALLS] is a token {}", None),
    ],
)
def test_an_answer_is_split_the_same_wherever_it_is_cut(style, text, expected):
    cuts = ([text[:cut], text[cut:]] for cut in range(len(text) + 1))
    for pieces in (list(text), *cuts):
        assert read(style, pieces) == (expected or [("content", text)])


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[ARGS]", "f"),
    *(F_JSON, G_JSON, '{"name": "f", "arguments": ', *'{}[]",;\\ \n<'),
]


@given(
    st.sampled_from([None, "hermes", "llama3", "mistral", "mistral-args"]),
    st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    st.lists(st.integers(0, 200)),
)
def test_so_is_any_jumble_of_markers(style, text, cuts):
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert read(style, pieces) == read(style, [text])


def test_reasoning_that_the_prompt_opened():
    spans = read(None, ["Hm</thi", "nk>Yes"], open_reasoning="</think>")
    assert spans == [("reasoning", "Hm"), ("content", "Yes")]


def test_arguments_are_passed_on_before_they_are_complete():
    spans = AnswerReader("hermes").feed('<tool_call>{"name": "f", "arguments": {"a": ', False)
    assert spans == [("call", "f"), ("arguments", '{"a": ')]
