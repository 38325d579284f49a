"""The router's handle on one model's tokenizer processes. No method waits for one."""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from multiprocessing import Pipe
from typing import NamedTuple

from tokenloom.models.tokenizer import TokenizerSource
from tokenloom.protocol import limits
from tokenloom.protocol.client_wire import ChatPrompt, TextPrompt
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.detokenizer_wire import Vocabulary
from tokenloom.protocol.transport.sockets import Wake
from tokenloom.runtime.children import Child

_LONG_PROMPT_BYTES = 16 << 10
_LOAD_SECONDS = 120.0

_decode_vocabulary = Decoder[Vocabulary | str](Vocabulary | str)
_decode_ids = Decoder[tuple[bytes] | str](tuple[bytes] | str)


class Loaded(NamedTuple):
    """The outcome of loading a tokenizer."""

    result: Vocabulary | str  # a string says what went wrong


class Encoded(NamedTuple):
    """The outcome of a job: packed token ids, or a string that says what went wrong."""

    job: int
    result: bytes | str


class _ChildFailed(Exception):
    pass


class _Process:
    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._child = Child(
                "the tokenizer",
                "tokenloom.router.tokenizer.child",
                [str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
            )

    @property
    def is_alive(self) -> bool:
        return self._child.process.poll() is None

    def ask(self, message: bytes, seconds: float) -> bytes:
        try:
            self._pipe.send_bytes(message)
            if self._pipe.poll(seconds):
                return self._pipe.recv_bytes()
            reason = f"the tokenizer took over {seconds:g} seconds"
        except (EOFError, OSError):
            reason = "the tokenizer crashed"
        self.kill()
        raise _ChildFailed(reason)

    def kill(self) -> None:
        self._child.process.kill()
        self._child.stop()


class _Feeder(threading.Thread):
    """Feeds one process, one job at a time, and replaces it when it dies."""

    def __init__(self, source: bytes, owner: "Tokenizers", announce: bool) -> None:
        super().__init__(name="tokenizer", daemon=True)
        self._source = source
        self._owner = owner
        self._announce = announce
        self._jobs: OrderedDict[int, bytes] = OrderedDict()
        self._changed = threading.Condition()
        self._process: _Process | None = None
        self._closed = False

    def put(self, job: int, prompt: bytes) -> None:
        with self._changed:
            self._jobs[job] = prompt
            self._changed.notify()

    def cancel(self, job: int) -> None:
        with self._changed:
            self._jobs.pop(job, None)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
            if self._process:
                self._process.kill()

    def run(self) -> None:
        if self._announce:
            try:
                self._owner.post(Loaded(self._start()[1]))
            except _ChildFailed as error:
                self._owner.post(Loaded(str(error)))
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if self._closed:
                    return
                job, prompt = self._jobs.popitem(last=False)
            self._owner.post(Encoded(job, self._encode(prompt)))

    def _encode(self, prompt: bytes) -> bytes | str:
        try:
            process = self._process
            if process is None or not process.is_alive:
                process, _ = self._start()
            reply = _decode_ids(process.ask(prompt, limits.TOKENIZE_SECONDS))
            return reply if isinstance(reply, str) else reply[0]
        except _ChildFailed as error:
            return f"{error} on this prompt; shorten any very long run of one character"

    def _start(self) -> tuple[_Process, Vocabulary]:
        with self._changed:
            if self._closed:
                raise _ChildFailed("the tokenizer was stopped")
            if self._process:
                self._process.kill()
            self._process = process = _Process()
        reply = _decode_vocabulary(process.ask(self._source, _LOAD_SECONDS))
        if isinstance(reply, str):
            raise _ChildFailed(reply)
        return process, reply


class Tokenizers:
    """Tokenizes one model's prompts in other processes.

    Long prompts have a process of their own, started on first use, so short ones never wait.
    """

    def __init__(self, source: TokenizerSource, wake: Wake) -> None:
        self._wake = wake
        self._results: deque[Loaded | Encoded] = deque()
        encoded = encode(source)
        self._short = _Feeder(encoded, self, announce=True)
        self._long = _Feeder(encoded, self, announce=False)
        self._short.start()
        self._long.start()

    def submit(self, job: int, prompt: TextPrompt | ChatPrompt, template: str | None) -> None:
        """Queues a prompt. Its `Encoded` will be among the `results`."""
        encoded = encode((prompt, template))
        is_long = len(encoded) - len((template or "").encode()) > _LONG_PROMPT_BYTES
        (self._long if is_long else self._short).put(job, encoded)

    def cancel(self, job: int) -> None:
        """Drops a job, unless it has begun."""
        self._short.cancel(job)
        self._long.cancel(job)

    def post(self, result: Loaded | Encoded) -> None:
        """Adds a result from another thread, and wakes the router."""
        self._results.append(result)
        self._wake.signal()

    def results(self) -> Iterator[Loaded | Encoded]:
        """Yields the results that have come, each once."""
        while self._results:
            yield self._results.popleft()

    def close(self) -> None:
        """Stops both processes."""
        self._short.close()
        self._long.close()
