"""Decisions and credibility, kept in the fleet's stores."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from covey.consensus import metrics
from covey.consensus.ballots import DEFAULT_TOPIC, Answers, Normaliser, loosely
from covey.consensus.credibility import Confirmation, Credibility
from covey.consensus.decision import Decision
from covey.consensus.panel import Panel
from covey.protocol import CoveyError, LimitExceeded, decode, encode, key_token
from covey.runtime import Entry, Fleet, Store
from covey.runtime.core.bridge import either_way

FORMAT = 1
# Decisions are erased, oldest first, once this many later ones have been made or confirmed.
KEPT = 10_000
_SWEEP_EVERY = 100
# Credibility is never erased unasked, so a topic past this many is refused.
MAX_TOPICS = 10_000

# Compare-and-set keeps processes from losing each other's updates. Within one process, a lock
# for each topic keeps a burst of decisions from conflicting with one another.
_locks: WeakValueDictionary[tuple[Fleet, str], asyncio.Lock] = WeakValueDictionary()


class UnknownDecision(CoveyError, LookupError):
    """No stored decision has the id `id`."""

    def __init__(self, id: str) -> None:
        self.id = id
        super().__init__(f"No decision has the id {id!r:.80}. `covey decisions list` shows them.")


class UnknownTopic(CoveyError, LookupError):
    """Nothing has been learned on `topic`."""

    def __init__(self, topic: str) -> None:
        self.topic = topic
        super().__init__(f"There is no topic {topic!r:.80}. `covey decisions topics` shows them.")


class AlreadyConfirmed(CoveyError):
    """The decision `id` was already confirmed with another answer, `truth`."""

    def __init__(self, id: str, truth: str) -> None:
        self.id, self.truth = id, truth
        super().__init__(
            f"Decision {id} was confirmed as {truth!r:.80}, and that cannot be unlearned. "
            "Later confirmations will outweigh one mistake."
        )


class Standing(Struct, frozen=True):
    """What has been learned of one voter on a topic.

    Attributes:
        voter: The member's id.
        weight: Its share, if all the topic's voters were invited with equal configured weights.
        accuracy: The estimated chance that its answer is right.
        evidence: How much the estimate rests on, counted in confirmed answers.
    """

    voter: str
    weight: float
    accuracy: float
    evidence: float


@either_way
async def get_decision(fleet: Fleet, id: str) -> Decision:
    """Return the decision that `fleet` has stored under `id`.

    Raises:
        UnknownDecision: There is none, or it was erased to make room for later ones.
    """
    entry = await (await _decisions(fleet)).get(f"*.{key_token(id)}")
    if entry is None:
        raise UnknownDecision(id)
    return _decision(entry)


@either_way
async def list_decisions(
    fleet: Fleet, *, topic: str | None = None, limit: int = 20
) -> list[Decision]:
    """Return the decisions most recently made or confirmed, latest first.

    Args:
        fleet: An async or blocking fleet.
        topic: If given, only decisions on this topic are listed.
        limit: The most to return.
    """
    store, pattern = await _decisions(fleet), _pattern(topic)
    return [_decision(entry) for entry in await store.newest(pattern, limit=limit)]


async def page_decisions(
    fleet: Fleet, *, topic: str, text: str, before: int, limit: int
) -> tuple[list[Decision], int]:
    """The latest decisions whose id or question holds `text`, and the next page's `before` or 0."""
    store, found = await _decisions(fleet), list[Decision]()
    async with aclosing(store.backwards(_pattern(topic), before=before)) as entries:
        async for entry in entries:
            decision = _decision(entry)
            if text.casefold() in f"{decision.id} {decision.question.text}".casefold():
                found.append(decision)
            if len(found) == limit:
                return found, entry.revision
    return found, 0


async def count_decisions(fleet: Fleet, topic: str) -> int:
    return await (await _decisions(fleet)).count(_pattern(topic))


def _pattern(topic: str | None) -> str:
    return f"{key_token(topic)}.*" if topic else ">"


@either_way
async def confirm(
    fleet: Fleet, id: str, truth: str, *, normalise: Normaliser = loosely
) -> Decision:
    """Report a decision's true answer, and learn from it. Saying it again changes nothing.

    Args:
        fleet: An async or blocking fleet.
        id: The decision's id.
        truth: The true answer.
        normalise: The normaliser that the vote used.

    Returns:
        The decision, with its `truth`.

    Raises:
        UnknownDecision: No decision has this id.
        SpoiledBallot: The truth is empty, or is not one of the options.
        AlreadyConfirmed: The decision was confirmed with another answer.
    """
    decision = await get_decision(fleet, id)
    topic, first = decision.question.topic, decision.rounds[0].choices
    answers = Answers(decision.question.options, normalise)
    for past in decision.rounds:
        for choice in past.choices.values():
            answers.spell(choice)  # so that the truth is spelled as the ballots are
    confirmation = Confirmation(id, answers.spell(truth))

    def learn(panel: Panel) -> bool:
        if panel.credibility.latest != marked:
            return False  # Another was confirmed meanwhile, perhaps this very one.
        panel.learn_from_truth(first, confirmation.truth)
        panel.credibility.latest = confirmation
        return True

    # One write updates credibility and records this confirmation as the topic's latest. The
    # decision is marked afterwards, at the latest by the topic's next confirmation, so a crash
    # loses nothing and repeats nothing.
    async with _topic_lock(fleet, topic):
        while decision.truth is None:
            if marked := (await credibility(fleet, topic)).latest:
                await _mark(fleet, topic, marked)
            decision = await get_decision(fleet, id)
            if decision.truth is None and await _learn(fleet, decision, learn):
                await _mark(fleet, topic, confirmation)
                return replace(decision, truth=confirmation.truth)
    if answers.spell(decision.truth) != confirmation.truth:
        raise AlreadyConfirmed(id, decision.truth)
    return decision


