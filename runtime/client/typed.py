"""What a type checker sees of the methods that reach a handler. None of this runs.

Each takes a role and a method by name, or the handler itself, whose types are then checked. Python
cannot be generic over what wraps a result, so the async and blocking forms are each written out.
mypy needs one overload for `async def` handlers and another for plain ones.
"""

from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
)
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar, Unpack, overload

from covey.protocol import CoveyError
from covey.runtime.calls.gathered import Gathered
from covey.runtime.client.blocking_tasks import BlockingTask
from covey.runtime.durable.handles import Task
from covey.runtime.durable.records import OptionsGiven


class ContextLike(Protocol):
    """Stands for `Context`, which is in a higher layer."""

    def delete_actor(self) -> None: ...


C = TypeVar("C", bound=ContextLike)
P = TypeVar("P")
R = TypeVar("R")
T = TypeVar("T")

# A handler with a payload, and one without.
Takes: TypeAlias = Callable[[P], R] | Callable[[P, Any], R] | Callable[[Any, P], R]
Bare: TypeAlias = Callable[[], R] | Callable[[C], R]
Items: TypeAlias = Iterable[T] | AsyncIterable[T]
Later: TypeAlias = Coroutine[Any, Any, T]


def typed_as(signature: Callable[[], T]) -> Callable[[Any], T]:
    """Leave a method as it is, and have type checkers read it as `signature`."""
    return lambda method: method


class CallOptions(TypedDict, total=False):
    timeout: float | None
    key: str | None
    idempotency_key: str


class MapOptions(TypedDict, total=False):
    timeout: float | None
    limit: int | None


class GatherOptions(TypedDict, total=False):
    timeout: float | None
    reduce: str


class SubmitOptions(OptionsGiven, total=False):
    id: str | None


class Calling(Protocol):
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payload: Any = None,
        *,
        returns: type[R],
        **options: Unpack[CallOptions],
    ) -> Later[R]: ...
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payload: Any = None,
        *,
        returns: Any = ...,
        **options: Unpack[CallOptions],
    ) -> Later[Any]: ...
    @overload
    def __call__(
        self, handler: Takes[P, Awaitable[R]], /, payload: P, **options: Unpack[CallOptions]
    ) -> Later[R]: ...
    @overload
    def __call__(
        self, handler: Takes[P, R], /, payload: P, **options: Unpack[CallOptions]
    ) -> Later[R]: ...
    @overload
    def __call__(
        self, handler: Bare[Awaitable[R], C], /, **options: Unpack[CallOptions]
    ) -> Later[R]: ...
    @overload
    def __call__(self, handler: Bare[R, C], /, **options: Unpack[CallOptions]) -> Later[R]: ...


class BlockingCalling(Protocol):
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payload: Any = None,
        *,
        returns: type[R],
        **options: Unpack[CallOptions],
    ) -> R: ...
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payload: Any = None,
        *,
        returns: Any = ...,
        **options: Unpack[CallOptions],
    ) -> Any: ...
    @overload
    def __call__(
        self, handler: Takes[P, Awaitable[R]], /, payload: P, **options: Unpack[CallOptions]
    ) -> R: ...
    @overload
    def __call__(
        self, handler: Takes[P, R], /, payload: P, **options: Unpack[CallOptions]
    ) -> R: ...
    @overload
    def __call__(self, handler: Bare[Awaitable[R], C], /, **options: Unpack[CallOptions]) -> R: ...
    @overload
    def __call__(self, handler: Bare[R, C], /, **options: Unpack[CallOptions]) -> R: ...


class Streaming(Protocol):
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payload: Any = None,
        *,
        returns: type[R],
        **options: Unpack[CallOptions],
    ) -> AsyncGenerator[R, None]: ...
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payload: Any = None,
        *,
        returns: Any = ...,
        **options: Unpack[CallOptions],
    ) -> AsyncGenerator[Any, None]: ...
    @overload
    def __call__(
        self, handler: Takes[P, Items[R]], /, payload: P, **options: Unpack[CallOptions]
    ) -> AsyncGenerator[R, None]: ...
    @overload
    def __call__(
        self, handler: Bare[Items[R], C], /, **options: Unpack[CallOptions]
    ) -> AsyncGenerator[R, None]: ...


