"""Keeps the text of users and models from controlling a terminal, or hiding in it."""

import json
import re
import unicodedata
from collections.abc import Callable

# Anything but plain ASCII, tabs and line ends needs a closer look.
_SUSPECT = re.compile(r"[^ -~\t\n\r]|\r(?!\n)")
# Controls, invisible formatting such as a change of direction, lone surrogates, and separators.
_UNSAFE_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}
# Emoji and several scripts are spelled with these.
_JOINERS = "\u200c\u200d"


def printable(text: str) -> str:
    """Each unsafe character is written as Python would write it, such as `\\x1b`."""
    return _escape(text, ascii)


def printable_json(text: str) -> str:
    """JSON of the same value. JSON itself escapes only the first 32 controls."""
    return _escape(text, json.dumps)


def _escape(text: str, quote: Callable[[str], str]) -> str:
    def shown(match: re.Match[str]) -> str:
        character = match[0]
        if unicodedata.category(character) in _UNSAFE_CATEGORIES and character not in _JOINERS:
            return quote(character)[1:-1]
        return character

    return text if text.isprintable() else _SUSPECT.sub(shown, text)
