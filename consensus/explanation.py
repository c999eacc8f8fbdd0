"""A decision in words."""

from collections.abc import Iterator, Mapping

from covey.consensus.ballots import Ballot
from covey.consensus.decision import Decision


def verdict(decision: Decision) -> str:
    count = len(decision.rounds)
    how = f"{decision.ending} after {count} round{'s' * (count > 1)}"
    if decision.outcome == "no quorum":
        return f"No quorum: {sum(decision.rounds[0].shares.values()):.0%} of the weight voted."
    if decision.answer is None:
        return f"A tie ({how})."
    return (
        f"Decided: {brief(decision.answer)} ({how}). It has {decision.support:.0%} of the weight, "
        f"and had {decision.certainty:.0%} before anyone conferred."
    )


def explain(decision: Decision) -> str:
    """Describe `decision` round by round: who voted how, and who changed their mind and why."""
    return "\n".join(_lines(decision))


def _lines(decision: Decision) -> Iterator[str]:
    yield f"Question: {brief(decision.question.text)}"
    yield verdict(decision)
    if decision.truth is not None:
        yield f"Confirmed truth: {brief(decision.truth)}"
    for number, past in enumerate(decision.rounds, 1):
        yield ""
        yield f"Round {number}: {_shares(past.shares)}"
        if number == 1:
            for voter, ballot in past.ballots.items():
                sure = "" if ballot.confidence is None else f", {ballot.confidence:.0%} sure"
                weight = f"weight {decision.weights[voter]:.0%}{sure}"
                yield f"  {voter} ({weight}) votes {brief(ballot.choice)}{_why(ballot)}"
        for change in decision.changes():
            if change.round == number:
                move = f"from {brief(change.before.choice)} to {brief(change.after.choice)}"
                yield f"  {change.after.voter} changes {move}{_why(change.after)}"
        for voter, excuse in past.missed.items():
            yield f"  {voter}: {brief(excuse)}"
    if decision.dissent:
        yield f"\nDissent: {', '.join(f'{v} ({brief(c)})' for v, c in decision.dissent.items())}"
    if (usage := decision.usage).requests:
        cost = "" if usage.cost is None else f", ${usage.cost:.4f}"
        yield f"\nModel usage: {usage.requests:,} requests, {usage.tokens:,} tokens{cost}"
    if decision.unasked:
        yield f"\nNot asked: {', '.join(decision.unasked)}"


def _why(ballot: Ballot) -> str:
    if not ballot.reason:
        return ", giving no reason"
    source = "" if ballot.author == ballot.voter else f", on {ballot.author}'s reason"
    return f"{source}: {brief(ballot.reason)}"


def _shares(shares: Mapping[str, float]) -> str:
    ranked = sorted(shares, key=shares.__getitem__, reverse=True)
    return ", ".join(f"{brief(answer)} {shares[answer]:.0%}" for answer in ranked) or "no ballots"


def brief(text: str, longest: int = 300) -> str:
    """Shorten text to one line, so that a voter's words cannot forge a line of the explanation."""
    line = " ".join(text.split())
    return line if len(line) <= longest else f"{line[:longest]}..."
