"""Saves the store of a fleet that is killed at work, and a backup from just before that.

Run `python -m tests.stored.write_busy NAME` whenever `write.py` is run, and in the same way.
"""

import asyncio
import importlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from covey.runtime import launch
from covey.runtime.backup import backup
from covey.workflows import JetStreamSaver, Runs

HERE = Path(__file__).parent
DECADE = 10 * 365 * 86_400


async def fill(fleet, folder):
    runs, direct = Runs(fleet), importlib.import_module("porters").builder
    direct = direct.compile(checkpointer=JetStreamSaver(fleet))

    async def finish(to, thread, **options):
        run = await runs.start("trips", {"to": to}, thread_id=thread, **options)
        await asyncio.gather(runs.wait(run), return_exceptions=True)

    await finish("Rome", "Zoë's trip / 1", owner="zoe")
    await finish("Rome", "kept", ttl=DECADE)
    await finish("abroad", "paused", ttl=60)
    await finish("nowhere", "failed")
    await finish("Rome", "deleted")
    await runs.delete("deleted")
    for number in range(30):
        await finish("Rome", f"many-{number}")
    await direct.ainvoke({"to": "abroad"}, {"configurable": {"thread_id": "direct"}})
    await finish("Rome", "expired", ttl=60)

    (folder / "shut").touch()
    await fleet.tasks.configure(keep=DECADE)
    await fleet.submit("porter", "carry", "trunk", id="running")
    await runs.start("trips", {"to": "Lima"}, thread_id="running")
    for to in ("Oslo", "Bern", "Riga"):
        await runs.start("trips", {"to": to}, thread_id="queue", run_id=to)
    while len(list(folder.glob("at-gate-*"))) < 3:
        await asyncio.sleep(0.02)


async def main(name):
    folder = Path(tempfile.mkdtemp())
    for file in ("busy.toml", "porters.py"):
        shutil.copy(HERE / file, folder)
    sys.path.insert(0, str(folder))
    async with launch(folder / "busy.toml") as fleet:
        await fill(fleet, folder)
        await backup(HERE / f"{name}.busy.backup.zip", fleet.url, fleet=fleet.name)
        # Every write is synced and nothing is moving, so this is what a power cut would leave.
        shutil.make_archive(str(HERE / f"{name}.busy.store"), "zip", folder, ".covey/jetstream")
        shutil.rmtree(folder, ignore_errors=True)  # The server may still be writing there.
        os._exit(0)  # No process outlives its launcher.


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
