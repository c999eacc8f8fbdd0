"""The questions that every condition is given, and how answers to them are compared."""

import random
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from string import ascii_uppercase

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from covey.consensus import Question
from covey.consensus.ballots import DEFAULT_TOPIC, Answers, loosely
from covey.protocol import CoveyError
from covey.protocol.tables.files import Row, TableError, judged, read_rows

NUMBER = re.compile(r"\$?([+-]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)")
_WITH_COMMA = re.compile(r"[+-]?(\d+(\.\d{3})*,\d+|\d{1,3}(,\d{3})+(\.\d+)?)")
_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_BUILT_IN = 60


class Exercise(Struct, frozen=True):
    """A question with its true `answer`, and the `wrong` one that misleading voters argue for."""

    id: str
    question: Question
    answer: str
    wrong: str = ""


def normalise(answer: str) -> str:
    """As `loosely`, and a number is the same however it is written: $1,200.50 is 1200.5."""
    text = loosely(answer)
    if number := NUMBER.fullmatch(text):
        plain = format(Decimal(number[1].replace(",", "")), "f")
        return plain.rstrip("0").removesuffix(".") if "." in plain else plain
    return text


def load(path: Path) -> list[Exercise]:
    optional = ["id", "options", "choices", "context", "wrong"]
    rows = judged(read_rows(path, ["question", "answer"], optional), ["answer", "wrong"])
    problems: dict[str, Exercise] = {}
    for number, row in enumerate(rows, 1):
        problem = _problem(row, row.text("id").strip() or str(number))
        if problems.setdefault(problem.id, problem) is not problem:
            raise row.error(f"the id {problem.id!r} is used further up. Give each its own.")
    if not problems:
        raise TableError(path, None, "it has no questions. Add rows of question and answer.")
    return _with_wrong_answers(list(problems.values()))


def built_in(seed: int) -> list[Exercise]:
    """Sums with four options each."""
    draw, problems = random.Random(seed), []
    for number in range(1, _BUILT_IN + 1):
        a, b = draw.randint(11, 49), draw.randint(11, 49)
        options = [str(a + b + miss) for miss in (0, *draw.sample([-10, -2, -1, 1, 2, 10], 3))]
        draw.shuffle(options)
        question = Question(f"What is {a} + {b}?", tuple(options))
        problems.append(Exercise(str(number), question, str(a + b)))
    return _with_wrong_answers(problems)


def _problem(row: Row, id: str) -> Exercise:
    for column in ("question", "answer"):
        if not row.text(column).strip():
            raise row.error(f"the {column} is empty. Fill it in, or delete the row.")
    options = _options(row)
    try:
        text, context = row.text("question").strip(), row.text("context").strip()
        question = Question.checked(text, options, context, DEFAULT_TOPIC)
    except CoveyError as error:
        raise row.error(str(error)) from None
    answer, wrong = (_answer(row, column, options) for column in ("answer", "wrong"))
    if answer == wrong:
        raise row.error("the wrong answer is the right one. Change it, or leave it empty.")
    return Exercise(id, question, answer, wrong)


def _options(row: Row) -> list[str]:
    text = (row.text("options") or row.text("choices")).strip()
    if not text.startswith("["):
        return [option.strip() for option in text.split("|")] if text else []
    try:
        listed = msgspec.json.decode(text, type=list[str | int | float])
    except msgspec.DecodeError:
        raise row.error('the options are not a list. Write a|b|c, or ["a", "b", "c"].') from None
    return [str(option).strip() for option in listed]


def _answer(row: Row, column: str, options: Sequence[str]) -> str:
    if not (text := row.text(column).strip()):
        return ""
    if not options and _WITH_COMMA.fullmatch(text):
        text = format(Decimal(str(row.number(column))), "f")  # The comma may be a decimal one.
    try:
        return spelled(text, options)
    except CoveyError as error:
        raise row.error(f"{error} Give the option's text or its letter.") from None


def spelled(text: str, options: Sequence[str]) -> str:
    """The one spelling of an answer. A letter that is no option stands for the one in its place."""
    by_letter = dict(zip(ascii_uppercase, options, strict=False))
    if normalise(text) not in map(normalise, options):
        text = by_letter.get(text.upper(), text)
    return Answers(options, normalise).spell(text)


def _with_wrong_answers(problems: list[Exercise]) -> list[Exercise]:
    free = (problem.answer for problem in problems if not problem.question.options)
    answers = [answer for answer in dict.fromkeys(free) if not NUMBER.fullmatch(answer)]

    def wrong(problem: Exercise) -> str:
        if not problem.question.options and NUMBER.fullmatch(problem.answer):
            return str(Decimal(problem.answer) + 1)
        if not problem.question.options and problem.answer in _OPPOSITES:
            return _OPPOSITES[problem.answer]
        others = [a for a in problem.question.options or answers[:20] if a != problem.answer]
        return random.Random(problem.id).choice(others or [f"not {problem.answer}"])

    return [replace(problem, wrong=problem.wrong or wrong(problem)) for problem in problems]
