"""Numbers and dates as people write them, judged by their whole column. No I/O.

A cell such as 1,250 or 01/02/2026 reads two ways. `Columns` finds what the rest of its column
shows, and gives that as a hint. Babel and dateutil load only when a cell needs them.
"""

import contextlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime, time
from decimal import Decimal
from functools import lru_cache
from typing import Any

# The hints. The first four are also the values of `covey submit --decimal` and `--dates`.
POINT, COMMA, DAY_FIRST, MONTH_FIRST = "point", "comma", "day-first", "month-first"
UNSETTLED, MIXED = "unsettled", "mixed"

# One locale for each way to group digits: 1,250,000  12,50,000  1.250.000
_LOCALES = {POINT: ("en", "en_IN"), COMMA: ("de",)}
_NUMBER = re.compile(r"[+-]?(?=[.,]?\d)[\d.,'\u2019\s]{1,60}([eE][+-]?\d{1,3})?")
_OTHER_GROUPING = re.compile(r"['\u2019\s]")
_FULL_WIDTH = re.compile(r"[\uff01-\uff5e -~]+")
_LONGEST = 80  # characters in a number or a date
_TO_ONES = str.maketrans("23456789", "11111111")

_CLOCK = r"\d\d?:\d\d(:\d\d([.,]\d{1,6})?)?(\s?[ap]m)?(\s?(Z|[+-]\d\d:?\d\d)|\s(UTC|GMT))?"
_THEN_CLOCK = rf"((T|,?\s+){_CLOCK})?"
_YEAR_LAST = re.compile(rf"(\d\d?)[./-] ?(\d\d?)[./-] ?\d{{4}}{_THEN_CLOCK}", re.IGNORECASE)
_DAY, _MONTH = r"\d\d?(st|nd|rd|th)?", r"(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*"
# dateutil fills in what is missing and guesses at the rest, so it is given only whole dates.
_ONE_WAY_DATE = re.compile(
    rf"(\d{{4}}[./-](\d\d?|{_MONTH})[./-]\d\d?"
    rf"|([a-z]{{3,9}},? )?({_DAY}[ ./-]+{_MONTH}|{_MONTH}[ ./-]+{_DAY})[ ,./-]+\d{{4}})"
    + _THEN_CLOCK,
    re.IGNORECASE,
)


class Unreadable(ValueError):
    """A cell cannot be read. The message says what to write instead."""


class TwoWays(Unreadable):
    """The column does not show which reading is meant."""


class Columns:
    """Infers from all the rows how each column writes numbers and dates.

    Pass it every row first, and then ask for each row's hints. A convention that the user stated
    is not inferred.
    """

    def __init__(self, decimal: str | None = None, dates: str | None = None) -> None:
        self._decimal, self._dates = decimal, dates
        self._shown: dict[str, set[str]] = defaultdict(set)
        self._may_group_with_points = False

    def observe(self, cells: Mapping[str, Any], delimiter: str = ",") -> None:
        # Spreadsheets save with semicolons where the comma is the decimal mark.
        self._may_group_with_points |= delimiter == ";"
        for column, cell in cells.items():
            if len(ways := _ways(cell)) == 1:
                self._shown[column].update(ways)
                self._may_group_with_points |= COMMA in ways

    def hints(self, cells: Mapping[str, Any]) -> dict[str, str]:
        """Give a hint for each cell that would be misread, or refused, without one."""
        found = ((column, self._hint(column, cell)) for column, cell in cells.items())
        return {column: hint for column, hint in found if hint}

    def _hint(self, column: str, cell: Any) -> str | None:
        if not (ways := _ways(cell)):
            return None
        is_date = ways[0] in (DAY_FIRST, MONTH_FIRST)
        stated = self._dates if is_date else self._decimal
        both = {DAY_FIRST, MONTH_FIRST} if is_date else {POINT, COMMA}
        shown = {stated} if stated else self._shown[column] & both
        if len(ways) == 1 and shown == set(ways):
            return None
        if len(shown) == 2:
            return MIXED if is_date or len(ways) == 2 else None
        hint = next(iter(shown), None)
        if is_date or "." not in _plain_sign(cell):
            return hint
        if hint is None:
            return UNSETTLED if self._may_group_with_points else None
        return None if hint == POINT and len(ways) == 2 else hint


def looks_like_data(cell: str) -> bool:
    """Whether it is a number or a date, which the name of a column seldom is."""
    return any(form.fullmatch(cell) for form in (_NUMBER, _YEAR_LAST, _ONE_WAY_DATE))


