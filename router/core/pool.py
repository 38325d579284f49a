"""One revision of a model: its workers, the vocabulary that they share, and their queue."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, cast
from zlib import crc32

from msgspec import structs

from tokenloom.protocol.chat_format import FormatName
from tokenloom.protocol.detokenizer_wire import Vocabulary
from tokenloom.protocol.engine.adapter import PROMPT_LENGTH
from tokenloom.protocol.engine.handshake import WorkerFacts
from tokenloom.protocol.errors import ContextExceeded, InvalidRequest, RequestFailed, TokenloomError
from tokenloom.protocol.model_info import ModelInfo
from tokenloom.protocol.options import GenerationOptions
from tokenloom.protocol.sampling_defaults import Defaults, usable
from tokenloom.protocol.status import Latencies
from tokenloom.protocol.tasks import wrong_task
from tokenloom.protocol.template_args import read_template_args
from tokenloom.router.core.layouts import Layouts
from tokenloom.router.core.offers import Offers
from tokenloom.router.placement.placer import Placer
from tokenloom.router.records.calls import Call
from tokenloom.router.records.parts import Part
from tokenloom.router.records.requests import Request
from tokenloom.router.records.revisions import Revision
from tokenloom.router.records.workers import Capabilities, Worker
from tokenloom.router.tokenizer.first_release import tool_format

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Counters:
    """What is counted under a model's name, over all its revisions."""

    latencies: Latencies = field(default_factory=Latencies)
    generated_tokens: int = 0
    embedded_inputs: int = 0
    embedded_tokens: int = 0
    adapter_requests: Counter[str] = field(default_factory=Counter)  # by name


