"""Tables as people save them: CSV and JSON Lines in, spreadsheet-safe CSV out."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import msgspec

from covey.protocol import CoveyError

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_LARGEST_CELL = 64 * 2**20
_JSON_SUFFIXES = (".jsonl", ".ndjson")
_FORMULA_MARKS = ("=", "+", "-", "@")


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
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
            raise self.error(f"{column} is {text!r}, which reads two ways. Drop the comma.")
        try:
            number = float(text.removesuffix("%").replace(",", "."))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise self.error(f"{column} is {text!r}. Write a number such as 0.5.")
        return number / 100 if text.endswith("%") else number


def read_rows(
    path: str | Path, required: Sequence[str] = (), optional: Sequence[str] = ()
) -> Iterator[Row]:
    """Yield the records of a CSV or JSON Lines file, one at a time.

    Columns named in `required` or `optional` match whatever their case and spacing, and come back
    spelled as asked. Other CSV columns come back in snake_case, and other JSON keys as they are.
    """
    known = {fold(name): name for name in (*required, *optional)}
    lines = _lines(path)
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    if Path(path).suffix.lower() in _JSON_SUFFIXES or "".join(head).lstrip().startswith("{"):
        yield from _json_rows(path, chain(head, lines), required, known)
    elif any(line.strip() for line in head):
        yield from _csv_rows(path, head, lines, required, known)
    elif any(line.strip() for line in lines):
        raise TableError(path, None, "it starts with too many empty lines. Delete them.")


def read_json_lines(path: str | Path) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for a file whose lines may be any JSON value."""
    return _json_values(path, _lines(path))


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write CSV in which no text can run as a formula. Open `file` with `newline=""`."""
    csv.writer(file).writerows(map(_inert, row) for row in chain([header], rows))


def _inert(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return msgspec.json.encode(value).decode()
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_MARKS):
        return f"'{value}"
    return value


def _plain(cell: str) -> str:
    """Undo `_inert`, so that a table reads back as it was written."""
    return cell[1:] if cell[:1] == "'" and cell[1:].lstrip().startswith(_FORMULA_MARKS) else cell


def _lines(path: str | Path) -> Iterator[str]:
    try:
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError:
        raise TableError(path, None, "it is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise TableError(path, None, f"{error.strerror}. Check the path.") from None


def fold(name: str) -> str:
    """Columns that differ only in case, spacing or punctuation are one."""
    return re.sub(r"[\W_]+", "", name.casefold())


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
    head: list[str],
    rest: Iterator[str],
    required: Sequence[str],
    known: dict[str, str],
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _LARGEST_CELL))
    delimiter, start = _find_header(head, known)
    records = _records(path, chain(head[start:], rest), delimiter, start)
    header_line, header = next(records, (None, []))
    names = [known.get(fold(cell)) or snake_case(cell) for cell in header]
    _check_names(path, header_line, [name for name in names if name], required)
    # An unnamed first column is the row index that data frames write.
    unnamed = [index for index, name in enumerate(names) if index and not name]
    for number, cells in records:
        if cells == header and len(header) > 1:  # Files joined end to end repeat their header.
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
        yield Row(path, number, named)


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


def _find_header(head: list[str], known: dict[str, str]) -> tuple[str, int]:
    """The delimiter, and the index of the header's line."""
    tables = {
        delimiter: [next(csv.reader([line], delimiter=delimiter), []) for line in head]
        for delimiter in _DELIMITERS
    }

    def regularity(delimiter: str) -> int:
        widths = Counter(len(cells) for cells in tables[delimiter] if len(cells) > 1)
        return max(widths.values(), default=0)

    delimiters = sorted(_DELIMITERS, key=regularity, reverse=True)
    matches = {
        (delimiter, index): len(known.keys() & map(fold, cells))
        for delimiter in delimiters
        for index, cells in enumerate(tables[delimiter])
    }
    if any(matches.values()):
        delimiter, index = max(matches, key=matches.__getitem__)
    else:
        delimiter = delimiters[0]
        index = _below_title(tables[delimiter])
    # Under a one-column header, a semicolon is only punctuation.
    return (delimiter if len(tables[delimiter][index]) > 1 else ","), index


def _below_title(table: list[list[str]]) -> int:
    """With no names to look for, a title is what an empty row or empty cells set apart."""
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in table]
    first = next((index for index, count in enumerate(filled) if count), 0)
    widest = filled.index(max(filled))
    if 0 in filled[first:widest]:
        below = next(i for i in range(filled.index(0, first), widest + 1) if filled[i])
        if max(filled[first:below]) < filled[below]:
            return below
    if all(count <= 1 < len(table[index]) for index, count in enumerate(filled[:widest])):
        return widest
    return first


def _check_names(
    path: str | Path, line: int | None, names: list[str], required: Sequence[str]
) -> None:
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise TableError(path, line, f"{twice!r} appears twice. Rename or delete one.")
    if missing := [name for name in required if name not in names]:
        found = ", ".join(names)[:200]
        raise TableError(path, line, f"found {found}, but no {', '.join(missing)}. Add it.")
