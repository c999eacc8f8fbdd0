"""Each stated limit, from both sides."""

import pytest

from covey.consensus.ballots import Answers, Question
from covey.consensus.tally import Rules
from covey.protocol import CoveyError


@pytest.mark.parametrize(
    ("use", "limit"),
    [
        (lambda size: Question.checked("?" * (size - 2), ["a", "b"], "", "t"), 1_000_000),
        (lambda size: Question.checked("?", None, "", "t" * size), 256),
        (lambda size: Answers([]).read("voter", "x" * size), 100_000),
        (lambda size: Rules(rounds=size), 20),
    ],
)
def test_the_limit_is_taken_and_one_more_is_refused(use, limit):
    assert use(limit)
    with pytest.raises(CoveyError, match=f"{limit:,}"):
        use(limit + 1)


def test_a_long_reason_is_cut_and_its_vote_counts():
    ballot = Answers([]).read("voter", {"choice": "a", "reason": "x" * 20_001})
    assert (ballot.choice, len(ballot.reason)) == ("a", 20_000)
