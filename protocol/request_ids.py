"""One request's id in every process, and the log lines that carry it.

On the engine wire an id is `[CALLER~]ROUTER-SERIAL.ATTEMPT`, so that no caller's can collide.
"""

import logging
import re

from tokenloom.protocol.errors import (
    ContextExceeded,
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    TokenloomError,
    Unauthorized,
    UnknownModel,
    one_line,
)
from tokenloom.protocol.limits import MAX_REQUEST_ID_LENGTH

REQUEST_LOG = logging.getLogger("tokenloom.requests")
OUTCOME_LOG = logging.getLogger("tokenloom.outcomes")

_VALID = re.compile(rf"[\w.:-]{{1,{MAX_REQUEST_ID_LENGTH}}}", re.ASCII)
_REFUSALS = (
    (Unauthorized, "unauthorized"),
    (UnknownModel, "unknown model"),
    (ContextExceeded, "context exceeded"),
    (InvalidRequest, "invalid request"),  # whose message may quote the request
)


def is_valid(request_id: str) -> bool:
    """Says whether a caller's id is fit for a header, a log and the engine wire."""
    return bool(_VALID.fullmatch(request_id))


def request_name(request_id: str, unique: str) -> str:
    """Returns the part of an id that all of a request's attempts share."""
    return f"{request_id}~{unique}" if request_id else unique


def attempt_id(name: str, attempt: int) -> str:
    """Returns the id on the engine wire of one attempt at a request."""
    return f"{name}.{attempt}"


def name_of(rid: str) -> str:
    """Returns the name of the request that an attempt's id belongs to."""
    return rid.rpartition(".")[0]


def log_request(event: str, rid: str, level: int = logging.INFO, **facts: object) -> None:
    """Logs an event of the request that has this id on the engine wire."""
    if REQUEST_LOG.isEnabledFor(level):
        request_id = rid.partition("~")[0] if "~" in rid else name_of(rid) or rid
        log_event(event, request_id, level, **facts)


def log_event(event: str, request_id: str, level: int = logging.INFO, **facts: object) -> None:
    """Logs an event of a request. `facts` must hold nothing of a prompt or an answer."""
    REQUEST_LOG.log(level, event, extra={"facts": {"request_id": request_id, **facts}})


def log_outcome(
    request_id: str, tenant: str, model: str, outcome: TokenloomError | str, **facts: object
) -> None:
    """Logs a request's one line, which says how it ended: with an error, or as a word says."""
    if OUTCOME_LOG.isEnabledFor(logging.INFO):
        ending = {"outcome": outcome} if isinstance(outcome, str) else _ending_of(outcome)
        head = {"request_id": request_id, "tenant": tenant, "model": model[:80]}
        OUTCOME_LOG.info("request", extra={"facts": head | facts | ending})


def _ending_of(error: TokenloomError) -> dict[str, str]:
    reason = next((word for kind, word in _REFUSALS if isinstance(error, kind)), "")
    is_refusal = reason or isinstance(error, Overloaded)
    outcome = "late" if isinstance(error, DeadlineExceeded) else "failed"
    return {
        "outcome": "refused" if is_refusal else outcome,
        "reason": reason or one_line(str(error)),
    }
