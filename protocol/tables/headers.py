"""Where a CSV file's table begins, under any titles and metadata, and its delimiter. No I/O."""

import csv
import re
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from covey.protocol.tables.notation import looks_like_data

_DELIMITERS = ",;\t|"
_ROWS_COMPARED = 5
_REMARK = re.compile(r"#|//|```|sep=|[^:]+:(\s|$)")  # a comment, or "Exported: today"


_RIVALS = 8  # how many rows under the supposed header may be the true one
_SURE = 3  # signs that settle it
_IDENTIFIER = re.compile(r"[a-z][a-z0-9_]*")
_DATED = re.compile(r"\b(19|20)\d\d\b|\w: ")  # "March 2026" or "Exported: today"
_NO_VALUE = re.compile(r"#?n/?a|nan|null|none|\W*", re.IGNORECASE)
_USUAL_NAME = re.compile(
    r"(.*[ _])?(id|name|text|title|date|e-?mail|city|country|address|description|amount|price"
    r"|quantity|qty|status|type|category|question|answer|url)",
    re.IGNORECASE,
)


class AmbiguousHeader(ValueError):
    """Either of two lines may be the header."""

    def __init__(self, upper: int, lower: int) -> None:
        super().__init__(
            f"the header may be line {upper + 1} or line {lower + 1}. Delete any lines above it, "
            "or name its line with `covey submit --header-line`."
        )


class _Line(NamedTuple):
    start: int
    cells: list[str]
    is_prose: bool  # a delimiter has a space after it, as punctuation does

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def fold(name: str) -> str:
    """Columns that differ only in case, spacing or punctuation are one."""
    return re.sub(r"[\W_]+", "", name.casefold())


def find_header(head: list[str], known: Collection[str]) -> tuple[str, int]:
    """The delimiter, and the index of the header's line. `known` are folded names to look for.

    Raises AmbiguousHeader if no name is found, and a row looks more like a header than the top one.
    """
    choices = []
    for delimiter in _DELIMITERS:
        lines = _split(head, delimiter)
        likeliest = _below_metadata(lines)
        for index, line in enumerate(lines):
            names = len(set(known).intersection(map(fold, line.cells)))
            if names or index == likeliest:
                rank = names, index == likeliest, _regularity(lines[index:]), not line.is_prose
                # Under a one-column header, a semicolon is only punctuation.
                choices.append((rank, delimiter if len(line.cells) > 1 else ",", line.start))
    (names, *_), delimiter, start = max(choices, key=lambda choice: choice[0])
    return delimiter, start if names else _settle(_split(head, delimiter), start)


def find_delimiter(table: list[str]) -> str:
    """The delimiter of lines that begin with their header."""
    tables = {delimiter: _split(table, delimiter) for delimiter in _DELIMITERS}
    return max(tables, key=lambda d: (_regularity(tables[d]), len(tables[d][0].cells)))


def _settle(lines: list[_Line], start: int) -> int:
    """A title may be as wide as its table, so the rows under it are tried as the header too."""
    used = [line for line in lines if line.filled and line.start >= start]
    empty = {after.start for line, after in pairwise(lines) if not line.filled}
    for place, rival in enumerate(used[1:-1][:_RIVALS], 1):
        top, between, below = used[0], used[1:place], used[place + 1 :]
        names = [cell for cell in rival.cells if cell]
        if rival.cells == top.cells or len(set(names)) < max(len(names), top.filled):
            continue
        if any(looks_like_data(name) or _NO_VALUE.fullmatch(name) for name in names):
            continue
        heads_data = _heads_data(rival, between, below)
        signs = heads_data + sum(
            (
                _reads_as_names(rival, [top, *between, *below[:_ROWS_COMPARED]]),
                rival.start in empty and below[0].start not in empty,
                any(_DATED.search(cell) for cell in top.cells),
            )
        )
        if signs >= _SURE:
            return rival.start
        if heads_data or signs > bool(between):
            raise AmbiguousHeader(start, rival.start)
    return start


