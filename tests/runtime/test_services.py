"""The task group that owns long-lived tasks."""

import asyncio

from covey.runtime.core.services import Services


class Sleeper:
    def __init__(self):
        self.began, self.ended = asyncio.Event(), asyncio.Event()

    async def run(self):
        self.began.set()
        try:
            await asyncio.Future()
        finally:
            self.ended.set()


async def test_a_failure_cancels_its_siblings_and_reaches_the_owner():
    services, sibling, error = Services(), Sleeper(), RuntimeError("broken")

    async def fail():
        await sibling.began.wait()
        raise error

    services.start(sibling.run)
    services.start(fail)
    assert await services.failure is error
    await sibling.ended.wait()
    await services.close()


async def test_a_cancellation_ends_only_one_service():
    services, never, first, last = Services(), Sleeper(), Sleeper(), Sleeper()

    async def awaits_something_cancelled():
        raise asyncio.CancelledError

    services.start(never.run)()
    services.start(awaits_something_cancelled)
    cancel = services.start(first.run)
    services.start(last.run)
    await last.began.wait()
    cancel()
    await first.ended.wait()
    assert not never.began.is_set() and not last.ended.is_set()
    await asyncio.create_task(services.close())
    assert last.ended.is_set() and not services.failure.done()
