"""The rules of a member's state machine."""

from typing import get_args

import pytest
from msgspec.structs import replace

from covey.protocol import Member
from covey.protocol.members import State
from covey.runtime.membership import lifecycle

STATES = get_args(State)


def member(state, **fields):
    return replace(Member(id="a-0", role="a", state=state, incarnation="1", pid=7), **fields)


def test_an_orderly_life():
    record = lifecycle.claim(None, member("dead"))
    states = [record.state]
    for event in ("serve", "drain", "stop"):
        record = lifecycle.announce(record, lifecycle.apply(record, event), event)
        states.append(record.state)
    assert states == ["starting", "ready", "draining", "stopped"]


@pytest.mark.parametrize("state", STATES)
def test_only_an_id_without_a_live_holder_is_claimed(state):
    holder = member(state)
    assert (lifecycle.claim(holder, member("starting", pid=8)) is None) == holder.alive


@pytest.mark.parametrize("event", ["serve", "drain", "stop"])
def test_a_member_that_was_fenced_off_cannot_write(event):
    own = lifecycle.apply(member("starting"), event)
    for stored in (None, member("dead"), member("stopped"), member("ready", incarnation="2")):
        assert lifecycle.announce(stored, own, event) is None


def test_a_member_rejoins_unless_another_process_has_its_id():
    own = member("draining", incarnation="2")
    assert lifecycle.rejoin(member("dead"), own) == lifecycle.rejoin(None, own) == own
    assert lifecycle.rejoin(member("starting", pid=8), own) is None


def test_a_death_is_recorded_once_and_never_after_a_stop():
    dead = lifecycle.apply(member("ready"), "die", cause="silent")
    assert (dead.state, dead.cause) == ("dead", "silent")
    assert lifecycle.apply(dead, "die") is None
    assert lifecycle.apply(lifecycle.apply(dead, "retire"), "die") is None
