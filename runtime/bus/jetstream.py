"""The JetStream API, with patience for a server that is restarting or electing a leader."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import msgspec

from covey.protocol import BusError, Conflict, StorageFull, Subjects
from covey.runtime.bus.connection import Connection, NoResponders, Unanswered
from covey.runtime.bus.quotas import (
    MOST_CONSUMERS,
    REMEDIES,
    TOO_MANY_CONSUMERS,
    Quotas,
    more_bytes,
)
from covey.runtime.bus.transport import BusMessage
from covey.runtime.core.durations import backoff

PATIENCE = 30.0
SECOND = 10**9

NO_MESSAGE = 10037
NO_STREAM = 10059
_ALREADY_GONE = (NO_MESSAGE, 10043, 10057)
_NAME_IN_USE = 10058
_NO_PEERS = 10005
_WRONG_SEQUENCE = (10071, 10164)
_UNAVAILABLE = (10008, 10009, 10118, 10158)
_NO_ROOM = (10002, 10023, 10028, 10047)
_TOO_MANY_REQUESTS = 10167

_PULL_COUNT, _PULL_BYTES, _PULL_SECONDS = 2000, 8 << 20, 5
_END_CHECKS = 4
# A backup's consumers are brief, so one that is refused waits this long for another to end.
_CONSUMER_WAIT = 3.0


class Refused(BusError):
    """JetStream answered with an error."""

    def __init__(self, code: int, description: str) -> None:
        self.code = code
        remedy = REMEDIES.get(code, "")
        super().__init__(f"JetStream refused: {description} (error {code}). {remedy}".rstrip())


class Overloaded(Unanswered):
    """A stream is behind, and dropped a write unread. Another try may succeed."""


class DeliveryInfo(NamedTuple):
    stream_sequence: int
    consumer_sequence: int
    time: float  # When the message was stored, by the server's clock.
    pending: int


def closed() -> BusError:
    return BusError("This fleet is closed. Use it inside its `with` block.")


def server_time(info: dict[str, Any]) -> float:
    """When the server gave a stream's description, in Unix time by its own clock."""
    return datetime.fromisoformat(info["ts"]).timestamp()


