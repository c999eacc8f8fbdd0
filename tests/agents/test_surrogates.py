"""Half an emoji from a model, and a file name that is not UTF-8 from a tool."""

import os

import pytest

from covey.agents import Ask, ModelAgent, Reply
from covey.protocol import InvalidPayload
from tests.agents.provider import call

NAME = os.fsdecode(b"caf\xe9.txt")


def listing() -> list[str]:
    """List the files."""
    return [NAME]


def broken() -> str:
    """Open the file."""
    raise OSError(f"cannot open {NAME}")


async def test_a_lone_surrogate_fails_neither_a_turn_nor_its_thread(start_fleet, provider):
    provider.script = [call("listing"), call("broken"), "Hi \ud83d", "Fine."]
    agent = ModelAgent("helper", tools=[listing, broken], **provider.options)
    async with start_fleet(agent) as fleet:
        for expected in ("Hi \ufffd", "Fine."):
            reply = await fleet.call("helper", "ask", Ask("Go.", thread="t"), returns=Reply)
            assert reply.text == expected
    listed, failed = (request.results[-1] for request in provider.requests[1:3])
    assert "caf\ufffd.txt" in listed and "cannot open caf\ufffd.txt" in failed


def test_a_question_with_a_lone_surrogate_is_refused():
    with pytest.raises(InvalidPayload, match="lone surrogate"):
        Ask("a\ud83d")
