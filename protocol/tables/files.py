"""Tables as people save them: CSV and JSON Lines in, spreadsheet-safe CSV out."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import msgspec

from covey.protocol import CoveyError, encode
from covey.protocol.tables.headers import AmbiguousHeader, find_delimiter, find_header, fold
from covey.protocol.tables.notation import Columns, Unreadable, read_number

_HEADER_SEARCH_LINES = 50
_LARGEST_CELL = 64 * 2**20
_JSON_SUFFIXES = (".jsonl", ".ndjson")
# With the full-width marks, and any apostrophes of the text's own, which must survive `_plain`.
_FORMULA = re.compile(r"'*\s*[=+@\uff1d\uff0b\uff0d\uff20-]")


class TableError(CoveyError):
    """A file, or one line of it, cannot be read."""

    def __init__(self, path: str | Path, line: int | None, problem: str) -> None:
        self.path, self.line = path, line
        super().__init__(f"{path}, line {line}: {problem}" if line else f"{path}: {problem}")


@dataclass(slots=True)
class Row:
    """One record. CSV cells are trimmed text; JSON values keep their types."""

    path: str | Path
    line: int
    cells: dict[str, Any]
    delimiter: str = ","
    hints: dict[str, str] = field(default_factory=dict)  # see `judged`

    def error(self, problem: str) -> TableError:
        return TableError(self.path, self.line, problem)

    def text(self, column: str) -> str:
        """The cell as text, which is empty if the cell is."""
        value = self.cells.get(column)
        if value is None:
            return ""
        return value if isinstance(value, str) else msgspec.json.encode(value).decode()

    def number(self, column: str) -> float | None:
        """The cell as a finite number (0.5, 0,5 or 50%), or None if it is empty."""
        text = self.text(column)
        if not text:
            return None
        try:
            number = float(read_number(text.removesuffix("%").rstrip(), self.hints.get(column)))
        except Unreadable as error:
            raise self.error(f"{column} is {text!r:.80}. {error}.") from None
        if not math.isfinite(number):
            raise self.error(f"{column} is {text!r}. Write a smaller number.")
        return number / 100 if text.endswith("%") else number


def judged(rows: Iterable[Row], numeric: Sequence[str]) -> list[Row]:
    """Every row, ready to have its `numeric` cells read as their whole columns show."""

    def numbers(row: Row) -> dict[str, str]:
        texts = (name for name in numeric if isinstance(row.cells.get(name), str))
        return {name: row.cells[name].removesuffix("%").rstrip() for name in texts}

    columns, every = Columns(), list(rows)
    for row in every:
        columns.observe(numbers(row), row.delimiter)
    for row in every:
        row.hints = columns.hints(numbers(row))
    return every


def read_rows(
    path: str | Path,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    likely: Sequence[str] = (),
    header_line: int | None = None,
) -> Iterator[Row]:
    """Yield the records of a CSV or JSON Lines file, one at a time.

    Columns named in `required` or `optional` match whatever their case and spacing, and come back
    spelled as asked. Other CSV columns come back in snake_case, and other JSON keys as they are.
    The `likely` names only help to tell the header from the lines above it, which
    `header_line` settles.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _LARGEST_CELL))
    known = {fold(name): name for name in (*required, *optional)}
    lines, skipped = _lines(path), (header_line or 1) - 1
    if header_line:
        head = list(islice(lines, skipped, skipped + _HEADER_SEARCH_LINES))
        if not head or not head[0].strip():
            raise TableError(path, header_line, "there is no header here. Give its line's number.")
        delimiter = find_delimiter(head)
        yield from _csv_rows(path, chain(head, lines), delimiter, skipped, required, known)
        return
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    if Path(path).suffix.lower() in _JSON_SUFFIXES or "".join(head).lstrip().startswith("{"):
        yield from _json_rows(path, chain(head, lines), required, known)
    elif any(line.strip() for line in head):
        try:
            delimiter, start = find_header(head, {*known, *map(fold, likely)} - {""})
        except AmbiguousHeader as error:
            raise TableError(path, None, str(error)) from None
        yield from _csv_rows(path, chain(head[start:], lines), delimiter, start, required, known)
    elif any(line.strip() for line in lines):
        raise TableError(path, None, "it starts with too many empty lines. Delete them.")


