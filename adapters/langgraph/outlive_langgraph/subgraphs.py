"""A graph that is invoked inside a run, as a node or by a function, becomes part of that run."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command

from outlive import LeaseLost, StepKind
from outlive.adapter import Flow, Halt, Replay, flow
from outlive_langgraph import private, tasks
from outlive_langgraph.places import Graph, GraphCall, Scope, number
from outlive_langgraph.recording import Fallible, keep_number
from outlive_langgraph.run_history import OWN, starting_nodes
from outlive_langgraph.wiring import Wiring


def stream(
    scope: Scope, stock: Callable[..., Any], graph: Graph, input: Any, config: Any = None, **kw: Any
) -> Iterator[Any]:
    # While it blocks the event loop, it cannot wait for anything else of the run.
    replay = Replay(scope.run.attempt) if flow.on_event_loop() else scope.replay
    inner = _Subgraph(scope, replay, graph, input, config)
    twin = flow.run(inner.begin())
    try:
        yield from stock(twin, input, config, **kw)
    except GeneratorExit:
        flow.run(inner.left())
        raise
    except Exception as error:
        flow.run(inner.failed(error))
        raise


async def astream(
    scope: Scope, stock: Callable[..., Any], graph: Graph, input: Any, config: Any = None, **kw: Any
) -> AsyncIterator[Any]:
    inner = _Subgraph(scope, scope.replay, graph, input, config)
    twin = await flow.arun(inner.begin())
    try:
        async with contextlib.aclosing(stock(twin, input, config, **kw)) as events:
            async for event in events:
                yield event
    except GeneratorExit:
        await flow.arun(inner.left())
        raise
    except (Exception, asyncio.CancelledError) as error:
        await flow.arun(inner.failed(error))
        raise


class _Subgraph:
    def __init__(
        self, scope: Scope, replay: Replay, graph: Graph, input: Any, config: RunnableConfig | None
    ) -> None:
        self._scope, self._replay, self._graph, self._input = scope, replay, graph, input
        self._is_own = OWN in private.config_of(graph, config)["configurable"]
        self._error: Fallible | None = None
        self._left: str | None = None

    def begin(self) -> Flow[Graph]:
        scope, graph, run = self._scope, self._graph, self._scope.run
        call = GraphCall(run, self._replay, graph, scope, asked=scope.here)
        checkpointed = self._is_own and scope.task.checkpointed and graph.checkpointer is not False
        goes_on = self._input is None or isinstance(self._input, Command)
        call.resumes = checkpointed or (goes_on and not self._is_own)
        if graph is scope.task.bound:  # its node has no other, and no code that could catch errors
            call.place, own = (
                scope.here.within(f"inside {scope.here.name}"),
                scope.count("subgraph"),
            )
            if call.resumes:
                call.replay.pass_over(call.place)
        else:
            call.graph = Wiring(run.store, run.policies).graph(graph)
            own = yield from self._match(call)
        number.set(own)
        starting_nodes.set(graph.nodes)
        return tasks.bound_to(call, checkpointed=checkpointed)

    def _match(self, call: GraphCall) -> Flow[int]:
        scope, replay, name = self._scope, call.replay, self._graph.get_name()
        what = "subgraph" if self._is_own else "graph"
        spot, own = yield from scope.numbered(what, name, self._graph, self._input)
        call.place, call.request = spot.inside(), spot.key
        self._error = Fallible(replay.attempt, spot.place, spot.key, name)
        yield from self._error.recall.flow()
        if call.resumes:
            replay.pass_over(call.place)
            if not replay.attempt.trail.under(call.place.id):
                yield from replay.hold.flow(spot)
            yield from keep_number(replay, spot, call.place)
            # The record does not lead past where its reader left, so what it sends has to wait.
            self._left = f"left {spot.key}"
            call.resumes = not replay.attempt.has_record(self._left)
        return own

    def left(self) -> Flow[None]:
        """Its reader has stopped reading, which the garbage collector may report late."""
        attempt = self._replay.attempt
        if self._left is not None and not attempt.halts.lost:
            with contextlib.suppress(LeaseLost):
                yield from attempt.record.flow(
                    self._left, None, kind=StepKind.NOTE, name="stream left"
                )

    def failed(self, error: Exception | asyncio.CancelledError) -> Flow[None]:
        if self._scope.here.halted and isinstance(error, Exception):
            raise Halt from error
        if self._error is not None:
            yield from self._error.failed(error)
