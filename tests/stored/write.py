"""Saves a small store and its backup: `python tests/stored/write.py NAME`.

Run it whenever a stored format gets a new version. Never replace the files of an earlier release.
"""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

from covey.agents.memory import Change, Entity, Fact, Match, Purge, Relation
from covey.consensus import confirm, decide
from covey.runtime import launch
from covey.runtime.backup import backup
from covey.workflows import Runs

HERE = Path(__file__).parent
DECADE = 10 * 365 * 86_400  # the longest that a task may wait or be kept


async def tasks(fleet):
    await fleet.tasks.configure(keep=DECADE)
    for id, text in {"done": "señor", "large": "long " * 2000}.items():
        await (await fleet.submit("clerk", "shout", text, id=id)).result()
    batch = await fleet.submit_many("clerk", "shout", map(str, range(40)), prefix="row")
    await batch[39].result()
    unfit = await fleet.submit("clerk", "shout", 7, id="failed")
    await asyncio.gather(unfit.result(), *(task.result() for task in batch), return_exceptions=True)
    await fleet.submit("clerk", "shout", "later", id="delayed", delay=DECADE)
    await fleet.tasks.pause("clerk")
    await fleet.submit("clerk", "shout", "waiting", id="queued")
    await (await fleet.submit("clerk", "shout", "never", id="cancelled")).cancel()


async def threads(fleet):
    runs, order = Runs(fleet), {"messages": [{"role": "user", "content": "A lamp", "id": "m1"}]}
    for thread in ("paused", "done"):
        await runs.wait(await runs.start("orders", order, thread_id=thread))
    await runs.wait(await runs.resume("done", True))


async def votes(fleet):
    for truth in ("no", None):
        decision = await decide(fleet, "clerk", "Ship?", options=["yes", "no"], topic="shipping")
        if truth:
            await confirm(fleet, decision.id, truth)


async def memory(fleet):
    async def write(**change):
        await fleet.call("memory", "write", Change(**change))

    await write(
        relations=[Relation("lives_in", single=True)],
        entities=[Entity("Ada", ["Countess"], "A mathematician")],
        facts=[Fact("Ada", "lives_in", "Paris"), Fact("Eve", "wrote", "A secret")],
    )
    await write(facts=[Fact("Ada", "advised_by", "Bob", 0.5, "Bob advised Ada.", "thesis.pdf")])
    # A purge writes a snapshot, so the store has one and a log after it.
    await fleet.call("memory", "purge", Purge(entities=["Eve"]))
    await write(facts=[Fact("Ada", "lives_in", "Rome"), Fact("Bob", "wrote", "Notes")])
    await write(forget=[Match("Bob", "wrote")])


async def main(name):
    with tempfile.TemporaryDirectory() as folder:
        for file in ("fleet.toml", "keepers.py"):
            shutil.copy(HERE / file, folder)
        async with launch(Path(folder, "fleet.toml")) as fleet:
            for fill in (tasks, threads, votes, memory):
                await fill(fleet)
            await backup(HERE / f"{name}.backup.zip", fleet.url, fleet=fleet.name)
        shutil.make_archive(str(HERE / f"{name}.store"), "zip", folder, ".covey/jetstream")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
