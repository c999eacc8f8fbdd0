"""A file of payloads in, and a file of results out. Neither is ever held in memory."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO, Unpack

from covey.protocol import CoveyError, encode
from covey.protocol.cells import HINTS
from covey.protocol.tables.files import (
    Row,
    TableError,
    append_csv,
    read_json_lines,
    read_rows,
    snake_case,
    write_csv,
)
from covey.protocol.tables.notation import Columns
from covey.runtime.client.fleet import Fleet
from covey.runtime.durable.errors import TaskCancelled
from covey.runtime.durable.handles import Batch
from covey.runtime.durable.records import OptionsGiven, digest
from covey.runtime.durable.submitting import check_id

Advance = Callable[[int], object]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_COLUMNS = ("line", "id", "state", "result", "error")
_REPORT_EVERY = 100
_LOOKED_UP_AT_ONCE = 1000
_DESCRIBE_WITHIN = 2.0


async def field_names(fleet: Fleet, role: str, method: str) -> list[str]:
    """List the fields of the handler's payload, if a replica is up to describe them."""
    if fleet.view.workers(role, method):
        with contextlib.suppress(CoveyError):
            signature = (await fleet.describe(role, timeout=_DESCRIBE_WITHIN)).get(method)
            return list(((signature and signature.takes_schema) or {}).get("properties", ()))
    return []


