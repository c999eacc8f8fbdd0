import json

import click
from click.testing import CliRunner

from covey.bench.harness import compare, interleave, scratch_fleet
from covey.cli.benchmarking import benchmark


async def test_contenders_take_turns_at_going_first():
    order = []

    async def note(name):
        order.append(name)
        return len(order)

    contenders = {name: lambda name=name: note(name) for name in "ab"}
    assert await interleave(contenders, 2, warm_up=False) == {"a": [1, 4], "b": [2, 3]}


async def test_a_ratio_is_the_median_of_the_rounds_and_not_a_ratio_of_medians():
    samples = {"ours": iter([2, 30, 40]), "theirs": iter([1, 3, 20])}

    async def take(side):
        return next(samples[side])

    sides = {side: lambda side=side: take(side) for side in samples}
    assert await compare(sides, 3, warm_up=False) == {"ours": 30, "theirs": 3, "ratio": 2}


async def test_a_scratch_fleet_keeps_off_the_users_own_server(monkeypatch, covey_server):
    monkeypatch.setenv("COVEY_URL", covey_server.secret_url)
    async with scratch_fleet({}) as fleet:
        assert fleet.url.rpartition(":")[2] != covey_server.url.rpartition(":")[2]


def test_rows_are_printed_as_a_table_or_as_json():
    rows = [{"case": "a", "per_second": 12345.6}, {"case": "b", "ratio": [0.01234, 99.96]}]

    @click.command()
    @benchmark("msgspec", "a-peer-that-is-not-installed")
    async def command():
        yield "speed", rows

    assert [line.split() for line in CliRunner().invoke(command).output.splitlines()][:4] == [
        ["speed"],
        ["case", "per", "second", "ratio"],
        ["a", "12,346"],
        ["b", "0.0123,", "100"],
    ]
    report = json.loads(CliRunner().invoke(command, "--json").output)
    assert report["speed"] == rows and "msgspec" in report["environment"]
