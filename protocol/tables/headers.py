"""Where a CSV file's table begins, under any titles and metadata, and its delimiter. No I/O."""

import csv
import re
from collections.abc import Collection
from typing import NamedTuple

from covey.protocol.tables.notation import looks_like_data

_DELIMITERS = ",;\t|"
_ROWS_COMPARED = 5
_REMARK = re.compile(r"#|//|```|sep=|[^:]+:(\s|$)")  # a comment, or "Exported: today"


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
    """The delimiter, and the index of the header's line. `known` are folded names to look for."""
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
    return max(choices, key=lambda choice: choice[0])[1:]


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
