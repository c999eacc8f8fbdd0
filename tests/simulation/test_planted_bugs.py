"""The simulation is worth trusting only if it finds bugs that are known to be there."""

import pytest
from msgspec.structs import replace

from covey.bench.chaos.checker import LOST, TWO_RESULTS
from covey.runtime.durable import records
from covey.runtime.durable.storage import WorkStorage
from covey.runtime.storage.writer import Writer
from covey.runtime.storage.writes import Repeater
from covey.runtime.worker.worker import Worker
from tests.simulation.keyed import OVERLAP
from tests.simulation.scenario import FALSE_CONFLICT, REPEATED, simulate


def a_lost_holder_may_still_write(patch):
    write = WorkStorage.write

    async def unfenced(storage, planned, before):
        if before and all(record.claim for record in before.values()):
            before = await storage.table.read(before)
        return await write(storage, planned, before)

    patch(WorkStorage, "write", unfenced)


def a_live_holder_loses_its_lease(patch):
    patch(records.Lease, "is_lost", lambda lease, view, *, now: now > lease.at + 0.2)


def work_is_handed_over_with_no_ticket(patch):
    released = records.released

    def unannounced(record, **options):
        return replace(released(record, **options), turn=record.turn)

    patch(records, "released", unannounced)


def a_drain_does_not_wait_for_running_work(patch):
    patch(Worker, "_unfinished", lambda worker: 0)


def a_refused_batch_is_acknowledged(patch):
    failed = Writer._failed

    def acknowledged(writer, group, error):
        for write in group[1:]:
            write.done.set_result(1)
        failed(writer, group[:1], error)

    patch(Writer, "_failed", acknowledged)


def a_repeated_write_conflicts_with_itself(patch):
    async def never_found(repeater, write):
        return None

    patch(Repeater, "_find", never_found)


# Each bug has the faults and the work that can expose it, and the guarantee that it breaks.
BUGS = {
    # Fencing.
    a_lost_holder_may_still_write: (["freeze"], ["batch"], TWO_RESULTS),
    a_live_holder_loses_its_lease: (["delay"], ["input"], OVERLAP),
    # Hand-over.
    work_is_handed_over_with_no_ticket: (["evict"], ["run"], LOST),
    a_drain_does_not_wait_for_running_work: (["drain"], ["task"], REPEATED),
    # Group commit.
    a_refused_batch_is_acknowledged: (["lose"], ["write"], LOST),
    a_repeated_write_conflicts_with_itself: (["lose_acks"], ["write"], FALSE_CONFLICT),
}


@pytest.mark.parametrize("plant", BUGS, ids=lambda plant: plant.__name__)
@pytest.mark.heavy
def test_the_simulation_finds(plant):
    faults, kinds, broken = BUGS[plant]

    def violations(seed):
        return simulate(seed, faults=faults, kinds=kinds).violations

    with pytest.MonkeyPatch.context() as patching:
        plant(patching.setattr)
        seed = next((seed for seed in range(100) if broken in violations(seed)), None)
    assert seed is not None
    assert not violations(seed)
