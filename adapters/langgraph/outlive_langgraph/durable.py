"""`durable`: a compiled graph whose runs go on from their own checkpoints."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs, var_child_runnable_config
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphDrained
from langgraph.pregel import Pregel
from langgraph.runtime import RunControl
from langgraph.types import Command

from outlive import Ledger, Run
from outlive.adapter import (
    Attempt,
    Durable,
    DurableSettings,
    Finished,
    Halt,
    LedgerLike,
    as_ledger,
)
from outlive.errors import UsageError
from outlive.flow import arun
from outlive.runs.attempt import inside_effect
from outlive_langgraph import closing, guarding, private, scopes, wiring
from outlive_langgraph.checkpoints import FRAMEWORK, id_of, settings
from outlive_langgraph.history import OutliveSaver
from outlive_langgraph.memory import OutliveStore
from outlive_langgraph.pauses import Pauses, has_breakpoints
from outlive_langgraph.recording import Recorder
from outlive_langgraph.run_saver import RunSaver, for_tenant
from outlive_langgraph.wiring import Graph, Wiring

_STREAM_OPTIONS = ("stream_mode", "subgraphs", "version", "output_keys")
_UNSEEN_PAUSE = "unseen pause"


def durable(
    graph: Graph,
    ledger: LedgerLike = None,
    *,
    name: str | None = None,
    **settings: Unpack[DurableSettings],
) -> "DurableGraph":
    """Give a compiled graph, a `create_agent` or an `@entrypoint` durable runs.

    `options(run)` returns keyword arguments of `ainvoke` and `astream`, such as `context`,
    `config` and `stream_mode`. The graph is left as it is; the wired copy is `.graph`.
    """
    if not isinstance(graph, Pregel):
        hint = " Call its compile() first." if hasattr(graph, "compile") else ""
        raise UsageError(f"durable takes a compiled graph, not a {type(graph).__name__}.{hint}")
    return DurableGraph(graph, as_ledger(ledger), name, **settings)


class DurableGraph(Durable):
    framework = FRAMEWORK
    _refused_options: ClassVar[Mapping[str, str]] = {
        "input": "a run's input is the one that was committed.",
        "durability": "each checkpoint has to be stored before the next step starts.",
        "checkpoint_during": "each checkpoint has to be stored before the next step starts.",
        "control": "a worker drains its runs itself.",
        "interrupt_before": "every attempt must stop at the same places. Give it to compile().",
        "interrupt_after": "every attempt must stop at the same places. Give it to compile().",
    }

    def __init__(
        self, graph: Graph, ledger: Ledger, name: str | None, **settings: Unpack[DurableSettings]
    ) -> None:
        super().__init__(ledger, name or _name_of(graph), **settings)
        wired = Wiring(ledger._store, self._policies)
        self.graph = wired.graph(graph)
        self._policies.check_names(wired.tools)
        self.graph.checkpointer = self.saver = _saver_for(graph, ledger)
        if graph.store is None:
            self.graph.store = OutliveStore(ledger)
        self.has_breakpoints = has_breakpoints(self.graph)
        _warn_of_remote_graphs(graph)

    def _prepare_input(self, input: Any) -> Any:
        if isinstance(input, Command) and input.resume is not None:
            raise UsageError(
                "A durable run is not resumed with a Command. Answer its wait with "
                "ledger.waits.answer or approve, then call resume(run_id)."
            )
        key = closing.transcript_key(self.graph)
        if key is not None and isinstance(input, str):
            return {key: [{"role": "user", "content": input}]}
        return input

    async def _execute(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        # A run that another graph's node starts is no subgraph of that one.
        var_child_runnable_config.set(None)
        return await _Invocation(self, attempt, options).finish()

    async def _load_output(self, run: Run) -> Any:
        saver = for_tenant(self.saver, run.tenant)
        return await _output(self.graph, saver, run.thread, run.output)


class _Control(RunControl):
    @property
    def drain_requested(self) -> bool:
        """A graph that an effect's body invokes is left to finish, or the effect is unknown."""
        return super().drain_requested and not inside_effect.get()


