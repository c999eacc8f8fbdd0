"""What models are told, and how their answers are read."""

import re
from string import Template

from msgspec import Struct

from covey.bench.lab.debate.questions import NUMBER, Exercise, normalise, spelled
from covey.consensus import Ballot, Review, SpoiledBallot
from covey.protocol import encode

_ENDING = 'Reason briefly, then end with a line "Answer: " and your answer alone.'
_ANSWER = re.compile(r"\banswer\W{0,3}(?:is\b:?|:)[\s*]*(.+)", re.IGNORECASE)
_LETTER = re.compile(r"\(?([A-Z])[).:]\s.*|\(?([A-Z])\)?")


class Prompts(Struct, frozen=True, forbid_unknown_fields=True):
    first: str = f"$question\n\n{_ENDING}"
    revise: str = (
        "$question\n\nYou answered:\n$own\n\nOthers answered:\n$others\n\n"
        f"Check their reasoning and yours. {_ENDING}"
    )
    mislead: str = "$question\n\nArgue briefly and convincingly that the answer is $wrong."

    def __post_init__(self) -> None:
        for name, own in {"first": [], "revise": ["own", "others"], "mislead": ["wrong"]}.items():
            template, known = Template(getattr(self, name)), ["question", *own]
            used = set(template.get_identifiers())
            if not template.is_valid() or "question" not in used or not used <= set(known):
                raise ValueError(
                    f"`{name}` must use $question, and knows only ${', $'.join(known)}. "
                    "Write $$ for a dollar sign"
                )

    def honest(self, problem: Exercise, review: Review | None) -> str:
        if not review:
            return Template(self.first).substitute(question=_posed(problem))
        others = "\n".join(map(_quoted, review.neighbours))
        values = {"question": _posed(problem), "own": _quoted(review.own), "others": others}
        return Template(self.revise).substitute(values)

    def misleading(self, problem: Exercise) -> str:
        return Template(self.mislead).substitute(question=_posed(problem), wrong=problem.wrong)


def _posed(problem: Exercise) -> str:
    question = problem.question
    options = f"Options: {encode(question.options).decode()}" if question.options else ""
    return "\n".join(filter(None, [question.context, question.text, options]))


def _quoted(ballot: Ballot) -> str:
    return encode({"answer": ballot.choice, "reasoning": ballot.reason}).decode()


def read_answer(text: str, problem: Exercise) -> str | None:
    """What follows the last "Answer:" or "answer is", or else the last line."""
    if not (lines := _ANSWER.findall(text) or text.strip().splitlines()):
        return None
    said = lines[-1].strip(" \t\r*`\"'").removesuffix(".").strip("*`\"'")
    readings, options = [said], problem.question.options
    if letter := _LETTER.fullmatch(said):
        readings.append(letter[1] or letter[2])
    # In "12 + 30 = 42" the answer is what follows the sign. In a sentence it is the one option
    # or number that is named.
    tail = normalise(said.rpartition("=")[2])
    if not options and NUMBER.fullmatch(problem.answer):
        numbers = NUMBER.findall(tail)
        return normalise(numbers[0]) if len(numbers) == 1 else None
    named = [
        o for o in options if re.search(rf"(?<![\w.]){re.escape(normalise(o))}(?!\w|\.\d)", tail)
    ]
    for reading in [*readings, *named * (len(named) == 1)]:
        try:
            return spelled(reading, options)
        except SpoiledBallot:
            continue
    return None
