"""Writes dashboards/*.json from contents.py."""

import itertools
import json
from pathlib import Path
from typing import Any

from contents import DASHBOARDS
from grafana_foundation_sdk.builders import (
    dashboard,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models
from parts import (
    FLEET,
    ROLE,
    SOURCE,
    series,
)

FOLDER = Path(__file__).parent / "dashboards"
# Runbook links begin with this. Give the address of docs/ in your copy of covey.
DOCS = "docs"


def variable(name: str, of: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(name.title())
        .datasource(SOURCE)
        .query(f"label_values({of}, {name})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )


def annotation(name: str, colour: str, expression: str, text: str) -> dict[str, Any]:
    """The SDK lacks the fields that Prometheus's annotations have."""
    fields = {"name": name, "iconColor": colour, "expr": expression, "textFormat": text}
    return {**fields, "titleFormat": name, "datasource": SOURCE, "enable": True, "step": "30s"}


def annotations(scope: str) -> list[dict[str, Any]]:
    deaths = f"sum by (member) (increase({series('deaths_total', scope=scope)}[1m])) > 0"
    versions = series("code_version", scope=scope)
    new = " unless ".join(f"max by (role, version) ({versions}{o})" for o in ("", " offset 1m"))
    return [
        annotation("Deaths", "red", deaths, "{{member}}"),
        annotation("Deployments", "blue", new, "{{role}} runs {{version}}"),
    ]


def build(name: str, title: str, rows: dict[str, list[Any]]) -> str:
    board = dashboard.Dashboard(f"covey: {title}")
    others = dashboard.DashboardLink("covey").type(models.DashboardLinkType.DASHBOARDS)
    board.uid(f"covey-{name}").tags(["covey"]).refresh("10s").time("now-30m", "now")
    board.link(others.tags(["covey"]).include_vars(True).keep_time(True))
    board.with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
    board.with_variable(variable("fleet", "covey_bus_up"))
    numbers = itertools.count(1)
    for row, panels in rows.items():
        board.with_row(dashboard.Row(row).id(next(numbers)))
        for panel in panels:
            board.with_panel(panel.id(next(numbers)))
    if by_role := "$role" in JSONEncoder().encode(board.build()):
        everyone = models.VariableOption(True, "All", "$__all")
        roles = variable("role", series("members", scope=FLEET))
        board.with_variable(roles.multi(True).include_all(True).all_value(".*").current(everyone))
    docs = dashboard.TextBoxVariable("docs").label("Address of covey's docs")
    board.with_variable(docs.default_value(DOCS).current(models.VariableOption(True, DOCS, DOCS)))
    built = json.loads(JSONEncoder().encode(board.build()))
    built["annotations"] = {"list": annotations(ROLE if by_role else FLEET)}
    return JSONEncoder(indent=1).encode(built) + "\n"


def files() -> dict[Path, str]:
    return {
        FOLDER / f"{name}.json": build(name, title, p) for (name, title), p in DASHBOARDS.items()
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
