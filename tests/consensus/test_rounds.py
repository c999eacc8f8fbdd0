import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.consensus.ballots import Answers, Question, loosely
from covey.consensus.credibility import Credibility
from covey.consensus.panel import Panel
from covey.consensus.rounds import Deliberation, nearest_voters
from covey.consensus.tally import Rules
from covey.consensus.thrift import next_to_ask
from covey.protocol import CallTimeout, ConfigError
from covey.topologies import Hierarchical, Mesh, Star

COLOURS = ("red", "green", "blue")


def deliberate(*rounds, weights=None, options=COLOURS, normalise=loosely, **rules):
    """Play rounds of replies until the vote ends."""
    panel = Panel(Credibility(), weights or dict.fromkeys(rounds[0], 1.0), options)
    vote = Deliberation(Question("?", options), panel, Answers(options, normalise), Rules(**rules))
    for replies in rounds:
        assert vote.ending is None
        vote.cast(replies)
        vote.close()
    return vote


def decided(*rounds, **settings):
    return deliberate(*rounds, **settings).decision(id="d", time=0)


def votes(*choices):
    return dict(zip("abcdefghi", choices, strict=False))


def test_a_clear_majority_ends_the_vote_at_once():
    decision = decided(votes("red", "red", "blue"))
    assert (decision.outcome, decision.ending) == ("decided", "clear majority")
    assert (decision.answer, decision.dissent) == ("red", {"c": "blue"})
    assert decision.support == decision.certainty == pytest.approx(2 / 3)


def test_the_threshold_can_be_raised():
    assert deliberate(votes("red", "red", "blue"), threshold=0.9).ending is None


def test_configured_weights_are_where_credibility_starts():
    decision = decided(votes("red", "red", "blue"), weights={"a": 10, "b": 10, "c": 60})
    assert decision.answer == "blue"
    assert decision.weights == pytest.approx({"a": 1 / 8, "b": 1 / 8, "c": 6 / 8})


def test_a_stated_confidence_buys_no_weight():
    loud, shy = (
        {"choice": "red", "confidence": 1, "weight": 99},
        {"choice": "blue", "confidence": 0},
    )
    assert decided(votes(loud, shy), rounds=1).outcome == "tie"


def test_agreement_by_revision_raises_support_but_not_certainty():
    vote = deliberate(votes("red", "green", "blue"), votes("red", "red", "red"))
    decision = vote.decision(id="d", time=0)
    assert (decision.support, decision.certainty) == pytest.approx((1, 1 / 3))
    assert [(c.round, c.after.voter, c.before.choice) for c in decision.changes()] == [
        (2, "b", "green"),
        (2, "c", "blue"),
    ]
    assert vote.unaided_leaders == ()


@pytest.mark.parametrize(
    ("rounds", "ending"),
    [
        ([("red", "blue"), ("red", "blue")], "fixed point"),
        ([("red", "blue"), ("blue", "red"), ("red", "blue")], "oscillation"),
        ([("red", "blue"), ("green", "red"), ("blue", "green")], "round limit"),
    ],
)
def test_a_split_that_will_not_heal_ends_and_says_how(rounds, ending):
    decision = decided(*(votes(*choices) for choices in rounds))
    assert (decision.outcome, decision.ending, decision.answer) == ("tie", ending, None)


def test_quorum_is_measured_against_the_invited_weight():
    late = CallTimeout("too late")
    decision = decided(votes("red", "red", late, None))
    assert (decision.outcome, decision.answer) == ("no quorum", None)
    assert decision.absentees == {"c": "no answer: too late", "d": "abstained"}
    assert decided(votes("red", "red", late, None), quorum=0.4).support == pytest.approx(0.5)
    assert decided(votes("red", "red"), quorum=1).answer == "red"
    assert decided(votes(late, late), quorum=0).outcome == "no quorum"


@pytest.mark.parametrize(
    "bad",
    [
        "purple",
        "",
        ["red"],
        {"reason": "no choice"},
        {"choice": "red", "confidence": math.nan},
        {"choice": "red", "confidence": 1.5},
        {"choice": "red", "confidence": -0.1},
    ],
)
def test_a_bad_vote_spoils_only_its_own_ballot(bad):
    decision = decided(votes("blue", " Blue.", bad))
    assert (decision.answer, decision.support) == ("blue", pytest.approx(2 / 3))
    assert decision.absentees["c"].startswith("spoiled: ")


def test_a_ballot_stands_when_its_voter_misses_a_later_round():
    decision = decided(votes("red", "green", "blue"), votes(CallTimeout("gone"), "red", "purple"))
    assert decision.rounds[1].choices == votes("red", "red", "blue")
    assert list(decision.rounds[1].missed) == ["a", "c"]
    assert (decision.answer, decision.absentees) == ("red", {})