class Pool:
    """The workers that can carry on each other's answers. The first of ours sets the revision."""

    def __init__(
        self, name: str, key: str, number: int, placer: Placer, counters: Counters, layouts: Layouts
    ) -> None:
        self.name = name
        self.key = key
        self.number = number  # by which the detokenizers know its vocabulary
        self.placer = placer
        self.counters = counters
        self.layouts = layouts
        self.offers = Offers()
        self.workers = placer.loads.keys()
        self.leaving: dict[Worker, None] = {}
        self.tokenizer = key  # the one that it uses
        self.revision: Revision | None = None
        self.started = 0.0  # when its oldest worker did
        self.vocabulary: Vocabulary | None = None  # once it has loaded
        self.vocabulary_hash = ""  # once it is on the way
        self.sampling_defaults: Defaults = {}
        self.template_args: dict[str, Any] = {}  # for those that a chat leaves out
        self._workers_template: str | None = None  # instead of the vocabulary's
        self._workers_format: FormatName | None = None
        self._capabilities = Counter[Capabilities]()  # how many workers have each
        self._description: ModelInfo | None = None

    @property
    def is_ready(self) -> bool:
        """Whether a new call can be answered."""
        return self.vocabulary is not None and self.placer.has_working

    @property
    def longest_context(self) -> int:
        """The longest context of any of its workers, or 0."""
        return max((each.context for each in self._capabilities), default=0)

    @property
    def fingerprint(self) -> str:
        """A short text that changes with its description. `vocabulary_of` reads its first part."""
        vocabulary = self.vocabulary
        ends = (vocabulary.bos_id, vocabulary.eos_id) if vocabulary else ()
        defaults = sorted(self.sampling_defaults.items()) or ""
        kind = self.offers.task.removeprefix("generate") + "images" * bool(self.offers.projector)
        rest = crc32(f"{ends}{self.template}{self.chat_format or ''}{defaults}{kind}".encode())
        return f"{self.vocabulary_hash}-{self.longest_context}-{rest:x}"

    @property
    def template(self) -> str | None:
        """The chat template: its workers' --chat-template, or else the model's own."""
        return self._workers_template or (
            self.vocabulary.chat_template if self.vocabulary else None
        )

    @property
    def chat_format(self) -> FormatName | None:
        """The format that --chat-format names, on its workers or else on the router."""
        return self._workers_format or (self.vocabulary.chat_format if self.vocabulary else None)

    def name_for(self, call: Call) -> str:
        """Returns the name under which it answers a call: its model's, or that of an adapter."""
        return call.options.model if call.options.model in self.offers.adapters else self.name

    def takes(self, call: Call) -> bool:
        """Says whether it can answer a call, if only on a worker that is about to leave."""
        if self.is_ready:
            return True
        return self.vocabulary is not None and any(each.takes(call) for each in self.leaving)

    def has(self, vocabulary: str, revision: str) -> bool:
        """Says whether it may be of this vocabulary and this revision. Empty means any."""
        if revision and self.revision and not self.revision.may_be(Revision.parse(revision)):
            return False
        return not (vocabulary and self.vocabulary_hash) or vocabulary == self.vocabulary_hash

    def missing(self) -> str | None:
        """Says why no request can even be tried, with the fix, or returns None."""
        if not self.workers:
            return f"the router has no worker for {self.name!r}; start one with `tokenloom worker`"
        if self.placer.are_all_stalled:
            return "every worker is stuck; see their logs, and restart them"
        if self.vocabulary is None:
            return "no worker has supplied a vocabulary; start the router with --model"
        return None

    def refusal(self, request: Request) -> TokenloomError | None:
        """Says why none of its workers can run a request. Without workers, it cannot tell."""
        needs, offers = request.needs, self._capabilities
        if self.offers.task != "generate" and not isinstance(request, Part):
            return wrong_task(repr(self.name), self.offers.task, "generate")  # it came before them
        if not offers or any(offer.cover(needs) for offer in offers):
            return None
        if contexts := [offer.context for offer in offers if needs.features <= offer.features]:
            tokens = min(len(request.source.tokens) + len(request.output), needs.context)
            return ContextExceeded(max(contexts), tokens, needs.context - tokens)
        if error := self.offers.explain_lack(self.name, needs.features):
            return error
        lacking = min((needs.features - offer.features for offer in offers), key=len)
        if PROMPT_LENGTH in lacking:
            return RequestFailed(
                "its worker was lost, and only a tokenloom worker can carry on a grammar or a "
                "penalty; send the request again"
            )
        return InvalidRequest(
            f"no worker of {self.name!r} supports {min(lacking)}; leave it out, or add a "
            "tokenloom worker as new as the router"
        )

    def is_only_of_its_kind(self, worker: Worker) -> bool:
        """Says whether no other of its workers has the same capabilities as this one."""
        return self._capabilities[worker.capabilities] == 1

    def lacks_files(self, request: Request) -> bool:
        """Says whether no worker has a request's adapters and projector, as during a restart."""
        return self.offers.explain_lack(self.name, request.needs.features) is not None

    def count_adapters(self, options: GenerationOptions, requests: int) -> None:
        """Counts new requests for each adapter that their options have."""
        for adapter in self.offers.adapters.values() if options.lora else ():
            if adapter.digest in (options.lora or ()):
                self.counters.adapter_requests[adapter.name] += requests

    def add_worker(self, worker: Worker, started: float) -> None:
        """Adds a worker, which started at that time by the router's clock."""
        self.started = min(self.started, started) if self.workers else started
        self._capabilities[worker.capabilities] += 1
        self.placer.add_worker(worker)
        self.offers.update(self.workers)
        self._description = None

    def remove_worker(self, worker: Worker) -> bool:
        """Removes a worker that has no requests. Returns whether it was the last of its kind."""
        self._capabilities -= Counter([worker.capabilities])
        self.leaving.pop(worker, None)
        self.placer.remove_worker(worker)
        self.offers.update(self.workers)
        self._description = None
        return worker.capabilities not in self._capabilities

    def begin_leaving(self, worker: Worker, now: float) -> None:
        """Has a worker take only what came before now, and only if no other can."""
        if worker not in self.leaving:
            worker.leaving_since, self.leaving[worker] = now, None
            self.placer.reclassify(worker)

    def set_revision(self, revision: Revision, facts: WorkerFacts) -> None:
        """Takes the revision of a worker that is joining, and what its flags say of the model."""
        self.revision, self._workers_template = revision, facts.chat_template
        self._workers_format = cast(FormatName, facts.chat_format) or None
        self.sampling_defaults = usable(facts.sampling_defaults)
        self.template_args = read_template_args(facts.template_args)

    def set_vocabulary(self, vocabulary: Vocabulary) -> Vocabulary:
        """Takes the vocabulary that its tokenizer has loaded, and returns it with its name."""
        self.vocabulary = structs.replace(vocabulary, model=self.name, revision=self.number)
        has_chats = self.offers.task == "generate"
        if vocabulary.template_problem and has_chats and not self._workers_template:
            log.warning("%r: %s", self.name, vocabulary.template_problem)
        self._description = None
        return self.vocabulary

    def describe(self) -> ModelInfo:
        """Returns what a client has to know of the model, which must have a vocabulary."""
        vocabulary = self.vocabulary
        assert vocabulary
        self._description = self._description or ModelInfo(
            name=self.name,
            fingerprint=self.fingerprint,
            max_model_len=self.longest_context,
            tool_format=tool_format(self.template, self.chat_format),
            pieces=vocabulary.pieces,
            control_ids=frozenset(vocabulary.control_ids),
            adds_space=vocabulary.adds_space,
            bos_id=vocabulary.bos_id,
            eos_id=vocabulary.eos_id,
            chat_template=self.template,
            end_ids=tuple(vocabulary.end_ids),
            sampling_defaults=self.sampling_defaults,
            task=self.offers.task,
            takes_images=bool(self.offers.projector),
        )
        return self._description
