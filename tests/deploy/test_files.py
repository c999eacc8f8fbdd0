"""Each deployment file passes its own checker, and they agree with each other."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import (
    DEPLOY,
    SECRETS,
    alert_rules,
    compose_config,
    dashboards,
    kubernetes_objects,
    panels,
    run,
)

ROOT = DEPLOY.parent


def test_the_dockerfile_passes_hadolint_and_ends_as_a_user_other_than_root():
    run("hadolint", DEPLOY / "Dockerfile")
    assert int(re.findall(r"^USER (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[-1]) > 0


def test_compose_mounts_files_that_exist_and_publishes_only_on_loopback():
    services = compose_config()["services"].values()
    mounts = [volume for service in services for volume in service.get("volumes", ())]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
    assert {p["host_ip"] for service in services for p in service.get("ports", ())} == {"127.0.0.1"}


@pytest.mark.parametrize("missing", SECRETS)
def test_no_password_has_a_default(missing):
    with pytest.raises(AssertionError, match=f"{missing} is missing a value"):
        compose_config({**SECRETS, missing: ""})


def test_the_kubernetes_manifests_fit_their_schemas_and_hold_no_secret(tmp_path):
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(objects := kubernetes_objects()))
    run("kubernetes-validate", "--strict", tmp_path / "all.yaml")
    assert "Secret" not in {found["kind"] for found in objects}


@pytest.mark.parametrize("name", ["covey.service", "covey-gateway.service"])
def test_the_unit_passes_systemd_analyze(tmp_path, name):
    unit = (DEPLOY / "systemd" / name).read_text()
    file = tmp_path / name
    file.write_text(unit.replace("/opt/covey/bin", str(Path(sys.executable).parent)))
    run("systemd-analyze", "verify", "--recursive-errors=no", file)


def test_prometheus_accepts_its_configuration_and_the_rules_pass_their_tests():
    run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    run("promtool", "test", "rules", tests := DEPLOY / "prometheus/alerts_test.yml")
    assert set(re.findall(r"alertname: (\w+)", tests.read_text())) == set(alert_rules())


def test_each_alert_links_to_its_runbook():
    for name, rule in alert_rules().items():
        assert rule["annotations"]["runbook_url"].endswith(f"/runbooks.md#{name.lower()}")
        assert f"\n## {name}\n" in (ROOT / "docs/runbooks.md").read_text()


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")  # older Grafanas cannot read that
def test_the_dashboards_are_what_their_generator_writes(monkeypatch):
    monkeypatch.syspath_prepend(DEPLOY / "grafana")
    files = runpy.run_path(DEPLOY / "grafana/dashboards.py")["files"]()
    assert files == {path: path.read_text() for path in (DEPLOY / "grafana/dashboards").iterdir()}


def test_each_panel_has_a_description_a_unit_a_legend_and_the_fleet_variable():
    for panel in panels().values():
        (target,) = panel["targets"]
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert target.get("legendFormat") or panel["type"] == "nodeGraph"
        assert 'fleet="$fleet"' in target["expr"]


def test_a_panel_links_to_each_runbook_that_a_dashboard_can_show():
    links = [link["url"] for panel in panels().values() for link in panel.get("links", ())]
    expected = {name.lower() for name in alert_rules().keys() - {"CoveyLauncherDown"}}
    assert {link.partition("/runbooks.md#")[2] for link in links} == expected


def test_each_dashboard_leads_with_its_signals_and_declares_the_variables_that_it_uses():
    for name, board in dashboards().items():
        assert board["panels"][0]["title"] == "Errors, latency and saturation"
        assert [each["name"] for each in board["annotations"]["list"]] == ["Deaths", "Deployments"]
        declared = {variable["name"] for variable in board["templating"]["list"]}
        assert set(re.findall(r"\$\{?([a-z]+)", json.dumps(board))) <= declared
        # Clients count votes and HTTP requests, so a choice of role would blank these.
        assert ("role" in declared) == (name not in ("consensus", "gateway"))
