"""Before a roll, the new code is tried against the work that is stored."""

import asyncio
from dataclasses import dataclass
from typing import NotRequired, TypedDict

import pytest
from click.testing import CliRunner

from covey.cli.main import main
from covey.protocol import LaunchError
from covey.runtime import launch
from covey.runtime.launcher.preflight import PreflightSummary
from covey.runtime.worker.misfits import Misfit
from covey.workflows import START, Runs, StateGraph
from covey.workflows.fleet.outline import outline_of
from tests.support import incarnations

CODE = """
from dataclasses import dataclass
from covey.runtime import Agent

print("loading", end="")
shop = Agent("shop")

@dataclass
class Item:
    name: str
    colour: str = ""

@dataclass
class Order:
    items: list[Item]
    count: int = 1

@dataclass
class Note:
    text: str

@shop.handler
async def order(order: Order): ...

@shop.handler
async def note(note: Note): ...

@shop.handler
async def refund(id: int): ...
"""


@pytest.fixture
def deploy(tmp_path):
    def write(changes=()):
        code = CODE
        for old, new in dict(changes).items():
            code = code.replace(old, new)
        (tmp_path / "shops.py").write_text(code)
        (tmp_path / "fleet.toml").write_text('metrics = false\n[agents.shop]\nrun = "shops:shop"')
        return tmp_path / "fleet.toml"

    return write


async def test_a_roll_names_the_tasks_that_new_code_could_not_take_and_stops_unless_forced(deploy):
    async with launch(deploy()) as fleet:
        await (await fleet.submit("shop", "refund", 0, id="finished")).result()
        await fleet.tasks.pause("shop")
        await fleet.submit_many("shop", "refund", range(40), prefix="refund")
        orders = {
            "red": {"items": [{"name": "lamp " * 1000, "colour": "red"}]},
            "counted": {"items": [], "count": 2},
            "fits": {"items": [{"name": "colour"}], "never_read": 1},
        }
        for id, order in orders.items():
            await fleet.submit("shop", "order", order, id=id, delay=1000)
        await fleet.submit("shop", "note", {"text": "a dict keeps this"}, id="note")
        before = incarnations(fleet)
        deploy(
            {
                "def refund": "def repay",
                'colour: str = ""': "",
                "count: int = 1": "count: list[int] | None = None",
                "note: Note": "note: dict",
            }
        )
        with pytest.raises(LaunchError, match="--force") as refusal:
            await fleet.restart("shop")
        refunds, *others = (line.strip() for line in str(refusal.value).splitlines()[1:-1])
        assert refunds.startswith("40 queued tasks ('refund-")
        assert refunds.endswith(" and 35 more): the method 'refund' is gone.")
        counted, red = sorted(others)
        assert counted.startswith("1 queued task ('counted'): order refuses the payload.")
        assert red == "1 queued task ('red'): order no longer has the payload field 'colour'."
        assert incarnations(fleet) == before

        command = ["restart", "shop", "--force", "--url", fleet.url]
        forced = await asyncio.to_thread(CliRunner().invoke, main, command)
        assert forced.exit_code == 0 and f"cannot take {red}" in forced.output
        assert await fleet.call("shop", "repay", 1) is None


async def test_code_that_never_finishes_loading_halts_the_roll(deploy):
    async with launch(deploy()) as fleet:
        deploy({"shop = ": "__import__('time').sleep(1000)\nshop = "})
        with pytest.raises(LaunchError, match=r"halted with 0 of 1.*not ready within 0.2 s"):
            await fleet.restart("shop", ready_within=0.2)


def test_a_summary_stays_short_and_counts_everything():
    summary = PreflightSummary()
    for number in range(1000):
        summary.add(Misfit("queued task", "id\n" * 1000, f"{number} " * 1000))
    lines = list(summary.lines())
    assert sum(int(line.split()[0]) for line in lines) == 1000
    assert len(lines) == 21 and max(map(len, lines)) < 1000


GRAPH = """
from typing import NotRequired, TypedDict
from covey.workflows import START, StateGraph, interrupt

class State(TypedDict):
    to: str
    memo: NotRequired[str]

def ask(state):
    interrupt("Sure?")

inner = StateGraph(State).add_node("sign", ask).add_edge(START, "sign").compile()
builder = StateGraph(State).add_node("approve", ask).add_node("stay", ask).add_node("inner", inner)
builder.add_node("finish", lambda state: {})
shop = builder.add_conditional_edges(START, lambda state: state["to"]).compile().as_agent("shop")
"""


async def test_a_roll_names_the_paused_threads_that_a_new_graph_could_not_take(deploy):
    file = deploy({CODE: GRAPH})
    async with launch(file) as fleet:
        runs = Runs(fleet)
        inputs = {to: {"to": to} for to in ("approve", "stay", "inner")}
        inputs |= {to + "2": {"to": to, "memo": "x"} for to in ("stay", "finish")}
        for thread, given in inputs.items():
            await runs.wait(await runs.start("shop", given, thread_id=thread))
        changes = {'"approve"': '"accept"', '"sign"': '"seal"', "memo: NotRequired[str]": ""}
        deploy({CODE: GRAPH, **changes})
        with pytest.raises(LaunchError) as refusal:
            await fleet.restart("shop")
        assert sorted(line.strip() for line in str(refusal.value).splitlines()[1:-1]) == [
            "1 paused thread ('approve'): it is due to run the node 'approve', which is gone.",
            "1 paused thread ('inner'): it is due to run the node 'sign', which is gone.",
            "1 paused thread ('stay2'): it holds the field 'memo', which the state no longer has.",
        ]
        deploy({CODE: GRAPH, '"sign"': '"seal"'})  # Only the subgraph differs.
        with pytest.raises(LaunchError, match="'sign', which is gone"):
            await fleet.restart("shop")
        deploy({CODE: GRAPH, **changes})
        for thread in ("approve", "inner", "stay2"):
            await runs.cancel(thread)
        await fleet.restart("shop")
        assert (await runs.wait(await runs.resume("stay", True))).status == "done"


@dataclass
class Validated:
    number: int

    def __post_init__(self):
        assert self.number > 0


def outline(fields, nodes="ab"):
    builder = StateGraph(TypedDict("State", fields))
    for node in nodes:
        builder.add_node(node, lambda state: {}).add_edge(START, node)
    return outline_of(builder.compile().graph)


def test_threads_go_unread_only_if_the_new_graph_can_load_all_that_the_old_one_can():
    old = outline({"n": int})
    assert outline({"n": int}).covers(old)
    assert outline({"n": int, "more": NotRequired[str]}, "abc").covers(old)
    for new in (outline({"n": int}, "a"), outline({"n": str}), outline({"m": int})):
        assert not new.covers(old)
    validated = outline({"n": list[Validated]})
    assert not validated.covers(validated)
