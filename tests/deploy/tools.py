import json
import os
import socket
import subprocess
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
# A leading digit would be a number to NATS, if the deployment files did not quote it.
SECRETS = {
    "COVEY_GATEWAY_TOKEN": "0123456789abcdef",
    "COVEY_PASSWORD": "7e1f00d",
    "ROUTE_PASSWORD": "42abc",
    "GRAFANA_PASSWORD": "9f",
}


def run(*command, **options):
    """What a program prints, if it succeeds."""
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose_config(secrets=SECRETS):
    command = ["docker-compose", "--env-file", os.devnull, "config", "--format", "json"]
    return json.loads(run(*command, cwd=DEPLOY, env={"PATH": os.environ["PATH"], **secrets}))


def kubernetes_objects():
    return list(yaml.safe_load_all(run("kustomize", "build", DEPLOY)))


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports


def alert_rules():
    (group,) = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    return {rule["alert"]: rule for rule in group["rules"] if "alert" in rule}


def dashboards():
    files = sorted((DEPLOY / "grafana/dashboards").glob("*.json"))
    return {file.stem: json.loads(file.read_text()) for file in files}


def panels():
    """Each panel, by its title."""
    found = [p for board in dashboards().values() for p in board["panels"] if p["type"] != "row"]
    assert len({panel["title"] for panel in found}) == len(found)
    return {panel["title"]: panel for panel in found}
