"""examples/review, run by the commands in its README."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.async_api import expect

from covey.workflows import Runs
from tests.cli.test_fleet import COVEY, shell  # noqa: F401
from tests.gateway.browsing import browser_page, confirm, press, save
from tests.runtime.observability.scraping import scrape
from tests.support import eventually, member, replaced

EXAMPLE = Path(__file__).parents[1] / "examples/review"
README = (EXAMPLE / "README.md").read_text()
[UP], FIRST, SECOND = map(str.splitlines, re.findall(r"```sh\n(.*?)```", README, re.DOTALL))
QUERIES = re.findall(r"^\| `(.*covey_.*)` \|", README, re.MULTILINE)
CLAUSE = "This contract renews automatically for five more years."


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


class Service:
    """The example, in a folder of its own and on a metrics port of its own."""

    def __init__(self, terminal):
        self.shell, self.folder, self.port = terminal, terminal.folder, free_port()
        shutil.copytree(EXAMPLE, self.folder, ignore=lambda *_: [".covey"], dirs_exist_ok=True)
        for file in (self.folder / "fleet.toml", self.folder / "prometheus.yml"):
            file.write_text(file.read_text().replace("9464", str(self.port)))

    async def start(self, *options):
        self.launcher = await self.shell.start(*shlex.split(UP)[1:], *options)
        [self.link] = re.findall(r"console: (\S+)", self.launcher.output())

    def type(self, *lines):
        for program, *arguments in map(shlex.split, lines):
            command = [{"covey": COVEY, "python": sys.executable}[program], *arguments]
            done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
        return done.stdout

    async def case(self, name, status):
        """A review's state, once it has that status."""
        async with self.shell.connect() as fleet:
            runs = Runs(fleet)

            async def reached():
                return name in [thread.thread_id for thread in await runs.threads(status=status)]

            await eventually(reached)
            return (await runs.state(name)).values


@pytest.fixture
async def service(shell):  # noqa: F811
    """As the README leaves it before anyone has answered."""
    service = Service(shell)
    await service.start()
    service.type(*FIRST)
    assert (await service.case("catering", "done"))["verdict"] == "sign"
    assert (await service.case("hosting", "paused"))["concerns"] == [CLAUSE]
    return service


@pytest.mark.heavy
async def test_a_refusal_is_remembered_and_learned_from_across_a_kill_and_a_restart(service):
    service.type(*FIRST[1:])  # sent twice, reviewed once
    assert len(json.loads(service.type("covey decisions list --json"))) == 2
    metrics = await scrape(f"http://127.0.0.1:{service.port}/metrics")
    assert metrics("workflow_runs_total", status="done") == 1
    assert metrics("workflow_runs_total", status="paused") == 1

    service.launcher.terminate()
    assert service.launcher.wait() == 0
    token, port = service.link.partition("#")[2], free_port()
    await service.start("--port", str(port))
    assert service.link == f"http://127.0.0.1:{port}/#{token}"
    async with service.shell.connect() as fleet:
        os.kill((memory := member(fleet, "memory-0")).pid, signal.SIGKILL)
        await replaced(fleet, memory)

    service.type(*SECOND[:-1])
    assert (await service.case("hosting", "done"))["verdict"] == "refuse"
    analytics = await service.case("analytics", "paused")
    assert analytics["verdict"] == "sign"
    assert analytics["concerns"] == [
        "Birch Analytics owned by Alder Group; Alder Hosting owned by Alder Group; "
        "Purchasing refused Alder Hosting"
    ]
    assert 'choices ["sign","refuse"]' in service.type(SECOND[-1])
    best, *others = json.loads(service.type("covey decisions credibility --json"))
    assert best["voter"] == "finance-0" and best["weight"] > others[0]["weight"]


@pytest.mark.browser
async def test_the_console_shows_the_vote_and_takes_the_answer(service):
    async with browser_page() as page:
        await page.goto(service.link)
        await page.get_by_role("link", name="decisions").click()
        await page.get_by_role("link", name="hosting").click()
        await expect(page.get_by_text(CLAUSE).first).to_be_visible()
        await confirm(page, "refuse", "Confirm")  # The answer to the pause will differ.
        await expect(page.get_by_text("confirmed as true")).to_be_visible()
        await page.get_by_role("link", name="runs").click()
        await page.get_by_role("link", name=re.compile("hosting.*paused")).click()
        await expect(page.locator(".pause")).to_contain_text(CLAUSE)
        await save(page, "review")
        await press(page, "sign")
        assert (await service.case("hosting", "done"))["verdict"] == "sign"


@pytest.mark.prometheus
async def test_prometheus_answers_the_readmes_queries(service):
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", "--config.file", "prometheus.yml", "--web.listen-address", address]
    service.shell.started.append(subprocess.Popen(command, cwd=service.folder))

    def values(query):
        try:
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
            series = reply.raise_for_status().json()["data"]["result"]
        except httpx.HTTPError:  # it is still starting
            return None
        return {"".join(one["metric"].values()): float(one["value"][1]) for one in series}

    expected = [
        {"done": 1, "paused": 1, "failed": 0, "cancelled": 0},
        {"decided": 2, "tie": 0, "no_quorum": 0},
        {"": 0},
    ]
    await eventually(lambda: list(map(values, QUERIES)) == expected, within=60)
