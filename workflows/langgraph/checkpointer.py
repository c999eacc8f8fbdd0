"""LangGraph's checkpoints, kept by a fleet."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterator, Collection, Coroutine, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_serializable_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from covey.protocol import ConfigError
from covey.runtime import BlockingFleet, Fleet
from covey.runtime.core.bridge import block_each, each_on, on, wait
from covey.workflows.fleet.saver import JetStreamSaver
from covey.workflows.langgraph.chain import (
    ChainHistory,
    ChainLink,
    Channels,
    TaskWrite,
    TaskWrites,
    read_entry,
)
from covey.workflows.langgraph.chain_log import ChainLog, NewLink, chains_of
from covey.workflows.langgraph.serializer import SafeSerializer
from covey.workflows.log.recent import RecentCache

T = TypeVar("T")


def _place(config: RunnableConfig) -> tuple[str, str]:
    given = config.get("configurable", {})
    if given.get("thread_id") is None:
        raise ConfigError('A checkpoint needs a thread: pass {"configurable": {"thread_id": ...}}.')
    return str(given["thread_id"]), given.get("checkpoint_ns") or ""


def _id_in(config: RunnableConfig | None) -> str:
    return str((config or {}).get("configurable", {}).get("checkpoint_id") or "")


def _config(thread_id: str, namespace: str, id: str) -> RunnableConfig:
    return {
        "configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": id}
    }


class Checkpointer(BaseCheckpointSaver[int]):
    """A LangGraph checkpointer. Any process of the fleet can read or continue its threads.

    Each write is synced before it returns, and a checkpoint stores only what has changed.

    Args:
        fleet: What `connect` or `launch` returned. With an async fleet, call the blocking methods
            from another thread than its loop's.
        serde: A serializer in place of covey's, which runs no code that stored data chooses.

    Raises:
        InvalidGraph: `fleet` is not a fleet.
    """

    _run = ""  # the hosted run that is writing

    def __init__(
        self, fleet: Fleet | BlockingFleet, *, serde: SerializerProtocol | None = None
    ) -> None:
        super().__init__(serde=serde or SafeSerializer())
        self._threads = JetStreamSaver(fleet)
        self._loop = self._threads.fleet.loop
        self._in_use: WeakValueDictionary[tuple[str, str], ChainLog] = WeakValueDictionary()
        self._recent: RecentCache[ChainLog] = RecentCache()

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Any:
        """Pass `extra_allowlist` to a serializer of LangGraph's. covey's needs none."""
        if isinstance(self.serde, SafeSerializer):
            return self
        return super().with_allowlist(extra_allowlist)

    def _dump(self, value: Any) -> bytes:
        kind, data = self.serde.dumps_typed(value)
        return b"%b\0%b" % (kind.encode(), data)

    def _load(self, stored: bytes | bytearray) -> Any:
        kind, _, data = bytes(stored).partition(b"\0")
        return self.serde.loads_typed((kind.decode(), data))

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return wait(work, self._loop)

    async def _log(self, thread_id: str, namespace: str) -> ChainLog:
        store, place = await self._threads.log(), (thread_id, namespace)
        if (log := self._in_use.get(place)) is None:
            log = self._in_use[place] = ChainLog(store, *place)
        return log

    async def _logs(self, thread_id: str | None) -> builtins.list[ChainLog]:
        places: dict[str, tuple[str, str]] = {}
        async with aclosing((await self._threads.log()).scan(chains_of(thread_id))) as entries:
            async for found in entries:
                if found.key not in places:
                    entry = read_entry(found.value)
                    places[found.key] = entry.thread, entry.namespace
        return [await self._log(*place) for place in reversed(places.values())]

    def _writes(self, writes: TaskWrites) -> builtins.list[tuple[str, str, Any]]:
        ordered = sorted(writes.values(), key=lambda write: (write.path, write.task, write.index))
        return [(write.task, write.channel, self._load(write.value)) for write in ordered]

    def _tuple(
        self, log: ChainLog, link: ChainLink, values: Channels, writes: dict[str, TaskWrites]
    ) -> CheckpointTuple:
        checkpoint = self._load(link.body)
        checkpoint["channel_values"] = {key: self._load(value) for key, value in values.items()}
        return CheckpointTuple(
            _config(log.thread_id, log.namespace, link.id),
            checkpoint,
            self._load(link.metadata),
            _config(log.thread_id, log.namespace, link.parent) if link.parent else None,
            self._writes(writes.get(link.id, {})),
        )

    async def _get(self, config: RunnableConfig) -> CheckpointTuple | None:
        log, id = await self._log(*_place(config)), _id_in(config)
        await log.refresh()
        if (head := log.head).link is None:
            return None
        self._recent.keep(log.key, log, log.size)
        if id in ("", head.link.id):
            return self._tuple(log, head.link, head.values, head.writes)
        link = (history := await log.history()).get(id)
        return self._tuple(log, link, history.values(link), history.writes) if link else None

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The checkpoint that `config` names, or its thread's latest, or None."""
        return await on(self._loop, self._get(config))

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The blocking form of `aget_tuple`, which describes `config`."""
        return self._wait(self._get(config))

    async def _list(
        self,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> AsyncIterator[CheckpointTuple]:
        given = (config or {}).get("configurable", {})
        thread_id = None if given.get("thread_id") is None else str(given["thread_id"])
        namespace, id, below = given.get("checkpoint_ns"), _id_in(config), _id_in(before)
        if config and thread_id is not None and namespace is not None:
            logs = [await self._log(thread_id, namespace)]
        else:
            logs = [
                log for log in await self._logs(thread_id) if namespace in (None, log.namespace)
            ]
        # Threads come one at a time, so that listing them all holds only one in memory.
        by_thread: dict[str, builtins.list[ChainLog]] = {}
        for log in logs:
            by_thread.setdefault(log.thread_id, []).append(log)
        for logs in by_thread.values():
            histories = [(log, await log.history()) for log in logs]
            found = [(link, log, history) for log, history in histories for link in history.links]
            if len(logs) > 1:
                found.sort(key=lambda item: item[0].id, reverse=True)
            for link, log, history in found:
                if limit is not None and limit <= 0:
                    return
                if id in ("", link.id) and not (below and link.id >= below):
                    metadata = self._load(link.metadata) if filter else {}
                    if all(metadata.get(key) == value for key, value in (filter or {}).items()):
                        limit = limit and limit - 1
                        yield self._tuple(log, link, history.values(link), history.writes)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """Yield checkpoints, newest first within each thread.

        Args:
            config: Names a thread, and perhaps a namespace or checkpoint. None reads every thread.
            filter: Metadata that must match.
            before: Names a checkpoint. Only earlier ones are given.
            limit: The most to give.
        """
        async for found in each_on(self._loop, self._list(config, filter, before, limit)):
            yield found

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """The blocking form of `alist`, with its `config`, `filter`, `before` and `limit`."""
        return block_each(self._list(config, filter, before, limit), self._loop)

    async def _append(
        self,
        place: tuple[str, str],
        writes: builtins.list[TaskWrite],
        link: NewLink | None = None,
        *,
        is_input: bool = False,
    ) -> None:
        log = await self._log(*place)
        if is_input and link:
            await self._threads.fleet.budgets.admit("threads", sum(map(len, link.changed.values())))
        await log.append(writes, link)
        if link:
            self._recent.keep(log.key, log, log.size)

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Coroutine[Any, Any, None]:
        """What has changed is encoded at once, since the next step may go on to change it."""
        body: dict[str, Any] = dict(checkpoint)
        values, versions = body.pop("channel_values"), checkpoint["channel_versions"]
        changed = {
            key: self._dump(value)
            for key, value in values.items()
            if key in new_versions or key not in versions
        }
        metadata = get_serializable_checkpoint_metadata(config, metadata)
        link = ChainLink(checkpoint["id"], _id_in(config), self._dump(body), self._dump(metadata))
        new = NewLink(link, changed, values.keys() - changed, lambda key: self._dump(values[key]))
        is_input = metadata.get("source") == "input" and not (self._run or metadata.get("parents"))
        return self._append(_place(config), [], new, is_input=is_input)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Store a checkpoint, and return the config that names it.

        Args:
            config: Names the thread, and the checkpoint before this one.
            checkpoint: What to store.
            metadata: Stored with it, along with the config's.
            new_versions: The channels that have changed.

        Raises:
            StorageFull: The fleet's budget for threads is used up.
        """
        await on(self._loop, self._put(config, checkpoint, metadata, new_versions))
        return _config(*_place(config), checkpoint["id"])

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """The blocking `aput`, with its `config`, `checkpoint`, `metadata` and `new_versions`."""
        self._wait(self._put(config, checkpoint, metadata, new_versions))
        return _config(*_place(config), checkpoint["id"])

    def _put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task: str, path: str
    ) -> Coroutine[Any, Any, None]:
        id, dump = _id_in(config), self._dump
        records = [
            TaskWrite(id, task, WRITES_IDX_MAP.get(key, index), path, key, dump(value), self._run)
            for index, (key, value) in enumerate(writes)
        ]
        return self._append(_place(config), records)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        """Store the `writes` of the task `task_id` at `task_path`, with `config`'s checkpoint."""
        await on(self._loop, self._put_writes(config, writes, task_id, task_path))

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        """The blocking `aput_writes`, with its `config`, `writes`, `task_id` and `task_path`."""
        self._wait(self._put_writes(config, writes, task_id, task_path))

    async def _delete_thread(self, thread_id: str) -> None:
        await (await self._threads.log()).purge(chains_of(str(thread_id)))

    async def adelete_thread(self, thread_id: str) -> None:
        """Erase every checkpoint and write of `thread_id`."""
        await on(self._loop, self._delete_thread(thread_id))

    def delete_thread(self, thread_id: str) -> None:
        """The blocking form of `adelete_thread`, which erases `thread_id`."""
        self._wait(self._delete_thread(thread_id))

    def _needed_by(self, history: ChainHistory, kept: Collection[ChainLink]) -> set[str]:
        """A `DeltaChannel` is rebuilt from ancestors' writes, back to where it was last whole."""
        needed = {link.id for link in kept}
        for link in kept:
            partial = set(self._load(link.metadata).get("counters_since_delta_snapshot") or ())
            for ancestor in history.ancestors(link) if partial else ():
                if ancestor.id in needed:
                    break
                needed.add(ancestor.id)
                if not (partial := partial - history.values(ancestor).keys()):
                    break
        return needed

    async def _delete_for_runs(self, run_ids: Sequence[str]) -> None:
        doomed = set(map(str, run_ids))

        def kept(history: ChainHistory) -> builtins.list[ChainLink]:
            runs = [(link, self._load(link.metadata).get("run_id")) for link in history.links]
            return [link for link, run in runs if run is None or str(run) not in doomed]

        for log in await self._logs(None) if doomed else ():
            if len(kept(history := await log.history())) < len(history.links):
                await log.rewrite(lambda now: now.only(self._needed_by(now, kept(now))))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Erase the checkpoints whose `run_id` is among `run_ids`. This reads every thread."""
        await on(self._loop, self._delete_for_runs(run_ids))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """The blocking form of `adelete_for_runs`, which describes `run_ids`."""
        self._wait(self._delete_for_runs(run_ids))

    async def _copy_thread(self, source: str, target: str) -> None:
        def copy(into: ChainHistory) -> builtins.list[ChainLink | TaskWrite]:
            if into.latest:
                raise ConfigError(f"Thread {target!r} has checkpoints. Delete it, or use a new id.")
            return history.only({link.id for link in history.links})

        # The graph's own namespace comes first, so a refusal leaves nothing half copied.
        for log in sorted(await self._logs(str(source)), key=lambda log: log.namespace):
            history = await log.history()
            await (await self._log(str(target), log.namespace)).rewrite(copy)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy the whole history of `source_thread_id` to the new thread `target_thread_id`."""
        await on(self._loop, self._copy_thread(source_thread_id, target_thread_id))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """The blocking form of `acopy_thread`, from `source_thread_id` to `target_thread_id`."""
        self._wait(self._copy_thread(source_thread_id, target_thread_id))

    async def _prune(self, thread_ids: Sequence[str], strategy: str) -> None:
        if strategy not in ("keep_latest", "delete"):
            raise ConfigError(f'There is no strategy {strategy!r}. Use "keep_latest" or "delete".')
        if isinstance(thread_ids, str):
            raise ConfigError(f"Give a list of thread ids, such as [{thread_ids!r}].")

        def latest(history: ChainHistory) -> builtins.list[ChainLink | TaskWrite]:
            kept = [history.latest] if history.latest else []
            return history.only(self._needed_by(history, kept))

        for thread_id in thread_ids:
            if strategy == "delete":
                await self._delete_thread(thread_id)
            else:
                for log in await self._logs(str(thread_id)):
                    await log.rewrite(latest)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Erase the history of `thread_ids` or, if `strategy` is "delete", all of each thread."""
        await on(self._loop, self._prune(thread_ids, strategy))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """The blocking form of `aprune`, which describes `thread_ids` and `strategy`."""
        self._wait(self._prune(thread_ids, strategy))

    async def _deltas(
        self, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        found: dict[str, DeltaChannelHistory] = {channel: {"writes": []} for channel in channels}
        history, wanted = await (await self._log(*_place(config))).history(), set(channels)
        link = history.get(_id_in(config)) if _id_in(config) else history.latest
        for ancestor in history.ancestors(link) if link else ():
            if not wanted:
                break
            writes = history.writes.get(ancestor.id, {})
            for write in self._writes({k: w for k, w in writes.items() if w.channel in wanted})[
                ::-1
            ]:
                found[write[1]]["writes"].append(write)
            for channel in wanted & (values := history.values(ancestor)).keys():
                found[channel]["seed"] = self._load(values[channel])
                wanted.remove(channel)
        for deltas in found.values():
            deltas["writes"].reverse()
        return found

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """What rebuilds the `DeltaChannel`s among `channels` at `config`, in one read."""
        return await on(self._loop, self._deltas(config, channels))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """The blocking form of `aget_delta_channel_history`, with its `config` and `channels`."""
        return self._wait(self._deltas(config, channels))
