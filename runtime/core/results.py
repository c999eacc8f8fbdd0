"""The type variable of classes that hold a handler's result."""

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:  # A bare `Task` stays valid. Python has defaults only from 3.13.
    import typing_extensions

    Result = typing_extensions.TypeVar("Result", default=Any)
else:
    Result = TypeVar("Result")
