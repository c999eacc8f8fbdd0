"""Tickets, in a JetStream work queue with a consumer for each lane of each role.

Each method has two lanes. Retries and interrupted work have their own, so they pass the backlog.
Work with a priority or a tenant waits on a subject of its own instead, which no consumer reads.
"""

import asyncio
import math
from base64 import b64decode
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Mapping
from datetime import datetime
from typing import Any

import msgspec

from covey.protocol import CoveyError, key_token
from covey.runtime.bus import jetstream
from covey.runtime.bus.jetstream import SECOND
from covey.runtime.bus.transport import BusMessage
from covey.runtime.durable.fairness import Flow
from covey.runtime.durable.pages import Records
from covey.runtime.durable.records import PAGE, WorkRecord
from covey.runtime.durable.tickets import ALARM, Ticket, bucket_for
from covey.runtime.membership.node import Node

# A ticket that its worker neither answers nor parks goes to another after this long.
ANSWER_WITHIN = 1.0
PULL_FOR = 5.0
_MOST_PULLS = 10_000
_NO_CONSUMER = 10014
# Stands for the role of work that none serves, or begins such a name. No real role has it.
NO_ROLE = "="
# Comes before a tenant's token, so that work with no tenant has a token too.
_TENANT = "="


read_ticket = msgspec.msgpack.Decoder(Ticket).decode


def is_served(role: str) -> bool:
    return bool(role) and not role.startswith(NO_ROLE)


def flow_of(subject: str) -> Flow:
    lane, priority, tenant = subject.split(".")[-3:]
    return Flow(lane, int(priority), tenant.removeprefix(_TENANT))


def _place_of(role: str, flow: Flow) -> str:
    """It is under `later`, where the server gives notice of each ticket that it stores."""
    return f"later.{role}.{flow.lane}.{flow.priority}.{_TENANT}{flow.tenant}"


