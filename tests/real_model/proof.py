"""`make test-model`. The model is small, so these check the protocol and not its judgement."""

from covey.agents import ModelAgent, Sampling, Supervisor, transcript
from covey.agents.chat import HandedOff, TextWritten, ToolCalled, ToolReturned
from covey.agents.memory import Change, Fact, Options, Remember, Remembered, role
from covey.consensus import Vote, decide, voter
from covey.runtime import Agent
from tests.agents.talking import listen, of


async def test_the_tokens_that_stream_add_up_to_the_reply(start_fleet, model):
    async with start_fleet(ModelAgent("writer", price={"input": 1, "output": 1}, **model)) as fleet:
        events = await listen(fleet, "writer", "Name two birds.", settings=Sampling(max_tokens=16))
        entries = await transcript(fleet, events[-1].reply.thread)
    tokens, reply = of(TextWritten, events), events[-1].reply
    assert len(tokens) > 1 and "".join(token.text for token in tokens) == reply.text
    assert reply.usage["writer"].input_tokens > 0 and 0 < reply.usage["writer"].output_tokens <= 16
    assert round(reply.cost * 1e6) == reply.usage["writer"].tokens
    assert entries[0].text == "Name two birds."
    assert [message.text for message in of(TextWritten, entries)] == [reply.text]


async def test_a_tool_is_called_and_its_result_goes_back_to_the_model(start_fleet, model):
    agent, asked = ModelAgent("guide", max_steps=3, **model), []

    @agent.tool
    def weather(city: str) -> str:
        asked.append(city)
        return "sunny"

    async with start_fleet(agent) as fleet:
        events = await listen(fleet, "guide", "What is the weather in Oslo?")
    assert asked and [call.arguments["city"] for call in of(ToolCalled, events)] == asked
    assert of(ToolReturned, events)[0].result == "sunny"
    assert events[-1].reply.usage["guide"].requests > 1


async def test_a_model_finds_facts_for_memory_and_another_recalls_them(start_fleet, model):
    text, reader = "Ada lives in Paris.", ModelAgent("reader", **model)
    guide = ModelAgent("guide", tools="memory.recall", max_steps=2, **model)
    async with start_fleet(reader, guide, role(Options(extractor="reader"))) as fleet:
        found = await fleet.call("memory", "remember", Remember(text=text), returns=Remembered)
        stored = await fleet.call("memory", "stats")
        await fleet.call("memory", "write", Change([Fact("Ada", "lives_in", "Paris")]))
        events = await listen(fleet, "guide", "Recall this question: Where does Ada live?")

    assert (found.facts or found.rejected) and stored["facts"] == len(set(found.facts))
    assert of(ToolCalled, events)[0].name == "memory_recall"
    assert "Paris" in str(of(ToolReturned, events)[0].result["answers"])


async def test_a_supervisor_routes_to_a_live_worker_and_ends(start_fleet, model):
    poet = Agent("poet")
    poet.handler(lambda text: "Roses are red.", name="ask")
    workers = {"poet": "Writes poems.", "absent": "Does sums."}
    lead = Supervisor("lead", workers=workers, max_steps=1, routing_retries=0, **model)
    async with start_fleet(lead, poet) as fleet:
        events = await listen(fleet, "lead", "Have the poet write one line.")
    reply = events[-1].reply
    assert [handoff.to for handoff in of(HandedOff, events)] == ["poet"]
    assert [report.text for report in reply.reports] == ["Roses are red."]
    assert reply.usage["lead"].requests == 2 and "chose none" not in reply.reason


async def test_a_model_votes_and_revises_with_a_listed_choice(start_fleet, model):
    contrarian, judge = Agent("contrarian"), ModelAgent("judge", **model)
    options, chosen = ["red", "green"], []
    async with start_fleet(judge) as fleet:
        first = await decide(fleet, "judge", "What colour is grass?", options)
        chosen += [option for option in options if option != first.answer]
        voter(contrarian)(lambda question: Vote(chosen[0], reason="I saw it."))
        async with start_fleet(contrarian, name=fleet.name):
            split = await decide(fleet, ["judge", "contrarian"], "What colour is grass?", options)
    assert first.answer in options and len(split.rounds) > 1 and not split.absentees
    for round in (*first.rounds, *split.rounds):
        ballot = round.ballots["judge-0"]
        assert not round.missed
        assert ballot.choice in options and 0 <= ballot.confidence <= 1 and ballot.reason
