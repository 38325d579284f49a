"""Images in a real engine, held to llama.cpp's own helper and to runs without the cache."""

import ctypes
import itertools
import random

import llama_cpp
import numpy as np
import pytest
from llama_cpp import mtmd_cpp as mtmd

from tests.support.driver import real_engine
from tests.support.peers import Peers, planned
from tests.support.tiny_models import write_gguf
from tests.support.tiny_projectors import CONTROLS, picture, saved, write_projector
from tokenloom.protocol.engine.images import MeasureImage
from tokenloom.router.core.layouts import with_cells
from tokenloom.router.tokenizer.jobs import PlacedImage
from tokenloom.runtime.prefix_tree import pack
from tokenloom.worker.cache import shared_cells
from tokenloom.worker.llama.projector import _Encoding
from tokenloom.worker.transfer.copying import CopySpeed

NEW_TOKENS = 10
CASES = {
    "tiles": ("llama", "idefics3", {"kv_layout": "pooled"}),
    "hybrid": ("lfm2", "idefics3", {}),
    "not causal": ("gemma3", "gemma3", {}),
    **{
        f"M-RoPE, {layout}": ("qwen2vl", "qwen2vl_merger", {"kv_layout": layout})
        for layout in ("pooled", "compact", "per-slot")
    },
}


def text(seed, length):
    return "".join(random.Random(seed).choices("bcdefghijk", k=length))


class Case:
    """A prompt is a list of texts and images. An image's file may be given beside it."""

    def __init__(self, folder, architecture, kind, settings):
        self.model = write_gguf(folder / "model.gguf", architecture, controls=CONTROLS)
        self.projector = write_projector(folder / "projector.gguf", kind)
        self._settings = settings | {"mmproj": str(self.projector), "kernels": "stock"}
        self.cold = self.start(prefix_cache=False)

    def start(self, **settings):
        return real_engine(self.model, **self._settings | settings)

    def add(self, driver, prompt, new_tokens=NEW_TOKENS, file_of=saved, **custom):
        ids, placed, files = [], [], []
        for part in prompt:
            if isinstance(part, str):
                ids += part.encode()
            else:
                files.append(file_of(part))
                placed.append(
                    PlacedImage(len(placed), len(ids), MeasureImage(*part.size), files[-1])
                )
        layouts = [driver.engine.stepper.images.lay_out(each.size) for each in placed]
        packed, images = with_cells(pack(ids), placed, layouts, files, "", 4096)
        rid = f"r{len(driver.rows)}"
        driver.rows[rid] = []
        options = {
            "temperature": 0,
            "max_new_tokens": new_tokens,
            "custom_params": {"images": images, **custom},
        }
        driver.add(rid, memoryview(packed).cast("i"), {"return_logprob": True}, **options)
        return rid

    def check(self, driver, rid, prompt, new_tokens=NEW_TOKENS):
        """Returns how many of the prompt's tokens were not cached."""
        expected = self.add(self.cold, prompt, new_tokens)
        assert driver.tokens(rid) == self.cold.run().tokens(expected) != []
        np.testing.assert_allclose(driver.logprobs(rid), self.cold.logprobs(expected), atol=2e-3)
        return driver.rows[rid][-1].prompt_tokens - driver.cached(rid)

    def ask(self, driver, prompt):
        rid = self.add(driver, prompt)
        return self.check(driver.run(), rid, prompt)


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    return Case(tmp_path_factory.mktemp("images"), *CASES[request.param])


def test_an_images_cells_are_fetched_from_a_peer_and_not_encoded_again(case, monkeypatch):
    monkeypatch.setattr(shared_cells, "_LEAST_OFFERED_CELLS", 7)  # so that cuts fall in the images
    monkeypatch.setattr(CopySpeed, "piece_bytes", lambda *_: 0)
    peers = Peers()
    source, fetcher = (peers.join(name, case.start()) for name in "ab")
    prompt = [text(0, 20), picture(1), text(1, 5), picture(2), text(2, 20)]
    case.ask(source, prompt)
    rid = case.add(fetcher, prompt, **planned("a", 1000)["custom_params"])
    peers.run()
    assert case.check(fetcher, rid, prompt) <= 8
    assert not fetcher.engine.counters()["encoded_images"]


