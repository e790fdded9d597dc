"""Each node and `@task` of a run works in a place, and its result counts only if that is done."""

import asyncio
import contextlib
import copy
import functools
import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.config import get_config
from langgraph.constants import TAG_HIDDEN
from pydantic import BaseModel, ValidationError

from outlive import StepKind
from outlive.adapter import Codec, Flow, Halt, Place, Said, Spot, Tx, flow, inside_effect
from outlive_langgraph import models, private, speaking, untracked
from outlive_langgraph.checkpoints import config_for
from outlive_langgraph.places import Graph, GraphCall, Scope, Task, calls_in, current_scope, number
from outlive_langgraph.recording import GraphEntry, Unkept, keep_number
from outlive_langgraph.run_history import OWN, Line, Until
from outlive_langgraph.store_reads import RunStore


def bound_to(call: GraphCall, *, checkpointed: bool) -> Graph:
    """A copy of the graph for this one invocation."""
    twin = copy.copy(call.graph)
    twin.nodes = {name: copy.copy(node) for name, node in twin.nodes.items()}
    for name, node in twin.nodes.items():
        if (work := call.graph.nodes[name].node) is not None:
            node.node = _Node(call, work, node.bound)
    if twin.store is not None:
        twin.store = RunStore(twin.store)
    if checkpointed:
        twin.channels = untracked.kept(twin.channels)
    return twin


class _Node(Runnable[Any, Any]):
    """Stands around a node and its writers. LangGraph calls it once for each try."""

    def __init__(self, call: GraphCall, work: Runnable[Any, Any], bound: object) -> None:
        self._call, self._work, self._bound = call, work, bound

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return flow.run(self._run(self._work.invoke, input, config or {}))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await flow.arun(self._run(self._work.ainvoke, input, config or {}))

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        async def stream(input: Any, config: RunnableConfig) -> None:
            async for _ in self._work.astream(input, config):
                pass

        yield await flow.arun(self._run(stream, input, config or {}))

    def _task(self, input: Any, config: RunnableConfig) -> Task:
        call, given, about = self._call, config["configurable"], config["metadata"]
        namespace, _, own = given["checkpoint_ns"].rpartition("|")
        id, caller = own.rpartition(":")[2], call.caller
        checkpointed = (
            OWN in given
            and (caller is None or caller.task.checkpointed)
            and call.run.saver.keeps(namespace)
            and given.get(private.DURABILITY) != "exit"
        )
        name, claims = id, None
        if not checkpointed and (asked := call.asked) is not None:
            # A graph without checkpoints starts over with new ids, so its tasks are counted.
            what = "node", about["langgraph_node"], str(about["langgraph_path"])
            if id not in call.spots:
                request = [call.request, *what]
                call.spots[id] = call.replay.match(
                    what[1], request, lambda: asked.key(*what), asked
                )
            name, claims = call.spots[id].key, call.spots[id].inside().claims
        call_id = call.place.call_id if call.place else None
        place = Place(name, call_id=call_id, outer=call.place, anchored=call.resumes)
        place.claims += (claims or ())[-1:]
        checkpoint_id = given["checkpoint_map"][namespace]
        calls = calls_in(input)
        return Task(id, call, place, checkpointed, namespace, checkpoint_id, self._bound, calls)

    def _run(self, work: Callable[..., Any], input: Any, config: RunnableConfig) -> Flow[Any]:
        call, run = self._call, self._call.run
        halts, name = run.attempt.halts, config["metadata"]["langgraph_node"]
        # A deadline or a budget lets an effect finish, with any graph that it runs.
        is_spared = call.replay.is_out_of_bounds and inside_effect.get()
        is_over = halts.lost or (halts.fault and not is_spared)
        if is_over or isinstance(private.error_to_handle(config), Halt):
            raise Halt
        task = self._task(input, config)
        scope = Scope(task, task.place, call.caller.tool if call.caller else None)
        config = {**config, "configurable": dict(config["configurable"])}
        _take_over(scope, config)
        writes = private.watch_writes(config)
        end: Callable[[], None] | None = call.replay.begin(task.place)
        call.widths[task.checkpoint_id] += 1
        try:
            if task.checkpointed:
                yield Until(run.saver.stored(task.checkpoint_id))
            run.attempt.trail.enter(task.place)
            with scope.entered():
                result = yield from flow.call(lambda: work(input, config), inline=True)
            yield from call.replay.finish.flow(task.place, f"node {name!r}")
            _check_update(call, task, config, {channel for channel, _ in writes})
            yield from models.after_success(scope)
            if task.checkpointed:
                yield from untracked.keep_writes(run.attempt, call.graph.channels, task.id, writes)
                if TAG_HIDDEN not in config.get("tags", ()):
                    _note_progress(task, name, list(speaking.of_node(scope, config, writes)))
                if flow.is_async(work) and end is not None:
                    # Until LangGraph has its writes, a sibling's halt would still undo it.
                    run.saver.on_writes(task.id, end)
                    end = None
            return result
        except (Halt, Exception) as error:
            run.saver.take_back(task.id)
            if not (isinstance(error, Halt) or task.place.halted):
                yield from models.after_failure(scope, error)
                raise
            # LangGraph would cancel the step's other tasks, with their replies and questions.
            if flow.is_async(work):
                with contextlib.suppress(asyncio.CancelledError):  # a sibling's came out first
                    yield from call.replay.halting.flow(task.place)
            raise halts.halt(task.place) from error
        finally:
            task.has_ended = True
            if end is not None:
                end()


