"""Translating grammars, and compiling them for as long as somebody waits."""

import os
import threading

import llguidance
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_engine import TOKENIZER, Rig
from tests.support.processes import wait_until
from tokenloom.protocol import limits
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.runtime.tenants import Tenant
from tokenloom.worker.grammar import masks
from tokenloom.worker.grammar.compiler import GrammarCompiler
from tokenloom.worker.grammar.tokens import guidance_tokenizer
from tokenloom.worker.grammar.translation import translate

NAMES = ["root", "a", "b-c", "dE", "f"]
ITEMS = st.lists(st.sampled_from([*NAMES, '"x"', "[a-z]+", '("y" | f)?']), min_size=1, max_size=3)


@given(st.lists(ITEMS, min_size=len(NAMES), max_size=len(NAMES)))
def test_gbnf_becomes_what_llguidance_would_make_of_it(bodies):
    source = "\n".join(f"{n} ::= {' '.join(body)}" for n, body in zip(NAMES, bodies, strict=True))
    assert translate("ebnf", source, {}).split() == llguidance.grammar_from("ebnf", source).split()


def test_a_compilation_ends_with_the_last_request_that_waits_for_it():
    rig, large = Rig(), "root ::= " + '"a" ' * 30_000
    compiler = rig.engine._factory.grammars
    rig.add("one", ebnf=large).add("other", ebnf=large).abort("one")
    assert len(compiler._pending) == compiler.compiled == 1
    rig.abort("other")
    assert not (compiler._pending or compiler._lanes[True]._tenants)


def test_only_a_grammars_own_time_counts_against_it(monkeypatch):
    monkeypatch.setattr(limits, "GRAMMAR_COMPILE_SECONDS", 0.05)
    compiler = GrammarCompiler(TOKENIZER)
    slow = compiler.compile("ebnf", "root ::= " + '"a" ' * 500_000, Tenant())
    queued = compiler.compile("ebnf", 'root ::= "a" #' + "padding" * 400, Tenant())
    assert wait_until(queued.take_matcher)
    with pytest.raises(InvalidRequest, match=r"over 0\.05 seconds"):
        slow.take_matcher()


def test_the_vocabulary_is_read_once_and_never_at_a_low_priority(monkeypatch):
    priorities = []

    def read(tokenizer):
        priorities.append(os.getpriority(os.PRIO_PROCESS, threading.get_native_id()))
        return guidance_tokenizer(tokenizer)

    monkeypatch.setattr("tokenloom.worker.grammar.compiler.guidance_tokenizer", read)
    large = GrammarCompiler(TOKENIZER).compile("ebnf", "root ::= " + '"a" ' * 1000, Tenant())
    assert large.is_large and wait_until(large.take_matcher)
    assert priorities == [os.getpriority(os.PRIO_PROCESS, 0)]


def test_masks_that_are_computed_beside_the_loop_change_no_answer(monkeypatch):
    def answers():
        rig = Rig()
        for number, tenant in enumerate("aab"):
            options = {"custom_params": {"tenant": [tenant, ""]}, "max_new_tokens": 20, "seed": 1}
            rig.add(str(number), [number], regex="([a-f][0-9])+", **options)
        return [rig.run().tokens(rid) for rid in "012"], "_lane" in vars(rig.engine._masks)

    inline, was_offloaded = answers()
    monkeypatch.setattr(masks, "_STEP_SECONDS", -1)
    assert answers() == (inline, True) and not was_offloaded
