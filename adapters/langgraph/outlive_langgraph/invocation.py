"""One attempt's calls of the graph: where it starts, and what becomes of a pause."""

from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs, var_child_runnable_config
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.errors import GraphDrained
from langgraph.runtime import RunControl
from langgraph.types import Command

from outlive import UsageError
from outlive.adapter import (
    Attempt,
    Finished,
    Halt,
    Place,
    Replay,
    Store,
    ToolPolicies,
    current_place,
    flow,
    inside_effect,
)
from outlive_langgraph import leftovers, messages, private, results, tasks
from outlive_langgraph.checkpoints import id_of, settings
from outlive_langgraph.history import OutliveSaver
from outlive_langgraph.pauses import Pauses
from outlive_langgraph.places import Graph, GraphCall, Running, current_scope
from outlive_langgraph.run_history import OWN, RunSaver, check_nodes, for_tenant

_STREAM_OPTIONS = ("stream_mode", "subgraphs", "version", "output_keys")
_UNSEEN_PAUSE = "unseen pause"


class _Control(RunControl):
    @property
    def drain_requested(self) -> bool:
        """A graph that an effect's body invokes is left to finish, or the effect is unknown."""
        return super().drain_requested and not inside_effect.get()


class _Watcher(GraphCallbackHandler):
    run_inline = True
    interrupted = False

    def __init__(self, attempt: Attempt, saver: RunSaver) -> None:
        self._attempt, self._saver = attempt, saver

    def on_chain_end(self, *_: Any, parent_run_id: object = None, **__: Any) -> None:
        if parent_run_id is None:
            self._attempt.occasion = Place(f"the graph's end at {self._saver.head}")

    def on_chain_error(self, error: BaseException, **_: Any) -> None:
        if isinstance(error, Halt):  # so that the other callbacks send nothing for a pause
            current_place.set(None)

    on_tool_error = on_llm_error = on_chain_error

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        self.interrupted = self.interrupted or current_scope() is None


@dataclass(frozen=True)
class Wired:
    """What all runs of one `durable` share."""

    graph: Graph
    saver: OutliveSaver
    store: Store
    policies: ToolPolicies
    has_breakpoints: bool


