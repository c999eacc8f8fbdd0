import asyncio
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NewType

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.agents import ModelAgent
from covey.agents.planner import GoalUnreached, NoPlan, Planner, Split, Tool, search
from covey.agents.planner.graph import ToolGraph
from covey.protocol import ConfigError
from covey.runtime import Agent, FleetConfig, ReplicaRange, RoleConfig
from covey.workflows import START, Command, InMemorySaver, StateGraph
from covey.workflows.dag.types import fits
from tests.support import eventually

Url = NewType("Url", str)


@dataclass
class Text:
    words: str


@dataclass
class Article(Text): ...


@dataclass
class Summary:
    line: str


@dataclass
class Count:
    n: int


@dataclass
class Report:
    summary: Summary
    count: Count


KINDS = [Url, str, Text, Article, Summary, Count, list[Article], Sequence[Text], int, float]
kinds = st.sampled_from([*KINDS, Count | Summary])
specs = st.tuples(st.lists(kinds, max_size=3, unique=True), kinds, st.sampled_from([0, 1, 2, 3.5]))


def cheapest_by_brute_force(tools, have, want):
    def reaches(chosen):
        held = list(have)
        for _ in chosen:
            able = [
                t for t in chosen if all(any(fits(h, n) for h in held) for n in t.takes.values())
            ]
            held = [*have, *(tool.gives for tool in able)]
        return any(fits(kind, want) for kind in held)

    subsets = (s for size in range(len(tools) + 1) for s in itertools.combinations(tools, size))
    by_cost = sorted(subsets, key=lambda chosen: sum(tool.cost for tool in chosen))
    found = next(filter(reaches, by_cost), None) if reaches(tools) else None
    return None if found is None else sum(tool.cost for tool in found)


def check(tools, have, want, budget=math.inf):
    least, held = cheapest_by_brute_force(tools, have, want), dict(zip("abc", have, strict=False))
    if least is None or least > budget:
        with pytest.raises(NoPlan, match="budget" if least else "No"):
            ToolGraph(tools).plan(held, want, budget=budget)
        return
    plan, by_name = ToolGraph(tools).plan(held, want, budget=budget), {t.name: t for t in tools}
    assert (plan.cost, plan.is_cheapest) == (least, True)
    for step in plan.steps:
        tool = by_name[step.tool]
        assert all(fits(held[step.inputs[name]], kind) for name, kind in tool.takes.items())
        held[step.tool] = tool.gives
    assert fits(held[plan.result], want)


@settings(max_examples=150)
@given(st.lists(specs, min_size=3, max_size=7), kinds, kinds, st.sampled_from([math.inf, 0, 3]))
def test_plans_over_subtypes_equal_brute_force(specs, have, want, budget):
    tools = [
        Tool(f"t{n}", dict(zip("xyz", takes, strict=False)), gives, cost, print)
        for n, (takes, gives, cost) in enumerate(specs)
    ]
    check(tools, [have], want, budget)


def test_plans_whose_branches_share_steps_equal_brute_force():
    kinds = [type(f"T{number}", (), {}) for number in range(6)]
    for seed in range(40):
        check(random_tools(random.Random(seed), 9, kinds, (1, 2, 2, 3), 3), kinds[:1], kinds[-1])


def random_tools(chance, count, kinds, inputs, reach):
    """Each takes a number of inputs drawn from `inputs`, from the `reach` kinds before its own."""
    tools = []
    for number in range(count):
        gives = chance.randrange(1, len(kinds))
        pool = kinds[max(gives - reach, 0) : gives]
        takes = {kind.__name__: kind for kind in chance.choices(pool, k=chance.choice(inputs))}
        tools.append(Tool(f"tool{number}", takes, kinds[gives], chance.randint(1, 10), print))
    return tools


def shared_or_not():
    """Each branch alone is cheaper without the shared step, but the two together are not."""
    return [
        Tool("download", {"url": Url}, Text, 5, print),
        Tool("summarise", {"text": Text}, Summary, 1, print),
        Tool("count", {"text": Text}, Count, 1, print),
        Tool("summary_service", {"url": Url}, Summary, 4, print),
        Tool("count_service", {"url": Url}, Count, 4, print),
        Tool("join", {"summary": Summary, "count": Count}, Report, 0.5, print),
    ]


