"""A real Prometheus scrapes a real fleet under load and faults, with the shipped rules and queries.

Only time is changed: in the rules, a minute lasts MINUTE seconds.
"""

import asyncio
import contextlib
import json
import math
import os
import re
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from urllib.parse import urlencode

import httpx
import pytest
import yaml

from covey.bench.harness import scratch_server
from covey.consensus import confirm, decide
from covey.protocol import RemoteError
from covey.runtime import connect
from covey.workflows import Runs
from tests.agents.provider import Error, Provider, call
from tests.deploy.tools import DEPLOY, alert_rules, dashboards, free_ports, panels, run
from tests.gateway.visitors import visiting
from tests.runtime.observability.scraping import get, scrape
from tests.support import Journal, member, node_behind

MINUTE, SCRAPE_EVERY = 3, 2
READER = "tests.runtime.observability.agents:reader"
FLEET = f"""
name = "proof"
topology = {{ kind = "star", hub = "hub" }}
metrics = 0

[agents]
hub = {{ run = "{READER}" }}
reader = {{ run = "{READER}" }}
frozen = {{ run = "{READER}" }}
fragile = {{ run = "{READER}" }}
slow = {{ run = "{READER}", concurrency = 1 }}
absent = {{ run = "{READER}", replicas = 0 }}
sleepy = {{ run = "{READER}", replicas = {{ min = 0, max = 1, cooldown = 1 }} }}
bell = {{ run = "tests.deploy.agents:bell" }}
judge = {{ run = "tests.deploy.agents:judge", replicas = 2 }}
flow = {{ run = "tests.deploy.agents:flow" }}
clerk = {{ run = "tests.deploy.agents:clerk", options = MODEL }}
lead = {{ run = "tests.deploy.agents:lead", options = MODEL }}
memory = {{ run = "covey.agents.memory:role" }}
"""

# For each alert: the panel that shows its fault, where in both to look, and the value to pass.
FAULTS = {
    "CoveyAgentDead": ("Heartbeat age", {"member": "frozen-0"}, 5),
    "CoveyCrashLoop": ("Deaths", {"member": "fragile-0"}, 0),
    "CoveyErrorRateHigh": ("Error rate", {"role": "reader", "method": "fail"}, 0.5),
    "CoveyWorkStuck": ("Age of running work", {"member": "reader-0"}, 5 * MINUTE),
    "CoveyHandlerSlow": ("Handler time, p99", {"role": "bell", "method": "occupy"}, 3),
    "CoveyRunsFailing": ("Runs that failed", {"role": "flow"}, 0.1),
    "CoveyRunStuck": ("Time without progress", {"role": "flow"}, 10 * MINUTE),
    "CoveyModelFailing": ("Model error rate", {"model": "scripted"}, 0.25),
    "CoveyTimersLate": ("Lateness of timers, p90", {"role": "bell"}, MINUTE),
    "CoveyBacklogOld": ("Age of the first in line", {"role": "absent"}, 10 * MINUTE),
    "CoveyHubSaturated": ("Event-loop lag of relays", {"member": "hub-0"}, 1),
    "CoveyQueueHasNoWorker": ("Queue depth", {"role": "absent"}, 0),
    "CoveyBacklogGrowing": ("Age of the first in line", {"role": "slow"}, 5 * MINUTE),
    "CoveyDeadLetters": ("Dead letters held", {}, 0),
    "CoveyQuorumFailing": ("Decisions by outcome", {"outcome": "no_quorum"}, 0),
    "CoveyScheduleMissed": ("Missed ticks", {"schedule": "often"}, 0),
    "CoveyStorageNearlyFull": ("Storage used, of its limit", {"store": "tasks"}, 0.8),
    "CoveyBusUnreachable": ("Launchers without a bus", {}, 0),
}


async def until(condition, what, within=90):
    give_up = time.monotonic() + within
    while not (value := await condition()):
        assert time.monotonic() < give_up, what
        await asyncio.sleep(0.25)
    return value


