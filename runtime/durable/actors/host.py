"""A replica's actors. Each is loaded under a lease when it has work, and evicted when it is idle.

Callers send a key's calls to one replica, so a lease is seldom contested. A task or a timer runs
on whichever replica pulled it, which asks the holder, if there is one, to hand the actor over.
"""

import asyncio
import contextlib
import heapq
from collections.abc import Coroutine, Iterator
from typing import Any

from covey.protocol import BusError, CoveyError, Failure
from covey.protocol.guard import failure_of
from covey.runtime.calls.ordering import needs_key
from covey.runtime.core.durations import backoff
from covey.runtime.core.job import MOST_PASSIVE, Job
from covey.runtime.core.timers import Alarm
from covey.runtime.core.waiting import persistently
from covey.runtime.durable import records
from covey.runtime.durable.actors import metrics
from covey.runtime.durable.actors.loaded import LoadedActor
from covey.runtime.durable.actors.storage import address_for
from covey.runtime.durable.actors.surroundings import Surroundings
from covey.runtime.durable.actors.turn import ActorTurn
from covey.runtime.durable.keyed_records import ACTORS, Address, Rest, blank, rested
from covey.runtime.durable.records import Lease, WorkRecord
from covey.runtime.durable.running import TaskJob
from covey.runtime.durable.turns import WorkTurn

# An actor that has had no call or task for this long is evicted, as are the idlest of too many.
IDLE_AFTER = 10.0
_MOST_LOADED, _MOST_BYTES = MOST_PASSIVE, 128 << 20
_LOOK_EVERY = 0.5
# After handing an actor over, a replica leaves the other this long to take it.
_GIVE_WAY = 0.02
# After this many tries at a lease, its holder is asked whether it really has it.
_DOUBT_EVERY = 16
# A task that waits this long for the one before it goes back to its queue, to free its share.
_LONGEST_WAIT_IN_LINE = 30.0