def llama_cpps_logprobs(case, prompt, answer):
    """By mtmd's helper, and nothing of ours."""
    model = llama_cpp.llama_model_load_from_file(
        bytes(case.model), llama_cpp.llama_model_default_params()
    )
    params = llama_cpp.llama_context_default_params()
    params.type_k = params.type_v = llama_cpp.GGML_TYPE_F32
    params.n_threads = params.n_threads_batch = 1
    context, own = (
        llama_cpp.llama_init_from_model(model, params),
        mtmd.mtmd_context_params_default(),
    )
    own.warmup, own.n_threads = False, 1
    projector = mtmd.mtmd_init_from_file(bytes(case.projector), model, own)
    marked = b"".join(
        p.encode() if isinstance(p, str) else mtmd.mtmd_default_marker() for p in prompt
    )
    images = [part for part in prompt if not isinstance(part, str)]
    pixels = [np.asarray(image).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)) for image in images]
    bitmaps = (mtmd.mtmd_bitmap_p_ctypes * len(images))(
        *(mtmd.mtmd_bitmap_init(*image.size, at) for image, at in zip(images, pixels, strict=True))
    )
    chunks, position = mtmd.mtmd_input_chunks_init(), llama_cpp.llama_pos()
    given = ctypes.byref(mtmd.mtmd_input_text(marked, len(marked), False, True))
    assert not mtmd.mtmd_tokenize(projector, chunks, given, bitmaps, len(images))
    end = ctypes.byref(position)
    assert not mtmd.mtmd_helper_eval_chunks(projector, context, chunks, 0, 0, 512, True, end)
    logprobs, size = [], case.cold.context.vocabulary_size
    for token in answer:
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (size,))
        logprobs.append(logits[token] - np.logaddexp.reduce(logits))
        one = (llama_cpp.llama_token * 1)(token)
        assert not llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(one, 1))
    mtmd.mtmd_free(projector)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return logprobs


@pytest.mark.parametrize(
    ("kernels", "batch_tokens"), [("stock", 512), ("stock", 17), ("auto", 512)]
)
def test_answers_are_those_of_llama_cpps_helper(case, kernels, batch_tokens):
    prompt = [text(0, 20), picture(1), text(1, 9), picture(2, 50, 90), picture(3), text(2, 5)]
    driver = case.start(kernels=kernels, batch_tokens=batch_tokens)
    rid = case.add(driver, prompt)
    expected = llama_cpps_logprobs(case, prompt, driver.run().tokens(rid))
    assert len(expected) == NEW_TOKENS
    np.testing.assert_allclose(driver.logprobs(rid), expected, atol=0.02)


def test_a_seen_image_is_not_encoded_again_and_another_of_its_size_shares_nothing(case):
    driver, opening, question = case.start(), text(0, 30), text(1, 30)
    whole = case.ask(driver, [opening, picture(1), question])
    assert case.ask(driver, [opening, picture(1), question]) <= 8
    case.ask(driver, [opening, picture(1), text(2, 30)])
    assert case.ask(driver, [opening, picture(1), text(3, 30)]) <= 30
    case.ask(driver, [text(4, 7), picture(1), question])
    assert driver.engine.counters()["encoded_images"] == 1
    nearly = picture(1)
    nearly.putpixel((39, 23), (1, 2, 3))
    for other in (picture(2), nearly):
        assert case.ask(driver, [opening, other, question]) >= 30 + 15
    assert driver.engine.counters()["encoded_images"] == 3 and whole > 60
    case.add(driver, [opening, picture(1), question], cache_salt="another tenant's")
    assert driver.run().engine.counters()["encoded_images"] == 4


