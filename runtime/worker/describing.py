"""Describes a role's handlers, for `Fleet.describe`."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import (
    Any,
    get_args,
)

from covey.protocol.annotations import hints_of, layers_of
from covey.protocol.signatures import Signature, json_schema, shape_of
from covey.runtime.core.job import HandlerSpec


def signatures_of(handlers: Mapping[str, HandlerSpec]) -> dict[str, Signature]:
    """The signatures of an agent's methods. Topic listeners and reducers are left out."""
    return {name: _signature(handler) for name, handler in handlers.items() if ":" not in name}


def _signature(handler: HandlerSpec) -> Signature:
    """For a generator, `returns` describes one chunk."""
    takes, returns = handler.payload_type, handler.hints.get("return", Any)
    if handler.streams:
        returns = next(iter(get_args(returns)), Any)
    described = next(f for f in layers_of(handler.function) if not isinstance(f, partial))
    doc, gives = inspect.getdoc(described) or "", shape_of(returns)
    if takes is None:
        return Signature(doc, None, {}, gives, None, json_schema(returns))
    schema = json_schema(takes)
    required = schema.get("required", ()) if isinstance(takes, type) else ()
    hints = hints_of(takes) if required else {}
    fields = {name: shape_of(hints.get(name, Any)) for name in required}
    return Signature(doc, shape_of(takes), fields, gives, schema, json_schema(returns))
