"""The graphs that a `langgraph.json` names, as roles. The fleet file of `covey init` uses it."""

import inspect
import os
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from dotenv import load_dotenv
from langgraph.graph import StateGraph

from covey.protocol import ConfigError, suggest
from covey.runtime import Agent
from covey.runtime.core.bridge import background_loop, wait
from covey.runtime.launcher.starter import LANGGRAPH_FILE, read_langgraph_file
from covey.workflows.langgraph.hosting import host


@dataclass
class ProjectOptions:
    graph: str


def role(options: ProjectOptions) -> Agent:
    folder = Path(sys.path[0]).resolve()  # The launcher puts the fleet file's folder first.
    project = read_langgraph_file(folder / LANGGRAPH_FILE)
    if (entry := project.graphs.get(options.graph)) is None:
        known = suggest(options.graph, project.graphs)
        raise ConfigError(f"{LANGGRAPH_FILE} has no graph {options.graph!r}. {known}")
    if isinstance(project.env, str):
        load_dotenv(folder / project.env, encoding="utf-8-sig")
    else:
        os.environ.update({k: v for k, v in project.env.items() if k not in os.environ})
    roots = _roots(folder, project.dependencies)
    sys.path += [str(root) for root in roots if str(root) not in sys.path]
    path, description = (entry, "") if isinstance(entry, str) else (entry.path, entry.description)
    description = description or f"The {options.graph} agent."
    store = {key: value for key, value in project.store.items() if key in ("index", "ttl")}
    if ".py:" in (embed := store.get("index", {}).get("embed", "")):
        store["index"]["embed"] = _load(embed, folder, roots)
    minutes = project.checkpointer.get("ttl", {}).get("default_ttl")
    graph = _compiled(_load(path, folder, roots))
    return host(graph, "graph", description=description, ttl=minutes and 60 * minutes, store=store)


def _roots(folder: Path, dependencies: list[str]) -> list[Path]:
    """Where the project's own packages are imported from, deepest first."""
    local = [(folder / name).resolve() for name in [".", *dependencies] if name.startswith(".")]
    places = {place for path in local for place in (path, path / "src") if place.is_dir()}
    roots = {place.parent if (place / "__init__.py").exists() else place for place in places}
    return sorted(roots | {folder}, key=lambda root: (-len(root.parts), root))


def _load(path: str, folder: Path, roots: list[Path]) -> Any:
    module, _, attribute = path.rpartition(":")
    if module.endswith(".py"):
        if not (file := (folder / module).resolve()).is_file():
            raise ConfigError(f"{LANGGRAPH_FILE} names {module}, which is not a file. Correct it.")
        if (root := next(filter(file.is_relative_to, roots), None)) is None:
            sys.path.append(str(root := file.parent))
        module = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if not module:
        raise ConfigError(f'{LANGGRAPH_FILE} names {path!r}. Write it as "./file.py:graph".')
    if not hasattr(loaded := import_module(module), attribute):
        raise ConfigError(f"{module} has no {attribute!r}. {suggest(attribute, dir(loaded))}")
    return getattr(loaded, attribute)


def _compiled(found: Any) -> Any:
    """A function that makes the graph is called once, with an empty config if it takes one."""
    if callable(found):
        found = found({"configurable": {}}) if inspect.signature(found).parameters else found()
    if inspect.iscoroutine(found):
        found = wait(found, background_loop())
    return found.compile() if isinstance(found, StateGraph) else found
