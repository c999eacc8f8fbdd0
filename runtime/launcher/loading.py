"""Finds the Agent that "module:attribute" names.

`main` tries each source on its standard input and reports on them, so that a
launcher learns of mistakes without importing anyone's code itself.
"""

import hashlib
import importlib
import inspect
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from covey.protocol import ConfigError, CoveyError, suggest
from covey.protocol.tracebacks import users_traceback
from covey.runtime.launcher.options import BadOption, read_options
from covey.runtime.launcher.preloading import (
    extend_import_path,
    modules_since_fork,
    preloaded_files,
    shareable_libraries,
)
from covey.runtime.worker.agent import Agent

_importing: list[str] = []


class Source(msgspec.Struct):
    run: str
    options: dict[str, Any]
    # The import path, with the fleet's folder first. Paths are bytes because not all are UTF-8.
    paths: list[bytes]

    @property
    def folder(self) -> str:
        return os.fsdecode(self.paths[0])


class LoadReport(msgspec.Struct):
    role: str = ""
    problem: str = ""
    place: tuple[str, ...] = ("run",)  # These keys lead from the role's table to the problem.
    methods: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()  # The module that an import did not find.
    # These two cover all that the process had loaded by then, for earlier sources as well.
    files: tuple[bytes, ...] = ()
    libraries: tuple[str, ...] = ()


def load(source: Source) -> Agent:
    extend_import_path(source.paths)
    module_name, _, attribute = source.run.partition(":")
    module = _import(module_name, Path(source.folder))
    if not hasattr(module, attribute):
        agents = [name for name, value in vars(module).items() if isinstance(value, Agent)]
        raise ConfigError(f"{module_name} has no {attribute!r}. {suggest(attribute, agents)}")
    agent = _build(getattr(module, attribute), source)
    agent.check()
    return agent


def check_not_importing() -> None:
    """A module that launched its own fleet when imported would start processes without end."""
    if _importing:
        raise ConfigError(
            f"{_importing[-1]} launches a fleet when it is imported, and every agent imports it. "
            'Put that part under `if __name__ == "__main__":`.'
        )


def _import(name: str, folder: Path) -> ModuleType:
    own, taken = folder / f"{name}.py", sys.modules.get(name)
    if taken and own.exists() and getattr(taken, "__file__", None) != str(own):
        raise ConfigError(f"Python already has a module named {name!r}. Rename {own}.")
    _importing.append(name)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        nearby = [path.stem for path in folder.glob("*.py")]
        raise ConfigError(
            f"There is no module {name!r} in {folder} or installed. {suggest(name, nearby)}"
        ) from None
    finally:
        _importing.pop()


def _build(found: Any, source: Source) -> Agent:
    takes_options = callable(found) and bool(inspect.signature(found).parameters)
    if source.options and not takes_options:
        raise BadOption(
            f"{source.run} takes no options. Remove them, or name a function that takes the "
            "options and returns an Agent."
        )
    if callable(found):
        found = found(_options_for(found, source.options)) if takes_options else found()
    if not isinstance(found, Agent):
        remedy = (
            'Name what its `.as_agent("ROLE")` returns.'
            if hasattr(found, "as_agent")
            else "Name an Agent, or a function that returns one."
        )
        raise ConfigError(f"{source.run} gives a {type(found).__name__}. {remedy}")
    return found


def _options_for(factory: Any, options: dict[str, Any]) -> Any:
    """The options, as the type that the factory's parameter is annotated with."""
    parameter = next(iter(inspect.signature(factory, eval_str=True).parameters.values()))
    if parameter.annotation is parameter.empty:
        return options
    return read_options(options, parameter.annotation)


def _is_own(file: str, source: Source) -> bool:
    folder = os.path.join(source.folder, "")  # noqa: PTH118
    inside = file.startswith(folder) and "/covey/" not in file[len(folder) :]
    return inside and "site-packages" not in file


def _own_files(source: Source) -> list[str]:
    """The agent's module, and every other that was loaded from the fleet's folder."""
    files = {getattr(module, "__file__", None) or "" for module in modules_since_fork().values()}
    own = {file for file in (*files, *preloaded_files) if _is_own(file, source)}
    own.add(getattr(sys.modules.get(source.run.partition(":")[0]), "__file__", None) or "")
    return sorted(filter(os.path.isfile, own))


def code_version(source: Source) -> str:
    """A digest of the agent's own files."""
    digest = hashlib.sha256()
    for file in _own_files(source):
        digest.update(preloaded_files.get(file) or Path(file).read_bytes())
    return digest.hexdigest()[:8]


def _report(source: Source) -> LoadReport:
    failed: list[str] = []
    try:
        agent = load(source)
        methods, late = tuple(agent.offer()["methods"]), tuple(agent.late_imports)
        report = LoadReport(role=agent.role, methods=methods, libraries=late)
    except BadOption as error:
        report = LoadReport(problem=str(error), place=("options", *error.place))
    except CoveyError as error:
        report = LoadReport(problem=str(error))
    except BaseException as error:
        trace = users_traceback(error).rstrip()
        report = LoadReport(problem=f"Loading it failed. Mend this first:\n{trace}")
        if isinstance(error, ModuleNotFoundError) and error.name:
            report.missing = (error.name,)
        # A module that failed is not among those that are loaded.
        failed = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        failed += [error.filename or ""] if isinstance(error, SyntaxError) else []
    files = [*_own_files(source), *(file for file in failed if _is_own(file, source))]
    report.files = tuple(map(os.fsencode, files))
    report.libraries += tuple(shareable_libraries(files))
    return report


def main(reports_fd: int) -> None:
    sys.breakpointhook = lambda *_, **__: None  # A trial has no terminal.
    with os.fdopen(reports_fd, "wb") as reports:
        sources = msgspec.json.decode(sys.stdin.buffer.read(), type=list[Source])
        reports.write(msgspec.json.encode([_report(source) for source in sources]) + b"\n")
    os._exit(0)
