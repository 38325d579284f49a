"""Control calls and their replies, in the wire's two spellings."""

from typing import Any

from msgspec import Struct


class ControlCall(Struct, array_like=True):
    """A control call by method name, as SMG sends it. It gets exactly one `ControlReplySlim`."""

    call_id: int
    method: str
    args: Any = None


class ControlReplySlim(Struct, array_like=True, tag=True):
    """The reply to a `ControlCall`. `message` holds the error, or a query's result as JSON."""

    call_id: int
    success: bool
    message: str | None = None
    engine_index: int = 0


class _Tagged(Struct, array_like=True, tag=True):
    """A control message in the tagged spelling: a class name, two unused fields, the arguments."""

    rid: Any = None
    http_worker_ipc: Any = None


class FlushCacheReqInput(_Tagged):
    """A call to empty every tier of the worker's prefix cache, and its compiled grammars."""


class FlushCacheReqOutput(_Tagged):
    """The reply that says whether the caches were emptied."""

    success: bool = False


class PauseSchedulerReqInput(_Tagged):
    """A call to stop starting new requests.

    `mode` says what becomes of the running ones: "abort" ends them, "wait" lets them finish, and
    "keep" suspends them.
    """

    mode: str = "abort"


class PauseSchedulerReqOutput(_Tagged):
    """The reply to a pause. Unless the mode is "keep", it waits for the running requests to end."""

    success: bool = False
    message: str = ""


class ResumeSchedulerReqInput(_Tagged):
    """A call to end a pause, so that the worker starts and decodes requests again."""


class ResumeSchedulerReqOutput(_Tagged):
    """The reply that says whether the pause has ended."""

    success: bool = False
    message: str = ""


class IsSchedulerPausedReqInput(_Tagged):
    """A call that asks whether the worker is holding new requests back."""


class IsSchedulerPausedReqOutput(_Tagged):
    """The reply that says whether the worker is holding new requests back."""

    is_paused: bool = False


class GetInternalStateReq(_Tagged):
    """A call that asks for the worker's load and counters."""


class GetInternalStateReqOutput(_Tagged):
    """The reply that holds the worker's load and counters, by name."""

    internal_state: dict[str, Any] = {}


class UnknownControl(Struct, array_like=True):
    """A tagged call that we do not implement, such as a weight update."""

    tag: str


TaggedControl = (
    FlushCacheReqInput
    | PauseSchedulerReqInput
    | ResumeSchedulerReqInput
    | IsSchedulerPausedReqInput
    | GetInternalStateReq
)
Control = ControlCall | TaggedControl | UnknownControl
ControlReply = (
    ControlReplySlim
    | FlushCacheReqOutput
    | PauseSchedulerReqOutput
    | ResumeSchedulerReqOutput
    | IsSchedulerPausedReqOutput
    | GetInternalStateReqOutput
)
