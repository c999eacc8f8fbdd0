"""The manifests' own commands, variables and probes, run as plain processes on loopback."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import signal
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import httpx
import pytest

from covey.protocol import BusError
from covey.runtime import Access, connect
from covey.runtime.launcher.binary import find_server
from covey.runtime.observing.doctor import examine
from tests.deploy.tools import DEPLOY, SECRETS, compose_config, free_ports, kubernetes_objects
from tests.runtime.observability.scraping import get, scrape
from tests.support import eventually

BIN = Path(sys.executable).parent
NODES = ["nats-0", "nats-1", "nats-2"]
DRAIN = tomllib.loads((DEPLOY / "app/fleet.toml").read_text())["drain_timeout"]


def instruction(name):
    """The argument of the Dockerfile's last instruction of that name."""
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(rf"^{name} (.*)", text, re.M)[-1]


def assignments(line):
    return dict(word.split("=", 1) for word in shlex.split(line))


class Hosts:
    """Stands in for an engine: each host's ports become ports on loopback, and its paths, ours."""

    def __init__(self, spawn, folder):
        self._spawn, self._folder = spawn, folder
        self._ports = defaultdict(free_ports(20).pop)

    def local(self, host, text):
        def address(found):
            name = host if found[1] in ("0.0.0.0", "127.0.0.1") else found[1].removesuffix(".nats")
            return f"127.0.0.1:{self._ports[name, found[2]]}"

        paths = {
            "/etc/nats": self._folder / host,
            "/data": self._folder / host / "data",
            "/app": DEPLOY / "app",
            "/srv/covey": DEPLOY / "app",
            "/opt/covey/bin": BIN,
        }
        text = re.sub(r"(0\.0\.0\.0|127\.0\.0\.1|nats-\d(?:\.nats)?):(\d{4})", address, text)
        return re.sub(f"(?<![\\w/])({'|'.join(paths)})", lambda found: str(paths[found[0]]), text)

    def url(self, host, port, path):
        return self.local(host, f"http://127.0.0.1:{port}{path}")

    def run(self, host, command, environment):
        environment = {name: self.local(host, value) for name, value in environment.items()}
        command = [self.local(host, word) for word in command]
        return self._spawn(command, env={**environment, "PATH": f"{BIN}:{os.defpath}"})

    def run_nats(self, host, command, environment, configuration):
        (self._folder / host).mkdir()
        (self._folder / host / "nats.conf").write_text(self.local(host, configuration))
        assert command[0] == "nats-server"
        return self.run(host, [find_server(), *command[1:]], environment)

    def run_image(self, host, arguments, environment):
        command = json.loads(instruction("ENTRYPOINT")) + arguments
        return self.run(host, command, assignments(instruction("ENV")) | environment)


@pytest.fixture
def hosts(spawn, tmp_path):
    return Hosts(spawn, tmp_path)


async def passes(url):
    async def check():
        with contextlib.suppress(OSError):
            return (await get(url))[0] == 200
        return await asyncio.sleep(0.1, False)

    await eventually(check, within=60)


def access_for(hosts, environment):
    url = hosts.local("", environment["COVEY_URL"])
    return Access(url=url, user=environment["COVEY_USER"], password=environment["COVEY_PASSWORD"])


async def serves(hosts, names, access):
    """Each launcher's metrics count the work that its own agents did."""
    async with connect(access) as fleet:
        await eventually(lambda: len(fleet.routes.members) == 2 * len(names))
        assert len((await fleet.gather("counter", "count", "a b")).contributors) == 2 * len(names)
        for name in names:
            seen = await scrape(hosts.url(name, 9464, "/metrics"))
            assert seen("handler_duration_seconds_count", method="count") == 2
            assert seen("members", state="ready") == 2 * len(names)
        assert await (await fleet.submit("counter", "count", "a b c")).result(timeout=30) == 3


async def run_gateway(hosts, name, command, environment):
    """Its address is given as two options, which become loopback and a free port here."""
    url = hosts.url(name, 8420, "")
    command = [{"0.0.0.0": "127.0.0.1", "8420": url.rpartition(":")[2]}.get(w, w) for w in command]
    process = hosts.run(name, command, environment)
    await passes(f"{url}/readyz")
    headers = {"authorization": f"Bearer {SECRETS['COVEY_GATEWAY_TOKEN']}"}
    async with httpx.AsyncClient(base_url=url, trust_env=False) as http:
        assert (await http.post("/v1/call/counter/count", json="a b")).status_code == 401
        assert (await http.post("/v1/call/counter/count", json="a b", headers=headers)).json() == 2
    process.terminate()
    assert await asyncio.to_thread(process.wait, 10) == 0
    assert SECRETS["COVEY_GATEWAY_TOKEN"] not in process.output()


