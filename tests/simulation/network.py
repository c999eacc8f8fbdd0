"""One NATS server's subjects and subscriptions, and the faulty connections to it."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass

from covey.protocol import BusError
from tests.simulation.jetstream import JetStream
from tests.simulation.streams import is_literal, matches

MAX_PAYLOAD = 1 << 20
_RECONNECT_EVERY = 0.25


@dataclass(slots=True)
class Message:
    subject: str
    reply: str
    data: bytes
    headers: dict | None


class Server:
    def __init__(self, world):
        self.world, self.up = world, True
        self.chance = world.chance("network")
        self.jetstream, self.transports = JetStream(self), []
        self.weather = defaultdict(Weather)  # by process id
        self.after_writes = []  # Each write calls the last of these, with its process.
        self._literal, self._wild = {}, {}

    def transport(self, access):
        """The `TransportFactory` for the process that is running."""
        return MemoryTransport(self, asyncio.get_running_loop())

    def crash(self):
        self.up = False
        for transport in self.transports:
            transport.cut()
        self.jetstream.crash()

    def restart(self):
        self.up = True

    def add(self, subscription):
        table = self._literal if is_literal(subscription.subject) else self._wild
        table.setdefault(subscription.subject, {})[subscription] = None

    def remove(self, subscription):
        table = self._literal if is_literal(subscription.subject) else self._wild
        table.get(subscription.subject, {}).pop(subscription, None)
        if not table.get(subscription.subject, True):
            del table[subscription.subject]

    def forget(self, transport):
        for table in (self._literal, self._wild):
            for subscription in [s for group in table.values() for s in group]:
                if subscription.transport is transport:
                    self.remove(subscription)

    def interested(self, subject):
        found = [*self._literal.get(subject, ())]
        for pattern, subscriptions in self._wild.items():
            if matches(pattern, subject):
                found += subscriptions
        return found

    def receive(self, sender, message):
        if self.after_writes and ".store." in message.subject:
            self.after_writes.pop()(sender.process)
        heard = self.send(message.subject, message, stored=False)
        if not self.jetstream.receive(message) and not heard and message.reply:
            for subscription in self.interested(message.reply):
                if subscription.transport is sender:
                    sender.push(subscription, Message(message.reply, "", b"", {"Status": "503"}))

    def answer(self, to, data=b"", headers=None, *, subject="", reply=""):
        """Send something from JetStream. A consumer's message keeps its stored `subject`."""
        if to:
            self.send(to, Message(subject or to, reply, data, headers), stored=True)

    def send(self, to, message, *, stored):
        groups = {}
        for index, subscription in enumerate(self.interested(to)):
            groups.setdefault(subscription.queue or index, []).append(subscription)
        for group in groups.values():
            chosen = self.chance.choice(group) if len(group) > 1 else group[0]
            chosen.transport.push(chosen, message, stored=stored)
        return bool(groups)


@dataclass(eq=False)
class _Subscription:
    transport: "MemoryTransport"
    subject: str
    callback: object
    queue: str
    active: bool = True

    async def unsubscribe(self, *, finish=False):
        transport = self.transport
        transport.subscriptions.pop(self, None)
        transport.upward(transport.server_side.remove, self)
        if finish:
            await transport.settled()
        self.active = False


@dataclass
class Weather:
    """What is wrong with a process's connections at present."""

    loss: float = 0.0  # the share of messages that vanish, in each direction
    lost_answers: float = 0.0  # the share of JetStream's messages that vanish on their way back
    delay: float = 0.0  # the most that a message is held up, along with those behind it
    cut: bool = False


class MemoryTransport:
    """Each direction keeps its order. What is on its way when the connection breaks is lost."""

    def __init__(self, server, process):
        self.server_side, self.process, self._world = server, process, server.world
        self.weather = server.weather[process.pid]
        self.connected = self.closed = self._linked = False
        self.server_info = {"version": "2.15.0", "max_payload": MAX_PAYLOAD}
        self.subscriptions = {}
        self._session, self._clear_at = 0, {"up": 0.0, "down": 0.0}

    @property
    def server(self):
        return "memory:4222" if self.connected else ""

    async def connect(self, name, owner):
        await asyncio.sleep(0.001)
        if not self._reachable():
            raise BusError("The simulated server cannot be reached.")
        self._owner, self.connected, self._linked = owner, True, True
        self.server_side.transports.append(self)
        self.process.on_kill.append(self._hang_up)

    def publish(self, subject, data=b"", reply="", headers=None):
        assert len(data) <= MAX_PAYLOAD, f"The server would hang up over {subject}."
        if self.connected and not self._loses(self.weather.loss, subject):
            message = Message(subject, reply, bytes(data), dict(headers) if headers else None)
            self.upward(self._arrive, message)

    def flush(self):
        pass

    async def subscribe(self, subject, callback, queue=""):
        subscription = _Subscription(self, subject, callback, queue)
        self.subscriptions[subscription] = None
        self.upward(self.server_side.add, subscription)
        return subscription

    async def leave(self, server):
        pass

    async def close(self):
        self._hang_up()

    async def settled(self):
        await asyncio.sleep(
            max(*self._clear_at.values(), self._world.now) - self._world.now + 0.002
        )

    def cut(self):
        """Break the connection. It is made again as soon as it can be."""
        if self._linked:
            self._unlink()
            if not self.closed:
                self.process.call_soon(self._lost)

    def upward(self, action, *args):
        if self.connected:
            self._carry("up", action, *args)

    def push(self, subscription, message, *, stored=False):
        weather = self.weather
        if not self._loses(max(weather.loss, weather.lost_answers * stored), message.subject):
            headers = dict(message.headers) if message.headers else None
            copy = Message(message.subject, message.reply, message.data, headers)
            self._carry("down", self.process.call_soon, self._hand_over, subscription, copy)

    def _loses(self, share, subject):
        if lost := share and self.server_side.chance.random() < share:
            self._world.note(self.process.name, "loses", subject)
        return lost

    def _carry(self, way, action, *args):
        chance = self.server_side.chance
        delay = 1e-4 + chance.expovariate(2000) + self.weather.delay * chance.random() ** 4
        self._clear_at[way] = max(self._clear_at[way], self._world.now + delay)
        self._world.at(self._clear_at[way], self._unless_broken, self._session, action, args)

    def _unless_broken(self, session, action, args):
        if session == self._session and self._linked:
            action(*args)

    def _arrive(self, message):
        self._world.note(self.process.name, "sends", message.subject, message.data, message.headers)
        self.server_side.receive(self, message)

    def _hand_over(self, subscription, message):
        if subscription.active and not self.closed:
            subscription.callback(message)

    def _reachable(self):
        return self.server_side.up and not self.weather.cut and self.process.state == "running"

    def _unlink(self):
        self._linked, self._session = False, self._session + 1
        self._clear_at = {"up": 0.0, "down": 0.0}
        self.server_side.forget(self)

    def _hang_up(self):
        """What has been written to the socket still arrives."""
        if not self.closed:
            self.closed, self.connected = True, False
            self._world.at(self._clear_at["up"], self._unlink)

    def _lost(self):
        self.connected = False
        self._owner.disconnected()
        self.process.call_later(0.01, self._reconnect)

    def _reconnect(self):
        if self.closed:
            return
        if not self._reachable():
            pause = _RECONNECT_EVERY * (0.5 + self.server_side.chance.random())
            self.process.call_later(pause, self._reconnect)
            return
        self.connected = self._linked = True
        for subscription in self.subscriptions:
            self.upward(self.server_side.add, subscription)
        self._owner.reconnected()
