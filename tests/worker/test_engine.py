import pytest

from tests.support.driver import Driver
from tests.support.fake_engine import TOKENIZER, Rig
from tests.support.golden import golden
from tokenloom.protocol import limits
from tokenloom.protocol.codec import decode_request
from tokenloom.protocol.engine.outputs import FinishDetails
from tokenloom.protocol.engine.requests import SamplingParams, TokenizedGenerateReqInput
from tokenloom.worker.errors import Unknown

NAN = float("nan")
BUSY = {"temperature": 0.9, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "seed": 7}


def test_one_decode_and_one_frame_serve_all_requests():
    rig = Rig().add("a").add("b", [4] * 10)
    frame = rig.step()
    assert (frame.rids, len(rig.backend.batches)) == (["a", "b"], 1)
    assert (frame.num_running, frame.kv_active_pages, frame.kv_total_pages) == (2, 13, 1024)


@pytest.mark.parametrize("real_cells", [1024, 600], ids=["counted", "refused by the cache"])
def test_requests_that_outgrow_the_cache_together_give_what_they_give_alone(real_cells):
    together = Rig(real_cells=real_cells)
    for n in range(4):
        together.add(str(n), [n] * 100, max_new_tokens=400, **BUSY)
    together.run()
    assert together.scheduler.preemptions and not together.memory.used
    for n in range(4):
        alone = Rig().add("x", [n] * 100, max_new_tokens=400, **BUSY).run()
        assert together.tokens(str(n)) == alone.tokens("x")
        assert together.finish(str(n)) == FinishDetails("length", length=400)


def test_abort_frees_the_cache_at_the_next_step():
    rig = Rig().add("a")
    rig.step()
    rig.abort("a", "unknown")
    rig.step()
    assert rig.finish("a").type == "abort" and not rig.memory.used


@pytest.mark.parametrize("end", [48, 49])
def test_every_end_token_stops_unless_ignored_or_too_early(end):
    bias = {"logit_bias": {str(end): 100}}
    rig = Rig().add("stops", ignore_eos=False, **bias).add("ignores", **bias)
    rig.add("waits", ignore_eos=False, min_new_tokens=3, **bias)
    rig.add("listed", stop_token_ids=[end], **bias).run()
    assert rig.finish("stops") == rig.finish("listed") == FinishDetails("stop", matched=end)
    assert rig.tokens("ignores") == [end] * 8
    assert rig.tokens("waits").index(end) == 3


def test_a_full_context_ends_with_length():
    rig = Rig(kv_tokens=64).add("a", [1] * 58, max_new_tokens=None).run()
    assert rig.finish("a") == FinishDetails("length", length=6)


def test_a_missing_seed_comes_from_the_id():
    rig, again = Rig().add("a").add("b").run(), Rig().add("a").run()
    assert again.tokens("a") == rig.tokens("a") != rig.tokens("b")


def test_stream_interval_groups_tokens():
    rig = Rig().add("a", stream_interval=3).run()
    assert [len(row.output_ids) for row in rig.rows["a"]] == [3, 3, 2]


def test_only_first_and_last_tokens_are_urgent():
    rig = Rig().add("a", max_new_tokens=4)
    sent = []
    for _ in range(4):
        rig.engine.step()
        frame = rig.engine.take_frame(rig.gateway, only_if_urgent=True)
        sent.append(frame and len(frame.output_ids[0]))
    assert sent == [1, None, None, 3]


def test_a_failed_decode_ends_its_own_requests_only():
    rig = Rig(slots=1).add("a").add("b")
    rig.backend.fail_with = Unknown(-3)
    rig.run()
    assert "code -3" in rig.finish("a").message
    assert rig.tokens("b") == Rig().add("b").run().tokens("b")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [1, 50]}, "token id 50"),
        ({"prompt": [-1]}, "token id -1"),
        ({"prompt": [1] * 1024}, "1024 tokens"),
        ({"stop_token_ids": [2**40]}, "stop_token_ids"),
        ({"logit_bias": {"50": 1}}, "logit_bias"),
        ({"logit_bias": {"²": 1}}, "logit_bias"),
        ({"logit_bias": {"1": NAN}}, "logit_bias"),
        *(
            ({name: value}, name)
            for name in ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty")
            for value in (NAN, float("inf"), -3)
        ),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"top_k": 0}, "top_k"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"min_new_tokens": 9}, "min_new_tokens"),
        ({"n": 2}, "n must be 1"),
        *(({"custom_params": {"prompt_length": n}}, "prompt_length") for n in (0, 4, "1", 1.0)),
        ({"fields": {"custom_logit_processor": "code"}}, "custom_logit_processor"),
        ({"fields": {"validation_error": "rejected upstream"}}, "rejected upstream"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_invalid_request_is_aborted_with_its_cause(options, cause):
    rig = Rig().add("good").add("bad", **options).run()
    assert cause in rig.finish("bad").message and rig.finish("bad").status_code == 400
    assert len(rig.tokens("good")) == 8


def test_a_duplicate_id_is_refused_and_the_first_goes_on():
    rig = Rig().add("a").add("a").run()
    assert "duplicate" in rig.rows["a"][0].finish_details.message
    assert len(rig.tokens("a")) == 8


def test_the_queue_is_bounded(monkeypatch):
    monkeypatch.setattr(limits, "MAX_WORKER_REQUESTS", 1)
    assert Rig().add("a").add("b").run().finish("b").status_code == 503


def test_the_golden_multimodal_request_is_refused_by_name():
    rig = Rig()
    rig.engine.add(rig.gateway, "a", decode_request(golden("generate_multimodal")[1]))
    assert "multimodal_inputs" in rig.run().finish("a").message


# Fields that say nothing about the answer, or that only a frontend's text handling reads.
NOT_THE_WORKERS = {
    *("rid", "input_ids", "sampling_params", "http_worker_ipc", "input_text", "created_time"),
    *("skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim"),
    *("stop_str_max_len", "is_normalized"),
}
OTHER_VALUES = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), 0.3),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), -2),
    **dict.fromkeys(("top_k", "thinking_budget", "stream_interval", "seed"), 2),
    **dict.fromkeys(("logprobs", "n", "logprob_start_len", "top_logprobs_num"), 2),
    **dict.fromkeys(("bootstrap_port", "bootstrap_room", "data_parallel_rank"), 2),
    **dict.fromkeys(("stop", "stop_strs", "regex", "bootstrap_host", "validation_error"), "x"),
    **dict.fromkeys(("custom_logit_processor", "session_params", "multimodal_inputs"), "x"),
    **dict.fromkeys(("token_ids_logprob", "input_ids_unpadded", "input_embeds"), (1,)),
    **dict.fromkeys(("input_multi_ids", "input_extra_infos"), (1,)),
    **dict.fromkeys(("return_logprob", "return_hidden_states", "ignore_eos"), True),
    "stream": False,
    "min_new_tokens": 300,
    "max_new_tokens": 30,
    "stop_token_ids": list(range(25)),
    "logit_bias": {"1": 9},
    "custom_params": {"x": 1},
    "json_schema": '{"type": "null"}',
    "ebnf": 'root ::= "x"',
    "structural_tag": '{"format": {"type": "const_string", "value": "x"}}',
}