class BlockingStreaming(Protocol):
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payload: Any = None,
        *,
        returns: type[R],
        **options: Unpack[CallOptions],
    ) -> Iterator[R]: ...
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payload: Any = None,
        *,
        returns: Any = ...,
        **options: Unpack[CallOptions],
    ) -> Iterator[Any]: ...
    @overload
    def __call__(
        self, handler: Takes[P, Items[R]], /, payload: P, **options: Unpack[CallOptions]
    ) -> Iterator[R]: ...
    @overload
    def __call__(
        self, handler: Bare[Items[R], C], /, **options: Unpack[CallOptions]
    ) -> Iterator[R]: ...


class MappingOver(Protocol):
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payloads: Items[Any],
        *,
        returns: type[R],
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapOptions],
    ) -> AsyncGenerator[R, None]: ...
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payloads: Items[Any],
        *,
        returns: Any = ...,
        return_exceptions: bool = False,
        **options: Unpack[MapOptions],
    ) -> AsyncGenerator[Any, None]: ...
    @overload
    def __call__(
        self,
        handler: Takes[P, Awaitable[R]],
        /,
        payloads: Items[P],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapOptions],
    ) -> AsyncGenerator[R, None]: ...
    @overload
    def __call__(
        self,
        handler: Takes[P, R],
        /,
        payloads: Items[P],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapOptions],
    ) -> AsyncGenerator[R, None]: ...
    @overload
    def __call__(
        self,
        handler: Takes[P, Awaitable[R]],
        /,
        payloads: Items[P],
        *,
        return_exceptions: bool,
        **options: Unpack[MapOptions],
    ) -> AsyncGenerator[R | CoveyError, None]: ...
    @overload
    def __call__(
        self,
        handler: Takes[P, R],
        /,
        payloads: Items[P],
        *,
        return_exceptions: bool,
        **options: Unpack[MapOptions],
    ) -> AsyncGenerator[R | CoveyError, None]: ...


class BlockingMappingOver(Protocol):
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payloads: Iterable[Any],
        *,
        returns: type[R],
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapOptions],
    ) -> Iterator[R]: ...
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payloads: Iterable[Any],
        *,
        returns: Any = ...,
        return_exceptions: bool = False,
        **options: Unpack[MapOptions],
    ) -> Iterator[Any]: ...
    @overload
    def __call__(
        self,
        handler: Takes[P, Awaitable[R]],
        /,
        payloads: Iterable[P],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapOptions],
    ) -> Iterator[R]: ...
    @overload
    def __call__(
        self,
        handler: Takes[P, R],
        /,
        payloads: Iterable[P],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapOptions],
    ) -> Iterator[R]: ...
    @overload
    def __call__(
        self,
        handler: Takes[P, Awaitable[R]],
        /,
        payloads: Iterable[P],
        *,
        return_exceptions: bool,
        **options: Unpack[MapOptions],
    ) -> Iterator[R | CoveyError]: ...
    @overload
    def __call__(
        self,
        handler: Takes[P, R],
        /,
        payloads: Iterable[P],
        *,
        return_exceptions: bool,
        **options: Unpack[MapOptions],
    ) -> Iterator[R | CoveyError]: ...


