"""Tickets, in a JetStream work queue with one consumer for each method of each role."""

import math
from base64 import b64decode
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping
from datetime import datetime
from typing import Any

import msgspec

from covey.runtime.bus import jetstream
from covey.runtime.bus.jetstream import SECOND
from covey.runtime.bus.transport import BusMessage
from covey.runtime.durable.records import PAGE, WorkRecord
from covey.runtime.durable.tickets import Ticket, bucket_for
from covey.runtime.membership.node import Node

# A ticket that its worker neither answers nor parks goes to another after this long.
ANSWER_WITHIN = 1.0
PULL_FOR = 5.0
_MOST_PULLS = 10_000
_NO_CONSUMER = 10014


read_ticket = msgspec.msgpack.Decoder(Ticket).decode


class Queue:
    def __init__(self, node: Node) -> None:
        self._connection, self._subjects = node.connection, node.subjects
        self.stream = node.subjects.stream("queue")

    async def ensure(self) -> dict[str, Any]:
        return await jetstream.ensure_stream(
            self._connection,
            self.stream,
            subjects=[self._subject(">")],
            retention="workqueue",
            republish={
                "src": self._subject("later.>"),
                "dest": self._subjects.changed("queue", "later.>"),
                "headers_only": True,
            },
        )

    async def ensure_consumer(self, role: str, method: str) -> dict[str, Any]:
        consumer = self._consumer(role, method)
        try:
            return await jetstream.api(self._connection, f"CONSUMER.INFO.{consumer}")
        except jetstream.Refused as error:
            if error.code != _NO_CONSUMER:
                raise
        config = {
            "durable_name": f"{role}={method}",
            "filter_subject": self._subject(f"ready.{role}.{method}"),
            "ack_policy": "explicit",
            "ack_wait": int(ANSWER_WITHIN * SECOND),
            "max_ack_pending": -1,
            "max_waiting": _MOST_PULLS,
        }
        request = {"stream_name": self.stream, "config": config}
        return await jetstream.api(self._connection, f"CONSUMER.CREATE.{consumer}", request)

    async def post(self, records: Mapping[str, WorkRecord], *, now: float) -> None:
        """Store tickets for the present turn of each record."""
        groups: defaultdict[tuple[str, str, float], list[str]] = defaultdict(list)
        for id, record in records.items():
            groups[record.role, record.method, record.due if record.due > now else 0].append(id)
        tickets = [
            Ticket(role, method, {id: records[id].turn for id in ids[start : start + PAGE]}, due)
            for (role, method, due), ids in groups.items()
            for start in range(0, len(ids), PAGE)
        ]
        for ticket in tickets:
            await self._file(ticket, now=now)

    async def _file(self, ticket: Ticket, *, now: float) -> None:
        where = f"ready.{ticket.role}.{ticket.method}"
        if ticket.due > now:
            where = f"later.{ticket.role}.{bucket_for(ticket.due, now=now)}"
        data = msgspec.msgpack.encode(ticket)
        await jetstream.persist(self._connection, self._subject(where), data)

    def pull(self, role: str, method: str, count: int, inbox: str) -> None:
        request = b'{"batch":%d,"expires":%d}' % (count, PULL_FOR * SECOND)
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._consumer(role, method)}"
        self._connection.publish(subject, request, inbox)

    def answer(self, delivery: BusMessage, wait: float | None) -> None:
        """Have a ticket delivered again after `wait`, or with None throw it away."""
        again = b'-NAK {"delay":%d}' % (wait * SECOND) if wait else b"-NAK"
        self._connection.publish(delivery.reply, b"+ACK" if wait is None else again)

    async def recall(self, role: str, method: str) -> None:
        """Have every ticket that is out delivered again. A delivery gives no right to a task."""
        consumer, info = self._consumer(role, method), await self.ensure_consumer(role, method)
        last, count = info["delivered"]["stream_seq"], info["delivered"]["consumer_seq"]
        if info["num_ack_pending"]:
            async for sequence, _, _ in self.stored(f"ready.{role}.{method}", until=last):
                self._connection.publish(f"$JS.ACK.{consumer}.1.{sequence}.{count}.0.0", b"-NAK")

    def bucketed(self, role: str) -> str:
        """Where the server says that a ticket was put in a timer bucket, by its last token."""
        return self._subjects.changed("queue", f"later.{role}.*")

    async def buckets(self, role: str) -> set[int]:
        request = {"subjects_filter": self._subject(f"later.{role}.*")}
        info = await jetstream.api(self._connection, f"STREAM.INFO.{self.stream}", request)
        return {int(subject.rpartition(".")[2]) for subject in info["state"].get("subjects", ())}

    async def empty_bucket(self, role: str, bucket: int, *, now: float) -> None:
        """Move a bucket's tickets on. One that is cut short leaves a copy, which does no harm."""
        async for sequence, _, ticket in self.stored(f"later.{role}.{bucket}"):
            await self._file(ticket, now=max(now, bucket / 1000))
            await self.discard(sequence)

    async def discard(self, sequence: int) -> None:
        await jetstream.delete_message(self._connection, self.stream, sequence)

    async def stored(
        self, where: str, *, after: int = 0, until: float = math.inf
    ) -> AsyncGenerator[tuple[int, float, Ticket], None]:
        """Each ticket's sequence and time too. A work queue allows no second consumer."""
        subject, sequence = self._subject(where), after
        while message := await jetstream.get_message(
            self._connection, self.stream, next_by_subj=subject, seq=sequence + 1
        ):
            if (sequence := message["seq"]) > until:
                return
            time = datetime.fromisoformat(message["time"]).timestamp()
            yield sequence, time, read_ticket(b64decode(message["data"]))

    def _subject(self, where: str) -> str:
        return self._subjects.stored("queue", where)

    def _consumer(self, role: str, method: str) -> str:
        return f"{self.stream}.{role}={method}"
