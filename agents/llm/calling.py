"""A model's tool calls: approved, checkpointed, streamed, and cleared of secrets."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec import Struct
from pydantic_ai import ModelRetry, RunContext
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ToolReturn, tool_return_content_ta
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_core import to_json

from covey.agents import metrics
from covey.agents.chat.blocks import Block
from covey.agents.chat.emitter import event_id, is_recorded, is_run_over, stats_here
from covey.agents.chat.protocol import BlockShown, Reply, ToolCalled, ToolReturned, Usage, combined
from covey.agents.llm.session import Session
from covey.agents.llm.toolbox import Toolbox
from covey.agents.secrets import explain, hide, hide_in_json
from covey.protocol import LimitExceeded, OutcomeUnknown, decode
from covey.protocol.limits import MIB
from covey.protocol.marks import well_formed
from covey.workflows import get_runtime, task

MAX_RESULT = 8 * MIB

_BEGUN = "begun"
_IN_DOUBT = "It may or may not have taken effect."
_BARRED = "It cannot be used again now. Tell the user."

Call = Callable[[], Awaitable[Any]]


class _Result(Struct, omit_defaults=True):
    outcome: Literal["done", "failed", "retry", "denied", "unknown"]
    content: str  # as JSON if it is done
    blocks: list[Block] = []
    usage: dict[str, Usage] = {}


def _json(value: Any) -> str:
    value = well_formed(value)
    data = to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=msgspec.to_builtins)
    if len(data) > MAX_RESULT:
        what, remedy = "The tool's result, in bytes,", "Ask for less."
        raise LimitExceeded(what, size=len(data), limit=MAX_RESULT, remedy=remedy)
    return hide_in_json(data.decode())


def _plain(value: Any) -> Any:
    return decode(_json(value).encode())


def _result_of(value: Any) -> _Result:
    if isinstance(value, ToolReturn):
        value = [value.return_value, value.content] if value.content else value.return_value
    if isinstance(value, Reply):
        said = {"text": value.text, "shown": value.blocks, "stopped": value.reason}
        content = _json({key: part for key, part in said.items() if part})
        return _Result("done", content, _blocks_in(_plain(value.blocks)), value.usage)
    content = _json(value)
    return _Result("done", content, _blocks_in(decode(content.encode())))


def _blocks_in(plain: Any) -> list[Block]:
    """A tool may return a block or a list of them, and a role's come as plain JSON."""
    try:
        return msgspec.convert(plain if isinstance(plain, list) else [plain], list[Block])
    except msgspec.ValidationError:
        return []


@dataclass
class ToolRunner(WrapperToolset[Any]):
    """Runs the tool calls that a model makes while it answers one question."""

    toolbox: Toolbox
    session: Session
    timeout: float
    shown: list[list[Block]] = field(default_factory=list)  # by call
    in_doubt: set[str] = field(default_factory=set)

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        call = partial(self.wrapped.call_tool, name, tool_args, ctx, tool)

        async def perform() -> _Result:
            return await self._perform(name, _plain(tool_args), call)

        blocks: list[Block] = []
        self.shown.append(blocks)
        durable = task(perform, name=name, key=lambda: f"{ctx.run_step}.{ctx.tool_call_id}")
        # When one call pauses, pydantic-ai cancels the others. They finish, and are kept.
        result = await asyncio.shield(durable())
        blocks += result.blocks
        self.session.usage = combined(self.session.usage, result.usage)
        if result.outcome == "done":
            return tool_return_content_ta.validate_json(result.content)
        if result.outcome == "unknown":
            self.in_doubt.add(name)
        raise (ModelRetry if result.outcome == "retry" else ToolFailed)(result.content)

    async def _perform(self, name: str, arguments: dict[str, Any], call: Call) -> _Result:
        emitter, id = self.session.emitter, event_id()
        result = self._refusal(name, arguments)
        emitter.emit(ToolCalled, id, name, arguments)
        if not result and name in self.toolbox.at_most_once and not await _is_first_attempt():
            result = self._unknown(name, "The agent was lost during this call.")
        result = result or await self._outcome(name, call)
        done = result.outcome == "done"
        stats_here().add(metrics.TOOL_CALLS, name, result.outcome)
        shown = decode(result.content.encode()) if done else result.content
        emitter.emit(ToolReturned, id, name, shown, not done, result.outcome == "denied")
        if not self.toolbox.is_role(name):  # A role has already streamed its blocks.
            for number, block in enumerate(result.blocks):
                emitter.emit(BlockShown, f"{id}-{number}", block)
        return result

    def _refusal(self, name: str, arguments: dict[str, Any]) -> _Result | None:
        if name in self.in_doubt:
            return _Result("denied", f"An earlier call was cut short. {_IN_DOUBT} {_BARRED}")
        if name in self.toolbox.approval:
            answer = self.session.emitter.seek_approval(
                name, arguments, self.toolbox.approval_timeout
            )
            if answer is None:
                return _Result("denied", "Nobody approved this call in time, so it was not made.")
            if not answer.approved:
                return _Result("denied", f"A person refused this call. {answer.note}".rstrip())
        return None

    async def _outcome(self, name: str, call: Call) -> _Result:
        try:
            # Delegation applies the same time limit to a role, and cancels its run.
            value = await (call() if self.toolbox.is_role(name) else _within(self.timeout, call))
        except ModelRetry as retry:
            return _Result("retry", hide(retry.message))
        except ToolFailed as failure:
            return _Result("failed", hide(failure.message))
        except Exception as error:
            if is_run_over():
                raise
            if isinstance(error, OutcomeUnknown):  # The handler itself is marked at-most-once.
                return _Result("unknown", f"{explain(error)} {_IN_DOUBT} {_BARRED}")
            if name in self.toolbox.at_most_once or isinstance(error, TimeoutError):
                return self._unknown(name, explain(error))
            return _Result("failed", explain(error))
        try:
            return _result_of(value)
        except Exception as error:
            return _Result("failed", f"It ran, but its result cannot be shown. {explain(error)}")

    def _unknown(self, name: str, why: str) -> _Result:
        if name in self.toolbox.at_most_once:
            return _Result("unknown", f"{why} {_IN_DOUBT} {_BARRED}")
        return _Result("failed", f"{why} {_IN_DOUBT}")


async def _within(seconds: float, call: Call) -> Any:
    """A thread cannot be stopped, so a call that overruns is cancelled but not waited for."""
    running = asyncio.ensure_future(call())
    try:
        if not (await asyncio.wait([running], timeout=seconds))[0]:
            raise TimeoutError(f"It gave no result in {seconds:g} s.")
        return running.result()
    finally:
        running.cancel()


async def _is_first_attempt() -> bool:
    if is_recorded():
        if get_runtime().recall(_BEGUN):
            return False
        await get_runtime().remember(_BEGUN, b"true")
    return True
