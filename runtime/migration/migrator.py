"""Runs a fleet's migration: one process at a time, and from where the last one stopped.

The fleet's stamp is its lock, its progress and its fence. It is written in the new format before
any data changes, and a process of an earlier release fails when it reads that.
"""

import asyncio
from functools import partial

from msgspec.structs import replace

from covey.protocol import Conflict, LaunchError, Member
from covey.runtime.bus.connection import NoResponders, Unanswered
from covey.runtime.client.fleet import Fleet
from covey.runtime.membership import lifecycle
from covey.runtime.membership.node import Node
from covey.runtime.membership.registry import FORMAT
from covey.runtime.membership.scaling import Report
from covey.runtime.migration.steps import STEPS
from covey.runtime.migration.survivors import survivors

# A migrator is given up after this many seconds without a connection, or without an answer.
_GONE, _SILENT = 1.0, 30.0
_ASK_EVERY = 0.1
_NAMED = 5


async def migrate(node: Node, report: Report) -> None:
    """Return once the fleet has this release's format. `node` was started with `any_format`.

    Raises:
        LaunchError: A process of the earlier release is alive.
    """
    registry = node.registry
    while (stamp := registry.stamp).format < FORMAT:
        if stamp.migrator not in ("", node.me):
            report(f"waiting for {stamp.migrator}, which began to migrate the stored data")
            if await _has_let_go(node, stamp.migrator):
                continue
        try:
            await _migrate_once(node, report)
        except Conflict:
            await registry.refresh()


async def _migrate_once(node: Node, report: Report) -> None:
    """Advance by one format. Raises Conflict if another process has taken the work."""
    registry, stamp = node.registry, node.registry.stamp

    async def advance(**changes: object) -> None:
        nonlocal stamp
        stamp = await registry.put_stamp(replace(stamp, **changes))

    # The fence would stop a running fleet, so the first look comes before it. The second finds
    # any member that joined in between.
    asked = registry.view.alive
    await _refuse_survivors(node, asked)
    await advance(migrator=node.me)
    await _refuse_survivors(node, [m for m in registry.view.alive if m not in asked])
    die = partial(lifecycle.apply, event="die", cause="it was gone when the fleet was upgraded")
    await asyncio.gather(*(registry.update(member.id, die) for member in registry.view.alive))

    target = stamp.format + 1
    report(f"migrating the stored data from format {stamp.format} to {target}; it is safe to stop")
    fleet = Fleet(node)
    for number, step in enumerate(steps := STEPS[target], 1):
        if step.name not in stamp.done:
            report(f"step {number} of {len(steps)}: {step.doing}")
            await step.run(fleet, report)
            await advance(done=(*stamp.done, step.name))
    await advance(format=target, migrator="", done=())
    node.events.emit("migrated", format=target)
    report(f"the stored data has format {target}")


async def _refuse_survivors(node: Node, members: list[Member]) -> None:
    stamp = node.registry.stamp
    if not (alive := await survivors(node, members)):
        return
    await node.registry.refresh()
    if node.registry.stamp != stamp:
        raise Conflict("Another launcher migrated the fleet, so these may be its members.")
    more = f" and {len(alive) - _NAMED} more" if len(alive) > _NAMED else ""
    raise LaunchError(
        f"The fleet {node.subjects.fleet!r} is still used by an earlier covey: "
        f"{', '.join(alive[:_NAMED])}{more}. Its data must be migrated, and the two cannot share "
        "it. Stop every launcher, gateway and client of the earlier covey, then start this again."
    )


async def _has_let_go(node: Node, migrator: str) -> bool:
    """Wait until the migrator is lost, which gives False, or is no longer the one in the stamp."""
    now = node.services.clock.monotonic
    heard = now()
    while node.registry.stamp.migrator == migrator:
        try:
            await node.command(migrator, "ping")
            heard = now()
        except Unanswered as silence:
            if now() - heard > (_GONE if isinstance(silence, NoResponders) else _SILENT):
                return False
        await asyncio.sleep(_ASK_EVERY)
        await node.registry.refresh()
    return True