async def test_a_plan_explains_itself_and_so_does_the_lack_of_one(monkeypatch):
    planner = Planner(*shared_or_not())
    lines = (await planner.plan([Url], Report)).explain().splitlines()
    assert lines[:2] == [
        "Report for a cost of 7.5, by the cheapest plan:",
        "1. download(Url) -> Text, cost 5",
    ]
    assert lines[-1] == "4. join(summarise, count) -> Report, cost 0.5"
    with pytest.raises(NoPlan, match=r"costs 7\.5, but the budget is 7"):
        await planner.plan([Url], Report, budget=7)
    with pytest.raises(NoPlan, match="join needs Summary"):
        await planner.plan([Count], Report)
    monkeypatch.setattr(search, "EFFORT", 1)
    hurried = await Planner(*random_tools(random.Random(3), 1000, MANY, (2, 3), 30)).plan(
        MANY[:5], MANY[-1]
    )
    assert not hurried.is_cheapest and "best plan found" in hurried.explain()


MANY = [type(f"T{number}", (), {}) for number in range(200)]


@pytest.fixture
def calls():
    return []


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def tools(calls, broken):
    def ran(name, result):
        calls.append(name)
        if name in broken:
            raise OSError(f"{name} is down")
        return result

    async def download(url: Url) -> Article:
        return ran("download", Article(f"the page at {url}"))

    def quick(text: Text) -> Summary:
        return ran("quick", Summary("quick"))

    def careful(text: Text) -> Summary:
        return ran("careful", Summary("careful"))

    def count(text: Text, separator: str = " ") -> Count:
        return ran("count", Count(len(text.words.split(separator))))

    return [download, quick, Tool.of(careful, cost=5), count]


async def test_independent_steps_of_a_plan_run_at_once():
    planner, both = Planner(), asyncio.Barrier(2)

    @planner.tool
    async def summarise(text: Text) -> Summary:
        await both.wait()
        return Summary(text.words)

    @planner.tool(cost=2)
    async def count(text: Text) -> Count:
        await both.wait()
        return Count(1)

    @planner.tool
    def join(summary: Summary, count: Count) -> Report:
        return Report(summary, count)

    solution = await planner.run([Article("hi")], Report)
    assert (solution.value, solution.cost) == (Report(Summary("hi"), Count(1)), 4)


async def test_a_failure_is_planned_around_within_what_is_left(tools, calls, broken):
    broken.add("quick")
    solution = await Planner(*tools).run({Url: "x"}, Summary)
    assert (solution.value, solution.cost) == (Summary("careful"), 7)
    assert calls == ["download", "quick", "careful"]
    assert solution.tried[0].errors == {"quick": "OSError: quick is down"}
    with pytest.raises(GoalUnreached, match="costs 5, but the budget is 4") as caught:
        await Planner(*tools).run({Url: "x"}, Summary, budget=6)
    assert caught.value.held["download"] == Article("the page at x")


async def test_a_goal_that_no_tool_gives_is_reached_by_splitting(tools, calls, provider):
    with pytest.raises(GoalUnreached, match="No tool gives Report"):
        await Planner(*tools).run({Url: "x"}, Report)
    report = Report(Summary("quick"), Count(4))
    by_hand = Planner(*tools, split=lambda impasse: Split([Summary, Count], impasse.want))
    assert (await by_hand.run({Url: "x"}, Report)).value == report
    assert calls == ["download", "quick", "count"]

    written = {"summary": {"line": "quick"}, "count": {"n": 4}}
    provider.script = [{"parts": ["Summary", "Count"]}, {"goal": written}, {"parts": []}]
    by_model = Planner(*tools, model=ModelAgent("splitter", **provider.options))
    assert (await by_model.run({Url: "x"}, Report)).value == report
    choosing, writing = provider.requests
    assert {*choosing.schema["properties"]["parts"]["items"]["enum"]} == {
        *("Url", "Article", "Summary", "Count")
    }
    assert '{"Summary":{"line":"quick"},"Count":{"n":4}}' in writing.question
    with pytest.raises(GoalUnreached):
        await by_model.run({Url: "x"}, bytes)


