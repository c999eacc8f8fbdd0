"""The files that `covey init` writes."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from covey.protocol import ConfigError, check_name
from covey.runtime.launcher.starting_points import STARTING_POINTS

LANGGRAPH_FILE = "langgraph.json"


class GraphEntry(Struct):
    path: str
    description: str = ""


class LangGraphProject(Struct):
    """The parts of a `langgraph.json` that bear on covey."""

    graphs: dict[str, str | GraphEntry]
    dependencies: list[str] = []
    env: str | dict[str, str] = {}
    store: dict[str, Any] = {}
    checkpointer: dict[str, Any] = {}
    auth: Any = None
    http: Any = None


def read_langgraph_file(path: Path) -> LangGraphProject:
    try:
        given = json.loads(path.read_bytes())
        if isinstance(given, dict):
            given = {key: value for key, value in given.items() if value is not None}
        project = msgspec.convert(given, LangGraphProject)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read: {error}. Correct it.") from None
    if not project.graphs:
        raise ConfigError(f'{path} names no graph. Add "graphs": {{"agent": "./agent.py:graph"}}.')
    return project


def _roles_for(project: LangGraphProject) -> dict[str, str]:
    """Each role's name, with that of its graph."""
    roles: dict[str, str] = {}
    for graph in project.graphs:
        role = check_name(re.sub(r"[^\w-]+", "_", graph, flags=re.ASCII).strip("_-"), "role")
        if roles.setdefault(role, graph) != graph:
            raise ConfigError(f"{roles[role]!r} and {graph!r} would be one role. Rename one.")
    return roles


def _fleet_file_for(project: LangGraphProject) -> str:
    tables = [
        f'[agents.{role}]\nrun = "covey.workflows.langgraph.project:role"\nreplicas = 2\n'
        f"options = {{ graph = {json.dumps(graph, ensure_ascii=False)} }}\n"
        for role, graph in _roles_for(project).items()
    ]
    return "\n".join([f'# The graphs of {LANGGRAPH_FILE}.\nname = "graphs"\n', *tables])


def _project_in(folder: Path) -> LangGraphProject | None:
    return read_langgraph_file(path) if (path := folder / LANGGRAPH_FILE).exists() else None


def write(folder: Path, kind: str | None = None) -> list[Path]:
    """With no `kind` of starting point, that is the folder's LangGraph project or a plain agent."""
    project = None if kind else _project_in(folder)
    files = STARTING_POINTS[kind or "agent"].files
    if project:
        files = {"fleet.toml": _fleet_file_for(project)}
    paths = [folder / name for name in files]
    if existing := [str(path) for path in paths if path.exists()]:
        remedy = "Move it away first." if project else "Choose an empty folder."
        raise ConfigError(f"{' and '.join(existing)} would be overwritten. {remedy}")
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        path.write_text(files[path.name], encoding="utf-8")
    return paths


def next_steps(folder: Path, kind: str | None = None) -> str:
    up = "There, run `covey up`, and in another shell:\n  "
    if kind or not (project := _project_in(folder)):
        others = "" if kind else "For an actor, a workflow or a model agent, give `--kind`.\n"
        commands = "\n  ".join(STARTING_POINTS[kind or "agent"].commands)
        return f"{others}`pytest` runs the test.\n{up}{commands}"
    steps = f"{up}covey chat {next(iter(_roles_for(project)))}"
    if project.auth or project.http:
        steps += f"\n\nThe `auth` and `http` of {LANGGRAPH_FILE} are not used. See `covey gateway`."
    return steps
