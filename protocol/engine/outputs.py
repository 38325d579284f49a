"""Engine to gateway: one columnar frame per step, and a view of one request's row in it."""

from typing import Any, TypeVar

from msgspec import Raw, Struct, field, structs

from tokenloom.protocol.errors import (
    InvalidRequest,
    Overloaded,
    RaggedColumns,
    RequestFailed,
    TokenloomError,
)

ENGINE_CORE_DEAD = b"ENGINE_CORE_DEAD"

_Cell = TypeVar("_Cell")
_Values = TypeVar("_Values")
_Ids = TypeVar("_Ids")

_ERRORS: dict[int, type[TokenloomError]] = {400: InvalidRequest, 503: Overloaded}

_FULL_COLUMNS = (
    "output_ids",
    "finished_reasons",
    "prompt_tokens",
    "completion_tokens",
    "cached_tokens",
    "output_token_logprobs_val",
    "output_token_logprobs_idx",
)
_OPTIONAL_PAIRS = tuple(
    (f"{name}_val", f"{name}_idx")
    for name in ("input_token_logprobs", "input_top_logprobs", "output_top_logprobs")
)
_LOGPROB_COLUMNS = tuple(name for pair in _OPTIONAL_PAIRS for name in pair)
_OPTIONAL_COLUMNS = (
    "finish_reason_details",
    "spec_verify_ct",
    "accept_draft_tokens",
    *_LOGPROB_COLUMNS,
)


class FinishDetails(Struct, omit_defaults=True, frozen=True):
    """Why a request ended: `stop` has `matched`, `length` has `length`, `abort` has the rest."""

    type: str
    matched: int | str | list[int] | None = None
    length: int | None = None
    message: str | None = None
    err_type: int | str | None = None
    status_code: int | None = None

    @classmethod
    def aborted(cls, message: str, status_code: int) -> "FinishDetails":
        """Makes an abort.

        `status_code` is HTTP's: 400 if the request is at fault, 503 if it may be retried.
        """
        return cls("abort", message=message, status_code=status_code)

    @classmethod
    def of_error(cls, error: TokenloomError) -> "FinishDetails":
        """Makes the abort that reports an exception."""
        statuses = (status for status, kind in _ERRORS.items() if isinstance(error, kind))
        return cls.aborted(str(error), next(statuses, 500))

    def error(self) -> TokenloomError:
        """Returns the exception that a caller should see for this abort."""
        message = self.message or "the worker aborted the request and gave no reason; see its log"
        return _ERRORS.get(self.status_code or 500, RequestFailed)(message)


class BatchTokenIDOutSlim(Struct, array_like=True, tag=True):
    """One step's new tokens and a worker's load, with a row for each request."""

    rids: list[str]
    output_ids: list[list[int]]
    finished_reasons: list[str]
    prompt_tokens: list[int]
    completion_tokens: list[int]
    cached_tokens: list[int]
    output_token_logprobs_val: list[list[float]]
    output_token_logprobs_idx: list[list[int]]
    engine_index: int = 0
    num_running: int = 0
    num_waiting: int = 0
    kv_active_pages: int = 0
    kv_total_pages: int = 0
    finish_reason_details: list[FinishDetails | None] = []
    spec_verify_ct: list[int] = []
    accept_draft_tokens: list[float | None] = []
    input_token_logprobs_val: list[list[float | None]] = []
    input_token_logprobs_idx: list[list[int]] = []
    input_top_logprobs_val: list[list[list[float] | None]] = []
    input_top_logprobs_idx: list[list[list[int] | None]] = []
    output_top_logprobs_val: list[list[list[float]]] = []
    output_top_logprobs_idx: list[list[list[int]]] = []

    @classmethod
    def empty(cls) -> "BatchTokenIDOutSlim":
        """Makes a frame with no rows."""
        return cls([], [], [], [], [], [], [], [])

    def add_row(
        self,
        rid: str,
        output_ids: list[int],
        finish: FinishDetails | None = None,
        prompt_tokens: int = 0,
        completion_tokens: int = 0,
        cached_tokens: int = 0,
    ) -> None:
        """Appends a request's row, and keeps the optional columns that are in use as long."""
        self.rids.append(rid)
        self.output_ids.append(output_ids)
        self.finished_reasons.append(finish.type if finish else "")
        self.finish_reason_details.append(finish)
        self.prompt_tokens.append(prompt_tokens)
        self.completion_tokens.append(completion_tokens)
        self.cached_tokens.append(cached_tokens)
        self.output_token_logprobs_val.append([])
        self.output_token_logprobs_idx.append([])
        if self.spec_verify_ct:
            self.spec_verify_ct.append(0)
            self.accept_draft_tokens.append(None)
        if self.input_token_logprobs_val or self.output_top_logprobs_val:
            for name in _LOGPROB_COLUMNS:
                if column := getattr(self, name):
                    column.append([])

    def set_last(self, name: str, value: list[Any]) -> None:
        """Fills the last row of a logprob column, which stays empty until a row needs it."""
        column = getattr(self, name)
        column += ([] for _ in range(len(self.rids) - len(column)))
        column[-1] = value

    def set_last_speculation(self, rounds: int, accepted_per_round: float | None) -> None:
        """Fills in the last row's counts of speculation."""
        if not self.spec_verify_ct:
            self.spec_verify_ct = [0] * len(self.rids)
            self.accept_draft_tokens = [None] * len(self.rids)
        self.spec_verify_ct[-1], self.accept_draft_tokens[-1] = rounds, accepted_per_round

    def single_row(self, row: int) -> "BatchTokenIDOutSlim":
        """Returns a frame that has only this row."""
        columns = ("rids", *_FULL_COLUMNS, *_OPTIONAL_COLUMNS)
        return structs.replace(self, **{c: getattr(self, c)[row : row + 1] for c in columns})

    @property
    def has_extras(self) -> bool:
        """Whether any row has logprobs or speculation counts. Most frames have neither."""
        return any(self.output_token_logprobs_val) or any(
            getattr(self, name) for name in _OPTIONAL_COLUMNS[1:]
        )

    def check_columns(self) -> None:
        """Raises `RaggedColumns` unless every column has one entry per request."""
        rows = len(self.rids)
        for name in _FULL_COLUMNS:
            if len(getattr(self, name)) != rows:
                raise self._ragged(name)
        for name in _OPTIONAL_COLUMNS:
            if len(getattr(self, name)) not in (0, rows):
                raise self._ragged(name)
        for values, ids in _OPTIONAL_PAIRS:
            if len(getattr(self, values)) != len(getattr(self, ids)):
                raise RaggedColumns(f"only one of the columns {values} and {ids} is filled")

    def _ragged(self, name: str) -> RaggedColumns:
        entries = len(getattr(self, name))
        return RaggedColumns(f"column {name} has {entries} entries for {len(self.rids)} requests")

    def outputs(self) -> list["RequestOutput"]:
        """Checks the columns, and returns a view of each request's row."""
        self.check_columns()
        return [RequestOutput(self, row) for row in range(len(self.rids))]


