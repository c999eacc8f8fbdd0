"""A quiz on a real document, and scripted voters that each know only a part of it.

A question gives a few words from one sentence and asks which of four other words goes with them.
A reader answers from the closest sentence in its own part, and quotes it. If its part lacks the
right sentence, that evidence is real but wrong. Some readers make their evidence up instead.
"""

import random
import re
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from covey.consensus import CitedEvidence, Question, Vote, voter
from covey.protocol import ConfigError
from covey.runtime import Agent, Context

READERS = 9
FORGERS = (2, 6)
PARTS_EACH = 3
CLUES = 3
# On this topic the readers give their answers and keep their evidence to themselves.
UNCITED = "uncited"

_TERM = re.compile(r"\b[a-z]{5,}\b")


@dataclass(frozen=True)
class Puzzle:
    question: str
    options: list[str]
    truth: str


class ReaderSettings(Struct):
    document: str


def sentences(path: Path) -> dict[str, frozenset[str]]:
    """The document's sentences of a usable length, in order, each with its terms."""
    text = " ".join(re.sub('["“”«»]', "", path.read_text("utf-8-sig", errors="replace")).split())
    split = {s: frozenset(_TERM.findall(s.lower())) for s in re.split(r"(?<=[.!?]) ", text)}
    return {sentence: terms for sentence, terms in split.items() if CLUES + 2 < len(terms) < 25}


def puzzles(path: Path, count: int) -> list[Puzzle]:
    """Questions that the whole document answers in exactly one way."""
    chance, everything = random.Random(0), list(sentences(path).values())
    made: list[Puzzle] = []
    for terms in chance.sample(everything, len(everything)):
        truth, *clues = chance.sample(sorted(terms), 1 + CLUES)
        # Wrong options come from near misses, so that there is real evidence for them too.
        near = {term for other in everything if other & {*clues} for term in other}
        near -= {term for other in everything if other >= {*clues} for term in other}
        if len(near) >= 3:
            options = sorted([truth, *chance.sample(sorted(near), 3)])
            made.append(Puzzle(f"What is with {' and '.join(clues)}?", options, truth))
        if len(made) == count:
            return made
    raise ConfigError(f"{path} yields {len(made)} questions, not {count}. Give a longer document.")


def make_reader(settings: ReaderSettings) -> Agent:
    reader, whole = Agent("reader"), list(sentences(Path(settings.document)).items())
    parts = [
        whole[n * len(whole) // READERS : (n + 1) * len(whole) // READERS] for n in range(READERS)
    ]

    # Anyone can look a quotation up in the whole document; finding one takes reading.
    @voter(reader, scorer=CitedEvidence(" ".join(sentence for sentence, _ in whole)))
    async def read(question: Question, ctx: Context) -> Vote:
        index = int(ctx.member.id.rpartition("-")[2])
        clues = set(_TERM.findall(question.text))
        choice, quote = random.Random(f"{index}{question.text}").choice(question.options), ""
        if index in FORGERS:
            quote = f"The {choice} goes with {', '.join(sorted(clues))}."
        else:
            known = (pair for n in range(PARTS_EACH) for pair in parts[(index + n) % READERS])
            leads = [pair for pair in known if not pair[1].isdisjoint(question.options)]
            if leads:
                quote, terms = max(leads, key=lambda pair: len(pair[1] & clues))
                choice = min(terms.intersection(question.options))
        cited = quote and question.topic != UNCITED
        return Vote(choice, reason=f'The text says "{quote}"' if cited else "That is my reading.")

    return reader
