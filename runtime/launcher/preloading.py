"""What a template imports before it forks, and what its children must not have in common."""

import contextlib
import importlib
import itertools
import os
import pkgutil
import sys
import threading
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import msgspec
import psutil

from covey.protocol import ConfigError
from covey.protocol.tracebacks import users_traceback

# Importing these starts no thread, and opens no connection. Other libraries may, or may read
# settings that the users' code has yet to make, so they are shared only if `preload` names them.
_SHAREABLE = (
    "covey.agents.chat.",
    "covey.agents.llm.",
    "covey.protocol.",
    "covey.runtime.",
    "covey.workflows.",
    "anthropic.",
    "genai_prices.",
    "httpcore.",
    "httpx.",
    "openai.",
    "pydantic.",
    "pydantic_ai.",
)
_NOT_SHAREABLE = ("covey.workflows.langgraph.", "covey.runtime.testing.")

# The text of the users' modules as they were preloaded, which the disk may no longer hold.
preloaded_files: dict[str, bytes] = {}
_last_shared_module = ""


class Preload(msgspec.Struct):
    paths: list[bytes]
    modules: list[str]


def extend_import_path(paths: list[bytes]) -> None:
    """The first of `paths` is the fleet's folder, which comes before everything else."""
    folder, *others = map(os.fsdecode, paths)
    sys.path[:] = dict.fromkeys([folder, *sys.path, *others])


def shareable_libraries(own_files: Iterable[str]) -> list[str]:
    """The modules in this process that a template may import unasked."""
    own = set(own_files)
    return [
        name
        for name, module in modules_since_fork().items()
        if f"{name}.".startswith(_SHAREABLE)
        and not f"{name}.".startswith(_NOT_SHAREABLE)
        and getattr(module, "__file__", None) not in own
    ]


def import_libraries(names: Iterable[str]) -> None:
    """Import each "module" or "module:attribute", in a template that is about to fork."""
    global _last_shared_module
    for name in names:
        if name not in sys.modules:
            # If it matters, the child meets the same error, and reports it.
            with contextlib.suppress(Exception):
                pkgutil.resolve_name(name if ":" in name else f"{name}:")
    _last_shared_module = next(reversed(sys.modules))


def modules_since_fork() -> dict[str, ModuleType]:
    """Even looking at the others would copy their pages, since it counts a reference."""
    while True:
        with contextlib.suppress(RuntimeError, KeyError):  # Another thread may be importing.
            names = list(itertools.takewhile(_last_shared_module.__ne__, reversed(sys.modules)))
            return {name: sys.modules[name] for name in reversed(names)}


def preload(request: Preload) -> None:
    """Import the modules. Raises ConfigError if forks of this process would then be unsound."""
    extend_import_path(request.paths)
    for name in request.modules:
        connections = _connections()
        try:
            importlib.import_module(name)
        except BaseException as error:
            trace = users_traceback(error).rstrip()
            raise ConfigError(f"Preloading {name} failed. Mend this first:\n{trace}") from None
        remedy = "Take it out of `preload`, or do that in an `on_start` hook."
        if _has_threads():
            raise ConfigError(f"Importing {name} starts a thread, which forks would lack. {remedy}")
        if _connections() - connections:
            raise ConfigError(f"Importing {name} opens a socket, which forks would share. {remedy}")
    for module in list(sys.modules.values()) if request.modules else ():
        file = getattr(module, "__file__", None) or ""
        if file.startswith(os.fsdecode(request.paths[0])) and "site-packages" not in file:
            with contextlib.suppress(OSError):
                preloaded_files[file] = Path(file).read_bytes()


def _connections() -> set[int]:
    return {connection.fd for connection in psutil.Process().net_connections("all")}


def _has_threads() -> bool:
    if threading.active_count() > 1:
        return True
    if psutil.Process().num_threads() > 1:
        # Some native pools, such as NumPy's, are safe because they stop themselves at a fork.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            os.waitpid(os.fork() or os._exit(0), 0)
    return psutil.Process().num_threads() > 1


def reseed() -> None:
    """Give a child its own global generators. Python does so itself for `random`."""
    for name in ("numpy.random", "torch.random"):
        if module := sys.modules.get(name):
            module.seed()
