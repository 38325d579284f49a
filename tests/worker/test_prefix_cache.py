"""The real engine and caches, over a memory that fails on any misused cell."""

import random
import threading

import pytest

from tests.support.fake_engine import Rig
from tokenloom.worker import sequence
from tokenloom.worker.cache import disk, reusing, shared_cells
from tokenloom.worker.cache.disk import Disk
from tokenloom.worker.errors import Unknown
from tokenloom.worker.speculation.ngram import NgramProposer

FINGERPRINT = bytes(16)


def text(seed, length):
    return random.Random(seed).choices(range(48), k=length)


def cold(prompt, **options):
    return Rig().add("x", prompt, **{"seed": 1} | options).run().tokens("x")


def ask(rig, prompt, **options):
    """Run one request to its end, check its answer, and say how many tokens were cached."""
    rid = rig.answer(prompt, seed=1, **options)
    assert rig.tokens(rid) == cold(prompt, **options)
    return rig.cached(rid)


def test_the_longest_prefix_of_a_finished_request_is_reused_answer_included():
    rig, prompt = Rig(cache="cells"), text(0, 100)
    assert ask(rig, prompt) == 0
    assert ask(rig, prompt) == 99  # the last token is needed for its logits
    assert ask(rig, [*prompt[:60], 49, 49]) == 60
    assert ask(rig, [*prompt, *cold(prompt), 1, 2]) == 107
    assert rig.memory.used == 107 + 9 + 10


def test_a_running_requests_tokens_are_reused():
    rig, prompt = Rig(cache="cells"), text(0, 50)
    rig.add("running", prompt, max_new_tokens=200)
    for _ in range(20):
        rig.step()
    rig.add("late", prompt + rig.tokens("running")[:10]).step()
    assert rig.cached("late") == 59 and not rig.rows["running"][-1].finish_reason


@pytest.mark.parametrize(("cache", "slack"), [("cells", 0), ("checkpoints", 8 * 8)])
@pytest.mark.parametrize("own", [0, 40], ids=["forks", "different endings"])
def test_requests_that_arrive_together_prefill_their_prefix_once(cache, slack, own):
    rig = Rig(cache=cache, kv_tokens=4096)
    prompts = [text(0, 300) + [n] * own for n in range(8)]
    for n, prompt in enumerate(prompts):
        rig.add(str(n), prompt, seed=n)
    rig.run()
    assert rig.stepper.prefilled_tokens <= 300 + 8 * max(own, 1) + slack
    assert all(rig.tokens(str(n)) == cold(prompts[n], seed=n) for n in range(8))


def test_shared_cells_are_claimed_once():
    rig = Rig(cache="cells", kv_tokens=400)
    for n in range(8):
        rig.add(str(n), [*text(0, 300), n])
    rig.run()
    assert max(len(set(batch.slots)) for batch in rig.backend.batches) == 8
    assert not rig.scheduler.preemptions


@pytest.mark.parametrize("cache", ["cells", "checkpoints"])
def test_a_salt_keeps_tenants_apart(cache):
    rig, prompt = Rig(cache=cache), text(0, 100)
    salts = [None, *({"cache_salt": salt} for salt in ("a", "b", "", "a"))]
    cached = [ask(rig, prompt, custom_params=salt) for salt in salts]
    assert cached[:4] == [0] * 4 and cached[4] > 90


@pytest.mark.parametrize(("host_bytes", "cached"), [(1 << 20, 99), (0, 0)])
def test_evicted_entries_come_back_from_the_host_tier(host_bytes, cached):
    rig = Rig(cache="cells", kv_tokens=128, host_bytes=host_bytes)
    for seed in (0, 1, 2):
        ask(rig, text(seed, 100))
    assert ask(rig, text(0, 100)) == rig.events.hits["host"] == cached


