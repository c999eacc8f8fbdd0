"""Intervals, advice, comparisons and the report."""

import math
import random
import re

import pytest

from covey.bench.lab import claim, files, tables
from covey.bench.lab.inference import geometric_mean, unpaired_ratio
from covey.bench.lab.results import Estimate, load
from covey.bench.lab.summary import compare, differences, recommend, summarise
from covey.protocol import ConfigError
from tests.bench.lab.records import cell, results

STEADY = [1.0, 1.02, 0.99, 1.01, 0.98]


def times(factor):
    return [factor * wall for wall in random.Random(factor).sample(STEADY, len(STEADY))]


def test_an_interval_is_students_on_the_logarithms():
    interval = geometric_mean([math.exp(x) for x in (1, 2, 3, 4, 5)])
    assert [math.log(end) for end in interval] == pytest.approx([3, 1.0368, 4.9632], abs=1e-4)
    assert geometric_mean([2]) == (2, 0, math.inf)


def test_chance_alone_rarely_yields_a_recommendation_or_a_change():
    chance = random.Random(0)

    def noise():
        return [chance.lognormvariate(0, 0.3) for _ in range(5)]

    advice = [recommend([cell(name, noise()) for name in "abcd"]) for _ in range(300)]
    assert sum(line.startswith("Use") for line in advice) <= 0.06 * 300
    assert sum(unpaired_ratio(noise(), noise()).excludes(1) for _ in range(300)) <= 0.07 * 300


def test_the_advice_names_the_fastest_and_all_that_cannot_be_told_from_it():
    star, mesh, ring = cell("star", times(1)), cell("mesh", times(2)), cell("ring", times(1.001))
    assert recommend([mesh, star]).startswith("Use star: mesh takes 2.00x as long (1.9")
    assert recommend([star, ring]).startswith(
        "The difference between star and ring is within noise."
    )
    assert "About 9 repeats" in recommend(
        [cell("star", [1, 1, 1]), cell("ring", [1.01, 1.11, 1.22])]
    )
    assert recommend([star, mesh, ring]).startswith("Use star or ring, whose difference is within")
    assert "One repeat" in recommend([cell("star", [1]), cell("mesh", [9])])
    assert "nothing to choose" in recommend([star, cell("mesh", [])])


def test_a_slow_spell_that_hits_both_topologies_does_not_hide_their_difference():
    spells = [1, 3, 1.5, 6, 2]
    slower = [1.2 * spell * wall for spell, wall in zip(spells, STEADY, strict=True)]
    assert recommend([cell("star", spells), cell("mesh", slower)]).startswith("Use star")


@pytest.mark.parametrize(
    ("cpu", "host", "cores", "flagged"),
    [
        (0.4, "here", 2, True),
        (0.01, "here", 2, False),
        (0.9, "here", 6, False),
        (1, "far", 2, False),
    ],
)
def test_a_run_with_more_busy_processes_than_cores_is_flagged(cpu, host, cores, flagged):
    assert summarise(cell("star", STEADY, cpu=cpu, host=host), cores).oversubscribed == flagged


def test_a_count_that_differs_from_the_closed_form_is_shown():
    (odd := cell("star", STEADY)).closed_form = 9
    assert "DIFFERS: 9" in tables.measurements([odd], cores=2).rows[0]


def test_a_table_is_turned_to_fit_a_narrow_terminal():
    table = tables.measurements([cell("star", STEADY), cell("mesh", STEADY)], cores=2)
    assert table.fitted(200) == table
    assert table.fitted(80).header == ("topology", "star", "mesh")


def test_runs_are_compared_across_the_setting_in_which_they_differ():
    a = results(cell("star", times(1)), cell("mesh", times(1)))
    b = results(
        cell("star", times(2), latency_ms=5), cell("mesh", times(1), latency_ms=5), latency_ms=[5.0]
    )
    assert [(round(c.ratio, 2), c.verdict) for c in compare(a, b)] == [
        (2, "slower"),
        (1, "within noise"),
    ]
    assert differences(a, b) == [("latency_ms", "0", "5")]
    with pytest.raises(ConfigError, match="share no trial"):
        compare(a, results(cell("star", STEADY, workload="vote")))


@pytest.mark.parametrize(
    ("tree", "mesh", "verdict"),
    [
        (8, 18, "holds"),
        (8, 10, "does not hold"),
        (14, 18, "does not hold"),
        (12, 18, "within noise"),
    ],
)
def test_the_claim_holds_only_if_both_its_steps_are_clear(tree, mesh, verdict):
    seconds = {"star": 12, "mesh": mesh, "groups:4": tree, "groups:2": 12}
    (finding,) = claim.findings(cell(name, times(s), size=8) for name, s in seconds.items())
    assert finding.verdict("groups:4") == verdict


def test_the_report_stands_alone_and_keeps_names_as_text(tmp_path):
    name = "=<script>$x$"
    cells = [cell(t, times(n), size=n, think_ms=5) for t in ("star", name) for n in (4, 8)]
    run = results(*cells)
    run.estimates = [Estimate(trial=c.trial, envelopes=8, simulated=5, measured=4) for c in cells]
    files.save(run, tmp_path)

    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "=&lt;script&gt;$x$" in page
    assert not re.search(r'(src|href)="[^#]|url\([^#]|@import', page)
    assert page.count("<svg") == 2 + 3 + 2  # a drawing of each topology, and the charts
    assert "±" not in page and "#010203" not in page and "currentColor" in page
    assert "5 ms simulated thinking" in page and "4 are within 25%" in page
    assert re.findall("<h2.*>(.*)</h2>", page)[-1] == "Recommendation"
    assert f"'{name}" in (tmp_path / "summary.csv").read_text()
    assert load(tmp_path).cells == cells


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 2}', "too new"), ("a,b\n", "holds no results")]
)
def test_a_file_that_is_not_results_is_refused(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load(tmp_path)