class TaskFile:
    """It is read through at once, so that a mistake anywhere stops it before any task is stored."""

    def __init__(
        self,
        path: Path,
        id_column: str | None = None,
        *,
        fields: Sequence[str] = (),
        decimal: str | None = None,
        dates: str | None = None,
        header_line: int | None = None,
    ) -> None:
        if not path.is_file():
            raise TableError(
                path, None, "this is not a file that can be read twice. Save it as one."
            )
        self.path, self._is_json = path, path.suffix.lower() in _JSON_SUFFIXES
        self._id_column = snake_case(id_column) if id_column and not self._is_json else id_column
        self._fields, self._columns = fields, Columns(decimal, dates)
        if header_line and self._is_json:
            raise TableError(path, None, "JSON Lines has no header. Leave out --header-line.")
        self._header_line = header_line
        for row in () if self._is_json else self._records():
            self._columns.observe(row.cells, row.delimiter)
        self.count, self._content, payload = 0, hashlib.blake2b(digest_size=8), None
        works: dict[str, bytes] = {}
        for line, payload in self.rows():
            try:
                self._content.update(work := digest(encode(payload)))
                id = id_column and check_id(self._id_of(payload))
            except CoveyError as error:
                raise TableError(path, line, str(error)) from None
            if id and works.setdefault(id, work) != work:
                raise TableError(path, line, f"an earlier row has the id {id!r:.80}. Change one.")
            self.count += 1
        if not self.count:
            raise TableError(path, None, "it has no rows. A CSV file needs a header above them.")
        if self.count == 1 and isinstance(payload, list) and path.suffix.lower() == ".json":
            raise TableError(path, None, "it is one JSON array. Put one payload on each line.")

    def rows(self) -> Iterator[tuple[int, Any]]:
        """Each payload, with its line's number."""
        if self._is_json and not self._id_column:
            return read_json_lines(self.path)
        return ((row.line, self._hinted(row.cells)) for row in self._records())

    def _records(self) -> Iterator[Row]:
        required = [self._id_column] if self._id_column else []
        return read_rows(self.path, required, (), self._fields, self._header_line)

    def _hinted(self, cells: dict[str, Any]) -> dict[str, Any]:
        """Only a replica knows which cells are text, so they go as written, with their hints."""
        hints = {} if self._is_json else self._columns.hints(cells)
        return {**cells, HINTS: hints} if hints else cells

    async def _stored_unhinted(self, fleet: Fleet, id_of: Callable[[Any], str]) -> set[bytes]:
        """Find the digests of the rows that are already stored.

        Rows added to the file since may give an old row a hint, but that does not change it.
        """
        hinted = (id_of(row) for _, row in self.rows() if HINTS in row)
        digests = set[bytes]()
        while ids := list(itertools.islice(hinted, _LOOKED_UP_AT_ONCE)):
            await fleet.tasks.storage.open()
            found = await fleet.tasks.storage.table.resolve(ids)
            digests.update(record.digest for record in found.values() if record)
        return digests

    async def submit(
        self,
        fleet: Fleet,
        role: str,
        method: str,
        prefix: str | None,
        advance: Advance,
        **options: Unpack[OptionsGiven],
    ) -> Batch:
        """By default the ids come from the content, so doing this again stores nothing twice."""

        def payloads() -> Iterator[Any]:
            for count, (_, payload) in enumerate(self.rows(), 1):
                if stored and HINTS in payload:
                    bare = {column: cell for column, cell in payload.items() if column != HINTS}
                    payload = bare if digest(encode(bare)) in stored else payload
                yield payload
                if count % _REPORT_EVERY == 0:
                    advance(count)

        def id_of(payload: Any) -> str:
            return f"{prefix}-{self._id_of(payload)}" if prefix else self._id_of(payload)

        cells = options["cells"] = not self._is_json
        every = (payload for _, payload in self.rows())
        if misfit := await fleet.tasks.misfit(role, method, every, cells=cells):
            line, _ = next(itertools.islice(self.rows(), misfit[0], None))
            raise TableError(
                self.path, line, f"{misfit[1].rstrip('.')}. Correct it, or delete the row."
            )
        stored = await self._stored_unhinted(fleet, id_of) if cells and self._id_column else ()
        batch = await fleet.submit_many(
            role,
            method,
            payloads(),
            prefix=prefix or f"{role}-{method}-{self._content.hexdigest()}",
            id=id_of if self._id_column else None,
            **options,
        )
        advance(len(batch))
        return batch

    async def collect(self, batch: Batch, output: "ResultsFile | None", advance: Advance) -> int:
        """Wait for every task. Returns how many gave no result."""
        lines, count, failures = (line for line, _ in self.rows()), 0, 0
        async for outcomes in batch.runs(return_exceptions=True):
            failures += sum(isinstance(outcome, CoveyError) for outcome in outcomes)
            if output:
                ids = (batch[index].id for index in range(count, count + len(outcomes)))
                output.write([_row(*each) for each in zip(outcomes, ids, lines, strict=False)])
            advance(count := count + len(outcomes))
        return failures

    def _id_of(self, payload: Any) -> str:
        return Row(self.path, 0, payload).text(self._id_column or "")


class ResultsFile:
    def __init__(self, file: TextIO, *, as_csv: bool) -> None:
        self._file, self._as_csv = file, as_csv
        if as_csv:
            write_csv(file, _COLUMNS, [])

    def write(self, rows: list[dict[str, Any]]) -> None:
        if self._as_csv:
            append_csv(self._file, (map(row.get, _COLUMNS) for row in rows))
        else:
            self._file.writelines(f"{encode(row).decode()}\n" for row in rows)


@contextlib.contextmanager
def results_file(path: Path) -> Iterator[ResultsFile]:
    """CSV if it is named so, or else JSON Lines. It takes its name only once it is complete."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield ResultsFile(file, as_csv=path.suffix.lower() == ".csv")
        partial.replace(path)
    except OSError as error:
        raise TableError(path, None, f"{error.strerror}. Write the results elsewhere.") from None


def _row(outcome: Any, id: str, line: int) -> dict[str, Any]:
    if not isinstance(outcome, CoveyError):
        return {"line": line, "id": id, "state": "done", "result": outcome}
    state = "cancelled" if isinstance(outcome, TaskCancelled) else "failed"
    return {"line": line, "id": id, "state": state, "error": str(outcome)}
