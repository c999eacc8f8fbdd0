"""A replica inside the caller's own process, with no launcher: for tests and experiments."""

import contextlib
import os
import socket
from collections.abc import AsyncIterator

from msgspec.structs import replace

from covey.protocol import Member
from covey.runtime.membership.joining import claim, open_node
from covey.runtime.membership.node import Node
from covey.runtime.observability.tracing import tracer_for
from covey.runtime.observability.vitals import Vitals
from covey.runtime.worker.agent import Agent
from covey.runtime.worker.worker import Worker


@contextlib.asynccontextmanager
async def embedded(
    agent: Agent, host: Node, *, concurrency: int, weight: float = 1.0
) -> AsyncIterator[Worker]:
    """Serve `agent` in the fleet that `host` is connected to."""
    draft = Member(
        id="",
        role=agent.role,
        state="starting",
        incarnation="",
        host=socket.gethostname(),
        pid=os.getpid(),
        launcher=host.me,
        concurrency=concurrency,
        weight=weight,
    )
    member = await claim(host.registry, draft, set())
    async with open_node(
        host.connection.access, host.subjects.fleet, member.id, tracer=tracer_for
    ) as node:
        worker = Worker(agent, node, replace(member, code_version="embedded"), Vitals)
        async with worker.serving():
            yield worker
        if node.services.failure.done():
            raise node.services.failure.result()
