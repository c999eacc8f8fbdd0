"""When schedules tick, and what becomes of each tick."""

import itertools
import random
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from covey.protocol import ConfigError
from covey.runtime import ReplicaRange, ScheduleConfig
from covey.runtime.durable import schedule_records as changes
from covey.runtime.durable.timetable import ScheduleSpec
from covey.runtime.launcher.config import FleetFile

HOUR = 3_600_000


def spec(**settings):
    return ScheduleSpec.of(ScheduleConfig(call="reports.build", **settings))


def ms(text):
    return int(datetime.fromisoformat(text).timestamp() * 1000)


@pytest.mark.parametrize(
    ("cron", "start", "expected"),
    [
        ("30 2 * * *", "2027-03-27T12:00+01:00", ["28 03:00+0200", "29 02:30+0200"]),
        ("0,30 2 * * *", "2027-03-27T12:00+01:00", ["28 03:00+0200", "29 02:00+0200"]),
        ("30 2 * * *", "2027-10-30T12:00+02:00", ["31 02:30+0200", "01 02:30+0100"]),
        ("30 2 * * *", "2027-10-31T02:10+01:00", ["01 02:30+0100", "02 02:30+0100"]),
        ("@hourly", "2027-10-31T01:30+02:00", ["31 02:00+0200", "31 02:00+0100"]),
        ("@hourly", "2027-03-28T00:30+01:00", ["28 01:00+0100", "28 03:00+0200"]),
    ],
)
def test_a_change_of_the_clocks_neither_drops_nor_doubles_a_tick(cron, start, expected):
    ticks = spec(cron=cron, zone="europe/berlin").timetable.after(ms(start), anchor=0)
    local = (datetime.fromtimestamp(tick / 1000, ZoneInfo("Europe/Berlin")) for tick in ticks)
    assert [f"{moment:%d %H:%M%z}" for moment in itertools.islice(local, 2)] == expected


@pytest.mark.parametrize("seed", range(12))
def test_each_tick_is_counted_once_whenever_a_launcher_looks(seed):
    chance, now = random.Random(seed), ms(["2027-03-26T00:00Z", "2027-10-29T00:00Z"][seed % 2])
    when = {"cron": chance.choice(["30 2 * * *", "*/20 * * * *"]), "zone": "Europe/Berlin"}
    catch_up = ["latest", "all", "none"][seed % 3]
    given = spec(**(when if seed < 8 else {"every": "47m"}), catch_up=catch_up)
    record, began, started = changes.declared(None, given, (), now=now), now, []
    for _ in range(60):
        now += chance.choice([1, 60_000, HOUR // 3, HOUR, 7 * HOUR])
        if record.is_due(now=now):
            record = changes.ticked(record, busy=chance.random() < 0.2, now=now)
            started += record.pending
            record = changes.submitted(record) if record.pending else record
    due = list(itertools.takewhile(now.__ge__, given.timetable.after(began, anchor=began)))
    assert record.started + record.skipped + record.missed == len(due)
    assert started == (due if catch_up == "all" else sorted(set(started) & set(due)))


@pytest.mark.parametrize(("catch_up", "started"), [("latest", 1), ("all", 1000), ("none", 0)])
def test_after_a_long_outage_a_schedule_catches_up_as_it_says(catch_up, started):
    record = changes.declared(None, spec(every="1h", catch_up=catch_up), (), now=0)
    record = changes.ticked(record, busy=False, now=5000 * HOUR + 61_000)
    assert record.pending == tuple(n * HOUR for n in range(5001 - started, 5001))
    assert (record.missed, record.next) == (5000 - started, 5001 * HOUR)


@pytest.mark.parametrize(
    ("settings", "started"), [({}, 0), ({"overlap": "skip"}, 0), ({"overlap": "allow"}, 1)]
)
def test_a_tick_starts_beside_an_unfinished_task_only_if_overlap_is_allowed(settings, started):
    record = changes.declared(None, spec(every="1h", **settings), (), now=0)
    record = changes.ticked(record, busy=True, now=HOUR)
    assert (len(record.pending), record.skipped) == (started, 1 - started)


def test_by_default_only_the_latest_tick_of_an_outage_is_started():
    record = changes.declared(None, spec(every="1h"), (), now=0)
    record = changes.ticked(record, busy=False, now=5 * HOUR + HOUR // 2)
    assert (record.pending, record.missed) == ((5 * HOUR,), 4)


def read(tmp_path, lines):
    (tmp_path / "fleet.toml").write_text(f'[agents.reports]\nrun = "a:b"\n{lines}\n')
    return FleetFile(tmp_path).read()


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ('cron = "0 25 * * *"', "line 5, schedules.nightly.cron: .*Bad hour"),
        ('cron = "0 0 3 * * *"', "6 fields"),
        ('cron = "0 0 30 2 *"', "not a cron expression"),
        ('cron = "@daily"\nzone = "Berlin"', "line 6.*Europe/Berlin"),
        ('cron = "@daily"\nevery = 5', "Give one of"),
        ("", "Give one of"),
        ('every = "soon"', "not a duration"),
        ("every = 0", "0.1 seconds to ten years"),
        ('every = 5\nzone = "UTC"', "no zone"),
        ("every = 5\ncatch_up = true", '"latest" or "all" or "none"'),
        ('every = 5\ncatch_up = "all"\noverlap = "skip"', "side by side"),
        ("every = 5\n[schedules.b]\nevery = 5\ncall = 'report.x'", "not a role here"),
    ],
)
def test_a_mistake_in_a_schedule_is_named_with_its_line(tmp_path, lines, said):
    with pytest.raises(ConfigError, match=said):
        read(tmp_path, f'[schedules.nightly]\ncall = "reports.build"\n{lines}')


def test_a_range_of_replicas_is_read_and_checked(tmp_path):
    found = read(tmp_path, "replicas = { Min = 0, MAX = 8 }").agents["reports"].replicas
    assert found == ReplicaRange(min=0, max=8)
    with pytest.raises(ConfigError, match=r"line 3, agents.reports.replicas: `min` is 3"):
        read(tmp_path, "replicas = { min = 3, max = 2 }")
