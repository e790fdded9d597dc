"""`OutliveSaver`: LangGraph's checkpointer, on a ledger.

# Storage

A list is stored in pieces, and a thread stores each piece once, however many checkpoints, writes
and subgraphs hold it. Bytes therefore grow linearly with the turns of a plain `add_messages` chat.
This applies to a list that is a channel's value or a direct member of a dict that is. Any other
value is stored whole each time that it changes.

Every read asks the database which checkpoint is the latest and which pieces it holds. A saver
remembers about 64 MB of recent pieces by their content: those that it writes, and those of a thread
that it reads again. So make one saver and share it.

# Serializers

Any of LangGraph's serializers works. Under `EncryptedSerializer` all values, writes and metadata
are encrypted, strings included. Ids, namespaces, channel names and versions are not. A message
keeps the ciphertext that it was first stored with, so keep old keys readable. Encrypted messages
are recognized from the saver's memory: one that it has forgotten between a run's read and its write
is stored again.

A value that the serializer refuses, or a piece above 128 MiB, raises `UnstorableValue` with its
place, such as `Channel 'messages'[3]`. Nothing of that call is stored.

# Differences from the stock savers

- The latest checkpoint is the last that was stored. They take the largest id, so a process whose
  clock is behind loses its turn.
- A thread belongs to the first `configurable.user_id` that is named. A call that names another
  raises `ThreadOwnedByAnother`, and one that names none is allowed. They only copy it to the
  metadata.
- If a thread is deleted under a run, its next checkpoint raises `ThreadDeleted`. With them the
  thread comes back.
- `list(filter=)` compares whole values, a dot is part of the key, and `None` matches a missing key,
  as in `InMemorySaver`. The three stock savers disagree.
- A half-read `list` holds no connection or lock. `SqliteSaver`'s blocks writers.
- `list(None)` orders a tenant's checkpoints by id, because no sequence spans threads. `before=`
  also compares ids when it names a checkpoint outside the listed namespace.
- An id has no NUL or lone surrogate. It has up to 1,024 characters for a thread or a user, and 512
  for a checkpoint or a task.

# LangGraph's own tests

`make test` runs all 81 tests of `langgraph-checkpoint-conformance`, in its 8 capabilities, on both
databases. `make upstream` fetches the source of LangGraph 1.3.6, and runs every test that takes a
checkpointer, and its transcript tests, with `OutliveSaver`. That is 888 tests on each database. All
pass, though the async `test_imp_nested` orders its events by a 10 ms sleep and can fail on a busy
machine. Twelve are left out:

- `test_weather_subgraph`, sync and async, and the async `test_imp_exception` fail with the stock
  savers too, on the installed dependencies.
- Nine transcript tests marked `rollback_keeping_entries` expect a deleted run's messages to stay.
  Their twins, which expect them gone, pass.
"""

import builtins
import functools
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    TranscriptConflictError,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from outlive import UsageError
from outlive.adapter import Flow, LedgerLike, Store, Tx, as_ledger, delete_stored, flow, store_of
from outlive.history.checkpoints import logs, reading, removing, tips, writing
from outlive.history.checkpoints.memo import Memo
from outlive.history.checkpoints.model import Address, LogConflict, Pointer
from outlive.history.threads import ThreadRef
from outlive_langgraph import checkpoints, serializers
from outlive_langgraph.checkpoints import FRAMEWORK, id_of, namespace_of, settings, thread_of
from outlive_langgraph.encoding import Codec, Reader, memo_owner
from outlive_langgraph.private import Transcript, TranscriptEntry, TranscriptRef, is_plumbing

_PAGE = 32


class TranscriptConflict(LogConflict, TranscriptConflictError):
    """Another run appended to the transcript first. LangGraph answers this with a fork."""


@dataclass
class _Listing:
    search: reading.Search
    thread_id: object
    filter: Mapping[str, Any]
    left: float
    after: reading.Hit | None = None