class Prometheus:
    def __init__(self, spawn, folder, target):
        rules = (DEPLOY / "prometheus/alerts.yml").read_text().replace("* 60", f"* {MINUTE}")
        (folder / "alerts.yml").write_text(
            re.sub(r"\b(\d+)m\b", lambda m: f"{int(m[1]) * MINUTE}s", rules)
        )
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": f"{SCRAPE_EVERY}s", "evaluation_interval": "1s"}
        (job,) = config["scrape_configs"]
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": [target]}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        self._address, self._began = f"127.0.0.1:{free_ports(1)[0]}", time.time()
        spawn(
            [
                "prometheus",
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=data",
                f"--web.listen-address={self._address}",
            ],
            cwd=folder,
        )

    async def _ask(self, path, **query):
        with contextlib.suppress(OSError):
            status, text = await get(f"http://{self._address}/api/v1/{path}?{urlencode(query)}")
            assert status in (200, 503), text
            if status == 200:
                return json.loads(text)["data"]["result"]
        return []

    async def total(self, expression):
        return sum(float(found["value"][1]) for found in await self._ask("query", query=expression))

    async def history(self, expression, labels):
        """Every number so far, of the series that have `labels` where they have those labels."""
        found = await self._ask(
            "query_range", query=expression, start=self._began, end=time.time(), step=1
        )
        matching = [s for s in found if all(s["metric"].get(k, v) == v for k, v in labels.items())]
        return [float(v) for s in matching for _, v in s["values"] if math.isfinite(float(v))]

    async def panel(self, title, labels=None):
        return await self.shown(panels()[title]["targets"][0]["expr"], labels)

    async def shown(self, expression, labels=None, role=".*"):
        for name, value in {"$fleet": "proof", "$role": role, "$__rate_interval": "10s"}.items():
            expression = expression.replace(name, value)
        return await self.history(expression, labels or {})

    async def shows(self, alert):
        """Whether a fault has fired its alert, and whether it has moved its panel."""
        title, labels, threshold = FAULTS[alert]
        fired = await self.history(f'ALERTS{{alertname="{alert}", alertstate="firing"}}', labels)
        return bool(fired), max(await self.panel(title, labels), default=0) > threshold

    async def expect(self, *alerts):
        for alert in alerts:

            async def shown(alert=alert):
                return all(await self.shows(alert))

            await until(shown, f"{alert} did not fire, or its panel did not move")


class Load:
    """Repeats pieces of work until it is stopped, and counts those that were done."""

    def __init__(self):
        self.done, self._tasks, self._stopped = Counter(), [], False

    def repeat(self, work, every=0.3):
        async def loop():
            while not self._stopped:
                await work()
                self.done[work.__name__] += 1
                await asyncio.sleep(every)

        self._tasks.append(asyncio.create_task(loop()))

    async def stop(self):
        self._stopped = True
        await asyncio.gather(*self._tasks)


def healthy_load(fleet, http, load, until_faults, folder):
    async def echoes():
        await asyncio.gather(*(fleet.call("reader", "echo", n) for n in range(50)))

    async def task():
        await (await fleet.submit("reader", "read", "en")).result()

    async def vote():
        await confirm(fleet, (await decide(fleet, "judge", "well?", ["yes", "no"])).id, "yes")

    async def workflow():
        await fleet.call("flow", "invoke", {"input": {"until": str(folder)}})

    async def question():
        await fleet.call("lead", "ask", "How many?")

    async def memory():
        names = ("It", f"Page {load.done['memory']}")
        facts = [{"subject": name, "relation": "in", "object": "Book"} for name in names]
        await fleet.call("memory", "remember", {"facts": facts})
        await fleet.call("memory", "recall", {"question": "What is in Book?"})

    async def timer():
        await fleet.call("bell", "wind", 0.1, key="kept time")
        await fleet.call("bell", "occupy", 0.01, key="quick")

    async def visit():
        assert (await http.post("/v1/stream/hub/echo", json=1)).is_success
        with contextlib.suppress(httpx.TransportError):
            await http.get("/healthz", headers={"too-long": "x" * 70_000})

    for work in (echoes, task, vote, workflow, memory, visit):
        load.repeat(work)
    load.repeat(question, every=2)
    until_faults.repeat(timer)


def scripted_model(request):
    """A question takes four requests: to the clerk, a tool call, its answer, and the finish."""
    if request.schema:
        return {"next": "finish" if "Seven." in request.text else "clerk", "message": "Count."}
    return "Seven." if request.results else call("look_up")


def only_the_fallback(request):
    return scripted_model(request) if request.body["model"] == "spare" else Error(404)