def test_chats_with_images_share_steps_slots_and_a_small_cache(case):
    driver = case.start(max_seqs=2, kv_tokens=1024)
    chats = [[text(0, 20), picture(n % 3), text(n, 20)] for n in range(5)] + [[text(9, 50)]]
    for turn in range(2):
        rids = [case.add(driver, chat) for chat in chats]
        driver.run()
        for rid, chat in zip(rids, chats, strict=True):
            case.check(driver, rid, chat)
            chat += [picture(10 + turn, 24, 56), text(turn, 6)]


def test_preempted_requests_resume_with_their_images(case, request):
    if "per-slot" in request.node.name:
        pytest.skip("with a fixed share each, no request is ever preempted")
    driver, prompts = case.start(kv_tokens=512), [[text(n, 9), picture(n), "hk"] for n in range(4)]
    rids = [case.add(driver, prompt, 220) for prompt in prompts]
    assert driver.run().engine.counters()["preemptions"]
    for rid, prompt in zip(rids, prompts, strict=True):
        case.check(driver, rid, prompt, 220)


def test_the_disk_tier_keeps_an_images_cells(case, tmp_path):
    prompt = [text(0, 40), picture(1), text(1, 40)]
    for is_first in (True, False):
        driver = case.start(kv_disk=tmp_path)
        assert (case.ask(driver, prompt) > 8) == is_first
        assert driver.engine.counters()["encoded_images"] == is_first
        driver.engine.close()


def test_a_damaged_image_fails_alone(case):
    driver, prompt = case.start(), [text(0, 5), picture(1), text(1, 5)]
    cut = case.add(driver, prompt, file_of=lambda image: saved(image)[:60])
    whole = case.add(driver, prompt)
    assert "image 0 is damaged" in driver.run().finish(cut).message
    case.check(driver, whole, prompt)


def test_a_streams_tokens_are_sent_before_it_waits_for_an_image(case, monkeypatch):
    driver, events = case.start(kv_tokens=4096, speculate="off"), []
    stepper = driver.engine.stepper
    decode, advance = stepper._backend.decode, _Encoding.advance
    stepper.before_turn = lambda: events.append("sent")

    def noted_decode(batch, meanwhile):
        events.append("image" if batch.image else "tokens")
        return decode(batch, meanwhile)

    def noted_advance(*arguments, **options):
        events.append("slice")
        return advance(*arguments, **options)

    monkeypatch.setattr(stepper._backend, "decode", noted_decode)
    monkeypatch.setattr(_Encoding, "advance", noted_advance)
    driver.add("stream", max_new_tokens=900)
    rid = case.add(driver, [text(0, 5), picture(1), text(1, 5)])
    while not driver.rows[rid]:
        driver.step()
    assert {"slice", "image"} < set(events)
    assert not {("tokens", "slice"), ("tokens", "image")} & set(itertools.pairwise(events))


def test_a_stream_goes_on_while_an_image_is_encoded_and_an_abort_ends_that(case):
    driver, prompt = case.start(kv_tokens=4096), [text(0, 5), picture(1), text(1, 5)]
    images = driver.engine.stepper.images
    images._slice_seconds = 0  # so that the graph is left at every node
    driver.add("stream", max_new_tokens=900)
    aborted = case.add(driver, [text(0, 5), picture(2), text(1, 5)])
    while not (images._current and images._current[1]._graph):
        assert not driver.rows[aborted]
        driver.step()
    driver.abort(aborted)
    rid, before = case.add(driver, prompt), len(driver.tokens("stream"))
    while not images.count and not driver.rows[rid]:
        driver.step()
    assert len(driver.tokens("stream")) > before
    driver.abort("stream")
    case.check(driver.run(), rid, prompt)
    assert images.count == 1
