"""LangGraph's own graphs on covey's checkpointer and on its SQLite and Postgres savers."""

import asyncio
import contextlib
import secrets
import statistics
from collections.abc import AsyncIterator
from functools import partial
from time import perf_counter, process_time
from typing import Any

from covey.bench.harness import Row, interleave, ratio, scratch_fleet, scratch_folder
from covey.bench.workflows import graphs
from covey.protocol.extras import needs
from covey.runtime import Fleet

_CONNECTIONS = 16


@contextlib.asynccontextmanager
async def _postgres(url: str) -> AsyncIterator[tuple[Any, Any]]:
    """A saver in a schema of its own, which is dropped afterwards."""
    with needs("bench"):
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
        from psycopg_pool import AsyncConnectionPool
    schema = f"covey_bench_{secrets.token_hex(4)}"
    settings = {"autocommit": True, "prepare_threshold": 0, "options": f"-c search_path={schema}"}
    pool: Any = AsyncConnectionPool(url, min_size=_CONNECTIONS, kwargs=settings, open=False)

    async def execute(query: str) -> Any:
        async with pool.connection() as connection:
            cursor = await connection.execute(query)
            return (await cursor.fetchone())[0] if cursor.description else None

    async def size() -> int:
        tables = f"pg_class WHERE relkind = 'r' AND relnamespace = '{schema}'::regnamespace"
        return int(await execute(f"SELECT sum(pg_total_relation_size(oid)) FROM {tables}"))

    async with pool:
        await execute(f"CREATE SCHEMA {schema}")
        try:
            await (saver := AsyncPostgresSaver(pool)).setup()
            yield saver, size
        finally:
            await execute(f"DROP SCHEMA {schema} CASCADE")


@contextlib.asynccontextmanager
async def _opened(name: str, fleet: Fleet, postgres: str) -> AsyncIterator[tuple[Any, Any]]:
    """A saver, and a coroutine function that says how many bytes it holds."""
    from covey.workflows.langgraph import Checkpointer

    async def on_the_fleet() -> int:
        return (await fleet.budgets.report())["threads"][0]

    async def on_disk() -> int:
        return sum(file.stat().st_size for file in folder.iterdir())

    if name == "covey":
        yield Checkpointer(fleet), on_the_fleet
    elif name == "Postgres":
        async with _postgres(postgres) as opened:
            yield opened
    else:
        with scratch_folder() as folder:
            sqlite = graphs.langgraph().AsyncSqliteSaver
            async with sqlite.from_conn_string(str(folder / "db")) as saver:
                await saver.setup()
                yield saver, on_disk


async def _run(graph: Any, given: Any) -> None:
    config = {"configurable": {"thread_id": secrets.token_hex(8)}, "recursion_limit": 10**6}
    await graph.ainvoke(given, config, durability="sync")


async def measure(
    *, rounds: int, threads: int, steps: int, appends: int, postgres: str = ""
) -> list[Row]:
    library = graphs.langgraph()
    names = ["covey", "SQLite", *(["Postgres"] if postgres else [])]
    cpu: dict[str, list[float]] = {name: [] for name in names}

    async def rate(name: str) -> float:
        async with _opened(name, fleet, postgres) as (saver, _):
            graph = graphs.loop(library, steps, True).compile(saver)
            began, used = perf_counter(), process_time()
            await asyncio.gather(*(_run(graph, {"count": 0}) for _ in range(threads)))
            cpu[name].append((process_time() - used) / (threads * steps) * 1e6)
            return threads * steps / (perf_counter() - began)

    async def stored(name: str) -> int:
        async with _opened(name, fleet, postgres) as (saver, size):
            before = await size()
            await _run(graphs.appender(library, appends, lambda: None).compile(saver), {})
            return int(await size() - before)

    async with scratch_fleet({}) as fleet:
        rates = await interleave({name: partial(rate, name) for name in names}, rounds)
        return [
            {
                "saver": name,
                "steps_per_second": statistics.median(rates[name]),
                "covey_vs_it": ratio(rates["covey"], rates[name]),
                "client_cpu_us_a_step": statistics.median(cpu[name]),
                "stored_mb": await stored(name) / 1e6,
            }
            for name in names
        ]
