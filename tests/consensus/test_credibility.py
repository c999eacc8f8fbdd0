import math
import random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.bench.consensus.items import Item
from covey.bench.consensus.replay import replay
from covey.consensus import credibility as limits
from covey.consensus.credibility import Credibility
from covey.consensus.panel import Panel
from covey.consensus.tally import Rules, count
from covey.consensus.thrift import next_to_ask

OPTIONS = ("a", "b", "c")


def simulate(accuracies, *, items=300, options=OPTIONS, seed=0):
    chance, made = random.Random(seed), []
    for _ in range(items):
        truth = chance.choice(options)
        wrong = [option for option in options if option != truth]
        choices = {
            f"v{index}": truth if chance.random() < accuracy else chance.choice(wrong)
            for index, accuracy in enumerate(accuracies)
        }
        made.append(Item(choices, truth))
    return made


def teach(credibility, items, *, told, options=OPTIONS):
    """Learn from `items`, and return the last one's voters' weights."""
    for item in items:
        panel = Panel(credibility, dict.fromkeys(item.choices, 1.0), options)
        tally = count(panel, item.choices, item.choices, Rules())
        panel.learn_from_agreement(item.choices, tally.leaders)
        if told:
            panel.learn_from_truth(item.choices, item.truth)
    return Panel(credibility, dict.fromkeys(items[-1].choices, 1.0), options).weights


def test_agreement_alone_finds_the_experts_among_guessers():
    score = replay(simulate([0.9, 0.9, 0.85] + [0.34] * 6), truth_share=0)
    assert score.covey > score.majority + 8


def test_truth_overturns_a_majority_that_is_usually_wrong():
    score = replay(simulate([0.9, 0.3, 0.3, 0.3, 0.3], options=("a", "b")), truth_share=0.1)
    assert score.majority < 45 and score.covey > 70


def test_voters_that_are_alike_lose_little_to_weighting():
    score = replay(simulate([0.7] * 5), truth_share=1)
    assert score.covey > score.majority - 2


def test_clones_of_a_bad_voter_count_as_one():
    answers = tuple(map(str, range(30)))
    plain = simulate([0.25, 0.6, 0.65, 0.7, 0.7, 0.75, 0.8], options=answers, items=200)
    cloned = [
        Item(item.choices | {f"copy{n}": item.choices["v0"] for n in range(4)}, item.truth)
        for item in plain
    ]
    before, after = (replay(items, truth_share=0.1) for items in (plain, cloned))
    assert after.majority < before.majority - 25
    assert after.covey > before.covey - 5
    assert replay(cloned, truth_share=0).covey > after.majority


def test_voters_that_are_right_together_are_not_taken_for_clones():
    assert replay(simulate([1, 1, 1, 0.8, 0.8]), truth_share=0).covey == 100


def test_thrift_keeps_the_accuracy_with_half_the_votes():
    items = simulate([0.95, 0.9, 0.85] + [0.5] * 8)
    full, thrifty = (replay(items, truth_share=0.1, thrifty=flag) for flag in (False, True))
    assert (full.votes_used, thrifty.votes_used < 55) == (100, True)
    assert thrifty.covey > full.covey - 1.5


@pytest.mark.parametrize("thrifty", [False, True])
def test_one_of_three_equals_does_not_come_to_overrule_the_others(thrifty):
    score = replay(simulate([0.75] * 3, options=("a", "b")), truth_share=0.1, thrifty=thrifty)
    assert score.covey > score.majority - 2


def test_thrift_takes_no_single_voters_word():
    panel = Panel(Credibility(), {"x": 50, "y": 2, "z": 1}, OPTIONS)
    assert next_to_ask(panel, (), {}, Rules()) == ["x", "y"]
    for second, further in (("a", []), ("b", ["z"])):
        choices = {"x": "a", "y": second}
        assert next_to_ask(panel, choices, choices, Rules()) == further


def test_a_truth_teaches_far_more_than_agreement():
    items = [Item({"x": "a", "y": "a", "z": "b"}, "a")] * 3
    agreed, told = (teach(Credibility(), items, told=flag) for flag in (False, True))
    assert math.log(told["x"] / told["z"]) > 5 * math.log(agreed["x"] / agreed["z"]) > 0


def test_a_voter_that_goes_bad_loses_its_standing():
    credibility = Credibility()
    before = teach(credibility, simulate([0.95, 0.7, 0.7], items=1000), told=True)
    after = teach(credibility, simulate([0.3, 0.7, 0.7], items=200, seed=1), told=True)
    assert before["v0"] > before["v1"] and after["v0"] < after["v1"]


def test_a_long_run_without_a_miss_does_not_stop_later_learning():
    credibility = Credibility()
    teach(credibility, simulate([1, 1, 0.5, 0], items=1500), told=True)
    weights = teach(credibility, simulate([0.34, 0.34, 0.34, 0.95], items=500), told=True)
    assert weights["v3"] > 0.5


def test_a_lone_ballot_earns_nothing_by_agreeing_with_itself():
    credibility = Credibility()
    teach(credibility, [Item({"x": "a"}, "a")] * 5, told=False)
    assert credibility.voters == {}


def test_the_state_stops_growing(monkeypatch):
    monkeypatch.setattr(limits, "MAX_VOTERS", 10)
    credibility, sizes = Credibility(), []
    for n in range(1000, 1200):
        options = (f"yes{n}", f"no{n}")
        item = Item({f"x{n}": options[0], f"y{n}": options[0], f"z{n}": options[1]}, options[0])
        teach(credibility, [item], told=True, options=options)
        sizes.append(len(msgspec.json.encode(credibility)))
    assert len(credibility.voters) == 10 and len(credibility.labels) == limits.MAX_LABELS
    assert sizes[-1] < 1.05 * sizes[50]


CHOICES = st.dictionaries(st.sampled_from("uvwxyz"), st.sampled_from(OPTIONS), min_size=1)


@given(st.lists(st.builds(Item, CHOICES, st.sampled_from(OPTIONS)), min_size=1, max_size=20))
def test_any_history_gives_usable_weights_and_survives_storage(items):
    credibility = Credibility()
    weights = teach(credibility, items, told=True)
    assert all(0 < weight < math.inf for weight in weights.values())
    assert msgspec.json.decode(msgspec.json.encode(credibility), type=Credibility) == credibility
