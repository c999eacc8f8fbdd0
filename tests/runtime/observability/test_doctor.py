import contextlib

import pytest

from covey.runtime import Access
from covey.runtime.client.home import Home
from covey.runtime.launcher.children import ProcessGroup
from covey.runtime.launcher.server import PrivateServer
from covey.runtime.observing.doctor import examine, judge_copies, judge_room, judge_server
from covey.runtime.testing import FleetStarter


@contextlib.asynccontextmanager
async def server_with(folder, *, sync=True, **settings):
    home = Home(folder)
    with home.held(), contextlib.closing(ProcessGroup()) as group:
        server = PrivateServer(home, group, print, sync=sync, settings=settings)
        await server.start()
        yield server


async def findings(*arguments):
    return {finding.check: finding for finding in await examine(*arguments)}


@pytest.mark.parametrize(("sync", "verdict"), [(True, "ok"), (False, "failure")])
async def test_syncing_is_read_from_the_monitoring_port(tmp_path, sync, verdict):
    async with server_with(tmp_path, sync=sync, http="127.0.0.1:-1") as server:
        monitor = f"127.0.0.1:{server.ports['monitoring']}"
        assert (await findings(server.access, None, monitor))["sync"].verdict == verdict
        unknown = (await findings(server.access, None))["sync"]
        assert unknown.verdict == "warning" and "sync_interval: always" in unknown.remedy
        wrong = (await findings(server.access, None, f"{monitor}/nothing"))["sync"]
        assert "is not a NATS monitoring port" in wrong.found


async def test_an_open_server_with_no_jetstream_is_told_what_to_change(tmp_path):
    async with server_with(tmp_path, jetstream=False, authorization={}) as server:
        found = await findings(Access(url=server.access.url), None)
    assert "`authorization` block" in found["credentials"].remedy
    assert (found["jetstream"].verdict, found["jetstream"].remedy) == (
        "failure",
        "Start it with `-js`.",
    )


async def test_the_limits_of_the_server_and_the_account_are_checked(tmp_path):
    small = {"store_dir": str(tmp_path), "limits": {"max_request_batch": 10}}
    async with (
        server_with(tmp_path, jetstream=small) as server,
        FleetStarter(server.access)(name="docs"),
    ):
        found = await findings(server.access, None)
    assert "max_request_batch" in found["pulls of docs"].remedy
    assert found["stream limit"].verdict == "ok"


async def test_a_wrong_token_is_a_failure_that_does_not_repeat_it(covey_server):
    (finding,) = await examine(Access(url=covey_server.url, token="hunter2"), None)
    assert finding.verdict == "failure" and "COVEY_TOKEN" in finding.remedy
    assert "hunter2" not in repr(finding)


def test_an_exposed_server_fails():
    greeting = {"version": "2.15.1", "host": "0.0.0.0", "port": 4222}
    found = {f.check: f.verdict for f in judge_server(greeting, Access(url="nats://nats-0:4222"))}
    assert found == {"version": "ok", "credentials": "failure", "encryption": "warning"}


def test_too_few_copies_and_too_little_room_are_pointed_out():
    config = {"name": "covey~docs~view", "storage": "file", "num_replicas": 1}
    assert "--replicas 3" in judge_copies("docs", {"view": {"config": config}}, wanted=3).remedy
    lost = {"config": config, "cluster": {"replicas": [{"name": "nats-2", "offline": True}]}}
    assert "nats-2 is offline" in judge_copies("docs", {"view": lost}, wanted=1).found
    usage = {"events": (99, 0), "tasks": (90, 100), "votes": (1, 100), "threads": (500, 100)}
    assert [full.found.split()[0] for full in judge_room("docs", usage)] == ["tasks", "threads"]
