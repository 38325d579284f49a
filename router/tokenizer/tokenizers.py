"""The router's handle on one model's tokenizer processes. No method waits for one."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom.models.tokenizer import TokenizerSource
from tokenloom.protocol import limits
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.detokenizer_wire import Vocabulary
from tokenloom.protocol.transport.sockets import Wake
from tokenloom.router.tokenizer.jobs import NO_PARTS, ChatSetup, PromptParts, PromptSettings
from tokenloom.router.tokenizer.spare import LOAD_SECONDS, MODULE, Spare
from tokenloom.runtime.helpers import Helper, HelperCrashed, HelperTimedOut, JobCancelled
from tokenloom.runtime.lanes import Lane
from tokenloom.runtime.tenants import Tenant

_LONG_PROMPT_BYTES = 16 << 10
_IMAGE_BYTES_PER_BYTE = 64  # that take as long to hash as a byte of text does to tokenize
_LONG_PROCESSES = 2  # a tenant has only one at a time, so another's prompt finds one free
_TRIES = 2  # a crash may be no fault of the prompt's

_decode_vocabulary = Decoder[Vocabulary | str](Vocabulary | str)
_Reply = tuple[bytes, ChatSetup | None, PromptParts] | str
_decode_ids = Decoder[_Reply](_Reply)


class Loaded(NamedTuple):
    """The outcome of loading a tokenizer."""

    result: Vocabulary | str  # a string says what went wrong


class Encoded(NamedTuple):
    """The outcome of a job: packed token ids, or a string that says what went wrong."""

    job: int
    result: bytes | str
    setup: ChatSetup | None = None  # of a chat
    parts: PromptParts = NO_PARTS


@dataclass(frozen=True, eq=False, slots=True)
class _Job:
    number: int
    prompt: bytes
    settings: PromptSettings


class _Feeder:
    """Feeds one process, one job at a time, and replaces it when it dies."""

    def __init__(
        self,
        source: bytes,
        post: Callable[[Loaded | Encoded], None],
        is_for_long: bool,
        spare: Spare | None = None,
    ) -> None:
        self._spare = spare
        self._source = source
        self._post = post
        self._is_for_long = is_for_long
        self._helper: Helper | None = None

    def open(self) -> None:
        if not self._is_for_long:
            try:
                self._post(Loaded(_decode_vocabulary(self._start()[1])))
            except (HelperCrashed, HelperTimedOut):
                self._post(Loaded("the tokenizer crashed or hung"))

    def run(self, job: _Job, is_wanted: Callable[[], bool]) -> None:
        with suppress(JobCancelled):
            self._post(self._encode(job, is_wanted))

    def close(self) -> None:
        if self._helper:
            self._helper.kill()

    def _encode(self, job: _Job, is_wanted: Callable[[], bool]) -> Encoded:
        problem, seconds = "crashed", limits.TOKENIZE_SECONDS
        for _ in range(_TRIES):
            try:
                helper = self._helper
                if helper is None or not helper.is_alive:
                    helper, _ = self._start()
                parts = job.prompt, encode(job.settings)
                reply = _decode_ids(helper.ask(*parts, seconds=seconds, is_wanted=is_wanted))
                return (
                    Encoded(job.number, reply)
                    if isinstance(reply, str)
                    else Encoded(job.number, *reply)
                )
            except HelperCrashed:
                continue
            except HelperTimedOut:
                problem = f"took over {seconds:g} seconds"
                break
        fix = "shorten any very long run of one character"
        return Encoded(job.number, f"the tokenizer {problem} on this prompt; {fix}")

    def _start(self) -> tuple[Helper, bytes]:
        self.close()
        helper = self._spare.take() if self._spare else None
        helper = self._helper = helper or Helper("the tokenizer", MODULE, self._is_for_long)
        return helper, helper.ask(self._source, seconds=LOAD_SECONDS)


class Tokenizers:
    """Tokenizes one model's prompts in other processes, in fair turns among the tenants.

    Long prompts have processes of their own, started on first use, so short ones never wait.
    """

    def __init__(self, source: TokenizerSource, wake: Wake, spare: Spare | None = None) -> None:
        self._wake = wake
        self._results: deque[Loaded | Encoded] = deque()
        self._jobs: dict[int, _Job] = {}
        encoded = encode(source)
        self._short = Lane[_Job]("tokenizer", [_Feeder(encoded, self._post, False, spare)])
        feeders = [_Feeder(encoded, self._post, is_for_long=True) for _ in range(_LONG_PROCESSES)]
        self._long = Lane[_Job]("tokenizer", feeders)

    def submit(self, number: int, tenant: Tenant, prompt: bytes, settings: PromptSettings) -> None:
        """Queues an encoded prompt. Its `Encoded` will be among the `results`."""
        job = self._jobs[number] = _Job(number, prompt, settings)
        self._lane_of(job).put(job, tenant)

    def cancel(self, number: int) -> None:
        """Drops a job, and kills the process that is spending time on it."""
        if job := self._jobs.pop(number, None):
            self._lane_of(job).cancel(job)

    def results(self) -> Iterator[Loaded | Encoded]:
        """Yields the results that have come, each once."""
        while self._results:
            result = self._results.popleft()
            if isinstance(result, Loaded) or self._jobs.pop(result.job, None) is not None:
                yield result

    def close(self) -> None:
        """Stops the processes."""
        self._short.close()
        self._long.close()

    def _lane_of(self, job: _Job) -> Lane[_Job]:
        size = len(job.prompt) + sum(map(len, job.settings.images)) // _IMAGE_BYTES_PER_BYTE
        return self._long if size > _LONG_PROMPT_BYTES else self._short

    def _post(self, result: Loaded | Encoded) -> None:
        self._results.append(result)
        self._wake.signal()
