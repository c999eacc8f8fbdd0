"""Writes dashboards/*.json. Edit this file, then run `make dashboards`."""

import json
import re
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    nodegraph,
    prometheus,
    stat,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

FOLDER = Path(__file__).parent / "dashboards"
SOURCE = kinds.DataSourceRef("prometheus", "${datasource}")
FLEET = 'fleet="$fleet"'
ROLE = f'{FLEET}, role=~"$role"'


def series(name: str, where: str = "", scope: str = ROLE) -> str:
    return f"covey_{name}{{{', '.join(filter(None, (scope, where)))}}}"


def level(name: str, by: str, where: str = "", scope: str = ROLE) -> str:
    """The highest, since several launchers may report the same gauge."""
    return f"max by ({by}) ({series(name, where, scope)})"


def rate(name: str, by: str, where: str = "", function: str = "rate") -> str:
    return f"sum by ({by}) ({function}({series(name, where)}[$__rate_interval]))"


def increase(name: str, by: str) -> str:
    return rate(name, by, function="increase")


def quantile(share: float, name: str, by: str) -> str:
    return f"histogram_quantile({share}, {rate(f'{name}_bucket', f'le, {by}')})"


def query(expression: str, name: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).ref_id(name)


def chart(title: str, unit: str, expression: str) -> timeseries.Panel:
    """Its legend names the labels of the expression's first `by`."""
    labels = re.findall(r"by \((.*?)\)", expression)[0].split(", ")
    legend = " ".join(f"{{{{{label}}}}}" for label in labels if label != "le")
    return (
        timeseries.Panel()
        .title(title)
        .unit(unit)
        .min(0)
        .span(8)
        .height(8)
        .datasource(SOURCE)
        .with_target(query(expression, "A").legend_format(legend))
        .legend(common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI))
    )


