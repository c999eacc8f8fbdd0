"""What agents need of the run that they are in: emitting events, storing results, pausing."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec.structs import replace

from covey.agents.chat.protocol import Approval, ChatEvent
from covey.protocol import decode, encode
from covey.runtime import Fleet
from covey.runtime.core.counters import Stats
from covey.workflows import PauseTimeout, get_runtime, in_run, interrupt

T = TypeVar("T")

_APPROVAL = "approval"


def fleet_here() -> Fleet | None:
    return get_runtime().run.fleet if in_run() else None


def stats_here() -> Stats:
    """Where to count. With no fleet, nobody reads the counts."""
    return fleet.stats if (fleet := fleet_here()) else Stats()


def thread_here() -> str:
    return str(get_runtime().config["configurable"].get("thread_id", ""))


def is_recorded() -> bool:
    """Whether the caller is in a run that keeps checkpoints."""
    return in_run() and get_runtime().run.recorder is not None


def is_run_over() -> bool:
    """Whether the run was cancelled or taken over, so that an error is not the callee's doing."""
    recorder = get_runtime().run.recorder
    return bool(recorder and recorder.journal.broken)


def idempotency_key() -> str:
    """Return a key for the current tool call, which is the same on every attempt at it.

    Call it inside a tool. Every other call gets a different key.
    """
    return get_runtime().idempotency_key


def event_id() -> str:
    """The id of the tool call, hand-off or message that the current step is."""
    return idempotency_key()[:16]


async def once(
    name: str,
    kind: type[T],
    work: Callable[[], Awaitable[T]],
    *,
    keep: Callable[[T], bool] = lambda _: True,
) -> T:
    """Do `work`, unless an earlier attempt at this node stored its result."""
    if not is_recorded():
        return await work()
    runtime = get_runtime()
    key = f"{name} {runtime.key_for(name)[:12]}"
    if stored := runtime.recall(key):
        return decode(stored, kind)  # type: ignore[no-any-return]
    if keep(result := await work()):
        await runtime.remember(key, encode(result))
    return result


def relay(event: ChatEvent, *, retries: int = 0) -> None:
    """Stream an event, with each failover of this run counted as an attempt."""
    runtime = get_runtime()
    if recorder := runtime.run.recorder:
        retries += recorder.journal.queued_run.adoptions
    runtime.stream_writer(replace(event, attempt=event.attempt + retries) if retries else event)


@dataclass(frozen=True)
class EventEmitter:
    """Emits the events of one agent. `chain` lists the agents that delegated to it."""

    agent: str
    chain: tuple[str, ...]

    def emit(self, kind: Callable[..., ChatEvent], *fields: Any, retries: int = 0) -> None:
        relay(kind(*fields, agent=self.agent, parent="".join(self.chain[-1:])), retries=retries)

    def seek_approval(
        self, tool: str, arguments: dict[str, Any], timeout: float | None
    ) -> Approval | None:
        """Pause the run until a person has allowed or refused this call. None if nobody does."""
        question = {"type": _APPROVAL, "agent": self.agent, "tool": tool, "arguments": arguments}
        try:
            answer = pause(question, timeout)
        except PauseTimeout:
            return None
        return answer if isinstance(answer, Approval) else Approval(answer is True)


def is_approval(question: Any) -> bool:
    """A user's own pause may have this `type` too, but it names no agent and no tool."""
    is_typed = isinstance(question, dict) and question.get("type") == _APPROVAL
    return is_typed and question.keys() == {"type", "agent", "tool", "arguments"}


def pause(question: Any, timeout: float | None = None) -> Any:
    schema = bool | Approval if is_approval(question) else None
    return interrupt(question, response_schema=schema, timeout=timeout)
