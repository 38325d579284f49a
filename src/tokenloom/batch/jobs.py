"""From the lines of a batch file to jobs."""

import hashlib
import io
import itertools
import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenloom.frontend.openai.bodies import Json, parse_json
from tokenloom.frontend.openai.routes import CHAT, COMPLETIONS, REQUESTS
from tokenloom.protocol import limits
from tokenloom.protocol.errors import InvalidRequest, StartupError

Layout = Literal["auto", "jsonl", "text"]

_TOKEN_LIMITS = {"max_tokens", "max_completion_tokens", "max_new_tokens", "n_predict"}
_PREFIX_FIELDS = ("model", "cache_salt", "tools", "messages", "prompt")
_ID_DIGITS = 24


@dataclass(slots=True)
class Job:
    """One line of a batch file: the request to send, or the fault that keeps it from being sent."""

    line: int
    id: str = ""  # from what it asks, not where it stands, so that the file may be edited
    custom_id: str | None = None
    url: str = ""
    # Its body, encoded to take little memory, and so that prompts that begin alike sort together.
    packed: bytes = b""
    fault: InvalidRequest | None = None

    @property
    def body(self) -> Any:
        """The request's body, or None if the line has none."""
        return dict(json.loads(self.packed)) if self.packed else None


def read_jobs(path: Path, layout: Layout, as_chat: bool, defaults: Json) -> list[Job]:
    """Reads a batch file into a job for each line that is not blank.

    A bad line becomes a job with a `fault`. `defaults` fill in what a request leaves out.
    """
    lines = _read_lines(path)
    if not lines:
        raise StartupError(f"{path} is empty; give it a request or a prompt on each line")
    is_json = layout == "jsonl" or (layout == "auto" and _looks_like_json(list(lines.values())))
    jobs, first_lines, repeats = [], dict[str, int](), Counter[str]()
    for number in list(lines):
        jobs.append(job := Job(number))
        text, body = lines.pop(number), None
        try:
            _check_encoding(text)
            body = _fill_in(job, parse_json(text) if is_json else text, as_chat, defaults)
            job.packed = _pack(body)
            if (
                job.custom_id is not None
                and first_lines.setdefault(job.custom_id, number) != number
            ):
                raise InvalidRequest(f"line {first_lines[job.custom_id]} has this custom_id too")
        except InvalidRequest as error:
            job.fault = error
        asked = json.dumps([job.custom_id, job.url, body], sort_keys=True)
        digest = hashlib.sha256(asked.encode()).hexdigest()[:_ID_DIGITS]
        repeats[digest] += 1
        job.id = f"batch_req_{digest}_{repeats[digest]}"
    return jobs


def _read_lines(path: Path) -> dict[int, str]:
    """Returns the file's lines that are not blank, by line number."""
    lines, numbers, most = {}, itertools.count(1), limits.MAX_BATCH_BYTES
    try:
        with path.open("rb") as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek()), "surrogateescape")
            size, read = path.stat().st_size, 0  # a pipe's size is known only by reading it
            while max(size, read) <= most and (line := text.readline(most + 1)):
                number, read = next(numbers), read + len(line)
                # Files that were joined end to end have a BOM at the start of each.
                if (line := line.removeprefix("\ufeff").removesuffix("\n")).strip():
                    lines[number] = line
        if max(size, read) > most:
            raise StartupError(f"{path} is over {most:,} bytes; split it")
        return lines
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise StartupError(f"cannot read {path} ({error}); save it as UTF-8") from None


def _looks_like_json(lines: list[str]) -> bool:
    """Guesses whether the lines are JSON or plain prompts.

    Broken JSON must not be taken for prompts, nor one prompt in quotes make the file JSON.
    """
    first, values = lines[0].strip(), 0
    if first == "[" or first.startswith(("{", "[{")):
        return True
    for line in lines:
        with suppress(InvalidRequest):
            value = parse_json(line)
            if isinstance(value, dict):
                return True
            values += isinstance(value, str | list)
    return 2 * values >= len(lines)


def _check_encoding(text: str) -> None:
    try:
        text.encode()
    except UnicodeError:
        raise InvalidRequest("it is not UTF-8; save the file as UTF-8") from None


def _fill_in(job: Job, given: Any, as_chat: bool, defaults: Json) -> Json:
    """Gives a job its id and its route, and returns its body."""
    match given:
        case str() if as_chat:
            given = {"messages": [{"role": "user", "content": given}]}
        case [{"role": _}, *_]:
            given = {"messages": given}
        case str() | [int(), *_]:
            given = {"prompt": given}
        case dict():
            pass
        case _:
            raise InvalidRequest("a line must be one request or one prompt")
    if (custom_id := given.pop("custom_id", None)) is not None:
        job.custom_id = str(custom_id)
    body = given.get("body", given)
    if not isinstance(body, dict):
        raise InvalidRequest('"body" must be a JSON object')
    job.url = CHAT if "messages" in body else COMPLETIONS
    if body is not given:
        job.url = str(given.get("url", job.url))
        if job.url not in REQUESTS or given.get("method", "POST") != "POST":
            raise InvalidRequest(f"only POST to {' or '.join(REQUESTS)} can be run")
    body = {name: value for name, value in body.items() if value is not None}
    has_own_limit = _TOKEN_LIMITS & body.keys()
    return {k: v for k, v in defaults.items() if not (has_own_limit and k in _TOKEN_LIMITS)} | body


def _pack(body: Json) -> bytes:
    names = dict.fromkeys([*(name for name in _PREFIX_FIELDS if name in body), *body])
    pairs = [(name, body[name]) for name in names]
    return json.dumps(pairs, ensure_ascii=False, separators=(",", ":")).encode(
        errors="surrogatepass"
    )
