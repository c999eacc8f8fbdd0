"""One agent asking another from inside a run, so that the two act as one."""

import asyncio
import contextlib
from typing import Any

from msgspec.structs import replace

from covey.agents.chat.client import CONSULT, converse, thread_of
from covey.agents.chat.emitter import fleet_here, once, pause, relay
from covey.agents.chat.protocol import Ask, Replied, Reply
from covey.agents.chat.serving import ChatRole
from covey.agents.errors import ModelFailed
from covey.protocol import CallTimeout, ConfigError, CoveyError
from covey.runtime import Fleet
from covey.runtime.core.bridge import on
from covey.workflows import RunCancelled, RunHandle, Runs, get_runtime
from covey.workflows.engine.runtime import only_waiting


async def delegate(role: str, ask: Ask, *, call: str, timeout: float) -> Reply:
    """The role's events, pauses and cancellation become this run's. `timeout` excludes pauses.

    `call` is the id of the tool call or hand-off that this is.
    """
    while (reply := await _until_pause(role, ask, call, timeout)).pauses:
        answers = {question.id: pause(question.value) for question in reply.pauses}
        ask = Ask(thread=reply.thread, answers=answers)
    return reply


async def _until_pause(role: str, ask: Ask, call: str, timeout: float) -> Reply:
    runtime = get_runtime()
    fleet, key = runtime.fleet, runtime.key_for(role)

    async def listen() -> Reply:
        try:
            async with only_waiting(), asyncio.timeout(timeout):
                events = converse(fleet, role, ask, idempotency_key=key, timeout=timeout)
                async with contextlib.aclosing(events):
                    while not isinstance(event := await anext(events), Replied):
                        relay(replace(event, parent_call=event.parent_call or call))
                    return event.reply
        except TimeoutError:
            await _cancel(fleet, thread_of(ask, key))
            raise CallTimeout(f"{role} gave no answer in {timeout:g} s.") from None
        except asyncio.CancelledError:
            journal = runtime.run.recorder and runtime.run.recorder.journal
            own = RunHandle(journal.thread_id, journal.run) if journal else None
            fleet.services.spawn(_cancel(fleet, thread_of(ask, key), unless_alive=own))
            raise

    # A final reply is stored by the caller, with the rest of its step.
    loop = fleet.loop
    return await once(role, Reply, lambda: on(loop, listen()), keep=lambda r: bool(r.pauses))


async def _cancel(fleet: Fleet, thread: str, *, unless_alive: RunHandle | None = None) -> None:
    """Cancel a delegate's thread, unless the calling run only failed over and will resume."""
    with contextlib.suppress(CoveyError):
        if unless_alive:
            with contextlib.suppress(RunCancelled):
                await Runs(fleet).wait(unless_alive)
                return
        await Runs(fleet).cancel(thread)


async def consult(model: ChatRole | str, ask: Ask, fleet: Fleet | None) -> Any:
    """The structured answer of a model agent in this process, or of a model role."""
    return output_of(await consultation(model, ask, fleet))


async def consultation(model: ChatRole | str, ask: Ask, fleet: Fleet | None) -> Reply:
    """The whole reply that `consult` takes its answer from.

    The text is often somebody else's, so the model gets no tools, and the role keeps no copy.
    """

    async def answer() -> Reply:
        if isinstance(model, ChatRole):
            return await model.ask(replace(ask, tools=False), fleet=fleet)
        if not (on_fleet := fleet or fleet_here()):
            raise ConfigError(f"{model!r} names a role, so this needs a fleet. Give one.")
        call = on_fleet.call(model, CONSULT, ask, returns=Reply)
        return await on(on_fleet.loop, call)

    return await once("consult", Reply, answer)


def output_of(reply: Reply) -> Any:
    if reply.status != "done":
        raise ModelFailed(f"The model {reply.status} before it had an answer. {reply.reason}")
    return reply.output
