"""A compiled LangGraph graph as a role."""

import copy
from functools import partial
from typing import Any

from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore

from covey.agents.chat.serving import Conversing
from covey.runtime import Agent, Context, Fleet
from covey.runtime.durable.keyed import WorkTurn
from covey.workflows.engine.options import RunOptions, merged
from covey.workflows.engine.slot import Slot
from covey.workflows.errors import InvalidGraph
from covey.workflows.fleet.accepting import RunHandle, RunRequest, accept
from covey.workflows.fleet.misfits import thread_misfits
from covey.workflows.fleet.serving import RunServer, serve
from covey.workflows.graph.drawing import Drawing, DrawnEdge
from covey.workflows.graph.schema import ROOT
from covey.workflows.langgraph.checkpointer import Checkpointer
from covey.workflows.langgraph.driving import HostedRun, check_due_nodes
from covey.workflows.langgraph.mirror import AnyGraph
from covey.workflows.langgraph.store import Store
from covey.workflows.log.journal import Journal


class HostServer(RunServer):
    """Serves one of LangGraph's graphs."""

    def __init__(self, graph: AnyGraph, fleet: Fleet, role: str, ttl: float | None) -> None:
        super().__init__(fleet, role, ttl)
        self._graph, self._checkpointer = copy.copy(graph), Checkpointer(fleet)

    async def share_store(self, settings: dict[str, Any]) -> None:
        """A store in memory would be one replica's alone, so its items move to the fleet's."""
        own: BaseStore | None = self._graph.store
        if own is not None and type(own) is not InMemoryStore:
            return
        index: dict[str, Any] = (
            {"index": own.index_config} if isinstance(own, InMemoryStore) else {}
        )
        self._graph.store = shared = Store(self.fleet, **index | settings)
        for item in await own.asearch((), limit=2**31) if own else ():
            if not await shared.aget(item.namespace, item.key):
                await shared.aput(item.namespace, item.key, item.value)

    async def start(self, request: RunRequest, default_id: str) -> RunHandle:
        RunOptions(merged(request.config, {"configurable": {}})).check()
        return await accept(self.saver, self.role, request, default_id, role_ttl=self.saver.ttl)

    async def execute(self, turn: WorkTurn, journal: Journal, slot: Slot) -> None:
        await HostedRun(self._graph, self._checkpointer, turn, journal).drive()

    def pick(self, values: dict[str, Any]) -> Any:
        if isinstance(wanted := self._graph.output_channels, str):
            return values.get(ROOT, values.get(wanted))
        return {key: values[key] for key in wanted if key in values}


def _draw(graph: AnyGraph) -> Drawing:
    drawn = graph.get_graph()
    edges = [DrawnEdge(e.source, e.target, str(e.data or ""), e.conditional) for e in drawn.edges]
    return Drawing(list(drawn.nodes), edges)


def host(
    graph: AnyGraph,
    role: str,
    *,
    description: str = "",
    ttl: float | None = None,
    store: dict[str, Any] | None = None,
) -> Agent:
    """Return an agent that serves a compiled LangGraph graph, as `as_agent` serves covey's own.

    Its threads are stored in JetStream, whatever the graph's checkpointer is. If its state has
    `messages`, it is a chat role too.

    Args:
        graph: What `compile`, `create_agent` or `@entrypoint` gave. It is not changed.
        role: The role's name.
        description: What it does, for a supervisor to choose by.
        ttl: The seconds after which an idle thread expires. None keeps threads.
        store: The `name`, `index` and `ttl` of the `Store` that the graph is given, unless it
            has a durable store of its own.

    Raises:
        InvalidGraph: `graph` is not a compiled LangGraph graph, or it encrypts its checkpoints.
    """
    if not isinstance(graph, Pregel):
        remedy = "Call its `as_agent`." if hasattr(graph, "as_agent") else "Pass `graph.compile()`."
        raise InvalidGraph(f"{graph!r:.80} is not a compiled LangGraph graph. {remedy}")
    if isinstance(getattr(graph.checkpointer, "serde", None), EncryptedSerializer):
        raise InvalidGraph(
            "This graph encrypts its checkpoints, but a hosted thread can be read by the fleet. "
            "Run it yourself with `Checkpointer(fleet, serde=...)`, or drop the serializer."
        )
    agent = serve(role, partial(HostServer, graph, ttl=ttl), partial(_draw, graph))
    agent.misfit_finders.append(partial(thread_misfits, partial(check_due_nodes, graph)))

    @agent.on_start
    async def share_store(ctx: Context) -> None:
        await ctx.state.workflow_server.share_store(store or {})

    if "messages" in graph.channels:
        return Conversing(role, agent, description or f"The {role} agent.")
    return agent
