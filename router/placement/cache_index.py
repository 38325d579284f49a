"""Which workers hold which prefixes: what they have reported, and what they are working on."""

from typing import NamedTuple

from tokenloom.protocol import limits
from tokenloom.protocol.engine.reports import Stored
from tokenloom.router.placement.load import Load
from tokenloom.router.records.requests import Request
from tokenloom.runtime.prefix_tree import TOKEN_BYTES, Node, PrefixTree


class _Entry(NamedTuple):
    node: Node[Load]
    start: int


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

    def holders(self, request: Request) -> list[tuple[int, dict[Load, int]]]:
        """Returns the stretches of a prompt, from the start: where each ends, and who has it."""
        return self._tree.match(request.namespace, request.key)

    def add_request(self, request: Request, worker: Load) -> None:
        """Counts a running request's prompt as held by its worker."""
        node = self._tree.add(request.namespace, request.key, worker)
        self._in_flight[request] = node, worker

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
            holdings.entries[each.entry] = _Entry(node, each.start)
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