def figure(title: str, unit: str, expression: str, *, red_from: float | None = None) -> stat.Panel:
    steps = [models.Threshold(None, "green")]
    steps += [] if red_from is None else [models.Threshold(red_from, "red")]
    return (
        stat.Panel()
        .title(title)
        .unit(unit)
        .span(6)
        .height(4)
        .datasource(SOURCE)
        .with_target(query(expression, "A").legend_format(title).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
    )


def graph(title: str) -> nodegraph.Panel:
    """Grafana makes the nodes from the edges' `source` and `target`, and shows `mainstat`."""
    edges = (
        f'label_join({rate("envelopes_total", "source, target")}, "id", ">", "source", "target")'
    )
    names = {"excludeByName": {"Time": True}, "renameByName": {"Value": "mainstat"}}
    return (
        nodegraph.Panel()
        .title(title)
        .unit("mps")
        .span(24)
        .height(14)
        .datasource(SOURCE)
        .with_target(query(edges, "edges").instant().format(PromQueryFormat.TABLE))
        .with_transformation(models.DataTransformerConfig("organize", options=names))
    )


def tasks_in(state: str) -> str:
    return level("queue_tasks", "role, method", f'state="{state}"')


HANDLED = rate("handler_duration_seconds_count", "role, method")
ERRORS = rate("handler_errors_total", "role, method")
READY = level("members", "role", 'state="ready"')
CPU = rate("process_cpu_seconds_total", "member")
LAG = level("event_loop_lag_seconds", "member")
RELAYING = f"{rate('relayed_envelopes_total', 'member')} > 0"
STORED = level("storage_used_bytes", "store", scope=FLEET)
ROOM = level("storage_limit_bytes", "store", scope=FLEET)
EDGE = "source, target"

DASHBOARDS = {
    ("fleet", "Fleet health"): [
        figure("Members ready", "short", f"sum({READY})"),
        figure("Members down", "short", f"sum(1 - {level('member_up', 'member')})", red_from=1),
        figure(
            "Oldest running work", "s", f"max({series('work_running_age_seconds')})", red_from=300
        ),
        figure(
            "Launchers without a bus",
            "short",
            f"sum(1 - {series('bus_up', scope=FLEET)})",
            red_from=1,
        ),
        chart("Members by state", "short", f"{level('members', 'role, state')} > 0"),
        chart("Heartbeat age", "s", level("heartbeat_age_seconds", "member")),
        chart("Suspicions", "short", increase("suspicions_total", "member")),
        chart("Deaths", "short", increase("deaths_total", "member")),
        chart("Reassigned work", "short", increase("reassignments_total", "member")),
        chart("Recovery time, p95", "s", quantile(0.95, "recovery_duration_seconds", "role")),
        chart("Work done", "reqps", HANDLED),
        chart("Error rate", "percentunit", f"{ERRORS} / {HANDLED}"),
        chart("Handler time, p99", "s", quantile(0.99, "handler_duration_seconds", "role, method")),
        chart(
            "Slots in use",
            "percentunit",
            f"{level('work_running', 'member')} / {level('work_slots', 'member')}",
        ),
        chart("Work waiting for a slot", "short", level("work_queued", "member")),
        chart("Age of running work", "s", level("work_running_age_seconds", "member")),
        chart("Event-loop lag", "s", LAG),
        chart("CPU, of one core", "percentunit", CPU),
        chart("Memory", "bytes", level("process_resident_memory_bytes", "member")),
    ],
    ("traffic", "Topology traffic"): [
        graph("Envelopes a second on each edge"),
        chart("Envelopes by type", "mps", rate("envelopes_total", "type")),
        chart("Bytes by type", "Bps", rate("envelope_bytes_total", "type")),
        chart("Refused envelopes", "mps", rate("refused_envelopes_total", "reason")),
        chart("Busiest edges, by envelopes", "mps", f"topk(15, {rate('envelopes_total', EDGE)})"),
        chart("Busiest edges, by bytes", "Bps", f"topk(15, {rate('envelope_bytes_total', EDGE)})"),
        chart("Relay load", "mps", RELAYING),
        chart("CPU of relays", "percentunit", f"{CPU} and {RELAYING}"),
        chart("Event-loop lag of relays", "s", f"{LAG} and {RELAYING}"),
    ],
    ("tasks", "Tasks"): [
        figure("Queued", "short", f"sum({tasks_in('queued')})"),
        figure("Longest wait", "s", f"max({series('queue_age_seconds')})", red_from=300),
        figure("Dead letters held", "short", f"sum({tasks_in('failed')})", red_from=1),
        figure(
            "Queues with no worker",
            "short",
            f"sum({level('queue_workers', 'role, method')} == bool 0)",
            red_from=1,
        ),
        chart("Queue depth", "short", tasks_in("queued")),
        chart("Age of the first in line", "s", level("queue_age_seconds", "role, method")),
        chart("Workers", "short", level("queue_workers", "role, method")),
        chart("Running", "short", tasks_in("running")),
        chart("Delayed or backing off", "short", tasks_in("delayed")),
        chart("Paused", "bool_yes_no", level("queue_paused", "role")),
        chart("Retries", "ops", rate("task_retries_total", "role, method")),
        chart("New dead letters", "short", increase("dead_letters_total", "role, method")),
        chart("Ticks of schedules", "short", increase("schedule_ticks_total", "schedule, outcome")),
        chart(
            "Lateness of ticks, mean",
            "s",
            " / ".join(
                rate(f"schedule_lateness_seconds_{n}", "schedule") for n in ("sum", "count")
            ),
        ),
        chart("Demand on autoscaled roles, in slots", "short", level("autoscale_demand", "role")),
        chart("Replicas aimed for", "short", f"sum by (role) ({series('autoscale_replicas')})"),
        chart("Stored", "bytes", STORED),
        chart("Storage used, of its limit", "percentunit", f"{STORED} / {ROOM}"),
    ],
    ("consensus", "Consensus"): [
        chart("Decisions by outcome", "ops", rate("decisions_total", "outcome")),
        chart(
            "Rounds in a decision, mean",
            "short",
            f"{rate('decision_rounds_sum', 'role')} / {rate('decision_rounds_count', 'role')}",
        ),
        chart("Absent voters", "ops", rate("voter_absences_total", "voter")),
        chart(
            "Credibility, as a share of the panel",
            "percentunit",
            f"avg by (voter, topic) ({series('voter_credibility')})",
        ).span(24),
    ],
    ("workflows", "Workflows"): [
        chart("Runs by how they ended", "ops", rate("workflow_runs_total", "role, status")),
        chart("Steps", "ops", rate("workflow_steps_total", "role")),
        chart("Node time, p95", "s", quantile(0.95, "workflow_node_seconds", "node")),
        chart(
            "Runs adopted from a lost driver",
            "short",
            f"sum by (role) ({series('workflow_adoptions_total')})",
        ),
    ],
    ("models", "Models"): [
        chart("Tokens a second", "short", rate("model_tokens_total", "model, direction")),
        chart("Model requests", "reqps", rate("model_requests_total", "model, outcome")),
        chart("Model time, p95", "s", quantile(0.95, "model_request_duration_seconds", "model")),
        chart(
            "Requests held by limits, mean",
            "short",
            rate("model_limit_wait_seconds_total", "model"),
        ),
        chart("Tool calls", "ops", rate("tool_calls_total", "tool, outcome")),
        chart("Hand-offs", "ops", rate("handoffs_total", "role, worker")),
    ],
    ("memory", "Graph memory"): [
        chart("Entities and edges held", "short", level("memory_items", "member, kind")),
        chart("Edges changed", "ops", rate("memory_edges_total", "role, change")),
        chart("Searches", "ops", rate("memory_searches_total", "role, outcome")),
        chart("Facts rejected", "short", increase("memory_rejected_facts_total", "role")),
    ],
    ("gateway", "Gateway"): [
        chart(
            "HTTP requests",
            "reqps",
            rate("gateway_request_duration_seconds_count", "route, status"),
        ),
        chart(
            "Time to respond, p95", "s", quantile(0.95, "gateway_request_duration_seconds", "route")
        ),
        chart("Connections cut off", "short", increase("gateway_cut_off_total", "limit")),
        chart("Open connections", "short", level("gateway_connections", "member")),
        chart("Open event streams", "short", level("gateway_streams", "member")),
    ],
}


def variable(name: str, of: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(name.title())
        .datasource(SOURCE)
        .query(f"label_values({of}, {name})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )


def build(name: str, title: str, panels: list[Any]) -> str:
    board = dashboard.Dashboard(f"covey: {title}")
    others = dashboard.DashboardLink("covey").type(models.DashboardLinkType.DASHBOARDS)
    everyone = models.VariableOption(True, "All", "$__all")
    roles = variable("role", series("members", scope=FLEET))
    board.uid(f"covey-{name}").tags(["covey"]).refresh("10s").time("now-30m", "now")
    board.link(others.tags(["covey"]).include_vars(True).keep_time(True))
    board.with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
    board.with_variable(variable("fleet", "covey_bus_up"))
    board.with_variable(roles.multi(True).include_all(True).all_value(".*").current(everyone))
    for number, panel in enumerate(panels, 1):
        board.with_panel(panel.id(number))
    return json.dumps(json.loads(JSONEncoder().encode(board.build())), indent=1) + "\n"


def files() -> dict[Path, str]:
    return {
        FOLDER / f"{name}.json": build(name, title, p) for (name, title), p in DASHBOARDS.items()
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
