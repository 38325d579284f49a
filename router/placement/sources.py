"""From which worker another should fetch a request's prefix, and whether that is worth the wait."""

import itertools
from collections import Counter
from collections.abc import Iterable

from tokenloom.protocol.engine.transfers import LEAST_FETCHED, Source, TransferPlan
from tokenloom.router.placement.cache_index import Path, reach_of
from tokenloom.router.placement.load import Eligible, Kind, Load, Supply
from tokenloom.router.records.requests import Decoding, Request
from tokenloom.runtime.prefix_tree import TOKEN_BYTES, common_length

PREFILL_WEIGHT = 1.5  # a request's own prefill also holds up its worker's other requests

_SAMPLE = 4  # of a stretch's first holders, and again of its latest
_LEAST_FETCH_COST = 0.25  # against computing: a copy takes both workers' time, and memory
_UNNOTICED_SECONDS = 0.1


def begin_fetch(request: Request, load: Load, path: Path) -> int:
    """Notes any peer that is to supply a prefix, and returns the tokens left to compute."""
    if supply := _find_supply(request, load, path):
        load.supplies[request] = supply
        supply.peer.supplying.add(request)
    have = supply.source.tokens if supply else reach_of(load, path)
    return len(request.key) // TOKEN_BYTES - have


def end_fetch(request: Request, load: Load) -> None:
    """Notes that a request needs nothing more of any peer."""
    if supply := load.supplies.pop(request, None):
        supply.peer.supplying.remove(request)


def plan_for(request: Request, load: Load, kinds: Counter[Kind]) -> TransferPlan | None:
    """Returns what a request's worker is to be told, in a pool of these kinds, if anything."""
    worker, hands_over = load.worker, False
    if not (worker.kv_address and request.may_transfer):
        return None
    if worker.role == "prefill" and not request.has_passed_prefill:
        hands_over = any(
            kind.role != "prefill" and kind.kv_fingerprint == worker.kv_fingerprint
            for kind in Eligible.among(kinds, request.needs).kinds
        )
    supply = load.supplies.get(request)
    cached = request.cached_tokens if request.handed_over_by else None
    plan = TransferPlan(supply.source if supply else None, hands_over, cached)
    return None if plan == TransferPlan() else plan


def prefill_cost(load: Load, path: Path, have: int, length: int) -> float:
    """Returns how many tokens it would take `load` as long to compute as to get a whole prompt."""
    end, holders = path[-1] if path else (0, {})
    if end - have < LEAST_FETCHED or not any(map(load.can_fetch_from, _some(holders))):
        return length - have
    cost = min(max(load.speed.fetch_row / load.speed.prefill_row, _LEAST_FETCH_COST), 1)
    return length - end + (end - have) * cost


def _find_supply(request: Request, load: Load, path: Path) -> Supply | None:
    """Picks the peer with the longest prefix that `load` lacks and would not compute sooner."""
    have, length = reach_of(load, path), len(request.key) // TOKEN_BYTES - 1
    seen = {load}
    for end, holders in reversed(path):
        if min(end, length) - have < LEAST_FETCHED:
            break
        peers = [peer for peer in _some(holders) if peer not in seen]
        seen.update(peers)
        supplies = [
            supply
            for peer in peers
            if load.can_fetch_from(peer) and reach_of(peer, path, have) == end
            if (supply := _supply_of(peer, request, min(end, length), path))
            and _is_worthwhile(supply, request, load, have)
        ]
        if supplies:
            return min(supplies, key=lambda s: (s.source.wait_seconds, len(s.peer.supplying)))
    return None


def _some(holders: dict[Load, int]) -> Iterable[Load]:
    if len(holders) <= 2 * _SAMPLE:
        return holders
    return [*itertools.islice(holders, _SAMPLE), *itertools.islice(reversed(holders), _SAMPLE)]


def _supply_of(peer: Load, request: Request, tokens: int, path: Path) -> Supply | None:
    """Says when a holder could give the first `tokens`, unless it is waiting for them itself."""
    holds = next(holders[peer] for end, holders in path if end >= tokens)
    address, row = peer.worker.kv_address, peer.speed.prefill_row
    ahead, soonest, has_streams = 0, None, False
    for other, uncomputed in peer.requests.items():
        if isinstance(other.state, Decoding):
            has_streams = True
            continue
        ahead += uncomputed
        if other.namespace == request.namespace and common_length(other.key, request.key) >= tokens:
            holds -= 1
            supply = peer.supplies.get(other)
            if soonest is None and not (supply and supply.source.is_computing):
                soonest = ahead - min(uncomputed, len(other.key) // TOKEN_BYTES - tokens)
    if holds > 0:
        # With no stream to protect, it takes long steps, and is half way through one on average.
        step = 0 if has_streams else min(ahead, peer.worker.ready.max_num_batched_tokens)
        return Supply(peer, Source(address, tokens, False, min(step * row / 2, 1e9)))
    if soonest is None:
        return None
    return Supply(peer, Source(address, tokens, True, min(soonest * row, 1e9)))


def _is_worthwhile(supply: Supply, request: Request, load: Load, have: int) -> bool:
    source, row = supply.source, load.speed.prefill_row
    if (source.tokens - have) * row < supply.peer.speed.step / 2:
        return False  # which it would take the peer even to see the question
    if load.kind.role == "decode" or request.handed_over_by:
        return True  # which is to compute no long prompt, and none twice
    own = (load.unprefilled + source.tokens - have) * row
    return source.wait_seconds <= PREFILL_WEIGHT * own + _UNNOTICED_SECONDS
