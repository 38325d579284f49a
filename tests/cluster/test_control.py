"""Control calls, sent to a real worker by a frontend that knows only the plain wire."""

import json

import pytest
from msgspec.msgpack import encode

from tests.support.driver import generate_message
from tests.support.plain_wire import PlainFrontend
from tests.support.processes import Cluster

PAUSE, RESUME = "PauseSchedulerReqInput", "ResumeSchedulerReqInput"


@pytest.fixture(scope="module")
def frontend(tiny_model):
    with Cluster() as cluster, PlainFrontend(cluster, tiny_model, "--kv-tokens=4096") as plain:
        yield plain


def start(frontend, rid, tokens=4000):
    frontend.add(generate_message(rid, max_new_tokens=tokens))
    while not frontend.state()["num_running"]:
        pass


def test_a_plain_frontend_is_told_nothing_of_our_extensions(frontend):
    assert "tokenloom" not in frontend.ready and frontend.ready["max_model_len"] == 4096


def test_pausing_with_abort_ends_requests_and_holds_new_ones_until_resumed(frontend):
    start(frontend, "aborted")
    assert frontend.control(PAUSE, None, None, "abort")[3:] == [True, ""]
    assert "paused" in frontend.finished("aborted")[-1].finish_details.message
    frontend.add(generate_message("held"))
    assert frontend.control("IsSchedulerPausedReqInput", None, None)[3] is True
    assert (frontend.state()["num_waiting"], frontend.state()["num_running"]) == (1, 0)
    assert frontend.control(RESUME, None, None)[:4] == [
        "ResumeSchedulerReqOutput",
        None,
        None,
        True,
    ]
    assert frontend.finished("held")[-1].completion_tokens == 8


def test_pausing_with_wait_replies_once_requests_have_ended(frontend):
    start(frontend, "awaited", tokens=1500)
    assert frontend.call("pause_scheduler", {"mode": "wait"}) == (True, None)
    assert frontend.rows[-1].finish_reason == "length"
    assert frontend.call("resume_scheduler") == (True, None)


def test_pausing_with_keep_freezes_requests_where_they_are(frontend):
    start(frontend, "kept", tokens=1500)
    assert frontend.control(PAUSE, None, None, "keep")[3] is True
    assert frontend.state() == frontend.state() and frontend.state()["num_running"] == 1
    frontend.control(RESUME, None, None)
    assert sum(len(row.output_ids) for row in frontend.finished("kept")) == 1500


def test_a_grammar_is_compiled_once_until_the_cache_is_flushed(frontend):
    def compiled_after(rid):
        frontend.add(generate_message(rid, regex="[ab]{3}"))
        assert frontend.finished(rid)[-1].finish_reason == "stop"
        return json.loads(frontend.call("get_internal_state")[1])["grammars_compiled"]

    first = compiled_after("first")
    assert compiled_after("second") == first
    assert frontend.call("flush_cache") == (True, None)
    assert compiled_after("third") == first + 1
    assert frontend.control("FlushCacheReqInput", None, None)[::3] == ["FlushCacheReqOutput", True]


def test_forced_tokens_share_a_step(frontend):
    before = frontend.state()["steps"]
    frontend.add(generate_message("forced", regex="[ab]-0123456789-[cd]", max_new_tokens=50))
    assert frontend.finished("forced")[-1].completion_tokens == 14
    assert frontend.state()["steps"] - before == 2


def test_unknown_calls_get_an_error_reply(frontend):
    success, message = frontend.call("start_profile")
    assert not success and "start_profile" in message
    reply = frontend.control("UpdateWeightsFromDiskReqInput", None, None, "/weights")
    assert (reply[0], reply[3]) == ("UpdateWeightsFromDiskReqOutput", False)
    assert frontend.control(PAUSE, None, None, "sideways")[3] is False


def test_a_malformed_frame_is_counted(frontend):
    before = frontend.state()["malformed_frames"]
    frontend.send(b"\x00", b"\xc1")
    frontend.send(b"\x07", encode([]))
    assert frontend.state()["malformed_frames"] == before + 2
