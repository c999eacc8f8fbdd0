"""Tries roles' code in children, so that a launcher never imports anyone's code itself."""

import asyncio
import contextlib
import socket
from collections import defaultdict
from collections.abc import Mapping

import msgspec

from covey.runtime.launcher.children import ProcessGroup, describe_exit
from covey.runtime.launcher.config import RoleConfig
from covey.runtime.launcher.loading import LoadReport
from covey.runtime.launcher.templates import Recipe, TemplateFailed, Templates

_LOADER = LoadReport.__module__


async def inspect(templates: Templates, roles: Mapping[str, RoleConfig]) -> dict[str, LoadReport]:
    """Say how loading each role went. Templates learn which libraries their roles use."""
    alike = defaultdict[Recipe, dict[str, RoleConfig]](dict)
    for role, settings in roles.items():
        alike[Recipe.of(settings)][role] = settings
        if settings.run.startswith("covey.agents:"):  # This spares the trial its own import.
            templates.share(settings, [settings.run])
    reports: dict[str, LoadReport] = {}

    async def try_together(some: dict[str, RoleConfig]) -> None:
        try:
            found = await _load(templates, list(some.values()))
        except TemplateFailed as error:
            found = [LoadReport(problem=str(error), place=(error.setting,))] * len(some)
        for (role, settings), report in zip(some.items(), found, strict=True):
            templates.share(settings, report.libraries)
            reports[role] = report

    await asyncio.gather(*map(try_together, alike.values()))
    return {role: reports[role] for role in roles}


async def _load(templates: Templates, roles: list[RoleConfig]) -> list[LoadReport]:
    ours, theirs = socket.socketpair()
    with contextlib.closing(ProcessGroup()) as group, ours:
        with theirs:
            child = await templates.fork(
                roles[0], _LOADER, group, lambda _: None, [theirs.fileno()]
            )
        await child.feed(msgspec.json.encode(list(map(templates.source, roles))))
        ours.setblocking(False)
        written, loop = b"", asyncio.get_running_loop()
        while not written.endswith(b"\n") and (more := await loop.sock_recv(ours, 1 << 20)):
            written += more
        status = await child.wait()
    if written.endswith(b"\n"):
        return msgspec.json.decode(written, type=list[LoadReport])
    said = await child.output_tail()
    problem = f"Importing the agents ended the process: {describe_exit(status)}. {said}"
    return [LoadReport(problem=problem)] * len(roles)