class Queue:
    def __init__(self, node: Node) -> None:
        self._connection, self._subjects = node.connection, node.subjects
        self._node = node
        self._unposted: tuple[Records, Records, asyncio.Future[CoveyError | None]] | None = None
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

    async def ensure_consumer(self, role: str, lane: str) -> dict[str, Any]:
        consumer = self._consumer(role, lane)
        try:
            return await jetstream.api(self._connection, f"CONSUMER.INFO.{consumer}")
        except jetstream.Refused as error:
            if error.code != _NO_CONSUMER:
                raise
        config = {
            "durable_name": f"{role}={lane}",
            "filter_subject": self._subject(f"ready.{role}.{lane}"),
            "ack_policy": "explicit",
            "ack_wait": int(ANSWER_WITHIN * SECOND),
            "max_ack_pending": -1,
            "max_waiting": _MOST_PULLS,
        }
        request = {"stream_name": self.stream, "config": config}
        return await jetstream.api(self._connection, f"CONSUMER.CREATE.{consumer}", request)

    async def post(
        self, records: Mapping[str, WorkRecord], *, now: float, alarms: Records | None = None
    ) -> None:
        """Store tickets for the present turn of each record, and for each of some alarms."""
        groups: defaultdict[tuple[str, str, float, bool, int, str], dict[str, int]]
        groups = defaultdict(dict)
        for id, r in records.items():
            first = bool(r.failures or r.interrupted or r.claim)
            due, options = r.due if r.due > now else 0, r.options
            groups[r.role, r.method, due, first, options.priority, options.tenant][id] = r.turn
        for id, r in (alarms or {}).items():
            groups[r.role, r.method, r.alarm, False, r.options.priority, r.options.tenant][id] = (
                ALARM
            )
        view, tickets = self._node.registry.view.sequence, []
        for (role, method, due, first, priority, tenant), turns in groups.items():
            items = list(turns.items())
            for start in range(0, len(items), PAGE):
                some = dict(items[start : start + PAGE])
                tickets.append(
                    Ticket(
                        role,
                        method,
                        some,
                        due,
                        first=first,
                        view=view,
                        priority=priority,
                        tenant=tenant,
                    )
                )
        for ticket in tickets:
            await self._file(ticket, now=now)

    async def post_together(self, records: Records, alarms: Records, *, now: float) -> None:
        """As `post`, sharing tickets with whatever else is posted in this turn of the loop."""
        if self._unposted is None:
            waiting, ringing, done = self._unposted = (
                {},
                {},
                self._node.services.loop.create_future(),
            )

            async def post() -> None:
                self._unposted = None
                try:
                    await self.post(waiting, now=now, alarms=ringing)
                    done.set_result(None)
                except CoveyError as error:
                    done.set_result(error)

            def abandon(_: object) -> None:
                if not done.done():
                    done.set_result(jetstream.closed())

            posting = self._node.services.spawn(post())
            posting.add_done_callback(abandon)
        waiting, ringing, done = self._unposted
        # Two writers may plan different turns for one key, and either may win.
        if waiting.keys() & records.keys() or ringing.keys() & alarms.keys():
            return await self.post(records, now=now, alarms=alarms)
        waiting |= records
        ringing |= alarms
        if error := await asyncio.shield(done):
            raise error
        return None

    async def take_due(self, role: str, method: str, *, now: float) -> AsyncGenerator[Ticket, None]:
        """The alarms that are due, where no worker pulls them. Each goes once it is dealt with."""
        for bucket in sorted(await self.buckets(role or NO_ROLE)):
            if bucket / 1000 > now:
                return
            async for sequence, _, ticket in self.stored(f"later.{role or NO_ROLE}.{bucket}"):
                if ticket.method != method:
                    continue
                if ticket.due > now:
                    await self._file(ticket, now=now)
                else:
                    yield ticket
                await self.discard(sequence)

    async def _file(self, ticket: Ticket, *, now: float) -> None:
        where = f"ready.{ticket.role}.{ticket.lane}"
        if ticket.due > now or not is_served(ticket.role):
            where = f"later.{ticket.role or NO_ROLE}.{bucket_for(ticket.due, now=now)}"
        elif ticket.priority or ticket.tenant:
            tenant = ticket.tenant and key_token(ticket.tenant)
            where = _place_of(ticket.role, Flow(ticket.lane, ticket.priority, tenant))
        data = msgspec.msgpack.encode(ticket)
        await jetstream.persist(self._connection, self._subject(where), data)

    def pull(self, role: str, lane: str, count: int, inbox: str) -> None:
        request = b'{"batch":%d,"expires":%d}' % (count, PULL_FOR * SECOND)
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._consumer(role, lane)}"
        self._connection.publish(subject, request, inbox)

    def answer(self, delivery: BusMessage, wait: float | None) -> None:
        """Have a ticket delivered again after `wait`, or with None throw it away."""
        again = b'-NAK {"delay":%d}' % (wait * SECOND) if wait else b"-NAK"
        self._connection.publish(delivery.reply, b"+ACK" if wait is None else again)

    async def recall(self, role: str, lane: str) -> None:
        """Have every ticket that is out delivered again. A delivery gives no right to a task."""
        consumer, info = self._consumer(role, lane), await self.ensure_consumer(role, lane)
        last, count = info["delivered"]["stream_seq"], info["delivered"]["consumer_seq"]
        if info["num_ack_pending"]:
            async for sequence, _, _ in self.stored(f"ready.{role}.{lane}", until=last):
                self._connection.publish(f"$JS.ACK.{consumer}.1.{sequence}.{count}.0.0", b"-NAK")

    def bucketed(self, role: str) -> str:
        """Where the server says that a ticket was put in a timer bucket, by its last token."""
        return self._subjects.changed("queue", f"later.{role}.*")

    async def buckets(self, role: str) -> set[int]:
        subjects = await self._subjects_in_use(f"later.{role}.*")
        return {int(subject.rpartition(".")[2]) for subject in subjects}

    def flowed(self, role: str) -> str:
        """Where the server says that a ticket was put in a flow."""
        return self._subjects.changed("queue", f"later.{role}.*.*.*")

    async def flows(self, role: str) -> list[Flow]:
        """Those that have tickets, other than the plain ones."""
        return list(map(flow_of, await self._subjects_in_use(f"later.{role}.*.*.*")))

    def of_flow(
        self, role: str, flow: Flow, *, after: int
    ) -> AsyncGenerator[tuple[int, float, Ticket], None]:
        return self.stored(_place_of(role, flow), after=after)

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

    async def _subjects_in_use(self, where: str) -> Iterable[str]:
        return await jetstream.count_by_subject(self._connection, self.stream, self._subject(where))

    def _subject(self, where: str) -> str:
        return self._subjects.stored("queue", where)

    def _consumer(self, role: str, lane: str) -> str:
        return f"{self.stream}.{role}={lane}"
