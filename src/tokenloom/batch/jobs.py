"""From a batch file to jobs."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from tokenloom.batch import tables
from tokenloom.batch.json_entries import looks_like_json, read_json, starts_like_json
from tokenloom.batch.lines import Entry, Lines, listed, read_lines, remove_fence, text_entry
from tokenloom.batch.requests import Request, RequestReader
from tokenloom.frontend.api.bodies import Json
from tokenloom.protocol.errors import InvalidRequest, StartupError

Layout = Literal["auto", "csv", "jsonl", "text"]

TABLE_ENDINGS = (".csv", ".tsv")

_PREFIX_FIELDS = (
    *("model", "cache_salt", "tools", "system", "instructions"),
    *("messages", "input", "input_extra", "input_prefix", "prompt"),
)
_ID_DIGITS = 24


@dataclass(slots=True)
class Job:
    """One entry of a file: the request to send, or the fault that keeps it from being sent."""

    line: int
    within: str = ""
    id: str = ""  # from what it asks, not where it stands, so that the file may be edited
    custom_id: str | None = None
    url: str = ""
    # Its body, encoded to take little memory, and so that prompts that begin alike sort together.
    packed: bytes = b""
    extra: bytes = b""  # the fields that are not sent, as JSON
    columns: bytes = b""  # the entry as a sheet's row, as JSON, if a sheet is to be written
    fault: InvalidRequest | None = None

    @property
    def body(self) -> Any:
        """The request's body, or None if the entry has none."""
        return dict(json.loads(self.packed)) if self.packed else None

    @property
    def place(self) -> str:
        """Where the entry is in its file, for a message."""
        return f"line {self.line} ({self.within})" if self.within else f"line {self.line}"


@dataclass(slots=True)
class Batch:
    """A file's jobs, and what its user should know about how it was read."""

    jobs: list[Job] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    delimiter: str | None = None  # if the file is a table


def read_jobs(
    path: Path,
    layout: Layout,
    as_chat: bool,
    defaults: Json,
    prompt_column: str | None = None,
    keep_columns: bool = False,
    embeds: bool = False,
) -> Batch:
    """Reads a batch file into a job for each entry. A bad entry becomes a job with a `fault`.

    `defaults` fill in what a request leaves out. A table's jobs always keep their `columns`.
    """
    lines, reader, batch = (
        read_lines(path),
        RequestReader(as_chat, prompt_column, defaults, embeds),
        Batch(),
    )
    if layout != "text":
        remove_fence(lines)
    if any(map(str.strip, lines.values())):
        if layout == "auto":
            layout = _guess_layout(path, lines, reader, batch.notes)
        if layout == "csv":
            entries = _read_table(path, lines, reader, batch)
            batch.jobs = _make_jobs(entries, reader.read_row, keep_columns=True)
        else:
            entries = read_json(lines) if layout == "jsonl" else _read_text(lines)
            batch.jobs = _make_jobs(entries, reader.read_value, keep_columns)
    if not batch.jobs:
        raise StartupError(
            f"{path} is empty of prompts; give it a request or a prompt on each line"
        )
    batch.notes += reader.notes()
    return batch


def _guess_layout(path: Path, lines: Lines, reader: RequestReader, notes: list[str]) -> Layout:
    if starts_like_json(lines):
        return "jsonl"
    header = tables.find_header(lines, reader.prompt_keys)
    if path.suffix.lower() in TABLE_ENDINGS or tables.is_sure_table(lines, header):
        return "csv"
    if not (header and reader.prompt_column) and looks_like_json(lines):
        return "jsonl"
    if reader.prompt_column:
        return "csv"
    if tables.may_be_table(lines, header):
        notes.append(
            "each line is sent whole, though the first looks like a header; give --prompt-column "
            "if this is a table, or --format text if it is not"
        )
    return "text"


def _read_text(lines: Lines) -> Iterable[Entry]:
    return (text_entry(n, line) for n in list(lines) if (line := lines.pop(n)).strip())


def _read_table(path: Path, lines: Lines, reader: RequestReader, batch: Batch) -> Iterable[Entry]:
    if (header := tables.find_header(lines, reader.prompt_keys)) is None:
        raise StartupError(
            f"{path} has no column named {listed([reader.prompt_column or 'prompt'])} among "
            f"{listed(tables.first_cells(lines))}; name the prompt's column with --prompt-column, "
            "add a header, or give --format text to send each line whole"
        )
    table = tables.Table(lines, header)
    reader.name_columns(table.titles)
    batch.delimiter, batch.notes = header.delimiter, table.notes
    return table.entries()


def _make_jobs(
    entries: Iterable[Entry], read: Callable[[Request, Any], None], keep_columns: bool
) -> list[Job]:
    jobs, owners, repeats = [], dict[str, Job](), Counter[str]()
    for entry in entries:
        jobs.append(job := Job(entry.line, entry.within, fault=entry.fault))
        request = Request()
        try:
            if not entry.fault:
                read(request, entry.value)
            if request.custom_id is not None:
                owner = owners.setdefault(request.custom_id, job)
                if owner is not job:
                    raise InvalidRequest(f"{owner.place} has this custom_id too")
        except InvalidRequest as error:
            job.fault = error.with_traceback(None)
        job.custom_id, job.url = request.custom_id, request.url
        job.packed = b"" if request.body is None else _pack(request.body)
        job.extra = msgspec.json.encode(request.extra) if request.extra else b""
        job.columns = msgspec.json.encode(_as_columns(entry.value)) if keep_columns else b""
        # Extra fields are left out: they change no answer, so editing one repeats no request.
        asked = json.dumps([job.custom_id, job.url, request.body], sort_keys=True)
        digest = hashlib.sha256(asked.encode()).hexdigest()[:_ID_DIGITS]
        repeats[digest] += 1
        job.id = f"batch_req_{digest}_{repeats[digest]}"
    return jobs


def _as_columns(value: Any) -> Json:
    if isinstance(value, dict):
        return value
    return {} if value is None else {"prompt": value}


def _pack(body: Json) -> bytes:
    names = dict.fromkeys([*(name for name in _PREFIX_FIELDS if name in body), *body])
    pairs = [(name, body[name]) for name in names]
    return json.dumps(pairs, ensure_ascii=False, separators=(",", ":")).encode(
        errors="surrogatepass"
    )
