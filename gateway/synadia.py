"""Roles as agents of the Synadia Agent Protocol for NATS, version 0.3.

Whoever may publish to a role's subject may prompt it: the server's accounts are the only guard.
"""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import msgspec
from nats.micro import add_service
from nats.micro.request import Request, ServiceError
from nats.micro.service import Service

from covey.agents.chat import Ask, Replied, Reply, TextWritten
from covey.gateway import dialogue
from covey.gateway.context import GatewayState
from covey.gateway.errors import Problem, closing
from covey.protocol import CallTimeout, InvalidPayload, LimitExceeded, decode, encode
from covey.protocol.limits import DEFAULT_TIMEOUT
from covey.runtime.bus.connection import Connection
from covey.runtime.bus.nats_transport import nats_client
from covey.runtime.bus.transport import BusMessage
from covey.runtime.core.services import first_of
from covey.workflows import Interrupt

# The protocol fixes the name of the service and of its queue group.
_AGENTS, _PROTOCOL, _KIND = "agents", "0.3", "covey"
OWNER = "synadia:"  # This owns every thread that a prompt starts.
_HEARTBEAT_INTERVAL = 10  # seconds


class _Prompt(msgspec.Struct):
    """`thread` is covey's own field: with one, the role remembers what was said on it."""

    prompt: str
    attachments: list[Any] | None = None
    thread: str = ""


def _read(data: bytes) -> _Prompt:
    if not data.lstrip().startswith(b"{"):
        return _Prompt(data.decode(errors="replace"))
    prompt: _Prompt = decode(data, _Prompt)
    if prompt.attachments:
        raise InvalidPayload("This agent takes no attachments. Put their text in the prompt.")
    return prompt


class Appender:
    """Turns token events into append-only text, leaving out whatever a retry repeats."""

    def __init__(self) -> None:
        self._id, self._message, self._sent = "", "", ""

    def token(self, event: TextWritten) -> str:
        self._message = (self._message[: event.at] if event.id == self._id else "") + event.text
        if event.id != self._id:
            self._id, self._sent, gap = event.id, "", "\n\n" if self._id else ""
            return gap + self._catch_up()
        return "" if self._sent.startswith(self._message) else self._catch_up()

    def reply(self, text: str) -> str:
        return self.token(TextWritten(self._id or "reply", 0, text, agent="")) if text else ""

    def _catch_up(self) -> str:
        sent, self._sent = self._sent, self._message
        if self._message.startswith(sent):
            return self._message[len(sent) :]
        return "\n\n" + self._message


@contextlib.asynccontextmanager
async def offered(gateway: GatewayState) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        for role in gateway.settings.synadia:
            await stack.enter_async_context(_RoleService(gateway, role).open())
        yield


class _RoleService:
    """One role as a service. Gateways that offer the same role share its prompts."""

    def __init__(self, gateway: GatewayState, role: str) -> None:
        self._gateway, self._role, self._connection = gateway, role, gateway.fleet.connection
        self._identity = {"agent": _KIND, "owner": gateway.fleet.name, "session": role}
        self._answering: set[asyncio.Task[None]] = set()

    def _subject(self, verb: str) -> str:
        return ".".join((_AGENTS, verb, *self._identity.values()))

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        connection = self._connection
        service = await add_service(
            nats_client(connection.transport),
            name=_AGENTS,
            version=version("covey"),
            description=f"The role {self._role} of the covey fleet {self._gateway.fleet.name}",
            metadata={**self._identity, "protocol_version": _PROTOCOL},
            queue_group=_AGENTS,
        )

        async def status(request: Request) -> None:
            await request.respond(self._heartbeat(service))

        limits = {"max_payload": f"{connection.max_message // 1024}KB", "attachments_ok": "false"}
        await service.add_endpoint(
            name="prompt", subject=self._subject("prompt"), handler=self._prompted, metadata=limits
        )
        await service.add_endpoint(name="status", subject=self._subject("status"), handler=status)
        await connection.round_trip()
        stop_heartbeats = self._gateway.fleet.services.start(lambda: self._send_heartbeats(service))
        try:
            yield
        finally:
            stop_heartbeats()
            await service.stop()
            await asyncio.gather(*self._answering)

    def _heartbeat(self, service: Service) -> bytes:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        beat = {"instance_id": service.id, "ts": now, "interval_s": _HEARTBEAT_INTERVAL}
        return encode(self._identity | beat)

    async def _send_heartbeats(self, service: Service) -> None:
        while True:
            self._connection.publish(self._subject("hb"), self._heartbeat(service))
            await asyncio.sleep(_HEARTBEAT_INTERVAL)

    async def _prompted(self, request: Request) -> None:
        """A service's handlers run one at a time, so each answer gets a task."""
        if len(self._answering) >= (most := self._gateway.settings.max_connections):
            raise ServiceError("429", f"{most:,} prompts are under way. Retry later.")
        if inbox := request._msg.reply:
            answer = _PromptResponder(self._gateway, self._connection, self._role, inbox)
            task = self._gateway.fleet.services.spawn(answer.give(request.data))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)


