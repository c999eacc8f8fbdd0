"""State graphs, task DAGs and vertex programs, all resumable. Importing this loads no bus."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from covey.workflows.builder import StateGraph
from covey.workflows.compiled import CompiledStateGraph
from covey.workflows.control import (
    END,
    START,
    Command,
    Interrupt,
    NodeError,
    RetryPolicy,
    RunnableConfig,
    Send,
    StreamWriter,
)
from covey.workflows.dag.builder import Dag
from covey.workflows.dag.runner import spawn
from covey.workflows.engine.runtime import (
    Runtime,
    get_config,
    get_runtime,
    get_stream_writer,
    in_run,
)
from covey.workflows.engine.tasks import task
from covey.workflows.engine.waits import interrupt, sleep, wait_for
from covey.workflows.errors import (
    ConflictingWrites,
    CycleError,
    GraphInterrupt,
    GraphMismatch,
    GraphRecursionError,
    InvalidAnswer,
    InvalidGraph,
    InvalidUpdateError,
    InvalidValue,
    NodeTimeoutError,
    PauseTimeout,
    RunCancelled,
    RunFailed,
    Superseded,
    TaskFailed,
    ThreadTaken,
    UnknownThread,
    WorkflowError,
)
from covey.workflows.log.savers import InMemorySaver
from covey.workflows.messages import (
    REMOVE_ALL_MESSAGES,
    Message,
    MessagesState,
    RemoveMessage,
    add_messages,
)
from covey.workflows.remote import Remote
from covey.workflows.snapshots import StateSnapshot
from covey.workflows.vertex.local import run_vertices
from covey.workflows.vertex.program import Vertex

if TYPE_CHECKING:
    from covey.workflows.fleet.events import Event
    from covey.workflows.fleet.runs import RunHandle, RunRequest, RunResult, Runs
    from covey.workflows.fleet.saver import JetStreamSaver
    from covey.workflows.fleet.vertices import run_vertices_on, vertex_agent

MemorySaver = InMemorySaver
"""Another name for `InMemorySaver`."""

# These load the bus, so each is imported when it is first used.
_ON_A_FLEET = {
    "Event": "events",
    "JetStreamSaver": "saver",
    "RunHandle": "runs",
    "RunRequest": "runs",
    "RunResult": "runs",
    "Runs": "runs",
    "run_vertices_on": "vertices",
    "vertex_agent": "vertices",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_A_FLEET:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.fleet.{_ON_A_FLEET[name]}"), name)


__all__ = [
    "END",
    "REMOVE_ALL_MESSAGES",
    "START",
    "Command",
    "CompiledStateGraph",
    "ConflictingWrites",
    "CycleError",
    "Dag",
    "Event",
    "GraphInterrupt",
    "GraphMismatch",
    "GraphRecursionError",
    "InMemorySaver",
    "Interrupt",
    "InvalidAnswer",
    "InvalidGraph",
    "InvalidUpdateError",
    "InvalidValue",
    "JetStreamSaver",
    "MemorySaver",
    "Message",
    "MessagesState",
    "NodeError",
    "NodeTimeoutError",
    "PauseTimeout",
    "Remote",
    "RemoveMessage",
    "RetryPolicy",
    "RunCancelled",
    "RunFailed",
    "RunHandle",
    "RunRequest",
    "RunResult",
    "RunnableConfig",
    "Runs",
    "Runtime",
    "Send",
    "StateGraph",
    "StateSnapshot",
    "StreamWriter",
    "Superseded",
    "TaskFailed",
    "ThreadTaken",
    "UnknownThread",
    "Vertex",
    "WorkflowError",
    "add_messages",
    "get_config",
    "get_runtime",
    "get_stream_writer",
    "in_run",
    "interrupt",
    "run_vertices",
    "run_vertices_on",
    "sleep",
    "spawn",
    "task",
    "vertex_agent",
    "wait_for",
]
