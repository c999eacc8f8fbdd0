"""Turns requests into jobs, and their outcomes into responses."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping

from msgspec import Raw

from covey.protocol import (
    ConfigError,
    CoveyError,
    Envelope,
    Failure,
    InvalidPayload,
    OutcomeUnknown,
    UnknownMethod,
    decode,
    encode,
)
from covey.protocol.envelope import Status
from covey.protocol.limits import DEFAULT_TIMEOUT, MAX_PAYLOAD, MIB
from covey.protocol.members import REDUCER
from covey.protocol.payloads import NULL
from covey.runtime.calls.call import STREAM_BYTES, STREAM_CHUNKS
from covey.runtime.core.job import Job
from covey.runtime.core.services import log
from covey.runtime.core.timers import Alarm
from covey.runtime.membership.node import Node
from covey.runtime.worker.agent import Handler
from covey.runtime.worker.dedup import KEEP_FOR, AnswerCache, SeenRequests
from covey.runtime.worker.describing import signatures_of
from covey.runtime.worker.executor import Executor

# Beyond its slots, an agent queues this many calls (four times as many if they are nested) and
# this many bytes. After that it answers "busy".
MOST_QUEUED, MOST_QUEUED_BYTES = 4096, 256 * MIB
_RESEND_AFTER = 0.05

Reply = Callable[[Envelope], None]


class CallJob(Job):
    __slots__ = ("reply", "responder")
    answers_on_bus = True
    reply: Reply
    responder: "Responder"

    def succeed(self, result: bytes) -> None:
        self.responder.finish(self, "ok", result)

    def fail(self, failure: Failure) -> None:
        self.responder.finish(self, "error", encode(failure))

    def give_back(self) -> None:
        self.responder.give_back(self)

    async def announce(self) -> None:
        node = self.responder.node
        self.reply(self.responder.response(self.request, "started"))
        node.links.flush()
        await node.connection.round_trip()


class StreamJob(CallJob):
    """Chunks are kept until the reader has taken them, in case they must be sent again."""

    __slots__ = ("credited", "sent", "untaken", "untaken_bytes")

    def __init__(self, request: Envelope, handler: Handler, deadline: float) -> None:
        super().__init__(request, handler, deadline)
        self.untaken: deque[Envelope] = deque()
        self.sent = self.untaken_bytes = 0
        self.credited = asyncio.Event()

    async def emit(self, chunk: bytes) -> None:
        self._send_chunk(chunk)
        while len(self.untaken) >= STREAM_CHUNKS or self.untaken_bytes >= STREAM_BYTES:
            self.credited.clear()
            await self.credited.wait()

    def succeed(self, result: bytes) -> None:
        if not self.handler.streams:
            self._send_chunk(result)
        self._end("end", b"null")

    def fail(self, failure: Failure) -> None:
        self._end("error", encode(failure))

    def _end(self, status: Status, data: bytes) -> None:
        responder = self.responder
        if self.untaken:
            responder.chunks.keep(self.request.correlation_id, self.untaken, self.untaken_bytes)
        responder.finish(self, status, data, self.sent)

    def credit(self, taken: int) -> None:
        while self.untaken and self.untaken[0].seq <= taken:
            self.untaken_bytes -= len(self.untaken.popleft().payload)
        self.credited.set()

    def _send_chunk(self, chunk: bytes) -> None:
        response = self.responder.response(self.request, "chunk", Raw(chunk))
        response.seq = self.sent = self.sent + 1
        self.untaken.append(response)
        self.untaken_bytes += len(chunk)
        self.reply(response)


class BroadcastJob(Job):
    """A broadcast. Its sender has moved on, so a failure can only be logged."""

    __slots__ = ()

    def succeed(self, result: bytes) -> None:
        pass

    def fail(self, failure: Failure) -> None:
        log.error("%s failed: %s", self.handler.name, failure.traceback or failure.message)


class _MergeJob(Job):
    __slots__ = ("merged",)
    merged: asyncio.Future[Raw | None]

    def succeed(self, result: bytes) -> None:
        if not self.merged.done():
            self.merged.set_result(Raw(result))

    def fail(self, failure: Failure) -> None:
        self.dropped()

    def dropped(self) -> None:
        if not self.merged.done():
            self.merged.set_result(None)  # The caller then merges, and so sees the error.


class Responder:
    def __init__(
        self, node: Node, executor: Executor, role: str, handlers: Mapping[str, Handler]
    ) -> None:
        self.node, self.jobs = node, dict[str, CallJob]()
        self._now, self._wall = node.services.clock.monotonic, node.services.clock.wall
        self._busy = asyncio.Event()
        self._executor, self._role, self._handlers = executor, role, handlers
        self._send = node.links.send
        self._answers, self.chunks = AnswerCache[Envelope](), AnswerCache[deque[Envelope]]()
        self._seen = SeenRequests()
        self._cache_expiry = Alarm(node.services, self._age)
        self._given_back: list[CallJob] = []
        self._resends = Alarm(node.services, self._ask_again)
        node.commands.register("describe", lambda _: signatures_of(handlers))

    async def until_busy(self) -> None:
        """Wait for a job, so that periodic checks cost an idle agent nothing."""
        if not self.jobs:
            self._busy.clear()
            await self._busy.wait()

    def on_request(self, request: Envelope) -> None:
        action = request.action
        if action == "call" or action == "stream":
            self.serve(request, self._send)
        elif action == "cancel":
            self.cancel(request.correlation_id)
        elif action == "credit":
            if isinstance(job := self.jobs.get(request.correlation_id), StreamJob):
                job.credit(request.seq)
        elif action == "poll" or action == "repeat":
            self._polled(request)

    def serve(self, request: Envelope, reply: Reply) -> None:
        id, answers, load = request.correlation_id, self._answers, self._executor.load
        if id in self.jobs:
            self.jobs[id].reply = reply
        elif id in answers.young or id in answers.old:
            reply(answers.young.get(id) or answers.old[id])
        # A call to an actor has no other replica to go to, and its caller bounds how many wait.
        elif load and not request.place and self._is_busy(request, load):
            reply(self.response(request, "busy"))
        else:
            try:
                self._accept(request, reply)
            except CoveyError as error:
                reply(self.response(request, "error", Raw(encode(Failure.of(error)))))

    def redirect(self, id: str, reply: Reply) -> bool:
        if job := self.jobs.get(id):
            job.reply = reply
        return job is not None

    def cancel(self, id: str) -> None:
        if job := self.jobs.pop(id, None):
            self._executor.cancel(job)

    def give_back(self, job: CallJob) -> None:
        """Forget a call, and in a moment have its caller send it again."""
        id = job.request.correlation_id
        if self.jobs.get(id) is job:
            del self.jobs[id]
            self._given_back.append(job)
            self._resends.set(self._now() + _RESEND_AFTER)

    def _ask_again(self, now: float) -> None:
        jobs, self._given_back = self._given_back, []
        for job in jobs:
            job.reply(self.response(job.request, "unknown"))

    def cancel_from(self, senders: set[str]) -> None:
        for id in [id for id, job in self.jobs.items() if job.request.sender in senders]:
            self.cancel(id)

    def callers(self) -> set[str]:
        """The callers that were answered recently."""
        answers = (*self._answers.young.values(), *self._answers.old.values())
        return {answer.receiver for answer in answers}

    def forget(self) -> None:
        """Drop all work and cached answers, since callers have failed over to other replicas."""
        self._executor.cancel_all()
        self.jobs.clear()
        self._answers, self.chunks = AnswerCache(), AnswerCache()

    async def merge(self, request: Envelope, values: list[Raw]) -> Raw | None:
        """Merge answers that pass through here, if this agent has the reducer."""
        role, _, name = request.reduce.partition(".")
        handler = self._handlers.get(REDUCER + name)
        if role != self._role or not handler or sum(map(len, values)) > MAX_PAYLOAD:
            return None
        payload = Raw(b"[%b]" % b",".join(values))
        merging = Envelope(
            request.sender, self.node.me, "request", payload, 0, request.correlation_id
        )
        job = _MergeJob(merging, handler, self._now() + DEFAULT_TIMEOUT)
        job.merged, job.slots = self.node.services.loop.create_future(), 0
        self._executor.submit(job)
        return await job.merged

    def response(self, request: Envelope, status: Status, payload: Raw = NULL) -> Envelope:
        id, now = request.correlation_id, self._wall()
        response = Envelope(self.node.me, request.sender, "response", payload, now, id)
        response.attempt, response.status = request.attempt, status
        response.load = self._executor.load
        return response

    def finish(self, job: CallJob, status: Status, data: bytes, chunks: int = 0) -> None:
        request, answers = job.request, self._answers
        if self.jobs.get(id := request.correlation_id) is not job:
            return  # It was cancelled while its turn was being committed.
        del self.jobs[id]
        response = self.response(request, status, Raw(data))
        response.seq = chunks
        if not answers.young:
            self._cache_expiry.set(self._now() + KEEP_FOR)
        answers.keep(id, response, len(data))
        job.reply(response)

    def _is_busy(self, request: Envelope, load: int) -> bool:
        executor = self._executor
        if request.max_load is not None and load > request.max_load:
            return True
        room = MOST_QUEUED * 4 if request.chain else MOST_QUEUED
        return load - executor.used >= room or executor.queued_bytes > MOST_QUEUED_BYTES

    def _accept(self, request: Envelope, reply: Reply) -> None:
        handler = self._handlers.get(request.method)
        if handler is None:
            raise UnknownMethod(self.node.me, request.method, self._handlers)
        if handler.streams and request.action != "stream":
            raise ConfigError(f"{self._role}.{handler.name} yields chunks. Use `stream`.")
        id, now = request.correlation_id, self._now()
        deadline = now + (DEFAULT_TIMEOUT if request.time_left is None else request.time_left)
        if request.type == "broadcast":
            if id not in self._seen:
                self._seen.add(id, deadline=deadline, now=now)
                self._executor.submit(BroadcastJob(request, handler, now + DEFAULT_TIMEOUT))
            reply(self.response(request, "ok"))
            return
        if handler.at_most_once:
            if id in self._seen or (request.resent and self._seen.unsure(now=now)):
                raise OutcomeUnknown(
                    f"{self.node.me} may have run {handler.name} already, and no longer has the "
                    "answer. Check its effect before you call again."
                )
            self._seen.add(id, deadline=deadline, now=now)
        if not self.jobs:
            self._busy.set()
        kind = StreamJob if request.action == "stream" else CallJob
        job = self.jobs[id] = kind(request, handler, deadline)
        job.reply, job.responder = reply, self
        job.slots = handler.slots
        self._executor.submit(job)

    def _polled(self, poll: Envelope) -> None:
        try:
            progress = decode(poll.payload, dict[str, tuple[int, int, int]])
        except InvalidPayload:
            self.node.stats.refused["malformed"] += 1
            return
        for id, (attempt, received, taken) in progress.items():
            job, answer, chunks = self.jobs.get(id), self._answers.get(id), self.chunks.get(id)
            if isinstance(job, StreamJob):
                job.credit(taken)
                chunks = job.untaken
            owed = [chunk for chunk in chunks or () if chunk.seq > received]
            if answer and (chunks or answer.seq <= received):
                owed.append(answer)
            elif not job:
                owed = []
            if owed and poll.action == "repeat":
                for response in owed:
                    self._send(response)
            elif owed or not job:
                notice = self.response(poll, "sent" if owed else "unknown")
                notice.correlation_id, notice.attempt = id, attempt
                notice.seq = received + len(owed)
                self._send(notice)

    def _age(self, now: float) -> None:
        self._answers.age()
        self.chunks.age()
        if self._answers.old or self.chunks.old:
            self._cache_expiry.set(now + KEEP_FOR)
