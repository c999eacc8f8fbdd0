from covey.agents import ModelAgent, model_scorer
from covey.consensus import Vote, decide, voter
from covey.runtime import Agent
from tests.agents.provider import Error


def fixed(role, choice, reason, model=None):
    agent = Agent(role)
    scorer = model_scorer(agent, model) if model else None
    voter(agent, scorer=scorer)(lambda question: Vote(choice, reason=reason))
    return agent


async def test_a_model_votes_and_revises_after_reading_its_neighbours_reasons(
    start_fleet, provider
):
    def script(request):
        persuaded = "The sign says so." in request.question
        return {"choice": "left" if persuaded else "right", "confidence": 0.6, "reason": "A hunch."}

    provider.script = script
    judge, witness = (
        ModelAgent("judge", price={"input": 1000, "output": 2000}, **provider.options),
        fixed("witness", "left", "The sign says so."),
    )
    async with start_fleet(judge, witness) as fleet:
        decision = await decide(fleet, ["judge", "witness"], "Which way?", ["left", "right"])
    first, second = (round.ballots["judge-0"] for round in decision.rounds)
    assert (first.choice, first.confidence, first.reason) == ("right", 0.6, "A hunch.")
    assert second.choice == decision.answer == "left"
    assert provider.requests[0].schema["properties"]["choice"]["enum"] == ["left", "right"]
    assert [list(round.usage) for round in decision.rounds] == [["judge-0"]] * 2
    assert decision.usage.requests == len(provider.requests) == 2 and decision.usage.tokens > 0
    assert decision.usage.cost == 0.04


async def test_a_vote_off_the_list_is_corrected_and_a_failure_is_an_absence(start_fleet, provider):
    vote = {"choice": "left", "confidence": 1, "reason": ""}
    provider.script = [vote | {"choice": "up"}, vote | {"confidence": 90}, vote, Error(400)]
    async with start_fleet(ModelAgent("judge", **provider.options)) as fleet:
        assert (await decide(fleet, "judge", "Which way?", ["left", "right"])).answer == "left"
        assert "scripted failed" in (await decide(fleet, "judge", "Why?")).absentees["judge-0"]


async def test_a_model_grades_reasons_for_voters_that_have_no_model(start_fleet, provider):
    provider.script = lambda request: {"support": "strong" if "map" in request.question else "none"}
    critic = ModelAgent("critic", **provider.options)
    a, b = (
        fixed("a", "left", "The map shows it.", critic),
        fixed("b", "right", "Blah " * 99, "critic"),
    )
    async with start_fleet(a, b, critic) as fleet:
        decision = await decide(fleet, ["a", "b"], "Which way?", ["left", "right"])
    assert decision.answer == "left" and [c.after.voter for c in decision.changes()] == ["b-0"]
    assert decision.usage.requests == len(provider.requests) > 0