def read_number(text: str, hint: str | None = None) -> Decimal:
    """With no hint, 1.250 is what it is in JSON, and 1,250 is refused."""
    marks = _marks(text := _plain_sign(text))
    if len(marks) == 2 and hint is None and "," not in text:
        hint = POINT
    if hint in (POINT, COMMA):
        marks = {mark: locale for mark, locale in marks.items() if mark == hint}
    if not marks:
        raise Unreadable(f"Expected a number such as {'1250,5' if hint == COMMA else '1250.5'}")
    numbers = {_parse_number(text, locale) for locale in marks.values()}
    if len(numbers) > 1:
        readings = " or ".join(f"{number.normalize():f}" for number in sorted(numbers))
        raise TwoWays(f"Its column reads two ways, so it may be {readings}. Write one of those")
    return numbers.pop()


def read_datetime(text: str, hint: str | None = None) -> datetime:
    """A date alone is its midnight."""
    orders = _orders(text)
    if orders and (hint == MIXED or (len(orders) == 2 and hint not in orders)):
        raise TwoWays(
            "Its column reads two ways, day first and month first. Write dates as 2026-12-31"
        )
    if hint in (DAY_FIRST, MONTH_FIRST) and orders and hint not in orders:
        raise Unreadable(f"Expected a {hint} date")
    if _YEAR_LAST.fullmatch(text) or _ONE_WAY_DATE.fullmatch(text):
        with contextlib.suppress(ValueError, OverflowError):
            moment = _parse_datetime(text, day_first=DAY_FIRST in orders and hint != MONTH_FIRST)
            # dateutil would swap the parts of 2026/14/03.
            if not (found := re.match(r"\d{4}\D(\d+)", text)) or int(found[1]) == moment.month:
                return moment
    raise Unreadable("Expected a date such as 2026-12-31 or 2026-12-31 23:59, with its full year")


def read_time(text: str) -> time:
    if re.fullmatch(_CLOCK, text, re.IGNORECASE):
        with contextlib.suppress(ValueError):
            return _parse_datetime(text).timetz()
    raise Unreadable("Expected a time such as 23:59")


def _ways(cell: Any) -> tuple[str, ...]:
    """The conventions that can read a cell, or none if it is the same in all of them."""
    if not isinstance(cell, str) or cell.isdigit():
        return ()
    if len(cell) > _LONGEST:
        return ()
    cell = _plain_sign(cell)
    return _orders(cell) or (tuple(_marks(cell)) if "." in cell or "," in cell else ())


def _plain_sign(text: str) -> str:
    """Accounts write -5 as (5) or 5-. Full-width digits and signs become plain ones too."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text) if _FULL_WIDTH.fullmatch(text) else text
        text = text.replace("\u2212", "-")
    if text[:1] + text[-1:] == "()":
        return f"-{text[1:-1]}"
    return f"-{text[:-1]}" if text.endswith("-") else text


def _orders(text: str) -> tuple[str, ...]:
    if not (found := _YEAR_LAST.fullmatch(text)) or int(found[1]) == int(found[2]):
        return ()
    months = {DAY_FIRST: int(found[2]), MONTH_FIRST: int(found[1])}
    return tuple(order for order, month in months.items() if month <= 12)


def _marks(text: str) -> dict[str, str]:
    """The decimal marks under which this is a number, each with a locale that reads it."""
    # Only the digits' places matter, so a column has few shapes however long it is.
    return _marks_of_shape(text.translate(_TO_ONES)) if _NUMBER.fullmatch(text) else {}


@lru_cache(maxsize=4096)
def _marks_of_shape(shape: str) -> dict[str, str]:
    marks: dict[str, str] = {}
    for mark, locales in _LOCALES.items():
        for locale in locales:
            with contextlib.suppress(ValueError, ArithmeticError):
                _parse_number(shape, locale, strict=True)
                marks.setdefault(mark, locale)
    return marks


def _parse_number(text: str, locale: str, *, strict: bool = False) -> Decimal:
    from babel.numbers import get_group_symbol, parse_decimal

    # Spaces and apostrophes only ever group digits, so they stand for the locale's own symbol.
    group = get_group_symbol(locale)
    if group in text and _OTHER_GROUPING.search(text):
        raise ValueError("The digits are grouped in two ways.")
    text = _OTHER_GROUPING.sub(group, text)
    return parse_decimal(text.removeprefix("+"), locale, strict=strict)


def _parse_datetime(text: str, *, day_first: bool = False) -> datetime:
    from dateutil.parser import parse

    return parse(text, dayfirst=day_first)
