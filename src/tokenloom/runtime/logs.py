"""The format of every process's log."""

import atexit
import json
import logging
import os
import queue
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, get_args

from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.limits import MAX_UNWRITTEN_LOG_LINES
from tokenloom.protocol.request_ids import OUTCOME_LOG, REQUEST_LOG

Level = Literal["debug", "info", "warning", "error"]
Format = Literal["text", "json"]

_LAST_LINES_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    """The flags that set how much a process logs, and in which format."""

    log_level: Level = "info"
    """With debug, llama.cpp's own log and each step of each request are shown."""
    log_format: Format = "text"
    """With json, each line is an object, and every process logs each request by its id."""
    log_requests: bool = True
    """Log one line for each request, with its tenant, its tokens and its times."""


class _InBackground(logging.Handler):
    """Passes records to another handler on a thread, so that a slow reader holds up no stream."""

    def __init__(self, handler: logging.Handler) -> None:
        super().__init__()
        self._handler = handler
        self._records = queue.Queue[logging.LogRecord | None](MAX_UNWRITTEN_LOG_LINES)
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        """Queues a record, or drops it if too many wait. The next one then says how many."""
        if self._thread.ident is None:
            self._thread.start()
            atexit.register(self._finish)
        if self._dropped:
            record.__dict__["facts"]["dropped_lines"] = self._dropped
        try:
            self._records.put_nowait(record)
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def _write(self) -> None:
        while record := self._records.get():
            self._handler.handle(record)

    def _finish(self) -> None:
        if not self._records.full():
            self._records.put(None)
            self._thread.join(_LAST_LINES_SECONDS)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Formats the message, followed by the record's facts as key=value."""
        facts = getattr(record, "facts", {})
        return super().formatMessage(record) + "".join(f" {k}={v!a}" for k, v in facts.items())


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        """Formats the record and its facts as a JSON object on one line."""
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "facts", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def set_up_logging(command: str, config: LogConfig | None = None) -> None:
    """Sends this process's log to stderr, labelled with `command`.

    `config` is copied into the environment, from which children learn it. Without one, the settings
    are read from there.
    """
    if config:
        os.environ["TOKENLOOM_LOG_LEVEL"] = config.log_level
        os.environ["TOKENLOOM_LOG_FORMAT"] = config.log_format
        os.environ["TOKENLOOM_LOG_REQUESTS"] = str(config.log_requests)
    handler = logging.StreamHandler()
    handler.setFormatter(_Text(f"tokenloom {command}".strip() + ": %(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    is_json = _setting("TOKENLOOM_LOG_FORMAT", Format, "text") == "json"
    if is_json:
        handler.setFormatter(_Json(command))
    level = _setting("TOKENLOOM_LOG_LEVEL", Level, "info").upper()
    for name in ("tokenloom", "llama.cpp"):
        logging.getLogger(name).setLevel(level)
    REQUEST_LOG.setLevel("WARNING" if level == "INFO" and not is_json else level)
    OUTCOME_LOG.handlers, OUTCOME_LOG.propagate = [_InBackground(handler)], False
    OUTCOME_LOG.disabled = not (config and config.log_requests)


def _setting(variable: str, choices: Any, default: str) -> str:
    value = os.environ.get(variable, default).lower()
    if value not in get_args(choices):
        raise StartupError(f"{variable} must be one of {', '.join(get_args(choices))}")
    return value
