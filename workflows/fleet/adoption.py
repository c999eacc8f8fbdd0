"""Makes the records of threads agree with their logs, after a migration or a restore."""

import asyncio
from collections.abc import Collection

import msgspec

from covey.runtime import Fleet
from covey.runtime.durable.keyed import Address
from covey.runtime.membership.scaling import Report
from covey.workflows.errors import WorkflowError
from covey.workflows.fleet.saver import JetStreamSaver, ThreadStanding


async def adopt_threads(fleet: Fleet, threads: Collection[Address], report: Report) -> None:
    """List each thread in the state that its log gives, and queue those with a run to do.

    It is safe to repeat. A thread that has no log is passed over.
    """
    saver = JetStreamSaver(fleet)

    async def read(thread: Address) -> ThreadStanding | None:
        try:
            return await saver.standing(thread.key)
        except (WorkflowError, msgspec.DecodeError) as error:
            # One damaged thread must not keep a whole fleet down.
            report(f"the thread {thread.key!r} cannot be read, and is listed as failed: {error}")
            return ThreadStanding(thread, "failed", None, open=False)

    found = await asyncio.gather(*map(read, threads))
    await fleet.work.adopt_all((s.address, s.state, s.alarm) for s in found if s)