def _heads_data(line: _Line, between: list[_Line], below: list[_Line]) -> bool:
    """Whether a column of numbers or dates begins just under the line."""
    for index in range(len(line.cells)):
        over, under = (
            [cell for row in rows for cell in row.cells[index : index + 1] if cell]
            for rows in (between, below)
        )
        began_earlier = over and all(map(looks_like_data, over))
        if len(under) > 1 and all(map(looks_like_data, under)) and not began_earlier:
            return bool(line.cells[index])
    return False


def _reads_as_names(line: _Line, others: list[_Line]) -> bool:
    """Whether it has more usual names than any other line, or alone has only identifiers."""

    def usual(row: _Line) -> int:
        return sum(bool(_USUAL_NAME.fullmatch(cell)) for cell in row.cells)

    def identifiers(row: _Line) -> int:
        return sum(bool(_IDENTIFIER.fullmatch(cell)) for cell in row.cells)

    if usual(line) > max(map(usual, others)):
        return True
    return not usual(others[0]) and identifiers(line) == line.filled > max(
        1, *map(identifiers, others)
    )


def _split(head: list[str], delimiter: str) -> list[_Line]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    lines, start = [], 0
    for cells in reader:
        is_prose = len(cells) > 1 and f"{delimiter} " in head[start]
        lines.append(_Line(start, [cell.strip() for cell in cells], is_prose))
        start = reader.line_num
    return lines


def _regularity(table: list[_Line]) -> tuple[float, int]:
    """The share of lines that are as wide as the first, and their number."""
    width, rows = len(table[0].cells), [line for line in table if line.filled]
    alike = sum(len(line.cells) == width > 1 for line in rows)
    return (alike / len(rows) if alike > 1 else 0), alike


def _below_metadata(lines: list[_Line]) -> int:
    """A line is skipped only on evidence, since skipping the true header would lose rows."""
    used = [index for index, line in enumerate(lines) if line.filled]
    for place, index in enumerate(used[1:], 1):
        above, below = [lines[i] for i in used[:place]], [lines[i] for i in used[place + 1 :]]
        if _is_header(lines[index], above, below, set_apart=not lines[index - 1].filled):
            return index
    return used[0] if used else 0


def _is_header(line: _Line, above: list[_Line], below: list[_Line], *, set_apart: bool) -> bool:
    width = len(line.cells)
    if not below or all(looks_like_data(cell) for cell in line.cells if cell):
        return False
    narrower = [other.filled < line.filled for other in above]
    remarks = [_is_remark(other, width) for other in above]
    if not all(map(max, narrower, remarks)):
        return False
    if max(row.filled for row in below[:_ROWS_COMPARED]) > line.filled + (not line.cells[0]):
        return False  # It has too few names, so it is more metadata.
    if line.is_prose and not any(remarks) and not (set_apart and len(above) == 1):
        return False
    if set_apart:
        return not looks_like_data(line.cells[0])
    if all(other.filled == 1 and len(other.cells) > 1 for other in above) and all(narrower):
        # Spreadsheets pad a title with empty cells. Data frames leave the first name empty.
        return bool(above[-1].cells[0]) or width > 2
    if any(map(looks_like_data, line.cells)) or len(below[0].cells) != width:
        return False
    if (any(remarks) and all(narrower)) or (width == 1 and above[-1].cells[0].startswith("# ")):
        return True
    if not above[-1].cells[0] and above[-1].filled == width - 1:
        return False
    # Words above a column of numbers or dates are its name.
    columns = zip(*(row.cells for row in below if len(row.cells) == width), strict=True)
    if any(any(cells) and all(map(looks_like_data, filter(None, cells))) for cells in columns):
        return True
    # Unquoted commas in text seldom add two cells to every row alike.
    return width > len(above[-1].cells) + 1 and all(len(row.cells) == width for row in below)


def _is_remark(line: _Line, width: int) -> bool:
    first = line.cells[0]
    if line.filled == 1:
        return bool(_REMARK.match(first)) and (width > 1 or not first.endswith(":"))
    return (line.filled == 2 and first.endswith(":")) or first.startswith("# ")
