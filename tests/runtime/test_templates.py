"""Replicas that are forked from templates, and a role's own env, cwd, python and preload."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from covey.protocol import ConfigError
from covey.runtime import launch
from covey.runtime.launcher.config import FleetFile
from tests.support import eventually, is_running, member, replaced

AGENT = """
import os, random, sys, time
from covey.runtime import Agent

agent, LOADED_IN = Agent("any"), os.getpid()

@agent.handler
def about():
    shared = sys.modules.get("shared")
    return {
        "region": os.environ.get("REGION"),
        "cwd": os.getcwd(),
        "loaded_in": LOADED_IN,
        "wrapped": "WRAPPED" in os.environ,
        "shared": shared and [shared.LOADED_IN, shared.VERSION],
        "draws": [random.random(), shared and shared.numpy.random.random()],
    }

@agent.handler
async def escape():
    if pid := os.fork():
        while os.getsid(pid) != pid:
            time.sleep(0.01)
        return pid
    os.setsid()
    time.sleep(60)
    os._exit(0)
"""
SHARED = "import os, numpy.random\nLOADED_IN, VERSION = os.getpid(), {}\n"


def write(folder, settings):
    (folder / "mine.py").write_text(AGENT)
    (folder / "fleet.toml").write_text(f'[agents.a]\nrun = "mine:agent"\n{settings}')
    return folder / "fleet.toml"


def template_of(record):
    return psutil.Process(record.pid).ppid()


async def test_a_role_has_its_own_settings_and_a_roll_makes_a_new_template(start_fleet, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "shared.py").write_text(SHARED.format(1))
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nWRAPPED=1 exec {sys.executable} "$@"')
    python.chmod(0o755)
    own = 'env = { REGION = "eu" }\ncwd = "work"\npython = "./python"\npreload = ["shared"]'
    file = write(tmp_path, f'replicas = 2\n{own}\n[agents.b]\nrun = "mine:agent"')
    async with start_fleet(file) as fleet:
        first, second, other = [await fleet.call(id, "about") for id in ("a-0", "a-1", "b-0")]
        old = template_of(member(fleet, "a-0"))
        assert (first["region"], first["cwd"]) == ("eu", str(tmp_path / "work"))
        assert first["wrapped"] and not other["wrapped"]
        assert (other["region"], other["cwd"], other["shared"]) == (None, str(Path.cwd()), None)
        assert first["shared"] == second["shared"] == [old, 1]
        assert [first["loaded_in"], second["loaded_in"]] == [m.pid for m in fleet.members("a")]
        assert len({*first["draws"], *second["draws"]}) == 4

        (tmp_path / "shared.py").write_text(SHARED.format(22))
        await fleet.restart("a")
        assert (await fleet.call("a-1", "about"))["shared"][1] == 22
        await eventually(lambda: not is_running(old))


async def test_replicas_need_no_template_to_live_or_to_be_seen_to_die(start_fleet, tmp_path):
    async with start_fleet(write(tmp_path, "replicas = 3")) as fleet:
        first, second, third = fleet.members()
        template = template_of(first)
        escaped = [await fleet.call(m.id, "escape") for m in (first, third)]

        os.kill(template, signal.SIGSTOP)
        os.kill(first.pid, signal.SIGKILL)
        await eventually(lambda: "its template" in member(fleet, first.id).cause)
        await eventually(lambda: not is_running(escaped[0]))
        os.kill(template, signal.SIGKILL)
        await replaced(fleet, first)
        os.kill(second.pid, signal.SIGKILL)
        await replaced(fleet, second)

        assert (await fleet.call(third.id, "about"))["loaded_in"] == third.pid
        assert is_running(escaped[1])
    await eventually(lambda: not is_running(third.pid) and not is_running(escaped[1]))


THREAD = "import threading, time; threading.Thread(target=time.sleep, args=[60]).start()"
SOCKET = "import socket; held = socket.create_server(('127.0.0.1', 0))"


@pytest.mark.parametrize(
    ("setting", "code", "problem"),
    [
        ('preload = ["shared"]', THREAD, "a.preload: Importing shared starts a thread"),
        ('preload = ["shared"]', SOCKET, "a.preload: Importing shared opens a socket"),
        ('preload = ["shraed"]', "", r"(?s)a.preload: .*No module named 'shraed'"),
        ('cwd = "nowhere"', "", "a.cwd: There is no folder"),
        ('python = "./nothing"', "", "a.python: .* is no program"),
        ('python = "false"', "", "a.python: .* Install this release of covey"),
    ],
)
async def test_a_template_that_cannot_be_made_is_refused_at_its_line(
    tmp_path, setting, code, problem
):
    (tmp_path / "shared.py").write_text(code)
    with pytest.raises(ConfigError, match=problem) as refused:
        async with launch(write(tmp_path, setting)):
            pass
    assert "line 3" in str(refused.value)


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("env = { PORT = 80 }", 'env.PORT: .* "quotes"'),
        ('env = { "A=B" = "c" }', "a.env: "),
        ('preload = "numpy"', r'Write \["numpy"\]'),
    ],
)
def test_a_mistyped_setting_is_named(tmp_path, setting, problem):
    with pytest.raises(ConfigError, match=problem):
        FleetFile(write(tmp_path, setting)).read()


MODEL = """
import os, sys
SHARED = sorted({"pydantic_ai", "openai.resources.chat.chat", "numpy"} & sys.modules.keys())
import numpy
from covey.agents import ModelAgent

agent = ModelAgent("any", model="none", base_url="http://127.0.0.1:1/v1")
agent.handler(lambda: SHARED, name="shared")
"""


@pytest.mark.long
async def test_a_template_imports_the_model_libraries_unasked_and_no_others(start_fleet, tmp_path):
    file = write(tmp_path, "")
    (tmp_path / "mine.py").write_text(MODEL)
    async with start_fleet(file) as fleet:
        assert await fleet.call("a", "shared") == ["openai.resources.chat.chat", "pydantic_ai"]
