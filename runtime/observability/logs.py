"""Log lines that say which agent wrote them, and for which request."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import Any

from covey.protocol import ConfigError, suggest
from covey.protocol.escaping import printable, printable_json
from covey.runtime.core.job import Job, current_job

# The first choice is the default.
_CHOICES = {"FORMAT": ("text", "json"), "LEVEL": ("info", "debug", "warning", "error")}
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
# A launcher recognises by this prefix a line that an agent has already formatted as JSON.
_JSON_START = '{"time": "'
# Outside a handler the fields have this value, so that a user's log format can always name them.
_UNSET = ""


def about(job: Job) -> dict[str, Any]:
    request = job.request
    return {
        "method": job.handler.name,
        "correlation_id": request.correlation_id,
        "attempt": request.attempt,
    }


def configure(agent: str) -> None:
    """Set up an agent's logging. Log handlers that its code has added stay, and get the fields."""

    def add_fields(record: logging.LogRecord) -> bool:
        fields = {"agent": agent, **dict.fromkeys(("method", "correlation_id", "attempt"), _UNSET)}
        if job := current_job.get():
            fields |= about(job) | _trace(job)
        vars(record).update(fields | vars(record))
        return True

    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if _setting("FORMAT") == "json" else _Text())
    logging.basicConfig(level=_setting("LEVEL").upper(), handlers=[handler])
    for configured in logging.root.handlers:
        configured.addFilter(add_fields)


def print_line(source: str, line: str) -> None:
    """Print a line of a launcher's output. As JSON, every line is an object, whoever wrote it."""
    if _setting("FORMAT") == "text":
        line = printable(f"{source} | {line}")
    elif _is_record(line):
        line = printable_json(line)
    else:
        line = json.dumps({"time": _stamp(datetime.now(UTC)), "agent": source, "message": line})
    sys.stderr.write(line + "\n")


def _is_record(line: str) -> bool:
    """A very long line comes in pieces, and the first of them only begins like a record."""
    try:
        return line.startswith(_JSON_START) and bool(json.loads(line))
    except (ValueError, RecursionError):
        return False


def _escape_record(record: logging.LogRecord) -> bool:
    """Escape control characters, since records quote users' errors and may go to a terminal."""
    if (message := record.getMessage()) != (safe := printable(message)):
        record.msg, record.args = safe, None
    if record.exc_info:
        record.exc_text = printable(logging.Formatter().formatException(record.exc_info))
    return True


for _logger in ("covey", "covey.gateway"):
    logging.getLogger(_logger).addFilter(_escape_record)


def check_settings() -> None:
    for name in _CHOICES:
        _setting(name)


def _setting(name: str) -> str:
    choices = _CHOICES[name]
    chosen = os.environ.get(f"COVEY_LOG_{name}", "").strip().lower() or choices[0]
    if chosen not in choices:
        raise ConfigError(f"COVEY_LOG_{name} is {chosen!r}. {suggest(chosen, choices)}")
    return chosen


def _trace(job: Job) -> dict[str, str]:
    """Take the trace id from a W3C traceparent, which reads VERSION-TRACE-SPAN-FLAGS."""
    return {"trace_id": job.request.trace[3:35]} if job.request.trace else {}


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return {k: v for k, v in vars(record).items() if k not in _STANDARD and v is not _UNSET}


def _stamp(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        first, newline, rest = record.message.partition("\n")
        fields = " ".join(f"{key}={value}" for key, value in _fields(record).items())
        return f"{record.levelname} {record.name}: {first} [{fields}]{newline}{rest}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _stamp(datetime.fromtimestamp(record.created, UTC)),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | _fields(record) | line, default=str)
