"""A run of tokens, as the scheduler and the KV cache see it."""

from bisect import bisect_right
from dataclasses import dataclass, field

from tokenloom.protocol.engine.reports import NAMESPACE_BYTES
from tokenloom.protocol.engine.transfers import Source
from tokenloom.runtime.prefix_tree import TOKEN_BYTES, pack, unpack, whole_chunks
from tokenloom.runtime.tenants import Tenant
from tokenloom.worker.backend import AdapterSet


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """Tokens in one cache namespace, and how many of them have been computed."""

    tokens: list[int]
    namespace: bytes = bytes(NAMESPACE_BYTES)
    tenant: Tenant = field(default_factory=Tenant)
    computed: int = field(default=0, init=False)  # tokens that are in the KV cache
    slot: int = field(default=0, init=False)  # meaningful only while it runs
    cached: int | None = field(default=None, init=False)  # found there when it first ran
    # The first position whose logits are still wanted. None means only the last.
    wanted_from: int | None = field(default=None, init=False)
    # Where a step must end, so that the state can be saved.
    checkpoints: list[int] = field(default_factory=list, init=False)
    # While it waits: the sequence that is computing its prefix, and that prefix's length.
    follows: "tuple[Sequence, int] | None" = field(default=None, init=False)
    overtaken: int = field(default=0, init=False)  # by so many cells, while it waits for KV
    charged: int = field(default=0, init=False)  # tokens that it had computed before a preemption
    is_held: bool = field(default=False, init=False)  # out of steps, though it keeps its slot
    source: Source | None = field(default=None, init=False)  # of its prefix, until that is fetched
    is_fetching: bool = field(default=False, init=False)  # into its slot, and so out of steps
    cells_ahead: int = field(default=0, init=False)  # to be free when it starts, if it is alone
    adapters: AdapterSet = field(default=(), init=False)
    # Where each chunk of its images' cells begins and ends. No step's rows may cross one of these.
    image_edges: list[int] = field(default_factory=list, init=False)
    _packed: bytes = field(default=b"", init=False)

    @staticmethod
    def wanting(namespace: bytes, key: bytes) -> "Sequence":
        """Returns a sequence that never runs, and for which a cache may supply all of `key`."""
        sequence = Sequence([*unpack(key), 0], namespace)
        sequence._packed = key
        return sequence

    @property
    def packed(self) -> bytes:
        """Its tokens as a cache's key. Only new ones are packed, so none may have changed."""
        if new := self.tokens[len(self._packed) // TOKEN_BYTES :]:
            self._packed += pack(new)
        return self._packed

    @property
    def pending(self) -> int:
        """How many of its tokens are not in the KV cache yet."""
        return len(self.tokens) - self.computed

    @property
    def is_at_image(self) -> bool:
        """Whether the next of its tokens to be computed is a cell of an image."""
        return bool(self.image_edges) and self.pending > 0 and self.tokens[self.computed] < 0

    @property
    def awaits_encoder(self) -> bool:
        """Whether it is at an image that the projector has yet to encode."""
        return False

    @property
    def least_rows(self) -> int:
        """How many of its next tokens have to be in one step."""
        return 1

    @property
    def next_edge(self) -> int:
        """Where its next step must end at the latest, since cells and text cannot share one."""
        following = bisect_right(self.image_edges, self.computed)
        return min(self.image_edges[following : following + 1], default=len(self.tokens))

    def whole_chunks(self, length: int) -> int:
        """Returns the most of its first `length` tokens that cut no chunk of an image."""
        return whole_chunks(self.packed, length) if self.image_edges else length

    @property
    def first_output(self) -> int:
        """The first position that must go through the model, because no cache holds logits."""
        return len(self.tokens) - 1 if self.wanted_from is None else self.wanted_from