def _note_progress(task: Task, name: str, sayings: list[Said]) -> None:
    """A finished task is progress, which keeps a long graph from counting as a crash loop."""
    saver = task.call.run.saver
    for position, said in enumerate(sayings):
        saver.journal(
            task.id, Line(f"said {position} by {task.id}", StepKind.STEP, name, said=said)
        )
    if not (task.has_progress or saver.has_lines(task.id)):
        saver.journal(task.id, Line(f"task {task.id}", StepKind.STEP, name))


def _check_update(call: GraphCall, task: Task, config: RunnableConfig, written: set[str]) -> None:
    """Once it is in a checkpoint, a value that the schema rejects fails every later run too."""
    schema = getattr(getattr(call.graph, "builder", None), "state_schema", None)
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        return
    if written.isdisjoint(schema.model_fields):
        return
    try:
        schema(**private.state_after(config, list(schema.model_fields)))
    except ValidationError as error:
        # What is missing may come later, and a rule on the whole state may need a sibling's update.
        is_alone = call.widths[task.checkpoint_id] == 1
        if any(one["loc"][0] in written if one["loc"] else is_alone for one in error.errors()):
            raise


def _take_over(scope: Scope, config: RunnableConfig) -> None:
    given = config["configurable"]
    # What is left of the run's limit is for the loop that was continued, not for its subgraphs.
    if "recursion_limit" in config:
        config["recursion_limit"] = int(config["recursion_limit"])
    if given.get(private.DURABILITY) == "sync":
        # Each task waits for its own checkpoint, and this breaks a subgraph that has none.
        given[private.DURABILITY] = "async"

    def count(what: str) -> int:
        return scope.count(what) if (found := number.get()) is None else found

    if OWN in given:
        private.take_over_task(config, scope.run.answer, count)
    else:
        private.number_tasks(config, count)
    given[private.CALL] = functools.partial(_start_task, scope, given[private.CALL])


