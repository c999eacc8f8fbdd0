"""Plays one round of a plan in simulated time, along the routes that a real fleet would use.

Each process is an event loop. In one turn it takes all that has arrived, and sends what that
leads to, one message to each neighbour. A turn occupies a core for as long as its costs add up to.

Processes that share cores share their caches too, so each wakes to find its code and data evicted.
Refilling is most of a light handler's cost. It grows with their number, and levels off once
nothing is left to evict: the share that survives is taken to fall as the root of that number.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import simpy

from covey.bench.lab.plans import Broadcast, Call, Exchange, Gather, Plan
from covey.bench.lab.trial import CLIENT, Trial
from covey.protocol.members import REDUCER, TOPIC
from covey.topologies import Routes

# Bytes of an envelope without its payload, and of each member that a scatter names.
_ENVELOPE, _TARGET = 190, 12

Then = Callable[[], None]
Message = list[tuple[int, Then]]  # each envelope's size, and what its arrival leads to
Steps = Generator[simpy.Event, Any, None]
Piece = tuple[int, int]  # an answer: for how many members, and its size

# What CPU time is charged for. A run of a handler is charged under the handler's name.
WAKINGS, MESSAGES, ENVELOPES, BYTES = "/wakings", "/messages", "/envelopes", "/bytes"
REFILLS, ROUNDS, SERVER = "/refills", "/rounds", "/server"


@dataclass(frozen=True)
class Costs:
    """Seconds of CPU for each thing that is counted, by kind of process."""

    agent: Mapping[str, float]
    client: Mapping[str, float]
    server: Mapping[str, float]
    size: int = 1  # of the smallest fleet measured, whose refills are part of the other costs


class _Process:
    def __init__(self, name: str, costs: Mapping[str, float]) -> None:
        self.name, self.costs = name, costs
        self.inbox: list[Then] = []
        self.outbox: defaultdict[str, Message] = defaultdict(list)
        self.owed, self.awake = 0.0, False
        self.attention: simpy.Resource | None = None
        self.counted = defaultdict[str, float](float)

    def charge(self, what: str, count: float = 1) -> None:
        self.counted[what] += count
        self.owed += count * self.costs.get(what, 0)

    def carry(self, message: Message) -> None:
        self.charge(MESSAGES)
        self.charge(ENVELOPES, len(message))
        self.charge(BYTES, sum(size for size, _ in message))


class Simulation:
    """With `crowded`, all processes share `cores`. Otherwise only the server uses those cores.

    Every other process then has a core of its own.
    """

    def __init__(
        self, routes: Routes, trial: Trial, costs: Costs, *, cores: int, crowded: bool
    ) -> None:
        self._routes, self._trial, self._crowded = routes, trial, crowded
        self._refill = max(1 - math.sqrt(costs.size / trial.size), 0) if crowded else 0
        self._clock = simpy.Environment()
        self._cores = simpy.Resource(self._clock, cores)
        self._model = simpy.Resource(self._clock, trial.model_slots or trial.size)
        self._processes = {name: _Process(name, costs.agent) for name in routes.members}
        self._processes[CLIENT] = _Process(CLIENT, costs.client)
        self._processes[SERVER] = _Process(SERVER, costs.server)

    def play(self, plan: Plan) -> None:
        self._processes[CLIENT].charge(ROUNDS)
        self._wake(CLIENT, partial(self._follow, CLIENT, plan, lambda: None))
        self._clock.run()

    @property
    def seconds(self) -> float:
        return float(self._clock.now)

    def counted(self, name: str) -> Mapping[str, float]:
        """What a process has been charged for."""
        return self._processes[name].counted

    # These methods model the runtime. Each takes a callback for what follows it.

    def _follow(self, me: str, plan: Plan, then: Then) -> None:
        if not plan:
            return then()
        done = _after(len(plan[0]), partial(self._follow, me, plan[1:], then))
        for exchange in plan[0]:
            if isinstance(exchange, Call):
                self._call(me, exchange, done)
            else:
                gathered = partial(self._gathered, me, exchange, done)
                self._scatter(me, me, self._routes.members, exchange, gathered)
        return None

    def _call(self, me: str, call: Call, then: Then, thoughts: int = 1) -> None:
        answer = partial(self._send, call.target, me, call.reply, then)
        serve = partial(self._handle, call.target, call.method, thoughts, answer)
        self._send(me, call.target, call.size, serve)

    def _scatter(
        self,
        source: str,
        me: str,
        targets: Sequence[str],
        exchange: Gather | Broadcast,
        then: Callable[[list[Piece]], None],
    ) -> None:
        pieces: list[Piece] = []
        missing = len(targets)

        def collect(piece: Piece) -> None:
            nonlocal missing
            pieces.append(piece)
            if not (missing := missing - piece[0]):
                then(pieces)

        def answer(relay: str, held: list[Piece]) -> None:
            for members, size in held:
                self._send(relay, me, size + _TARGET * members, partial(collect, (members, size)))

        for hop, beyond in self._routes.branches(me, targets).items():
            if hop == me:
                self._serve(source, me, exchange, collect)
                continue
            merge = partial(self._merge, hop, exchange, partial(answer, hop))
            relay = partial(self._scatter, source, hop, beyond, exchange, merge)
            self._send(me, hop, exchange.size + _TARGET * len(beyond), relay)

    def _serve(
        self, source: str, me: str, exchange: Gather | Broadcast, then: Callable[[Piece], None]
    ) -> None:
        if isinstance(exchange, Broadcast):
            self._handle(me, TOPIC + exchange.topic, 1, lambda: None)
            then((1, 0))
            return
        nested = exchange.nested(me) if exchange.nested else []
        rest = partial(self._follow, me, nested, partial(then, (1, exchange.reply)))
        self._handle(me, exchange.method, exchange.thinks and me != source, rest)

    def _merge(
        self, me: str, exchange: Exchange, then: Callable[[list[Piece]], None], pieces: list[Piece]
    ) -> None:
        members = sum(count for count, _ in pieces)
        if isinstance(exchange, Broadcast):
            then([(members, 0)])
        elif isinstance(exchange, Gather) and exchange.reducer and len(pieces) > 1:
            merged = partial(then, [(members, _merged_size(exchange, members))])
            thoughts = exchange.merge_thinks * (len(pieces) - 1)
            self._handle(me, REDUCER + exchange.reducer, thoughts, merged)
        else:
            then(pieces)

    def _gathered(self, me: str, exchange: Exchange, then: Then, pieces: list[Piece]) -> None:
        """If no relay has merged the answers, the source asks one member to merge them."""
        if not isinstance(exchange, Gather) or not exchange.reducer or len(pieces) == 1:
            return then()
        sizes = sum(size for _, size in pieces), _merged_size(exchange, self._trial.size)
        call = Call(self._routes.members[-1], REDUCER + exchange.reducer, *sizes)
        return self._call(me, call, then, exchange.merge_thinks * (len(pieces) - 1))

    def _handle(self, me: str, method: str, thoughts: int, then: Then) -> None:
        process = self._processes[me]
        process.charge(method)
        if thoughts and self._trial.think_ms:
            self._clock.process(self._think(process, thoughts, then))
        else:
            then()

    def _send(self, me: str, target: str, size: int, then: Then) -> None:
        if me == target:
            return then()
        hop = self._routes.next_hop(me, target)
        onward = then if hop == target else partial(self._send, hop, target, size, then)
        return self._processes[me].outbox[hop].append((size + _ENVELOPE, onward))

    # These methods advance the simulated time.

    def _wake(self, name: str, work: Then) -> None:
        process = self._processes[name]
        process.inbox.append(work)
        if not process.awake:
            process.awake = True
            process.charge(WAKINGS)
            process.charge(REFILLS, self._refill)
            self._clock.process(self._turns(process))

    def _turns(self, process: _Process) -> Steps:
        while process.inbox:
            if self._crowded:
                yield (core := self._cores.request())
            arrived, process.inbox = process.inbox, []
            for work in arrived:
                work()
            outbox, process.outbox = process.outbox, defaultdict(list)
            messages = [
                (hop, message)
                for hop, queued in outbox.items()
                for message in ([queued] if self._trial.coalesce else [[each] for each in queued])
            ]
            for _, message in messages:
                process.carry(message)
            yield self._work(process)
            if self._crowded:
                self._cores.release(core)
            for hop, message in messages:
                self._clock.process(self._carry(process.name, hop, message))
        process.awake = False

    def _carry(self, sender: str, hop: str, message: Message) -> Steps:
        if delay := self._trial.delay(sender, hop):
            yield self._clock.timeout(delay)
        with self._cores.request() as core:
            yield core
            self._processes[SERVER].carry(message)
            yield self._work(self._processes[SERVER])
        self._wake(hop, partial(self._processes[hop].carry, message))
        for _, work in message:
            self._wake(hop, work)

    def _work(self, process: _Process) -> simpy.Event:
        owed, process.owed = process.owed, 0
        return self._clock.timeout(owed)

    def _think(self, process: _Process, thoughts: int, then: Then) -> Steps:
        process.attention = process.attention or simpy.Resource(self._clock)
        for _ in range(thoughts):
            with process.attention.request() as attention:
                yield attention
                with self._model.request() as slot:
                    yield slot
                    yield self._clock.timeout(self._trial.think_ms / 1000)
        self._wake(process.name, then)


def _merged_size(gather: Gather, members: int) -> int:
    return gather.reply * (members if gather.grows else 1)


def _after(count: int, then: Then) -> Then:
    """A function that does `then` at its last of `count` calls."""

    def one_less() -> None:
        nonlocal count
        if not (count := count - 1):
            then()

    if not count:
        then()
    return one_less
