"""The rules of a call's state machine, checked against its table."""

from typing import get_args

import pytest

from covey.runtime.calls.lifecycle import (
    TRANSITIONS,
    CallState,
    loss_event,
    may_have_caused_crash,
)
from covey.runtime.core.job import MOST_CRASHES, SUSPECT_CRASHES


def reachable(state):
    found = {state}
    while more := {after for known in found for after in TRANSITIONS[known].values()} - found:
        found |= more
    return found


def test_every_state_is_reachable_and_only_closed_is_final():
    assert reachable("unplaced") == set(TRANSITIONS) == set(get_args(CallState))
    assert [state for state in TRANSITIONS if "close" not in TRANSITIONS[state]] == ["closed"]


@pytest.mark.parametrize(
    ("event", "destination"), [("send", "sent"), ("chunk", "streaming"), ("close", "closed")]
)
def test_the_transitions_of_the_hot_path_have_one_destination(event, destination):
    assert {row[event] for row in TRANSITIONS.values() if event in row} == {destination}


@pytest.mark.parametrize("state", ["sent", "started", "streaming"])
def test_a_replica_may_say_anything_or_be_lost_at_any_time(state):
    losses = {loss_event(at_most_once=once, crashes=n) for once in (False, True) for n in range(9)}
    assert TRANSITIONS[state].keys() >= {"start", "chunk", "busy", "unknown", *losses}


def test_a_stream_that_has_begun_is_never_placed_again():
    assert reachable("streaming") == {"streaming", "interrupted", "closed"}


@pytest.mark.parametrize(
    ("at_most_once", "crashes", "after"),
    [
        (False, MOST_CRASHES - 1, "unplaced"),
        (False, MOST_CRASHES, "poisoned"),
        (True, 0, "in_doubt"),
    ],
)
def test_a_lost_call_is_retried_only_if_that_is_safe(at_most_once, crashes, after):
    assert TRANSITIONS["sent"][loss_event(at_most_once=at_most_once, crashes=crashes)] == after


def test_a_suspected_call_is_blamed_only_for_crashes_after_its_start():
    assert may_have_caused_crash("sent", SUSPECT_CRASHES - 1)
    assert not may_have_caused_crash("sent", SUSPECT_CRASHES)
    assert may_have_caused_crash("started", SUSPECT_CRASHES)
