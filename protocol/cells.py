"""A CSV row, which is all text, as the payload that a handler's annotation asks for. No I/O."""

import contextlib
import re
import typing
from datetime import datetime, time
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from covey.protocol import InvalidPayload, decode, encode
from covey.protocol.signatures import json_schema
from covey.protocol.tables.headers import fold
from covey.protocol.tables.notation import (
    TwoWays,
    Unreadable,
    read_datetime,
    read_number,
    read_time,
)

# The key of a row's hints, which say how its columns write numbers and dates. No column has it.
HINTS = ""

_TEXT, _OTHER = "text", "other"
_NUMBERS, _DATES = ("number", "decimal", "integer"), ("date-time", "date")
_JSON_INTEGER = re.compile(r"-?(0|[1-9][0-9]*)")
_JSON_NUMBER = re.compile(_JSON_INTEGER.pattern + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BOOLEANS = {"yes": "true", "no": "false"}


class _ColumnSpec(NamedTuple):
    name: str
    required: bool
    form: str = _TEXT  # or a type or a format of JSON Schema


def typed_cells(row: bytes, kind: Any) -> bytes:
    """Text becomes a number, an empty cell is left out or null, and `doc_id` finds `docId`."""
    given, cells = decode(row), dict[str, Any]()
    if kind is None or not isinstance(given, dict):
        return row
    fields, unnamed = _fields(kind)
    hints = given.pop(HINTS) if isinstance(given.get(HINTS), dict) else {}
    for column, cell in given.items():
        field = fields.get(column) or fields.get(fold(column)) or _ColumnSpec(column, True, unnamed)
        if cell != "":
            cells[field.name] = _standard(field, cell, hints.get(column))
        elif field.form == _TEXT or not fields:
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
        raise InvalidPayload(f"{name} is {cells[name] or ''!r:.80}. {why.partition(', got')[0]}.")
    raise InvalidPayload(f"The row is not a valid {getattr(kind, '__name__', kind)}: {problem}")


def _standard(field: _ColumnSpec, cell: Any, hint: str | None) -> Any:
    """The cell as JSON would spell it."""
    if not isinstance(cell, str):
        return cell
    try:
        if field.form in _NUMBERS:
            return _standard_number(cell, hint, whole=field.form == "integer")
        if field.form in _DATES:
            return _standard_date(cell, hint, with_time=field.form == "date-time")
        if field.form == "time":
            return cell if _is_standard(cell, time) else read_time(cell).isoformat()
    except Unreadable as error:
        option = "--decimal" if field.form in _NUMBERS else "--dates"
        remedy = f", or give {option}" if isinstance(error, TwoWays) else ""
        raise InvalidPayload(f"{field.name} is {cell!r:.80}. {error}{remedy}.") from None
    return _BOOLEANS.get(cell.lower(), cell) if field.form == "boolean" else cell


def _standard_number(cell: str, hint: str | None, *, whole: bool) -> str:
    if not hint and (_JSON_INTEGER if whole else _JSON_NUMBER).fullmatch(cell):
        return cell
    if not whole and cell.lower().lstrip("-") in ("nan", "inf", "infinity"):
        return cell  # whether these will do is for the type to say
    number = read_number(cell, hint)
    if not whole:
        return str(number)
    if number != number.to_integral_value():
        raise Unreadable("Expected a whole number")
    if typing.cast(int, number.as_tuple().exponent) > 0:
        raise Unreadable("A spreadsheet may have rounded it. Write all of its digits")
    return str(int(number))


def _standard_date(cell: str, hint: str | None, *, with_time: bool) -> str:
    if with_time and _is_standard(cell, datetime):
        return cell
    moment = read_datetime(cell, hint)
    if with_time:
        return moment.isoformat()
    if moment.time() != time():
        raise Unreadable("Expected a date with no time of day")
    return moment.date().isoformat()


def _is_standard(cell: str, kind: type) -> bool:
    """Whether JSON already spells the cell this way, so that no library is needed to read it."""
    try:
        msgspec.convert(cell, kind)
    except msgspec.ValidationError:
        return False
    return True


def _validated(kind: Any, value: Any) -> Any:
    return decode(encode(value), kind)


@lru_cache(maxsize=1024)
def _fields(kind: Any) -> tuple[dict[str, _ColumnSpec], str]:
    """Index the fields by name and by folded name, and give the form of any other column."""
    schema = json_schema(kind)
    if "properties" not in schema:
        values = schema.get("additionalProperties")
        return {}, _form(values if isinstance(values, dict) else schema, kind)
    annotations = _annotations(kind)
    fields = [
        _ColumnSpec(
            name, name in schema.get("required", ()), _form(described, annotations.get(name))
        )
        for name, described in schema["properties"].items()
    ]
    return {fold(field.name): field for field in fields} | {f.name: f for f in fields}, _TEXT


def _form(schema: dict[str, Any], annotation: Any) -> str:
    """Choose how to read a cell. The annotation is needed as well as the schema.

    A schema does not distinguish a naive time, or pydantic's Decimal, from text.
    """
    options = schema.get("anyOf", [schema])
    forms = {_form_of_option(option) for option in options}
    classes = _classes(annotation)
    for known, form in ((Decimal, "decimal"), (datetime, "date-time"), (time, "time")):
        if known in classes and (str not in classes or _TEXT not in forms):
            return form
    return next((f for f in (_TEXT, *_NUMBERS, *_DATES, "time", "boolean") if f in forms), _OTHER)


def _form_of_option(option: dict[str, Any]) -> str:
    if option.keys() & {"$ref", "enum"}:
        return _OTHER
    kind = option.get("type", "string")
    return str(option.get("format", _TEXT) if kind == "string" else kind)


def _classes(annotation: Any) -> list[Any]:
    """What a cell may be, through unions, NewTypes, Annotated and a mapping's values."""
    parts, origin = typing.get_args(annotation), typing.get_origin(annotation)
    if hasattr(annotation, "__supertype__"):
        parts = (annotation.__supertype__,)
    elif hasattr(origin, "items"):
        parts = parts[1:]
    return [each for part in parts for each in _classes(part)] or [annotation]


def _annotations(kind: Any) -> dict[str, Any]:
    """Map the name that each field has in JSON to its annotation."""
    while typing.get_origin(kind) is typing.Annotated:
        kind = typing.get_args(kind)[0]
    if hasattr(kind, "model_fields"):
        return {
            name: field.annotation
            for own, field in kind.model_fields.items()
            for name in (own, *getattr(field.validation_alias, "choices", [field.validation_alias]))
            if isinstance(name, str)
        }
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
    return typing.get_type_hints(kind) if isinstance(kind, type) else {}
