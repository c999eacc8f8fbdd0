"""The fleet file: its shape, and errors that name the place of a mistake."""

import re
import tomllib
import unicodedata
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from covey.protocol import (
    ConfigError,
    InvalidName,
    InvalidPayload,
    check_name,
    decode,
    encode,
    suggest,
)
from covey.protocol.limits import MAX_REPLICAS
from covey.protocol.names import member_id
from covey.runtime.bus.access import MOST_COPIES
from covey.runtime.durable.timetable import InvalidSchedule, ScheduleConfig, ScheduleSpec
from covey.runtime.launcher.options import folded
from covey.runtime.launcher.scaling_policy import ReplicaRange
from covey.runtime.observability.listener import parse_address
from covey.runtime.worker.worker import DRAIN_TIMEOUT
from covey.topologies import KINDS, Topology
from covey.topologies.routes import Graph

S = TypeVar("S", bound=Struct)

DEFAULT_CONCURRENCY = 64
Weight = Annotated[float, Meta(ge=0, le=1e9)]
_VariableName = Annotated[str, Meta(pattern=r"^[^=\x00]+$")]
_SystemText = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
_RUN = re.compile(r"\w+(\.\w+)*:\w+")


def check_run(run: str) -> None:
    if not _RUN.fullmatch(run) or ".py:" in run:
        found = f"{run!r} is not module:attribute." if run else "`run` is missing."
        raise ConfigError(f'{found} For `reader` in readers.py, write "readers:reader".')


class TenantRate(Struct, frozen=True, forbid_unknown_fields=True):
    """At most `requests` attempts at one tenant's work start in any `per` seconds."""

    requests: Annotated[int, Meta(ge=1, le=10**9)]
    per: Annotated[float, Meta(gt=0, le=366 * 86_400)] = 60.0


class RoleConfig(Struct, kw_only=True):
    """How to run one role: an `[agents.NAME]` table of a fleet file.

    Args:
        run: "module:attribute", naming an `Agent` or a function that returns one.
        replicas: How many processes to start, or a `ReplicaRange` to scale within.
        concurrency: How many handlers each replica runs at once.
        tenant_concurrency: How many of one tenant's tasks and runs all replicas run at once.
        tenant_rate: How many of them may start: a table with `requests`, and `per` in seconds.
        weight: The weight of each replica's vote, or a list with one weight for each replica.
        options: The argument for the function that `run` names.
        env: Environment variables, on top of the launcher's.
        cwd: The working folder, from the fleet's folder. The default is the launcher's.
        python: The interpreter: a path from the fleet's folder, or a name on PATH.
        preload: Modules that are imported once, before the replicas are forked.
        replica_options: Options for each replica in turn, which replace those in `options`.
    """

    run: str
    replicas: Annotated[int, Meta(ge=0, le=MAX_REPLICAS)] | ReplicaRange = 1
    concurrency: Annotated[int, Meta(ge=1, le=100_000)] = DEFAULT_CONCURRENCY
    tenant_concurrency: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    tenant_rate: TenantRate | None = None
    weight: Weight | Annotated[list[Weight], Meta(min_length=1)] = 1.0
    options: dict[str, Any] = {}
    env: dict[_VariableName, _SystemText] = {}
    cwd: _SystemText = ""
    python: _SystemText = ""
    preload: list[str] = []
    replica_options: list[dict[str, Any]] = []

    @property
    def bounds(self) -> tuple[int, int]:
        """The fewest and the most replicas."""
        count = self.replicas
        return (count.min, count.max) if isinstance(count, ReplicaRange) else (count, count)

    @property
    def on_demand(self) -> bool:
        """Whether the role may have no replica until work comes for it."""
        return isinstance(self.replicas, ReplicaRange) and not self.replicas.min

    def options_of(self, member: str) -> dict[str, Any]:
        """The options of the `member` with this id. The list repeats if there are more replicas."""
        own = self.replica_options or [{}]
        return self.options | own[int(member.rpartition("-")[2] or 0) % len(own)]

    def for_member(self, member: str) -> "RoleConfig":
        """These settings, with the options that the `member` with this id gets."""
        return replace(self, options=self.options_of(member), replica_options=[])

    def weight_of(self, member: str) -> float:
        """The weight of the member with this id. A list repeats if there are more replicas."""
        if not isinstance(self.weight, list):
            return self.weight
        return self.weight[int(member.rpartition("-")[2]) % len(self.weight)]