async def _mark(fleet: Fleet, topic: str, confirmation: Confirmation) -> None:
    def mark(entry: Entry | None) -> bytes | None:
        if entry is None or (decision := _decision(entry)).truth is not None:
            return None
        return encode(replace(decision, truth=confirmation.truth))

    store = await _decisions(fleet)
    if revision := await store.update(_key(topic, confirmation.decision), mark, idempotent=True):
        await _sweep(store, revision)


@either_way
async def standings(fleet: Fleet, topic: str = DEFAULT_TOPIC) -> list[Standing]:
    """Return what `fleet` has learned of each voter on `topic`, most credible first."""
    known = await credibility(fleet, topic)
    if not known.voters:
        return []
    panel = Panel(known, dict.fromkeys(known.voters, 1.0), list(known.labels))
    rows = (
        Standing(v, panel.weights[v], panel.accuracy[v], r.answered)
        for v, r in known.voters.items()
    )
    return sorted(rows, key=lambda row: row.weight, reverse=True)


@either_way
async def list_topics(fleet: Fleet) -> list[str]:
    """Return the topics on which `fleet` has credibility, least recently used first."""
    store = await _credibilities(fleet)
    return [decode(entry.value, Credibility).topic async for entry in store.scan() if entry.value]


@either_way
async def forget_topic(fleet: Fleet, topic: str) -> None:
    """Erase what `fleet` has learned on `topic`. Its decisions stay.

    Raises:
        UnknownTopic: Nothing has been learned on it.
    """
    store = await _credibilities(fleet)
    if not (entry := await store.get(key_token(topic))) or not entry.value:
        raise UnknownTopic(topic)
    if latest := _credibility(entry, topic).latest:
        await _mark(fleet, topic, latest)
    await store.put(key_token(topic), b"")  # A purge could be undone by a server crash.


async def credibility(fleet: Fleet, topic: str) -> Credibility:
    return _credibility(await (await _credibilities(fleet)).get(key_token(topic)), topic)


async def check_room_for_topic(fleet: Fleet) -> None:
    at_most = await (await _credibilities(fleet)).count(">")
    if at_most >= MAX_TOPICS and (topics := len(await list_topics(fleet))) >= MAX_TOPICS:
        raise LimitExceeded(
            "The number of topics",
            size=topics + 1,
            limit=MAX_TOPICS,
            remedy="Reuse one, or erase some with `covey decisions forget`.",
        )


async def keep(fleet: Fleet, decision: Decision, unaided_leaders: Sequence[str]) -> None:
    """Store a new decision, and learn from how its voters first agreed."""
    topic, store = decision.question.topic, await _decisions(fleet)

    def learn(panel: Panel) -> bool:
        if not panel.credibility.admit(fleet.id, decision.id):
            return False
        panel.learn_from_agreement(decision.rounds[0].choices, unaided_leaders)
        return True

    async def learn_under_lock() -> None:
        async with _topic_lock(fleet, topic):
            await _learn(fleet, decision, learn)

    stored = store.put(_key(topic, decision.id), encode(decision))
    revision, _ = await asyncio.gather(stored, learn_under_lock())
    await _sweep(store, revision)


async def _learn(fleet: Fleet, decision: Decision, learn: Callable[[Panel], bool]) -> bool:
    """Update the topic's credibility unless `learn` returns False. Return whether it was.

    `learn` may be shown a record that has learned this already.
    """
    topic, options = decision.question.topic, decision.question.options
    stated = decision.stated_weights

    def change(entry: Entry | None) -> bytes | None:
        known = _credibility(entry, topic)
        if not learn(Panel(known, stated, options)):
            return None
        metrics.show_credibility(fleet, topic, Panel(known, stated, options).weights)
        return encode(known)

    store = await _credibilities(fleet)
    return bool(await store.update(key_token(topic), change, idempotent=True))


def _topic_lock(fleet: Fleet, topic: str) -> asyncio.Lock:
    return _locks.setdefault((fleet, topic), asyncio.Lock())


async def _sweep(store: Store, revision: int) -> None:
    if revision > KEPT and revision % _SWEEP_EVERY == 0:
        await store.purge(">", before=revision - KEPT + 1)


async def _decisions(fleet: Fleet) -> Store:
    return await fleet.stores.open("decisions", format=FORMAT)


async def _credibilities(fleet: Fleet) -> Store:
    return await fleet.stores.open("credibility", format=FORMAT)


def _key(topic: str, id: str) -> str:
    return f"{key_token(topic)}.{id}"


def _decision(entry: Entry) -> Decision:
    decision: Decision = decode(entry.value, Decision)
    return decision


def _credibility(entry: Entry | None, topic: str) -> Credibility:
    known = decode(entry.value, Credibility) if entry and entry.value else Credibility(topic)
    if known.latest is None:
        # 0.1.0 did not mark which evidence was agreement. With nothing confirmed, all of it was.
        for record in known.voters.values():
            record.agreed, record.unconfirmed = record.right, record.answered
    return known
