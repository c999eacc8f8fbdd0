"""Weighting against a head count, on simulated crowds."""

import msgspec
import pytest

from covey.bench.consensus import replay as replaying
from covey.bench.consensus.crowds import CROWDS, Crowd, Group, individuals
from covey.bench.consensus.items import Item, panels, with_copies
from covey.bench.consensus.replay import replay
from covey.consensus.credibility import Confirmation, Credibility
from covey.consensus.panel import Panel
from covey.consensus.records import _credibility
from covey.consensus.tally import Rules, count
from tests.consensus.test_credibility import teach

TWO, FOUR = tuple("01"), tuple("0123")


@pytest.fixture
def one_order(monkeypatch):
    monkeypatch.setattr(replaying, "ORDERS", 1)


def taught(name, options, *, told=False):
    credibility = Credibility()
    return credibility, teach(credibility, CROWDS[name].items(300), told=told, options=options)


@pytest.mark.long
@pytest.mark.parametrize("name", CROWDS)
def test_with_no_truth_no_crowd_is_a_point_below_a_head_count(name):
    assert replay(CROWDS[name].items(), truth_share=0).gain > -1


@pytest.mark.parametrize("truth_share", [0, 0.1])
def test_strong_voters_who_rarely_part_are_not_taken_for_one(one_order, truth_share):
    score = replay(CROWDS["strong few"].items(250), truth_share=truth_share)
    assert score.covey > 93 and score.gain > 5


@pytest.mark.parametrize(("name", "options"), [("misled judges", TWO), ("weak family", FOUR)])
def test_factions_make_the_vote_a_head_count_until_truths_tell_them_apart(name, options):
    _, weights = taught(name, options)
    assert len(set(weights.values())) == 1
    _, weights = taught(name, options, told=True)
    better, worse = ("v0", "v11") if name == "misled judges" else ("v8", "v0")
    assert weights[better] > 2 * weights[worse]


# Three are outweighed, though they agree. Four would capture the vote, and get a head count.
@pytest.mark.parametrize(("biased", "gain"), [(3, 8), (4, -1)])
def test_voters_who_favour_one_option_do_no_harm(biased, gain):
    crowd = Crowd([Group(6, 0.75), Group(biased, 0.5, bias=0.9)], options=3)
    assert replay(crowd.items(300), truth_share=0).gain > gain


@pytest.mark.parametrize("truth_share", [0, 0.1])
def test_copies_of_the_worst_voter_do_little_harm(one_order, truth_share):
    plain = Crowd(individuals(0.2, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75), options=30).items(400)
    before, after = (replay(each, truth_share=truth_share) for each in (plain, with_copies(plain)))
    assert after.majority < before.majority - 25 and after.covey > before.covey - 3


def test_agreement_never_overrules_three_of_five_on_two_options(one_order):
    items = Crowd([Group(2, 0.6, cohesion=0.9), Group(3, 0.7)], options=2).items(400)
    assert replay(items, truth_share=0).gain == pytest.approx(0)


def test_three_different_answers_tie_unless_one_voter_is_clearly_better():
    def leaders(*history):
        credibility = Credibility()
        items = [Item(dict(zip("xyz", votes, strict=True)), None) for votes in history] * 40
        teach(credibility, items, told=False, options=())
        choices = {"x": "a", "y": "b", "z": "c"}
        panel = Panel(credibility, dict.fromkeys(choices, 1.0))
        return count(panel, choices, choices, Rules()).leaders

    assert leaders(*["aab"] * 5, *["aba"] * 5, *["baa"] * 4, "aaa") == ("a", "b", "c")
    assert leaders("aab", "aba") == ("a",)


def test_a_voter_that_wins_alone_gains_nothing_by_it():
    credibility, choices = Credibility(), {"x": "a", "y": "b", "z": "c"}
    Panel(credibility, {"x": 2, "y": 1, "z": 1}).learn_from_agreement(choices, ["a"])
    assert credibility.voters == {}


@pytest.mark.parametrize("confirmed", [False, True])
def test_records_from_0_1_are_agreement_unless_their_topic_had_a_truth(confirmed):
    class Stored:
        value = msgspec.json.encode(
            {
                "latest": Confirmation("d", "a") if confirmed else None,
                "voters": {"x": {"right": 3, "answered": 4, "took_part": 7, "lost": 1}},
            }
        )

    record = _credibility(Stored, "general").voters["x"]
    assert (record.right, record.answered, record.recent(0)) == (3, 4, (7, 1, 0))
    assert record.unconfirmed == (0 if confirmed else 4)


def test_panels_keep_only_the_items_that_all_their_voters_answered():
    items = Crowd([Group(6, 0.7)], asked=5).items(300)
    drawn = panels(items, 3, 4)
    assert len(drawn) == 4
    for name, shared in drawn.items():
        voters = set(name.split(" + "))
        assert [set(item.choices) for item in shared] == [
            voters for item in items if voters <= item.choices.keys()
        ]