async def inject_faults(fleet, load, journal, folder):
    async def failed_run():
        with pytest.raises(RemoteError):
            await fleet.call("flow", "invoke", {"input": {"until": ""}})

    async def slow_handler():
        """It also keeps its actor's timer waiting."""
        await fleet.call("bell", "wind", 0.5, key="kept time")
        await fleet.call("bell", "occupy", 4.5, key="kept time")

    async def failure():
        with pytest.raises(RemoteError):
            await fleet.call("reader", "fail")

    async def block_the_hub():
        await fleet.call("hub", "block_loop", {"journal": journal.path, "seconds": 1.6})

    async def more_than_can_be_done():
        await fleet.submit("slow", "hang")

    async def lost_vote():
        await decide(fleet, "judge", "unanswerable", ["yes", "no"])

    async def garbage():
        node_behind(fleet).connection.publish(
            node_behind(fleet).subjects.hop("reader-0", fleet.id), b"?"
        )

    os.kill(member(fleet, "frozen-0").pid, signal.SIGSTOP)
    await fleet.submit("absent", "echo")
    await fleet.submit("absent", "echo", delay=1)
    await fleet.submit("reader", "hang")
    for _ in range(3):
        await fleet.submit("reader", "fail", retries=1, backoff=SCRAPE_EVERY)
    for work in (failure, more_than_can_be_done, lost_vote, garbage, slow_handler):
        load.repeat(work)
    load.repeat(block_the_hub, every=5)

    gate = folder / "gate"
    interrupted = await Runs(fleet).start("flow", {"until": str(gate)})
    os.kill(member(fleet, "flow-0").pid, signal.SIGKILL)
    gate.touch()
    await Runs(fleet).wait(interrupted)
    await Runs(fleet).start("flow", {"until": str(folder / "never")})
    load.repeat(failed_run)  # Only now, since a killed process loses its latest counts.
    for death in range(3):  # each with a call in hand, which is reassigned
        starts, gate = Journal(folder / f"starts{death}"), folder / f"gate{death}"
        work = fleet.call("fragile", "work", {"journal": starts.path, "until": str(gate)})
        reassigned = asyncio.create_task(work)
        os.kill((await starts.wait("start"))[0]["pid"], signal.SIGKILL)
        gate.touch()
        await reassigned


async def miss_ticks(fleet, launcher, prometheus):
    await fleet.schedules.set("often", "hub.echo", every=1)
    await until(lambda: prometheus.total("covey_schedule_ticks_total"), "nothing ticked")
    launcher.send_signal(signal.SIGSTOP)
    await asyncio.sleep(2.5)
    launcher.send_signal(signal.SIGCONT)
    await prometheus.expect("CoveyScheduleMissed")
    await until(lambda: prometheus.panel("Lateness of ticks, mean"), "no lateness was shown")
    await fleet.schedules.delete("often")


async def fill_and_free_storage(fleet, url, prometheus):
    """It is freed by the runbook's first remedy."""
    await (await fleet.submit("hub", "echo", "x" * 4_000_000)).result()
    used = (await scrape(url))("storage_used_bytes", store="tasks")
    await fleet.tasks.configure(max_bytes=int(used / 0.9))
    await prometheus.expect("CoveyStorageNearlyFull")
    await fleet.tasks.configure(keep=1)

    async def freed():
        return not await prometheus.total('ALERTS{store="tasks"}')

    await until(freed, "a shorter `keep` freed nothing", within=30)


async def wake_the_sleeper(fleet, prometheus):
    """One call would leave it awake for less than the time between two scrapes."""

    async def seen_awake():
        await fleet.call("sleepy", "echo")
        return await prometheus.total('covey_member_up{role="sleepy"}')

    await until(seen_awake, "the role did not wake")


async def check_what_was_not_at_fault(prometheus):
    """A role slept, woke and slept again. An actor stayed loaded, and a caller waited for a run."""
    asleep = await prometheus.history('covey_autoscale_replicas{role="sleepy"}', {})
    assert (max(asleep), asleep[-1]) == (1, 0)
    for innocent in ('role="sleepy"', 'alertname=~"Covey(Work|Run)Stuck", role="bell"'):
        assert not await prometheus.history(f'ALERTS{{alertstate="firing", {innocent}}}', {})
    for title in ("Members down", "Queues with no worker"):
        assert not any(await prometheus.shown(panels()[title]["targets"][0]["expr"], role="sleepy"))


