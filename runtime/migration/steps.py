"""What has to be done to a fleet's data to reach each format.

A step may be killed at any point and run again, so it must be safe to repeat. It may rely on the
steps before it, and on no member being alive.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from covey.protocol import Subjects
from covey.runtime.bus import jetstream
from covey.runtime.client.fleet import Fleet
from covey.runtime.membership.scaling import Report


class Step(NamedTuple):
    name: str  # This is stored once the step is done.
    doing: str
    run: Callable[[Fleet, Report], Awaitable[object]]


async def has_store(fleet: Fleet, name: str) -> bool:
    subjects = Subjects(fleet.name)
    return subjects.stream(name) in await jetstream.fleet_streams(fleet.connection, subjects)


# The keys are the formats that the steps lead to.
STEPS: dict[int, list[Step]] = {2: []}
