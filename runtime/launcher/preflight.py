"""Before a roll, tries the code on disk against the stored work that it would inherit.

The code is loaded in a process of its own, whose `main` joins the fleet as a client and only reads.
"""

import asyncio
import os
import signal
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec
import uvloop

from covey.protocol import LaunchError
from covey.protocol.tracebacks import users_traceback
from covey.runtime.bus.access import Access
from covey.runtime.client.home import FleetAddress
from covey.runtime.connecting import connect, own_fleet
from covey.runtime.launcher.children import describe_exit
from covey.runtime.launcher.config import RoleConfig
from covey.runtime.launcher.loading import Source, load
from covey.runtime.launcher.replica import ReplicaHost
from covey.runtime.worker.agent import Agent
from covey.runtime.worker.misfits import Misfit, task_misfits

# This sets the findings apart from whatever the code prints.
_FINDING = "covey-finding:"
_MOST_PROBLEMS, _MOST_IDS, _LONGEST_PROBLEM = 20, 5, 300


class PreflightRequest(msgspec.Struct):
    source: Source
    access: Access
    fleet: str
    role: str
    load_within: float


async def preflight(host: ReplicaHost, settings: RoleConfig, trial: PreflightRequest) -> list[str]:
    """A line for each reason that the code could not take some work. Raises LaunchError."""
    findings: list[str] = []

    def heard(line: str) -> None:
        if finding := line.partition(_FINDING)[2]:
            findings.append(msgspec.json.decode(finding))

    late = LaunchError(f"The new code was not ready within {trial.load_within:g} s.")
    try:
        async with asyncio.timeout(trial.load_within):
            child = await host.templates.fork(settings, __name__, host.group, heard)
    except TimeoutError:
        raise late from None
    try:
        await child.feed(msgspec.json.encode(trial))
        status = await child.wait()
    finally:
        child.signal(signal.SIGKILL)
    said = await child.output_tail()
    if status == -signal.SIGALRM:
        raise late
    if status:
        raise LaunchError(f"The new code could not be checked: {describe_exit(status)}.\n{said}")
    return findings


class PreflightSummary:
    """Counts misfits by their problem, and keeps the first few ids of each."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[str, str]]()
        self._ids = defaultdict[tuple[str, str], list[str]](list)

    def add(self, misfit: Misfit) -> None:
        group = misfit.kind, misfit.problem[:_LONGEST_PROBLEM]
        if group not in self._counts and len(self._counts) >= _MOST_PROBLEMS:
            group = misfit.kind, "other problems."
        self._counts[group] += 1
        if len(self._ids[group]) < _MOST_IDS:
            self._ids[group].append(misfit.id)

    def lines(self) -> Iterator[str]:
        for (kind, problem), count in self._counts.most_common():
            ids = ", ".join(f"{id!r:.100}" for id in sorted(self._ids[kind, problem]))
            more = f" and {count - _MOST_IDS:,} more" if count > _MOST_IDS else ""
            yield f"{count:,} {kind}{'s' * (count > 1)} ({ids}{more}): {problem}"


async def _summarise(agent: Agent, trial: PreflightRequest) -> PreflightSummary:
    summary = PreflightSummary()
    async with connect(trial.access, fleet=trial.fleet) as fleet:
        async for misfit in task_misfits(agent.handlers, fleet, trial.role):
            summary.add(misfit)
        for find in agent.misfit_finders:
            async for misfit in find(fleet, trial.role):
                summary.add(misfit)
    return summary


def main() -> None:
    trial, status = msgspec.json.decode(sys.stdin.buffer.read(), type=PreflightRequest), 0
    sys.breakpointhook = lambda *_, **__: None  # A trial has no terminal.
    own_fleet.append(FleetAddress(trial.access, trial.fleet))
    try:
        signal.setitimer(signal.ITIMER_REAL, min(trial.load_within, 86_400))
        agent = load(trial.source)
        signal.setitimer(signal.ITIMER_REAL, 0)
        for line in uvloop.run(_summarise(agent, trial)).lines():
            os.write(1, _FINDING.encode() + msgspec.json.encode(line) + b"\n")
    except BaseException as error:
        os.write(2, users_traceback(error).encode(errors="replace"))
        status = 1
    os._exit(status)