class Invocation:
    def __init__(self, wired: Wired, attempt: Attempt, options: dict[str, Any]) -> None:
        self._wired, self._graph, self._attempt = wired, wired.graph, attempt
        self._saver = RunSaver(wired.saver, attempt)
        given: RunnableConfig = options.pop("config", None) or RunnableConfig()
        self._fork = id_of(given)
        self._pauses = Pauses(attempt, self._fork)
        answer, refusals = self._pauses.answer, self._pauses.refusals
        run = Running(attempt, self._saver, wired.store, wired.policies, answer, refusals)
        self._replay = Replay(attempt)
        self._bound = tasks.bound_to(GraphCall(run, self._replay, wired.graph), checkpointed=True)
        self._watcher = _Watcher(attempt, self._saver)
        self._control = _Control()
        self._thread = {"thread_id": attempt.thread, private.CHECKPOINTER: self._saver}
        if attempt.user is not None:
            self._thread["user_id"] = attempt.user
        _check_config(given, attempt)
        self._config = merge_configs(
            given,
            {"configurable": {**self._thread, OWN: True}, "callbacks": [self._watcher]},
        )
        self._config["configurable"].pop("checkpoint_id", None)
        self._options = options

    async def finish(self) -> Finished:
        attempt, pauses = self._attempt, self._pauses
        # A run that another graph's node starts is no subgraph of that one.
        var_child_runnable_config.set(None)
        attempt.halts.on_drain = self._control.request_drain
        try:
            await pauses.load()
            input, fork = await self._starting_point()
            output = await self._invoke(input, fork)
            while self._watcher.interrupted:
                await self._pass_pause()
                output = await self._invoke(None, None)
        except GraphDrained:
            attempt.drain()
            attempt.proceed()
            raise
        except Halt:
            if not (attempt.halts.lost or attempt.halts.fault):
                await pauses.park_if_open()
            raise
        except Exception:
            if not attempt.halted:
                await leftovers.note_failure(attempt, self._at())
            raise
        finally:
            if not attempt.halts.lost:
                await flow.arun(self._saver.journal_the_rest())
        head = self._saver.head
        if attempt.emit is not None:
            output = await results.load(self._graph, self._saver, attempt.thread, head)
        return Finished(
            output, results.text_of(output, messages.transcript_key(self._graph)), stored=head
        )

    def _at(self, checkpoint_id: str | None = None) -> RunnableConfig:
        named = {} if checkpoint_id is None else {"checkpoint_id": checkpoint_id}
        return {"configurable": {**self._thread, "checkpoint_ns": "", **named}}

    async def _invoke(self, input: Any, fork: str | None) -> Any:
        attempt, options = self._attempt, dict(self._options)
        attempt.proceed()
        self._watcher.interrupted = False
        attempt.occasion = Place("the graph's start")  # until it has read its checkpoint
        config = merge_configs(self._config, self._at(fork))
        options.update(durability="sync", control=self._control)
        if attempt.emit is None:
            options = {name: v for name, v in options.items() if name not in _STREAM_OPTIONS}
            return await self._bound.ainvoke(input, config, **options)
        async for event in self._bound.astream(input, config, **options):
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
        if not self._wired.has_breakpoints:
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
        goes_on = self._wired.has_breakpoints and (input is None or isinstance(input, Command))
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
        earlier = [] if self._fork else await leftovers.unfinished(attempt, self._at())
        missing = []
        if input is not None or earlier:
            missing = await leftovers.missing_messages(
                attempt, self._graph, self._at(), head, earlier
            )
        if missing:
            return await self._after(missing, input), self._fork
        saver.read_ahead(head)
        return input, self._fork

    async def _has_begun(self, head: CheckpointTuple) -> bool:
        run_id, head_id = self._attempt.run_id, head.checkpoint["id"]
        if head.metadata.get("run_id") == run_id:
            check_nodes(self._attempt, head, self._graph.nodes)
            await self._pass_breakpoints(head_id, head_id)
            return True
        if (own := await leftovers.latest(self._at(), {"run_id": run_id})) is None:
            return False
        last = own.checkpoint["id"]
        # Under a new checkpoint, a task that had begun would not find its effects.
        if not (
            await self._only_edited(head, last) and await self._pass_breakpoints(last, head_id)
        ):
            self._replay.left_path("other code has written to its thread meanwhile")
        return True

    async def _only_edited(self, found: CheckpointTuple | None, since: str) -> bool:
        while found and found.parent_config and found.metadata.get("source") == "update":
            if id_of(found.parent_config) == since:
                return True
            found = await self._saver.aget_tuple(found.parent_config)
        return False

    async def _after(self, missing: list[Any], input: Any) -> Any:
        """Put `missing` before the input, in one checkpoint with it if the graph allows that."""
        if (together := leftovers.with_input(self._graph, missing, input)) is not None:
            return together
        # Not through the run's saver, whose checkpoints say that the graph has taken its input.
        config = self._at(self._fork)
        config["configurable"][private.CHECKPOINTER] = for_tenant(
            self._wired.saver, self._attempt.tenant
        )
        added = await leftovers.add_alone(self._attempt, self._graph, config, missing)
        self._fork = self._fork and added
        return input


def _nobody_to_ask() -> UsageError:
    return UsageError(
        "The graph paused, but neither in interrupt() nor at a breakpoint that durable() can see, "
        "so nobody can be asked. Call interrupt() there instead, and start a new run."
    )


def _check_config(config: RunnableConfig, attempt: Attempt) -> None:
    own = {"thread_id": attempt.thread, "user_id": attempt.user, "checkpoint_ns": ""}
    for name, value in own.items():
        if (given := settings(config).get(name)) is not None and str(given) != value:
            raise UsageError(
                f"options(run) may not set configurable.{name}: a run's checkpoints are found by "
                "its own thread= and user=."
            )
