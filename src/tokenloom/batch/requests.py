"""From one entry of a batch file to the request that it asks for, and the fields left over."""

import difflib
from dataclasses import dataclass, field
from typing import Any

from tokenloom.batch.cells import TOKEN_LIMITS, is_number_or_truth, read_cell, read_text
from tokenloom.batch.json_entries import is_chat
from tokenloom.batch.lines import listed
from tokenloom.batch.tables import name_key
from tokenloom.frontend.api.bodies import Json
from tokenloom.frontend.routes import CHAT, COMPLETIONS, EMBEDDINGS, MODEL_ROUTES, RERANK
from tokenloom.protocol.errors import InvalidRequest, StartupError

_ENVELOPE = ("method", "url", "body")
_FIELDS = MODEL_ROUTES[CHAT].fields | MODEL_ROUTES[COMPLETIONS].fields
# These change no answer, so columns of such names are the user's own.
_LABELS = {"user", "metadata", "store", "prediction", "service_tier"}
_COLUMNS = {name_key(name): name for name in (*_FIELDS - _LABELS, "custom_id", "system")} | {
    "systemprompt": "system",
    "systemmessage": "system",
}
_NEAR = 0.8  # difflib's ratio: "temprature" is near, and "topic" is not
_MOST_NAMES_COMPARED = 1000


@dataclass(slots=True)
class Request:
    """What an entry asks for. A faulty entry fills in as much as was read before the fault."""

    custom_id: str | None = None
    url: str = ""
    body: Json | None = None
    extra: Json = field(default_factory=dict)


