"""The observer pattern, for whatever announces events."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, ParamSpec

P = ParamSpec("P")


class Listeners(Generic[P]):
    """Call it with a function to add that listener. Iterating is safe while others are added."""

    def __init__(self) -> None:
        self._listeners: dict[object, Callable[P, object]] = {}

    def __call__(self, listener: Callable[P, object]) -> Callable[[], object]:
        """Add a listener, and return the function that removes it."""
        self._listeners[key := object()] = listener
        return partial(self._listeners.pop, key, None)

    def __iter__(self) -> Iterator[Callable[P, object]]:
        return iter(self._listeners.copy().values())
