"""Runs, tools and the communication graph as facts, in layers beside knowledge.

run:R  includes  task:T        agent:A  ran  task:T        task:T  used  tool:ROLE.METHOD
task:T  produced  "S relation O"        "S relation O"  about  S, O
agent:A  plays  role:ROLE      agent:A  talks_to  agent:B  role:ROLE  offers  tool:ROLE.METHOD
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from covey.agents.memory.facts import Change, Entity, Fact, Match, statement
from covey.agents.memory.graph import FactGraph
from covey.runtime import Fleet

RUNS, TOOLS, FLEET = "runs", "tools", "fleet"


class Work(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A task: who ran it, in which run, with which tools (each as "role.method")."""

    task: str
    agent: str = ""
    run: str = ""
    tools: Sequence[str] = ()


def with_origin(change: Change, work: Work) -> Change:
    """The change, and the record that `work` made it."""
    task = f"task:{work.task}"
    entities = [Entity(f"tool:{tool}", layer=TOOLS) for tool in work.tools]
    records = [(task, "used", tool.name) for tool in entities]
    if work.agent:
        entities.append(Entity(f"agent:{work.agent}", layer=FLEET))
        records.append((f"agent:{work.agent}", "ran", task))
    if work.run:
        records.append((f"run:{work.run}", "includes", task))
    for fact in change.facts:
        node = statement(fact.subject, fact.relation, fact.object)
        records += [(task, "produced", node), (node, "about", fact.subject)]
        records.append((node, "about", fact.object))
    facts = [*change.facts, *(Fact(*record, layer=RUNS) for record in records)]
    return Change(facts, [*change.entities, *entities], change.relations, change.forget)


def fleet_change(fleet: Fleet, graph: FactGraph) -> Change:
    """What brings the recorded agents, routes and tools up to date. Empty if they are."""
    now = dict(_fleet_facts(fleet))
    recorded = set[tuple[str, str, str]]()
    for relation in ("plays", "talks_to", "offers"):
        for edge in map(graph.edge, graph.holding(relation)):
            if edge.layer in (FLEET, TOOLS) and edge.subject.startswith(("agent:", "role:")):
                recorded.add((edge.subject, edge.relation, edge.object))
    return Change(
        [Fact(*triple, layer=layer) for triple, layer in now.items() if triple not in recorded],
        forget=[Match(*triple) for triple in sorted(recorded - now.keys())],
    )


def _fleet_facts(fleet: Fleet) -> Iterator[tuple[tuple[str, str, str], str]]:
    ready = {member.id: member for member in fleet.members() if member.state == "ready"}
    for id, member in ready.items():
        yield (f"agent:{id}", "plays", f"role:{member.role}"), FLEET
        for method in member.methods:
            yield (f"role:{member.role}", "offers", f"tool:{member.role}.{method}"), TOOLS
        for other in fleet.routes.neighbours(id):
            if id < other and other in ready:
                yield (f"agent:{id}", "talks_to", f"agent:{other}"), FLEET
