"""A folder with a langgraph.json, from `covey init` to a conversation."""

import json
import tomllib

import pytest

from covey.agents.chat import Ask, Reply
from covey.protocol import ConfigError
from covey.runtime import launch
from covey.runtime.launcher import starter

GRAPH = """
import os
from langgraph.graph import START, MessagesState, StateGraph
from .words import COUNT

def say(state):
    return {"messages": [("ai", f"{os.environ['GREETING']} {COUNT} {len(state['messages'])}")]}

def make(config):
    return StateGraph(MessagesState).add_node(say).add_edge(START, "say")
"""
PROJECT = {
    "dependencies": ["."],
    "graphs": {"My agent": {"path": "./src/chatty/graph.py:make", "description": "Counts."}},
    "env": ".env",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_init_writes_a_role_for_each_graph(tmp_path, encoding):
    (tmp_path / "langgraph.json").write_text(json.dumps(PROJECT | {"auth": {"a": 1}}), encoding)
    [written] = starter.write(tmp_path)
    assert tomllib.loads(written.read_text())["agents"]["My_agent"]["options"] == {
        "graph": "My agent"
    }
    assert "covey chat My_agent" in (steps := starter.next_steps(tmp_path)) and "`auth`" in steps


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"graphs": {}}', '{"graphs": {"a b": "", "a_b": ""}}']
)
def test_a_bad_file_is_refused_and_nothing_is_written(tmp_path, text):
    (tmp_path / "langgraph.json").write_text(text)
    with pytest.raises(ConfigError):
        starter.write(tmp_path)
    assert not (tmp_path / "fleet.toml").exists()


@pytest.mark.long
async def test_the_fleet_file_serves_the_project_across_a_restart(tmp_path):
    (package := tmp_path / "src/chatty").mkdir(parents=True)
    for name, text in {"__init__": "", "graph": GRAPH, "words": "COUNT = 'count'"}.items():
        (package / f"{name}.py").write_text(text)
    (tmp_path / ".env").write_text("GREETING=hello\n")
    (tmp_path / "langgraph.json").write_text(json.dumps(PROJECT))
    [file] = starter.write(tmp_path)
    for count in (1, 3):
        async with launch(file) as fleet:
            reply = await fleet.call("My_agent", "ask", Ask("Hi", "t"), returns=Reply)
            assert reply.text == f"hello count {count}"
