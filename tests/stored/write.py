"""Saves a small store and its backup: `python -m tests.stored.write NAME`.

Run it whenever a stored format gets a new version, with the fleet in `NAME.toml`. Use the oldest
supported nats-server, so that all can open the store. Never replace an earlier release's files.
"""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

from covey.agents import Ask
from covey.agents.chat import Attachment
from covey.agents.memory import Change, Entity, Fact, Match, Purge, Relation
from covey.consensus import confirm, decide
from covey.runtime import launch
from covey.runtime.backup import backup
from covey.workflows import Runs, run_vertices_on
from covey.workflows.langgraph import Checkpointer, Store
from tests.stored.stewards import DECADE, EDGES, Degrees, refund_graph
from tests.support import eventually

HERE = Path(__file__).parent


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


async def learning(fleet):
    async def write(*facts):
        await fleet.call("memory", "write", Change(facts))

    async def teach(question):
        await fleet.call("memory", "confirm", {"question": question, "answers": ["Lima"]})

    await write(Fact("Cleo", "p551", "Lima"), Fact("Dan", "p551", "Oslo"), Fact("Eve", "is", "x"))
    await write(Fact("Dan", "p551", "Oslo", passage="Stated again."))
    await teach("What is Cleo's haunt?")
    await fleet.call("memory", "purge", Purge(entities=["Eve"]))
    await write(Fact("Fay", "p551", "Bern"))
    await teach("What is Cleo's bolthole?")


async def stores(fleet):
    # The second name is also that of one of covey's own stores.
    plain, log = await fleet.store("counts", format=3), await fleet.store("tasks", history=True)
    for key, value in {"kept": b"1", "erased": b"2", "in.parts": b"3" * 1_100_000}.items():
        await plain.put(key, value)
    await plain.purge("erased")
    for value in (b"placed", b"paid"):
        await log.put("order", value)
    fleet.emit("deployed", version="7")


async def conversations(fleet):
    note = Attachment("note.txt", "Zoë's lamp".encode())
    await fleet.call("helper", "ask", Ask("Refund this.", thread="chat", attachments=[note]))


async def langgraph(fleet):
    runs, question = Runs(fleet), {"messages": [{"role": "user", "content": "Order 7"}]}
    await runs.wait(await runs.start("refunds", question, thread_id="hosted"))
    own = refund_graph().compile(Checkpointer(fleet), store=Store(fleet, "own"))
    await own.ainvoke({"messages": [("user", "Order 8")]}, {"configurable": {"thread_id": "own"}})


async def jobs(fleet):
    runs = Runs(fleet)
    await runs.wait(await runs.start("sums", {}, thread_id="dag"))
    await fleet.tasks.pause("vertices")
    job = asyncio.create_task(run_vertices_on(fleet, "vertices", Degrees, EDGES, job="degrees"))

    async def is_stored():
        return any(q.role == "vertices" and q.queued for q in await fleet.tasks.queues())

    await eventually(is_stored)
    job.cancel()


async def schedules(fleet):
    await fleet.schedules.set("rare", "mailer.mail", "rarely", every=DECADE)
    await fleet.schedules.set("paused", "mailer.mail", "nightly", cron="0 3 * * *", zone="CET")
    await fleet.schedules.pause("paused")


async def tenants(fleet):
    await (await fleet.submit("mailer", "mail", "counted", tenant="acme")).result()
    await fleet.tasks.pause("mailer")
    await fleet.submit("mailer", "mail", "urgently", id="urgent", tenant="acme", priority=5)


async def actors(fleet):
    # The large one is a snapshot and a difference, and the small one is all in its head.
    for key, item in [("large", "lamp " * 1000), ("large", "rug"), ("Zoë", "pen"), ("gone", "x")]:
        await fleet.call("carts", "add", item, key=key)
    await fleet.actors.delete("carts", "gone")
    await fleet.call("carts", "leave", key="Zoë")
    await fleet.tasks.pause("carts")
    await fleet.submit("carts", "add", "ink", key="large", id="keyed")


async def waits(fleet):
    runs = Runs(fleet)
    for thread in ("asleep", "listening"):
        await runs.start("invoices", {"sleeps": thread == "asleep"}, thread_id=thread)

    async def both_wait():
        return len(await runs.threads(status="waiting")) == 2

    await eventually(both_wait)
    await runs.signal("asleep", "paid", 40, idempotency_key="payment")


FILLS = [tasks, threads, votes, memory, learning, stores, conversations, langgraph, jobs, schedules]
FILLS += [tenants, actors, waits]  # The last two set timers, which must not fire yet.


async def main(name):
    with tempfile.TemporaryDirectory() as folder:
        for file in (f"{name}.toml", "keepers.py", "stewards.py"):
            shutil.copy(HERE / file, folder)
        async with launch(Path(folder, f"{name}.toml")) as fleet:
            for fill in FILLS:
                await fill(fleet)
            await backup(HERE / f"{name}.backup.zip", fleet.url, fleet=fleet.name)
        shutil.make_archive(str(HERE / f"{name}.store"), "zip", folder, ".covey/jetstream")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