@pytest.mark.timeout(400)
async def test_each_fault_moves_its_panel_and_fires_its_alert(spawn, journal, tmp_path):
    async with scratch_server() as server, Provider() as provider:
        provider.script = scripted_model
        where = f'base_url = "{provider.url}", price = {{ input = 1, output = 2 }}'
        model = f'{{ model = "scripted", {where}, fallbacks = [{{ model = "spare", {where} }}] }}'
        (tmp_path / "fleet.toml").write_text(FLEET.replace("MODEL", model))
        launcher = spawn(
            [Path(sys.executable).with_name("covey"), "up", tmp_path],
            env={
                **os.environ,
                "COVEY_URL": server.access.secret_url,
                "PYTHONPATH": str(DEPLOY.parent),
            },
        )

        async def announced():
            assert launcher.poll() is None
            return re.search(r"metrics at (http://(.*)/metrics)", launcher.output())

        url, target = (await until(announced, "the fleet did not start")).groups()
        prometheus, load, until_faults = Prometheus(spawn, tmp_path, target), Load(), Load()
        async with connect(server.access) as fleet, visiting(fleet) as http:
            healthy_load(fleet, http, load, until_faults, tmp_path)
            await until(lambda: prometheus.panel("Work done"), "nothing was scraped")

            async def knows_what_is_usual():
                usual = 'count_over_time(method:handler_seconds:mean{method="occupy"}[1d])'
                return await prometheus.total(usual) >= 5

            await until(knows_what_is_usual, "no handler's time was recorded")
            assert await prometheus.total('ALERTS{alertstate="firing", store!="(disk)"}') == 0
            for alert in FAULTS.keys() - {"CoveyHubSaturated"}:  # a busy machine makes any loop lag
                assert await prometheus.shows(alert) == (False, False), alert

            await wake_the_sleeper(fleet, prometheus)
            await until_faults.stop()
            provider.script = only_the_fallback
            await inject_faults(fleet, load, journal, tmp_path)
            await prometheus.expect(*list(FAULTS)[:-3])
            await load.stop()
            assert await prometheus.total('ALERTS{alertname="CoveyTimersLate", role="absent"}')
            await check_what_was_not_at_fault(prometheus)
            await miss_ticks(fleet, launcher, prometheus)

            done, handled = load.done, "covey_handler_duration_seconds_count"
            sent = {
                f'{handled}{{role="reader", method="echo"}}': 50 * done["echoes"],
                'covey_pages_read_total{language="en"}': done["task"],
                'covey_handler_errors_total{method="fail"}': done["failure"] + 3 * 2,
                "covey_model_tokens_total": 15 * 4 * done["question"],
                "covey_model_fallbacks_total": len(provider.requests) - 4 * done["question"],
                'covey_workflow_runs_total{status="failed"}': done["failed_run"],
                "covey_handoffs_total": done["question"],
                'covey_memory_items{kind="edges"}': done["memory"],
                "covey_memory_edges_total": done["memory"],
                'covey_memory_searches_total{outcome="found"}': done["memory"],
                "covey_memory_rejected_facts_total": done["memory"],
                'covey_gateway_request_duration_seconds_count{status="200"}': done["visit"],
                "covey_task_retries_total": 3,
                "covey_dead_letters_total": 3,
                'min_over_time(covey_dead_letters_total{role="reader", method="fail"}[1d]) + 1': 1,
                'covey_queue_tasks{role="slow"}': done["more_than_can_be_done"],
                'covey_decisions_total{outcome="decided"}': done["vote"],
                'covey_decisions_total{outcome="no_quorum"}': done["lost_vote"],
                'covey_refused_envelopes_total{reason="malformed"}': done["garbage"],
                'covey_deaths_total{role="fragile"}': 3,
                'covey_deaths_total{role="frozen"}': 1,
                'covey_reassignments_total{role="fragile"}': 3,
                'covey_recovery_duration_seconds_count{role="fragile"}': 3,
            }
            assert {query: await prometheus.total(query) for query in sent} == sent
            run("promtool", "check", "metrics", input=(await scrape(url)).text)
            await fill_and_free_storage(fleet, url, prometheus)

        server.child.signal(signal.SIGKILL)
        await prometheus.expect("CoveyBusUnreachable")
        launcher.kill()
        down = 'ALERTS{alertname="CoveyLauncherDown", alertstate="firing", job="covey"}'
        await until(lambda: prometheus.total(down), "CoveyLauncherDown did not fire")

    assert {*FAULTS, "CoveyLauncherDown"} == set(alert_rules())
    assert [title for title in panels() if not await prometheus.panel(title)] == []
    for annotation in dashboards()["fleet"]["annotations"]["list"]:
        assert await prometheus.shown(annotation["expr"]), annotation["name"]
