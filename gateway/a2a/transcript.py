"""A thread's events, folded into one A2A task. No I/O.

A task is the run that its first message began, and each run that answers its pauses.
"""

import msgspec
from a2a.helpers import new_data_part
from a2a.types import (
    Artifact,
    Message,
    Part,
    Role,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)

from covey.agents.chat import Replied, Reply, TextWritten, chat_events
from covey.gateway.dialogue import question_of
from covey.workflows import Event, Interrupt

# The id of a run that begins a task starts with this.
FIRST_RUN_PREFIX = "a2a-"
KINDS = ("queued", "started", "custom", "updates", "end")

Update = TaskStatusUpdateEvent | TaskArtifactUpdateEvent


def parts_of(reply: Reply) -> list[Part]:
    data = [*reply.blocks, *([] if reply.output is None else [reply.output])]
    text = Part(text=reply.text or reply.reason)
    return [text, *(new_data_part(msgspec.to_builtins(item)) for item in data)]


def stopped_task(reply: Reply, id: str, context: str) -> Task:
    """Report an early stop as a failed task, since a plain message would pass for an answer."""
    message = Message(message_id=id, role=Role.ROLE_AGENT, parts=[_why_stopped(reply)])
    status = TaskStatus(state=TaskState.TASK_STATE_FAILED, message=message)
    return Task(id=id, context_id=context, status=status, artifacts=[_artifact(parts_of(reply))])


def _why_stopped(reply: Reply) -> Part:
    return Part(text=f"It stopped early. {reply.reason}".rstrip())


class Transcript:
    """One task's state. Its id is "run:thread", and the thread is its A2A context."""

    def __init__(self, task_id: str) -> None:
        self.id = task_id
        self.run, _, self.thread = task_id.partition(":")
        self.offset = 0
        self.pauses: list[Interrupt] = []
        self._status = TaskStatus()
        self._message, self._text = "", ""
        self._parts: list[Part] = []
        self._reply = Reply()

    @property
    def exists(self) -> bool:
        return self._status.state != TaskState.TASK_STATE_UNSPECIFIED

    @property
    def is_working(self) -> bool:
        return self._status.state in (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)

    @property
    def is_paused(self) -> bool:
        return self._status.state == TaskState.TASK_STATE_INPUT_REQUIRED

    def task(self) -> Task:
        parts = self._parts or ([Part(text=self._text)] if self._text else [])
        artifacts = [_artifact(parts)] if parts else []
        return Task(id=self.id, context_id=self.thread, status=self._status, artifacts=artifacts)

    def begin(self, run: str) -> None:
        self.run = run
        self._become(TaskState.TASK_STATE_SUBMITTED)

    def withdraw(self) -> Update:
        return self._become(TaskState.TASK_STATE_CANCELED)

    def apply(self, event: Event) -> Update | None:
        self.offset = event.offset
        if event.run != self.run:
            if not self.is_paused:
                return None
            if event.run.startswith(FIRST_RUN_PREFIX):
                return self.withdraw()
            self.run = event.run
        update = self._interpret(event)
        if isinstance(update, TaskStatusUpdateEvent):
            for status in (update.status, self._status):
                status.timestamp.FromMicroseconds(int(event.time * 1e6))
        return update

    def _interpret(self, event: Event) -> Update | None:
        if event.kind == "queued":
            return self._become(TaskState.TASK_STATE_SUBMITTED)
        if event.kind == "started":
            return self._become(TaskState.TASK_STATE_WORKING)
        if event.kind == "end":
            return self._end(event)
        for chat_event in chat_events(event):
            if isinstance(chat_event, Replied):
                self._reply, self._parts = chat_event.reply, parts_of(chat_event.reply)
                return self._show(self._parts, last_chunk=True)
            if isinstance(chat_event, TextWritten) and not chat_event.parent:
                return self._write(chat_event)
        return None

    def _write(self, token: TextWritten) -> Update:
        """A retry, or the next message, replaces what was shown."""
        goes_on = token.id == self._message and 0 < token.at == len(self._text)
        self._message, self._text = token.id, self._text[: token.at] + token.text
        return self._show([Part(text=token.text if goes_on else self._text)], append=goes_on)

    def _end(self, event: Event) -> Update:
        if error := event.data["error"]:
            cause = Part(text=f"{error['type']}: {error['message']}")
            return self._become(TaskState.TASK_STATE_FAILED, cause)
        if event.data["status"] == "cancelled":
            return self.withdraw()
        if event.data["status"] != "paused":
            if self._reply.status == "stopped":
                return self._become(TaskState.TASK_STATE_FAILED, _why_stopped(self._reply))
            return self._become(TaskState.TASK_STATE_COMPLETED)
        self.pauses = [Interrupt(p["value"], p["id"]) for p in event.data["interrupts"]]
        questions = [Part(text=question_of(pause)) for pause in self.pauses[:1]]
        listed = new_data_part({"pauses": msgspec.to_builtins(self.pauses)})
        return self._become(TaskState.TASK_STATE_INPUT_REQUIRED, *questions, listed)

    def _become(self, state: TaskState, *parts: Part) -> Update:
        message = Message(message_id=f"{self.run}-{self.offset}", role=Role.ROLE_AGENT, parts=parts)
        self._status = TaskStatus(state=state, message=message if parts else None)
        return TaskStatusUpdateEvent(task_id=self.id, context_id=self.thread, status=self._status)

    def _show(self, parts: list[Part], *, append: bool = False, last_chunk: bool = False) -> Update:
        return TaskArtifactUpdateEvent(
            task_id=self.id,
            context_id=self.thread,
            artifact=_artifact(parts),
            append=append,
            last_chunk=last_chunk,
        )


def _artifact(parts: list[Part]) -> Artifact:
    return Artifact(artifact_id="reply", name="reply", parts=parts)
