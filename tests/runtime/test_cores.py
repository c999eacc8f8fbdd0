"""The runtime's pure cores, where an hour passes without sleeping."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from covey.protocol import Member
from covey.runtime.bus.framing import Assembler, frames
from covey.runtime.calls.balance import FRESH_FOR, Peer, least_loaded, pinned
from covey.runtime.calls.partial_results import PartialResults, Piece, batches
from covey.runtime.membership.detector import (
    BEAT_EVERY,
    GRACE_AFTER_OUTAGE,
    SUSPECT_AFTER,
    Detector,
    vouches,
)
from covey.runtime.membership.view import WATCHERS, View
from covey.runtime.worker import dedup
from covey.runtime.worker.wait_graph import Waits, cycle_through, stuck


def members(count, concurrency=4):
    return [
        Member(id=f"a-{n}", role="a", state="ready", incarnation="1", concurrency=concurrency)
        for n in range(count)
    ]


def test_an_hour_of_beats_raises_no_suspicion_and_silence_does():
    detector = Detector()
    detector.watch(["a"], now=0)
    for beat in range(7200):
        assert not detector.suspects(now=beat * BEAT_EVERY)
        detector.heard("a", now=beat * BEAT_EVERY)
    late = detector.next_change(now=7199 * BEAT_EVERY)
    assert detector.next_change(now=late) == 7199 * BEAT_EVERY + SUSPECT_AFTER
    assert detector.suspects(now=detector.next_change(now=late)) == ["a"]


def test_a_watcher_has_no_reason_to_wake_for_a_member_that_is_already_a_suspect():
    detector = Detector()
    detector.watch(["a"], now=0)
    assert detector.next_change(now=SUSPECT_AFTER) == float("inf")
    detector.outage_seen(now=10)
    assert detector.next_change(now=10) == 10 + GRACE_AFTER_OUTAGE


def test_a_watcher_that_was_late_or_disconnected_blames_nobody():
    detector = Detector()
    detector.watch(["a"], now=0)
    assert detector.may_blame(probing_since=10, now=10.4)
    assert not detector.may_blame(probing_since=10, now=11)
    detector.outage_seen(now=20)
    assert not detector.suspects(now=21) and not detector.may_blame(probing_since=20.6, now=21)
    assert detector.suspects(now=20 + GRACE_AFTER_OUTAGE) == ["a"]


def test_a_late_beat_is_reported_once_and_a_beat_takes_it_back():
    detector = Detector()
    detector.watch(["a"], now=0)
    detector.heard("a", now=0)
    assert not detector.newly_late(now=BEAT_EVERY)
    late = detector.next_change(now=BEAT_EVERY)
    assert detector.newly_late(now=late) == ["a"] and not detector.newly_late(now=late)
    assert detector.still_late("a", now=late) and not detector.suspects(now=late)
    detector.heard("a", now=late)
    assert not detector.still_late("a", now=late)


def test_a_launcher_vouches_for_a_stalled_child_but_not_one_that_is_cut_off():
    assert vouches(tick_age=SUSPECT_AFTER, sweeping=False)
    assert not vouches(tick_age=BEAT_EVERY, sweeping=False)


@given(st.integers(WATCHERS + 1, 120))
def test_each_member_has_the_same_few_watchers_at_any_size(count):
    view = View(members={member.id: member for member in members(count)})
    watched = Counter(m.id for watcher in view.members for m in view.watched_by(watcher))
    assert watched == dict.fromkeys(view.members, WATCHERS)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1), st.integers(0, 99))
def test_the_least_loaded_replica_with_room_is_chosen(loads, turn):
    peers = [
        Peer(member, mine=mine, others=others, heard_at=0)
        for member, (mine, others) in zip(members(len(loads)), loads, strict=True)
    ]
    chosen = least_loaded(peers, turn=turn, nested=False, now=FRESH_FOR)
    with_room = [mine + others for mine, others in loads if mine < 4]
    assert (chosen.mine + chosen.others == min(with_room)) if with_room else chosen is None


@given(st.text(), st.integers(2, 9), st.integers(0, 8))
def test_a_key_moves_only_when_its_own_replica_goes(key, count, gone):
    before = members(count)
    after = [member for member in before if member.id != f"a-{gone}"]
    assert pinned(after, key) == pinned(before, key) or pinned(before, key).id == f"a-{gone}"


SOME = st.sets(st.sampled_from("abcdef"))


@given(st.lists(st.tuples(st.booleans(), SOME)))
def test_no_order_of_resends_counts_a_member_twice(steps):
    results, wanted = PartialResults(), set()
    for is_request, who in steps:
        if is_request:
            results.want(wanted := who)
        else:
            results.add(Piece(tuple(who), Raw(b"0")))
        counted = [member for piece in results.pieces for member in piece.members]
        assert sorted([*counted, *results.missing]) == sorted(wanted)


@given(st.lists(st.integers(1, 30), min_size=2))
def test_merging_in_batches_keeps_every_value_and_gets_shorter(sizes):
    values = [Raw(b"1" * size) for size in sizes]
    groups = batches(values, 20)
    assert [value for group in groups for value in group] == values and len(groups) < len(values)


@given(st.lists(st.text("xy", min_size=1, max_size=40)), st.integers(1, 25), st.integers(0, 30))
def test_frames_rejoin_and_a_lost_one_garbles_nothing(texts, limit, lost):
    lines = [text.encode() + b"\n" for text in texts]
    cut, assembler, arrived = list(frames(b"".join(lines), limit)), Assembler(), b""
    assert all(len(data) <= limit for data, _ in cut)
    for data, label in cut[:lost] + cut[lost + 1 :]:
        arrived += (assembler.add("s", label, data, now=0) or b"") if label else data
    assert not Counter(arrived.splitlines(keepends=True)) - Counter(lines)
    assert lost < len(cut) or arrived == b"".join(lines)


def test_a_cycle_is_stuck_only_while_no_slot_on_it_can_come_free():
    waits = {
        "a": Waits({"1": [("b", "3")]}, queued=["4"]),
        "b": Waits({"2": [("a", "4")]}, queued=["3"]),
        "c": Waits({"5": [("a", "6")]}, queued=["7"]),
    }
    waits["a"].queued.append("6")
    assert cycle_through("a", waits, stuck(waits)) == ["a", "b", "a"]
    assert ("c", "7") in stuck(waits) and cycle_through("c", waits, stuck(waits)) == []
    waits["b"].running["8"] = []
    assert stuck(waits) == set()


def test_once_admits_when_it_has_had_to_forget(monkeypatch):
    monkeypatch.setattr(dedup, "_MOST_IDS", 2)
    once = dedup.SeenRequests()
    for id in "abc":
        assert not once.unsure(now=0)
        once.add(id, deadline=10, now=0)
    assert "a" not in once and once.unsure(now=9) and not once.unsure(now=11)
