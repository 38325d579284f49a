"""Which workers hold which prefixes: what they have reported, and what they are working on."""

import heapq
import itertools
from typing import NamedTuple

from tokenloom.protocol import limits
from tokenloom.protocol.engine.reports import Stored
from tokenloom.router.placement.load import Load
from tokenloom.router.records.requests import Request
from tokenloom.runtime.prefix_tree import TOKEN_BYTES, Node, PrefixTree

Path = list[tuple[int, dict[Load, int]]]  # a prompt's stretches: where each ends, and who has it


class Entry(NamedTuple):
    """A prefix that a worker has reported, and how often its tokens were reused, on average."""

    holder: Load
    namespace: bytes
    key: bytes
    hits: float


class _Entry(NamedTuple):
    node: Node[Load]
    start: int
    namespace: bytes


class _Holdings:
    def __init__(self) -> None:
        self.entries: dict[int, _Entry] = {}  # oldest first
        self.tokens = 0


class CacheIndex:
    """One prefix tree of all that a model's workers have cached or are computing."""

    def __init__(self) -> None:
        self._tree = PrefixTree[Load]()
        self._reported: dict[Load, _Holdings] = {}
        self._in_flight: dict[Request, tuple[Node[Load], Load]] = {}

    def __bool__(self) -> bool:
        return bool(self._tree)

    def match(self, namespace: bytes, key: bytes) -> Path:
        """Returns the stretches of a prompt that are known, from its start."""
        return self._tree.match(namespace, key)

    def most_used(
        self, worker: Load, count: int, among: int, only_reused: bool = False
    ) -> list[Entry]:
        """Returns the most used of a worker's latest `among` entries, and of equals the later.

        With `only_reused`, each is cut after the last token that a second request has had.
        """
        found: dict[Node[Load], tuple[float, bytes]] = {}
        entries = self._reported.get(worker, _Holdings()).entries.values()
        for entry in itertools.islice(reversed(entries), among):
            used = [node for node in entry.node.lineage() if node.hits or not only_reused]
            if used and used[0] not in found:
                hits = sum([node.hits * len(node.edge) for node in used]) / TOKEN_BYTES
                found[used[0]] = hits / used[0].end, entry.namespace
        return [
            Entry(worker, namespace, node.key, hits)
            for node, (hits, namespace) in heapq.nlargest(count, found.items(), lambda e: e[1][0])
        ]

    def add_request(self, request: Request, worker: Load) -> None:
        """Counts a running request's prompt as held by its worker."""
        node = self._tree.add(request.namespace, request.key, worker)
        self._in_flight[request] = node, worker
        for each in () if request.attempt else node.lineage():
            each.hits += len(each.holders) > 1 or each.holders[worker] > 1

    def remove_request(self, request: Request) -> None:
        """Stops counting a request's prompt. The worker reports whatever it keeps."""
        if held := self._in_flight.pop(request, None):
            self._tree.remove(*held)

    def update(self, worker: Load, stored: list[Stored], evicted: list[int]) -> None:
        """Applies a worker's report, and forgets its oldest entries beyond the limits."""
        holdings = self._reported.setdefault(worker, _Holdings())
        for number in evicted:
            self._evict(worker, holdings, number)
        for each in stored:
            length, rest = divmod(len(each.key), TOKEN_BYTES)
            if rest or not 0 <= each.start < length:
                continue
            self._evict(worker, holdings, each.entry)
            node = self._tree.add(each.namespace, each.key, worker, each.start)
            holdings.entries[each.entry] = _Entry(node, each.start, each.namespace)
            holdings.tokens += length
        while (
            len(holdings.entries) > limits.MAX_INDEXED_ENTRIES
            or holdings.tokens > limits.MAX_INDEXED_TOKENS
        ):
            self._evict(worker, holdings, next(iter(holdings.entries)))

    def remove_worker(self, worker: Load) -> None:
        """Forgets all that a worker has reported."""
        for entry in self._reported.pop(worker, _Holdings()).entries.values():
            self._tree.remove(entry.node, worker, entry.start)

    def _evict(self, worker: Load, holdings: _Holdings, number: int) -> None:
        if entry := holdings.entries.pop(number, None):
            holdings.tokens -= entry.node.end
            self._tree.remove(entry.node, worker, entry.start)


def reach_of(worker: Load, path: Path, start: int = 0) -> int:
    """Returns how far a worker has a prompt without a gap, from the position `start` on."""
    for end, holders in path:
        if end > start:
            if worker not in holders:
                break
            start = end
    return start
