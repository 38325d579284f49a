"""The runs in which clients embed, rerank, send images and choose adapters."""

from array import array
from typing import NamedTuple

from msgspec import structs

from tests.simulation.equipment import Equipment, as_seen, digest_of, vector_of
from tests.simulation.model import FIRST, Release, tint_of
from tests.simulation.nodes import Client, Worker
from tests.simulation.world import Asked, World
from tokenloom.protocol.client_wire import Embed, Inputs
from tokenloom.protocol.errors import DeadlineExceeded, TokenloomError, UnknownModel
from tokenloom.protocol.options import CallOptions, EmbeddingOptions
from tokenloom.router.client.embeddings import join_vectors

_EMBEDDER, _RERANKER = Equipment("embedder", "embed"), Equipment("reranker", "rerank")
_ADAPTERS = ("legal", "medical")
# Few, so that they are seen again, and several of each size.
_IMAGES = [bytes([*size, shown]) for size in [(3, 9), (9, 3), (12, 8)] for shown in range(3)]


class AskedVectors(NamedTuple):
    items: list[str]
    query: str | None
    call: CallOptions
    at: float = 0.0

    @property
    def task(self):
        return "embed" if self.query is None else "rerank"

    @property
    def ids(self):
        return [FIRST.tokenizer.encode((self.query or "") + item) for item in self.items]

    def message(self, may_watch):
        options = EmbeddingOptions(normalize=False)
        return Embed(0, Inputs(self.items, self.query), self.task, self.call, options)


class AskedWithFiles(Asked):
    def ids(self, release):
        return [each for file in self.images for each in as_seen(file)] + super().ids(release)

    @property
    def tint(self):
        scales = {self.call.model: 1.0} if self.call.model in _ADAPTERS else self.options.lora
        return tint_of([(digest_of(name), scale) for name, scale in (scales or {}).items()])


def _is_refusal_for_files(reply):
    """Whether a new call was turned away for want of an adapter or a projector."""
    said = str(reply) if isinstance(reply, TokenloomError) else ""
    names_a_flag = "--lora" in said or "--mmproj" in said
    return isinstance(reply, UnknownModel) or (names_a_flag and "was lost" not in said)


class _WithVectors(World):
    """A run that knows the right answer to a call that embeds or reranks."""

    is_vocabulary_fixed = False

    def __init__(self, seed, equipment, **settings):
        self.equipment = equipment  # by a worker's place
        self.expected_models = tuple(dict.fromkeys(each.model for each in equipment))
        self.embedder_releases = [FIRST]
        super().__init__(seed, workers=len(equipment), **settings)

    def new_worker(self, place):
        equipment = self.equipment[place]
        release = self.embedder_releases[-1] if equipment == _EMBEDDER else FIRST
        return Worker(self, equipment, release)

    def texts(self, count):
        rng = self.rng
        return ["".join(rng.choices("abc", k=rng.randint(1, 100))) for _ in range(count)]

    def judge(self, asked, replies):
        if not isinstance(asked, AskedVectors):
            return super().judge(asked, replies)
        (reply,) = replies
        if isinstance(reply, DeadlineExceeded) and asked.call.deadline:
            return "past their deadline"
        if isinstance(reply, TokenloomError):
            return self.excuse(asked, reply)
        got, ids = join_vectors(reply), asked.ids
        right = (
            [value for each in ids for value in vector_of(release, asked.task, each)]
            for release in self.embedder_releases
        )
        assert array("f", got.data).tolist() in right, "wrong vectors, or in the wrong order"
        assert got.prompt_tokens == sum(map(len, ids)), "a wrong count"
        self.tally["calls spread over workers"] += len({part.origin.worker for part in reply}) > 1
        return f"{asked.task} calls answered"


class MixedTasks(_WithVectors):
    """Three models, on workers that have different files, with all the trouble of `World`."""

    row_seconds = 0.001  # so that prefixes are worth fetching

    def __init__(self, seed):
        chat = Equipment("chat", mixes_adapters=seed % 2 == 0)
        chats = [
            chat._replace(adapters=_ADAPTERS, has_projector=True),
            chat._replace(adapters=_ADAPTERS[1:]),
            chat._replace(has_projector=True),
            chat,
        ]
        super().__init__(
            seed, [_EMBEDDER, _EMBEDDER, _RERANKER, *chats[: 1 + seed // 2 % 4]], requests=40
        )
        self.arrival_seconds = self.rng.choice([0.05, 0.3])
        self._fault_seconds /= 2  # there are more workers to share the faults
        if seed % 3 == 0:
            self.clock.after(1 + self.rng.random() * 2, self._replace_embedders)

    def next_request(self):
        rng, asked = self.rng, super().next_request()
        if rng.random() < 0.35:
            query = rng.choice([None, None, "which "])
            call = structs.replace(asked.call, model="reranker" if query else "embedder")
            return AskedVectors(self.texts(rng.choice([1, 3, 40])), query, call)
        model, options = rng.choice(["chat", "chat", *_ADAPTERS]), asked.options
        if model == "chat" and rng.random() < 0.4:
            scales = {name: rng.choice([0.5, 1.0]) for name in _ADAPTERS[rng.randrange(2) :]}
            options = structs.replace(options, lora=scales)
        images = tuple(rng.choices(_IMAGES, k=rng.choice([0, 0, 1, 1, 2])))
        call = structs.replace(asked.call, model=model)
        return AskedWithFiles(asked.text, "chat" if images else asked.form, call, options, images)

    def judge(self, asked, replies):
        needs_files = isinstance(asked, Asked) and (asked.images or asked.tint)
        if needs_files and _is_refusal_for_files(replies[0]):  # and so before any token
            return "refused while no worker had their files"
        verdict = super().judge(asked, replies)
        if verdict == "answered":
            self.tally["answered with images"] += bool(asked.images)
            self.tally["answered with adapters"] += bool(asked.tint)
        return verdict

    def _replace_embedders(self):
        """Gives the embedder other weights, of which no call may get only a part."""
        self.embedder_releases.append(Release(weights=1))
        self.tally["embedder rollouts"] += 1
        for place, worker in enumerate(self.workers[:2]):
            if not worker.is_going:
                worker.is_going = True
                self.rng.choice([worker.kill, lambda worker=worker: worker.do(worker.leave)])()
                self.replace(self.workers, place, lambda place=place: self.new_worker(place))


class EmbeddingFloods(_WithVectors):
    """One key embeds a corpus. Another's queries do not wait for it."""

    def __init__(self, seed):
        super().__init__(seed, [_EMBEDDER] * (1 + seed % 2), requests=8, routers=1)
        self.arrival_seconds = 0.5
        self._flooder = Client(self, key="flooder")

    def next_request(self):
        return AskedVectors(self.texts(1), None, CallOptions(tenant="light"))

    def judge(self, asked, replies):
        if asked.call.tenant == "light":
            assert self.clock.now - asked.at < 1.5, "the light tenant had to wait"
        return super().judge(asked, replies)

    def cause_trouble(self):
        for _ in range(8 * len(self.workers)):
            self.start(self._flooder, AskedVectors(self.texts(60), None, CallOptions()))
