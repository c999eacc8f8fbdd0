"""`@task`: calls inside a node whose results are stored, so that a rerun does not repeat them."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar, overload

from covey.workflows.codec import Codec
from covey.workflows.engine.futures import TaskFuture
from covey.workflows.engine.runtime import get_runtime
from covey.workflows.graph.nodes import Action, Retry, Timeout, name_of

T = TypeVar("T")
P = ParamSpec("P")


class Durable(Generic[P, T]):
    """A function whose calls, inside a node, are each checkpointed. See `task`."""

    def __init__(self, action: Action, returns: Any, key: Callable[..., str] | None) -> None:
        self._action, self._key = action, key
        self._codec = Codec(f"The result of {action.name!r}", returns or action.returns)
        action.extras = {}  # No `config` or `runtime` argument is injected into a task.
        wraps(action.function, updated=())(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> TaskFuture[T]:
        key = self._key(*args, **kwargs) if self._key else None
        return get_runtime().start(key, self._action, self._codec, args, kwargs)


@overload
def task(function: Callable[P, Awaitable[T]], /, **options: Any) -> Durable[P, T]: ...
@overload
def task(function: Callable[P, T], /, **options: Any) -> Durable[P, T]: ...
@overload
def task(**options: Any) -> Callable[[Callable[P, Any]], Durable[P, Any]]: ...
def task(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    key: Callable[..., str] | None = None,
    returns: Any = None,
    retry_policy: Retry = None,
    timeout: Timeout = None,
) -> Any:
    """Make a function durable: when its node runs again, finished calls return stored results.

    A call returns a future, and raises WorkflowError outside a node.

    Args:
        function: The function, plain or async.
        name: The name by which calls are matched, with their order. The default is the function's.
        key: A function of the arguments that identifies a call, for when the order can vary.
        returns: The type of the stored result. The default is the return annotation.
        retry_policy: One policy or several. The first that covers an error applies.
        timeout: The limit on each attempt, in seconds or as a timedelta.
    """

    def decorate(function: Callable[..., Any]) -> Durable[Any, Any]:
        action = Action(name or name_of(function), function, retry_policy, timeout)
        return Durable(action, returns, key)

    return decorate if function is None else decorate(function)
