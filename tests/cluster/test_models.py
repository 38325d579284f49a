"""Other kinds of model, and a cache that is too small, through real processes."""

import asyncio

import pytest

from tests.support.same_text import assert_same_greedy
from tests.support.tiny_models import (
    REFERENCE_FOLDERS,
    write_gguf,
    write_llama_folder,
)
from tokenloom import RouterClient

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "mamba", "lfm2"])
async def test_requests_that_need_twice_the_cache_all_finish(cluster, tmp_path, architecture):
    write_gguf(tmp_path / "m.gguf", architecture, split_max_tensors=12)
    model = min(tmp_path.glob("m-*.gguf"))
    cluster.serve(model, "--kv-tokens=1024", "--batch-tokens=64", "--threads=1")
    cluster.ready()
    prompts = [list(range(n, n + 100)) for n in range(4)]
    async with RouterClient(cluster.listen) as client:
        calls = [client.generate(prompt, max_new_tokens=400, **GREEDY) for prompt in prompts]
        for prompt, done in zip(prompts, await asyncio.gather(*calls), strict=True):
            alone = await client.generate(prompt, max_new_tokens=400, **GREEDY)
            assert done.completion_tokens == 400 and len(set(done.token_ids)) > 1
            assert_same_greedy(model, prompt, alone.token_ids, done.token_ids)
        filled = await client.generate([1] * 1018, **GREEDY)
    assert (filled.completion_tokens, filled.finish_reason) == (6, "length")


@pytest.mark.parametrize("name", REFERENCE_FOLDERS)
def test_converted_folders_agree_with_transformers(cluster, tmp_path, monkeypatch, reference, name):
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(tmp_path / "cache"))
    case = reference["tiny"][name]
    folder = write_llama_folder(tmp_path / "m", **REFERENCE_FOLDERS[name])
    cluster.serve(f"{folder}:F32")
    cluster.ready()
    done = cluster.client.generate(case["prompt_ids"], max_new_tokens=16, **GREEDY)
    assert done.token_ids == case["output_ids"]
    bos = [1] if "sentencepiece" in name else []
    by_ids = cluster.client.generate(bos + case["prompt_ids"], max_new_tokens=16, **GREEDY)
    assert cluster.client.generate(case["prompt"], max_new_tokens=16, **GREEDY).text == by_ids.text