def test_a_long_entry_leaves_the_device_a_piece_at_a_time(monkeypatch):
    monkeypatch.setattr(shared_cells, "_PIECE_CELLS", 50)
    rig, long = Rig(cache="cells", kv_tokens=420), text(0, 400)
    ask(rig, long)
    ask(rig, text(1, 30))
    assert rig.memory.used == 407 - 50 + 37
    assert ask(rig, long) == 399 and rig.events.hits["host"] == 399 - (407 - 50)


def test_the_host_tier_is_bounded_and_drops_its_oldest():
    rig = Rig(cache="cells", spare_ids=0, host_bytes=3000)  # two entries
    for seed in (0, 1, 2):
        ask(rig, text(seed, 100))
    assert [ask(rig, text(seed, 100)) for seed in (2, 1, 0)] == [99, 99, 0]


@pytest.mark.parametrize("cache", ["cells", "checkpoints"])
def test_preempted_requests_resume_without_computing_again(cache):
    rig = Rig(cache=cache, kv_tokens=300)
    for n in range(4):
        rig.add(str(n), text(n, 50), max_new_tokens=120, seed=1)
    rig.run()
    assert rig.scheduler.preemptions and rig.stepper.prefilled_tokens == 4 * 50
    assert rig.tokens("3") == cold(text(3, 50), max_new_tokens=120)


def test_checkpoints_serve_a_repeat_a_next_turn_and_then_an_edit():
    rig, prompt = Rig(cache="checkpoints"), text(0, 200)
    edits = [[*prompt[:150], token, *prompt[150:]] for token in (48, 49)]
    turns = [prompt, prompt, [*prompt, *cold(prompt), 5], *edits]
    assert [ask(rig, turn) for turn in turns] == [0, 192, 207, 0, 150]


def test_flushing_forgets_every_tier_and_tells_the_router(tmp_path):
    rig = Rig(
        cache="cells", kv_tokens=128, host_bytes=2000, disk=Disk(tmp_path, FINGERPRINT, 10**6)
    )
    for seed in range(3):
        ask(rig, text(seed, 100))
    stored = {entry.entry for entry in rig.report().stored}
    rig.engine.flush_caches()
    assert set(rig.report().evicted) == stored and len(stored) == 3
    rig.engine.close()
    assert not rig.memory.used and not list(tmp_path.rglob("*.kv"))


def restarted(folder, fingerprint=FINGERPRINT, capacity=10**6):
    return Rig(cache="cells", disk=Disk(folder, fingerprint, capacity))


@pytest.fixture
def saved(tmp_path):
    rig = restarted(tmp_path)
    ask(rig, text(0, 100))
    rig.engine.close()
    (path,) = tmp_path.rglob("*.kv")
    return path


def test_the_disk_tier_survives_a_restart_for_the_same_model_only(tmp_path, saved):
    assert ask(restarted(tmp_path, b"another model..."), text(0, 100)) == 0
    rig = restarted(tmp_path)
    assert ask(rig, text(0, 100)) == rig.events.hits["disk"] == 99


@pytest.mark.parametrize("offset", [0, 4, 10, 30, 40, 44, 48, 56, 60, 490, 600, -1, None])
def test_a_damaged_file_is_a_miss(tmp_path, saved, offset):
    data = bytearray(saved.read_bytes())
    if offset is None:
        del data[-9:]
    else:
        data[offset] ^= 1
    saved.write_bytes(data)
    rig = restarted(tmp_path)
    assert ask(rig, text(0, 100)) == 0
    rig.engine.close()
    assert not saved.exists()


def test_a_read_from_disk_is_announced_so_that_it_is_not_taken_for_a_hang(tmp_path, saved):
    rig, warnings = restarted(tmp_path), []
    rig.cache.warn_of_long_reads(warnings.append)
    for _ in range(2):
        ask(rig, text(0, 100))
    assert len(warnings) == 1 and warnings[0] > 0


