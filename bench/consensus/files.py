"""Reading sets of recorded votes."""

import logging
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from covey.bench.consensus.items import Item
from covey.consensus.ballots import loosely
from covey.protocol import ConfigError
from covey.protocol.tables.files import TableError, read_rows

# Spreadsheets and data frames write 1 as 1.0. Ids such as 2.1 and 2.10 are different, though.
_WHOLE = re.compile(r"([+-]?\d+)\.0+")
_FRACTION = re.compile(r"([+-]?\d+\.\d*[1-9])0+")

_log = logging.getLogger(__name__)


def find_sets(folder: Path) -> dict[str, Path]:
    """The sets in `folder`, which may itself be one."""
    places = [folder, *sorted(path for path in folder.iterdir() if path.is_dir())]
    if found := {place.resolve().name: place for place in places if _table(place, "votes")}:
        return found
    raise ConfigError(f"{folder} has no sets. Give each a subfolder with votes.csv and truth.csv.")


def load(folder: Path) -> list[Item]:
    votes_path = _table(folder, "votes") or folder / "votes.csv"
    truth_path = _table(folder, "truth") or folder / "truth.csv"
    votes: dict[str, dict[str, str]] = {}
    for (item, voter), answer in _answers(votes_path, "item", "voter").items():
        votes.setdefault(item, {})[voter] = answer
    if not votes:
        raise TableError(votes_path, None, "it has no votes. Add rows of item, voter and answer.")
    truths = _answers(truth_path, "item")
    items = [Item(choices, truths.get((item,))) for item, choices in sorted(votes.items())]
    if not any(item.truth in item.choices.values() for item in items):
        raise TableError(
            truth_path, None, f"no row matches {votes_path}. Spell items and answers alike in both."
        )
    if unvoted := [item for (item,) in truths if item not in votes]:
        note = "%s: there are no votes for %d of its items, such as %.80r. They are not scored."
        _log.warning(note, truth_path, len(unvoted), unvoted[0])
    return items


def _table(folder: Path, name: str) -> Path | None:
    names = (f"{name}.csv", f"{name}.tsv", f"{name}.jsonl")
    return next((path for path in sorted(folder.iterdir()) if path.name.lower() in names), None)


def _answers(path: Path, *key_columns: str) -> dict[tuple[str, ...], str]:
    answers: dict[tuple[str, ...], str] = {}
    spellings: dict[tuple[str, str], set[str]] = defaultdict(set)

    def standard(column: str, text: str) -> str:
        form = " ".join(text.casefold().split()) if column == "voter" else text
        if number := _WHOLE.fullmatch(form) or (column == "answer" and _FRACTION.fullmatch(form)):
            form = number[1]
        spellings[column, form].add(text)
        return form

    for row in read_rows(path, [*key_columns, "answer"]):
        if answer := standard("answer", loosely(row.text("answer"))):
            names = [unicodedata.normalize("NFKC", row.text(column)) for column in key_columns]
            key = tuple(map(standard, key_columns, names))
            if not all(key):
                raise row.error(f"the answer has no {key_columns[key.index('')]}. Fill it in.")
            if answers.setdefault(key, answer) != answer:
                raise row.error(
                    f"{', '.join(names)} has another answer further up. Keep one. Voters' names "
                    "must differ by more than case."
                )
    merged = {column: texts for (column, _), texts in spellings.items() if len(texts) > 1}
    for column, texts in merged.items():
        note = "%s: spellings such as %.80r and %.80r are read as one %s."
        _log.warning(note, path, *sorted(texts)[:2], column)
    return answers
