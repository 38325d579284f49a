"""Which prefixes a new worker starts with, and who takes those of one that is leaving."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterator

from tokenloom.protocol import limits
from tokenloom.protocol.engine.transfers import LEAST_FETCHED, Prefix
from tokenloom.router.placement.cache_index import CacheIndex, Entry, reach_of
from tokenloom.router.placement.load import Load, Standing
from tokenloom.runtime.prefix_tree import TOKEN_BYTES, PrefixTree

_MOST_PEERS, _MOST_ENTRIES = 16, 4096  # that are compared, so that the router does not pause


def for_newcomer(index: CacheIndex, newcomer: Load, loads: Collection[Load]) -> list[Prefix]:
    """Returns the most used prefixes that its peers have, up to the size of its KV cache."""
    used = (each for each in loads if each.last_placed and newcomer.can_fetch_from(each))
    peers = heapq.nlargest(_MOST_PEERS, used, key=lambda each: each.last_placed)
    entries: list[Entry] = []
    for peer in peers:
        shares = limits.MAX_WARM_PREFIXES // len(peers), _MOST_ENTRIES // len(peers)
        entries += index.most_used(peer, *shares, only_reused=True)
    chosen, prefixes = PrefixTree[None](), []
    room = newcomer.worker.ready.kv_cache_size_tokens or 0
    for entry in _within_limits(sorted(entries, key=lambda each: -each.hits)):
        if (before := chosen.held_tokens) >= room:
            break
        chosen.add(entry.namespace, entry.key, None)
        if chosen.held_tokens > before:
            prefixes.append(_as_prefix(entry))
    return prefixes


def for_heirs(index: CacheIndex, leaver: Load, loads: Collection[Load]) -> dict[Load, list[Prefix]]:
    """Shares out the prefixes that only a leaving worker has, the most used first."""
    heirs = [e for e in loads if e.kind.standing == Standing.WELL and e.can_fetch_from(leaver)]
    heirs.sort(key=lambda each: (each.kind.role != leaver.kind.role, each.last_placed))
    heirs = [each for each in heirs[:_MOST_PEERS] if each.kind.role == heirs[0].kind.role]
    if not heirs:
        return {}
    entries = list(_within_limits(index.most_used(leaver, limits.MAX_WARM_PREFIXES, _MOST_ENTRIES)))
    given, tokens, heir_of = PrefixTree[Load](), Counter[Load](), {}
    # The longest first, so that the stretches and the checkpoints of one text stay together.
    for entry in sorted(entries, key=lambda each: -len(each.key)):
        length, path = len(entry.key) // TOKEN_BYTES, index.match(entry.namespace, entry.key)
        if not path or any(holder.kind.standing == Standing.WELL for holder in path[-1][1]):
            continue
        theirs = given.match(entry.namespace, entry.key)
        lacking = {e: length - max(reach_of(e, path), reach_of(e, theirs)) for e in heirs}
        heir = heir_of[entry] = min(heirs, key=lambda e: lacking[e] and lacking[e] + tokens[e])
        tokens[heir] += lacking[heir]
        given.add(entry.namespace, entry.key, heir)
    shares: dict[Load, list[Prefix]] = {}
    for entry in filter(heir_of.__contains__, entries):
        shares.setdefault(heir_of[entry], []).append(_as_prefix(entry))
    return shares


def _within_limits(entries: list[Entry]) -> Iterator[Entry]:
    room = limits.MAX_WARM_TOKENS * TOKEN_BYTES
    for entry in entries:
        if LEAST_FETCHED * TOKEN_BYTES <= len(entry.key) <= room:
            room -= len(entry.key)
            yield entry


def _as_prefix(entry: Entry) -> Prefix:
    return Prefix(entry.holder.worker.kv_address, entry.namespace, entry.key)