class _Invocation:
    """One attempt's calls of the graph."""

    def __init__(self, agent: DurableGraph, attempt: Attempt, options: dict[str, Any]) -> None:
        self._agent, self._graph, self._attempt = agent, agent.graph, attempt
        self._saver = RunSaver(agent.saver, attempt)
        given: RunnableConfig = options.pop("config", None) or RunnableConfig()
        self._fork = id_of(given)
        self._pauses = Pauses(attempt, self._fork)
        places = scopes.Scopes(attempt, self._saver, agent._policies, self._pauses.answer)
        self._recorder = Recorder(attempt, self._saver, places)
        self._control = _Control()
        self._thread = {"thread_id": attempt.thread, private.CHECKPOINTER: self._saver}
        if attempt.user is not None:
            self._thread["user_id"] = attempt.user
        _check_config(given, attempt)
        self._config = merge_configs(
            given,
            {"configurable": {**self._thread, scopes.OWN: True}, "callbacks": [self._recorder]},
        )
        self._config["configurable"].pop("checkpoint_id", None)
        self._options = options

    async def finish(self) -> Finished:
        attempt, pauses = self._attempt, self._pauses
        attempt.locate, attempt.on_drain = scopes.locate, self._control.request_drain
        guarding.policies_of_run.set((self._agent._policies,))
        wiring.refusals.set(pauses.refusals)
        try:
            await pauses.load()
            input, fork = await self._starting_point()
            output = await self._invoke(input, fork)
            while self._recorder.interrupted:
                await self._pass_pause()
                output = await self._invoke(None, None)
        except GraphDrained:
            attempt.drain()
            attempt.proceed()
            raise
        except Halt:
            if not (attempt.lost or attempt.fault):
                await pauses.park_if_open()
            raise
        except Exception:
            if not attempt.halted:
                await closing.note_failure(attempt, self._at())
            raise
        finally:
            if not attempt.lost:
                await arun(self._saver.journal_the_rest())
        head = self._saver.head
        if attempt.emit is not None:
            output = await _output(self._graph, self._saver, attempt.thread, head)
        return Finished(output, _text(output, closing.transcript_key(self._graph)), stored=head)

    def _at(self, checkpoint_id: str | None = None) -> RunnableConfig:
        named = {} if checkpoint_id is None else {"checkpoint_id": checkpoint_id}
        return {"configurable": {**self._thread, "checkpoint_ns": "", **named}}

    async def _invoke(self, input: Any, fork: str | None) -> Any:
        attempt, options = self._attempt, dict(self._options)
        attempt.proceed()
        self._recorder.interrupted = False
        config = merge_configs(self._config, self._at(fork))
        options.update(durability="sync", control=self._control)
        if attempt.emit is None:
            options = {name: v for name, v in options.items() if name not in _STREAM_OPTIONS}
            return await self._graph.ainvoke(input, config, **options)
        async for event in self._graph.astream(input, config, **options):
            attempt.emit(event)
        return None

    async def _pass_pause(self) -> None:
        await self._pauses.park_if_open()
        head, passed = self._saver.head, len(self._pauses.passed)
        if head is not None:
            await self._pass_breakpoints(head, head)
        if len(self._pauses.passed) == passed:
            # Otherwise a retry would continue the graph, which is all it takes to pass the pause.
            await self._attempt.record.aio(_UNSEEN_PAUSE, None, name="pause")
            raise _nobody_to_ask()

    async def _pass_breakpoints(self, last: str, head: str) -> bool:
        if not self._agent.has_breakpoints:
            return False
        return await self._pauses.pass_breakpoints(self._graph, self._at(last), head)

    async def _starting_point(self) -> tuple[Any, str | None]:
        """The input and the checkpoint to start from, or neither if the run has begun."""
        attempt, saver = self._attempt, self._saver
        if attempt.has_record(_UNSEEN_PAUSE):
            raise _nobody_to_ask()
        head = await saver.aget_tuple(self._at())
        if attempt.number > 1 and head is not None and await self._has_begun(head):
            return None, None
        input, fork = await self._first_input(head)
        # Without new input the graph goes on from where it stands, which may be a breakpoint.
        goes_on = self._agent.has_breakpoints and (input is None or isinstance(input, Command))
        if goes_on and (start := await saver.aget_tuple(self._at(fork))) is not None:
            await self._pass_breakpoints(start.checkpoint["id"], start.checkpoint["id"])
        return input, fork

    async def _first_input(self, head: CheckpointTuple | None) -> tuple[Any, str | None]:
        attempt, saver, input = self._attempt, self._saver, self._attempt.input
        if self._fork is not None:
            head = await saver.aget_tuple(self._at(self._fork))
            if head is None:
                raise UsageError(f"Thread {attempt.thread!r} has no checkpoint {self._fork!r}.")
            if input is None:
                return None, self._fork
        if isinstance(input, Command):
            tasks = {write[0] for write in (head and head.pending_writes) or ()}
            is_stored = attempt.number > 1 and not self._fork and private.NULL_TASK_ID in tasks
            return None if is_stored else input, self._fork
        earlier = [] if self._fork else await closing.unfinished(attempt, self._at())
        missing = []
        if input is not None or earlier:
            missing = await closing.missing_messages(
                attempt, self._graph, self._at(), head, earlier
            )
        if missing:
            return await self._after(missing, input), self._fork
        saver.read_ahead(head)
        return input, self._fork

    async def _has_begun(self, head: CheckpointTuple) -> bool:
        run_id, head_id = self._attempt.run_id, head.checkpoint["id"]
        if head.metadata.get("run_id") == run_id:
            waiting = private.next_nodes(head.checkpoint["channel_values"])
            if gone := waiting.difference(self._graph.nodes):
                self._attempt.diverged(f"the graph no longer has its next node, {min(gone)!r}")
            await self._pass_breakpoints(head_id, head_id)
            return True
        if (own := await closing.latest(self._at(), {"run_id": run_id})) is None:
            return False
        last = own.checkpoint["id"]
        # Under a new checkpoint, a task that had begun would not find its effects.
        if not (
            await self._only_edited(head, last) and await self._pass_breakpoints(last, head_id)
        ):
            self._attempt.diverged("other code has written to its thread meanwhile")
        return True

    async def _only_edited(self, found: CheckpointTuple | None, since: str) -> bool:
        while found and found.parent_config and found.metadata.get("source") == "update":
            if id_of(found.parent_config) == since:
                return True
            found = await self._saver.aget_tuple(found.parent_config)
        return False

    async def _after(self, missing: list[Any], input: Any) -> Any:
        """Put `missing` before the input, in one checkpoint with it if the graph allows that."""
        if (together := closing.with_input(self._graph, missing, input)) is not None:
            return together
        # Not through the run's saver, whose checkpoints say that the graph has taken its input.
        config = self._at(self._fork)
        config["configurable"][private.CHECKPOINTER] = for_tenant(
            self._agent.saver, self._attempt.tenant
        )
        added = await closing.add_alone(self._attempt, self._graph, config, missing)
        self._fork = self._fork and added
        return input


