"""Recorded votes, replayed through the consensus core and scored against the known answers."""

import logging
import random
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import fmean

from covey.consensus.ballots import loosely
from covey.consensus.credibility import MAX_LABELS, Credibility
from covey.consensus.panel import Panel
from covey.consensus.tally import Rules, count
from covey.consensus.thrift import next_to_ask
from covey.protocol import ConfigError
from covey.protocol.tables.files import TableError, read_rows

ORDERS = 5


@dataclass(frozen=True)
class Item:
    choices: dict[str, str]
    truth: str | None


@dataclass(frozen=True)
class Score:
    """The scores of one replay, as percentages."""

    majority: float
    covey: float
    votes_used: float


def measure(folder: Path, *, truth_share: float, thrifty: bool) -> dict[str, Score]:
    sets = {name: load(place) for name, place in find_sets(folder).items()}
    return {n: replay(items, truth_share=truth_share, thrifty=thrifty) for n, items in sets.items()}


def mean(scores: Iterable[Score]) -> Score:
    return Score(*map(fmean, zip(*map(astuple, scores), strict=True)))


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
        logging.getLogger(__name__).warning(note, truth_path, len(unvoted), unvoted[0])
    return items


def replay(items: Sequence[Item], *, truth_share: float, thrifty: bool = False) -> Score:
    """The mean of several shuffled orders, each from a cold start."""
    answers = sorted({choice for item in items for choice in item.choices.values()})
    # The files do not list the options, so a short list of answers is taken to be them.
    options = answers if 2 <= len(answers) <= MAX_LABELS else []
    runs = [_run(items, options, truth_share, thrifty, seed) for seed in range(ORDERS)]
    majority = fmean(credit(commonest(i.choices), i.truth) for i in items if i.truth is not None)
    covey, used = map(fmean, zip(*runs, strict=True))
    return Score(100 * majority, 100 * covey, 100 * used)


def _run(
    items: Sequence[Item], options: list[str], truth_share: float, thrifty: bool, seed: int
) -> tuple[float, float]:
    chance, credibility, rules = random.Random(seed), Credibility(), Rules()
    credits, used = [], 0
    for item in chance.sample(items, len(items)):
        stated = dict.fromkeys(item.choices, 1.0)
        panel = Panel(credibility, stated, options)
        choices = {} if thrifty else item.choices
        while thrifty and (batch := next_to_ask(panel, choices, choices, rules)):
            choices |= {voter: item.choices[voter] for voter in batch}
        used += len(choices)
        tally = count(panel, choices, choices, rules)
        if item.truth is not None:
            credits.append(credit(tally.leaders, item.truth))

        panel.learn_from_agreement(choices, tally.winner)
        told = chance.random() < truth_share
        if told and item.truth is not None and (item.truth in options or not options):
            Panel(credibility, stated, options).learn_from_truth(choices, item.truth)
    return fmean(credits), used / sum(len(item.choices) for item in items)


def commonest(choices: dict[str, str]) -> list[str]:
    counts = Counter(choices.values())
    return [answer for answer, votes in counts.items() if votes == max(counts.values())]


def credit(leaders: Collection[str], truth: str) -> float:
    """A tie among k answers that include the right one scores 1/k."""
    return 1 / len(leaders) if truth in leaders else 0.0


def _table(folder: Path, name: str) -> Path | None:
    names = (f"{name}.csv", f"{name}.tsv", f"{name}.jsonl")
    return next((path for path in sorted(folder.iterdir()) if path.name.lower() in names), None)


def _answers(path: Path, *key_columns: str) -> dict[tuple[str, ...], str]:
    answers: dict[tuple[str, ...], str] = {}
    for row in read_rows(path, [*key_columns, "answer"]):
        if answer := loosely(row.text("answer")):
            key = tuple(unicodedata.normalize("NFKC", row.text(column)) for column in key_columns)
            if not all(key):
                raise row.error(f"the answer has no {key_columns[key.index('')]}. Fill it in.")
            if answers.setdefault(key, answer) != answer:
                raise row.error(f"{', '.join(key)} has another answer further up. Keep one.")
    return answers
