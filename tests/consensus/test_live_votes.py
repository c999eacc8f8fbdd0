import asyncio
from itertools import count

import pytest

from covey.consensus import (
    AlreadyConfirmed,
    Review,
    SpoiledBallot,
    UnknownDecision,
    UnknownTopic,
    confirm,
    decide,
    explain,
    forget_topic,
    get_decision,
    list_decisions,
    list_topics,
    metrics,
    records,
    standings,
)
from covey.protocol import ConfigError, LimitExceeded, UnknownMethod, UnknownTarget
from covey.runtime import Agent, FleetConfig, RoleConfig, Store, connect, launch, relay
from covey.topologies import Hierarchical, Star
from tests.consensus.voters import DAYS, FORGERY, PROOF, QUESTION, follow_script, make_judge, script
from tests.support import doubt_updates, observed


def ask(fleet, *lines, voters="judge", options=DAYS, **settings):
    return decide(fleet, voters, QUESTION, options, context=script(*lines), **settings)


def mortals(replicas, **settings):
    role = RoleConfig(run="tests.consensus.voters:mortal", replicas=replicas, **settings)
    return FleetConfig(agents={"judge": role})


@pytest.mark.parametrize("topology", ["mesh", "star", "hierarchical"])
async def test_one_voter_with_evidence_wins_over_a_majority_without(start_fleet, topology):
    async with start_fleet(make_judge(), replicas=5, topology=topology) as fleet:
        decision = await ask(fleet, "Friday", FORGERY, FORGERY, "Monday", PROOF)
        assert (decision.answer, decision.ending) == ("Tuesday", "clear majority")
        assert (decision.support, decision.certainty) == pytest.approx((1, 0.2))
        assert len(decision.rounds) == (2 if topology == "mesh" else 3)
        assert {change.after.author for change in decision.changes()} == {"judge-4"}
        assert await get_decision(fleet, decision.id) == decision
        assert "judge-1 changes from Friday to Tuesday, on judge-4's reason" in explain(decision)
        assert await standings(fleet) == []


async def test_reasons_cross_a_hub_that_does_not_vote(start_fleet):
    async with (
        start_fleet(
            make_judge(), relay, replicas={"judge": 3}, topology=Star(hub="relay")
        ) as fleet,
        observed(fleet) as seen,
    ):
        decision = await ask(fleet, "Monday", "Friday", PROOF)
    assert (decision.answer, len(decision.rounds), len(decision.weights)) == ("Tuesday", 2, 3)
    heard = {
        to: [ballot["voter"] for ballot in envelope["payload"]["neighbours"]]
        for sender, to, envelope in seen
        if sender == "relay-0" and envelope["type"] == "request" and envelope["method"] == "revise"
    }
    assert heard["judge-0"] == ["judge-1", "judge-2"] and len(heard) == 3


async def test_evidence_travels_one_edge_a_round(start_fleet):
    async with start_fleet(make_judge(), replicas=4, topology=Hierarchical(fan_out=1)) as fleet:
        decision = await ask(fleet, PROOF, "Monday", "Friday", "Friday")
    assert [(c.round, c.after.voter) for c in decision.changes()] == [
        (2, "judge-1"),
        (3, "judge-2"),
    ]
    assert decision.dissent == {"judge-3": "Friday"}


async def test_a_voter_may_bring_a_slow_scorer_its_own_rule_or_no_rule(start_fleet):
    async def likes_please(question, ballot):
        await asyncio.sleep(0)
        return float("please" in ballot.reason)

    def contrary(review: Review):
        return "Friday"

    stubborn = Agent("stubborn")
    stubborn.handler(follow_script, name="vote")
    agents = make_judge(scorer=likes_please), make_judge("rebel", revise=contrary), stubborn
    async with start_fleet(*agents, replicas={"judge": 2}) as fleet:
        polite = {"choice": "Tuesday", "reason": "please"}
        voters = ["judge", "judge-0", "rebel", "stubborn"]
        decision = await ask(fleet, "Monday", polite, voters=voters, threshold=1)
    assert decision.rounds[1].missed == {}
    assert decision.rounds[1].choices == {
        "judge-0": "Tuesday",
        "judge-1": "Tuesday",
        "rebel-0": "Friday",
        "stubborn-0": "Monday",
    }