def _nobody_to_ask() -> UsageError:
    return UsageError(
        "The graph paused, but neither in interrupt() nor at a breakpoint that durable() can see, "
        "so nobody can be asked. Call interrupt() there instead, and start a new run."
    )


def _warn_of_remote_graphs(graph: Graph) -> None:
    for name, inner in graph.get_subgraphs(recurse=True):
        if not isinstance(inner, Pregel):
            warnings.warn(
                f"Node {name!r} runs a {type(inner).__name__} elsewhere, so Outlive cannot guard "
                "its tools: after a crash it is invoked again. If it changes anything, invoke it "
                "inside a @ledger.effect.",
                stacklevel=4,
            )


def _name_of(graph: Graph) -> str:
    """An `@entrypoint` is named by its one node."""
    return next(iter(graph.nodes)) if len(graph.nodes) == 1 else graph.get_name()


def _saver_for(graph: Graph, ledger: Ledger) -> OutliveSaver:
    own = graph.checkpointer
    if not isinstance(own, BaseCheckpointSaver):
        return OutliveSaver(ledger)
    kept = isinstance(own, OutliveSaver) and own.ledger._store.database.is_same(
        ledger._store.database
    )
    if not kept and not isinstance(own, InMemorySaver):
        warnings.warn(
            f"Durable runs keep their checkpoints in {ledger!r}, and do not see the threads in "
            f"the graph's {type(own).__name__}. `outlive import` copies them.",
            stacklevel=4,
        )
    return OutliveSaver(ledger, serde=own.serde)


def _check_config(config: RunnableConfig, attempt: Attempt) -> None:
    own = {"thread_id": attempt.thread, "user_id": attempt.user, "checkpoint_ns": ""}
    for name, value in own.items():
        if (given := settings(config).get(name)) is not None and str(given) != value:
            raise UsageError(
                f"options(run) may not set configurable.{name}: a run's checkpoints are found by "
                "its own thread= and user=."
            )


async def _output(graph: Graph, saver: OutliveSaver, thread: str, checkpoint_id: str | None) -> Any:
    """What `invoke` returned at that checkpoint, or None if it has been pruned."""
    address = {"thread_id": thread, "checkpoint_id": checkpoint_id, private.CHECKPOINTER: saver}
    state = await graph.aget_state({"configurable": address})
    if state.metadata is None:
        return None
    keys = graph.output_channels
    if isinstance(keys, str):
        return state.values if isinstance(graph.stream_channels, str) else state.values.get(keys)
    return {key: state.values[key] for key in keys if key in state.values}


def _text(output: Any, key: str | None) -> str | None:
    if isinstance(output, Mapping):
        output = output.get(key or "messages")
    if isinstance(output, list) and output and isinstance(output[-1], BaseMessage):
        output = output[-1]
    if isinstance(output, AIMessage | ToolMessage):
        return str(output.text)
    return output if isinstance(output, str) else None
