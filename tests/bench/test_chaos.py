from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.bench.chaos import checker
from covey.bench.chaos.checker import (
    FAILED,
    HANGING,
    LOST,
    MADE_UP,
    RERUN,
    TWO_RESULTS,
    WRONG,
    StoredResults,
    Strike,
)
from covey.bench.chaos.gauges import FILES, KILOBYTES, MEGABYTES, Trend
from covey.bench.chaos.plan import Fault, schedule
from covey.bench.chaos.record import Note, kind_of
from covey.bench.chaos.run import Scenario, run_scenario
from covey.bench.chaos.settings import DAG, MEMORY, VERTICES, WORKER, Tampering
from covey.bench.chaos.tampering import BREAKS, tamper

# LangGraph takes seconds to import, and so does a roll to finish, so only the long tests have them.
SHORT = Scenario(tasks=1000, faults=9, seconds=3, roles=(WORKER, MEMORY, DAG, VERTICES))
KINDS = {"task", "schedule", "run", "dag", "job", "turn", "call", "stream", "vote", "fact"}
ON_PROCESSES = {
    f"{action} {victim}"
    for action in ("kill", "freeze")
    for victim in ("agent", "hub", "launcher", "client")
}


@pytest.mark.heavy
async def test_no_fault_on_one_server_breaks_a_guarantee():
    outcome = await run_scenario(SHORT)
    assert outcome.verdict.violations == {} and outcome.verdict.tallies["task"].given == 1000
    assert outcome.verdict.tallies.keys() == KINDS
    assert outcome.recoveries.keys() >= {"kill server", "kill launcher", "freeze launcher"}


@pytest.mark.long
async def test_no_fault_on_a_cluster_breaks_a_guarantee():
    outcome = await run_scenario(Scenario(cluster=True, tasks=5000, faults=20, seconds=30))
    assert outcome.verdict.violations == {} and outcome.verdict.tallies["task"].given == 5000
    assert outcome.verdict.tallies.keys() == KINDS | {"hosted"}
    on_bus = {"kill leader", "partition leader"}
    assert outcome.recoveries.keys() == ON_PROCESSES | on_bus | {"roll role"}


@pytest.mark.parametrize("tampering", [*(Tampering((name,)) for name in BREAKS), Tampering(keep=5)])
def test_tampering_replaces_names_that_the_runtime_still_has(tampering, monkeypatch):
    """The runs that use most of these patches are long, so a rename would otherwise go unseen."""
    patches, make = [], patch.object

    def recorded(*args, **options):
        patches.append(make(*args, **options))
        return patches[-1]

    monkeypatch.setattr(patch, "object", recorded)
    try:
        tamper(tampering)
        assert patches
        assert all(getattr(p.target, p.attribute) is not p.temp_original for p in patches)
    finally:
        for made in reversed(patches):
            made.stop()


@pytest.mark.heavy
async def test_the_checker_fails_a_runtime_that_drops_what_it_accepts():
    scenario = Scenario(
        tasks=200, faults=0, seconds=0.1, roles=(WORKER, MEMORY), tampering=Tampering(("storing",))
    )
    lost = (await run_scenario(scenario)).verdict.violations[LOST]
    assert {"task-client0b0-99", "task-client1b0-99"} == {n for n in lost if kind_of(n) == "task"}
    assert kinds(lost) == {"task", "vote", "fact", "credibility"}


@pytest.mark.long
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("broken", "faults", "violation", "victims"),
    [
        ("fencing", {"faults": 0, "aimed": 16}, TWO_RESULTS, {"task", "run"}),
        ("failover", {"faults": 70}, HANGING, {"call", "run"}),
    ],
    ids=["fencing", "failover"],
)
async def test_the_checker_fails_a_runtime_that_mishandles_a_lost_agent(
    broken, faults, violation, victims
):
    scenario = Scenario(
        tasks=10_000,
        seconds=50,
        roles=(WORKER, MEMORY),
        tampering=Tampering((broken,)),
        patience=15,
        **faults,
    )
    assert kinds((await run_scenario(scenario)).verdict.violations[violation]) >= victims


@pytest.mark.long
async def test_a_soak_erases_finished_work_and_watches_the_processes_that_it_spares():
    outcome = await run_scenario(
        Scenario(tasks=2000, faults=10, seconds=40, tampering=Tampering(keep=5))
    )
    trends = {(trend.unit, trend.of): trend for trend in outcome.trends}
    assert outcome.verdict.violations == {}
    assert {of for unit, of in trends if unit == FILES} > {"client0", "launcher0"}
    assert trends[KILOBYTES, "tasks"].thirds[2] < 2000 * 0.2 / 2  # a record takes 0.2 KB


@pytest.mark.parametrize(
    ("unit", "thirds", "is_flat"),
    [
        (MEGABYTES, (50, 53, 51), True),
        (MEGABYTES, (40, 50, 50), False),
        (MEGABYTES, (50, 52, 54), False),
        (FILES, (20, 22, 24), False),
        (KILOBYTES, (1000, 900, 1100), True),
        (KILOBYTES, (100, 300, 500), False),
    ],
)
def test_a_gauge_must_end_where_it_was_in_the_first_third(unit, thirds, is_flat):
    assert Trend(unit, "any", thirds).is_flat == is_flat


def kinds(works):
    return {kind_of(work.split()[0]) for work in works}


def run(work, at, value, attempt=1, pid=1):
    return [
        Note("started", work, at, pid, value, attempt),
        Note("finished", work, at + 1, pid, value, attempt),
    ]


DONE = [
    Note("accepted", "task", 0),
    *run("task", 1, "a", attempt=2),
    Note("result", "task", 3, value="a"),
]
ASKED = [Note("asked", "call", 0, pid=7)]


