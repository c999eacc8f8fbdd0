"""State graphs, task DAGs and vertex programs, all resumable. Importing this loads no bus."""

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
    interrupt,
    task,
)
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
    RunCancelled,
    RunFailed,
    Superseded,
    TaskFailed,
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

MemorySaver = InMemorySaver

__all__ = [
    "END",
    "REMOVE_ALL_MESSAGES",
    "START",
    "Command",
    "CompiledStateGraph",
    "ConflictingWrites",
    "CycleError",
    "Dag",
    "GraphInterrupt",
    "GraphMismatch",
    "GraphRecursionError",
    "InMemorySaver",
    "Interrupt",
    "InvalidAnswer",
    "InvalidGraph",
    "InvalidUpdateError",
    "InvalidValue",
    "MemorySaver",
    "Message",
    "MessagesState",
    "NodeError",
    "NodeTimeoutError",
    "Remote",
    "RemoveMessage",
    "RetryPolicy",
    "RunCancelled",
    "RunFailed",
    "RunnableConfig",
    "Runtime",
    "Send",
    "StateGraph",
    "StateSnapshot",
    "StreamWriter",
    "Superseded",
    "TaskFailed",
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
    "spawn",
    "task",
]
