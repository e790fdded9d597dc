"""The saver of one attempt: it marks the run's checkpoints, and journals with a task's writes."""

import asyncio
import copy
import dataclasses
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)

from outlive import StepKind
from outlive.adapter import (
    Attempt,
    Flow,
    ModelUsage,
    Replay,
    Said,
    Store,
    Tx,
    current_attempt,
    flow,
)
from outlive_langgraph import private, untracked
from outlive_langgraph.checkpoints import namespace_of, settings
from outlive_langgraph.encoding import Reader
from outlive_langgraph.history import OutliveSaver

T = TypeVar("T")
Commit: TypeAlias = Callable[[Callable[[Tx], Any]], Flow[Any]]
"""Makes a record, and does the given write in the same transaction."""

OWN = "__outlive_own"
"""In a run's config. LangGraph drops it for a graph that is invoked with a thread of its own."""

starting_nodes: ContextVar[Collection[str]] = ContextVar("outlive_starting_nodes")
"""Those of the subgraph that is about to read its checkpoint."""

_BEGAN_AFTER = "outlive_began_after"
"""In a checkpoint's metadata: the step after which its invocation of the graph began."""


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
class Line:
    """What goes into the run's journal beside a task's writes, for people to read."""

    key: str
    kind: StepKind
    name: str
    value: Any = None
    usage: ModelUsage | None = None
    said: Said | None = None

    def record(self, attempt: Attempt, also: Callable[[Tx], Any] | None = None) -> Flow[Any]:
        about: dict[str, Any] = {"usage": self.usage, "said": self.said, "also": also}
        return attempt.record.flow(self.key, self.value, kind=self.kind, name=self.name, **about)

    def taken_back(self) -> "Line":
        """For a task that did not finish. Its model will be asked again, so readers get that."""
        if self.said is None or self.said.speech is None:
            return self
        self.said.speech.end()
        return dataclasses.replace(self, said=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Journalling(Store):
    commit: Commit

    def write(self, op: Callable[[Tx], T], *, fenced: bool = True) -> Flow[T]:
        return self.commit(op)


@dataclasses.dataclass
class _Progress:
    """Shared by reference, because LangGraph copies a saver to give it another serializer."""

    namespaces: set[str] = dataclasses.field(default_factory=set)
    checkpoints: dict[str, Future[None]] = dataclasses.field(default_factory=dict)
    lines: dict[str, list[Line]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    results: dict[str, Any] = dataclasses.field(default_factory=dict)
    began_after: dict[str, int] = dataclasses.field(default_factory=dict)
    on_writes: dict[str, Callable[[], None]] = dataclasses.field(default_factory=dict)
    journalling: dict[Future[None], str] = dataclasses.field(default_factory=dict)
    head: str | None = None
    read_ahead: list[CheckpointTuple | None] = dataclasses.field(default_factory=list)
    failure: BaseException | None = None
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


def for_tenant(saver: OutliveSaver, tenant: str) -> OutliveSaver:
    """A copy for what is read on behalf of a run, which gets its values as they were."""
    twin = copy.copy(saver)
    twin._reader = Reader("", False)
    twin.ledger = saver.ledger.scoped(tenant)
    return twin


class RunSaver(OutliveSaver):
    def __init__(self, saver: OutliveSaver, attempt: Attempt) -> None:
        vars(self).update(vars(for_tenant(saver, attempt.tenant)))
        self._attempt = attempt
        self._progress = _Progress()
        self._reader = Reader(attempt.run_id, attempt.number > 1)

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

    @property
    def results(self) -> dict[str, Any]:
        """By id, what each finished `@task` returned."""
        return self._progress.results

    def journal(self, task_id: str, line: Line) -> None:
        """Commit `line` with the task's writes: it is then recorded only if never paid again."""
        self._progress.lines[task_id].append(line)

    def has_lines(self, task_id: str) -> bool:
        return bool(self._progress.lines.get(task_id))

    def results_said(self, task_id: str) -> set[str | None]:
        """The ids of the calls whose results readers will get with this task's writes."""
        lines = self._progress.lines.get(task_id, ())
        return {one.call_id for line in lines if line.said for one in line.said.messages}

    def take_back(self, task_id: str) -> None:
        if lines := self._progress.lines.get(task_id):
            lines[:] = [line.taken_back() for line in lines]

    def journal_the_rest(self) -> Flow[None]:
        """What was paid for by tasks that did not finish still counts."""
        while self._progress.lines:
            for line in self._progress.lines.popitem()[1]:
                yield from line.taken_back().record(self._attempt)

    def on_writes(self, task_id: str, then: Callable[[], None]) -> None:
        """Call `then` when LangGraph hands over that task's writes."""
        self._progress.on_writes[task_id] = then

    def store_result(
        self, config: RunnableConfig, task_id: str, result: Any, commit: Commit
    ) -> Flow[None]:
        yield from self._storing_writes(config, [(private.RETURN, result)], task_id, "", commit)
        self.results[task_id] = result

    def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> Coroutine[Any, Any, None]:
        if (then := self._progress.on_writes.pop(task_id, None)) is not None:
            then()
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
        if OWN in settings(config) and current_attempt() is self._attempt:
            self._attempt.occasion = None
            self._go_on_from(config, found)
        return found

    def _go_on_from(self, config: RunnableConfig, found: CheckpointTuple | None) -> None:
        """Give a graph that starts here all that it would still have, had it not been stopped."""
        about: Any = found.metadata if found else {"step": -2}
        namespace = namespace_of(config)
        goes_on = about.get("run_id") == self._attempt.run_id and (
            not namespace or about.get("parents") == settings(config).get("checkpoint_map")
        )
        began = about.get(_BEGAN_AFTER, about["step"]) if goes_on else about["step"]
        self._progress.began_after[namespace] = began
        if goes_on:
            config["recursion_limit"] = left = private.StepsLeft(config["recursion_limit"])
            left.used = about["step"] - began
        if found is not None and goes_on and namespace:
            check_nodes(self._attempt, found, starting_nodes.get())
        if found is not None and (goes_on or self._attempt.number > 1):
            untracked.put_back(self._attempt, found)
            # Otherwise LangGraph would hand them out itself, and in any order.
            writes = found.pending_writes or []
            self.results.update({id: v for id, channel, v in writes if channel == private.RETURN})
            writes[:] = [write for write in writes if write[0] not in self.results]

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
        # A checkpoint that overtook a task's writes would leave their lines out for good.
        for written, namespace in list(self._progress.journalling.items()):
            if namespace == namespace_of(config):
                yield Until(written)
        marked: Any = {**metadata, "run_id": self._attempt.run_id}
        if (began := self._progress.began_after.get(namespace_of(config))) is not None:
            marked[_BEGAN_AFTER] = began
        tracked = untracked.take_out(self._attempt, checkpoint, new_versions)
        checkpoint = yield from self._failing(tracked)
        stored = yield from self._failing(
            super()._storing(config, checkpoint, marked, new_versions)
        )
        self._saw(config, checkpoint["id"])
        return stored

    def _storing_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task: str,
        path: str,
        commit: Commit | None = None,
    ) -> Flow[None]:
        attempt = self._attempt
        if task in self.results:
            return
        channels = {channel for channel, _ in writes}
        if attempt.halted and private.ERROR in channels:
            return  # The task did not fail. Stored, this would send it to its error handler.
        if private.ERROR in channels and private.ERROR_SOURCE not in channels:
            # Its router has failed. With its output it would pass for finished, and lead nowhere.
            writes = [write for write in writes if write[0] in private.UNFINISHED]
        written = Future[None]()
        self._progress.journalling[written] = namespace_of(config)
        try:
            yield from self._failing(self._with_lines(config, writes, task, path, commit))
        finally:
            del self._progress.journalling[written]
            written.set_result(None)

    def _with_lines(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task: str,
        path: str,
        commit: Commit | None,
    ) -> Flow[None]:
        attempt, lines = self._attempt, self._progress.lines.pop(task, [])
        if commit is None and lines and not attempt.has_record(lines[-1].key):
            commit = functools.partial(lines.pop().record, attempt)
        for line in lines:
            yield from line.record(attempt)
        saver = copy.copy(self)
        if commit is not None:
            saver._through = _Journalling(attempt.store.database, attempt.tenant, commit=commit)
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


def check_nodes(attempt: Attempt, found: CheckpointTuple, nodes: Collection[str]) -> None:
    """LangGraph would skip a node that the graph has lost, and end as if all were done."""
    if gone := private.next_nodes(found.checkpoint["channel_values"]).difference(nodes):
        Replay(attempt).left_path(f"the graph no longer has its next node, {min(gone)!r}")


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
