"""The saver of one attempt: it marks the run's checkpoints, and journals with a task's writes."""

import asyncio
import copy
import dataclasses
import threading
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)

from outlive import StepKind
from outlive.adapter import Attempt, Flow, ModelUsage, Store, Tx, flow
from outlive_langgraph import private
from outlive_langgraph.checkpoints import namespace_of, settings
from outlive_langgraph.history import OutliveSaver

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Until:
    """A step of a flow that waits for a future."""

    future: Future[None]

    def run(self) -> None:
        self.future.result()

    async def arun(self) -> None:
        if not self.future.done():
            await asyncio.shield(asyncio.wrap_future(self.future))
        self.future.result()


@dataclasses.dataclass(frozen=True)
class Entry:
    """What goes into the run's journal."""

    key: str
    kind: StepKind
    name: str
    value: Any = None
    usage: ModelUsage | None = None

    def record(self, attempt: Attempt, also: Callable[[Tx], Any] | None = None) -> Flow[Any]:
        return attempt.record.flow(
            self.key, self.value, kind=self.kind, name=self.name, usage=self.usage, also=also
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Journalling(Store):
    attempt: Attempt
    entry: Entry

    def write(self, op: Callable[[Tx], T], *, fenced: bool = True) -> Flow[T]:
        return self.entry.record(self.attempt, op)


@dataclasses.dataclass
class _Progress:
    """Shared by reference, because LangGraph copies a saver to give it another serializer."""

    namespaces: set[str] = dataclasses.field(default_factory=set)
    checkpoints: dict[str, Future[None]] = dataclasses.field(default_factory=dict)
    entries: dict[str, list[Entry]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    returned: set[str] = dataclasses.field(default_factory=set)
    on_writes: dict[str, Future[None]] = dataclasses.field(default_factory=dict)
    journalling: dict[Future[None], str] = dataclasses.field(default_factory=dict)
    head: str | None = None
    read_ahead: list[CheckpointTuple | None] = dataclasses.field(default_factory=list)
    failure: BaseException | None = None
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


def for_tenant(saver: OutliveSaver, tenant: str) -> OutliveSaver:
    twin = copy.copy(saver)
    twin.ledger = saver.ledger.scoped(tenant)
    return twin


class RunSaver(OutliveSaver):
    def __init__(self, saver: OutliveSaver, attempt: Attempt) -> None:
        vars(self).update(vars(for_tenant(saver, attempt.tenant)))
        self._attempt = attempt
        self._progress = _Progress()

    @property
    def head(self) -> str | None:
        """The id of the root graph's checkpoint that was last read or stored."""
        return self._progress.head

    def keeps(self, namespace: str) -> bool:
        return namespace in self._progress.namespaces

    def stored(self, checkpoint_id: str) -> Future[None]:
        """Done once that checkpoint is committed. LangGraph starts some tasks before it is."""
        progress = self._progress
        with progress.lock:
            future = progress.checkpoints.setdefault(checkpoint_id, Future())
            if progress.failure is not None and not future.done():
                future.set_exception(progress.failure)
        return future

    def read_ahead(self, found: CheckpointTuple | None) -> None:
        """Answer the graph's first read with what has just been read."""
        self._progress.read_ahead.append(found)

    def journal(self, task_id: str, entry: Entry) -> None:
        """Commit `entry` with the task's writes: it is then recorded only if never paid again."""
        self._progress.entries[task_id].append(entry)

    def has_entries(self, task_id: str) -> bool:
        return bool(self._progress.entries.get(task_id))

    def journal_the_rest(self) -> Flow[None]:
        """What was paid for by tasks that did not finish still counts."""
        while self._progress.entries:
            for entry in self._progress.entries.popitem()[1]:
                yield from entry.record(self._attempt)

    def on_writes(self, task_id: str, future: Future[None]) -> None:
        """Complete `future` when LangGraph hands over that task's writes."""
        self._progress.on_writes[task_id] = future

    def store_result(self, config: RunnableConfig, task_id: str, result: Any) -> Flow[None]:
        """LangGraph lets the caller of a `@task` act on its result before that is stored."""
        yield from self._storing_writes(config, [(private.RETURN, result)], task_id, "")
        self._progress.returned.add(task_id)

    def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> Coroutine[Any, Any, None]:
        if (future := self._progress.on_writes.pop(task_id, None)) is not None:
            future.set_result(None)
        return flow.arun(self._storing_writes(config, writes, task_id, task_path))

    def _saw(self, config: RunnableConfig, checkpoint_id: str) -> None:
        if not namespace_of(config):
            self._progress.head = checkpoint_id
        future = self.stored(checkpoint_id)
        with self._progress.lock:
            if not future.done():
                future.set_result(None)

    def _loading(self, config: RunnableConfig) -> Flow[CheckpointTuple | None]:
        namespace, ahead = namespace_of(config), self._progress.read_ahead
        self._progress.namespaces.add(namespace)
        found = ahead.pop() if ahead else (yield from super()._loading(config))
        if found is not None:
            self._saw(config, found.checkpoint["id"])
            if namespace and "checkpoint_map" in settings(config):
                _resume_only_this_call(config, found)
        return found

    def _page(self, listing: Any) -> Flow[Iterator[CheckpointTuple]]:
        """After a fork, this is how a subgraph finds its checkpoint."""
        page = list((yield from super()._page(listing)))
        if namespace := listing.search.namespace:
            self._progress.namespaces.add(namespace)
            for found in page:
                self._saw(found.config, found.checkpoint["id"])
        return iter(page)

    def _storing(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Flow[RunnableConfig]:
        # A checkpoint that overtook a task's writes would leave their entries out for good.
        for written, namespace in list(self._progress.journalling.items()):
            if namespace == namespace_of(config):
                yield Until(written)
        marked: CheckpointMetadata = {**metadata, "run_id": self._attempt.run_id}
        stored = yield from self._failing(
            super()._storing(config, checkpoint, marked, new_versions)
        )
        self._saw(config, checkpoint["id"])
        return stored

    def _storing_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task: str, path: str
    ) -> Flow[None]:
        attempt = self._attempt
        if task in self._progress.returned:
            return
        if attempt.halted and any(channel == private.ERROR for channel, _ in writes):
            return  # The task did not fail. Stored, this would send it to its error handler.
        written = Future[None]()
        self._progress.journalling[written] = namespace_of(config)
        try:
            yield from self._failing(self._with_entries(config, writes, task, path))
        finally:
            del self._progress.journalling[written]
            written.set_result(None)

    def _with_entries(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task: str, path: str
    ) -> Flow[None]:
        attempt, entries = self._attempt, self._progress.entries.pop(task, [])
        for entry in entries[:-1]:
            yield from entry.record(attempt)
        saver = for_tenant(self, attempt.tenant)
        if entries and not attempt.has_record(entries[-1].key):
            saver.ledger._store = _Journalling(
                attempt.store.database, attempt.tenant, attempt=attempt, entry=entries[-1]
            )
        yield from OutliveSaver._storing_writes(saver, config, writes, task, path)

    def _failing(self, writing: Flow[T]) -> Flow[T]:
        """After a failed write no later checkpoint comes, so nobody may wait for one."""
        try:
            return (yield from writing)
        except Exception as error:
            self._progress.failure = error
            for checkpoint_id in list(self._progress.checkpoints):
                self.stored(checkpoint_id)
            raise


def _resume_only_this_call(config: RunnableConfig, found: CheckpointTuple) -> None:
    """Tell a subgraph whether the checkpoint that it has found is from this very call.

    LangGraph goes by whether the parent resumes. A subgraph with state of its own would then drop
    an input that it has not yet seen, and one in a retried tool would take its input twice.
    """
    given = config["configurable"]
    if found.metadata.get("parents") != given["checkpoint_map"]:
        given[private.RESUMING] = False
    elif ":" in given["checkpoint_ns"]:
        given[private.RESUMING] = True
