"""The pure decisions: records, tickets and buckets."""

from dataclasses import dataclass
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from covey.protocol import Failure, InvalidPayload, Member, decode, encode
from covey.protocol.cells import typed_cells
from covey.runtime.core.job import SUSPECT_CRASHES, slots_needed
from covey.runtime.durable import records
from covey.runtime.durable.records import Lease, TaskOptions, WorkRecord
from covey.runtime.durable.tickets import ABANDON_AFTER, Ticket, bucket_for
from covey.runtime.membership.view import View


def view_of(incarnation, sequence=1):
    member = Member(id="r-0", role="r", state="ready", incarnation=incarnation)
    return View(members={"r-0": member}, sequence=sequence)


def claim_by(incarnation, view=1):
    return Lease("r-0", incarnation, view, incarnation, 1.0, False)


@given(st.integers(0, 6), st.lists(st.sampled_from(["raise", "crash", "hand back"]), max_size=30))
def test_a_task_is_given_up_only_when_its_attempts_are_spent(retries, fates):
    record = WorkRecord("r", "m", b"", 0, options=TaskOptions(retries=retries, backoff=0))
    attempts = crashes = was_alone = 0
    for life, fate in enumerate(fates):
        record = records.claimed(record, claim_by(str(life)), view_of(str(life)))
        assert (record.attempts, record.crashes) == (attempts, crashes)
        if record.finished:
            assert attempts > retries and was_alone
            return
        assert attempts <= retries or crashes <= SUSPECT_CRASHES
        was_alone = slots_needed(record.suspicion(), 64) == 64
        attempts += fate != "hand back"
        if fate == "crash":
            record, crashes = records.replace(record, begun=True), crashes + 1
        elif fate == "hand back":
            record = records.released(record, begun=True, now=1)
        else:
            record = records.failed(record, Failure("E", "", "trace"), now=1)
            assert bool(record.finished) == (attempts > retries)
            if record.finished:
                return


def test_an_owner_that_a_lagging_view_has_not_heard_of_is_not_lost():
    claim = claim_by("new", view=5)
    assert not claim.is_lost(view_of("old", sequence=4), now=2)
    assert claim.is_lost(view_of("newer", sequence=6), now=2)


def test_a_ticket_waits_for_its_records_but_not_for_ever():
    ticket, view = Ticket("r", "m", {"a": 2}), view_of("x")
    for behind in ({}, {"a": WorkRecord("r", "m", b"", 0, state="failed", finished=1)}):
        assert ticket.next_look(behind, view, age=1, now=5) > 0
        assert ticket.next_look(behind, view, age=ABANDON_AFTER, now=5) is None


@given(st.floats(1.7e9, 2e9), st.floats(0.001, records.LONGEST_WAIT))
def test_a_delayed_ticket_is_due_on_time_after_a_few_moves(now, delay):
    due, moves = now + delay, 0
    while due > now:
        now, moves = bucket_for(due, now=now) / 1000, moves + 1
        assert moves <= 6
    assert now - due < 0.021


@dataclass
class Order:
    code: str
    count: int
    note: str | None
    rush: bool = False


class Scan(BaseModel):
    docId: int = 0
    URL: str = ""
    due: date | None = None
    price: float = 0


@pytest.mark.parametrize(
    ("cells", "kind", "expected"),
    [
        (
            {"code": "007", "count": "3", "note": "", "rush": "TRUE"},
            Order,
            Order("007", 3, "", True),
        ),
        ({"code": "", "count": "3", "note": "n", "rush": ""}, Order, Order("", 3, "n")),
        ({"n": "12"}, int, 12),
        ({"n": "12"}, dict, {"n": "12"}),
        ({"n": "12", "m": ""}, dict[str, int], {"n": 12}),
        ({"doc_id": "7", "url": "u", "due": ""}, Scan, Scan(docId=7, URL="u")),
        ({"price": "1200,75", "url": "1,5"}, Scan, Scan(price=1200.75, URL="1,5")),
        ({"docid": "", "due": "2026-05-01"}, Scan, Scan(due=date(2026, 5, 1))),
    ],
)
def test_cells_are_read_as_the_handler_is_annotated(cells, kind, expected):
    assert decode(typed_cells(encode(cells), kind), kind) == expected


@pytest.mark.parametrize(
    ("cells", "kind", "culprit"),
    [
        ({"code": "a", "count": "3", "note": "", "rush": "soon"}, Order, "rush"),
        ({"code": "a", "count": "1,234", "note": ""}, Order, "count is '1,234'"),
        ({"price": "1,234"}, Scan, "price"),
        ({"doc_id": "7", "due": "01/02/2026"}, Scan, "due"),
    ],
)
def test_a_row_that_does_not_fit_names_the_cell(cells, kind, culprit):
    with pytest.raises(InvalidPayload, match=culprit):
        typed_cells(encode(cells), kind)