async def test_voters_that_fail_are_absentees_and_count_against_the_quorum(start_fleet):
    async with start_fleet(make_judge(), replicas=6) as fleet:
        decision = await ask(fleet, "Monday", "Monday", "raise", "hang", "nan", "Sunday", timeout=1)
    assert (decision.outcome, decision.answer) == ("no quorum", None)
    assert [excuse.split(":")[0] for excuse in decision.absentees.values()] == [
        *["no answer"] * 2,
        *["spoiled"] * 2,
    ]
    assert "the model is down" in decision.absentees["judge-2"]


async def test_a_vote_outlives_a_hub_that_dies_in_the_middle_of_it(start_fleet):
    async with start_fleet(mortals(4), topology="star") as fleet:
        dying = {"choice": "Monday", "dies": 2}
        decision = await ask(fleet, dying, PROOF, "Friday", FORGERY, rounds=5)
    assert decision.answer == "Tuesday"
    assert "was lost" in decision.rounds[1].missed["judge-0"]
    assert decision.rounds[1].choices["judge-0"] == "Monday"
    assert all(sum(past.shares.values()) == pytest.approx(1) for past in decision.rounds)


async def test_credibility_starts_from_the_fleet_file_and_survives_a_restart(tmp_path):
    config = mortals(3, weight=[3, 1, 0])
    async with launch(config, folder=tmp_path) as fleet:
        first = await ask(fleet, "Monday", "Friday")
        assert first.weights == pytest.approx({"judge-0": 0.75, "judge-1": 0.25})
        for _ in range(6):
            await confirm(fleet, (await ask(fleet, "Monday", "Friday")).id, "friday")
    async with launch(config, folder=tmp_path) as fleet:
        assert (await ask(fleet, "Monday", "Friday")).answer == "Friday"
        assert (await ask(fleet, "Monday", "Friday", topic="tides & times")).answer == "Monday"
        assert await get_decision(fleet, first.id) == first


async def test_concurrent_decisions_and_confirmations_are_each_learned_once(start_fleet):
    async with (
        start_fleet(make_judge(), replicas=3) as fleet,
        connect(fleet.url, fleet=fleet.name) as other,
    ):
        clients = [fleet, other] * 10
        made = await asyncio.gather(*(ask(c, "Monday", "Monday", "Monday") for c in clients))
        await asyncio.gather(*(confirm(c, d.id, "Monday") for d in made for c in (fleet, other)))
        assert [row.evidence for row in await standings(fleet)] == pytest.approx([20 * 1.1] * 3)


@pytest.mark.parametrize("stored", [False, True])
async def test_a_write_in_doubt_fails_no_vote_and_is_learned_once(start_fleet, monkeypatch, stored):
    async with start_fleet(make_judge(), replicas=3) as fleet:
        with monkeypatch.context() as patch:
            doubt_updates(patch, stored=stored)
            for _ in range(2):
                decision = await ask(fleet, "Monday", "Monday", "Monday")
            assert (await confirm(fleet, decision.id, "Monday")).truth == "Monday"
        assert [row.evidence for row in await standings(fleet)] == pytest.approx([1.2] * 3)


@pytest.mark.parametrize("fatal_write", [1, 2])
async def test_a_crash_within_a_confirmation_loses_and_repeats_nothing(
    start_fleet, monkeypatch, fatal_write
):
    put, writes = Store.put, count(1)

    async def dying(*arguments, **options):
        revision = await put(*arguments, **options)
        if next(writes) == fatal_write:
            raise ConnectionError("the process dies here")
        return revision

    async with start_fleet(make_judge(), replicas=2) as fleet:
        first, second = [await ask(fleet, "Monday", "Monday") for _ in range(2)]
        monkeypatch.setattr(Store, "put", dying)
        with pytest.raises(ConnectionError):
            await confirm(fleet, first.id, "Monday")
        await confirm(fleet, second.id, "Monday")
        for _ in ("with no retry", "after one"):
            assert (await get_decision(fleet, first.id)).truth == "Monday"
            assert [row.evidence for row in await standings(fleet)] == pytest.approx([2.2] * 2)
            await confirm(fleet, first.id, "Monday")