class OutliveSaver(BaseCheckpointSaver[str]):
    """Keeps a graph's checkpoints. One instance serves sync and async graphs, on any thread.

    It needs no `setup()` and no `with`, and any event loop can use it. Subgraphs, time travel, the
    functional API, `DeltaChannel` and 1.3's `TranscriptChannel` all work. On
    `ledger.scoped("acme")` it sees that tenant only. The module says [how it stores and
    differs][outlive_langgraph.history].

    `configurable.user_id`, if given, names the thread's user; another user's call is refused.
    `ledger.erase` removes the threads that name the user. For a thread that several people share,
    pass the speaker under another key.

    For the LangGraph server, put `saver = OutliveSaver()` in a module, and name it in
    `langgraph.json`: `"checkpointer": {"path": "./saver.py:saver"}`. It opens `$OUTLIVE_URL`, or
    else `./outlive.db`. Outlive's tests do not start that server.

    Args:
        ledger: A `Ledger`, or whatever `Ledger()` takes.
        serde: The serializer. Every value, write and piece of metadata goes through it.
    """

    _through: Store | None = None
    """In place of the ledger's own store."""
    _reader: Reader | None = None

    def __init__(
        self, ledger: LedgerLike = None, *, serde: SerializerProtocol | None = None
    ) -> None:
        super().__init__(serde=serde)
        self.ledger = as_ledger(ledger)
        self._memo = memo_owner(self.serde), Memo()
        serializers.note(self)

    @property
    def _store(self) -> Store:
        return self._through or store_of(self.ledger)

    def __repr__(self) -> str:
        return f"OutliveSaver({self.ledger!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def get_next_version(self, current: str | None, channel: None) -> str:
        return checkpoints.next_version(current)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return flow.run(self._loading(config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await flow.arun(self._loading(config))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        listing = self._listing(config, filter, before, limit)
        while listing.left > 0:
            yield from flow.run(self._page(listing))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        listing = self._listing(config, filter, before, limit)
        while listing.left > 0:
            for found in await flow.arun(self._page(listing)):
                yield found

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return flow.run(self._storing(config, checkpoint, metadata, new_versions))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await flow.arun(self._storing(config, checkpoint, metadata, new_versions))

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        flow.run(self._storing_writes(config, writes, task_id, task_path))

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await flow.arun(self._storing_writes(config, writes, task_id, task_path))

    def delete_thread(self, thread_id: str) -> None:
        """As `ledger.threads.delete`: cancel its open runs, and remove its content and theirs."""
        flow.run(self._pruning([thread_id], "delete"))

    async def adelete_thread(self, thread_id: str) -> None:
        await flow.arun(self._pruning([thread_id], "delete"))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Remove the checkpoints whose metadata has one of these `run_id`s.

        As with `prune`, the state of a checkpoint that stays does not change.
        """
        flow.run(self._deleting_runs(run_ids))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await flow.arun(self._deleting_runs(run_ids))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy the history and the user. The target must have no checkpoints."""
        flow.run(self._copying(source_thread_id, target_thread_id))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await flow.arun(self._copying(source_thread_id, target_thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Keep the latest checkpoint of each namespace. `strategy="delete"` deletes the threads.

        The state of a checkpoint that stays does not change. What a `DeltaChannel` needs from
        removed ancestors is kept, out of sight of `list` and `get`.
        """
        flow.run(self._pruning(thread_ids, strategy))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await flow.arun(self._pruning(thread_ids, strategy))

    def get_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        return flow.run(self._transcript(config, ref))

    async def aget_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        return await flow.arun(self._transcript(config, ref))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return flow.run(self._deltas(config, channels))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await flow.arun(self._deltas(config, channels))

    def _codec(self, thread: bytes, *, reads_once: bool = False) -> Codec:
        """Made for each call, because `with_allowlist` gives a shallow copy another `serde`."""
        owner, memo = self._memo
        if owner is not memo_owner(self.serde):
            owner, memo = self._memo = memo_owner(self.serde), Memo()
        return Codec(self._store, self.serde, memo, thread, self._reader, reads_once=reads_once)

    def _thread(self, thread_id: object) -> ThreadRef:
        return thread_of(self.ledger.tenant, {"configurable": {"thread_id": thread_id}})

    def _loading(self, config: RunnableConfig) -> Flow[CheckpointTuple | None]:
        thread = thread_of(self.ledger.tenant, config)
        store, memo = self._store, self._memo[1]
        is_first = tips.get(memo, thread) is None
        found = yield from reading.get(store, thread, namespace_of(config), id_of(config), memo)
        if found is None:
            return None
        codec = self._codec(thread.key, reads_once=is_first)
        return checkpoints.to_tuple(codec, settings(config)["thread_id"], found)

    def _listing(
        self,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> _Listing:
        given, tenant = settings(config), self.ledger.tenant
        thread = None if config is None or not given else thread_of(tenant, config)
        search = reading.Search(
            tenant, FRAMEWORK, thread, given.get("checkpoint_ns"), id_of(config), id_of(before)
        )
        left = float("inf") if limit is None else limit
        return _Listing(search, given.get("thread_id"), filter or {}, left)

    def _page(self, listing: _Listing) -> Flow[Iterator[CheckpointTuple]]:
        store = self._store
        size = _PAGE if listing.filter else int(min(_PAGE, listing.left))
        hits = yield from reading.search(store, listing.search, listing.after, size)
        wanted: builtins.list[reading.Hit] = []
        for hit in hits:
            if len(wanted) == listing.left:
                break
            listing.after = hit
            metadata = self._codec(hit.thread).loads(hit.metadata) if listing.filter else {}
            if all(metadata.get(key) == value for key, value in listing.filter.items()):
                wanted.append(hit)
        found = (yield from reading.load(store, wanted)) if wanted else []
        listing.left = listing.left - len(found) if len(hits) == size else 0
        return (
            checkpoints.to_tuple(
                self._codec(hit.thread),
                hit.thread_name if listing.thread_id is None else listing.thread_id,
                checkpoint,
            )
            for hit, checkpoint in found
        )

    def _storing(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Flow[RunnableConfig]:
        thread = thread_of(self.ledger.tenant, config)
        codec = self._codec(thread.key)
        metadata = get_checkpoint_metadata(config, metadata)
        draft = checkpoints.to_draft(codec, config, checkpoint, metadata, new_versions)
        encode = functools.partial(checkpoints.encode_channel, codec, checkpoint)
        try:
            yield from writing.put(self._store, thread, draft, encode, memo=self._memo[1])
        except LogConflict as conflict:
            raise TranscriptConflict(*conflict.args) from None
        return checkpoints.config_for(settings(config)["thread_id"], *draft.address)

    def _storing_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task: str, path: str
    ) -> Flow[None]:
        thread = thread_of(self.ledger.tenant, config)
        if (id := id_of(config)) is None:
            raise UsageError("Writes belong to a checkpoint: the config needs a checkpoint_id.")
        codec = self._codec(thread.key)
        encoded = [
            checkpoints.to_write(codec, path, str(task), WRITES_IDX_MAP.get(name, at), name, value)
            for at, (name, value) in enumerate(writes)
        ]
        address = Address(namespace_of(config), id)
        return writing.put_writes(self._store, thread, address, encoded, self._memo[1])

    def _pruning(self, thread_ids: Sequence[str], strategy: str) -> Flow[None]:
        threads = [self._thread(id) for id in _many(thread_ids, "thread_ids")]

        def delete(tx: Tx) -> None:
            for thread in sorted(threads, key=lambda thread: thread.key):
                delete_stored(tx, thread)

        if strategy == "keep_latest":
            return removing.keep_latest(self._store, threads, _replayed)
        if strategy in ("delete", "delete_all"):  # the second is the LangGraph server's word
            return self._store.write(delete)
        raise UsageError(f"strategy must be 'keep_latest' or 'delete', not {strategy!r}.")

    def _deleting_runs(self, run_ids: Sequence[str]) -> Flow[None]:
        runs = [str(id) for id in _many(run_ids, "run_ids")]
        return removing.delete_runs(self._store, runs, _replayed)

    def _copying(self, source: str, target: str) -> Flow[None]:
        return writing.copy(self._store, self._thread(source), self._thread(target))

    def _transcript(self, config: RunnableConfig, ref: TranscriptRef) -> Flow[Transcript]:
        thread = thread_of(self.ledger.tenant, config)
        store = self._store
        found, later = yield from logs.read(store, thread, namespace_of(config), Pointer(*ref))
        values = self._codec(thread.key).join([entry.piece for entry in found])
        entries = [TranscriptEntry(at + 1, found[at].label, v) for at, v in enumerate(values)]
        return Transcript(ref.transcript_id, entries, later)

    def _deltas(
        self, config: RunnableConfig, channels: Sequence[str]
    ) -> Flow[dict[str, DeltaChannelHistory]]:
        thread = thread_of(self.ledger.tenant, config)
        store, namespace = self._store, namespace_of(config)
        found = yield from reading.replay(store, thread, namespace, id_of(config), channels)
        codec = self._codec(thread.key)
        return {name: checkpoints.to_history(codec, replay) for name, replay in found.items()}


def _replayed(channel: str) -> bool:
    return not is_plumbing(channel)


def _many(ids: Sequence[str], what: str) -> Sequence[str]:
    if isinstance(ids, str):  # each of its letters would be taken for an id
        raise UsageError(f"{what} takes a list of ids, such as [{ids!r}].")
    return ids
