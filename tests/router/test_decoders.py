import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom import InvalidRequest
from tokenloom.router.detokenizer.decoders import (
    Held,
    SequenceDecoder,
    SequenceEnded,
    Stopped,
    StoppedWithText,
    Stops,
    StopSequenceDecoder,
    Text,
)

FINISH = object()


def run(pieces, hidden=(), visible=()):
    """`<eos>` is a hidden stop id and `<end>` a visible one."""
    data = [p.encode() if isinstance(p, str) else p for p in pieces]
    stops = Stops(
        hidden_ids=frozenset(i for i, piece in enumerate(pieces) if piece == "<eos>"),
        visible_ids=frozenset(i for i, piece in enumerate(pieces) if piece == "<end>"),
        hidden_strings=tuple(hidden),
        visible_strings=tuple(visible),
    )
    decoder = StopSequenceDecoder(SequenceDecoder(data), stops)
    outputs = []
    for token, piece in enumerate(pieces):
        outputs.append(decoder.finish() if piece is FINISH else decoder.append(token))
        if isinstance(outputs[-1], Stopped | StoppedWithText):
            break
    return outputs, decoder


@pytest.mark.parametrize(
    ("hidden", "visible", "pieces", "expected"),
    [
        (["STOP"], [], ["Hi", "!"], [Text("Hi"), Text("!")]),
        (["STOP"], [], ["ST", "OP"], [Held(), Stopped()]),
        (["STOP"], [], ["aST", "OP"], [Text("a"), Stopped()]),
        (["STOP"], [], ["ST", "OPx"], [Held(), Stopped()]),
        (["STOP"], [], ["aSTOPb"], [StoppedWithText("a")]),
        (["STOP"], [], ["ST", "AR"], [Held(), Text("STAR")]),
        (["aab"], [], list("aaab"), [Held(), Held(), Text("a"), Stopped()]),
        (["abc", "ab"], [], ["ab"], [Stopped()]),
        (["STOP"], [], ["ST", "<eos>"], [Held(), StoppedWithText("ST")]),
        (["STOP"], [], ["ST", "<end>"], [Held(), StoppedWithText("ST<end>")]),
        (["STOP"], [], ["ST", FINISH], [Held(), "ST"]),
        ([], ["END"], ["aE", "NDb"], [Text("a"), StoppedWithText("END")]),
        ([], [], [b"\xe2\x82", b"\xac"], [Held(), Text("€")]),
        ([], [], [b"\xffa"], [Text("\ufffda")]),
        ([], [], [b"\xe2\x82", FINISH], [Held(), "\ufffd"]),
        (["abcd", "bc"], [], ["abcd"], [StoppedWithText("a")]),
        ([], [], [b"\xe2\x82", "<eos>"], [Held(), StoppedWithText("\ufffd")]),
        ([], [], [b" \xe2\x82", b"\xac", ""], [Text(" "), Text("€"), Held()]),
        (["b"], ["ab"], ["xab"], [StoppedWithText("xa")]),
        (["b", "ab"], [], ["xab"], [StoppedWithText("x")]),
    ],
)
def test_cases(hidden, visible, pieces, expected):
    assert run(pieces, hidden, visible)[0] == expected


def test_an_id_that_is_both_hidden_and_visible_is_hidden():
    both = frozenset([0])
    decoder = StopSequenceDecoder(SequenceDecoder([b"x"]), Stops(hidden_ids=both, visible_ids=both))
    assert (decoder.append(0), decoder.matched) == (Stopped(), 0)


@pytest.mark.parametrize("pieces", [["STOP"], ["<eos>"], ["<end>"], ["a", FINISH]])
def test_append_after_the_end_raises(pieces):
    _, decoder = run(pieces, ["STOP"])
    with pytest.raises(SequenceEnded):
        decoder.append(0)


@pytest.mark.parametrize("strings", [("",), ("x" * 257,), tuple(map(str, range(33)))])
def test_stop_strings_are_bounded(strings):
    with pytest.raises(InvalidRequest):
        Stops(hidden_strings=strings)


def test_only_the_first_space_is_a_dummy():
    decoder = SequenceDecoder([b"", b" a"], strip_space=True)
    assert [decoder.append(token) for token in (0, 1, 1)] == [Held(), Text("a"), Text(" a")]


def cut_at_first_stop(text, hidden, visible):
    for end in range(1, len(text) + 1):
        for strings in (hidden, visible):
            if matches := [s for s in strings if text[:end].endswith(s)]:
                longest = max(matches, key=len)
                return text[: end - len(longest) * (strings is hidden)], longest
    return text, None


stop_lists = st.lists(st.text("ab€🙂", min_size=1, max_size=4), max_size=3)
fragments = st.sampled_from(
    [*(c.encode() for c in "aab€🙂"), b"\xe2", b"\x82", b"\xff", b"\xf0\x9f"]
)


@settings(max_examples=500)
@given(st.lists(fragments, max_size=25), stop_lists, stop_lists, st.data())
def test_any_split_gives_the_whole_text_cut_at_the_first_stop(parts, hidden, visible, data):
    whole = b"".join(parts)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=30)))
    pieces = [whole[a:b] for a, b in zip([0, *cuts], [*cuts, len(whole)], strict=True)]
    outputs, decoder = run([*pieces, FINISH], hidden, visible)
    text = "".join(o if isinstance(o, str) else getattr(o, "text", "") for o in outputs)
    expected = cut_at_first_stop(whole.decode(errors="replace"), hidden, visible)
    assert (text, decoder.matched) == expected
    assert all(o.text for o in outputs if hasattr(o, "text"))


def test_what_is_held_never_outgrows_a_stop_string():
    outputs, _ = run(["a"] * 1000 + [FINISH], ["aaab"])
    assert outputs == [Held()] * 3 + [Text("a")] * 997 + ["aaa"]