async def test_a_topic_past_the_limit_is_refused_until_one_is_forgotten(start_fleet, monkeypatch):
    monkeypatch.setattr(records, "MAX_TOPICS", 2)
    async with start_fleet(make_judge(), replicas=2) as fleet:
        for topic in ("tides & times", "fares", "tides & times"):
            await ask(fleet, "Monday", "Monday", topic=topic)
        with pytest.raises(LimitExceeded, match="topics"):
            await ask(fleet, "Monday", "Monday", topic="routes")
        assert await list_topics(fleet) == ["fares", "tides & times"]
        await forget_topic(fleet, "fares")
        assert await standings(fleet, "fares") == []
        with pytest.raises(UnknownTopic):
            await forget_topic(fleet, "*")
        assert (await ask(fleet, "Monday", "Monday", topic="routes")).answer == "Monday"


async def test_a_truth_must_be_an_answer_and_is_told_once(start_fleet):
    async with start_fleet(make_judge(), replicas=2) as fleet:
        decision = await ask(fleet, "Monday", "Monday")
        with pytest.raises(SpoiledBallot, match="Did you mean 'Monday'"):
            await confirm(fleet, decision.id, "Mondy")
        await confirm(fleet, decision.id, "Monday")
        with pytest.raises(AlreadyConfirmed):
            await confirm(fleet, decision.id, "Friday")
        with pytest.raises(UnknownDecision):
            await confirm(fleet, "*", "Monday")
        free = await ask(fleet, "Le Havre", "le havre.", options=None)
        assert (await confirm(fleet, free.id, "LE HAVRE")).truth == free.answer == "Le Havre"


async def test_thrift_asks_the_most_credible_first_and_replaces_one_that_fails(start_fleet):
    async with start_fleet(make_judge(), replicas=5) as fleet:
        for _ in range(5):
            wrong_pair = await ask(fleet, "Monday", "Monday", "Friday", "Friday", "Friday")
            await confirm(fleet, wrong_pair.id, "Friday")
        decision = await ask(fleet, "hang", "hang", "Friday", "Friday", "hang", thrifty=True)
        assert (decision.answer, decision.unasked) == ("Friday", ("judge-0", "judge-1", "judge-4"))
        decision = await ask(fleet, "hang", "hang", "raise", "Friday", "Friday", thrifty=True)
        assert (decision.answer, list(decision.absentees)) == ("Friday", ["judge-2"])


async def test_only_the_latest_decisions_are_kept_and_listed(start_fleet, monkeypatch):
    monkeypatch.setattr(records, "KEPT", 10)
    monkeypatch.setattr(records, "_SWEEP_EVERY", 5)
    async with start_fleet(make_judge()) as fleet:
        assert await list_decisions(fleet) == []
        made = [await ask(fleet, "Monday", topic=f"t{n % 4}") for n in range(20)]
        assert await list_decisions(fleet, limit=3) == made[:-4:-1]
        assert await list_decisions(fleet, limit=100) == made[:-11:-1]
        assert await list_decisions(fleet, topic="t0", limit=2) == [made[16], made[12]]


async def test_outcomes_rounds_and_credibility_are_counted(start_fleet):
    async with start_fleet(make_judge(), replicas=2) as fleet:
        await ask(fleet, "Monday", "raise")
        await confirm(fleet, (await ask(fleet, "Monday", "Friday")).id, "Friday")
        table, best = fleet.stats.table, (await standings(fleet))[0]
    assert table[metrics.DECISIONS] == {("no_quorum",): [1], ("tie",): [1]}
    assert table[metrics.ROUNDS][()][:3] == [1, 1, 0]
    assert table[metrics.ABSENCES] == {("judge-1",): [1]}
    assert table[metrics.CREDIBILITY]["judge-1", "general"] == [best.weight]


async def test_a_question_that_cannot_be_put_is_refused(start_fleet):
    async with start_fleet(make_judge(), relay) as fleet:
        for error, voters, text, options in [
            (UnknownTarget, "juge", QUESTION, DAYS),
            (UnknownMethod, "relay", QUESTION, DAYS),
            (ConfigError, "judge", QUESTION, "yes"),
            (ConfigError, "judge", QUESTION, ["yes"]),
            (ConfigError, "judge", QUESTION, [1, 2]),
            (ConfigError, "judge", QUESTION, ["yes", " "]),
            (LimitExceeded, "judge", "?" * 2_000_000, DAYS),
        ]:
            with pytest.raises(error):
                await decide(fleet, voters, text, options)
        assert await list_decisions(fleet) == []
