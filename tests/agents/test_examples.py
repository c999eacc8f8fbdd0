import json
import runpy
import threading
from pathlib import Path

from covey.agents import Chart, ModelAgent, Series
from covey.agents.chat import HandedOff
from covey.agents.memory import Options, Query, role
from covey.runtime.launcher.config import FleetFile
from covey.runtime.launcher.loading import Source, load
from covey.workflows import Runs
from tests.agents.provider import call
from tests.agents.talking import ask, listen, of

EXAMPLES = Path(__file__).parents[2] / "examples"
REQUEST = "How many records are there per category? Draw a bar chart"


def roles_of(example, monkeypatch):
    """Those of its fleet file, to run in this process."""
    monkeypatch.syspath_prepend(folder := EXAMPLES / example)
    for name, config in FleetFile(folder).read().agents.items():
        agent = load(Source(config.run, config.options, [bytes(folder)]))
        agent.role = name
        yield agent


def analyst(request):
    """It knows no figure but those that it is told."""
    if request.schema:
        step = request.question.partition("Request: ")[2].count("It reported")
        return {"next": ["data", "chart", "finish"][step], "message": f"Step {step}."}
    if request.results:
        return request.results[0]
    if "count_records" in json.dumps(request.body["tools"]):
        return call("count_records", by="category")
    counts = json.loads(request.question.partition("It reported: ")[2].splitlines()[0])
    series = {"records": list(counts.values())}
    return call("show_chart", kind="bar", title="Records", labels=list(counts), series=series)


async def test_records_are_counted_through_an_expiring_api_and_charted(
    start_fleet, provider, monkeypatch
):
    monkeypatch.setenv("RECORDS_PASSWORD", "correct horse")
    monkeypatch.setenv("MODEL_URL", provider.url)
    provider.script = analyst
    with runpy.run_path(str(EXAMPLES / "records" / "api.py"))["Api"](0) as api:
        monkeypatch.setenv("RECORDS_URL", f"http://127.0.0.1:{api.server_port}")
        threading.Thread(target=api.serve_forever, args=[0.01], daemon=True).start()
        async with start_fleet(*roles_of("records", monkeypatch)) as fleet:
            runs = [await listen(fleet, "lead", REQUEST) for _ in range(3)]
        api.shutdown()
    chart = Chart("bar", ["folk", "jazz", "rock"], [Series("records", [1, 3, 2])], "Records")
    for events in runs:
        assert [handoff.to for handoff in of(HandedOff, events)] == ["data", "chart"]
        assert (events[-1].reply.status, events[-1].reply.blocks) == ("done", [chart])
    assert list(api.uses_left.values()) == [1]  # the first token is spent
    assert not any("expired" in request.text for request in provider.requests)


async def test_a_langgraph_graph_and_a_pydantic_ai_agent_serve_as_roles(start_fleet, monkeypatch):
    async with start_fleet(*roles_of("hosting", monkeypatch)) as fleet:
        assert (await listen(fleet, "counter", "one two"))[-1].reply.text == "That has 2 words."
        said = await fleet.call("forecaster", "ask", "Will it rain?")
        assert "sunny" in said
        assert "".join([piece async for piece in fleet.stream("forecaster", "tokens", "?")]) == said


async def test_a_model_role_uses_graph_memory_and_extracts_for_it(start_fleet, provider):
    fact = {"subject": "Ada", "relation": "lives in", "object": "Paris"}
    provider.script = [call("memory_remember", text="Ada lives in Paris."), {"facts": [fact]}]
    provider.script += [call("memory_recall", question="Where does Ada live?"), "In Paris."]
    helper = ModelAgent("helper", tools=["memory.remember", "memory.recall"], **provider.options)
    reader = ModelAgent("reader", **provider.options)
    memory = role(Options(extractor="reader", record=True))
    async with start_fleet(helper, reader, memory) as fleet:
        await ask(fleet, "helper", "Note that Ada lives in Paris. Where does she live?", thread="t")
        origin = Query("run:t", via=["includes", "produced"])
        (path,) = (await fleet.call("memory", "search", origin))["paths"]
        assert len(await Runs(fleet).threads()) == 1  # the extractor kept no copy
    assert path["entity"] == "Ada lives in Paris"
    assert '"run"' not in json.dumps(provider.requests[0].body["tools"])
    remembered, recalled = provider.requests[-1].results
    assert "Ada lives in Paris" in remembered and "Paris" in recalled and "error" not in recalled
