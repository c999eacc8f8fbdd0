import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.protocol import CallTimeout, ConfigError, LaunchError, RemoteError, decode, encode
from covey.runtime import Metric, connect
from covey.runtime.core.counters import BUCKETS, Counters, HandlerTiming
from covey.runtime.launcher.config import FleetFile
from covey.runtime.observability.aggregator import MetricsAggregator
from covey.runtime.observability.exposition import families
from covey.runtime.observability.listener import DEFAULT_PORT, LOOPBACK, parse_address
from covey.runtime.observability.readings import ANY_LAUNCHER, Reading
from tests.runtime.observability.agents import PAGES
from tests.runtime.observability.scraping import get, scrape
from tests.support import eventually, member, node_behind, observed


async def shows(launcher, condition):
    """The first scrape of which `condition` holds."""

    async def check():
        seen = await scrape(launcher.metrics_url)
        return condition(seen) and seen

    return await eventually(check)


async def test_one_scrape_has_the_counts_of_what_was_really_sent(launched):
    async with launched(2) as (launcher, fleet):
        async with observed(fleet) as wire:
            await asyncio.gather(*(fleet.call("reader-1", "echo", n) for n in range(40)))
            await fleet.call("reader-0", "pass_on", ["reader-1", "read", 'a "b"\n\\'])
            for _ in range(3):
                with pytest.raises(RemoteError):
                    await fleet.call("reader-0", "fail")
            with pytest.raises(CallTimeout):
                await fleet.call("reader-1", "hang", timeout=0.1)
            await shows(launcher, lambda seen: not seen("work_running"))
        seen = await scrape(launcher.metrics_url)

        assert seen("handler_duration_seconds_count", member="reader-1", method="echo") == 40
        assert seen("handler_duration_seconds_bucket", method="echo", le="+Inf") == 40
        assert seen("handler_errors_total", role="reader", method="fail") == 3
        assert seen("handler_errors_total", method="hang") == 1
        assert seen("pages_read_total", language='a "b"\n\\', member="reader-1") == 1
        for source, target, kind in [
            ("client", "reader-1", "request"),
            ("reader-0", "reader-1", "request"),
            ("reader-0", "client", "response"),
        ]:
            crossed = [
                envelope
                for a, b, envelope in wire
                if (a.split("_")[0], b.split("_")[0], envelope["type"]) == (source, target, kind)
            ]
            edge = {"source": source, "target": target, "type": kind}
            assert seen("envelopes_total", **edge) == len(crossed) > 0
            assert seen("envelope_bytes_total", **edge) == sum(len(encode(e)) + 1 for e in crossed)
        assert seen("member_up") == seen("members", state="ready") == 2
        assert seen("bus_up", fleet=fleet.name) == 1
        assert seen("process_resident_memory_bytes", member="reader-0") > 10e6


async def test_counters_are_at_zero_before_their_first_count(launched):
    async with launched() as (launcher, _):
        seen = await scrape(launcher.metrics_url)
    for name in ("dead_letters", "task_retries", "handler_errors", "tenant_throttles"):
        assert seen.values(f"{name}_total", member="reader-0", method="fail") == [0]
    assert seen.values("refused_envelopes_total", member="reader-0", reason="late") == [0]
    assert seen.values("actor_conflicts_total", member="reader-0") == [0]


@pytest.mark.parametrize(("labels", "values"), [((), ["a"]), (("x", "y"), ["a"]), (("x",), "ab")])
def test_known_values_need_one_label(labels, values):
    with pytest.raises(ConfigError, match="exactly one label and a list"):
        Metric.counter("misdeclared", "Wrong.", *labels, values=values)


@given(st.floats(0.001, 600))
def test_any_quantile_of_a_steady_handler_is_within_a_quarter_of_the_truth(seconds):
    (timing := HandlerTiming()).observe(seconds)
    bucket = timing.counts.index(1)
    lowest, highest = BUCKETS[bucket - 1 : bucket + 1]
    assert 0.75 * seconds <= lowest < seconds <= highest <= 1.25 * seconds