class FleetConfig(Struct, kw_only=True):
    """The settings of a fleet file, for `launch`.

    Args:
        name: The fleet's name. The default is COVEY_FLEET, or else "default".
        url: The NATS server. The default is a private one.
        stream_replicas: How many copies of the data to keep: by default 1, or 3 on a cluster.
        topology: With none, a running fleet keeps its topology, and a new fleet is a mesh.
        drain_timeout: How many seconds a stopping replica has to finish its work.
        metrics: Where to serve metrics: a port, "HOST:PORT", True for the default, or False.
        agents: Each role's settings, by its name.
        schedules: Each schedule's settings, by its name.
    """

    name: str = ""
    url: str = ""
    stream_replicas: Annotated[int, Meta(ge=1, le=MOST_COPIES)] | None = None
    topology: Topology | None = None
    drain_timeout: Annotated[float, Meta(ge=0, le=86_400)] = DRAIN_TIMEOUT
    metrics: bool | int | str = True
    agents: dict[str, RoleConfig] = {}
    schedules: dict[str, ScheduleConfig] = {}

    def checked(self) -> "FleetConfig":
        """Return a validated copy. The constructor itself checks nothing.

        Raises:
            ConfigError: A value has the wrong type or is out of range.
            InvalidName: A role's name is not allowed.
        """
        plain = replace(self, topology=None, schedules={})
        try:
            config: FleetConfig = decode(encode(plain), FleetConfig)
        except InvalidPayload as error:
            raise ConfigError(f"{error}. Correct the value.") from None
        for role, settings in config.agents.items():
            check_name(role, "role")
            check_run(settings.run)
        for name, schedule in self.schedules.items():
            check_name(name, "schedule")
            try:
                _check_schedule(schedule, config)
            except InvalidSchedule as error:
                raise ConfigError(f"The schedule {name}: {error}") from None
        return replace(config, topology=self.topology, schedules=dict(self.schedules))


def _check_schedule(schedule: ScheduleConfig, config: FleetConfig) -> None:
    if not isinstance(schedule, ScheduleConfig):
        raise InvalidSchedule("", "Give a ScheduleConfig.")
    if (role := ScheduleSpec.of(schedule).role) not in config.agents:
        raise InvalidSchedule(
            "call", f"{role!r} is not a role here. {suggest(role, config.agents)}"
        )


