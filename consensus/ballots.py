"""Questions, the votes that answer them, and which votes count."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from covey.protocol import ConfigError, CoveyError, LimitExceeded, suggest
from covey.protocol.guard import Guard, describe
from covey.protocol.usage import Usage

DEFAULT_TOPIC = "general"
MAX_QUESTION = 1_000_000
MAX_TOPIC = 256
MAX_CHOICE = 100_000
MAX_REASON = 20_000

Normaliser = Callable[[str], str]
"""Maps an answer to a canonical form, so that equal answers are counted together."""


class SpoiledBallot(CoveyError, ValueError):
    """A vote, or a confirmed truth, that does not answer the question."""


class Question(Struct, frozen=True, omit_defaults=True):
    """What voters are asked.

    Attributes:
        text: The question itself.
        options: The allowed answers. With none, any answer will do.
        context: Source text that reasons may quote.
        topic: The subject under which credibility is learned.
    """

    text: str
    options: tuple[str, ...] = ()
    context: str = ""
    topic: str = DEFAULT_TOPIC

    @classmethod
    def checked(
        cls, text: str, options: Iterable[str] | None, context: str, topic: str
    ) -> "Question":
        """Make a question from its `text`, `options`, `context` and `topic`, after checking them.

        Raises:
            ConfigError: A field has the wrong type, an option is blank, repeated or alone, or the
                topic is empty or too long.
            LimitExceeded: The text and the options are too long.
        """
        listed = options if isinstance(options, str) else tuple(options or ())
        try:
            fields = {"text": text, "options": listed, "context": context, "topic": topic}
            question = msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{error}. Give text, and a list of texts as the options.") from None
        if len(question.options) == 1 or len(set(question.options)) < len(question.options):
            raise ConfigError(f"The options are {listed!r:.200}. Give two or more, each once.")
        if not all(map(str.strip, question.options)):
            raise ConfigError(f"The options are {listed!r:.200}. Leave out the blank one.")
        if not 0 < len(topic) <= MAX_TOPIC:
            raise ConfigError(f"The topic has {len(topic):,} characters. Use 1 to {MAX_TOPIC}.")
        if (size := len(text) + sum(map(len, question.options))) > MAX_QUESTION:
            remedy = "Pass long source text as `context`, which is not stored."
            raise LimitExceeded(
                "The question's length", size=size, limit=MAX_QUESTION, remedy=remedy
            )
        return question


class Vote(Struct, frozen=True, omit_defaults=True):
    """What a voter returns. A bare choice will do too.

    Attributes:
        choice: The answer, or None to abstain.
        confidence: How sure the voter is, from 0 to 1.
        reason: Why, with any evidence in quotation marks.
        usage: What models used to reach it, which the decision adds up.
    """

    choice: str | int | float | bool | None
    confidence: Annotated[float, Meta(ge=0, le=1)] | None = None
    reason: str | None = None
    usage: Usage | None = None


class Ballot(Struct, frozen=True, omit_defaults=True):
    """A valid vote, as it is counted.

    Attributes:
        voter: The member that cast it.
        choice: The answer, in its canonical spelling.
        author: The voter that first gave this reason, which may be another one.
        confidence: How sure the voter is, from 0 to 1.
        reason: Why it chose so.
    """

    voter: str
    choice: str
    author: str
    confidence: float | None = None
    reason: str = ""


def loosely(answer: str) -> str:
    """The default normaliser: case, spacing and a final full stop make no difference."""
    return " ".join(unicodedata.normalize("NFC", answer).casefold().split()).removesuffix(".")


def usage_in(reply: Any) -> Usage | None:
    """The usage that a voter's decoded reply reports. Even a spoiled ballot was paid for."""
    if isinstance(reply, dict):
        with suppress(msgspec.ValidationError):  # `Answers.read` reports this.
            return msgspec.convert(reply.get("usage"), Usage | None)
    return None


class Answers:
    """Gives equal answers one spelling: the option's, or else the first that was seen."""

    def __init__(self, options: Sequence[str], normalise: Normaliser = loosely) -> None:
        self._options, self._normalise = options, normalise
        self._spellings = {normalise(option): option for option in options}

    def spell(self, choice: object) -> str:
        text = str(choice).strip()
        if text in self._options:
            return text
        if len(text) > MAX_CHOICE:
            raise SpoiledBallot(
                f"The answer has {len(text):,} characters; the limit is {MAX_CHOICE:,}."
            )
        try:
            with Guard("The normaliser"):
                normal = self._normalise(text)
        except Exception as error:  # A user's normaliser may refuse an answer in any way.
            kind, message = describe(error)
            raise SpoiledBallot(f"{text!r:.80} cannot be normalised: {kind}: {message}.") from error
        if normal in ("", None):
            raise SpoiledBallot("The answer is empty.")
        if not self._options:
            # A normaliser of the user's own says how answers are to be spelled.
            spelling = text if self._normalise is loosely else str(normal)
            return self._spellings.setdefault(normal, spelling)
        if normal not in self._spellings:
            raise SpoiledBallot(f"{text!r:.80} is not an option. {suggest(text, self._options)}")
        return self._spellings[normal]

    def read(self, voter: str, reply: Any) -> Ballot | None:
        """The ballot in a voter's decoded reply, or None if it abstains."""
        try:
            vote = msgspec.convert(reply if isinstance(reply, dict) else {"choice": reply}, Vote)
        except msgspec.ValidationError as error:
            raise SpoiledBallot(f"{error}.") from None
        if vote.choice is None:
            return None
        reason = (vote.reason or "")[:MAX_REASON]
        return Ballot(voter, self.spell(vote.choice), voter, vote.confidence, reason)
