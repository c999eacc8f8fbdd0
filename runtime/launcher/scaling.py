"""Serves scaling requests: adds, replaces and removes replicas while the fleet works."""

import asyncio
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from covey.protocol import CoveyError, LaunchError
from covey.runtime.bus.transport import BusMessage
from covey.runtime.launcher.config import FleetConfig, FleetFile, RoleConfig
from covey.runtime.launcher.preflight import PreflightRequest, preflight
from covey.runtime.launcher.replica import Replica, ReplicaHost
from covey.runtime.launcher.replica_set import ReplicaSet
from covey.runtime.launcher.scaling_policy import ReplicaRange
from covey.runtime.membership.scaling import LAUNCHERS, Progress, Report, Roster, ScalingRequest

_DEDUP_WINDOW = 256
_ANSWER_WITHIN = 0.25


class Scaler:
    """A request runs to its end even if its client goes away. Repeats are deduplicated by id."""

    def __init__(
        self, host: ReplicaHost, replicas: ReplicaSet, config: FleetConfig, file: Path | None
    ) -> None:
        self._host, self._node, self._replicas, self._say = host, host.node, replicas, host.say
        self._config, self._file = config, file
        self._requests: dict[str, tuple[asyncio.Task[str], list[str]]] = {}
        self._changing: set[str] = set()

    async def start(self) -> None:
        node = self._node
        node.commands.register("order", self._on_request)
        await node.connection.subscribe(
            node.subjects.control(LAUNCHERS, "roster"), self._send_roster
        )

    def is_changing(self, role: str) -> bool:
        return role in self._changing

    async def roll(self, role: str) -> None:
        """Once the role is free, restart this launcher's replicas of it as the disk has them."""
        while self.is_changing(role):
            await asyncio.sleep(_ANSWER_WITHIN)
        request, before = ScalingRequest("", "restart", role), self._config.agents[role].replicas
        self._changing.add(role)
        try:
            await self._check(request, lambda step: None)
            await self._restart(request, lambda step: None)
            if isinstance(count := self._config.agents[role].replicas, int) and count != before:
                await self._scale(replace(request, replicas=count), lambda step: None)
        except OSError as error:
            raise LaunchError(str(error)) from None
        finally:
            self._changing.discard(role)

    def _send_roster(self, message: BusMessage) -> None:
        roles = {role: [r.id for r in self._replicas.of_role(role)] for role in self._config.agents}
        if message.reply:
            roster = msgspec.json.encode(Roster(self._node.me, roles))
            self._node.connection.publish(message.reply, roster)

    async def _on_request(self, argument: Any) -> Progress:
        request = msgspec.convert(argument, ScalingRequest)
        if request.id not in self._requests:
            log: list[str] = []
            self._requests[request.id] = self._node.services.spawn(self._execute(request, log)), log
            for id in list(self._requests)[:-_DEDUP_WINDOW]:
                if self._requests[id][0].done():
                    del self._requests[id]
        task, steps = self._requests[request.id]
        await asyncio.wait([task], timeout=_ANSWER_WITHIN)
        error, view = task.result() if task.done() else "", self._node.registry.view
        return Progress(steps[request.steps_seen :], task.done(), error, view.sequence)

    async def _execute(self, request: ScalingRequest, steps: list[str]) -> str:
        """Returns the error's message, or an empty string on success."""

        def report(step: str) -> None:
            steps.append(step)
            self._say("covey", step)

        if request.target in self._changing:
            return f"{request.target} is being scaled, restarted or drained. Wait for that to end."
        self._changing.add(request.target)
        operations = {
            "scale": self._scale,
            "check": self._check,
            "restart": self._restart,
            "drain": self._drain,
        }
        try:
            await operations[request.kind](request, report)
        except (CoveyError, OSError) as error:
            self._say("covey", str(error))
            return str(error)
        finally:
            self._changing.discard(request.target)
        return ""

    async def _scale(self, request: ScalingRequest, report: Report) -> None:
        role, wanted = request.target, request.replicas
        current, settings = self._replicas.of_role(role), self._config.agents[role]
        least, most = settings.bounds
        if isinstance(settings.replicas, ReplicaRange) and not least <= wanted <= most:
            raise LaunchError(
                f"{role} scales by itself, from {least} to {most} replicas. Give a number in that "
                f"range, or change `replicas` in the fleet file and run `covey restart {role}`."
            )
        await asyncio.gather(*(self._remove(extra, report) for extra in current[wanted:]))
        starts = (self._add(request, settings, report) for _ in range(wanted - len(current)))
        for outcome in await asyncio.gather(*starts, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def _drain(self, request: ScalingRequest, report: Report) -> None:
        for replica in list(self._replicas):
            if replica.id == request.target:
                await self._remove(replica, report)

    def _settings_on_disk(self, role: str) -> RoleConfig:
        settings = self._config.agents[role]
        return FleetFile(self._file).read().agents.get(role, settings) if self._file else settings

    async def _check(self, request: ScalingRequest, report: Report) -> None:
        """Stop a roll whose code could not take the role's stored work, unless it is forced."""
        role, node = request.target, self._node
        settings, templates = self._settings_on_disk(role), self._host.templates
        # Every roll begins with this check, so the roll forks from the template that it tried.
        templates.renew(self._config.agents[role])
        templates.renew(settings)
        source = templates.source(settings)
        trial = PreflightRequest(
            source, node.connection.access, node.subjects.fleet, role, request.ready_within
        )
        report(f"checking the new code against the stored work of {role}")
        try:
            findings = await preflight(self._host, settings, trial)
        except LaunchError as error:
            if not request.force:
                raise _halted(role, 0, len(self._replicas.of_role(role)), error) from None
            report(str(error))
            return
        if findings and not request.force:
            listed = "".join(f"\n  {finding}" for finding in findings)
            raise LaunchError(
                f"{role} was not restarted, because the new code could not take:{listed}\n"
                "Finish or cancel that work, or change the code. To restart all the same, give "
                "--force (force=True in Python)."
            )
        for finding in findings:
            report(f"the new code cannot take {finding}")

    async def _restart(self, request: ScalingRequest, report: Report) -> None:
        """Do a rolling restart.

        A spare replica starts first, so capacity never drops, and code that cannot start replaces
        nothing. The others are replaced in place and keep their ids, which weights and topologies
        name.
        """
        role = request.target
        old, settings = self._replicas.of_role(role), self._settings_on_disk(role)
        replaced, was_elastic = 0, isinstance(self._config.agents[role].replicas, ReplicaRange)
        try:
            # Even at zero, so that the view learns of the new code's handlers.
            new = [await self._add(request, settings, report)] if old or was_elastic else []
            self._config.agents = {**self._config.agents, role: settings}
            for replica in old:
                if not replica.retired:
                    await self._remove(replica, report)
                    new.append(await self._add(request, settings, report))
                replaced += 1
                for other in new:
                    other.check_never_exited()
        except LaunchError as error:
            raise _halted(role, replaced, len(old), error) from None
        for spare in new[:1]:
            await self._remove(spare, report)
        if was_elastic and isinstance(settings.replicas, int):
            await self._scale(replace(request, replicas=settings.replicas), report)

    async def _add(self, request: ScalingRequest, settings: RoleConfig, report: Report) -> Replica:
        replica, within = self._replicas.add(request.target, settings), request.ready_within
        try:
            await replica.started(within)
        except LaunchError:
            await self._replicas.remove(replica)
            raise
        member = self._node.registry.view.members[replica.id]
        report(f"{member.id} is ready, with code {member.code_version}")
        return replica

    async def _remove(self, replica: Replica, report: Report) -> None:
        report(f"{replica.id} is draining")
        await self._replicas.remove(replica)
        report(f"{replica.id} has stopped")


def _halted(role: str, replaced: int, replicas: int, cause: LaunchError) -> LaunchError:
    return LaunchError(
        f"The roll of {role} halted with {replaced} of {replicas} replaced. "
        f"Mend the cause, then restart it again. {cause}"
    )