@pytest.mark.parametrize(
    ("notes", "stored", "expected"),
    [
        (DONE, "a", set()),
        (DONE + run("task", 0.5, "b"), "a", set()),
        (DONE + run("task", 9, "b"), "a", set()),
        (DONE, "", {LOST}),
        (DONE[:3], "a", {HANGING}),
        ([*DONE[:3], Note("error", "task", 3, value="UnknownTask")], "a", {LOST}),
        (DONE + run("task", 0.5, "b"), "b", {TWO_RESULTS}),
        (DONE + run("task", 9, "b", attempt=3), "a", {RERUN}),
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
    verdict = checker.judge(
        checker.histories(notes), StoredResults({"task": stored}, 0), strikes, 1
    )
    assert verdict.violations.keys() == expected


@pytest.mark.parametrize(("keep", "expected"), [(5, set()), (60, {LOST})])
def test_a_result_may_be_gone_only_once_it_has_expired(keep, expected):
    works = checker.histories([*DONE[:3], Note("error", "task", 30, value="UnknownTask")])
    assert checker.judge(works, None, [], 1, keep).violations.keys() == expected


TRAIL = "draft:1 check:2 price:3 approve:4 file:5"
BALLOTS = "a-0:red:1 a-1:blue:2"


@pytest.mark.parametrize(
    ("work", "returned", "told", "stored", "expected"),
    [
        ("run", f"{TRAIL} draft:6", TRAIL, TRAIL, set()),
        ("run", TRAIL, TRAIL, "", {LOST}),
        ("run", f"{TRAIL} file:6", f"{TRAIL} file:6", f"{TRAIL} file:6", {WRONG}),
        ("run", TRAIL, TRAIL[:-7], TRAIL[:-7], {WRONG}),
        ("run", TRAIL[:-7], TRAIL, TRAIL, {MADE_UP}),
        ("run", f"{TRAIL} draft:6", f"draft:6{TRAIL[7:]}", f"draft:6{TRAIL[7:]}", {TWO_RESULTS}),
        ("dag", TRAIL, TRAIL[:-7], TRAIL[:-7], {WRONG}),
        ("hosted", TRAIL, TRAIL, "", {LOST}),
        ("schedule:beat", "1 2", "1", "2", {TWO_RESULTS}),
        ("turn", "1", "1", "1", set()),
        ("turn", "1", "1 1 1 1 1", "1 1 1 1 1", {WRONG}),
        ("job", "", "8 8 8 8 8 8 8 8", "", set()),
        ("job", "", "8 8 8 9 8 8 8 8", "", {WRONG}),
        ("vote", BALLOTS, f"red {BALLOTS}", f"red {BALLOTS}", set()),
        ("vote", BALLOTS, f"red {BALLOTS}", f"blue {BALLOTS}", {TWO_RESULTS}),
        ("vote", BALLOTS, f"green {BALLOTS}", f"green {BALLOTS}", {WRONG}),
        ("vote", BALLOTS, "red a-1:red:2", "red a-1:red:2", {MADE_UP}),
        ("fact", "", "1 1", "1 1", set()),
        ("fact", "", "1 0", "1 1", {LOST, TWO_RESULTS}),
        ("fact", "", "1 1", "", {LOST}),
        ("stream", "0:a 1:b 2:c 3:d 4:e", "0:a 1:b 2:c 3:d 4:e", "", set()),
        ("stream", "0:a 1:b 2:c 3:d 4:e", "0:a 1:b 3:d 4:e", "", {WRONG}),
    ],
)
def test_the_checker_judges_each_other_kind_of_work(work, returned, told, stored, expected):
    notes = [Note("asked", work, 0), Note("saw", work, 1, value="draft:1")]
    notes += [note for value in returned.split() for note in run(work, 1, value)]
    works = checker.histories([*notes, Note("result", work, 3, value=told)])
    kept = StoredResults({work: stored}, lessons=work == "vote")
    assert checker.judge(works, kept, [], planned=0).violations.keys() == expected


def test_recovery_lasts_until_the_last_interrupted_run_starts_elsewhere():
    notes = [
        *run("a", 0, "1")[:1],
        *run("a", 2, "2", pid=2),
        *run("b", 0, "3"),
        *run("b", 3, "4", pid=2),
    ]
    notes += [
        Note("accepted", "task", 0),
        *run("task", 5, "5"),
        Note("result", "task", 7, value="5"),
    ]
    strikes = [
        Strike(Fault("freeze", "agent"), 0.5, (1,)),
        Strike(Fault("kill", "agent"), 9, (2,)),
        Strike(Fault("kill", "server"), 4),
    ]
    assert checker.recoveries(checker.histories(notes), strikes) == [2.5, None, 3]


def test_a_stall_counts_only_while_tasks_are_waiting():
    spans = {"task-a": (0, 2), "task-b": (1, 7), "task-c": (50, 53), "call-d": (7, 49)}
    notes = [Note("accepted", name, began) for name, (began, _) in spans.items()]
    notes += [Note("result", name, ended) for name, (_, ended) in spans.items()]
    assert checker.longest_stall(checker.histories(notes)) == 5


@given(st.integers(), st.integers(20, 200), st.booleans())
def test_a_seed_fixes_a_plan_that_has_every_kind_of_fault(seed, count, cluster):
    faults = schedule(seed, count, 60, cluster=cluster)
    assert faults == schedule(seed, count, 60, cluster=cluster)
    assert len(faults) == count and all(0 < fault.at < 60 for fault in faults)
    on_bus = {"kill leader", "partition leader"} if cluster else {"kill server"}
    assert {fault.name for fault in faults} == ON_PROCESSES | on_bus | {"roll role"}