async def test_an_impasse_pauses_for_a_person_and_resuming_repeats_nothing(tools, calls, broken):
    planner, thread = Planner(*tools), {"thread_id": "t"}
    broken |= {"quick", "careful"}

    async def work(url: str) -> str:
        return (await planner.run({Url: url}, Summary)).value.line

    graph = StateGraph(str).add_node(work).add_edge(START, "work").compile(InMemorySaver())

    async def question(given):
        await graph.ainvoke(given, thread)
        return (await graph.aget_state(thread)).interrupts[0].value

    asked = await question("x")
    assert [attempt["path"] for attempt in asked["tried"]] == [["download", "quick"], ["careful"]]
    assert (list(asked["held"]), asked["spent"]) == (["Url", "download"], 7)
    assert "has not failed" in (await question(Command(resume={"retry": ["quik"]})))["reason"]
    assert (await question(Command(resume={"retry": ["quick"]})))["spent"] == 8
    given = Command(resume={"values": {"Summary": {"line": "by hand"}}})
    assert await graph.ainvoke(given, thread) == "by hand"
    assert calls == ["download", "quick", "careful", "quick"]


async def test_a_fleets_handlers_are_tools_while_a_replica_lives(start_fleet, tools, calls):
    @dataclass
    class Draft(Text):  # not importable by name, like a class of another program
        pages: int = 1

    web, editor, cheap = Agent("web"), Agent("editor"), Agent("cheap")

    @web.handler
    async def fetch(url: Url) -> Draft:
        return Draft("one two")

    @editor.handler
    async def bind(report: Report) -> bytes:
        return f"{report.summary.line} {report.count.n}".encode()

    @cheap.handler
    async def skim(text: Text) -> Summary:
        raise OSError("overloaded")

    planner = Planner(*tools[1:], costs={"cheap.skim": 0.1})
    async with start_fleet(editor, cheap) as fleet:
        async with start_fleet(web, name=fleet.name):
            solution = await planner.run({Url: "x"}, bytes, fleet=fleet)
        assert solution.value == b"quick 2" and calls.count("count") == 1
        assert solution.tried[0].errors == {"cheap.skim": "OSError: overloaded"}
        with pytest.raises(NoPlan, match=r"web\.fetch is out of use"):
            await planner.plan([Url], Text, fleet=fleet)
        with pytest.raises(NoPlan, match="No tool gives bytes"):
            await Planner(*tools, roles=["cheap"]).plan([Url], bytes, fleet=fleet)


async def test_a_role_that_goes_away_mid_plan_is_planned_around(start_fleet, tools):
    cheap, called = Agent("cheap"), asyncio.Event()

    @cheap.handler
    async def skim(text: Text) -> Summary:
        called.set()
        return await asyncio.Future()

    planner = Planner(*tools, costs={"cheap.skim": 0}, patience=0.05)
    async with start_fleet(Agent("idle")) as fleet:
        async with start_fleet(cheap, name=fleet.name):
            pursuit = asyncio.create_task(planner.run([Text("hi")], Summary, fleet=fleet))
            await called.wait()
        solution = await pursuit
    assert solution.value == Summary("quick") and "no replica" in str(solution.tried[0].errors)


async def test_what_would_make_a_plan_ambiguous_is_refused(tools):
    def compare(old: Text, new: Text) -> Count: ...

    for wrong, message in [
        ([compare], "NewType"),
        ([lambda x: x], "Annotate"),
        (tools * 2, "name"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Planner(*wrong)
    with pytest.raises(ConfigError, match="Two of the values"):
        await Planner(*tools).run([Text("a"), Text("b")], Count)


async def test_a_role_that_is_asleep_is_planned_with_and_woken(start_fleet):
    role = RoleConfig(
        run="tests.agents.sleeper:sleeper", replicas=ReplicaRange(max=1, cooldown=0.2)
    )
    async with start_fleet(FleetConfig(agents={"sleeper": role})) as fleet:
        await eventually(lambda: not fleet.members("sleeper"))
        assert (await Planner().run(["hi"], bytes, fleet=fleet)).value == b"hi"
