"""The format of every process's log."""

import json
import logging
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, get_args

from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.request_ids import REQUEST_LOG

Level = Literal["debug", "info", "warning", "error"]
Format = Literal["text", "json"]


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    """The flags that set how much a process logs, and in which format."""

    log_level: Level = "info"
    """With debug, llama.cpp's own log and a line for each request are shown."""
    log_format: Format = "text"
    """With json, each line is an object, and every process logs each request by its id."""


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


def _setting(variable: str, choices: Any, default: str) -> str:
    value = os.environ.get(variable, default).lower()
    if value not in get_args(choices):
        raise StartupError(f"{variable} must be one of {', '.join(get_args(choices))}")
    return value