def test_a_stop_waits_for_a_disk_that_is_behind(tmp_path, monkeypatch):
    write, is_free = Disk._write, threading.Event()
    monkeypatch.setattr(disk, "_MAX_UNWRITTEN_BYTES", 0)
    monkeypatch.setattr(Disk, "_write", lambda *given: is_free.wait() and write(*given))
    tier, label = Disk(tmp_path, FINGERPRINT, 10**6), disk.Label(bytes(16), bytes(4), 0)
    assert tier.write(label, b"first") and not tier.write(label, b"dropped")
    threading.Timer(0.1, is_free.set).start()
    assert tier.read(tier.write(label, b"last", wait=True), label) == b"last"
    assert tier.write(label, b"caught up")
    tier.close()


def test_a_write_does_not_look_through_the_disks_whole_backlog(tmp_path, monkeypatch):
    is_free, looks = threading.Event(), []
    monkeypatch.setattr(Disk, "_write", lambda *_: is_free.wait())
    monkeypatch.setattr("concurrent.futures.Future.done", lambda job: looks.append(job))
    tier, label = Disk(tmp_path, FINGERPRINT, 10**6), disk.Label(bytes(16), bytes(4), 0)
    paths = [tier.write(label, b"state") for _ in range(100)]
    is_free.set()
    tier.close()
    assert all(paths) and len(looks) < 100


@pytest.mark.parametrize("cache", ["cells", "checkpoints"])
def test_those_that_wait_for_a_prefix_cost_nothing_at_each_step(cache, monkeypatch):
    rig = Rig(cache=cache)
    for number in range(6):
        rig.add(str(number), text(0, 900))
    rig.step()
    with monkeypatch.context() as patch:
        patch.delattr(sequence, "pack"), patch.delattr(reusing, "common_length")
        for _ in range(10):
            rig.step()
    assert rig.run().cached("5") > 890


def test_the_disk_tier_is_bounded(tmp_path):
    rig = Rig(cache="cells", spare_ids=0, host_bytes=0, disk=Disk(tmp_path, FINGERPRINT, 3000))
    for seed in range(5):
        ask(rig, text(seed, 100))
    rig.engine.close()
    assert len(list(tmp_path.rglob("*.kv"))) == 2


@pytest.mark.parametrize("seed", range(60))
def test_no_mix_of_sharing_eviction_aborts_and_failures_changes_an_answer(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(shared_cells, "_PIECE_CELLS", (8, 20, 1024)[seed % 3])
    rig = Rig(
        cache=rng.choice(["cells", "cells", "checkpoints"]),
        kv_tokens=rng.choice([160, 400]),
        slots=rng.choice([2, 6]),
        host_bytes=rng.choice([0, 2500, 1 << 20]),
        spare_ids=rng.choice([0, 2, 20]),
        proposer=rng.choice([None, NgramProposer()]),
    )
    rig.stepper.while_computing = (lambda: None) if seed % 2 else None  # as on a GPU
    rig.scheduler.make_room = None  # never needed, if the count of free cells is exact
    texts, asked = [[]], {}
    for n in range(25):
        base = rng.choice(texts)
        prompt = (
            base[: rng.choice([len(base), rng.randint(0, 90)])] + text(n, rng.choice([1, 40]))
        )[:110]
        options = {"max_new_tokens": rng.choice([1, 30]), "seed": rng.randrange(2)}
        options["fields"] = {"logprob_start_len": rng.choice([-1, -1, len(prompt) // 2])}
        asked[str(n)] = cold(prompt, **options)
        texts.append(prompt + asked[str(n)])
        rig.add(str(n), prompt, **options)
        for _ in range(rng.choice([0, 0, 3, 20])):
            rig.step()
        if rng.random() < 0.1:
            rig.abort(rng.choice(list(asked)))
        if rng.random() < 0.05:
            rig.backend.fail_with = Unknown(-3)
    rig.run().step()
    for rid, expected in asked.items():
        ours = rig.tokens(rid)
        assert ours == (expected[: len(ours)] if rig.finish(rid).type == "abort" else expected)
    rig.engine.flush_caches()
    assert not rig.memory.used and not rig.store.tree
    assert rig.report().stored == []