def _odd_character(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Name the character at the error if it looks pasted in, because it may be invisible."""
    if at := re.search(r"line (\d+), column (\d+)", str(error)):
        found = text.split("\n")[int(at[1]) - 1][int(at[2]) - 1 :][:1]
        if not found.isascii() or found == "`":
            return f" There it has a {unicodedata.name(found, ascii(found)).lower()}."
    return ""


class SettingsFile:
    """TOML that people write. Keys are read in any letter case."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._text = self.path.read_text(encoding="utf-8-sig")
            self.table = tomllib.loads(self._text)
        except UnicodeDecodeError:
            raise ConfigError(f"{self.path} is not UTF-8 text. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise ConfigError(
                f"{self.path} is not valid TOML: {error}.{_odd_character(self._text, error)} Lines "
                'read `key = value`, with text in straight "quotes", and comments start with #.'
            ) from None
        except OSError as error:
            raise ConfigError(f"{self.path} cannot be read: {error.strerror}.") from None

    def error(self, place: tuple[str, ...], problem: str) -> ConfigError:
        line = 0
        lines = self._text.splitlines()
        for key in place:  # Each key is sought from the line of the one before.
            pattern = re.compile(rf"^[^#]*(?<![\w-]){re.escape(key)}\"?\s*[=\].]", re.IGNORECASE)
            line = next((n for n in range(line, len(lines)) if pattern.match(lines[n])), line)
        where = f"{self.path}, line {line + 1}, {'.'.join(place)}" if place else str(self.path)
        return ConfigError(f"{where}: {problem}")

    def known(self, table: Any, kind: type[Struct], place: tuple[str, ...]) -> dict[str, Any]:
        if not isinstance(table, dict):
            raise self.error(place, f"This must be a table: [{place[0]}.NAME], then its keys.")
        known: dict[str, Any] = {}
        for key, value in table.items():
            field = folded(key)
            if field not in kind.__struct_fields__:
                hint = self._hint(field, kind, place)
                raise self.error((*place, key), f"This key is unknown here. {hint}")
            if field in known:
                raise self.error((*place, key), "This key is given twice. Remove one.")
            known[field] = value
        return known

    def _hint(self, field: str, kind: type[Struct], place: tuple[str, ...]) -> str:
        return suggest(field, kind.__struct_fields__)


class FleetFile(SettingsFile):
    def __init__(self, path: str | PathLike[str]) -> None:
        path = Path(path)
        path = path / "fleet.toml" if path.is_dir() else path
        if path.suffix == ".py":
            raise ConfigError(f'{path} is code. Give a fleet.toml with run = "{path.stem}:AGENT".')
        if not path.exists():
            raise ConfigError(f"There is no {path}. `covey init` writes one.")
        super().__init__(path)

    def read(self) -> FleetConfig:
        table = self.known(self.table, FleetConfig, ())
        agents, topology = table.pop("agents", None), table.pop("topology", "mesh")
        schedules = table.pop("schedules", {})
        config = self._convert(table, FleetConfig, ())
        if not agents or not isinstance(agents, dict):
            raise self.error((), 'There is no agent. Add [agents.NAME] with run = "module:agent".')
        config.agents = {role: self._role(role, settings) for role, settings in agents.items()}
        config.topology = self._topology(topology)
        if not isinstance(schedules, dict):
            raise self.error(("schedules",), "Give each schedule a table, as [schedules.NAME].")
        config.schedules = {n: self._schedule(n, given, config) for n, given in schedules.items()}
        if config.name:
            self._check_name(config.name, "fleet", ("name",))
        try:
            parse_address(config.metrics)
        except ConfigError as error:
            raise self.error(("metrics",), str(error)) from None
        self._check_members(config, config.topology)
        return config

    def _hint(self, field: str, kind: type[Struct], place: tuple[str, ...]) -> str:
        kinds = " or ".join(
            name for name, shape in KINDS.items() if field in shape.__struct_fields__
        )
        if kinds:
            return f"It goes under [topology], where `kind` is {kinds}."
        if kind is FleetConfig and field in RoleConfig.__struct_fields__:
            return "It goes under [agents.NAME]."
        if place and field in FleetConfig.__struct_fields__:
            return "Move it above the first [table]."
        hint = super()._hint(field, kind, place)
        return f"{hint} A role's own settings go in `options`." if kind is RoleConfig else hint

    def _role(self, role: str, settings: Any) -> RoleConfig:
        place = ("agents", role)
        self._check_name(role, "role", place)
        table = self.known(settings, RoleConfig, place)
        run = table["run"] = str(table.get("run", "")).strip()
        try:
            check_run(run)
        except ConfigError as error:
            raise self.error((*place, "run") if run else place, str(error)) from None
        if isinstance(rate := table.get("tenant_rate"), dict):
            table["tenant_rate"] = self.known(rate, TenantRate, (*place, "tenant_rate"))
        elif rate is not None:
            raise self.error((*place, "tenant_rate"), "Write { requests = 100, per = 60 }.")
        if isinstance(bounds := table.get("replicas"), dict):
            table["replicas"] = self.known(bounds, ReplicaRange, (*place, "replicas"))
        for name, value in env.items() if isinstance(env := table.get("env"), dict) else ():
            if not name or "=" in name:
                raise self.error((*place, "env"), f'{name!r} is no name. Write NAME = "value".')
            if not isinstance(value, str):
                raise self.error((*place, "env", name), 'A variable is text. Put it in "quotes".')
        if isinstance(module := table.get("preload"), str):
            raise self.error((*place, "preload"), f'This is a list. Write ["{module}"].')
        config = self._convert(table, RoleConfig, place)
        for setting in ("options", "replica_options"):
            try:  # TOML has `inf` and `nan`, which would reach a replica as None.
                encode(getattr(config, setting))
            except InvalidPayload as error:
                problem = str(error).partition(". ")[0].replace("The payload", "This", 1)
                raise self.error((*place, setting), f"{problem}. Correct the value.") from None
        most = config.bounds[1]
        if isinstance(config.weight, list) and 1 < len(config.weight) < most:
            found = f"There are {len(config.weight)} weights for {most} replicas."
            raise self.error((*place, "weight"), f"{found} Give one, or one for each.")
        return config

    def _schedule(self, name: str, settings: Any, config: FleetConfig) -> ScheduleConfig:
        place = ("schedules", name)
        self._check_name(name, "schedule", place)
        schedule = ScheduleConfig(**self.known(settings, ScheduleConfig, place))
        try:
            _check_schedule(schedule, config)
        except InvalidSchedule as error:
            raise self.error((*place, *filter(None, [error.setting])), str(error)) from None
        return schedule

    def _topology(self, given: Any) -> Topology:
        table = given if isinstance(given, dict) else {"kind": given}
        key = next((key for key in table if key.lower() == "kind"), "kind")
        kind = (
            str(table.pop(key, "custom" if "edges" in map(folded, table) else "")).strip().lower()
        )
        if kind not in KINDS:
            found = f"{kind!r} is not a topology." if kind else "`kind` is missing."
            raise self.error(("topology",), f"{found} {suggest(kind, KINDS)}")
        shape = KINDS[kind]
        return self._convert(self.known(table, shape, ("topology",)), shape, ("topology",))

    def _check_members(self, config: FleetConfig, topology: Topology) -> None:
        members = {
            member_id(role, index): role
            for role, settings in config.agents.items()
            for index in range(settings.bounds[1])
        }
        for role in config.agents:
            if re.fullmatch(r".+-\d+", role) and role.rpartition("-")[0] in config.agents:
                raise self.error(("agents", role), "This is also a member's id. Rename the role.")
        for name in topology.names():
            if name not in config.agents and name not in members:
                known = suggest(name, [*config.agents, *members][:50])
                raise self.error(("topology",), f"{name!r} is neither a role nor a member. {known}")
        routes = topology.routes(members)
        if isinstance(routes, Graph) and routes.bridged:
            problem = f"No edges lead from {routes.entry} to {', '.join(routes.bridged)}. Add some."
            raise self.error(("topology", "edges"), problem)

    def _check_name(self, name: str, what: str, place: tuple[str, ...]) -> None:
        try:
            check_name(name, what)
        except InvalidName as error:
            raise self.error(place, str(error)) from None

    def _convert(self, table: dict[str, Any], kind: type[S], place: tuple[str, ...]) -> S:
        try:
            return msgspec.convert(table, kind, strict=False)
        except msgspec.ValidationError as error:
            problem, _, path = str(error).partition(" - at `$.")
            key = re.findall(r"^\w+", path)
            raise self.error((*place, *key), f"{problem}. Correct the value.") from None
