"""A model of one JetStream stream: its messages, limits and conditional writes."""

import functools
import re
from dataclasses import dataclass
from datetime import UTC, datetime

from tests.simulation.world import EPOCH

SECOND = 10**9
EXPECT = "Nats-Expected-Last-Subject-Sequence"
DEFAULTS = {
    "retention": "limits",
    "discard": "old",
    "max_age": 0,
    "max_bytes": -1,
    "max_consumers": -1,
    "max_msg_size": -1,
    "max_msgs": -1,
    "max_msgs_per_subject": -1,
    "num_replicas": 1,
    "duplicate_window": 120 * SECOND,
    "allow_direct": False,
    "allow_rollup_hdrs": False,
}
_SETTINGS = {
    "name",
    "subjects",
    "storage",
    "republish",
    "metadata",
    "allow_atomic",
    "allow_msg_ttl",
}
_HEADERS = {
    *(EXPECT, f"{EXPECT}-Subject", "Nats-Expected-Last-Sequence", "Nats-Msg-Id", "Nats-TTL"),
    *("Nats-Rollup", "Nats-Batch-Id", "Nats-Batch-Sequence", "Nats-Batch-Commit"),
}


class Refusal(Exception):
    """The arguments are JetStream's error code and description."""


def modelled(given, known, what):
    """Guessing would let the model drift, so anything that it does not know stops the run."""
    if unknown := sorted(set(given) - set(known)):
        raise NotImplementedError(f"Add the {what} {unknown} to the model, with a contract test.")


def is_literal(subject):
    return "*" not in subject and ">" not in subject


@functools.lru_cache(4096)
def _compiled(pattern):
    wild = {"*": "[^.]+", ">": ".+"}
    return re.compile(r"\.".join(wild.get(t) or re.escape(t) for t in pattern.split(".")))


def matches(pattern, subject):
    if not subject.startswith(pattern[: max(pattern.find("*"), 0)][:24]):
        return False
    return (
        pattern == subject if is_literal(pattern) else bool(_compiled(pattern).fullmatch(subject))
    )


