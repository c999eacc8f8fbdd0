"""What can go wrong in a workflow."""

from collections.abc import Mapping, Sequence

from covey.protocol import CoveyError
from covey.protocol.tracebacks import message_of

_BY_ID = "Command(resume={id: answer})"


class WorkflowError(CoveyError):
    """The base of every workflow error."""


class InvalidGraph(WorkflowError, ValueError):
    """A graph, or the way it is being run, is put together wrongly."""


class CycleError(InvalidGraph):
    """An edge would close a cycle in a DAG. `cycle` lists the tasks on it."""

    def __init__(self, cycle: Sequence[str]) -> None:
        self.cycle = list(cycle)
        shown = cycle if len(cycle) <= 40 else [*cycle[:20], "…", *cycle[-20:]]
        super().__init__(
            f"This edge would close the cycle {' -> '.join(shown)}. "
            "Leave it out, or use a StateGraph, which may loop."
        )


class InvalidUpdateError(WorkflowError):
    """An input, or what a node returned, cannot be applied to the state."""


class ConflictingWrites(InvalidUpdateError):
    """The `nodes` `first` and `second` wrote the field `key` in one step. It has no reducer."""

    def __init__(self, key: str, first: str, second: str) -> None:
        self.key, self.nodes = key, (first, second)
        super().__init__(
            f"{first!r} and {second!r} both wrote {key!r} in one step. "
            "Give it a reducer, as in Annotated[list, operator.add], or write it from one node."
        )


class InvalidValue(WorkflowError, ValueError):
    """A value cannot be checkpointed, or read back, as its declared type."""


class GraphRecursionError(WorkflowError, RecursionError):
    """A run reached its `limit` of steps. `pending` names the nodes that were due."""

    def __init__(self, limit: int, pending: Sequence[str]) -> None:
        self.limit, self.pending = limit, list(pending)
        super().__init__(
            f"The run reached its limit of {limit:,} steps (next: {', '.join(pending) or 'END'}). "
            "Look for a loop that never ends, or raise `recursion_limit` in the config."
        )


class NodeTimeoutError(WorkflowError, TimeoutError):
    """An attempt at `node` ran for longer than its `timeout`, in seconds."""

    def __init__(self, node: str, timeout: float) -> None:
        self.node, self.timeout = node, timeout
        super().__init__(f"{node!r} ran for more than {timeout:g} s. Raise its `timeout`.")


class PauseTimeout(WorkflowError):
    """No answer to an `interrupt`, or no signal for a `wait_for`, came within its `timeout`."""


class GraphMismatch(WorkflowError):
    """The stored thread `thread_id` does not fit this graph, for the reason in `problem`."""

    def __init__(self, thread_id: str, problem: str) -> None:
        self.thread_id, self.problem = thread_id, problem
        super().__init__(
            f"Thread {thread_id!r} does not fit this graph: {problem} The thread is unchanged. "
            "Run it on the graph that wrote it, or start another thread."
        )


class InvalidAnswer(WorkflowError):
    """An answer fits no open pause, as `problem` says. `pauses` holds the open ones' ids."""

    def __init__(self, problem: str, pauses: Sequence[str]) -> None:
        self.pauses = list(pauses)
        remedy = "No question is open."
        if len(pauses) > 1:
            remedy = f"Open pauses: {', '.join(pauses)}. Answer by id: {_BY_ID}."
        elif pauses:
            remedy = f"Pause {pauses[0]} still waits for its answer."
        super().__init__(f"{problem} {remedy}")

    @classmethod
    def restated(cls, message: str, pauses: Sequence[str]) -> "InvalidAnswer":
        """The error that another process raised with `message`, given the open `pauses`."""
        error = cls("", pauses)
        error.args = (message,)
        return error


class UnknownThread(WorkflowError, LookupError):
    """There is no such thread, run or checkpoint."""


class ThreadTaken(WorkflowError):
    """The thread belongs to another role or owner."""


class RunCancelled(WorkflowError):
    """The run on `thread_id` was cancelled. Its stored work can be resumed."""

    def __init__(self, thread_id: str) -> None:
        self.thread_id = thread_id
        super().__init__(f"The run on thread {thread_id!r} was cancelled. Resume it to go on.")


class Superseded(WorkflowError):
    """Another process took over or deleted `thread_id`, so this run may no longer write to it."""

    def __init__(self, thread_id: str) -> None:
        self.thread_id = thread_id
        super().__init__(
            f"Thread {thread_id!r} was taken over by another driver, or deleted, so this one "
            "stopped. Read the thread's state to see where it stands."
        )


class RunFailed(WorkflowError):
    """The `type_name` and `message` of an exception from another process, or before a restart."""

    def __init__(self, type_name: str, message: str) -> None:
        self.type_name, self.message = type_name, message
        super().__init__(f"{type_name}: {message}")


class TaskFailed(WorkflowError):
    """A DAG's task raised `error`. `outputs` holds what the finished tasks gave."""

    def __init__(self, task: str, error: BaseException, outputs: Mapping[str, object]) -> None:
        self.task, self.error, self.outputs = task, error, outputs
        super().__init__(f"Task {task!r} raised {type(error).__name__}: {message_of(error)}")


class Unwinding(BaseException):
    """Ends a node early with no fault. Like a cancellation, it passes `except Exception`."""


class HandOver(Unwinding):
    """Stops a served run between two steps, so that another replica can go on with it."""


class GraphInterrupt(Unwinding):
    """Unwinds a node that paused."""
