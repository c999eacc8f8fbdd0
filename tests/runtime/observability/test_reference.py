"""The page on metrics and the dashboards keep in step with the metrics in the code."""

import importlib
import re
from pathlib import Path

from covey.runtime import Metric

ROOT = Path(__file__).parents[3]


def declared():
    """By the name that Prometheus sees."""
    found = {}
    for marker in ROOT.glob("*/py.typed"):
        for file in marker.parent.rglob("*.py"):
            if re.search(r"\bMetric\.(counter|gauge|histogram)\b", file.read_text()):
                name = ".".join(["covey", *file.relative_to(ROOT).with_suffix("").parts])
                for metric in vars(importlib.import_module(name)).values():
                    if isinstance(metric, Metric):
                        found[f"covey_{metric.name}{'_total' * (metric.kind == 'counter')}"] = (
                            metric
                        )
    return found


def test_the_page_lists_each_metric_with_its_labels_and_no_other():
    everywhere, listed = {"role", "member"}, {}
    for row in re.findall(r"^\| `covey_.*", (ROOT / "docs/metrics.md").read_text(), re.M):
        names, labels, meaning = row.strip("|").split("|")
        for name in re.findall(r"\w+", names):
            listed[name] = set(re.findall(r"\w+", labels)) - everywhere, "Histogram" in meaning
    assert listed == {
        name: (set(metric.labels) - everywhere, metric.kind == "histogram")
        for name, metric in declared().items()
    }


def test_each_metric_has_a_panel_and_no_panel_or_alert_names_another():
    def named(pattern):
        text = " ".join(file.read_text() for file in (ROOT / "deploy").glob(pattern))
        return {re.sub("_(bucket|count|sum)$", "", n) for n in re.findall(r"\bcovey_\w+", text)}

    assert named("grafana/dashboards/*.json") == declared().keys()
    assert named("prometheus/alerts.yml") < declared().keys()
