"""Constructed weights whose drafts are right only if every state is where it belongs.

A token below 56 is two dials, of 7 and of 8 marks, and the target turns each by one. A head never
looks at the token that it is to continue. It gets the first dial from its own KV cell three
positions back, and the second from the hidden state that it is handed.
"""

import numpy as np

from tests.support.tiny_models import HEADS, KV_HEADS, WIDTH, write_gguf

FIRST, SECOND, ONE, FIRST_ASIDE, SECOND_BEFORE = 0, 8, 16, 24, 40  # where each is in a state
_HEAD = WIDTH // HEADS


def orbit(length, start=0):
    return [n % 7 * 8 + n % 8 for n in range(start, start + length)]


def mtp_model(path):
    def edit(tensors):
        _clock(tensors)
        joined = tensors["blk.1.nextn.eh_proj.weight"]  # of the token, then the hidden state
        _turn(joined, FIRST_ASIDE, FIRST, 7, by=0)
        _turn(joined, ONE, ONE, 1, by=0)
        _turn(joined, SECOND, WIDTH + SECOND, 8, by=1)
        _fetch(tensors, 1, 0, lag=3, source=FIRST_ASIDE, target=FIRST, marks=7, by=3, neox=True)
        tensors["blk.1.attn_q_norm.weight"] *= 40

    return write_gguf(path, "mellum", edit=edit)


def eagle3_pair(folder, target_layers=(0, 1, 0)):
    def edit_target(tensors):
        _clock(tensors)  # and only the input of layer 1 tells of the token before
        _fetch(tensors, 0, 0, lag=1, source=SECOND, target=SECOND_BEFORE, marks=8, by=0)

    def edit_head(tensors):
        _clock(tensors)
        del tensors["token_embd.weight"], tensors["output.weight"]  # it borrows the target's
        _turn(tensors["fc.weight"], SECOND, WIDTH + SECOND_BEFORE, 8, by=1)
        _fetch(tensors, 0, 0, lag=3, source=FIRST, target=FIRST, marks=7, by=3)
        _fetch(tensors, 0, 1, lag=0, source=WIDTH + SECOND, target=SECOND, marks=8, by=1)
        tensors["blk.0.attn_output.weight"] *= 100  # to drown the residual

    keys = {"target_layers": list(target_layers)}
    return (
        write_gguf(folder / "target.gguf", "llama", edit=edit_target),
        write_gguf(folder / "head.gguf", "eagle3", keys, edit_head),
    )


def _clock(tensors):
    for values in tensors.values():
        values[...] = values.ndim == 1
    embedding, output = tensors["token_embd.weight"], tensors["output.weight"]
    embedding[:, ONE] = 1
    for token, following in zip(orbit(56), orbit(56, start=1), strict=True):
        dials = [FIRST + token // 8, SECOND + token % 8]
        embedding[token, dials] = output[following, dials] = 1


def _turn(matrix, target, source, marks, by):
    for mark in range(marks):
        matrix[target + (mark + by) % marks, source + mark] = 1


def _fetch(tensors, block, kv_head, lag, source, target, marks, by, neox=False):
    """Attention that reads a dial `lag` positions back, by rotary position alone, and turns it."""
    q, k, v, output = (tensors[f"blk.{block}.attn_{n}.weight"] for n in ("q", "k", "v", "output"))
    key, query = kv_head * _HEAD, kv_head * _HEAD * HEADS // KV_HEADS
    for pair in range(_HEAD // 2):
        x, y = (pair, pair + _HEAD // 2) if neox else (2 * pair, 2 * pair + 1)
        angle = -lag * 10_000 ** (-2 * pair / _HEAD)
        k[key + x, ONE] = 3
        q[[query + x, query + y], ONE] = 3 * np.cos(angle), 3 * np.sin(angle)
    _turn(v, key, source, marks, by=0)
    _turn(output, target, query, marks, by)
