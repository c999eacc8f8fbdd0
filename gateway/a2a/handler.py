"""A2A's operations, for one principal on one role."""

import contextlib
import secrets
from collections.abc import AsyncGenerator, Iterator
from typing import Any, NoReturn

from a2a import types
from a2a.helpers import get_data_parts, get_message_text
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import RequestHandler
from a2a.types import Message, Task
from a2a.utils import errors
from msgspec.structs import replace

from covey.agents.chat import Ask
from covey.agents.chat.client import keeps_threads
from covey.gateway import dialogue
from covey.gateway.a2a.transcript import (
    FIRST_RUN_PREFIX,
    KINDS,
    Transcript,
    Update,
    parts_of,
    stopped_task,
)
from covey.gateway.context import HttpRequest
from covey.gateway.errors import Problem
from covey.gateway.routes.runs import owned_thread
from covey.protocol import CoveyError
from covey.workflows import UnknownThread


@contextlib.contextmanager
def _in_a2a_terms() -> Iterator[None]:
    try:
        yield
    except UnknownThread as error:
        raise errors.TaskNotFoundError from error
    except CoveyError as error:
        problem = Problem.of(error)
        kind = errors.InvalidParamsError if problem.status < 500 else errors.InternalError
        raise kind(problem.message) from error


class A2AHandler(RequestHandler):
    def __init__(self, request: HttpRequest, role: str) -> None:
        self._request, self._role, self._runs = request, role, request.gateway.runs

    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> Task | Message:
        with _in_a2a_terms():
            begun = await self._begin(params.message)
            if not isinstance(begun, Transcript):
                return begun
            if not params.configuration.return_immediately:
                async for _ in self._follow(begun):
                    pass
            return begun.task()

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Task | Message | Update, None]:
        with _in_a2a_terms():
            begun = await self._begin(params.message)
            if not isinstance(begun, Transcript):
                yield begun
                return
            async for update in self._follow(begun):
                yield update

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Task | Update, None]:
        with _in_a2a_terms():
            transcript = await self._read(params.id)
            if not (transcript.is_working or transcript.is_paused):
                raise errors.UnsupportedOperationError("The task has ended. Use GetTask.")
            async for update in self._follow(transcript):
                yield update

    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> Task:
        with _in_a2a_terms():
            return (await self._read(params.id)).task()

    async def on_cancel_task(
        self, params: types.CancelTaskRequest, context: ServerCallContext
    ) -> Task:
        with _in_a2a_terms():
            transcript = await self._read(params.id)
            if not (transcript.is_working or transcript.is_paused):
                raise errors.TaskNotCancelableError
            # A pause belongs to the thread, so only cancelling the whole thread clears it.
            await self._runs.cancel(
                transcript.thread, "" if transcript.is_paused else transcript.run
            )
            return (await self._read(params.id)).task()

    async def _unsupported(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError

    async def _no_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_list_tasks = on_get_extended_agent_card = _unsupported
    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def _begin(self, message: Message) -> Transcript | Message | Task:
        """A role that keeps no threads has no tasks, and answers with a message."""
        if any(part.WhichOneof("content") in ("raw", "url") for part in message.parts):
            raise errors.ContentTypeNotSupportedError("This agent takes no files. Send text.")
        fleet, owner, key = (
            self._request.fleet,
            self._request.principal.owner,
            secrets.token_hex(12),
        )
        if message.task_id:
            transcript = await self._read(message.task_id)
            if message.context_id not in ("", transcript.thread):
                raise errors.InvalidParamsError(
                    f"The contextId {message.context_id!r:.80} is not this task's. "
                    "Send the task's own, or none."
                )
            ask = Ask(thread=transcript.thread, answers=_answers(transcript, message))
        elif await keeps_threads(fleet, self._role):
            key = FIRST_RUN_PREFIX + key
            transcript = Transcript(f"{key}:{message.context_id or key}")
            ask = replace(Ask(get_message_text(message)), thread=transcript.thread)
        else:
            reply = await dialogue.ask(fleet, self._role, Ask(get_message_text(message)), owner)
            if reply.status != "done":
                return stopped_task(reply, key, message.context_id or key)
            role, parts = types.Role.ROLE_AGENT, parts_of(reply)
            return Message(message_id=key, context_id=message.context_id, role=role, parts=parts)
        transcript.begin((await dialogue.start(fleet, self._role, ask, owner, key)).run_id)
        return transcript

    async def _read(self, task_id: str) -> Transcript:
        transcript = Transcript(task_id)
        if not transcript.thread:
            raise errors.TaskNotFoundError
        async for event in self._runs.events(transcript.thread, kinds=KINDS):
            transcript.apply(event)
        summary = await owned_thread(self._request, transcript.thread)
        if summary.role != self._role or not transcript.exists:
            raise errors.TaskNotFoundError
        if transcript.is_paused and summary.status == "cancelled":
            transcript.withdraw()
        return transcript

    async def _follow(self, transcript: Transcript) -> AsyncGenerator[Task | Update, None]:
        yield transcript.task()
        events = self._runs.events(
            transcript.thread, transcript.run, after=transcript.offset, kinds=KINDS
        )
        async with contextlib.aclosing(events):
            async for event in events:
                if update := transcript.apply(event):
                    yield update


def _answers(transcript: Transcript, message: Message) -> dict[str, Any]:
    """Text or data answers the first pause. If others are open, the task then asks the next."""
    if not transcript.is_paused:
        raise errors.UnsupportedOperationError(
            "The task is not waiting for input. Send the message with its context, and no task."
        )
    data, text = get_data_parts(message.parts), get_message_text(message)
    return {p.id: data[0] if data else dialogue.answer_to(p, text) for p in transcript.pauses[:1]}
