"""An actor in a replica's memory: it commits its turns, answers them, and comes to rest."""

import asyncio
import contextlib
import math

from covey.protocol import BusError, Conflict, CoveyError, Failure, LimitExceeded, StorageFull
from covey.runtime.core.job import SUSPECT_CRASHES
from covey.runtime.core.waiting import persistently
from covey.runtime.durable.actors import metrics, outbox
from covey.runtime.durable.actors.books import OutboxTask, read_books, write_books
from covey.runtime.durable.actors.storage import StoredActor, head_key
from covey.runtime.durable.actors.surroundings import Surroundings
from covey.runtime.durable.actors.turns import TurnQueue
from covey.runtime.durable.keyed_records import Rest
from covey.runtime.durable.records import WorkRecord

# A resting actor is loaded this long before a timer is due, so that loading does not make it late.
_PRELOAD = 1.0
# An actor stays loaded for a timer that is this near.
NEAR = 2.0
# When another replica wants the actor, turns go on until it has been here this long.
_TIME_SLICE = 0.05
# Sends that could not be delivered are tried again after this long.
_RETRY_AFTER = 5.0
_MOST_TASK_ANSWERS = 32
_AFTER_REFUSAL = 1.0


class LoadedActor:
    """It exists while it has jobs or a lease. Its turns run only inside `serve`."""

    def __init__(self, around: Surroundings, key: str) -> None:
        self._around, self.key, self._name = around, key, head_key(around.role, key)
        self.turns = TurnQueue(around, key, self.wake)
        self.stored: StoredActor | None = None
        self.users = 0  # How many tasks hold its lease or are getting it.
        self.holder = ""  # The replica that has the lease, while that is another.
        self.used_at = -math.inf  # When it last had a call or a task.
        self.evicted = self.wanted = self.dropped = False
        self.lock = asyncio.Lock()
        self._news: asyncio.Future[None] | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._loaded_at, self._due, self._suspect = 0.0, math.inf, False
        # Sends that are committed and not yet delivered.
        self._unsent: dict[str, OutboxTask] = {}
        self._settling: asyncio.Task[None] | None = None
        self._settled_at = -math.inf

    @property
    def is_sending(self) -> bool:
        return bool(self.stored and self.turns.books.outbox)

    def wake(self) -> None:
        if (news := self._news) and not news.done():
            news.set_result(None)

    def look(self, now: float) -> None:
        """Called now and then, with the server's time, for what no event announces."""
        if self._due < now + NEAR or self._around.draining:
            self.turns.timers_changed = True
            self.wake()
        elif self.evicted or self.turns.books.outbox:
            self.wake()

    async def serve(self, leased: WorkRecord) -> Rest:
        """Take turns under a lease that the caller holds, until it is time to give that up."""
        self._suspect, self.wanted, self.holder = leased.crashes >= SUSPECT_CRASHES, False, ""
        try:
            while not self.dropped:
                try:
                    await self._load(fence=leased.interrupted)
                    return await self._take_turns()
                except (StorageFull, LimitExceeded) as error:
                    await self._refuse(error)
                except (Conflict, BusError):
                    # Another has the lease, or the write is in doubt. The lease's record knows.
                    self._around.stats.add(metrics.CONFLICTS)
                    break
            return Rest(more=True)
        finally:
            self._unload()

    def _unload(self) -> None:
        self.turns.abandon()
        self.stored, self._due = None, math.inf
        for pending in (self._alarm, self._settling):
            if pending:
                pending.cancel()
        self._alarm = self._settling = None

    async def _load(self, *, fence: bool) -> None:
        around, turns = self._around, self.turns
        while turns.current:  # A handler from before was cancelled, and has not ended yet.
            self._news = around.services.loop.create_future()
            await self._news
        read = around.storage.take_over if fence else around.storage.read
        self.stored = await persistently(read, around.role, self.key)
        around.stats.add(metrics.LOADS)
        turns.reset(self.stored)
        turns.dirty = turns.books.forget_callers(now=around.now()) and not turns.state
        self._unsent, self._settled_at = dict(turns.books.outbox), -math.inf
        self._loaded_at, turns.open = around.monotonic(), not self.dropped
        self._watch_timers()
        turns.advance()

    async def _take_turns(self) -> Rest:
        around, turns = self._around, self.turns
        create_future = around.services.loop.create_future
        while not self.dropped:
            books = turns.books
            if self.wanted and around.monotonic() > self._loaded_at + _TIME_SLICE:
                turns.open = False
            if turns.timers_changed:
                self._watch_timers()
            if self._unsent or len(books.tasks) > _MOST_TASK_ANSWERS:
                self._settle_if_due()
            if turns.dirty:
                old, state = self.stored, turns.state
                assert old
                if len(books.sessions) > 1:
                    books.forget_callers(now=around.now())
                data, sends = write_books(books), books.outbox.copy()
                answers, turns.dirty = len(turns.unanswered), False
                if len(state) > len(old.state) or (sends and len(data) > len(old.books)):
                    await self._admit(len(state) + len(data) - len(old.state) - len(old.books))
                self.stored = await around.storage.write(around.role, self._name, old, state, data)
                self._committed(answers, sends)
            elif (self.evicted or self.wanted) and (rest := self._rest()):
                if rest.state is None and self.stored and self.stored.revision:
                    await self._free_parts(self.stored)
                return rest
            else:
                self._news = create_future()
                await self._news
        return Rest(more=True)

    async def _free_parts(self, stored: StoredActor) -> None:
        """A replica that died as it deleted the actor may have left some."""
        self.turns.open = False
        await self._around.storage.free_parts(self._around.role, self.key, before=stored.revision)

    async def _admit(self, growth: int) -> None:
        """Calls are new work. Tasks and timers were accepted, and may go past the budget."""
        budgets = self._around.node.budgets
        is_new = any(job.request.place for job, _ in self.turns.unanswered)
        await (budgets.admit if is_new else budgets.spend)("actors", max(growth, 1))

    def _committed(self, answers: int, sends: dict[str, OutboxTask]) -> None:
        turns = self.turns
        told, turns.unanswered = turns.unanswered[:answers], turns.unanswered[answers:]
        for job, outcome in told:
            if isinstance(outcome, Failure):
                job.fail(outcome)
            else:
                job.succeed(outcome)
        self._around.stats.table[metrics.TURNS][()][0] += len(told)
        if sends:
            unsent = {id: send for id, send in sends.items() if id in turns.books.outbox}
            if unsent.keys() - self._unsent.keys():
                self._settled_at = -math.inf
            self._unsent = unsent
        if turns.waiting:
            turns.advance()

    async def _refuse(self, error: CoveyError) -> None:
        """There is no room for the commit. Its calls fail, and its tasks and timers wait."""
        turns = self.turns
        assert self.stored
        before, new, rest = read_books(self.stored.books), False, []
        for job, outcome in turns.unanswered:
            # A resent call whose turn was committed earlier must not be told that it failed.
            if (place := job.request.place) and before.judge(place) != "repeat":
                job.fail(Failure.of(error))
                new = True
            else:
                rest.append((job, outcome))
        turns.unanswered = rest
        self._unload()
        if not new:
            await asyncio.sleep(_AFTER_REFUSAL)

    def _watch_timers(self) -> None:
        around, turns = self._around, self.turns
        turns.timers_changed, self._due = False, turns.books.next_due()
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None
        if around.draining:
            turns.drop_timers()
        elif (wait := self._due - around.now()) < NEAR and not around.paused:
            if wait <= 0:
                turns.ring(suspect=self._suspect)
            else:
                self._alarm = around.services.later(wait + 0.001, self._watch_timers)

    def _settle_if_due(self) -> None:
        around = self._around
        pause = _RETRY_AFTER if self._unsent else _RETRY_AFTER / 20
        if not self._settling and around.monotonic() > self._settled_at + pause:
            self._settled_at = around.monotonic()
            self._settling = around.services.spawn(self._settle())

    async def _settle(self) -> None:
        """Deliver the outbox, and then drop from the books what the tasks' records now hold."""
        around, turns, books = self._around, self.turns, self.turns.books
        answers = dict(books.tasks)
        delivered = await outbox.deliver(around.tasks, dict(self._unsent))
        finished = await outbox.finished(around.tasks, answers) if answers else []
        now = around.tasks.storage.unskipped()
        with contextlib.suppress(BusError):
            if (delivered or finished) and not await around.storage.is_backed_up_now(now=now):
                for id in delivered:
                    books.outbox.pop(id, None)
                    self._unsent.pop(id, None)
                for id in finished:
                    if books.tasks.get(id) is answers[id]:
                        del books.tasks[id]
                around.stats.add(metrics.SENDS, by=len(delivered))
                turns.dirty = True
        self._settling = None
        self.wake()

    def _rest(self) -> Rest | None:
        """How to leave the actor, or None if it must stay for now."""
        around, turns, books = self._around, self.turns, self.turns.books
        if turns.current or (turns.open and turns.waiting):
            return None
        now, due = around.now(), books.next_due()
        if not (self.wanted or around.draining):
            if due < now + NEAR and not around.paused:
                return None
            if books.tasks and self._settled_at <= self.used_at + _RETRY_AFTER:
                self._settle_if_due()
        if self._settling:
            return None
        alarm = min(due - _PRELOAD, now + _RETRY_AFTER if books.outbox else math.inf)
        if turns.state:
            return Rest("done", alarm if alarm < math.inf else None)
        # A deleted actor is loaded once more, to drop its callers' answers.
        expiry = max((session.expires for session in books.sessions.values()), default=math.inf)
        alarm = min(alarm, max(expiry, now) + NEAR)
        return Rest("cancelled", alarm) if alarm < math.inf else Rest(None)
