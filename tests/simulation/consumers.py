"""A model of a JetStream pull consumer."""

import json
from dataclasses import dataclass

from tests.simulation.streams import SECOND, modelled

_SETTINGS = {
    *("name", "durable_name", "filter_subject", "deliver_policy", "opt_start_seq", "ack_policy"),
    *("ack_wait", "max_ack_pending", "max_waiting", "mem_storage", "num_replicas"),
    "inactive_threshold",
}


@dataclass(eq=False)
class _Pull:
    inbox: str
    wanted: int


@dataclass
class _Delivery:
    count: int = 0
    again_at: float = 0.0


class Consumer:
    def __init__(self, server, stream, name, config):
        modelled(config, _SETTINGS, "consumer settings")
        self._server, self._world, self._stream = server, server.world, stream
        self.name, self.config = name, {"ack_wait": 30 * SECOND} | config
        self.pending, self.pulls = {}, []
        self._cursor, self._delivered = config.get("opt_start_seq", 1) - 1, 0

    def info(self):
        return {
            "name": self.name,
            "stream_name": self._stream.name,
            "config": self.config,
            "delivered": {"consumer_seq": self._delivered, "stream_seq": self._cursor},
            "num_ack_pending": len(self.pending),
            "num_pending": len(self._undelivered()),
            "num_waiting": len(self.pulls),
        }

    def pull(self, request, inbox):
        modelled(request, ("batch", "expires", "no_wait", "max_bytes"), "pull options")
        self.pulls.append(pull := _Pull(inbox, request["batch"]))
        self.serve()
        if request.get("no_wait"):
            self._end(pull, "404" if pull.wanted == request["batch"] else "408")
        elif request.get("expires"):
            self._world.after(request["expires"] / SECOND, self._end, pull, "408")

    def acknowledge(self, seq, body):
        """Anyone may answer any delivery: acknowledgements are not fenced."""
        verb, _, options = body.partition(b" ")
        if seq not in self.pending:
            return
        if verb == b"-NAK":
            self._again(seq, json.loads(options or "{}").get("delay", 0))
        elif verb == b"+WPI":
            self._again(seq, self.config["ack_wait"])
        else:
            del self.pending[seq]
            if self._stream.config["retention"] == "workqueue":
                self._stream.remove(seq)

    def serve(self):
        """Redeliveries go first, and open pulls take turns."""
        if not self.pulls:
            return
        now, stream = self._world.now, self._stream
        again = sorted((d.again_at, seq) for seq, d in self.pending.items() if d.again_at <= now)
        fresh = self._undelivered()
        left = len(fresh)
        for stored in [*(stream.messages[seq] for _, seq in again), *fresh]:
            self.pulls = [pull for pull in self.pulls if self._server.interested(pull.inbox)]
            if not self.pulls:
                return
            pull = self.pulls.pop(0)
            pull.wanted -= 1
            if pull.wanted:
                self.pulls.append(pull)
            left -= stored.seq > self._cursor
            self._deliver(stored, pull.inbox, left)

    def _deliver(self, stored, inbox, left):
        self._cursor, self._delivered = max(self._cursor, stored.seq), self._delivered + 1
        delivery = self.pending.get(stored.seq) or _Delivery()
        delivery.count += 1
        if self.config["ack_policy"] != "none":
            self.pending[stored.seq] = delivery
            self._again(stored.seq, self.config["ack_wait"])
        place = f"{delivery.count}.{stored.seq}.{self._delivered}.{stored.time}.{left}"
        reply = f"$JS.ACK.{self._stream.name}.{self.name}.{place}"
        self._server.answer(inbox, stored.data, stored.headers, subject=stored.subject, reply=reply)

    def _again(self, seq, nanoseconds):
        self.pending[seq].again_at = self._world.now + nanoseconds / SECOND
        self._world.at(self.pending[seq].again_at, self.serve)

    def _undelivered(self):
        return self._stream.matching(self.config.get("filter_subject"), self._cursor + 1)

    def _end(self, pull, status):
        if pull in self.pulls:
            self.pulls.remove(pull)
            self._server.answer(pull.inbox, headers={"Status": status})
