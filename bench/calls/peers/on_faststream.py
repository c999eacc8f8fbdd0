"""FastStream, with logging and type casting off: its quickest documented set-up."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from faststream.nats import NatsBroker

from covey.bench.calls.peers import FOR_EVER, Call, PeerWork, perform


async def serve(url: str) -> object:
    broker = NatsBroker(url, logger=None, apply_types=False)

    async def echo(body: dict[str, Any]) -> dict[str, Any]:
        return vars(await perform(PeerWork(**body)))

    broker.subscriber("faststream.echo", queue="workers")(echo)
    await broker.start()
    return broker


@contextlib.asynccontextmanager
async def client(url: str) -> AsyncIterator[Call]:
    async with NatsBroker(url, logger=None, apply_types=False) as broker:

        async def call(work: PeerWork) -> object:
            reply = await broker.request(vars(work), "faststream.echo", timeout=FOR_EVER)
            return await reply.decode()

        yield call
