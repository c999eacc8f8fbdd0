"""Reads back, at the end of a run, all that the fleet should have kept."""

import contextlib
from collections import Counter
from collections.abc import Iterable

from covey.agents.memory import SharedMemory
from covey.agents.memory.files import export_rows
from covey.bench.chaos.accounts import read_accounts
from covey.bench.chaos.checker import StoredResults
from covey.bench.chaos.client import summary, trail
from covey.bench.chaos.settings import MEMORY, TOPIC, WORKER
from covey.consensus import list_decisions, records
from covey.protocol import decode
from covey.runtime import Fleet
from covey.workflows import Runs

_ALL = 10**6
_SETTLE_WITHIN = 30.0  # The last timers and sends may still be on their way.


async def read_back(fleet: Fleet, threads: Iterable[str]) -> StoredResults:
    results = {}
    await fleet.tasks.storage.open()
    async for _, page in fleet.tasks.storage.table.scan():
        for key, task in page.items():
            if isinstance(task.result, bytes) and task.result:
                results[task.id or key] = decode(task.result)
    results |= await read_accounts(fleet, WORKER, within=_SETTLE_WITHIN)
    runs = Runs(fleet)
    for thread in threads:
        # A thread that cannot be read has no result, which the checker reports as a loss.
        with contextlib.suppress(Exception):
            if (await runs.summary(thread)).status == "done":
                results[thread] = trail((await runs.state(thread)).values)
    for decision in await list_decisions(fleet, limit=_ALL):
        results[decision.question.text] = summary(decision)
    # A new replica knows only what is in JetStream.
    graph = (await (await SharedMemory.open(fleet, MEMORY)).latest()).graph
    facts = Counter(row.get("subject", "") for page in export_rows(graph) for row in page)
    results |= {name: f"1 {count}" for name, count in facts.items()}
    return StoredResults(results, (await records.credibility(fleet, TOPIC)).decisions)
