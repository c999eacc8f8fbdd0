"""Ways to talk to a role in a test."""

from covey.agents import Ask, Reply, converse


async def ask(fleet, role, text="", **fields):
    return await fleet.call(role, "ask", Ask(text, **fields), returns=Reply)


async def listen(fleet, role, text="", **fields):
    return [event async for event in converse(fleet, role, Ask(text, **fields))]


async def answer(fleet, role, paused, *answers):
    by_id = {pause.id: given for pause, given in zip(paused.pauses, answers, strict=False)}
    return await ask(fleet, role, thread=paused.thread, answers=by_id)


def of(kind, events):
    return [event for event in events if isinstance(event, kind)]


KEY = "sk-test/0123456789+abcdef"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b
