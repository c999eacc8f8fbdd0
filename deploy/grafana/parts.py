"""The queries and kinds of panel that dashboards are made from."""

import re
from typing import Any

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    nodegraph,
    prometheus,
    stat,
    timeseries,
)
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = kinds.DataSourceRef("prometheus", "${datasource}")
FLEET = 'fleet="$fleet"'
ROLE = f'{FLEET}, role=~"$role"'


# A turn lasts as long as a whole run, or as an actor stays loaded, so it is no handler's time.
HANDLERS = 'method!~"turn:.*"'


def series(name: str, where: str = "", scope: str = ROLE) -> str:
    return f"covey_{name}{{{', '.join(filter(None, (scope, where)))}}}"


def level(name: str, by: str, where: str = "", scope: str = ROLE) -> str:
    """The highest, since several launchers may report the same gauge."""
    return f"max by ({by}) ({series(name, where, scope)})"


def rate(name: str, by: str, where: str = "", scope: str = ROLE, function: str = "rate") -> str:
    return f"sum by ({by}) ({function}({series(name, where, scope)}[$__rate_interval]))"


def increase(name: str, by: str, where: str = "", scope: str = ROLE) -> str:
    return rate(name, by, where, scope, "increase")


def share(name: str, by: str, where: str, scope: str = ROLE) -> str:
    return f"{rate(name, by, where, scope)} / {rate(name, by, scope=scope)}"


def mean(name: str, by: str, scope: str = ROLE) -> str:
    return " / ".join(rate(f"{name}_{part}", by, scope=scope) for part in ("sum", "count"))


def quantile(rank: float, name: str, by: str, where: str = "", scope: str = ROLE) -> str:
    return f"histogram_quantile({rank}, {rate(f'{name}_bucket', f'le, {by}', where, scope)})"


def query(expression: str, name: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).ref_id(name)


def described(panel: Any, title: str, unit: str, about: str, red: float | None, alert: str) -> Any:
    """It is red from the value `red` up, and links to the runbook of `alert`."""
    steps = [models.Threshold(None, "green")]
    steps += [] if red is None else [models.Threshold(red, "red")]
    panel.title(title).unit(unit).description(about).datasource(SOURCE)
    panel.thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
    if alert:
        link = dashboard.DashboardLink(f"Runbook: Covey{alert}").type(models.DashboardLinkType.LINK)
        link.url(f"${{docs:raw}}/runbooks.md#covey{alert.lower()}").target_blank(True)
        panel.links([link])
    return panel


def chart(
    title: str, unit: str, expression: str, about: str, red: float | None = None, alert: str = ""
) -> Any:
    """Its legend names the labels of the expression's first `by`."""
    labels = re.findall(r"by \((.*?)\)", expression)[0].split(", ")
    legend = " ".join(f"{{{{{label}}}}}" for label in labels if label != "le")
    line = kinds.GraphThresholdsStyleMode("off" if red is None else "dashed")
    panel = (
        timeseries.Panel()
        .min(0)
        .span(8)
        .height(8)
        .with_target(query(expression, "A").legend_format(legend))
        .legend(common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI))
        .thresholds_style(common.GraphThresholdsStyleConfig().mode(line))
    )
    return described(panel, title, unit, about, red, alert)


def figure(
    title: str, unit: str, expression: str, about: str, red: float | None = None, alert: str = ""
) -> Any:
    panel = (
        stat.Panel()
        .span(6)
        .height(4)
        .with_target(query(f"{expression} or vector(0)", "A").legend_format(title).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    )
    return described(panel, title, unit, about, red, alert)


def graph(title: str, about: str) -> Any:
    """Grafana makes the nodes from the edges' `source` and `target`, and shows `mainstat`."""
    edges = (
        f'label_join({rate("envelopes_total", "source, target")}, "id", ">", "source", "target")'
    )
    names = {"excludeByName": {"Time": True}, "renameByName": {"Value": "mainstat"}}
    panel = (
        nodegraph.Panel()
        .span(24)
        .height(14)
        .with_target(query(edges, "edges").instant().format(PromQueryFormat.TABLE))
        .with_transformation(models.DataTransformerConfig("organize", options=names))
    )
    return described(panel, title, "mps", about, None, "")
