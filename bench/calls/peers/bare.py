"""nats-py alone, at its quickest: bytes in, the same bytes out, with no parsing or deadline."""

import contextlib
from collections.abc import AsyncIterator

import nats
from nats.aio.msg import Msg

from covey.bench.calls.peers import FOR_EVER, TEXT, Call, PeerWork, perform

_BODY = TEXT.encode()


async def serve(url: str) -> object:
    connection = await nats.connect(url)

    async def echo(message: Msg) -> None:
        await connection.publish(message.reply, message.data)

    async def hold(message: Msg) -> None:
        await perform(PeerWork("", message.data.decode()))

    await connection.subscribe("bare.echo", "workers", echo)
    await connection.subscribe("bare.hold", "workers", hold)
    await connection.flush()
    await connection.flush()  # The first flush can overtake the subscriptions.
    return connection


@contextlib.asynccontextmanager
async def client(url: str) -> AsyncIterator[Call]:
    async with await nats.connect(url) as connection:
        yield (
            lambda work: (
                connection.request("bare.hold", work.journal.encode(), FOR_EVER)
                if work.journal
                else connection.request("bare.echo", _BODY, FOR_EVER)
            )
        )
