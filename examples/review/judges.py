"""A judge objects by quoting a clause. The others check that it is there, and come round."""

from dataclasses import dataclass

from covey.consensus import Ballot, Question, Vote, voter
from covey.runtime import Agent


@dataclass
class Brief:
    red_flags: list[str]


def is_quoted(question: Question, ballot: Ballot) -> float:
    return 1.0 if ballot.reason in question.context else 0.0


def judge(brief: Brief) -> Agent:
    """Makes one judge from its `options` in fleet.toml."""
    agent = Agent("judge")

    @voter(agent, scorer=is_quoted)
    def vote(question: Question) -> Vote:
        for clause in question.context.splitlines():
            if any(flag in clause.lower() for flag in brief.red_flags):
                return Vote("refuse", reason=clause)
        return Vote("sign")

    return agent