def stamp(nanoseconds):
    whole = datetime.fromtimestamp(nanoseconds // SECOND, UTC)
    return f"{whole:%Y-%m-%dT%H:%M:%S}.{nanoseconds % SECOND:09d}Z"


def unstamp(text):
    return round(datetime.fromisoformat(text).timestamp() * 1e6) * 1000


@dataclass(slots=True)
class Stored:
    seq: int
    subject: str
    data: bytes
    headers: dict
    time: int

    @property
    def header_block(self):
        lines = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        return f"NATS/1.0\r\n{lines}\r\n".encode() if lines else b""

    @property
    def size(self):
        block = self.header_block
        return 30 + len(self.subject) + len(self.data) + (len(block) + 4 if block else 0)


class Stream:
    def __init__(self, server, config):
        self._server, self._world = server, server.world
        self.configure(config)
        self.name, self.created = config["name"], self.now()
        self.messages, self.by_subject, self.consumers = {}, {}, {}
        self.last_seq = self.bytes = 0
        self._ids = {}

    def configure(self, config):
        modelled(config, {*DEFAULTS, *_SETTINGS}, "stream settings")
        self.config = DEFAULTS | {name: value for name, value in config.items() if value}

    def crash(self):
        """Ids are recovered from the stored messages, so those of erased ones are forgotten."""
        self._ids = {id: found for id, found in self._ids.items() if found[0] in self.messages}

    def now(self):
        return int(EPOCH) * SECOND + int(self._world.now * SECOND)

    def matching(self, pattern, start=0):
        """The messages on a pattern from a sequence on, oldest first."""
        if pattern and is_literal(pattern):
            return [m for m in self.by_subject.get(pattern, {}).values() if m.seq >= start]
        found = (m for m in self.messages.values() if m.seq >= start)
        return [m for m in found if not pattern or matches(pattern, m.subject)]

    def last_of(self, pattern):
        found = self.matching(pattern)
        return found[-1].seq if found else 0

    def duplicate_of(self, message):
        seq, time = self._ids.get((message.headers or {}).get("Nats-Msg-Id"), (0, 0))
        return seq if self.now() - time < self.config["duplicate_window"] else 0

    def check(self, message, ahead=()):
        """Refuse a write whose conditions fail. `ahead` are those before it in its batch."""
        headers, config = message.headers or {}, self.config
        modelled((name for name in headers if name.startswith("Nats-")), _HEADERS, "headers")
        if EXPECT in headers:
            subject = headers.get(f"{EXPECT}-Subject", message.subject)
            if any(other.subject in (subject, message.subject) for other in ahead):
                raise Refusal(10164, "wrong last sequence")
            if (last := self.last_of(subject)) != int(headers[EXPECT]):
                raise Refusal(10071, f"wrong last sequence: {last}")
        if int(headers.get("Nats-Expected-Last-Sequence", self.last_seq)) != self.last_seq:
            raise Refusal(10071, f"wrong last sequence: {self.last_seq}")
        if "Nats-TTL" in headers and not config.get("allow_msg_ttl"):
            raise Refusal(10166, "per-message TTL is disabled")
        if "Nats-Rollup" in headers and not config["allow_rollup_hdrs"]:
            raise Refusal(10111, "rollup not permitted")
        if config["discard"] == "new" and config["max_bytes"] > 0:
            new = (Stored(0, m.subject, m.data, m.headers or {}, 0) for m in (*ahead, message))
            if self.bytes + sum(m.size for m in new) >= config["max_bytes"]:
                raise Refusal(10077, "maximum bytes exceeded")

    def append(self, message):
        headers, config, previous = (
            message.headers or {},
            self.config,
            self.last_of(message.subject),
        )
        self.last_seq += 1
        stored = Stored(self.last_seq, message.subject, message.data, headers, self.now())
        self.messages[stored.seq] = stored
        siblings = self.by_subject.setdefault(stored.subject, {})
        siblings[stored.seq] = stored
        self.bytes += stored.size
        if "Nats-Msg-Id" in headers:
            self._ids[headers["Nats-Msg-Id"]] = stored.seq, stored.time
        most = 1 if headers.get("Nats-Rollup") == "sub" else config["max_msgs_per_subject"]
        while 0 < most < len(siblings):
            self.remove(next(iter(siblings)))
        while 0 < config["max_bytes"] < self.bytes or 0 < config["max_msgs"] < len(self.messages):
            self.remove(next(iter(self.messages)))
        if life := float(headers.get("Nats-TTL", "0").removesuffix("s")) or config["max_age"] / 1e9:
            self._world.after(life, self.remove, stored.seq)
        self._republish(stored, previous)

    def remove(self, seq):
        if stored := self.messages.pop(seq, None):
            self.bytes -= stored.size
            del self.by_subject[stored.subject][seq]
            if not self.by_subject[stored.subject]:
                del self.by_subject[stored.subject]
            for consumer in self.consumers.values():
                consumer.pending.pop(seq, None)
        return stored

    def origin(self, stored):
        """A message's headers when it is republished or read directly."""
        return stored.headers | {
            "Nats-Stream": self.name,
            "Nats-Subject": stored.subject,
            "Nats-Sequence": str(stored.seq),
            "Nats-Time-Stamp": stamp(stored.time),
        }

    def _republish(self, stored, previous):
        rule = self.config.get("republish")
        if rule and matches(rule["src"], stored.subject):
            assert rule["src"].endswith(">"), "Only a prefix can be replaced in the model."
            to = rule["dest"][:-1] + stored.subject[len(rule["src"]) - 1 :]
            headers, data = self.origin(stored) | {"Nats-Last-Sequence": str(previous)}, stored.data
            if rule.get("headers_only"):
                headers["Nats-Msg-Size"], data = str(len(data)), b""
            self._server.answer(to, data, headers)
