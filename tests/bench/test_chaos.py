import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.bench.chaos import checker
from covey.bench.chaos.checker import FAILED, HANGING, LOST, MADE_UP, RERUN, TWO_RESULTS, Strike
from covey.bench.chaos.plan import Fault, schedule
from covey.bench.chaos.record import Note
from covey.bench.chaos.run import Act, perform

SHORT = Act(tasks=2000, faults=9, seconds=4)
ON_PROCESSES = {
    f"{action} {victim}"
    for action in ("kill", "freeze")
    for victim in ("agent", "hub", "launcher", "client")
}


async def test_no_fault_on_one_server_breaks_a_guarantee():
    outcome = await perform(SHORT)
    assert outcome.verdict.violations == {} and outcome.verdict.tasks == 2000
    assert outcome.recoveries.keys() >= {"kill server", "kill launcher", "freeze launcher"}


@pytest.mark.long
async def test_no_fault_on_a_cluster_breaks_a_guarantee():
    outcome = await perform(Act(cluster=True, tasks=5000, faults=20, seconds=30))
    assert outcome.verdict.violations == {} and outcome.verdict.tasks == 5000
    assert outcome.recoveries.keys() == ON_PROCESSES | {"kill leader", "partition leader"}


async def test_the_checker_fails_a_runtime_that_drops_tasks():
    act = Act(tasks=200, faults=0, seconds=0.1, broken=("storing",))
    assert sorted((await perform(act)).verdict.violations[LOST]) == ["client0b0-99", "client1b0-99"]


@pytest.mark.long
@pytest.mark.parametrize(("broken", "violation"), [("fencing", TWO_RESULTS), ("failover", HANGING)])
async def test_the_checker_fails_a_runtime_that_mishandles_a_lost_agent(broken, violation):
    act = Act(tasks=10_000, faults=30, seconds=25, broken=(broken,), patience=20)
    assert violation in (await perform(act)).verdict.violations


def run(work, at, value, attempt=1, pid=1):
    return [
        Note("started", work, at, pid, value, attempt),
        Note("finished", work, at + 1, pid, value, attempt),
    ]


DONE = [Note("accepted", "t", 0), *run("t", 1, "a", attempt=2), Note("result", "t", 3, value="a")]
ASKED = [Note("asked", "call", 0, pid=7)]


@pytest.mark.parametrize(
    ("notes", "stored", "expected"),
    [
        (DONE, "a", set()),
        (DONE + run("t", 0.5, "b"), "a", set()),
        (DONE + run("t", 9, "b"), "a", set()),
        (DONE, "", {LOST}),
        (DONE[:3], "a", {HANGING}),
        ([*DONE[:3], Note("error", "t", 3, value="UnknownTask")], "a", {LOST}),
        (DONE + run("t", 0.5, "b"), "b", {TWO_RESULTS}),
        (DONE + run("t", 9, "b", attempt=3), "a", {RERUN}),
        (DONE[:2] + DONE[3:], "a", {MADE_UP}),
        ([], "", {HANGING}),
        ([*DONE, *ASKED, Note("error", "call", 1, value="BusError")], "a", {FAILED}),
        (DONE + ASKED, "a", {HANGING}),
        ([*DONE, Note("asked", "call", 0, pid=8)], "a", set()),
        ([*DONE, *ASKED, Note("result", "call", 1, value="a")], "a", {MADE_UP}),
    ],
)
def test_the_checker_tells_each_broken_guarantee_from_what_is_allowed(notes, stored, expected):
    strikes = [Strike(Fault("kill", "client"), 1, (8,)), Strike(Fault("freeze", "client"), 1, (7,))]
    verdict = checker.judge(checker.histories(notes), {"t": stored}, strikes, planned=1)
    assert verdict.violations.keys() == expected


def test_recovery_lasts_until_the_last_interrupted_run_starts_elsewhere():
    notes = [
        *run("a", 0, "1")[:1],
        *run("a", 2, "2", pid=2),
        *run("b", 0, "3"),
        *run("b", 3, "4", pid=2),
    ]
    notes += [Note("accepted", "c", 0), *run("c", 5, "5"), Note("result", "c", 7, value="5")]
    strikes = [
        Strike(Fault("freeze", "agent"), 0.5, (1,)),
        Strike(Fault("kill", "agent"), 9, (2,)),
        Strike(Fault("kill", "server"), 4),
    ]
    assert checker.recoveries(checker.histories(notes), strikes) == [2.5, None, 3]


@given(st.integers(), st.integers(20, 200), st.booleans())
def test_a_seed_fixes_a_plan_that_has_every_kind_of_fault(seed, count, cluster):
    faults = schedule(seed, count, 60, cluster=cluster)
    assert faults == schedule(seed, count, 60, cluster=cluster)
    assert len(faults) == count and all(0 < fault.at < 60 for fault in faults)
    on_bus = {"kill leader", "partition leader"} if cluster else {"kill server"}
    assert {fault.name for fault in faults} == ON_PROCESSES | on_bus