def test_free_answers_are_grouped_by_the_normaliser():
    assert decided(votes("Paris", "paris.", "Lyon"), options=()).answer == "Paris"
    decision = decided(votes("4.0", 4, "four"), options=(), normalise=lambda a: f"{float(a):g}")
    assert decision.answer == "4"
    assert "cannot be normalised" in decision.absentees["c"]


def test_a_repeated_reason_keeps_its_author():
    argued = {"choice": "red", "reason": "because"}
    decision = decided(
        votes(argued, "green", "blue", "blue"),
        votes(argued, argued, "blue", "blue"),
        votes(argued, argued, argued, "blue"),
    )
    assert [ballot.author for ballot in decision.rounds[2].ballots.values()] == list("aaad")


@pytest.mark.parametrize("rules", [{"threshold": 0.5}, {"quorum": math.nan}, {"rounds": 0}])
def test_senseless_rules_are_refused(rules):
    with pytest.raises(ConfigError):
        Rules(**rules)


def test_neighbours_are_reached_through_members_that_do_not_vote():
    roles = {"hub-0": "hub", "v-0": "v", "v-1": "v", "v-2": "v"}
    voters = ["v-0", "v-1", "v-2"]
    everyone = {"v-0": ["v-1", "v-2"], "v-1": ["v-0", "v-2"], "v-2": ["v-0", "v-1"]}
    assert nearest_voters(Star(hub="hub").routes(roles), voters) == everyone
    assert nearest_voters(Mesh().routes(roles), voters) == everyone
    assert nearest_voters(Star(hub="v-0").routes(roles), voters)["v-1"] == ["v-0"]
    chain = Hierarchical(fan_out=1).routes({f"v-{n}": "v" for n in range(4)})
    assert nearest_voters(chain, ["v-0", "v-2", "v-3"]) == {
        "v-0": ["v-2"],
        "v-2": ["v-0", "v-3"],
        "v-3": ["v-2"],
    }


ELECTORATES = st.dictionaries(
    st.sampled_from("abcdefg"),
    st.tuples(st.integers(1, 5), st.sampled_from([*COLOURS, None])),
    min_size=1,
)


@given(ELECTORATES, st.randoms())
def test_a_cold_tally_matches_whole_number_counting_in_any_order(electorate, chance):
    weights = {voter: weight for voter, (weight, _) in electorate.items()}
    replies = [(voter, choice) for voter, (_, choice) in electorate.items()]
    decision = decided(dict(replies), weights=weights, rounds=1)
    chance.shuffle(replies)
    assert decided(dict(replies), weights=weights, rounds=1) == decision

    totals = {c: sum(weights[v] for v, choice in replies if choice == c) for c in COLOURS}
    best = [colour for colour in COLOURS if totals[colour] == max(totals.values())]
    if 2 * sum(totals.values()) <= sum(weights.values()):
        assert decision.outcome == "no quorum"
    else:
        assert decision.answer == (best[0] if len(best) == 1 else None)


@given(ELECTORATES)
def test_thrift_stops_only_when_the_rest_cannot_change_the_answer(electorate):
    weights = {voter: weight for voter, (weight, _) in electorate.items()}
    replies = {voter: choice for voter, (_, choice) in electorate.items()}
    panel, asked = Panel(Credibility(), weights, COLOURS), {}
    while batch := next_to_ask(panel, asked, {v: c for v, c in asked.items() if c}, Rules()):
        asked |= {voter: replies[voter] for voter in batch}
    thrifty, full = (decided(r, weights=weights, rounds=1) for r in (asked, replies))
    assert (thrifty.outcome, thrifty.answer) == (full.outcome, full.answer)
    assert min(weights[v] for v in asked) >= max((weights[v] for v in thrifty.unasked), default=0)


def test_a_decision_adds_up_usage_whether_or_not_the_ballots_count():
    usage = {"requests": 1, "input_tokens": 10, "output_tokens": 2, "cost": 0.25}
    paid = [{"choice": choice, "usage": usage} for choice in ("red", "blue", "pink", None)]
    garbled = {"choice": "red", "usage": "lots"}
    decision = decided(votes(*paid, garbled), votes(paid[0], paid[0]), quorum=0)
    assert [list(past.usage) for past in decision.rounds] == [list("abcd"), list("ab")]
    assert (decision.usage.requests, decision.usage.tokens, decision.usage.cost) == (6, 72, 1.5)
    assert "usage" in decision.absentees["e"]
