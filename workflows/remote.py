"""Nodes and tasks that run on a fleet role."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import msgspec

from covey.runtime.core.bridge import on
from covey.workflows.control import Command
from covey.workflows.engine.runtime import Runtime, get_runtime, only_waiting
from covey.workflows.errors import InvalidUpdateError
from covey.workflows.graph.schema import StateField, convert_update


def from_json(plain: Any, convert: Callable[[Any], Any]) -> Any:
    """An update or a Command that came over the bus. `convert` gives an update its types."""
    if isinstance(plain, dict) and "__covey__" in plain:
        try:
            command = msgspec.convert(plain, Command[Any])
        except msgspec.ValidationError as error:
            raise InvalidUpdateError(f"This is not a valid Command: {error}.") from None
        return msgspec.structs.replace(command, update=from_json(command.update, convert))
    return None if plain is None else convert(plain)


@dataclass(frozen=True)
class Remote:
    """A role's handler, to use in place of a function.

    As a node it is sent the state, and returns an update or a Command. As a DAG task it is sent its
    one input or, if `takes` maps names to types, an object with those names.

    Args:
        role: The role to call.
        method: The handler's name.
        takes: The type of what is sent.
        returns: The type of the answer.
        timeout: The limit on each call, in seconds.
    """

    role: str
    method: str
    _: KW_ONLY
    takes: Any = Any
    returns: Any = Any
    timeout: float | None = None

    async def _call(self, payload: Any, returns: Any) -> Any:
        runtime: Runtime[Any] = get_runtime()
        fleet = runtime.fleet
        call = fleet.call(
            self.role,
            self.method,
            payload,
            returns=returns,
            idempotency_key=runtime.idempotency_key,
            timeout=self.timeout,
        )
        async with only_waiting():
            return await on(fleet.loop, call)

    @property
    def name(self) -> str:
        """The default name of the node, which is the handler's."""
        return self.method

    def as_node(self, fields: Mapping[str, StateField]) -> Callable[[Any], Awaitable[Any]]:
        """Return a node function that converts the handler's update to the types of `fields`."""

        async def node(state: Any) -> Any:
            return from_json(await self._call(state, Any), partial(convert_update, fields))

        node.__annotations__ = {"state": self.takes, "return": self.returns}
        return node

    def as_task(self) -> Callable[..., Awaitable[Any]]:
        """Return a DAG task function whose signature follows `takes` and `returns`."""
        named = isinstance(self.takes, Mapping)
        types = dict(self.takes) if named else {"payload": self.takes}

        async def task(**arguments: Any) -> Any:
            return await self._call(arguments if named else arguments["payload"], self.returns)

        task.__annotations__ = {**types, "return": self.returns}
        parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in types]
        task.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return task
