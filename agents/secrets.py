"""Credentials: read from the environment, refreshed when they expire, and kept out of text."""

import asyncio
import inspect
import json
import logging
import os
import re
from collections import deque
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus

from covey.protocol import ConfigError, CoveyError, RemoteError, decode, encode
from covey.protocol.marks import well_formed

T = TypeVar("T")

HIDDEN = "[secret]"
# Hiding anything shorter inside a word would garble ordinary text.
_SHORTEST = 8
_LONGEST_ERROR = 2000
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")
_SECRET_NAME = re.compile(r"SECRET|(KEY|TOKEN|PASSWORD|PASSWD|_PASS)$", re.IGNORECASE)
_IN_ADDRESS = re.compile(r"://(?:[^/@:\s]*:)?([^/@\s]+)@")  # a password, or else a token
_REFERENCE = re.compile(r"\$\{([^}]*)\}")

# Values that were read through `secret` are hidden however short they are.
_named: set[str] = set()
# Values that an option refers to are hidden only if long, since one may be a port number.
_configured: set[str] = set()
_issued: deque[str] = deque(maxlen=1000)


class TokenExpired(CoveyError):
    """Raise this inside `Token.use` when the service turns the token down."""


def secret(variable: str) -> str:
    """Read a secret from the environment, and redact it from tool results and logs from now on.

    Args:
        variable: The name of the environment variable.

    Raises:
        ConfigError: The variable is not set, or is empty.
    """
    _named.add(value := configured(variable))
    return value


def configured(variable: str) -> str:
    if value := os.environ.get(variable, "").strip():
        _configured.add(value)
        return value
    if not _VARIABLE.fullmatch(variable):  # it may be the key itself, so it is not repeated
        raise ConfigError("Give the name of an environment variable, in capitals, not its value.")
    raise ConfigError(f"{variable} is not set. Set it where the agent is started.")


def expand(text: str) -> str:
    """Put the secret in place of each ${VARIABLE}."""
    return _REFERENCE.sub(lambda found: configured(found[1]), text)


class Token:
    """A credential that expires and is renewed. Its values are redacted as secrets are.

    Args:
        issue: A plain or async function that logs in and returns a new token.
    """

    def __init__(self, issue: Callable[[], str | Awaitable[str]]) -> None:
        self._issue, self._value, self._renewing = issue, "", asyncio.Lock()

    async def use(self, work: Callable[[str], Awaitable[T]]) -> T:
        """Await `work(token)` and return its result, renewing the token once if it has expired.

        Raises:
            TokenExpired: `work` raised it for the new token too.
        """
        token = self._value or await self._renewed("")
        try:
            return await work(token)
        except TokenExpired:
            return await work(await self._renewed(token))

    async def _renewed(self, stale: str) -> str:
        async with self._renewing:
            if self._value == stale:
                is_async = inspect.iscoroutinefunction(self._issue)
                issued = self._issue() if is_async else await asyncio.to_thread(self._issue)
                self._value = issued if isinstance(issued, str) else await issued
                _issued.append(self._value)
        return self._value


def hide(text: str) -> str:
    """`text` without any secret that this process knows of, plain or escaped for JSON or a URL."""
    return _hidden(well_formed(text), _known())


def hide_in_json(text: str) -> str:
    """As `hide`, and still JSON: a number that holds a secret becomes text."""
    known = _known()
    if not any(spelling in text for spelling in known):
        return text

    def clear(value: Any) -> Any:
        if isinstance(value, dict):
            return {clear(key): clear(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(clear, value)]
        is_data = type(value) in (str, int, float)
        return hidden if is_data and (hidden := _hidden(str(value), known)) != str(value) else value

    return encode(clear(decode(text.encode()))).decode()


def _hidden(text: str, known: list[str]) -> str:
    for spelling in known:
        if len(spelling) >= _SHORTEST:
            text = text.replace(spelling, HIDDEN)
        elif spelling in text:
            text = re.sub(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])", HIDDEN, text)
    return text


def _known() -> list[str]:
    certain = frozenset((*_named, *_issued))
    return _spellings(certain, frozenset(_configured), tuple(os.environ.items()))


@lru_cache(maxsize=1)
def _spellings(
    certain: frozenset[str], configured: frozenset[str], environment: tuple[tuple[str, str], ...]
) -> list[str]:
    likely = {value.strip() for name, value in environment if _SECRET_NAME.search(name)}
    likely.update(*(_IN_ADDRESS.findall(value) for _, value in environment), configured)
    found = set()
    for value in (certain - {""}) | {value for value in likely if len(value) >= _SHORTEST}:
        found |= {value, *(escape(value, errors="replace") for escape in (quote, quote_plus))}
        found.add(quote(value, safe="", errors="replace"))
        for ascii in (True, False):
            escaped = json.dumps(value, ensure_ascii=ascii)[1:-1]
            found |= {escaped, json.dumps(escaped, ensure_ascii=False)[1:-1]}  # JSON inside JSON
    return sorted(found, key=len, reverse=True)


def explain(error: BaseException) -> str:
    """An error in one piece of text, fit for a model, a caller or a checkpoint."""
    if isinstance(error, RemoteError):
        return hide(f"{error.type_name}: {error.message}")[:_LONGEST_ERROR]
    return hide(f"{type(error).__name__}: {error}")[:_LONGEST_ERROR]


def hide_in_logs() -> None:
    """Libraries log the URLs and errors that they meet, and those can hold a secret."""
    for handler in logging.root.handlers:
        handler.addFilter(_hide_in_record)


def _hide_in_record(record: logging.LogRecord) -> bool:
    if (hidden := hide(message := record.getMessage())) != message:
        record.msg, record.args = hidden, None
    if record.exc_info:
        trace = logging.Formatter().formatException(record.exc_info)
        if (hidden := hide(trace)) != trace:
            record.msg, record.args = f"{record.getMessage()}\n{hidden}", None
            record.exc_info = record.exc_text = None
    return True
