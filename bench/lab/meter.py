"""Intercepts what one process sends, to count it, delay it, split it or inject a fault."""

import os
import signal
import socket
import subprocess
import time
from collections import Counter
from functools import partial

from msgspec import Struct

from covey.bench.lab.trial import CLIENT, Trial
from covey.protocol import Envelope
from covey.runtime import Fleet
from covey.runtime.membership.node import Node

# A freeze lasts this many seconds, well past the time that it takes to be declared dead.
FREEZE_FOR = 3


class MeterReading(Struct, kw_only=True):
    """What one process used and sent during one sample."""

    host: str
    cpu: float
    thoughts: int = 0
    messages: int
    bytes: int
    envelopes: int
    resent: int  # how many of those envelopes were polls or repeats
    hops: dict[int, int]  # how many requests arrived after each number of hops


def node_of(fleet: Fleet) -> Node:
    """The lab measures the runtime from inside, so it alone reaches under a client's interface."""
    return fleet._node


class Meter:
    """Only processes of the lab have one, so ordinary fleets pay nothing for any of this."""

    def __init__(self, node: Node, name: str) -> None:
        self._node, self._name = node, name
        self._transmit = node.links.transmit
        self.armed = ""

    def begin(self, trial: Trial) -> None:
        self._trial, self.armed = trial, ""
        self._delayed = bool(trial.latency_ms or trial.edge_latency_ms)
        self._seen: set[tuple[object, ...]] = set()
        self._resent, self._hops = 0, Counter[int]()
        self._node.links.intercept(self._carry)
        self._node.stats.sent.clear()
        self._cpu = time.process_time()

    def read(self) -> MeterReading:
        sent = self._node.stats.sent.values()
        return MeterReading(
            cpu=time.process_time() - self._cpu,
            host=socket.gethostname(),
            messages=sum(traffic.messages for traffic in sent),
            bytes=sum(traffic.bytes for traffic in sent),
            envelopes=sum(traffic.envelopes for traffic in sent),
            resent=self._resent,
            hops=dict(self._hops),
        )

    def _carry(self, hop: str, envelopes: list[Envelope]) -> None:
        if self.armed:
            self._strike()
        send = partial(self._send, hop, envelopes)
        peer = hop if hop in self._node.registry.view.members else CLIENT
        if self._delayed and (delay := self._trial.delay(self._name, peer)):
            self._node.services.later(delay, send)
        else:
            send()

    def _send(self, hop: str, envelopes: list[Envelope]) -> None:
        for envelope in envelopes:
            self._count(hop, envelope)
        for message in [envelopes] if self._trial.coalesce else [[each] for each in envelopes]:
            self._transmit(hop, message)

    def _count(self, hop: str, envelope: Envelope) -> None:
        """Count polls and repeats apart, because the predicted count does not include them."""
        answer = envelope.type == "response"
        identity = hop, envelope.correlation_id, answer and (envelope.seq, *envelope.targets[:1])
        if (
            identity in self._seen
            or envelope.action in ("poll", "repeat", "cancel")
            or envelope.status in ("sent", "unknown")
        ):
            self._resent += 1
            return
        self._seen.add(identity)
        if not answer and envelope.receiver == hop and hop in (envelope.targets or [hop]):
            self._hops[envelope.hops + 1] += 1

    def _strike(self) -> None:
        """Kill or freeze this process. It signals itself, so this works on any host, mid-round."""
        fault, self.armed = self.armed, ""
        if fault.startswith("freeze"):
            subprocess.Popen(["/bin/sh", "-c", f"sleep {FREEZE_FOR}; kill -CONT $PPID"])
        os.kill(os.getpid(), signal.SIGSTOP if fault.startswith("freeze") else signal.SIGKILL)
