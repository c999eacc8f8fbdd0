from covey.runtime import Agent

sleeper = Agent("sleeper")


@sleeper.handler
async def pack(text: str) -> bytes:
    return text.encode()