@pytest.mark.parametrize(
    "name",
    sorted(
        {*SamplingParams.__struct_fields__, *TokenizedGenerateReqInput.__struct_fields__}
        - NOT_THE_WORKERS
    ),
)
def test_every_field_changes_the_answer_or_is_refused_by_name(name):
    usual = {"prompt": TOKENIZER.encode("<think>"), "max_new_tokens": 300, "ignore_eos": False}
    usual["min_new_tokens"] = 30
    changed = {name: OTHER_VALUES[name]}
    if name not in SamplingParams.__struct_fields__:
        changed = {"fields": changed}
    plain, other = Rig().add("a", **usual).run(), Rig().add("a", **usual | changed).run()
    assert other.rows != plain.rows
    if other.finish("a").type == "abort" and name != "validation_error":
        assert name in other.finish("a").message


def test_scoring_needs_few_rows_of_logits_at_a_time_and_survives_preemption():
    scored = {"fields": {"logprob_start_len": 0}, "max_new_tokens": 0}
    prompt = [n % 47 for n in range(200)]
    alone = Rig().add("a", prompt, **scored).run()
    pressed = Rig(real_cells=230).add("old", [5] * 60, max_new_tokens=100)
    pressed.add("a", prompt, **scored).run()
    assert max(len(batch.outputs) for batch in alone.backend.batches) == 11
    assert pressed.scheduler.preemptions
    assert pressed.rows["a"][0].input_token_logprobs == alone.rows["a"][0].input_token_logprobs


@pytest.mark.parametrize("logprobs", [None, 1])
@pytest.mark.parametrize(
    "options",
    [
        {**BUSY, "presence_penalty": 1, "min_new_tokens": 12, "ignore_eos": False},
        {"seed": 1, "regex": "([a-f]{2}-forced-){2}"},
        {"seed": 1, "thinking_budget": 4},
    ],
    ids=["penalties", "grammar", "thinking"],
)
def test_an_answer_is_carried_on_from_any_token_as_if_undisturbed(options, logprobs):
    prompt = TOKENIZER.encode("<think>")
    options = {**options, "max_new_tokens": 24, "logprobs": logprobs}
    whole = Rig().add("a", prompt, **options).run()
    answer = whole.tokens("a")
    for cut in range(1, len(answer)):
        boundary = {"prompt_length": len(prompt)}
        rest = Rig().add("b", prompt + answer[:cut], custom_params=boundary, **options).run()
        assert (rest.tokens("b"), rest.finish("b")) == (answer[cut:], whole.finish("a"))
        assert rest.logprobs("b") == whole.logprobs("a")[cut:]
        last = rest.rows["b"][-1]
        assert (last.prompt_tokens, last.completion_tokens) == (len(prompt), len(answer))


def test_frontends_share_the_slots_and_see_only_their_own_requests():
    rig = Rig(slots=8)
    other = Driver(rig.engine).add("a", [9])
    for rid in "abcdef":
        rig.add(rid)
    assert (rig.report().slots, other.report().slots) == (7, 4)
    other.abort("b")
    assert other.step().rids == ["a"]
    rig.engine.detach(other.gateway)
    assert [len(rig.run().tokens(rid)) for rid in "abcdef"] == [8] * 6 and not rig.memory.used


def test_on_a_gpu_the_hosts_work_waits_for_the_next_decode():
    rig, seen = Rig(cache="cells"), []
    rig.stepper.while_computing = lambda: seen.append(len(rig.report().stored))
    rig.add("short", [1] * 20, max_new_tokens=1).add("long", [2] * 20, max_new_tokens=3).step()
    assert rig.finish("short").type == "length" and not rig.report().stored
    rig.run()
    assert seen == [0, 1, 0] and len(rig.report().stored) == 1 and not rig.scheduler.kv_used