def delivery_of(message: BusMessage) -> DeliveryInfo:
    """Where a consumer's message stands, which its reply subject says.

    That is $JS.ACK.STREAM.CONSUMER.DELIVERIES and then the four numbers. The longer form has a
    domain and an account before STREAM, and may have more tokens at the end.
    """
    tokens = message.reply.split(".")
    stream, consumer, nanoseconds, pending = tokens[5:] if len(tokens) == 9 else tokens[7:11]
    return DeliveryInfo(int(stream), int(consumer), int(nanoseconds) // 1000 / 1e6, int(pending))


def parse_reply(data: bytes) -> dict[str, Any]:
    reply: dict[str, Any] = msgspec.json.decode(data)
    if (error := reply.get("error")) is None:
        return reply
    code, description = error.get("err_code", 0), error.get("description", "")
    if code in _WRONG_SEQUENCE:
        raise Conflict("Another writer changed this key first. Read it again, then retry.")
    if code in _UNAVAILABLE:
        raise Unanswered(f"JetStream is unavailable: {description}.")
    if code == _TOO_MANY_REQUESTS:
        raise Overloaded(f"JetStream is behind: {description} (error {code}). {REMEDIES[code]}")
    if "maximum bytes" in description:
        stream = reply["stream"]
        raise StorageFull(f"{stream} has reached its `max_bytes`. {more_bytes(stream)}")
    if code in _NO_ROOM or "no space" in description:
        remedy = REMEDIES.get(code, "Let work drain, or add storage.")
        raise StorageFull(f"JetStream has no room: {description}. {remedy}")
    raise Refused(code, description)


async def persist(
    connection: Connection,
    subject: str,
    data: bytes = b"",
    headers: dict[str, str] | None = None,
    patience: float = PATIENCE,
    on_doubt: Callable[[], object] | None = None,
) -> dict[str, Any]:
    """Repeat a request until JetStream answers it. The request must be safe to repeat.

    `on_doubt` is called after each try that may have taken effect without an answer.
    """
    failures, first_try = 0, connection.now()
    while True:
        began, sent = connection.now(), connection.connected
        # The timeout grows, in case the server is only slow.
        timeout = min(2 + (began - first_try) / 4, 10)
        try:
            reply = await connection.request(subject, data, headers=headers, timeout=timeout)
            answer = parse_reply(reply.data)
            connection.served()
            return answer
        except Overloaded:
            connection.served()
            if connection.now() > first_try + patience:
                raise
            failures += 1
            await asyncio.sleep(backoff(failures, first=0.02, longest=1))
        except Unanswered as error:
            if on_doubt and sent and not isinstance(error, NoResponders):
                on_doubt()
            connection.unserved(since=began)
            if connection.now() > first_try + patience or connection.closed:
                raise Unanswered(
                    f"{error} Check that NATS is running with JetStream on (`nats-server -js`)."
                ) from None
            failures += 1
            await asyncio.sleep(backoff(failures, first=0.02, longest=0.25))


async def api(
    connection: Connection, verb: str, body: object = None, patience: float = PATIENCE
) -> dict[str, Any]:
    data = b"" if body is None else msgspec.json.encode(body)
    return await persist(connection, f"$JS.API.{verb}", data, patience=patience)


async def stream_names(connection: Connection, subject: str) -> list[str]:
    try:
        await connection.request("$JS.API.INFO", timeout=1)
    except NoResponders:
        raise BusError(
            f"The server at {connection.access!r} has JetStream off. Start it with `-js`."
        ) from None
    except Unanswered:
        pass
    names: list[str] = []
    while True:
        page = await api(connection, "STREAM.NAMES", {"subject": subject, "offset": len(names)})
        names += page["streams"] or []
        if not page["streams"] or len(names) >= page["total"]:
            return names


async def fleet_streams(connection: Connection, subjects: Subjects) -> list[str]:
    return await stream_names(connection, f"{subjects.prefix}.>")


async def set_copies(connection: Connection, stream: str, copies: int) -> None:
    config = (await api(connection, f"STREAM.INFO.{stream}"))["config"]
    if config["num_replicas"] != copies:
        await api(connection, f"STREAM.UPDATE.{stream}", config | {"num_replicas": copies})


async def quotas(connection: Connection, patience: float = PATIENCE) -> Quotas:
    return Quotas.of(await api(connection, "INFO", patience=patience), connection.copies)


async def _lift_consumer_cap(connection: Connection, info: dict[str, Any]) -> dict[str, Any]:
    """A stream that names no cap, as those of covey 0.1 do, gets the server's default of 1,000."""
    config = info["config"]
    if config["max_consumers"] <= 0:
        cap = (await quotas(connection)).consumers or MOST_CONSUMERS
        # A server that cannot change the cap has no default one.
        with contextlib.suppress(Refused, StorageFull):
            verb = f"STREAM.UPDATE.{config['name']}"
            return await api(connection, verb, config | {"max_consumers": cap})
    return info


async def ensure_stream(connection: Connection, name: str, **config: Any) -> dict[str, Any]:
    """The stream's description. A missing one is created, in the connection's number of copies."""
    info = await _find_or_create(connection, name, config)
    # An old stream is known everywhere, and asking would only wait out any election.
    age = datetime.fromisoformat(info["ts"]) - datetime.fromisoformat(info["created"])
    if info.get("cluster", {}).get("name") and age.total_seconds() < PATIENCE:
        await _until_listed(connection, name, info["config"]["subjects"][0])
    return info


async def _until_listed(connection: Connection, name: str, subject: str) -> None:
    """Wait until a cluster's leader has caught up with a stream's creation.

    The server that holds a new stream can answer for it sooner, and until then the leader refuses
    requests with "stream not found". Only the leader lists streams, so its list is the proof.
    """
    failures, give_up, query = 0, connection.now() + PATIENCE, {"subject": subject}
    while name not in ((await api(connection, "STREAM.NAMES", query))["streams"] or ()):
        if connection.now() > give_up:
            raise Unanswered(f"The cluster does not list {name}. Check its servers' logs.")
        failures += 1
        await asyncio.sleep(backoff(failures, first=0.005, longest=0.25))


async def _find_or_create(
    connection: Connection, name: str, config: dict[str, Any]
) -> dict[str, Any]:
    try:
        return await _lift_consumer_cap(connection, await api(connection, f"STREAM.INFO.{name}"))
    except Refused as error:
        if error.code != NO_STREAM:
            raise
    config = {"name": name, "storage": "file", "num_replicas": connection.copies, **config}
    config = (await quotas(connection)).fit(config)
    give_up = connection.now() + PATIENCE
    while True:
        try:
            return await api(connection, f"STREAM.CREATE.{name}", config)
        except Refused as error:
            if error.code == _NAME_IN_USE:
                return await api(connection, f"STREAM.INFO.{name}")
            if error.code != _NO_PEERS:
                raise
            if connection.now() > give_up:
                raise BusError(
                    f"{error} A new stream needs {config['num_replicas']} servers up, each with "
                    "room. Start them, or lower `stream_replicas`."
                ) from None
            await asyncio.sleep(0.1)


async def delete_stream(connection: Connection, name: str) -> None:
    """One that has gone already is no error, since a slow deletion is asked for twice."""
    try:
        await api(connection, f"STREAM.DELETE.{name}")
    except Refused as error:
        if error.code != NO_STREAM:
            raise


async def get_message(connection: Connection, stream: str, **query: Any) -> dict[str, Any] | None:
    try:
        return dict((await api(connection, f"STREAM.MSG.GET.{stream}", query))["message"])
    except Refused as error:
        if error.code != NO_MESSAGE:
            raise
        return None


async def delete_message(connection: Connection, stream: str, sequence: int) -> None:
    """One that has gone already is no error."""
    try:
        await api(connection, f"STREAM.MSG.DELETE.{stream}", {"seq": sequence, "no_erase": True})
    except Refused as error:
        if error.code not in _ALREADY_GONE:
            raise


async def purge(connection: Connection, stream: str, subject: str, before: int | None) -> int:
    """Erase the messages on a subject, or those before a sequence. Returns how many there were."""
    if before is not None and before <= 1:  # To the server, 0 and 1 both mean everything.
        return 0
    request = {"filter": subject, "seq": before or 0}
    return int((await api(connection, f"STREAM.PURGE.{stream}", request))["purged"])


async def count_by_subject(connection: Connection, stream: str, pattern: str) -> dict[str, int]:
    """How many messages the stream's leader holds on each subject that matches."""
    found: dict[str, int] = {}
    while True:
        query = {"subjects_filter": pattern, "offset": len(found)}
        info, before = await api(connection, f"STREAM.INFO.{stream}", query), len(found)
        found |= info["state"].get("subjects") or {}
        if len(found) == before or len(found) >= info["total"]:
            return found


async def create_consumer(
    connection: Connection, stream: str, config: dict[str, Any]
) -> dict[str, Any]:
    request, give_up = {"stream_name": stream, "config": config}, connection.now() + _CONSUMER_WAIT
    failures = 0
    while True:
        try:
            return await api(connection, f"CONSUMER.CREATE.{stream}", request)
        except Refused as error:
            if error.code != TOO_MANY_CONSUMERS or connection.now() > give_up:
                raise
            failures += 1
            await asyncio.sleep(backoff(failures, first=0.01, longest=0.25))


async def read(
    connection: Connection,
    stream: str,
    subject: str,
    *,
    after: int,
    overwritten: bool = False,
) -> AsyncGenerator[tuple[int, float, BusMessage], None]:
    """The sequence, time and message of everything on `subject`, in order, across outages.

    It uses a consumer, and so can copy any stream exactly, whatever its settings. The leader says
    where the end is, since the consumer may be on a replica that lags, or lose its last delivery.
    Where messages are `overwritten`, the server's count of what remains drops the old one before
    it gains the new, so an apparent end is checked: only a few times, as writes may never stop.
    """

    async def last_sequence() -> int:
        last = await get_message(connection, stream, last_by_subj=subject)
        return last["seq"] if last else 0

    checks = _END_CHECKS if overwritten else 0
    while True:
        config = {
            "filter_subject": subject,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
            "ack_policy": "none",
            "mem_storage": True,
            "num_replicas": 1,
            "inactive_threshold": 60 * SECOND,
        }
        end = await last_sequence()
        made = await create_consumer(connection, stream, config)
        arrivals: asyncio.Queue[BusMessage | None] = asyncio.Queue()
        consumer, inbox = f"{stream}.{made['name']}", connection.new_inbox()
        subscription = await connection.subscribe(inbox, arrivals.put_nowait)
        stop_listening = connection.on_disconnect(partial(arrivals.put_nowait, None))
        try:
            remaining, delivered, asked = made["num_pending"], 0, 0
            while remaining:
                if not asked:
                    asked = min(made["config"].get("max_batch") or _PULL_COUNT, _PULL_COUNT)
                    pull = {"batch": asked, "max_bytes": _PULL_BYTES, "no_wait": True}
                    connection.publish(
                        f"$JS.API.CONSUMER.MSG.NEXT.{consumer}", msgspec.json.encode(pull), inbox
                    )
                message = await _next(arrivals)
                if message and not message.reply:
                    status = (message.headers or {}).get("Status")
                    if status == "404":
                        remaining = 0
                        continue
                    asked = 0
                    if status == "408" or (status == "409" and "MaxBytes" in str(message.headers)):
                        continue
                if not message or not message.reply:
                    break
                where = delivery_of(message)
                delivered, asked = delivered + 1, asked - 1
                if where.consumer_sequence != delivered:
                    break
                after, remaining = where.stream_sequence, where.pending
                yield after, where.time, message
            else:
                end = min(end, await last_sequence()) if after < end else end  # It may be erased.
                if checks and after >= end:
                    checks, end = checks - 1, await last_sequence()
                if after >= end:
                    return
        finally:
            stop_listening()
            connection.publish(f"$JS.API.CONSUMER.DELETE.{consumer}", reply=inbox)
            await connection.unsubscribe(subscription)


async def _next(arrivals: asyncio.Queue[BusMessage | None]) -> BusMessage | None:
    if not arrivals.empty():
        return arrivals.get_nowait()
    try:
        async with asyncio.timeout(_PULL_SECONDS + 1):
            return await arrivals.get()
    except TimeoutError:
        return None