async def drains(process, within):
    assert within >= DRAIN + 10
    process.send_signal(signal.SIGTERM)
    assert await asyncio.to_thread(process.wait, within) == 0
    assert all(json.loads(line)["agent"] for line in process.output().splitlines())


async def test_compose_and_the_systemd_unit_run_on_the_shipped_cluster(hosts, monkeypatch):
    services = compose_config()["services"]
    for name in NODES:
        node = services[name]
        configuration = Path(node["volumes"][0]["source"]).read_text()
        hosts.run_nats(name, node["command"], node["environment"], configuration)
    for name in NODES:
        await passes(hosts.local(name, services[name]["healthcheck"]["test"][-1]))

    agents = services["agents"]
    assert agents["command"] == json.loads(instruction("CMD"))
    container = hosts.run_image("agents", agents["command"], agents["environment"])
    unit = dict(re.findall(r"^(\w+)=(.*)", (DEPLOY / "systemd/covey.service").read_text(), re.M))
    variables = assignments(unit["Environment"]) | agents["environment"]
    service = hosts.run("server", shlex.split(unit["ExecStart"]), variables)
    for name in ("agents", "server"):
        await passes(hosts.url(name, 9464, "/readyz"))
    check = json.loads(instruction("HEALTHCHECK").partition("CMD")[2])
    assert await asyncio.to_thread(hosts.run("agents", check, {}).wait) == 0

    access = access_for(hosts, agents["environment"])
    await serves(hosts, ["agents", "server"], access)
    gateway, text = services["gateway"], (DEPLOY / "systemd/covey-gateway.service").read_text()
    for command in (["covey", *gateway["command"]], re.search("ExecStart=(.*)", text)[1].split()):
        await run_gateway(hosts, "gateway", command, gateway["environment"])
    with pytest.raises(BusError, match="Authorization"):
        async with connect(Access(url=access.url)):
            pass
    for name in NODES:
        findings = await examine(access, None, hosts.url(name, 8222, ""))
        assert {finding.verdict for finding in findings} == {"ok"}, findings
    assert "3 of each store" in {finding.found for finding in findings}

    assert agents["stop_grace_period"] == "1m0s"
    await asyncio.gather(drains(container, 60), drains(service, int(unit["TimeoutStopSec"])))


async def test_the_kubernetes_pods_pass_their_probes_and_drain(hosts):
    objects = {(o["kind"], o["metadata"]["name"].split("-")[0]): o for o in kubernetes_objects()}
    secret = {"password": SECRETS["COVEY_PASSWORD"], "route-password": SECRETS["ROUTE_PASSWORD"]}
    secret["gateway-token"] = SECRETS["COVEY_GATEWAY_TOKEN"]

    def environment(container, pod):
        values = {}
        for variable in container["env"]:
            if source := variable.get("valueFrom"):
                value = pod if "fieldRef" in source else secret[source["secretKeyRef"]["key"]]
            else:
                value = re.sub(r"\$\((\w+)\)", lambda found: values[found[1]], variable["value"])
            values[variable["name"]] = value
        return values

    def probe(container, pod, kind):
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        request = container[f"{kind}Probe"]["httpGet"]
        return hosts.url(pod, ports[request["port"]], request["path"])

    async def healthy(container, pods):
        for pod in pods:
            for kind in ("startup", "liveness", "readiness"):
                await passes(probe(container, pod, kind))

    cluster = objects["StatefulSet", "nats"]["spec"]
    (nats,) = cluster["template"]["spec"]["containers"]
    assert cluster["replicas"] == len(NODES)
    configuration = objects["ConfigMap", "nats"]["data"]["nats.conf"]
    nodes = [hosts.run_nats(n, nats["command"], environment(nats, n), configuration) for n in NODES]
    await healthy(nats, NODES)

    deployment = objects["Deployment", "agents"]["spec"]
    template = deployment["template"]["spec"]
    (agents,) = template["containers"]
    names = [f"agents-{number}" for number in range(deployment["replicas"])]
    pods = [hosts.run_image(name, agents["args"], environment(agents, name)) for name in names]
    await healthy(agents, names)
    await serves(hosts, names, access_for(hosts, environment(agents, "")))
    (gateway,) = objects["Deployment", "gateway"]["spec"]["template"]["spec"]["containers"]
    await run_gateway(hosts, "gateway", ["covey", *gateway["args"]], environment(gateway, ""))
    await drains(pods[0], template["terminationGracePeriodSeconds"])

    for node in nodes:
        node.kill()

    async def unready():
        return await get(probe(agents, names[1], "readiness")) == (503, "the bus is unreachable\n")

    await eventually(unready)
    assert (await get(probe(agents, names[1], "liveness")))[0] == 200
