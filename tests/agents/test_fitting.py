import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_ai import messages as m
from pydantic_ai.models.function import FunctionModel

from covey.agents import ModelAgent, Reply
from covey.agents.chat import Report, Turn
from covey.agents.llm.files import Files
from covey.agents.llm.fitting import fitted, size_of, tokens_in
from covey.agents.llm.history import PromptHistory
from covey.agents.llm.routing import briefing
from covey.workflows import Runs
from tests.agents.talking import ask


def turn(number, steps):
    """`steps` has the size of each result of each step. The last turn is still open."""
    yield m.ModelRequest([m.UserPromptPart(f"question {number}")])
    for step, sizes in enumerate(steps):
        ids = [f"{number}-{step}-{index}" for index in range(len(sizes))]
        yield m.ModelResponse([m.ToolCallPart("look", {}, id) for id in ids])
        results = zip(sizes, ids, strict=True)
        yield m.ModelRequest([m.ToolReturnPart("look", "é" * size, id) for size, id in results])


def conversation(turns):
    answer = m.ModelResponse([m.TextPart("answer")])
    return [message for n, steps in enumerate(turns) for message in (*turn(n, steps), answer)][:-1]


def parts(kind, messages):
    return [part for message in messages for part in message.parts if isinstance(part, kind)]


def check(kept, budget, question):
    ids = [[p.tool_call_id for p in parts(k, kept)] for k in (m.ToolCallPart, m.ToolReturnPart)]
    assert ids[0] == ids[1] and size_of(kept) <= budget
    assert isinstance(kept[0].parts[0], m.UserPromptPart)
    assert parts(m.UserPromptPart, kept)[-1].content == question


steps = st.lists(st.lists(st.integers(0, 3000), min_size=1, max_size=3), max_size=4)


@given(st.lists(steps, min_size=1, max_size=6), st.integers(400, 8000))
def test_what_is_kept_fits_has_the_question_and_parts_no_call_from_its_result(turns, budget):
    whole = conversation(turns)
    kept = fitted(whole, budget, budget)
    check(kept, budget, f"question {len(turns) - 1}")
    assert kept == whole or size_of(whole) > budget
    last_result = [part.tool_call_id for part in parts(m.ToolReturnPart, whole[-1:])]
    assert [part.tool_call_id for part in parts(m.ToolReturnPart, kept[-1:])] == last_result


def test_a_conversation_of_500_turns_keeps_its_newest():
    kept = fitted(conversation([[[300, 30], [90]]] * 500), 32_000, 32_000)
    check(kept, 32_000, "question 499")
    assert size_of(kept) > 31_000


@pytest.mark.parametrize("turns", [25, pytest.param(500, marks=pytest.mark.long)])
async def test_a_long_thread_stays_within_the_budget_and_so_does_its_state(start_fleet, turns):
    sizes = []

    async def respond(messages, info):
        if parts(m.ToolReturnPart, messages[-1:]):
            check(messages, 1500, f"question {len(sizes)}")
            sizes.append(size_of(messages))
            return m.ModelResponse([m.TextPart("answer")])
        return m.ModelResponse([m.ToolCallPart("look")])

    async def look() -> str:
        return "x" * 600

    model = FunctionModel(respond)
    agent = ModelAgent("helper", model=model, tools=[look], stream=False, context_tokens=1500)
    async with start_fleet(agent) as fleet:
        for number in range(turns):
            assert (await ask(fleet, "helper", f"question {number}", thread="t")).text == "answer"
        state = (await Runs(fleet).state("t")).values
    assert min(sizes[5:]) > 500 and len(state["turns"]) == turns and len(state["history"]) < 30


async def test_a_history_of_0_1_0_opens_and_keeps_every_part_when_it_is_stored_again():
    calls = [m.ToolCallPart("look", {"timestamp": None}, id) for id in "ab"]
    said = [*turn(0, []), m.ModelResponse([m.ThinkingPart("Hm.", signature="s"), *calls])]
    said.append(m.ModelRequest([m.ToolReturnPart("look", None, "a")]))  # It was stopped here.
    old = m.ModelMessagesTypeAdapter.dump_python(said, mode="json")
    kept = await PromptHistory(PromptHistory(old).save()).prompt(Files([]))
    assert kept[1].parts == said[1].parts and kept[0].parts[0].content == "question 0"
    results = {part.tool_call_id: part.content for part in parts(m.ToolReturnPart, kept)}
    assert results == {"a": None, "b": "The answer was stopped here."}


def test_a_supervisors_story_of_500_turns_fits_with_every_report():
    turns = [Turn(f"request {n}", Reply("words " * 50)) for n in range(500)]
    story = briefing(turns, "the last", [Report("data", "Count.", "7")], 2000)
    assert tokens_in(story) <= 2000 and "request 499" in story and "request 1\n" not in story
    story = briefing(turns, "the last", [Report(name, "Go.", "x" * 10**6) for name in "ab"], 2000)
    assert tokens_in(story) <= 2000 and "Request: the last" in story and "b was asked" in story
