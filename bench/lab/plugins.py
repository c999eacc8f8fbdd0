"""Finds the workloads and topologies that users name as module:attribute."""

from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Any

from covey.protocol import ConfigError, suggest


def plug_in(name: str, what: str, built_in: Iterable[str]) -> Any:
    if ":" not in name:
        raise ConfigError(
            f"{name!r} is not a {what}. {suggest(name, built_in)} Yours is module:attribute."
        )
    try:
        return resolve_name(name)
    except Exception as error:
        raise ConfigError(
            f"The {what} {name!r} cannot be loaded: {error!r}. Name it as module:attribute, with "
            "the module in this folder or beside the experiment file."
        ) from error