class _PromptResponder:
    """Streams the answer to one prompt in chunks. An empty message always ends them."""

    def __init__(
        self, gateway: GatewayState, connection: Connection, role: str, inbox: str
    ) -> None:
        self._gateway, self._role, self._inbox = gateway, role, inbox
        self._connection = connection
        self._text = Appender()

    async def give(self, data: bytes) -> None:
        talking, closed = asyncio.ensure_future(self._talk(data)), self._gateway.disconnects.closed
        try:
            while not talking.done():
                if closed.done():
                    raise closing()
                self._send("status", "ack")  # Callers give up on a silent stream.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(first_of(talking, closed), _HEARTBEAT_INTERVAL)
            talking.result()
        except Exception as error:
            problem = Problem.of(error)
            headers = {
                "Nats-Service-Error-Code": "400" if problem.status < 500 else "500",
                "Nats-Service-Error": " ".join(problem.message.split())[:400],
            }
            body = encode({"error": problem.type, "message": problem.message})
            self._connection.publish(self._inbox, body, headers=headers)
        finally:
            talking.cancel()
            self._connection.publish(self._inbox)

    async def _talk(self, data: bytes) -> None:
        prompt = _read(data)
        reply = await self._turn(Ask(prompt.prompt, prompt.thread))
        while reply.status == "paused":
            answers = {pause.id: await self._query(pause) for pause in reply.pauses}
            reply = await self._turn(Ask(thread=reply.thread, answers=answers))
        self._say(self._text.reply("\n\n".join(filter(None, (reply.text, reply.reason)))))

    async def _turn(self, ask: Ask) -> Reply:
        events = dialogue.talk(self._gateway.fleet, self._role, ask, OWNER)
        async with contextlib.aclosing(events):
            async for event in events:
                if isinstance(event, TextWritten) and not event.parent:
                    self._say(self._text.token(event))
                elif isinstance(event, Replied):
                    reply = event.reply
        for number, block in enumerate(reply.blocks, 1):
            content = base64.b64encode(encode(block)).decode()
            attachment = {"filename": f"block-{number}.json", "content": content}
            self._send("response", {"text": "", "attachments": [attachment]})
        return reply

    async def _query(self, pause: Interrupt) -> Any:
        answers: asyncio.Queue[BusMessage] = asyncio.Queue()
        inbox, question = self._connection.new_inbox(), dialogue.question_of(pause)
        subscription = await self._connection.subscribe(inbox, answers.put_nowait)
        try:
            self._send("query", {"id": pause.id, "reply_subject": inbox, "prompt": question})
            answer = await asyncio.wait_for(answers.get(), DEFAULT_TIMEOUT)
        except TimeoutError:
            raise CallTimeout("The query got no reply. Its thread is still paused.") from None
        finally:
            await self._connection.unsubscribe(subscription)
        return dialogue.answer_to(pause, _read(answer.data).prompt)

    def _say(self, text: str) -> None:
        size = self._connection.max_message // 8  # a character can take six bytes of JSON
        for start in range(0, len(text), size):
            self._send("response", text[start : start + size])

    def _send(self, kind: str, data: Any) -> None:
        chunk = encode({"type": kind, "data": data})
        if len(chunk) > (limit := self._connection.max_message):
            raise LimitExceeded(
                f"A {kind} chunk's size", size=len(chunk), limit=limit, remedy="Ask over HTTP."
            )
        self._connection.publish(self._inbox, chunk)
