"""Processes that start in any order, join late and leave."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import Cluster, wait_until
from tests.support.tiny_models import sentencepiece_tokenizer, write_llama_folder

SHORT = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_workers_first_then_the_router_then_a_restarted_router(tiny_model, transport):
    with Cluster(transport) as cluster:
        for _ in range(2):
            cluster.worker(tiny_model)
        cluster.start("detokenizer", "--router", cluster.listen)
        wait_until(lambda: cluster.log.count("layers on the") == 2)
        answers = []
        for _ in range(2):
            router = cluster.router("--no-detokenizer", "--policy=round-robin")
            cluster.ready(workers=2)
            answers += [cluster.client.generate("Hi", **SHORT).text for _ in range(2)]
            assert [w.generated_tokens for w in cluster.client.status().workers] == [4, 4]
            router.kill()
            router.wait()
        assert answers == answers[:1] * 4


def test_a_request_waits_for_the_first_worker_and_equal_indexes_coexist(cluster, tiny_model):
    cluster.router("--policy=least-load")
    cluster.wait_for(lambda status: True)
    with ThreadPoolExecutor() as pool:
        early = pool.submit(cluster.client.generate, "Hi", **SHORT)
        cluster.wait_for(lambda status: status.open_requests)
        cluster.worker(tiny_model, "--engine-index=0")
        assert early.result().completion_tokens == 4
    cluster.worker(tiny_model, "--engine-index=0")
    cluster.ready(workers=2)
    assert cluster.client.generate("Hi", **SHORT).text == early.result().text
    assert [w.generated_tokens for w in cluster.client.status().workers] == [4, 4]


def test_a_router_with_model_needs_no_weights_and_refuses_other_vocabularies(
    cluster, tmp_path, tiny_model, monkeypatch
):
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(tmp_path / "cache"))
    weightless = write_llama_folder(tmp_path / "weightless")
    (weightless / "model.safetensors").unlink()
    cluster.router("--model", weightless)
    stranger = cluster.worker(write_llama_folder(tmp_path / "other", sentencepiece_tokenizer))
    cluster.worker(tiny_model)
    assert stranger.wait(60) == 1 and "its vocabulary is not that of" in cluster.log
    cluster.ready()
    assert cluster.client.generate("Hi a", **SHORT).prompt_tokens == 3


def test_a_router_on_all_interfaces_gives_workers_a_real_address(cluster, tiny_model):
    everywhere = cluster.handshake.replace("127.0.0.1", "*")
    cluster.start("router", "--listen", cluster.listen, "--handshake", everywhere, "--insecure")
    cluster.worker(tiny_model)
    cluster.ready()
    assert cluster.client.generate("Hi", **SHORT).completion_tokens == 4