class Gathering(Protocol):
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payload: Any = None,
        *,
        returns: type[R],
        **options: Unpack[GatherOptions],
    ) -> Later[Gathered[R]]: ...
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payload: Any = None,
        *,
        returns: Any = ...,
        **options: Unpack[GatherOptions],
    ) -> Later[Gathered[Any]]: ...
    @overload
    def __call__(
        self, handler: Takes[P, Awaitable[R]], /, payload: P, **options: Unpack[GatherOptions]
    ) -> Later[Gathered[R]]: ...
    @overload
    def __call__(
        self, handler: Takes[P, R], /, payload: P, **options: Unpack[GatherOptions]
    ) -> Later[Gathered[R]]: ...
    @overload
    def __call__(
        self, handler: Bare[Awaitable[R], C], /, **options: Unpack[GatherOptions]
    ) -> Later[Gathered[R]]: ...
    @overload
    def __call__(
        self, handler: Bare[R, C], /, **options: Unpack[GatherOptions]
    ) -> Later[Gathered[R]]: ...


class BlockingGathering(Protocol):
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payload: Any = None,
        *,
        returns: type[R],
        **options: Unpack[GatherOptions],
    ) -> Gathered[R]: ...
    @overload
    def __call__(
        self,
        target: str,
        method: str,
        payload: Any = None,
        *,
        returns: Any = ...,
        **options: Unpack[GatherOptions],
    ) -> Gathered[Any]: ...
    @overload
    def __call__(
        self, handler: Takes[P, Awaitable[R]], /, payload: P, **options: Unpack[GatherOptions]
    ) -> Gathered[R]: ...
    @overload
    def __call__(
        self, handler: Takes[P, R], /, payload: P, **options: Unpack[GatherOptions]
    ) -> Gathered[R]: ...
    @overload
    def __call__(
        self, handler: Bare[Awaitable[R], C], /, **options: Unpack[GatherOptions]
    ) -> Gathered[R]: ...
    @overload
    def __call__(self, handler: Bare[R, C], /, **options: Unpack[GatherOptions]) -> Gathered[R]: ...


class Submitting(Protocol):
    @overload
    def __call__(
        self,
        role: str,
        method: str,
        payload: Any = None,
        *,
        returns: type[R],
        **options: Unpack[SubmitOptions],
    ) -> Later[Task[R]]: ...
    @overload
    def __call__(
        self,
        role: str,
        method: str,
        payload: Any = None,
        *,
        returns: Any = ...,
        **options: Unpack[SubmitOptions],
    ) -> Later[Task[Any]]: ...
    @overload
    def __call__(
        self, handler: Takes[P, Awaitable[R]], /, payload: P, **options: Unpack[SubmitOptions]
    ) -> Later[Task[R]]: ...
    @overload
    def __call__(
        self, handler: Takes[P, R], /, payload: P, **options: Unpack[SubmitOptions]
    ) -> Later[Task[R]]: ...
    @overload
    def __call__(
        self, handler: Bare[Awaitable[R], C], /, **options: Unpack[SubmitOptions]
    ) -> Later[Task[R]]: ...
    @overload
    def __call__(
        self, handler: Bare[R, C], /, **options: Unpack[SubmitOptions]
    ) -> Later[Task[R]]: ...


class BlockingSubmitting(Protocol):
    @overload
    def __call__(
        self,
        role: str,
        method: str,
        payload: Any = None,
        *,
        returns: type[R],
        **options: Unpack[SubmitOptions],
    ) -> BlockingTask[R]: ...
    @overload
    def __call__(
        self,
        role: str,
        method: str,
        payload: Any = None,
        *,
        returns: Any = ...,
        **options: Unpack[SubmitOptions],
    ) -> BlockingTask[Any]: ...
    @overload
    def __call__(
        self, handler: Takes[P, Awaitable[R]], /, payload: P, **options: Unpack[SubmitOptions]
    ) -> BlockingTask[R]: ...
    @overload
    def __call__(
        self, handler: Takes[P, R], /, payload: P, **options: Unpack[SubmitOptions]
    ) -> BlockingTask[R]: ...
    @overload
    def __call__(
        self, handler: Bare[Awaitable[R], C], /, **options: Unpack[SubmitOptions]
    ) -> BlockingTask[R]: ...
    @overload
    def __call__(
        self, handler: Bare[R, C], /, **options: Unpack[SubmitOptions]
    ) -> BlockingTask[R]: ...