async def test_counters_go_on_across_a_death_and_tell_of_it(launched, journal):
    async with launched(drain_timeout=0) as (launcher, fleet):
        for _ in range(5):
            await fleet.call("reader", "echo")
        work = asyncio.create_task(
            fleet.call("reader", "work", {"journal": journal.path, "seconds": 60})
        )
        await fleet.submit("reader", "work", {"journal": journal.path, "seconds": 60})
        await journal.wait("start", 2)
        before = await scrape(launcher.metrics_url)
        assert (before("work_running"), before.values("deaths_total")) == (2, [0])
        assert before("queue_tasks", role="reader", method="work", state="running") == 1

        os.kill(member(fleet, "reader-0").pid, signal.SIGKILL)
        await journal.wait("start", 4)
        for _ in range(7):
            await fleet.call("reader", "echo")
        after = await shows(launcher, lambda seen: seen("reassignments_total") == 2)
        assert after("handler_duration_seconds_count", method="echo") == 12
        assert after("deaths_total", member="reader-0") == after("task_retries_total") == 1
        assert after("recovery_duration_seconds_count") == 1
        for sample in before.samples:
            if sample.name.endswith(("_total", "_bucket")):
                assert after(sample.name.removeprefix("covey_"), **sample.labels) >= sample.value
        work.cancel()

        await fleet.call("reader", "echo")
        os.kill(member(fleet, "reader-0").pid, signal.SIGTERM)
        await shows(
            launcher, lambda seen: seen("handler_duration_seconds_count", method="echo") == 13
        )


async def test_two_launchers_together_count_a_passing_client_once(launched, covey_server):
    async with launched() as (first, fleet), launched(name=fleet.name) as (second, _):
        node_behind(fleet).connection.publish(
            node_behind(fleet).subjects.control(ANY_LAUNCHER, "counted"), b"{"
        )
        for number in range(6):
            async with connect(covey_server, fleet=fleet.name) as passing:
                passing.stats.add(PAGES, "fr", by=2)
                passing.stats.set(Metric.gauge("shelf", "The last shelf."), to=number)
        scrapes = [await scrape(launcher.metrics_url) for launcher in (first, second)]
        assert sum(seen("pages_read_total", member="client") for seen in scrapes) == 12
        assert [(seen("member_up"), seen("shelf")) for seen in scrapes] == [(1, 5), (1, 5)]


async def test_two_clients_summed_gauges_add_up(launched, covey_server):
    streams = Metric.gauge("streams", "Open ones.", summed=True)
    async with launched() as (launcher, one), connect(covey_server, fleet=one.name) as other:
        one.stats.set(streams, to=2)
        other.stats.set(streams, to=3)
        await shows(launcher, lambda seen: seen("streams") == 5)


async def test_readiness_follows_whether_the_agent_takes_work(launched, journal, monkeypatch):
    monkeypatch.setattr("covey.runtime.observability.monitor._READY_WITHIN", 0.3)
    async with launched() as (launcher, fleet):
        base = launcher.metrics_url.removesuffix("/metrics")

        async def ready_says(expected, path="/readyz"):
            async def check():
                return await get(base + path) == expected

            await eventually(check)

        await ready_says((200, "ready\n"))
        await ready_says((200, "ready\n"), "/readyz/reader-0")
        await ready_says((503, "this launcher runs no writer\n"), "/readyz/writer")
        assert (await get(f"{base}/other"))[0] == 404

        pid = member(fleet, "reader-0").pid
        os.kill(pid, signal.SIGSTOP)
        await ready_says((503, "reader-0 is dead\n"))
        assert await get(f"{base}/healthz") == (200, "ok\n")
        frozen = await scrape(launcher.metrics_url)
        assert frozen.values("member_up") == [0]
        assert frozen("heartbeat_age_seconds") > 1
        assert frozen("suspicions_total") >= 1
        os.kill(pid, signal.SIGCONT)
        await ready_says((200, "ready\n"))

        work = {"journal": journal.path, "seconds": 60}
        blocking = asyncio.create_task(fleet.call("reader", "block_loop", work))
        await ready_says((503, "reader-0 does not answer\n"))
        await shows(
            launcher, lambda seen: seen("event_loop_lag_seconds") > 0.2 and seen("work_running")
        )
        blocking.cancel()
        os.kill(pid, signal.SIGKILL)
        await ready_says((200, "ready\n"))

        await fleet.command("reader-0", "quiesce", timeout=10)
        await ready_says((503, "reader-0 is draining\n"))


