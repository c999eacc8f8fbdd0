"""Each of covey's interfaces, as one would write it by hand on nats-py and msgspec.

There is no failover, flow control or cancellation here.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import nats
from msgspec import json
from nats.aio.client import Client
from nats.aio.msg import Msg
from pydantic import BaseModel

_PART = 1_000_000
_TIMEOUT = 60


@dataclass
class Words:
    text: str


class Model(BaseModel):
    text: str


_read = json.Decoder(Words).decode


async def serve(url: str) -> object:
    connection = await nats.connect(url)
    publish, tasks = connection.publish, set[asyncio.Task[None]]()
    parts: defaultdict[str, list[bytes]] = defaultdict(list)

    async def echo(message: Msg) -> None:
        await publish(message.reply, json.encode(_read(message.data)))

    async def large(message: Msg) -> None:
        parts[message.reply].append(message.data)
        if not message.data:
            whole = _read(b"".join(parts.pop(message.reply)))
            await _publish_parts(connection, message.reply, json.encode(whole))

    async def raw(message: Msg) -> None:
        parts[message.reply].append(message.data)
        if not message.data:
            await _publish_parts(connection, message.reply, b"".join(parts.pop(message.reply)))

    async def model(message: Msg) -> None:
        await publish(
            message.reply, Model.model_validate_json(message.data).model_dump_json().encode()
        )

    async def in_thread(message: Msg) -> None:
        await publish(
            message.reply, json.encode(await asyncio.to_thread(lambda: _read(message.data)))
        )

    async def threaded(message: Msg) -> None:
        tasks.add(task := asyncio.create_task(in_thread(message)))
        task.add_done_callback(tasks.discard)

    async def stream(message: Msg) -> None:
        for number in range(int(message.data)):
            await publish(message.reply, json.encode(Words(str(number))))
        await publish(message.reply)

    for handler in (echo, large, raw, model, threaded, stream):
        await connection.subscribe(f"hand.{handler.__name__}", "workers", handler)
    await connection.subscribe("hand.all", cb=echo)
    await connection.flush()
    await connection.flush()
    return connection


async def _publish_parts(connection: Client, subject: str, data: bytes, reply: str = "") -> None:
    for start in range(0, len(data), _PART):
        await connection.publish(subject, data[start : start + _PART], reply)
    await connection.publish(subject, b"", reply)


class ByHand:
    def __init__(self, connection: Client) -> None:
        self._connection = connection

    async def call(self, subject: str, text: Words) -> Words:
        return _read((await self._connection.request(subject, json.encode(text), _TIMEOUT)).data)

    async def model(self, model: Model) -> Model:
        data = model.model_dump_json().encode()
        return Model.model_validate_json(
            (await self._connection.request("hand.model", data, _TIMEOUT)).data
        )

    async def large(self, text: Words) -> Words:
        def send(inbox: str) -> Awaitable[None]:
            return _publish_parts(self._connection, "hand.large", json.encode(text), inbox)

        return _read(b"".join([part async for part in self._replies(send)]))

    async def raw(self, data: bytes) -> bytes:
        def send(inbox: str) -> Awaitable[None]:
            return _publish_parts(self._connection, "hand.raw", data, inbox)

        return b"".join([part async for part in self._replies(send)])

    async def stream(self, count: int) -> AsyncIterator[Words]:
        send = lambda inbox: self._connection.publish("hand.stream", b"%d" % count, inbox)  # noqa: E731
        async for chunk in self._replies(send):
            yield _read(chunk)

    async def gather(self, text: Words, members: int) -> list[Words]:
        send = lambda inbox: self._connection.publish("hand.all", json.encode(text), inbox)  # noqa: E731
        return [_read(answer) async for answer in self._replies(send, members)]

    async def map(self, texts: list[Words], limit: int) -> list[Words]:
        slots = asyncio.Semaphore(limit)

        async def one(text: Words) -> Words:
            async with slots:
                return await self.call("hand.echo", text)

        return await asyncio.gather(*map(one, texts))

    async def _replies(
        self, send: Callable[[str], Awaitable[None]], count: int = -1
    ) -> AsyncIterator[bytes]:
        """Until `count` have come, or an empty one."""
        queue: asyncio.Queue[bytes] = asyncio.Queue()

        async def note(message: Msg) -> None:
            queue.put_nowait(message.data)

        subscription = await self._connection.subscribe(self._connection.new_inbox(), cb=note)
        await send(subscription.subject)
        while count and (data := await queue.get()):
            count -= 1
            yield data
        await subscription.unsubscribe()