def _start_task(
    parent: Scope, start: Callable[..., Any], fn: Callable[..., Any], input: Any, **options: Any
) -> Any:
    """Stands in for LangGraph's own start of a `@task`."""
    caller = current_scope() or parent
    name = getattr(fn, "__name__", None) or getattr(fn, "func", type(fn)).__name__
    spot, own_number = flow.run(caller.numbered("task", name, fn, input))
    started, graph = _Started(caller, spot, name), caller.task.call.graph
    if graph.cache is not None and (options.get("cache_policy") or graph.cache_policy):
        flow.run(keep_number(caller.replay, spot, started.around))

    def blocking(*args: Any, **kwargs: Any) -> Any:
        return flow.run(started.run(functools.partial(fn, *args, **kwargs)))

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await flow.arun(started.run(functools.partial(fn, *args, **kwargs)))

    body: Any = functools.wraps(fn)(awaited if flow.is_async(fn) else blocking)
    body.__name__, body.__signature__ = name, inspect.signature(fn)
    token = number.set(own_number)
    try:
        future = start(body, input, **options)
    finally:
        number.reset(token)
    # LangGraph may answer from its cache, or from an earlier try of the caller.
    future.add_done_callback(lambda _: caller.run.attempt.trail.meet(spot.key))
    return future


class _Started:
    """A call of a `@task`, which LangGraph may try several times."""

    def __init__(self, caller: Scope, spot: Spot, name: str) -> None:
        self._caller, self._spot, self._name = caller, spot, name
        self.around = spot.inside()
        self._place_name: str | None = None
        self._is_new = not caller.run.attempt.trail.under(self.around.id)
        if caller.task.checkpointed:
            caller.replay.pass_over(self.around)

    def run(self, work: Callable[[], Any]) -> Flow[Any]:
        caller, spot, config = self._caller, self._spot, get_config()
        parent, attempt, saver = caller.task, caller.run.attempt, caller.run.saver
        id = config["configurable"]["checkpoint_ns"].rpartition(":")[2]
        if self._place_name is None:
            what = "node", self._name, str(config["metadata"]["langgraph_path"])
            self._place_name = id if parent.checkpointed else spot.place.key(*what)
        place = self.around.within(self._place_name, anchored=parent.checkpointed)
        task = Task(
            id, parent.call, place, parent.checkpointed, parent.namespace, parent.checkpoint_id
        )
        scope, entry = Scope(task, place, caller.tool), _TaskEntry(task, spot, self._name)
        _take_over(scope, config)
        if task.checkpointed and spot.key not in attempt.trail.marks:
            if id in saver.results:  # stored by a release that kept no entry for it
                return saver.results[id]
            if self._is_new:
                yield from caller.replay.hold.flow(spot)
        end = caller.replay.begin(place)
        try:
            with scope.entered():
                codec = _Result(task) if task.checkpointed else Unkept()
                done = entry.perform.flow(
                    work, codec, place=place, cancellations=True, beside_pauses=True
                )
                result = yield from done
                yield from models.after_success(scope)
                if entry.replaces:
                    yield from entry.forget_error()
                return result
        except Exception as error:
            yield from models.after_failure(scope, error)
            raise
        finally:
            task.has_ended = True
            end()


class _Result(Codec[Any]):
    """It is with the checkpoint, where LangGraph looks for it, and not in the journal."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def dump(self, value: Any) -> Any:
        return value

    def load(self, stored: Any) -> Any:
        return self._task.call.run.saver.results[self._task.id]


class _TaskEntry(GraphEntry):
    def __init__(self, task: Task, spot: Spot, name: str) -> None:
        super().__init__(task.call.run.attempt, spot, StepKind.STEP, name)
        self._task = task

    @flow.operation
    def keep(self, /, stored: Any, **_: Any) -> Flow[Any]:
        """LangGraph would let the caller act on the result before that is stored."""
        task, keep = self._task, super().keep
        address = config_for(self.attempt.thread, task.namespace, task.checkpoint_id)
        address["configurable"]["user_id"] = self.attempt.user

        def commit(write: Callable[[Tx], Any]) -> Flow[Any]:
            return keep.flow(None, also=write)

        return task.call.run.saver.store_result(address, task.id, stored, commit)