class RelayedFrame(BatchTokenIDOutSlim, tag=BatchTokenIDOutSlim.__name__):
    """A frame for passing on, in which the likeliest tokens at a prompt's positions stay encoded.

    They may be a million numbers, and every stream would wait while those became objects.
    """

    input_top_logprobs_val: list[list[Raw]] = field(default_factory=list)  # type: ignore[assignment]
    input_top_logprobs_idx: list[list[Raw]] = field(default_factory=list)  # type: ignore[assignment]


class RequestOutput:
    """One request's slice of a frame. It copies nothing; get it from `frame.outputs()`."""

    __slots__ = ("_frame", "_row")

    FIELDS = (
        "rid",
        "output_ids",
        "finish_reason",
        "prompt_tokens",
        "completion_tokens",
        "cached_tokens",
        "output_token_logprobs",
        "finish_details",
        "spec_verify_ct",
        "accept_draft_tokens",
        "input_token_logprobs",
        "input_top_logprobs",
        "output_top_logprobs",
    )

    def __init__(self, frame: BatchTokenIDOutSlim, row: int) -> None:
        self._frame = frame
        self._row = row

    @property
    def rid(self) -> str:
        """The request's id."""
        return self._frame.rids[self._row]

    @property
    def output_ids(self) -> list[int]:
        """The tokens that are new since the request's last row."""
        return self._frame.output_ids[self._row]

    @property
    def finish_reason(self) -> str | None:
        """Why it ended, as stop, length or abort, or None while it runs."""
        return self._frame.finished_reasons[self._row] or None

    @property
    def prompt_tokens(self) -> int:
        """The length of its prompt."""
        return self._frame.prompt_tokens[self._row]

    @property
    def completion_tokens(self) -> int:
        """How many tokens it has generated in all."""
        return self._frame.completion_tokens[self._row]

    @property
    def cached_tokens(self) -> int:
        """How many of its prompt's tokens were found in a cache."""
        return self._frame.cached_tokens[self._row]

    @property
    def output_token_logprobs(self) -> list[float]:
        """The logprob of each new token, if they were asked for."""
        return self._frame.output_token_logprobs_val[self._row]

    @property
    def finish_details(self) -> FinishDetails | None:
        """More on why it ended, if the engine says."""
        return self._cell(self._frame.finish_reason_details)

    @property
    def spec_verify_ct(self) -> int | None:
        """How many steps have checked a draft for it, if the frame says."""
        return self._cell(self._frame.spec_verify_ct)

    @property
    def accept_draft_tokens(self) -> float | None:
        """How many drafted tokens such a step kept on average, once it has ended."""
        return self._cell(self._frame.accept_draft_tokens)

    @property
    def input_token_logprobs(self) -> tuple[list[float | None], list[int]] | None:
        """The logprobs and the ids of the scored part of its prompt."""
        frame = self._frame
        return self._pair(frame.input_token_logprobs_val, frame.input_token_logprobs_idx)

    @property
    def input_top_logprobs(self) -> tuple[list[list[float] | None], list[list[int] | None]] | None:
        """The logprobs and the ids of the likeliest tokens at each scored position."""
        frame = self._frame
        return self._pair(frame.input_top_logprobs_val, frame.input_top_logprobs_idx)

    @property
    def output_top_logprobs(self) -> tuple[list[list[float]], list[list[int]]] | None:
        """The logprobs and the ids of the likeliest tokens in each new token's place."""
        frame = self._frame
        return self._pair(frame.output_top_logprobs_val, frame.output_top_logprobs_idx)

    def _cell(self, column: list[_Cell]) -> _Cell | None:
        return column[self._row] if column else None

    def _pair(self, values: list[_Values], ids: list[_Ids]) -> tuple[_Values, _Ids] | None:
        if values and values[self._row]:
            return values[self._row], ids[self._row]
        return None

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.FIELDS}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RequestOutput):
            return NotImplemented
        return self._fields() == other._fields()

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self._fields().items() if value is not None)
        return f"RequestOutput({', '.join(shown)})"
