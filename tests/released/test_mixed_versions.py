"""A release's processes and today's in one cluster, as in the middle of an upgrade.

There is a router of each version. Each has a detokenizer and a frontend of the other version, and
a worker of each version serves them both.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import openai
import pytest

from tests.released import FOLDER, RELEASES
from tests.released.source import export
from tests.support.processes import Cluster
from tests.support.tools import CITIES, HISTORY, TOOLS, WEATHER, tool
from tokenloom import ChatProgress, InfillPrompt, InvalidRequest, TextDelta

SEEDED = {"seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module", params=RELEASES)
def mixed(request, tmp_path_factory, tiny_model):
    source = tmp_path_factory.mktemp("release")
    try:
        versions = {"old": export(request.param, source), "new": {}}
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"the git history that has the release {request.param} is absent")
    with ExitStack() as cleanup:
        routers = {version: cleanup.enter_context(Cluster()) for version in versions}
        for (version, cluster), other in zip(routers.items(), reversed(versions), strict=True):
            addresses = ("--listen", cluster.listen, "--handshake", cluster.handshake)
            cluster.start_router = partial(
                cluster.start, "router", *addresses, "--no-detokenizer", variables=versions[version]
            )
            cluster.router_process = cluster.start_router()
            for command in (["detokenizer"], ["frontend", "--port", cluster.port]):
                cluster.start(*command, "--router", cluster.listen, variables=versions[other])

        def start_worker(version):
            connect = ",".join(cluster.handshake for cluster in routers.values())
            arguments = ("worker", tiny_model, "--threads=1", "--connect", connect)
            workers[version] = routers["new"].start(*arguments, variables=versions[version])

        workers = {}
        for version in versions:
            start_worker(version)
        for cluster in routers.values():
            cluster.ready(workers=2)
            cluster.wait_for_http()
        yield SimpleNamespace(
            source=source,
            versions=versions,
            routers=routers,
            workers=workers,
            start_worker=start_worker,
        )


def version_of(mixed, worker):
    return next(v for v, process in mixed.workers.items() if worker.endswith(f"-{process.pid}"))


def test_a_released_program_gets_the_same_from_either_client_and_either_router(mixed):
    results = []
    for client, variables in mixed.versions.items():
        for cluster in mixed.routers.values():
            command = [sys.executable, FOLDER / "program.py", cluster.listen]
            printed = json.loads(subprocess.check_output(command, env=os.environ | variables))
            assert printed["source"].startswith(str(mixed.source)) == (client == "old")
            results.append(printed["got"])
    assert results[1:] == results[:1] * 3
    assert results[0]["schema"][0][0][0] == '"yes"' and results[0]["too long"][0] is True


@pytest.mark.parametrize("router", ["old", "new"])
def test_both_workers_serve_a_router_and_agree(mixed, router):
    def ask(number):
        options = {"max_new_tokens": 50, "cache_salt": str(number), **SEEDED}
        return mixed.routers[router].client.generate("Once", **options)

    with ThreadPoolExecutor(80) as threads:  # more than one worker's slots
        answers = list(threads.map(ask, range(80)))
    assert {version_of(mixed, done.origin.worker) for done in answers} == {"old", "new"}
    assert len({done.text for done in answers}) == 1


def test_only_todays_worker_takes_part_in_transfers(mixed):
    prompt = list(range(200))
    for cluster in mixed.routers.values():
        with ThreadPoolExecutor(80) as threads:  # more than one worker's slots
            ask = partial(cluster.client.generate, max_new_tokens=50, **SEEDED)
            answers = list(threads.map(ask, [prompt] * 80))
        assert {version_of(mixed, done.origin.worker) for done in answers} == {"old", "new"}
    workers = mixed.routers["new"].client.status().workers
    assert {version_of(mixed, each.name) for each in workers if each.kv_address} == {"new"}
    assert not any(each.fetches or each.supplied_bytes for each in workers)


def test_a_newer_option_goes_to_the_newer_worker_and_is_never_ignored(mixed):
    def ask(router):
        return mixed.routers[router].client.chat(HISTORY, n=8, max_new_tokens=2, typical_p=0.5)

    origins = [each.completion.origin for each in ask("new").choices]
    assert {version_of(mixed, origin.worker) for origin in origins} == {"new"}
    with pytest.raises(InvalidRequest, match="custom_params"):
        ask("old")


def test_a_frontend_gives_the_same_replies_from_a_router_of_the_other_version(mixed):
    def replies(cluster):
        with cluster.openai() as api:
            asked = {"model": "tiny", "seed": 1, "max_tokens": 200}
            forced = {"tools": TOOLS, "tool_choice": WEATHER}
            called = api.chat.completions.create(messages=HISTORY, **forced, **asked)
            plain = api.chat.completions.create(messages=HISTORY, stream=True, **asked)
            echoed = api.completions.create(prompt="Hi", echo=True, logprobs=1, **asked)
            with pytest.raises(openai.BadRequestError) as refused:
                api.completions.create(prompt="Hi" * 5000, **asked)
            (call,) = called.choices[0].message.tool_calls
            return (
                json.loads(call.function.arguments)["city"] in CITIES,  # its instructions differ
                (refused.value.code, refused.value.message.partition(";")[0]),  # less the advice
                "".join(event.choices[0].delta.content or "" for event in plain),
                (echoed.choices[0].text, echoed.choices[0].logprobs.text_offset),
                echoed.usage.total_tokens,
            )

    old, new = map(replies, mixed.routers.values())
    assert old == new and old[0] and old[1][0] == "context_length_exceeded"


def test_todays_chat_is_the_same_from_either_router(mixed):
    def outcomes(cluster):
        only = tool("weather", city={"const": CITIES[1]})  # since the instructions differ
        called = cluster.client.chat(HISTORY, tools=[only], tool_choice=only, seed=1)
        typed = cluster.client.chat(HISTORY, schema=bool, n=2, seed=1)
        refusals = []
        for bad in ({"max_new_tokens": 100_000}, {"regex": "("}, {"stop_token_ids": [10**6]}):
            with pytest.raises(InvalidRequest) as refusal:
                cluster.client.chat(HISTORY, **bad)
            refusals.append(str(refusal.value))
        return called.tool_calls[0][1:], [each.parsed for each in typed.choices], refusals

    old, new = map(outcomes, mixed.routers.values())
    assert old == new and old[0][0] == "weather"


@pytest.mark.parametrize("router", ["old", "new"])
def test_an_answer_is_fitted_to_the_context_by_either_router(mixed, router):
    client = mixed.routers[router].client
    context = client.describe().max_model_len
    asked = {"max_new_tokens": 10**30, "min_new_tokens": 50, "fit_to_context": True, **SEEDED}
    done = client.generate([5] * (context - 7), **asked)
    assert (done.completion_tokens, done.finish_reason) == (7, "length")
    messages = [{"role": "user", "content": "a" * (context - 200)}]
    done = client.chat(messages, **asked).completion
    assert done.prompt_tokens + done.completion_tokens == context and done.decode_seconds > 0
    with pytest.raises(InvalidRequest, match=f"the prompt has {context} tokens"):
        client.generate([5] * context, **asked)


@pytest.mark.parametrize("router", ["old", "new"])
def test_progress_begins_and_ends_with_any_router_and_worker(mixed, router):
    def ask(number):
        options = {"max_new_tokens": 50, "cache_salt": f"{router} {number}", **SEEDED}
        return list(mixed.routers[router].client.stream([5] * 9, return_progress=True, **options))

    with ThreadPoolExecutor(80) as threads:  # more than one worker's slots
        answers = list(threads.map(ask, range(80)))
    assert {version_of(mixed, chunks[0].origin.worker) for chunks in answers} == {"old", "new"}
    for chunks in answers:
        reports = [chunk.progress.processed for chunk in chunks if chunk.progress]
        assert (reports[0], reports[-1]) == (0, 9) and chunks[len(reports)].token_ids


def test_a_prompt_that_the_released_router_would_misread_is_refused(mixed):
    client, gap = mixed.routers["old"].client, InfillPrompt("a", "b")
    begun = [*HISTORY, {"role": "assistant", "content": "It is"}]
    for call in (
        partial(client.chat, begun, continue_final_message=True),
        partial(client.tokenize, begun, continue_final_message=True),
        partial(client.tokenize, "<s>", parse_special=False),
        partial(client.tokenize, gap),
        partial(client.generate, gap),
    ):
        with pytest.raises(InvalidRequest, match="upgrade the router"):
            call()
    assert client.chat(begun, max_new_tokens=1).completion.completion_tokens == 1
    assert mixed.routers["new"].client.tokenize("<s>", parse_special=False).ids


@pytest.mark.parametrize("router", ["old", "new"])
def test_todays_chat_outlives_either_router(mixed, router):
    cluster = mixed.routers[router]
    options = {"max_new_tokens": 3000, "logit_bias": dict.fromkeys(b"abc", 100), **SEEDED}
    expected = cluster.client.chat(HISTORY, top_k=3, **options).text
    stream = cluster.client.stream_chat(HISTORY, top_k=3, **options)
    events = [next(stream), next(stream)]
    cluster.router_process.kill()
    cluster.router_process.wait()
    cluster.router_process = cluster.start_router()
    events += stream
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == expected
    assert sum(bool(e.chunk.origin) for e in events if isinstance(e, ChatProgress)) == 2
    cluster.ready(workers=2)


@pytest.mark.parametrize("victim", ["old", "new"])
def test_answers_move_to_the_worker_of_the_other_version(mixed, victim):
    options = {"max_new_tokens": 1000, "frequency_penalty": 0.1, "top_k": 2, **SEEDED}
    expected = mixed.routers["new"].client.generate("Once", **options).token_ids
    (other,) = mixed.workers.keys() - {victim}
    mixed.workers[other].kill()
    for cluster in mixed.routers.values():
        cluster.ready(workers=1)
    streams = [cluster.client.stream("Once", **options) for cluster in mixed.routers.values()]
    with ThreadPoolExecutor() as threads:
        firsts = list(threads.map(next, streams))
    mixed.workers[victim].kill()
    mixed.start_worker(other)
    for first, stream in zip(firsts, streams, strict=True):
        chunks = [first, *stream]
        assert [token for chunk in chunks for token in chunk.token_ids] == expected
        assert [version_of(mixed, c.origin.worker) for c in chunks if c.origin] == [victim, other]
    mixed.start_worker(victim)
    for cluster in mixed.routers.values():
        cluster.ready(workers=2)