class ActorHost:
    def __init__(self, around: Surroundings) -> None:
        self._around, self._node, self._storage = around, around.node, around.tasks.storage
        self._monotonic, self._spawn = around.monotonic, around.services.spawn
        self.actors: dict[str, LoadedActor] = {}
        self._keepers: dict[LoadedActor, asyncio.Task[None]] = {}
        self._in_line: dict[Job, asyncio.Task[None]] = {}
        self._looks = Alarm(around.services, self._look)
        self._node.commands.register("release_actor", self._release)
        self._node.commands.register("is_sending", self._is_sending)
        self._node.registry.on_change(lambda view: self._looks.set(0))

    @property
    def in_hand(self) -> int:
        return len(self.actors) + len(self._in_line)

    async def open(self) -> None:
        await self._around.tasks.work.open(ACTORS + self._around.role, self._around.role)
        await self._around.storage.open()

    def accept(self, job: Job) -> None:
        """Take a job of an actor's handler, and submit it once it may use its actor."""
        request = job.request
        if (key := request.key) is None or not (
            request.place or job.handler.read_only or isinstance(job, TaskJob)
        ):
            job.done = True
            job.fail(Failure.of(needs_key(self._around.role, job.handler.name)))
        elif job.handler.read_only:
            self._hold(job, self._read(job, key))
        elif request.place is None and isinstance(job, TaskJob) and job.record.after:
            self._hold(job, self._wait_in_line(job, key))
        else:
            self._enqueue(job, key)

    async def take_turn(self, turn: WorkTurn) -> Rest:
        """The queue has leased an actor: a timer is near, or its last holder was lost."""
        await persistently(self.open)
        actor = self._actor(turn.address.key)
        actor.evicted = not actor.turns.waiting
        with self._using(actor):
            async with actor.lock:
                return await actor.serve(turn.record)

    def waits(self) -> Iterator[tuple[str, str, Job | None, list[Job]]]:
        """Each busy actor's name, other replica, running job and waiting nested calls."""
        for key, actor in self.actors.items():
            if (turns := actor.turns).current or turns.waiting:
                nested = [job for job in turns.waiting if job.request.chain and not job.done]
                yield f"{self._around.role}[{key!r}]", actor.holder, turns.current, nested

    def drop_all(self) -> None:
        """Stop at once. The leases are given up if that is still possible."""
        actors, self.actors = self.actors, {}
        for job, waiting in self._in_line.items():
            waiting.cancel()
            job.give_back()
        for actor in actors.values():
            actor.dropped = True
            actor.turns.abandon()
            while actor.turns.waiting:
                actor.turns.waiting.popleft().give_back()
            actor.wake()

    async def close(self, within: float) -> None:
        if self._keepers:
            await asyncio.wait(self._keepers.values(), timeout=within)

    def _enqueue(self, job: Job, key: str) -> None:
        actor = self.actors.get(key) or self._actor(key)
        actor.used_at, actor.evicted, turns = self._monotonic(), False, actor.turns
        turns.waiting.append(job)
        if not actor.users:
            self._keep(actor)
        elif turns.current is None:
            turns.advance()

    def _actor(self, key: str) -> LoadedActor:
        if key not in self.actors:
            self.actors[key] = LoadedActor(self._around, key)
            crowded = len(self.actors) > _MOST_LOADED
            self._looks.set(self._monotonic() + (0 if crowded else _LOOK_EVERY))
        return self.actors[key]

    def _hold(self, job: Job, work: Coroutine[Any, Any, None]) -> None:
        self._in_line[job] = self._spawn(work)
        self._in_line[job].add_done_callback(lambda _: self._in_line.pop(job))
        self._looks.set(self._monotonic() + _LOOK_EVERY)

    async def _read(self, job: Job, key: str) -> None:
        """The head is always read, since only the server knows that nobody else has committed."""
        around, actor = self._around, self.actors.get(key)
        try:
            await persistently(around.storage.open)
            known = actor.stored if actor else None
            stored = await persistently(around.storage.read, around.role, key, known)
            state = around.codec.load(key, stored.state)
        except Exception as error:  # A model's own validators may raise anything.
            job.done = True
            job.fail(failure_of(error, raised=False))
            return
        if not job.done:
            job.turn = ActorTurn(state, around.handlers, _tell, False)
            around.executor.submit(job)

    async def _wait_in_line(self, job: TaskJob, key: str) -> None:
        """A task follows the one that its process submitted before it, unless that is retried."""
        before, until = job.record.after, self._around.tasks.watcher.until
        try:
            async with asyncio.timeout(_LONGEST_WAIT_IN_LINE), contextlib.AsyncExitStack() as exits:
                # The earlier task may need this one's place under its tenant's cap.
                if job.uncounted and await self._must_wait(before):
                    await exits.enter_async_context(job.uncounted())
                while before and (record := (await until([before], _has_had_turn)).get(before)):
                    before = record.after if record.state == "cancelled" else ""
        except (TimeoutError, BusError):
            job.give_back()
        else:
            self._enqueue(job, key)

    async def _must_wait(self, before: str) -> bool:
        record = (await self._storage.table.read([before])).get(before)
        return bool(record and (record.state == "cancelled" or not _has_had_turn(record)))

    @contextlib.contextmanager
    def _using(self, actor: LoadedActor) -> Iterator[None]:
        actor.users += 1
        try:
            yield
        finally:
            self._let_go(actor)

    def _let_go(self, actor: LoadedActor) -> None:
        actor.users -= 1
        if actor.users or actor.dropped:
            return
        if actor.turns.waiting or actor.turns.current:
            self._keep(actor)
        else:
            del self.actors[actor.key]

    def _keep(self, actor: LoadedActor) -> None:
        def ended(keeper: asyncio.Task[None]) -> None:
            del self._keepers[actor]
            actor.dropped |= keeper.cancelled()
            self._let_go(actor)

        actor.users += 1
        self._keepers[actor] = self._spawn(self._lease_and_serve(actor))
        self._keepers[actor].add_done_callback(ended)

    async def _lease_and_serve(self, actor: LoadedActor) -> None:
        address = address_for(self._around.role, actor.key)
        if actor.wanted:
            await asyncio.sleep(_GIVE_WAY)
        try:
            await persistently(self.open)
            if not (record := await self._lease(actor, address)):
                return
            rest = Rest(more=True)
            try:
                async with actor.lock:
                    rest = await actor.serve(record)
            except CoveyError:
                await self._rest(address, record, rest)
                raise
            await self._rest(address, record, rest)
        except CoveyError as error:  # It cannot be read, as when a later covey wrote it.
            while actor.turns.waiting:
                self._around.executor.fail(actor.turns.waiting.popleft(), error)

    async def _lease(self, actor: LoadedActor, address: Address) -> WorkRecord | None:
        """None if it is no longer needed, or the queue has leased it to this replica."""
        keyed, id, turns, tries = self._storage.keyed, address.id, actor.turns, 0
        before = await persistently(keyed.table.read, [id])
        while not actor.dropped and not actor.lock.locked():
            if not turns.current and all(job.done for job in turns.waiting):
                turns.waiting.clear()
                break
            me, view, now = self._around.me(), self._node.registry.view, self._storage.now()
            record = before.get(id) or blank(address, now=now)
            held = record.claim and not record.claim.is_lost(view, now=now)
            if not held and view.holds(me):
                claim = Lease(
                    me.id, me.incarnation, view.sequence, next(self._node.ids), now, False
                )
                planned = {id: records.claimed(record, claim, view)}
                before = await persistently(keyed.write, planned, before)
                if id in before and before[id].claim == claim:
                    return before[id]
                continue
            if record.claim and record.claim.member != me.id:
                actor.holder = record.claim.member
                self._spawn(self._ask_for(actor.holder, actor.key))
            if record.claim and tries and not tries % _DOUBT_EVERY:
                self._spawn(keyed.check_holder(id, record.claim))
            await asyncio.sleep(backoff(tries := tries + 1, first=0.002, longest=0.03))
            before = await persistently(keyed.table.read, [id])
        return None

    async def _rest(self, address: Address, leased: WorkRecord, rest: Rest) -> None:
        id, record = address.id, leased
        while record.claim == leased.claim:
            planned = {id: rested(record, rest, now=self._storage.now())}
            stored = await persistently(self._storage.keyed.write, planned, {id: record})
            if id not in stored:
                return
            record = stored[id]

    async def _ask_for(self, holder: str, key: str) -> None:
        with contextlib.suppress(CoveyError):
            await self._node.command(holder, "release_actor", key)

    def _release(self, key: str) -> None:
        if (actor := self.actors.get(key)) and actor.stored:
            actor.wanted = True
            actor.wake()

    def _is_sending(self, _: None) -> bool:
        return any(actor.is_sending for actor in self.actors.values())

    def _look(self, monotonic: float) -> None:
        around, actors = self._around, list(self.actors.values())
        now, draining = around.now(), around.draining
        around.stats.set(metrics.LOADED, to=len(actors))
        size = sum(len(actor.turns.state) for actor in actors)
        excess = max(len(actors) - _MOST_LOADED * 9 // 10, len(actors) // 4 * (size > _MOST_BYTES))
        for actor in heapq.nsmallest(excess, actors, key=lambda actor: actor.used_at):
            actor.evicted = True
        for actor in actors:
            actor.evicted |= draining or actor.used_at + IDLE_AFTER < monotonic
            actor.look(now)
        for job, waiting in self._in_line.items():
            if job.done or (draining and not job.handler.read_only):
                waiting.cancel()
                job.give_back()
        if actors or self._in_line:
            self._looks.set(monotonic + (_GIVE_WAY if draining else _LOOK_EVERY))


def _has_had_turn(record: WorkRecord) -> bool:
    return bool(record.finished) or any(not attempt.crashed for attempt in record.history)


def _tell(job: Job, outcome: bytes | Failure | None) -> None:
    if outcome is None:
        job.dropped()
    elif isinstance(outcome, Failure):
        job.fail(outcome)
    else:
        job.succeed(outcome)
