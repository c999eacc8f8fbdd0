"""`covey up --reload`, and `breakpoint()` under `covey up`."""

import asyncio
import subprocess

import pytest

from covey.protocol import CoveyError
from tests.cli.test_fleet import shell  # noqa: F401
from tests.support import eventually, member

GREETER = """
import os
import words
from covey.runtime import Agent

agent = Agent("greeter")
agent.handler(lambda: words.GREETING + os.environ.get("END", ""), name="greet")
"""
FLEET = '[agents.other]\nrun = "covey.runtime:relay"\n[agents.greeter]\nrun = "greeter:agent"\n'


@pytest.mark.heavy
async def test_reload_rolls_the_role_that_changed_and_outlasts_broken_code(shell):  # noqa: F811
    for name, text in (
        ("greeter.py", GREETER),
        ("words.py", "GREETING = 'a'"),
        ("fleet.toml", FLEET),
    ):
        (shell.folder / name).write_text(text)
    up = await shell.start("up", "--reload")

    async def save(name, text, said):
        before = up.output().count(said)
        (shell.folder / name).write_text(text)
        await eventually(lambda: up.output().count(said) > before, within=60)
        return await fleet.call("greeter", "greet")

    async with shell.connect() as fleet:
        other = member(fleet, "other-0")
        assert await save("words.py", "GREETING = 'b'", "reloaded greeter") == "b"
        assert await save("words.py", "from new import GREETING", "No module named 'new'") == "b"
        assert await save("new.py", "GREETING = ", "SyntaxError") == "b"
        assert await save("new.py", "GREETING = 'c'", "reloaded greeter") == "c"
        assert await save("fleet.toml", FLEET + "env = ", "not valid TOML") == "c"
        assert await save("fleet.toml", FLEET + "env = {END = '!'}", "reloaded greeter") == "c!"
        more = FLEET + "env = {END = '!'}\n[agents.new]\nrun = 'greeter:agent'"
        assert await save("fleet.toml", more, "A new or removed role") == "c!"
        assert member(fleet, "other-0").incarnation == other.incarnation


BUGGY = """
from covey.runtime import Agent
from covey.runtime.worker import executor, worker

agent, executor.GRACE, worker.GRACE = Agent("buggy"), 0.1, 0.1

@agent.handler
async def on_loop(n: int):
    breakpoint()
    doubled = 2 * n
    return doubled

@agent.handler
def in_thread(n: int):
    breakpoint()
    return n
"""


async def test_a_breakpoint_gives_a_debugger_and_its_agent_lives_on(shell):  # noqa: F811
    (shell.folder / "buggy.py").write_text(BUGGY)
    (shell.folder / "fleet.toml").write_text('[agents.buggy]\nrun = "buggy:agent"')
    up = await shell.start("up", stdin=subprocess.PIPE)

    def enter(text):
        up.stdin.write(text.encode())
        up.stdin.flush()

    async with shell.connect() as fleet:
        before = member(fleet, "buggy-0")
        call = asyncio.ensure_future(fleet.call("buggy", "on_loop", 21))
        enter("until 11\np doubled * 1001\n")
        await eventually(lambda: "(buggy-0) 42042" in up.output())
        enter("doubled = 7\nc\n")
        assert await call == 7

        # Each stays stopped for longer than its deadline, and than a silent agent is given.
        for method in ("in_thread", "on_loop"):
            with pytest.raises(CoveyError):
                await fleet.call("buggy", method, 1, timeout=0.3)
            await asyncio.sleep(1.2)
            enter("c\n")

        await eventually(lambda: up.output().count("stopped at a breakpoint") == 3)
        up.stdin.close()
        assert await fleet.call("buggy", "in_thread", 5) == 5
        assert member(fleet, "buggy-0").incarnation == before.incarnation
        assert not [event async for event in fleet.events() if event.kind in ("dead", "unfit")]
