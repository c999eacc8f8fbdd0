"""Decisions and credibility, kept in the fleet's stores."""

import asyncio
from collections.abc import Callable
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from covey.consensus import metrics
from covey.consensus.ballots import DEFAULT_TOPIC, Answers, Normaliser, loosely
from covey.consensus.credibility import Credibility
from covey.consensus.decision import Decision
from covey.consensus.panel import Panel
from covey.protocol import CoveyError, decode, encode, key_token
from covey.runtime import Entry, Fleet, Store

FORMAT = 1
# Decisions are erased, oldest first, once this many later ones have been made or confirmed.
KEPT = 10_000
_SWEEP_EVERY = 100

# Compare-and-set keeps processes from losing each other's lessons. Within one process, taking
# turns spares a burst of decisions from retrying against itself.
_turns: WeakKeyDictionary[Store, asyncio.Lock] = WeakKeyDictionary()


class UnknownDecision(CoveyError, LookupError):
    def __init__(self, id: str) -> None:
        self.id = id
        super().__init__(f"No decision has the id {id!r:.80}. `covey decisions list` shows them.")


class AlreadyConfirmed(CoveyError):
    def __init__(self, id: str, truth: str) -> None:
        self.id, self.truth = id, truth
        super().__init__(
            f"Decision {id} was confirmed as {truth!r:.80}, and that cannot be unlearned. "
            "Later confirmations will outweigh one mistake."
        )


class Standing(Struct, frozen=True):
    voter: str
    weight: float  # its share, if all the topic's voters were invited with equal configured weights
    accuracy: float
    evidence: float  # in confirmed answers


async def get_decision(fleet: Fleet, id: str) -> Decision:
    entry = await (await _decisions(fleet)).get(f"*.{key_token(id)}")
    if entry is None:
        raise UnknownDecision(id)
    return _decision(entry)


async def list_decisions(
    fleet: Fleet, *, topic: str | None = None, limit: int = 20
) -> list[Decision]:
    """The decisions most recently made or confirmed, latest first."""
    store, pattern = await _decisions(fleet), f"{key_token(topic)}.*" if topic else ">"
    last = await store.get(pattern)
    entries: list[Entry] = []
    after, reach = last.revision if last else 0, limit
    # A stream reads only forward, so look further and further back until there are enough.
    while last and after and len(entries) < limit:
        after, reach = max(last.revision - reach, 0), reach * 8
        entries = [entry async for entry in store.scan(pattern, after=after)]
    return [_decision(entry) for entry in entries[::-1][:limit]]


async def confirm(
    fleet: Fleet, id: str, truth: str, *, normalise: Normaliser = loosely
) -> Decision:
    """Report a decision's true answer, and learn from it. Saying it again changes nothing."""
    decision = await get_decision(fleet, id)
    answers = Answers(decision.question.options, normalise)
    for past in decision.rounds:
        for choice in past.choices.values():
            answers.spell(choice)  # so that the truth is spelled as the ballots are
    confirmed = replace(decision, truth=(spelled := answers.spell(truth)))

    def mark(entry: Entry | None) -> bytes | None:
        known = _decision(entry).truth if entry else None
        if known is not None and answers.spell(known) != spelled:
            raise AlreadyConfirmed(id, known)
        return encode(confirmed) if known is None else None

    store, first = await _decisions(fleet), decision.rounds[0].choices
    # Only the one whose write marks the decision goes on to learn, so nothing is learned twice.
    if revision := await store.update(_key(decision), mark):
        await _learn(fleet, decision, lambda panel: panel.learn_from_truth(first, spelled))
        await _sweep(store, revision)
    return confirmed


async def standings(fleet: Fleet, topic: str = DEFAULT_TOPIC) -> list[Standing]:
    """What has been learned of each voter on a topic, most credible first."""
    known = await credibility(fleet, topic)
    if not known.voters:
        return []
    panel = Panel(known, dict.fromkeys(known.voters, 1.0), list(known.labels))
    rows = (
        Standing(v, panel.weights[v], panel.accuracy[v], r.answered)
        for v, r in known.voters.items()
    )
    return sorted(rows, key=lambda row: row.weight, reverse=True)


async def credibility(fleet: Fleet, topic: str) -> Credibility:
    return _credibility(await (await _credibilities(fleet)).get(key_token(topic)))


async def keep(fleet: Fleet, decision: Decision, unaided_answer: str | None) -> None:
    """Store a new decision, and learn from how its voters first agreed."""
    first, store = decision.rounds[0].choices, await _decisions(fleet)
    revision, _ = await asyncio.gather(
        store.put(_key(decision), encode(decision)),
        _learn(fleet, decision, lambda panel: panel.learn_from_agreement(first, unaided_answer)),
    )
    await _sweep(store, revision)


async def _learn(fleet: Fleet, decision: Decision, lesson: Callable[[Panel], None]) -> None:
    topic, options = decision.question.topic, decision.question.options
    stated = decision.stated_weights

    def change(entry: Entry | None) -> bytes:
        known = _credibility(entry)
        lesson(Panel(known, stated, options))
        metrics.show_credibility(fleet, topic, Panel(known, stated, options).weights)
        return encode(known)

    store = await _credibilities(fleet)
    async with _turns.setdefault(store, asyncio.Lock()):
        await store.update(key_token(topic), change)


async def _sweep(store: Store, revision: int) -> None:
    if revision > KEPT and revision % _SWEEP_EVERY == 0:
        await store.purge(">", before=revision - KEPT + 1)


async def _decisions(fleet: Fleet) -> Store:
    return await fleet.store("decisions", format=FORMAT)


async def _credibilities(fleet: Fleet) -> Store:
    return await fleet.store("credibility", format=FORMAT)


def _key(decision: Decision) -> str:
    return f"{key_token(decision.question.topic)}.{decision.id}"


def _decision(entry: Entry) -> Decision:
    decision: Decision = decode(entry.value, Decision)
    return decision


def _credibility(entry: Entry | None) -> Credibility:
    return decode(entry.value, Credibility) if entry else Credibility()
