"""Where any NATS client enters a fleet: an agent makes the call for it, failover included."""

import asyncio
import logging
from contextlib import aclosing
from typing import Any, cast

from msgspec import Raw, Struct

from covey.protocol import (
    CallTimeout,
    CoveyError,
    Envelope,
    Failure,
    InvalidEnvelope,
    LimitExceeded,
    RemoteError,
    decode,
    decoder,
    encode,
    encode_envelopes,
)
from covey.protocol.envelope import VERSION, Status, decode_envelope
from covey.protocol.limits import MIB
from covey.protocol.payloads import NULL
from covey.runtime.bus.connection import Unanswered
from covey.runtime.bus.framing import PART, frames
from covey.runtime.bus.transport import BusMessage
from covey.runtime.calls.call import seconds
from covey.runtime.client.fleet import Fleet
from covey.runtime.durable import handles
from covey.runtime.durable.records import OptionsGiven, TaskOptions
from covey.runtime.membership.node import Node
from covey.runtime.membership.view import View
from covey.topologies import Mesh

MOST_OPEN_REQUESTS = 4096
# A stream waits for a receipt after this much, so that a slow reader slows its producer.
RECEIPT_EVERY = MIB

_ACTIONS = ("call", "stream", "submit", "result")


class _Submission(Struct):
    """What a request to submit has beyond an envelope, so that no other envelope carries it."""

    options: dict[str, Any] = {}


class Ingress:
    def __init__(self, fleet: Fleet, node: Node) -> None:
        self._fleet, self._node = fleet, node
        self.open_requests: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        connection, until = self._node.connection, self._node.registry.until
        while True:
            await until(self._is_entry)
            subscription = await connection.subscribe(
                self._node.subjects.door, self._on_message, "door"
            )
            await until(lambda view: not self._is_entry(view))
            await connection.unsubscribe(subscription, finish=True)

    def _is_entry(self, view: View) -> bool:
        """Whether this member takes outside requests: the hub, the root, or any in a mesh."""
        me = view.members.get(self._node.me)
        if me is None or me.state != "ready":
            return False
        return isinstance(view.topology, Mesh) or view.routes.entry == me.id

    def _on_message(self, message: BusMessage) -> None:
        for line in filter(bytes.strip, message.data.split(b"\n")):
            request = Envelope("", "", "request", NULL, 0, "")
            try:
                request = decode_envelope(line)
                self._check(request)
            except CoveyError as error:
                self._node.stats.refused["malformed"] += 1
                self._reply(message.reply, request, "error", encode(Failure.of(error)))
            else:
                task = self._node.services.spawn(self._serve(request, line, message.reply))
                self.open_requests.add(task)
                task.add_done_callback(self.open_requests.discard)

    def _check(self, request: Envelope) -> None:
        if request.version > VERSION:
            raise InvalidEnvelope(f"This fleet speaks version {VERSION}, not {request.version}.")
        if request.type not in ("request", "broadcast") or request.action not in _ACTIONS:
            raise InvalidEnvelope(
                f"The door takes broadcasts, and requests with an action of {', '.join(_ACTIONS)}."
            )
        if len(self.open_requests) >= MOST_OPEN_REQUESTS:
            raise LimitExceeded(
                "The number of open requests at this door",
                size=len(self.open_requests) + 1,
                limit=MOST_OPEN_REQUESTS,
                remedy="Wait for some answers first.",
            )

    async def _serve(self, request: Envelope, line: bytes, inbox: str) -> None:
        fleet, timeout, sent, unreceipted = self._fleet, request.time_left, 0, 0
        arguments = request.receiver, request.method, request.payload
        if self._node.tracer:
            self._node.tracer.adopt(request.trace)
        options: dict[str, Any] = {"timeout": timeout, "idempotency_key": request.idempotency_key}
        options["key"] = request.key
        try:
            if request.type == "broadcast":
                reached = await fleet.broadcast(request.method, request.payload, timeout=timeout)
                self._reply(inbox, request, "ok", encode(reached))
            elif request.action == "call":
                result = await fleet.call(*arguments, returns=Raw, **options)
                self._reply(inbox, request, "ok", result)
            elif request.action == "submit":
                self._reply(inbox, request, "ok", await self._submit(request, line))
            elif request.action == "result":
                task = await fleet.task(decode(request.payload, str), returns=Raw)
                self._reply(inbox, request, "ok", await task.result(seconds(timeout)))
            else:
                async with aclosing(fleet.stream(*arguments, returns=Raw, **options)) as chunks:
                    async for chunk in chunks:
                        sent += 1
                        unreceipted += self._reply(inbox, request, "chunk", chunk, sent)
                        if unreceipted >= RECEIPT_EVERY:
                            await self._await_receipt(inbox, request, sent)
                            unreceipted = 0
                self._reply(inbox, request, "end", b"null", sent)
        except RemoteError as error:
            failure = Failure(
                error.type_name, error.message, error.traceback, (*error.suggestions,)
            )
            self._reply(inbox, request, "error", encode(failure), sent)
        except CoveyError as error:
            self._reply(inbox, request, "error", encode(Failure.of(error)), sent)
        except Exception as error:  # No request from outside may end this agent.
            logging.getLogger("covey").exception("A request at the door could not be served.")
            self._reply(inbox, request, "error", encode(Failure.of(error)), sent)

    async def _submit(self, request: Envelope, line: bytes) -> bytes:
        options = {"key": request.key, **decode(line, _Submission).options}
        task = await handles.submit(
            self._fleet.tasks,
            request.receiver,
            request.method,
            request.payload,
            request.idempotency_key or None,
            decoder(Raw),
            TaskOptions.of(cast(OptionsGiven, options)),
        )
        return encode({"id": task.id, "created": task.created})

    async def _await_receipt(self, inbox: str, request: Envelope, sent: int) -> None:
        notice = self._response(request, "sent", b"null", sent)
        try:
            await self._node.connection.request(inbox, notice, timeout=seconds(request.time_left))
        except Unanswered:
            raise CallTimeout(
                f"The reader gave no receipt for {sent:,} chunks. "
                'Reply to each response whose status is "sent".'
            ) from None

    def _reply(
        self, inbox: str, request: Envelope, status: Status, data: bytes, seq: int = 0
    ) -> int:
        """Returns how many bytes were sent."""
        if not inbox:
            return 0
        connection, line = self._node.connection, self._response(request, status, data, seq)
        for frame, label in frames(line, connection.max_message):
            connection.publish(inbox, frame, headers={PART: label} if label else None)
        return len(line)

    def _response(self, request: Envelope, status: Status, data: bytes, seq: int) -> bytes:
        me, id = self._node.me, request.correlation_id
        now = self._node.services.clock.wall()
        response = Envelope(me, request.sender, "response", Raw(data), now, id)
        response.status, response.seq = status, seq
        return encode_envelopes([response])
