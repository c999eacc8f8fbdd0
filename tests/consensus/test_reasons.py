import pytest

from covey.consensus.ballots import Ballot, Question
from covey.consensus.reasons import CitedEvidence, reconsider
from covey.consensus.rounds import Review

LOG = (
    "The night ferry leaves the harbour on Tuesday. The market opens on Friday. "
    "The ferry was repainted on Monday. " + "Gulls gather by the old stone wall. " * 100
)
QUESTION = Question(
    "When does the night ferry leave the harbour?", ("Monday", "Tuesday", "Friday"), LOG
)
PROOF = 'It says "night ferry leaves the harbour on Tuesday".'


def ballot(voter, choice, reason="", author=None):
    return Ballot(voter, choice, author or voter, reason=reason)


def quality(choice, reason, question=QUESTION, *documents):
    return CitedEvidence(*documents)(question, ballot("a", choice, reason))


def revised(own, *neighbours, **credibility):
    ballots = (own, *neighbours)
    weights = {name: 1.0 for b in ballots for name in (b.voter, b.author)} | credibility
    review = Review(QUESTION, 2, own, neighbours, weights)
    return reconsider(review, {b.voter: quality(b.choice, b.reason) for b in ballots})


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        ("Friday", "The night ferry must leave the harbour on Friday, trust me. " * 50),
        ("Friday", 'It says "The night ferry leaves the harbour on Friday".'),
        ("Friday", 'It says "The market opens on Friday".'),
        ("Friday", PROOF),
        ("Tuesday", PROOF + ' Also "the captain swears to it".'),
        ("Friday", 'You asked "When does the night ferry leave the harbour?"'),
    ],
    ids=["no quotation", "fabricated", "irrelevant", "contrary", "half fabricated", "circular"],
)
def test_a_reason_without_real_relevant_evidence_is_worthless(choice, reason):
    assert quality(choice, reason) == 0


def test_a_quotation_is_found_whatever_its_marks_case_and_source():
    reason = "See “The NIGHT ferry\n leaves the harbour, on Tuesday”"
    bare = Question(QUESTION.text, QUESTION.options)
    inline = Question(f"{LOG}\n{QUESTION.text}", QUESTION.options)
    assert quality("Tuesday", reason) == quality("Tuesday", reason, bare, LOG) > 0.7
    assert quality("Tuesday", reason, inline) == quality("Tuesday", reason)
    assert quality("Tuesday", reason, bare) == 0


def test_a_long_irrelevant_reason_loses_to_a_short_supported_one():
    windy = ballot("b", "Friday", f'Consider all this: "{LOG}" ' + "It is evident. " * 500)
    vote = revised(ballot("a", "Monday"), windy, ballot("c", "Tuesday", PROOF), b=2.0)
    assert (vote.choice, vote.reason) == ("Tuesday", PROOF)


def test_a_crowd_with_no_reasons_moves_nobody():
    crowd = [ballot(voter, "Friday") for voter in "bcdefg"]
    assert revised(ballot("a", "Monday"), *crowd).choice == "Monday"


def test_a_discredited_author_does_not_persuade_even_through_a_credible_voter():
    own, relayed = ballot("a", "Monday"), ballot("b", "Tuesday", PROOF, author="z")
    assert revised(own, relayed, b=3.0, z=0.05).choice == "Monday"
    assert revised(own, relayed, b=0.05, z=1.0).choice == "Tuesday"


def test_one_reason_counts_once_however_many_carry_it():
    own = ballot("a", "Friday")
    weak = '"The ferry was repainted on Monday"'
    echoes = [ballot(voter, "Monday", weak, author="z") for voter in "bcdef"]
    voices = [ballot(voter, "Monday", weak) for voter in "bcdef"]
    assert revised(own, *echoes, a=1.5).choice == "Friday"
    assert revised(own, *voices, a=1.5).choice == "Monday"