async def test_a_taken_port_stops_a_fleet_only_if_it_was_asked_for(launched):
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # or some other fleet has it
            held.enter_context(socket.create_server((LOOPBACK, DEFAULT_PORT)))
        async with launched(0, metrics=True) as (launcher, _):
            assert launcher.metrics_url.startswith("http://127.0.0.1:")
            assert (await scrape(launcher.metrics_url))("bus_up") == 1
        taken = held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1]
        with pytest.raises(LaunchError, match=f"{taken}: Address already in use.*COVEY_METRICS"):
            async with launched(0, metrics=taken):
                pass
    async with launched(0, metrics=False) as (launcher, _):
        assert launcher.metrics_url == ""


@pytest.mark.parametrize(
    ("setting", "meaning"),
    [
        (9500, ("127.0.0.1", 9500)),
        (" :9500 ", ("127.0.0.1", 9500)),
        ("0.0.0.0:9500", ("0.0.0.0", 9500)),
        ("[::1]:9500", ("::1", 9500)),
        ("OFF", False),
        (True, True),
    ],
)
def test_an_address_for_metrics_is_read_as_people_write_it(setting, meaning):
    assert parse_address(setting) == meaning


def test_a_wrong_address_is_refused_at_its_line(tmp_path):
    (tmp_path / "fleet.toml").write_text('\nmetrics = 70000\n[agents.a]\nrun = "a:a"\n')
    with pytest.raises(ConfigError, match=r"line 2, metrics: 70000 is not an address"):
        FleetFile(tmp_path).read()


def test_an_agent_imports_neither_prometheus_nor_opentelemetry():
    code = "import sys, covey.runtime.launcher.process; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "covey.runtime.observability.vitals" in modules.split()
    assert not {"prometheus_client", "opentelemetry", "http.server"} & set(modules.split())


@given(st.lists(st.tuples(st.sampled_from(["read", "restart", "stale"]), st.integers(0, 9))))
def test_the_aggregator_holds_the_sum_of_all_that_was_read(steps):
    table, process, pid, counted, readings = MetricsAggregator(), Counters(), 1, 0, []
    for at, (step, amount) in enumerate(steps):
        if step == "restart":
            process, pid = Counters(), pid + 1
        process.add(PAGES, "en", by=amount)
        counted += amount
        readings.append(
            Reading("a-0", pid, at, Reading.of("", process.table.copied(9), now=0).families)
        )
        table.record("a", "a-0", readings[-1])
        if step == "stale":
            table.record("a", "a-0", readings[amount % len(readings)])
        (series,) = table.snapshot(["a-0"], now=0).values()
        assert series == {("en", "a", "a-0"): [counted]}


def test_a_summed_gauge_is_the_sum_over_the_clients_that_still_tell_it():
    streams, table = Metric.gauge("streams", "Open ones.", summed=True), MetricsAggregator()

    def tell(client, value, now):
        (tally := Counters()).set(streams, to=value)
        table.set_gauges(Reading.of(client, tally.table.since(tally.table), now=0), now=now)

    def total(now):
        return [n for series in table.snapshot([], now=now).values() for (n,) in series.values()]

    tell("killed", 100, now=0)
    tell("alive", 7, now=0)
    tell("alive", 5, now=3)
    assert [total(now=3), total(now=6), total(now=9)] == [[105], [5], []]


def test_no_number_that_a_user_counts_spoils_the_reading_of_its_process():
    tally, score = Counters(), Metric.gauge("score", "The last score.")
    sizes = Metric.histogram("sizes", "Sizes.", buckets=[1, numpy.inf])
    for number in (numpy.float32(2), numpy.int64(3), numpy.nan, numpy.inf):
        tally.add(PAGES, "en", by=number)
        tally.set(score, to=number)
        tally.observe(sizes, value=number)
    with pytest.raises(ConfigError, match="cannot fall"):
        tally.add(PAGES, "en", by=-1)
    table = decode(encode(Reading.of("a-0", tally.table, now=0)), Reading).table()
    assert table == {PAGES: {("en",): [5]}, score: {(): [3]}, sizes: {(): [0, 2, 5]}}


def test_a_metric_that_new_code_declares_anew_is_shown_once():
    tally = Counters()
    tally.add(Metric.counter("pages", "Old words."), by=5)
    tally.add(Metric.counter("pages", "New words."), by=2)
    (family,) = families(tally.table, "docs")
    assert [(s.name, s.value) for s in family.samples] == [("covey_pages_total", 2)]