class RequestReader:
    """Reads entries under the command's flags. `defaults` fill in what a request leaves out."""

    def __init__(
        self, as_chat: bool, prompt_column: str | None, defaults: Json, embeds: bool = False
    ) -> None:
        self._embeds = embeds
        self._as_chat, self.prompt_column, self._defaults = as_chat, prompt_column, defaults
        self.prompt_keys = {name_key(prompt_column)} if prompt_column else {"prompt", "messages"}
        self._fields: dict[str, str] = {}  # by the file's own names for them
        self._passed: dict[str, frozenset[str]] = {}  # each name, with its route's own
        self._has_kept_text = False

    def name_columns(self, titles: dict[str, str]) -> None:
        """Decides which of a table's columns are fields of a request, from their titles."""
        columns: dict[str, str] = {}
        for name, title in titles.items():
            if (known := self._field_of(title)) and columns.setdefault(known, name) != name:
                raise StartupError(
                    f"the columns {listed([titles[columns[known]], title])} both give {known}; "
                    "rename one"
                )
        self._fields = {name: known for known, name in columns.items()}

    def read_row(self, request: Request, cells: dict[str, str]) -> None:
        """Fills in a request from a table's row."""
        request.extra = {name: cell for name, cell in cells.items() if name not in self._fields}
        texts = {known: cells[name] for name, known in self._fields.items()}
        request.custom_id = texts.get("custom_id", "").strip() or None
        self._pass(request.extra, _FIELDS)
        body: Json = {}
        for name, known in self._fields.items():
            if known in ("prompt", "system"):
                body[known] = read_text(name, cells[name]) if cells[name].strip() else None
            elif known != "custom_id":
                body[known] = read_cell(name, known, cells[name])
        if body.get("prompt") is None and body.get("messages") is None:
            name = next(n for n, known in self._fields.items() if known in ("prompt", "messages"))
            raise InvalidRequest(
                f"its cell in {listed([name])} is empty; fill it, or delete the row"
            )
        self._finish_bare(request, body, self._as_chat or "system" in body)

    def read_value(self, request: Request, value: Any) -> None:
        """Fills in a request from a line of text or a JSON value."""
        match value:
            case str() | [int(), *_]:
                self._finish_bare(request, {"prompt": value}, self._as_chat)
            case list() if is_chat(value):
                self._finish_bare(request, {"messages": value}, False)
            case dict():
                self._read_object(request, dict(value))
            case _:
                raise InvalidRequest("a line must be one request or one prompt")

    def notes(self) -> list[str]:
        """Says which names were sent and which were not, once all entries have been read."""
        notes = []
        unsent = {"prompt", "custom_id", *self._passed}
        if sent := [name for name, known in self._fields.items() if known not in unsent]:
            notes.append(f"sent with each prompt: {listed(sent)}")
        if self._passed:
            notes.append(f"not sent, and copied to the results: {listed(self._passed)}")
        for name, fields in list(self._passed.items())[:_MOST_NAMES_COMPARED]:
            known = {name_key(each): each for each in sorted({*fields, "system"} - _LABELS)}
            known["temp"] = "temperature"
            near = difflib.get_close_matches(name_key(name), known, 1, _NEAR)
            if near and known[near[0]] != name:
                notes.append(f"{listed([name])} has no effect; did you mean {known[near[0]]}?")
        if self._has_kept_text:
            notes.append(
                'a "prompt" field without a "system" is sent as text; to send it as a chat, give '
                "--chat --prompt-column prompt"
            )
        return notes

    def _gives_prompt(self, name: str) -> bool:
        return self._field_of(name) in ("prompt", "messages")

    def _field_of(self, title: str) -> str | None:
        key = name_key(title)
        if self.prompt_column and key in self.prompt_keys:
            return "prompt"
        is_displaced = self.prompt_column and key in ("prompt", "messages")
        return None if is_displaced else _COLUMNS.get(key)

    def _read_object(self, request: Request, given: Json) -> None:
        if (custom_id := given.pop("custom_id", None)) is not None:
            request.custom_id = str(custom_id)
        is_envelope = isinstance(given.get("body"), dict) or {*_ENVELOPE} <= given.keys()
        if is_envelope and not self.prompt_column:
            self._read_envelope(request, given)
            return
        if {"query", "documents"} <= given.keys() and not any(map(self._gives_prompt, given)):
            request.url = RERANK
            self._finish(request, given)
            return
        body = self._fields_of_row(request, given)
        may_mean_chat = self._as_chat or "system" in body
        as_chat = may_mean_chat if self.prompt_column else body.get("system") is not None
        self._finish_bare(request, body, as_chat)
        self._has_kept_text |= may_mean_chat and request.url == COMPLETIONS

    def _fields_of_row(self, request: Request, given: Json) -> Json:
        """Reads an object's names as a table's, since it may have been converted from one."""
        body, fields = {}, {name: self._field_of(name) for name in given}
        for name, value in given.items():
            known = fields[name]
            if known is None and name in ("prompt", "messages"):  # --prompt-column has its place
                request.extra[name] = value
            elif known is None or (known != name and (known in body or fields.get(known))):
                body[name] = value
            elif known == "custom_id":
                request.extra[name] = value
            else:
                is_typed = isinstance(value, str) and is_number_or_truth(known)
                body[known] = read_cell(name, known, value) if is_typed else value
                if name != known:
                    self._fields[name] = known
        return body

    def _read_envelope(self, request: Request, given: Json) -> None:
        request.extra = {name: value for name, value in given.items() if name not in _ENVELOPE}
        if not isinstance(body := given["body"], dict):
            raise InvalidRequest('"body" must be a JSON object')
        request.url = str(given.get("url", CHAT if "messages" in body else COMPLETIONS))
        method = str(given.get("method", "POST"))
        if request.url not in MODEL_ROUTES or method != "POST":
            raise InvalidRequest(
                f"{listed([f'{method} {request.url}'])} cannot be run, only POST to one of "
                f"{', '.join(MODEL_ROUTES)}"
            )
        self._finish(request, body)

    def _finish_bare(self, request: Request, given: Json, as_chat: bool) -> None:
        """Finishes a request that names no route. A chat's `system` becomes its first message."""
        if self._embeds and given.get("prompt", given.get("input")) is not None:
            request.url = EMBEDDINGS
            self._finish(request, {"input" if k == "prompt" else k: v for k, v in given.items()})
            return
        if self._embeds and given.get("messages") is not None:
            raise InvalidRequest("--embed takes texts, and not messages")
        body = {name: value for name, value in given.items() if name != "system"}
        system = given.get("system")
        prompt, messages = body.pop("prompt", None), body.pop("messages", None)
        if prompt is not None and messages is not None:
            raise InvalidRequest("it has both a prompt and messages; leave one out")
        if isinstance(prompt, str) and as_chat:
            prompt, messages = None, [{"role": "user", "content": prompt}]
        if system and messages is not None:
            if not isinstance(messages, list):
                raise InvalidRequest("messages must be a JSON list")
            messages = [{"role": "system", "content": system}, *messages]
        elif system:
            request.extra["system"] = system
        request.url = COMPLETIONS if messages is None else CHAT
        body |= {"prompt": prompt} if messages is None else {"messages": messages}
        self._finish(request, body)
        if prompt is None and messages is None:
            wanted = listed([self.prompt_column]) if self.prompt_column else "prompt or messages"
            raise InvalidRequest(
                f"it has no {wanted} among its fields ({listed(given)}); name the prompt's field "
                'with --prompt-column, or give a "url" and a "body"'
            )

    def _finish(self, request: Request, given: Json) -> None:
        fields = MODEL_ROUTES[request.url].fields
        request.extra |= {name: value for name, value in given.items() if name not in fields}
        self._pass(request.extra, fields)
        # These stay in the body too, since stored results have ids that were made with them.
        request.extra |= {name: given[name] for name in sorted(_LABELS & fields & given.keys())}
        body = {
            name: value for name, value in given.items() if name in fields and value is not None
        }
        overridden = TOKEN_LIMITS if TOKEN_LIMITS & body.keys() else frozenset()
        defaults = {k: v for k, v in self._defaults.items() if k in fields and k not in overridden}
        request.body = defaults | body

    def _pass(self, extra: Json, fields: frozenset[str]) -> None:
        self._passed |= dict.fromkeys(extra, fields)
