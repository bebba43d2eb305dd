"""The log of every process, as text or as a JSON object a line. Prompts, keys and salts never go to a log."""

import json
import logging
import os
import re
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, Literal

LogFormat = Literal["text", "json"]

REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")

_FORMAT_VARIABLE = "_KVTIER_LOG_FORMAT"
_PLAIN = re.compile(r"[\w./:()+-]*", re.ASCII)


def start_logging(process: str, log_format: LogFormat | None = None) -> None:
    """Without a format, that of the parent process."""
    if log_format:
        os.environ[_FORMAT_VARIABLE] = log_format
    as_json = os.environ.get(_FORMAT_VARIABLE) == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(process) if as_json else _Text(process))
    logging.basicConfig(handlers=[handler])
    for package in ("kvtier", "kvtier_workers", "kvtier_router", "kvtier_tools", "__main__"):
        logging.getLogger(package).setLevel(logging.INFO)
    if as_json:
        logging.captureWarnings(True)
        sys.excepthook = lambda *error: logging.critical("the process failed", exc_info=error)


def relay(log_format: LogFormat, line: str) -> None:
    """Pass on a line of a child's output. What a library has written past the log is wrapped, to keep JSON whole."""
    if log_format == "text" or line.startswith('{"time": '):
        sys.stderr.write(line + "\n")  # in one piece, for each child has its own thread
        sys.stderr.flush()
    elif line.strip():
        logging.getLogger(__name__).warning("%s", line)


def _facts(record: logging.LogRecord) -> dict[str, Any]:
    """Those given as `extra={"facts": ...}`, and the id of the request that is being served."""
    request_id = REQUEST_ID.get()
    return ({"request_id": request_id} if request_id else {}) | getattr(record, "facts", {})


class _Text(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(f"%(asctime)s {process.replace('%', '%%')} %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        facts = (f" {name}={v if _PLAIN.fullmatch(str(v)) else repr(v)}" for name, v in _facts(record).items())
        return super().formatMessage(record) + "".join(facts)


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": record.getMessage(),
            **_facts(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
