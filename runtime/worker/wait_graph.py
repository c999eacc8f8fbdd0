"""Finds work that can never start, because what holds its key or every slot waits for it."""

from collections.abc import Mapping

from msgspec import Struct

Work = tuple[str, str]  # A member, and the id of a request there.


class Waits(Struct):
    """One member's jobs: what each running one waits for, and those that wait for a slot."""

    running: dict[str, list[Work]]
    queued: list[str]
    # For each actor that is in use, and each nested call that waits for one, what it waits for.
    keyed: dict[str, list[Work]] = {}


def stuck(waits: Mapping[str, Waits]) -> set[Work]:
    """The work that can never finish. Work that `waits` does not describe is assumed to finish."""
    left = {
        (m, id) for m, jobs in waits.items() for id in (*jobs.running, *jobs.queued, *jobs.keyed)
    }
    while True:
        before = len(left)
        for member, jobs in waits.items():
            left -= {(member, id) for id, needs in jobs.running.items() if left.isdisjoint(needs)}
            left -= {(member, id) for id, needs in jobs.keyed.items() if left.isdisjoint(needs)}
            if not jobs.running or any((member, id) not in left for id in jobs.running):
                left -= {(member, id) for id in jobs.queued}
        if len(left) == before:
            return left


def cycle_through(member: str, waits: Mapping[str, Waits], blocked: set[Work]) -> list[str]:
    """The members on a shortest cycle from one of `member`'s slots back to its queue, if any."""
    paths = [([member], (member, id)) for id in sorted(waits[member].running)]
    seen = {work for _, work in paths}
    for path, (holder, id) in paths:
        if (holder, id) not in blocked:
            continue
        jobs = waits[holder]
        if id in jobs.running:
            steps = [([*path, work[0]], work) for work in jobs.running[id]]
        elif id in jobs.keyed:
            steps = [(path, work) for work in jobs.keyed[id]]
        elif holder == member:
            return path
        else:
            steps = [(path, (holder, running)) for running in sorted(jobs.running)]
        paths.extend(step for step in steps if step[1] not in seen)
        seen.update(work for _, work in steps)
    return []


def cycle_of_keys(start: Work, waits: Mapping[str, Waits], blocked: set[Work]) -> list[Work]:
    """The work on a shortest cycle from `start` back to itself, if any."""
    paths, seen = [[start]], set[Work]()
    for path in paths:
        member, id = path[-1]
        jobs = waits[member]
        slots = [(member, running) for running in sorted(jobs.running)]
        for work in jobs.running.get(id) or jobs.keyed.get(id) or slots:
            if work == start:
                return path
            if work in blocked and work not in seen:
                seen.add(work)
                paths.append([*path, work])
    return []
