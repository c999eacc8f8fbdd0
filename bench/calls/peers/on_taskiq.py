"""Taskiq on JetStream, with results in NATS. Unlike the others, it stores every request."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from taskiq.api import run_receiver_task
from taskiq_nats import NATSObjectStoreResultBackend, PullBasedJetStreamBroker

from covey.bench.calls.peers import Call, PeerWork, perform


async def start(addresses: str) -> tuple[Any, Any]:
    """The URL of NATS, and after a space that of Redis if the results go there."""
    url, _, redis = addresses.partition(" ")
    name = "taskiq_redis" if redis else "taskiq"
    broker = PullBasedJetStreamBroker(
        url, subject=name, stream_name=name, pull_consume_batch=100, pull_consume_timeout=0.1
    )
    if redis:
        from taskiq_redis import RedisAsyncResultBackend

        broker = broker.with_result_backend(RedisAsyncResultBackend(redis))
    else:
        broker = broker.with_result_backend(NATSObjectStoreResultBackend(url))
    echo = broker.register_task(perform, "echo")
    await broker.startup()
    if not redis:
        # Each look at a result leaves a consumer behind, and NATS allows 1,000 by default.
        results = broker.result_backend
        config = (await results.nats_jetstream.stream_info(f"OBJ_{results.bucket_name}")).config
        await results.nats_jetstream.update_stream(config.evolve(max_consumers=1_000_000))
    return broker, echo


async def serve(url: str) -> object:
    broker, _ = await start(url)
    return asyncio.create_task(run_receiver_task(broker, max_async_tasks=1000))


@contextlib.asynccontextmanager
async def client(url: str) -> AsyncIterator[Call]:
    broker, echo = await start(url)

    async def call(work: PeerWork) -> object:
        task = await echo.kiq(work)
        return await task.wait_result(check_interval=0.1 if work.journal else 0.005)

    try:
        yield call
    finally:
        await broker.shutdown()
