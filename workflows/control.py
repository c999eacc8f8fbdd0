"""The values with which nodes steer a run."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct

from covey.protocol import CoveyError, RemoteError
from covey.workflows.errors import InvalidGraph

START = "__start__"
"""The source of the edges that a run begins with."""
END = "__end__"
"""The target of an edge after which nothing more runs."""
EDIT = "__edit__"  # the writer of an update that comes from outside the graph
INTERRUPT = "__interrupt__"

RunnableConfig = dict[str, Any]
"""A run's config. See `CompiledStateGraph.ainvoke`."""
StreamWriter = Callable[[Any], None]
"""A function that sends its argument to the `custom` stream."""

Destination = TypeVar("Destination")


class Send(Struct, frozen=True):
    """Runs `node` in the next step with `arg` in place of the state."""

    node: str
    arg: Any


class Command(
    Struct,
    Generic[Destination],
    frozen=True,
    kw_only=True,
    omit_defaults=True,
    tag_field="__covey__",
    tag="Command",
):
    """As a node's result, updates the state and routes. As a run's input, resumes a thread.

    Attributes:
        update: The fields to write.
        goto: The node names or `Send`s to run next.
        resume: The answer to the open pause, or a dict of answers by pause id.
        graph: `Command.PARENT` applies the command to the enclosing graph.
    """

    PARENT: ClassVar[str] = "__parent__"

    update: Any = None
    goto: str | Send | Sequence[str | Send] = ()
    resume: Any = None
    graph: str | None = None


class Interrupt(Struct, frozen=True, omit_defaults=True):
    """An open pause: what `interrupt()` was given, and the id by which to answer it."""

    value: Any
    id: str
    choices: list[Any] | None = None  # the only answers it takes, if `response_schema` lists them


class NodeError(Struct, frozen=True):
    """What the target of an error edge receives: the `node` that failed, and its `error`."""

    node: str
    error: BaseException


class Recovery(Struct, frozen=True):
    """Runs `node` in the next step because another failed."""

    node: str
    cause: NodeError


# One unit of a step. A bare name runs that node on the state.
Task = str | Send | Recovery


def node_of(task: Task) -> str:
    return task if isinstance(task, str) else task.node


_PROGRAM_ERRORS = (
    ArithmeticError,
    CoveyError,
    ImportError,
    LookupError,
    NameError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


def is_transient(error: Exception) -> bool:
    """Whether a retry could help. It cannot if the error points to a bug in the program."""
    if isinstance(error, RemoteError):
        return error.type_name not in ("KeyError", *(kind.__name__ for kind in _PROGRAM_ERRORS))
    return isinstance(error, ConnectionError | TimeoutError) or not isinstance(
        error, _PROGRAM_ERRORS
    )


@dataclass(frozen=True)
class RetryPolicy:
    """When to retry a failed node or task, with exponential backoff.

    Args:
        initial_interval: The seconds to wait after the first failure.
        backoff_factor: What each further wait is multiplied by.
        max_interval: The longest wait in seconds, before jitter.
        max_attempts: The number of attempts, including the first.
        jitter: Whether each wait is lengthened at random by up to half.
        retry_on: The exception types to retry, or a predicate. By default, errors that suggest a
            bug, such as TypeError, are not retried.

    Raises:
        InvalidGraph: `max_attempts` is below 1.
    """

    initial_interval: float = 0.5
    backoff_factor: float = 2.0
    max_interval: float = 128.0
    max_attempts: int = 3
    jitter: bool = True
    retry_on: type[Exception] | Sequence[type[Exception]] | Callable[[Exception], bool] = (
        is_transient
    )

    def __post_init__(self) -> None:
        if self.max_attempts < 1:
            raise InvalidGraph(f"max_attempts is {self.max_attempts}. Use 1 or more.")

    def covers(self, error: Exception) -> bool:
        """Return whether `retry_on` matches `error`."""
        if isinstance(self.retry_on, type):
            return isinstance(error, self.retry_on)
        if isinstance(self.retry_on, Sequence):
            return isinstance(error, tuple(self.retry_on))
        return self.retry_on(error)

    def delay(self, attempt: int) -> float:
        """Seconds to wait after failed attempt number `attempt`."""
        growth = self.backoff_factor ** min(attempt - 1, 64)
        wait = min(self.max_interval, self.initial_interval * growth)
        return wait * random.uniform(1, 1.5) if self.jitter else wait
