"""Control calls and their replies, in the wire's two spellings."""

from typing import Any

from msgspec import Struct


class ControlCall(Struct, array_like=True):
    """The spelling that SMG sends. It gets exactly one `ControlReplySlim`."""

    call_id: int
    method: str
    args: Any = None


class ControlReplySlim(Struct, array_like=True, tag=True):
    call_id: int
    success: bool
    message: str | None = None
    engine_index: int = 0


class _Tagged(Struct, array_like=True, tag=True):
    """The other spelling: a class name, two unused fields, then the arguments."""

    rid: Any = None
    http_worker_ipc: Any = None


class FlushCacheReqInput(_Tagged):
    pass


class FlushCacheReqOutput(_Tagged):
    success: bool = False


class PauseSchedulerReqInput(_Tagged):
    mode: str = "abort"


class PauseSchedulerReqOutput(_Tagged):
    success: bool = False
    message: str = ""


class ResumeSchedulerReqInput(_Tagged):
    pass


class ResumeSchedulerReqOutput(_Tagged):
    success: bool = False
    message: str = ""


class IsSchedulerPausedReqInput(_Tagged):
    pass


class IsSchedulerPausedReqOutput(_Tagged):
    is_paused: bool = False


class GetInternalStateReq(_Tagged):
    pass


class GetInternalStateReqOutput(_Tagged):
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