def read_json_lines(path: str | Path) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for a file whose lines may be any JSON value."""
    return _json_values(path, _lines(path))


def write_csv(
    file: TextIO, header: Sequence[str], rows: Iterable[Iterable[Any]], *, excel: bool = True
) -> None:
    """Begin a CSV file. Open `file` as UTF-8, with `newline=""`."""
    # Without a byte-order mark, Excel assumes a legacy encoding.
    if excel:
        file.write("\ufeff")
    append_csv(file, chain([header], rows))


def append_csv(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    """Write rows in which no text can run as a formula."""
    csv.writer(file).writerows(map(_inert, row) for row in rows)


def _inert(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return encode(value).decode()
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _plain(cell: str) -> str:
    """Remove the apostrophe that `_inert` adds, so that a table reads back as it was written."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def _lines(path: str | Path) -> Iterator[str]:
    try:
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError:
        raise TableError(path, None, "it is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise TableError(path, None, f"{error.strerror}. Check the path.") from None


def snake_case(name: str) -> str:
    return "_".join(name.lower().split())


def _json_values(path: str | Path, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, msgspec.json.decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                raise TableError(path, number, f"{error}. Put one JSON value a line.") from None


def _json_rows(
    path: str | Path, lines: Iterable[str], required: Sequence[str], known: dict[str, str]
) -> Iterator[Row]:
    for number, value in _json_values(path, lines):
        if not isinstance(value, dict):
            raise TableError(path, number, 'this is not an object. Write {"name": value, ...}.')
        names = [known.get(fold(key)) or key for key in value]
        _check_names(path, number, names, required)
        yield Row(path, number, dict(zip(names, value.values(), strict=True)))


def _csv_rows(
    path: str | Path,
    lines: Iterable[str],
    delimiter: str,
    skipped: int,
    required: Sequence[str],
    known: dict[str, str],
) -> Iterator[Row]:
    records = _records(path, lines, delimiter, skipped)
    header_line, header = next(records, (None, []))
    names = [known.get(fold(cell)) or snake_case(cell) for cell in header]
    _check_names(path, header_line, [name for name in names if name], required)
    # An unnamed first column is the row index that data frames write.
    unnamed = [index for index, name in enumerate(names) if index and not name]
    for number, cells in records:
        # Files joined end to end repeat their header, and its byte-order mark.
        if len(header) > 1 and [cells[0].removeprefix("\ufeff"), *cells[1:]] == header:
            continue
        if cells == ["```"]:  # The table was copied with its Markdown fence.
            continue
        cells += [""] * (len(names) - len(cells))
        if any(cells[len(names) :]) or any(cells[index] for index in unnamed):
            raise TableError(
                path,
                number,
                f"a cell has no column in the header (line {header_line}). Name the column, "
                f"quote text that holds {delimiter!r}, or put an empty line under a title.",
            )
        named = dict(zip(names, cells, strict=False))
        named.pop("", None)
        yield Row(path, number, named, delimiter)


def _records(
    path: str | Path, lines: Iterable[str], delimiter: str, skipped: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        for record in reader:
            cells = [_plain(cell.strip()) for cell in record]
            if any(cells):
                yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise TableError(path, number, f"{error}. Check the quotation marks.") from None


def _check_names(
    path: str | Path, line: int | None, names: list[str], required: Sequence[str]
) -> None:
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise TableError(path, line, f"{twice!r} appears twice. Rename or delete one.")
    if missing := [name for name in required if name not in names]:
        found = ", ".join(names)[:200]
        raise TableError(path, line, f"found {found}, but no {', '.join(missing)}. Add it.")
