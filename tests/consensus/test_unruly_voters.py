import pytest

from covey.consensus.ballots import Answers, SpoiledBallot
from tests.consensus.test_live_votes import ask, make_judge
from tests.runtime.unruly import FAULTS


@pytest.mark.parametrize("kind", FAULTS)
def test_any_fault_in_a_normaliser_spoils_one_ballot(kind):
    def normalise(text):
        raise FAULTS[kind]

    with pytest.raises(SpoiledBallot, match=kind):
        Answers((), normalise).spell("yes")


async def test_a_scorer_that_exits_costs_only_its_voters_revision(start_fleet):
    async def score(question, ballot):
        raise SystemExit(2)

    async with start_fleet(make_judge(scorer=score), replicas=2) as fleet:
        argued = {"choice": "Tuesday", "reason": "please"}
        decision = await ask(fleet, "Monday", argued, threshold=1)
    assert set(decision.rounds[1].missed) == {"judge-0", "judge-1"}
    assert "SystemExit" in decision.rounds[1].missed["judge-0"]
