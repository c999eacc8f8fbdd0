"""Storing a request for a served run. A replica does it or, if the role has none, the client."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from covey.protocol import decode, encode
from covey.protocol.names import check_unicode
from covey.runtime.durable.keyed import Address
from covey.runtime.durable.records import Priority, Tenant
from covey.workflows.engine import inputs
from covey.workflows.engine.holding import admitting
from covey.workflows.fleet.answers import check_unanswered, pauses_named
from covey.workflows.fleet.saver import KIND, JetStreamSaver
from covey.workflows.log import turns
from covey.workflows.log.journal import Journal
from covey.workflows.log.records import ROLE_TTL, Record, Requested
from covey.workflows.remote import from_json


class RunRequest(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """What to run on a served graph.

    Attributes:
        input: An input. With none, or a Command, the thread resumes.
        thread_id: The thread. The default is a new one.
        run_id: A repeated id starts nothing new.
        config: The run's config, which is stored with it.
        context: The run's context, which is stored with it.
        owner: A thread belongs to the owner of its first run, and refuses any other.
        ttl: The seconds after which the idle thread expires, in place of the role's.
        replace_pause: Whether an input replaces an open pause. Otherwise it waits for the answer.
        priority: Higher goes first. By default the thread keeps its last, or has 0.
        tenant: Whose work it is, for fair shares and caps. By default the thread keeps its last.
    """

    _typed_later: ClassVar[bool] = True  # The input gets its types from the graph.

    input: Any = None
    thread_id: str = ""
    run_id: str = ""
    config: dict[str, Any] = {}
    context: Any = None
    owner: str = ""
    ttl: Annotated[float, Meta(gt=0)] | None = None
    replace_pause: bool = False
    priority: Priority | None = None
    tenant: Tenant | None = None


class RunHandle(Struct, frozen=True):
    """Names a stored run, which any process can follow or wait for."""

    thread_id: str
    run_id: str


class RequestSettings(Struct):
    config: dict[str, Any]
    context: Any


def handle_of(request: RunRequest, default_id: str) -> RunHandle:
    run_id = request.run_id or default_id
    return RunHandle(request.thread_id or run_id, run_id)


async def accept(
    saver: JetStreamSaver,
    role: str,
    request: RunRequest,
    default_id: str,
    *,
    role_ttl: float | None = ROLE_TTL,
    opening: Callable[[Journal], Awaitable[list[Record]]] | None = None,
) -> RunHandle:
    """Put the request in its thread's log, and see that a turn follows.

    `opening` gives the records that begin the run, which on an idle thread share that append.
    """
    run = handle_of(request, default_id)
    check_unicode(run.thread_id, "a thread's id")
    check_unicode(request.owner, "an owner")
    journal = Journal(saver, run.thread_id, run.run_id, saver.new_token())
    given = from_json(request.input, lambda plain: plain)
    is_new = inputs.is_input(given) and not (request.thread_id or request.run_id)
    async with admitting(journal, is_new=is_new) as thread:
        turns.check_access(journal, role, request.owner)
        address = Address(KIND, run.thread_id, role, thread.owner if thread.salt else request.owner)
        address = replace(address, priority=request.priority, tenant=request.tenant)
        if thread.knows(run.run_id):
            # Whoever stored it may have been lost before it could ask for a turn.
            if run.run_id in thread.queue:
                await saver.fleet.work.wake(address)
            return run
        turns.check_room(journal)
        bound = await _bound(given, journal)
        record = _record(journal, role, request, bound, role_ttl)
        if record.resumes:
            record.at = await saver.now()
        else:
            await saver.fleet.budgets.admit("threads", len(record.input))
        is_idle = not thread.queue and (request.replace_pause or not thread.is_paused)
        begun = await opening(journal) if opening and is_idle and not record.resumes else []

        async def store() -> None:
            if pauses_named(bound):
                # Compare-and-set decides between answers that reach two processes at once.
                while not (journal.thread.knows(run.run_id) or await journal.attempt(record)):
                    if not journal.thread.knows(run.run_id):
                        await _bound(bound, journal)
            elif not (begun and await journal.attempt(replace(record, input=b""), *begun)):
                turns.check_access(journal, role, request.owner)
                if not journal.thread.knows(run.run_id):
                    await turns.join_queue(journal, record)
            journal.save_to_cache()

        await saver.fleet.work.deliver(address, store, is_new=is_new and not thread.salt)
    return run


async def _bound(given: Any, journal: Journal) -> Any:
    """The request with each answer bound to its pause, unless one of those has an answer."""
    await check_unanswered(journal, given)
    bound = inputs.bind_answer(given, journal)
    await check_unanswered(journal, bound)
    return bound


async def resume_when_due(journal: Journal) -> None:
    """Queue the run that goes on with a paused thread whose time-out or signal has come."""
    thread = journal.thread
    journal.run, journal.driver = thread.waking_run, journal.saver.new_token()
    await journal.attempt(_record(journal, thread.role, RunRequest(owner=thread.owner), None, None))


def _record(
    journal: Journal, role: str, request: RunRequest, given: Any, role_ttl: float | None
) -> Requested:
    thread, resumes = journal.thread, not inputs.is_input(given)
    # Whoever answers a pause need not know what the run was started with.
    if resumes and thread.settings and not (request.config or request.context is not None):
        settings = _inherited(thread.settings)
    else:
        settings = encode(RequestSettings(request.config, request.context))
    return Requested(
        journal.run,
        journal.driver,
        request.ttl or (thread.ttl if resumes and thread.salt else role_ttl),
        role,
        request.owner,
        encode(given, whole=True),
        settings,
        request.replace_pause,
    )


def stored_input(request: Requested) -> Any:
    """Plain values, but for datetimes that have zones."""
    return decode(b'{"input":%b}' % request.input, RunRequest).input


def _inherited(stored: bytes) -> bytes:
    """An earlier run's settings, without the checkpoint that it may have been replayed from."""
    settings: RequestSettings = decode(stored, RequestSettings)
    for part in (settings.config, settings.config.get("configurable", {})):
        part.pop("checkpoint_id", None)
    return encode(settings)
