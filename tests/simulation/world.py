"""Virtual time, and processes that each have an event loop of their own within it."""

import asyncio
import contextlib
import gc
import hashlib
import heapq
import itertools
import sys
from random import Random
from unittest import mock

from anyio._backends._asyncio import CancelScope

from covey.runtime.calls.call import OpenCall
from covey.runtime.core.clock import Clock
from covey.runtime.core.job import Job
from covey.runtime.core.system import System
from covey.workflows.engine import run as workflow_run

EPOCH = 1_800_000_000.0
# A turn of a loop takes a little time, so that processes interleave and no spin stops the clock.
_TURN = 2e-5
_MOST_STEPS = 3_000_000


class Stuck(Exception):
    """The simulated code waits for ever, or spins."""


class _Future(asyncio.Future):
    pass


class _Task(asyncio.Task):
    pass


# Sets of these would be ordered by memory address, which no seed fixes.
_KEPT_IN_SETS = (_Future, _Task, CancelScope, Job, OpenCall)


class World:
    """Runs one thing at a time, in an order that the seed alone decides."""

    def __init__(self, seed):
        self.seed, self.now = seed, 0.0
        self.processes, self.trace, self.crashes = {}, [], []
        self._agenda, self._order = [], itertools.count()
        self._hashes = {}
        self._chance = self.chance("turns")

    def chance(self, purpose):
        """Each purpose has its own series, so that a change to one leaves the others alone."""
        return Random(f"{self.seed} {purpose}")

    def at(self, time, action, *args):
        heapq.heappush(self._agenda, (time, next(self._order), action, args))

    def after(self, delay, action, *args):
        self.at(self.now + delay, action, *args)

    def note(self, *what):
        self.trace.append((self.now, *what))

    def digest(self):
        return hashlib.sha256(repr(self.trace).encode()).hexdigest()

    def run(self, until, *, within):
        """Whether `until()` came true in so many virtual seconds."""
        agenda, end = self._agenda, self.now + within
        for _ in range(_MOST_STEPS):
            if until():
                return True
            if not agenda or agenda[0][0] > end:
                self.now = end
                return False
            time, _, action, args = heapq.heappop(agenda)
            self.now = max(self.now, time)
            action(*args)
        raise Stuck(f"Something spins at {self.now:.3f} s.")

    def finish(self, task, *, within=120):
        if not self.run(task.done, within=within):
            raise Stuck(f"{task.get_coro().__qualname__} has not ended after {within} s.")
        return task.result()

    @contextlib.contextmanager
    def running(self):
        """Inside, nothing depends on addresses or on when the garbage collector runs."""

        def seeded_hash(thing):
            # The thing is kept, so that its address is not used again.
            if id(thing) not in self._hashes:
                self._hashes[id(thing)] = hashes.getrandbits(60), thing
            return self._hashes[id(thing)][0]

        hashes = self.chance("hashes")
        with contextlib.ExitStack() as exits:
            for kind in _KEPT_IN_SETS:
                exits.enter_context(mock.patch.object(kind, "__hash__", seeded_hash))
            # Workflows also run with no fleet, so they take these from the standard library.
            exits.enter_context(mock.patch("os.urandom", self.chance("urandom").randbytes))
            exits.enter_context(mock.patch("time.time", lambda: EPOCH + self.now))
            exits.enter_context(mock.patch("time.monotonic", lambda: self.now))
            exits.enter_context(mock.patch.object(workflow_run, "perf_counter", lambda: self.now))
            exits.callback(sys.set_asyncgen_hooks, *sys.get_asyncgen_hooks())
            exits.callback(gc.enable)
            gc.disable()
            exits.callback(self._unwind)
            yield self

    def _unwind(self):
        """End every task, killed ones too, so that none is left to the garbage collector."""
        kept, self._agenda = (self.trace.copy(), self.crashes.copy()), []
        for process in self.processes.values():
            process.kill()
            process.state = "unwinding"
            process.turn()
        for _ in range(100):
            if not (tasks := [t for p in self.processes.values() for t in p.tasks]):
                break
            for task in tasks:
                task.cancel()
            self.run(lambda: False, within=0.01)
        self.trace, self.crashes = kept


class Process(asyncio.AbstractEventLoop):
    """It can be frozen or killed between any two turns of its loop. Its clocks are its own."""

    def __init__(self, world, name):
        self.world, self.pid = world, len(world.processes) + 1
        self.name, self.state = f"{name}/{self.pid}", "running"
        self.tasks, self.on_kill = {}, []
        world.processes[self.pid] = self
        chance = world.chance(self.name)
        self._boot, skew = chance.uniform(1e3, 1e4), chance.uniform(-30, 30)
        self.clock = Clock(self.time, lambda: EPOCH + world.now + skew)
        self.system = System(chance, self._can_run, lambda name: _SameLoop())
        self._ready, self._turn_due = [], False

    def kill(self):
        self.state = "dead"
        while self.on_kill:
            self.on_kill.pop()()

    def freeze(self):
        if self.state == "running":
            self.state = "frozen"

    def thaw(self):
        if self.state == "frozen":
            self.state = "running"
            self.turn()

    def turn(self):
        self._turn_due = False
        if self.state in ("dead", "frozen"):
            return
        ready, self._ready = self._ready, []
        sys.set_asyncgen_hooks(None, self._close_generator)
        asyncio._set_running_loop(self)
        try:
            for handle in ready:
                if not handle._cancelled:
                    handle._run()
        finally:
            asyncio._set_running_loop(None)

    def _can_run(self, pid):
        return self.world.processes[pid].state == "running"

    def _close_generator(self, generator):
        self.call_soon(lambda: self.create_task(generator.aclose()))

    def _enqueue(self, handle):
        if handle._cancelled:
            return
        self._ready.append(handle)
        if not self._turn_due:
            self._turn_due = True
            self.world.after(_TURN * (0.5 + self.world._chance.random()), self.turn)

    # The rest is what asyncio and anyio ask of a loop.

    def time(self):
        return self.world.now + self._boot

    def call_soon(self, callback, *args, context=None):
        self._enqueue(handle := asyncio.Handle(callback, args, self, context))
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        self.world.at(when - self._boot, self._enqueue, handle)
        return handle

    def create_future(self):
        return _Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        task = _Task(coro, loop=self, name=name, context=context)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def run_in_executor(self, executor, func, *args):
        raise NotImplementedError(f"{func} needs a thread, and the simulation has none.")

    def call_exception_handler(self, context):
        if "handle" in context:  # The others come from the garbage collector.
            self.world.crashes.append((self.name, context["exception"]))

    def get_task_factory(self):
        return _Task

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def _timer_handle_cancelled(self, handle):
        pass


class _SameLoop:
    """No handler blocks a simulated loop, so the heartbeat needs no thread."""

    async def run(self, work):
        return await work

    def stop(self):
        pass
