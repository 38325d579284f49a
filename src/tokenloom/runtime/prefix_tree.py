"""A radix tree over token ids that says who holds which stretch of which prompt.

Keys are packed tokens, so that comparing a long prefix is one `memcmp`. Each cache namespace has
its own root. A match never ends inside a chunk of an image's cells, which is reused whole or not
at all.
"""

import struct
from collections.abc import Iterator
from typing import Generic, TypeVar

from tokenloom.protocol.engine.images import INNER_CELL_BITS

TOKEN_BYTES = 4

Holder = TypeVar("Holder")


def pack(tokens: list[int]) -> bytes:
    """Packs token ids into a key, with `TOKEN_BYTES` for each."""
    return struct.pack(f"<{len(tokens)}i", *tokens)


def unpack(key: bytes) -> tuple[int, ...]:
    """Returns the token ids in a key."""
    return struct.unpack_from(f"<{len(key) // TOKEN_BYTES}i", key)


def common_length(one: bytes, other: bytes) -> int:
    """Returns how many leading tokens two keys have in common."""
    low, high = 0, min(len(one), len(other)) // TOKEN_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        start = low * TOKEN_BYTES
        if one.startswith(other[start : middle * TOKEN_BYTES], start):
            low = middle
        else:
            high = middle - 1
    return low


def whole_chunks(key: bytes, length: int) -> int:
    """Returns `length`, or if that would cut a chunk of an image's cells, where that begins."""
    while length and key[length * TOKEN_BYTES - 1] >= INNER_CELL_BITS:
        length -= 1
    return length


class Node(Generic[Holder]):
    """A stretch of tokens in the tree, with those who hold it."""

    __slots__ = ("children", "edge", "end", "endings", "hits", "holders", "parent")

    def __init__(self, parent: "Node[Holder] | None", edge: bytes, end: int) -> None:
        self.parent = parent
        self.edge = edge  # a root's is its cache namespace
        self.end = end  # in tokens from the root
        self.children: dict[bytes, Node[Holder]] = {}  # by their first token
        self.holders: dict[Holder, int] = {}  # to how many times each holds it
        self.endings = 0
        self.hits = 0.0  # on each of its tokens, on average, for a tree's user to count

    @property
    def key(self) -> bytes:
        """All the packed tokens up to its end."""
        return b"".join(reversed([node.edge for node in self.lineage()]))

    def lineage(self) -> "Iterator[Node[Holder]]":
        """Yields this stretch and each before it, back to the first."""
        node = self
        while node.parent:
            yield node
            node = node.parent


class PrefixTree(Generic[Holder]):
    """An index of who holds which tokens of which prompts, by cache namespace and prefix."""

    def __init__(self) -> None:
        self._roots: dict[bytes, Node[Holder]] = {}
        self.held_tokens = 0  # each counted once, however many hold it

    def __bool__(self) -> bool:
        return bool(self._roots)

    def match(self, namespace: bytes, key: bytes) -> list[tuple[int, dict[Holder, int]]]:
        """Returns the stretches along `key`, from its start: where each ends, and who holds it."""
        path: list[tuple[int, dict[Holder, int]]] = []
        node, reached = self._roots.get(namespace), 0
        while node:
            offset = node.end * TOKEN_BYTES
            child = node.children.get(key[offset : offset + TOKEN_BYTES])
            if child is None:
                break
            goes_on = key.startswith(child.edge, offset)
            end = child.end if goes_on else node.end + common_length(child.edge, key[offset:])
            if (end := whole_chunks(key, end)) > reached:
                path.append((reached := end, child.holders))
            node = child if goes_on else None
        return path

    def match_length(self, namespace: bytes, key: bytes) -> int:
        """Returns how many leading tokens of `key` are in the tree, whether held or not."""
        path = self.match(namespace, key)
        return path[-1][0] if path else 0

    def add(self, namespace: bytes, key: bytes, holder: Holder, start: int = 0) -> Node[Holder]:
        """Records that `holder` has the tokens of `key` from `start` on.

        Returns the node to give to `remove`.
        """
        root = self._roots.get(namespace) or self._roots.setdefault(
            namespace, Node(None, namespace, 0)
        )
        node = last = _descend(_descend(root, key[: start * TOKEN_BYTES]), key)
        last.endings += 1
        while node.parent and node.end > start:
            if not node.holders:
                self.held_tokens += node.end - node.parent.end
            node.holders[holder] = node.holders.get(holder, 0) + 1
            node = node.parent
        return last

    def remove(self, node: Node[Holder], holder: Holder, start: int = 0) -> None:
        """Undoes the `add` that returned `node`, and prunes the nodes that are no longer needed."""
        node.endings -= 1
        while parent := node.parent:
            if node.end > start:
                node.holders[holder] -= 1
                if not node.holders[holder]:
                    del node.holders[holder]
                    if not node.holders:
                        self.held_tokens -= node.end - parent.end
            _tidy(node, parent)
            node = parent
        if not node.children and not node.endings:
            del self._roots[node.edge]


def _descend(node: Node[Holder], key: bytes) -> Node[Holder]:
    """Returns the node that ends where `key` does, making it if need be."""
    while (offset := node.end * TOKEN_BYTES) < len(key):
        first = key[offset : offset + TOKEN_BYTES]
        child = node.children.get(first)
        if child is None:
            child = node.children[first] = Node(node, key[offset:], len(key) // TOKEN_BYTES)
        elif not key.startswith(child.edge, offset):
            # The lower half keeps the node's identity, because callers hold on to it.
            shared = common_length(child.edge, key[offset:])
            lower, cut = child, shared * TOKEN_BYTES
            child = node.children[first] = Node(node, lower.edge[:cut], node.end + shared)
            child.holders, child.hits = dict(lower.holders), lower.hits
            lower.parent, lower.edge = child, lower.edge[cut:]
            child.children[lower.edge[:TOKEN_BYTES]] = lower
        node = child
    return node


def _tidy(node: Node[Holder], parent: Node[Holder]) -> None:
    if node.endings or len(node.children) > 1:
        return
    first = node.edge[:TOKEN_BYTES]
    if not node.children:
        del parent.children[first]
        return
    (child,) = node.children.values()
    if child.holders == node.holders:
        above, below = len(node.edge), len(child.edge)
        child.hits = (node.hits * above + child.hits * below) / (above + below)
        child.parent, child.edge = parent, node.edge + child.edge
        parent.children[first] = child
