"""A CSV row, which is all text, as the payload that a handler's annotation asks for. No I/O."""

import contextlib
import re
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from covey.protocol import InvalidPayload, decode, encode
from covey.runtime.signatures import json_schema
from covey.runtime.tables import fold

# Not 1,234, which reads two ways.
_DECIMAL_COMMA = re.compile(r"[+-]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+")
_PLAINER = {
    "Invalid RFC3339 encoded date": "Expected a date such as 2026-12-31",
    "Invalid RFC3339 encoded datetime": "Expected a time such as 2026-12-31T23:59:00",
}


class _Field(NamedTuple):
    name: str
    required: bool
    takes_text: bool = True
    takes_fraction: bool = False


def typed_cells(row: bytes, kind: Any) -> bytes:
    """Text becomes a number, an empty cell is left out or null, and `doc_id` finds `docId`."""
    given, fields, cells = decode(row), _fields(kind), dict[str, Any]()
    if kind is None or not isinstance(given, dict):
        return row
    for column, cell in given.items():
        field = fields.get(column) or fields.get(fold(column)) or _Field(column, True)
        if field.takes_fraction and isinstance(cell, str) and _DECIMAL_COMMA.fullmatch(cell):
            cells[field.name] = cell.replace(",", ".")
        elif cell != "" or field.takes_text:
            cells[field.name] = cell
        elif field.required:
            cells[field.name] = None
    readings = [cells]
    if not fields:  # such as dict[str, int], or the one cell as a str
        readings.append({column: cell for column, cell in cells.items() if cell != ""})
        readings += cells.values() if len(cells) == 1 else ()
    for reading in readings:
        with contextlib.suppress(InvalidPayload):
            decode(data := encode(reading), kind)
            return data
        try:
            return encode(msgspec.convert(reading, kind, strict=False, dec_hook=_validated))
        except (msgspec.ValidationError, TypeError) as error:
            problem = error
    why, _, where = str(problem).rpartition(" - at `$.")
    if (name := where.removesuffix("`")) in cells:
        wanted = _PLAINER.get(why) or why.partition(", got")[0]
        raise InvalidPayload(f"{name} is {cells[name] or ''!r:.80}. {wanted}.")
    raise InvalidPayload(f"The row is not a valid {getattr(kind, '__name__', kind)}: {problem}")


def _validated(kind: Any, value: Any) -> Any:
    return decode(encode(value), kind)


@lru_cache(maxsize=1024)
def _fields(kind: Any) -> dict[str, _Field]:
    """By name, and by folded name."""
    schema = json_schema(kind)
    fields = [
        _field(name, described, required=name in schema.get("required", ()))
        for name, described in schema.get("properties", {}).items()
    ]
    return {fold(field.name): field for field in fields} | {field.name: field for field in fields}


def _field(name: str, schema: dict[str, Any], *, required: bool) -> _Field:
    options = schema.get("anyOf", [schema])
    text = any(
        option.get("type", "string") == "string" and not option.keys() & {"$ref", "enum", "format"}
        for option in options
    )
    number = any(option.get("type") == "number" for option in options)
    return _Field(name, required, text, number and not text)
