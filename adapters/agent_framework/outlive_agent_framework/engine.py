"""What a workflow's engine keeps between executors, with messages and events in logged order."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from agent_framework import (
    Edge,
    FanInEdgeGroup,
    FanOutEdgeGroup,
    InProcRunnerContext,
    WorkflowEvent,
    WorkflowMessage,
)

from outlive import UsageError
from outlive.adapter import Replay, current_place, values
from outlive_agent_framework.supersteps import Superstep, Write


class Engine(InProcRunnerContext):
    """For one workflow in one attempt. It has no checkpoint storage: the record stands for that."""

    def __init__(
        self, replay: Replay, start: str, edge_groups: Sequence[Any], classes: Collection[type]
    ) -> None:
        super().__init__()
        self.replay, self._start, self._classes = replay, start, classes
        self.step = Superstep(replay, replay.root, [])
        self.written: dict[str, Write] = {}
        """The workflow's state, as the supersteps before this one left it."""
        self.positions: dict[int, tuple[float, object]] = {}
        """By its `id`, the position of each message and event of this superstep, and the thing."""
        self.request_keys: dict[str, str] = {}
        """By the id of a request for input, which is random, a key that is not."""
        self.renamed: dict[str, WorkflowEvent[Any]] = {}
        """Each request that a replay has made under a new id, by the id that it first had."""
        self.streams: bool | None = None
        """Whether agents stream, if the caller of `run` is not to say."""
        self.emit: Callable[[WorkflowEvent[Any]], None] | None = None
        """Takes an executor's events at once. The engine gets them when the superstep ends."""
        self.may_be_caught = True
        """An executor's own code runs this workflow, and may act on its error."""
        self.executor_ids = {edge.target_id for group in edge_groups for edge in group.edges}
        self._held: list[WorkflowEvent[Any]] = []
        self._routes: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for group in edge_groups:
            for edge in group.edges:
                way = group.id if isinstance(group, FanInEdgeGroup) else edge.source_id
                self._routes[edge.source_id].append((way, edge.target_id))

    def claim_classes(self) -> None:
        """Call just before a record is read.

        A function that builds the workflow may define its messages' classes anew each time, and
        the engine drops a message of last time's class without a word.
        """
        for cls in self._classes:
            values.remember(cls)

    def is_streaming(self) -> bool:
        return super().is_streaming() if self.streams is None else self.streams

    async def drain_messages(self) -> dict[str, list[WorkflowMessage]]:
        """The engine begins each superstep with this."""
        batches = await super().drain_messages()
        messages = sorted((one for batch in batches.values() for one in batch), key=self._position)
        ordered: dict[str, list[WorkflowMessage]] = {}
        for message in messages:
            ordered.setdefault(message.source_id, []).append(message)
        deliveries = [
            (way, executor)
            for message in messages
            for way, executor in self._routes[message.source_id]
            if message.target_id in (None, executor)
        ]
        outer = current_place.get() or self.replay.root
        self.written |= self.step.written()
        self.positions = {}
        place = outer.within(outer.key("superstep", self._start))
        self.claim_classes()
        self.step = Superstep(self.replay, place, deliveries)
        return ordered

    async def has_messages(self) -> bool:
        """And it ends each with this."""
        await self.step.log()
        return await super().has_messages()

    async def add_event(self, event: WorkflowEvent[Any]) -> None:
        self._held.append(event)

    async def has_events(self) -> bool:
        return bool(self._held)

    async def drain_events(self) -> list[WorkflowEvent[Any]]:
        events, self._held = self._held, []
        return sorted(events, key=self._position)

    def _position(self, sent: object) -> float:
        return self.positions.get(id(sent), (float("inf"), None))[0]

    def recording(self, group: Any) -> Any:
        """For a copy of an edge group: one whose conditions are asked once for each message."""
        for edge in group.edges:
            if edge.has_condition:
                edge.should_route = self._condition(edge)
        if not (isinstance(group, FanOutEdgeGroup) and group.selection_func and group.edges[1:]):
            return group
        select, source = group.selection_func, group.edges[0].source_id

        async def selection(message: Any, targets: list[str]) -> Any:
            async def decide() -> list[str]:
                chosen = select(message, targets)
                return list(await chosen if inspect.isawaitable(chosen) else chosen)

            return await self.step.verdict(f"{source}->{targets}", decide)

        return FanOutEdgeGroup(source, group.target_ids, selection, id=group.id)

    def _condition(self, edge: Edge) -> Callable[[Any], Any]:
        decide = edge.should_route
        return lambda message: self.step.verdict(edge.id, lambda: decide(message))


class SharedState:
    """The workflow's state as one invocation sees it. `beneath` has the engine's own keys."""

    def __init__(self, engine: Engine, who: str, beneath: Any, wrote: Callable[[Write], None]):
        self._engine, self._step, self._who = engine, engine.step, who
        self._beneath, self._wrote = beneath, wrote

    def get(self, key: str, default: Any = None) -> Any:
        if (write := self._last(key)) is None:
            return self._beneath.get(key, default)
        return copy.deepcopy(write.held[0]) if write.held else default

    def has(self, key: str) -> bool:
        write = self._last(key)
        return bool(self._beneath.has(key) if write is None else write.held)

    def set(self, key: str, value: Any) -> None:
        self._wrote(Write(key, (copy.deepcopy(value),)))

    def delete(self, key: str) -> None:
        if not self.has(key):
            raise KeyError(f"Key '{key}' not found in state.")
        self._wrote(Write(key, ()))

    def export_state(self) -> dict[str, Any]:
        written = self._engine.written.values()
        own = {write.key: copy.deepcopy(write.held[0]) for write in written if write.held}
        return {**self._beneath.export_state(), **own}

    def _last(self, key: str) -> Write | None:
        return self._step.read(self._who, key) or self._engine.written.get(key)

    def __getattr__(self, name: str) -> Any:
        if name in ("clear", "commit", "discard", "import_state"):
            raise UsageError(f"A durable run cannot replay state.{name}(). Use set and delete.")
        raise AttributeError(name)
