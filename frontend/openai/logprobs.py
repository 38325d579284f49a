"""Logprobs in the two layouts that OpenAI has."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from tokenloom import ModelInfo
from tokenloom.frontend.openai.api_request import Part
from tokenloom.frontend.openai.bodies import Json

_LOWEST = -9999.0  # JSON has no infinity


class Scored(NamedTuple):
    """A token, its logprob, and the likeliest tokens at its position with theirs."""

    token: int
    logprob: float | None  # the first of a prompt has none
    top: list[tuple[int, float]]


def of_answer(part: Part) -> list[Scored]:
    """Returns the scores of a part's generated tokens."""
    return list(_scored(part.token_ids, part.output_token_logprobs or [], part.output_top_logprobs))


def of_prompt(part: Part) -> list[Scored]:
    """Returns the scores of the prompt's tokens, if this part has them."""
    values, ids = part.input_token_logprobs or ([], [])
    return list(_scored(ids, values, part.input_top_logprobs))


def strip(part: Part) -> None:
    """Lets go of a part's logprobs, once they have been laid out."""
    part.output_token_logprobs = part.output_top_logprobs = None
    part.input_token_logprobs = part.input_top_logprobs = None


def chat_layout(rows: list[Scored], model: ModelInfo) -> list[Json]:
    """Lays scores out as the `content` of a chat completion's `logprobs`."""

    def entry(token: int, logprob: float | None) -> Json:
        piece = model.pieces[token]
        return {"token": _spelling(piece), "logprob": logprob, "bytes": list(piece)}

    return [
        {**entry(row.token, row.logprob), "top_logprobs": [entry(*each) for each in row.top]}
        for row in rows
    ]


def text_layout(rows: list[Scored], offsets: list[int], model: ModelInfo) -> Json:
    """Lays scores out as a text completion's `logprobs`."""

    def top(row: Scored) -> dict[str, float] | None:
        if row.logprob is None:
            return None
        entries: dict[str, float] = {}
        for token, logprob in (*row.top, (row.token, row.logprob)):
            entries.setdefault(_spelling(model.pieces[token]), logprob)
        return entries

    return {
        "tokens": [_spelling(model.pieces[row.token]) for row in rows],
        "token_logprobs": [row.logprob for row in rows],
        "top_logprobs": list(map(top, rows)),
        "text_offset": offsets,
    }


def _scored(
    ids: list[int],
    values: Sequence[float | None],
    top: tuple[Sequence[list[float] | None], Sequence[list[int] | None]] | None,
) -> Iterator[Scored]:
    for token, value, top_values, top_ids in zip_longest(ids, values, *(top or ((), ()))):
        likeliest = zip(top_ids or (), top_values or (), strict=False)
        yield Scored(
            token,
            None if value is None else max(value, _LOWEST),
            [(other, max(logprob, _LOWEST)) for other, logprob in likeliest],
        )


def _spelling(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
