"""Workflow nodes, their retries and their children.

- A node's `retry_config` repeats no effect, and a retried agent's model is shown the calls that it
  had made. If a tool raised after an effect, the retry makes that same call again, without asking
  the model.
- A child of `ctx.run_node` is known by its name and input, so children may start in any order. Pass
  a time or a fresh id to a child only from a step, or give the child a `run_id=`.
- A retried parent gets the earlier output of a child that has sent or asked something. Other
  children run anew.
- The same goes for an `AgentTool`, and for a runner that your own code starts. Several runs of one
  agent in a tool or node are told apart by the order in which they start.
- A tool that runs one node twice must give each a `run_id=`.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from google.adk.agents import BaseAgent, Context
from google.adk.apps import ResumabilityConfig
from google.adk.events import Event
from google.adk.workflow import FunctionNode, Workflow

from outlive import StepKind
from outlive.adapter import Entry, Halt, Place, at, flow, storable
from outlive_adk import private
from outlive_adk.notes import Unkept
from outlive_adk.places import Lanes, current_call, is_in_graph
from outlive_adk.run_history import UNFINISHED


class ForCheckpoints(ResumabilityConfig):
    """Turned on for a workflow, whose checkpoints say which of its nodes have finished."""

    is_resumable: bool = True


def with_checkpoints(config: ResumabilityConfig | None) -> ResumabilityConfig:
    return config if config and config.is_resumable else ForCheckpoints()


class Nodes:
    """Gives each try of a node a place of its own, and each child only its own record.

    `skipped` is told the path of each node that ADK answers from the session.
    """

    def __init__(
        self, lanes: Lanes, skipped: Callable[[str], None], at_work: dict[str, Place]
    ) -> None:
        self._lanes, self._replay, self._attempt = lanes, lanes.replay, lanes.attempt
        self._skipped, self._at_work = skipped, at_work
        self._errors: set[tuple[str, str | None]] = set()
        self._children: dict[Context, Place] = {}
        self._harmless: dict[str, Place] = {}
        """By path, the nodes that have finished without sending or asking anything."""

    async def run(self, context: Context, execute: Callable[[], Awaitable[None]]) -> None:
        """One try of a node."""
        await self._lanes.start(context)
        place, within = self._lanes.place_of(context), self._lanes.within(context)
        assert context.node is not None
        key, name, in_graph = f"{place.name} error", context.node.name, is_in_graph(context)
        entry = self._replay.entry(key, StepKind.NOTE, name, inside=place.name, place=place.outer)

        invocation = private.invocation_of(context)
        is_ours = isinstance(invocation.resumability_config, ForCheckpoints)
        if is_ours and isinstance(context.node, BaseAgent):
            # A resumable agent that is retried after its tool raised would end without a word.
            invocation.resumability_config = None

        async def work() -> None:
            try:
                with at(within), self._waited_for(context, place):
                    await execute()
            except Exception as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    # ADK would wait for ever for its runner, which has stopped, to take the error.
                    raise asyncio.CancelledError from error
                raise
            if context.interrupt_ids or context.error:
                self._replay.pass_over(place)

        async with self._lanes.halting(place):
            try:
                await entry.perform.aio(
                    work,
                    Unkept(),
                    place=place,
                    errors=False,
                    cancellations=not in_graph and self._is_chosen(context.parent_ctx),
                    beside_pauses=True,
                )
            except Halt:
                if context.output is not None and not self._attempt.halts.lost:
                    await self._lanes.notes.keep(UNFINISHED + context.node_path, name, None)
                raise
            except Exception as error:
                await self._failed(context, entry, error, in_graph=in_graph)
                raise
        if entry.replaces:
            await flow.arun(entry.forget_error())

    @contextlib.contextmanager
    def _waited_for(self, context: Context, place: Place) -> Iterator[None]:
        """A sibling's pause waits for a function node, whose output is then stored."""
        if not (isinstance(context.node, FunctionNode) and is_in_graph(context)):
            yield
            return
        self._at_work[context.node_path], end = place, self._replay.begin(place)
        try:
            yield
        finally:
            self._at_work.pop(context.node_path, None)
            end()

    async def _failed(
        self, ctx: Context, entry: Entry, error: Exception, *, in_graph: bool
    ) -> None:
        assert ctx.node is not None
        if in_graph and ctx.node.retry_config is None:
            # The run fails, and the node will start over: its error event must not change state.
            ctx.actions.state_delta.clear()
        await self._lanes.alerts.raised_in(self._lanes.place_of(ctx))
        self._errors.add((ctx.node_path, str(error)))
        self._skipped(ctx.node_path)  # an error from the record skips the node's children
        cause = private.error_of_child(error)
        is_recorded = any(cause is seen for seen, *_ in self._attempt.raised.values())
        if not (in_graph or is_recorded or self._attempt.halted):
            await entry.keep_error.aio(error)

    def raised(self, event: Event) -> bool:
        """Whether the event only reports an exception, which fails the run unless it is caught."""
        return (event.node_info.path, event.error_message) in self._errors

    @staticmethod
    def _is_chosen(parent: Context | None) -> bool:
        """Whether the parent's own code starts its children, with `run_node`."""
        node = parent and parent.node
        return node is not None and not isinstance(node, Workflow | BaseAgent)

    async def schedule(
        self,
        parent: Context,
        name: str,
        input: Any,
        run_id: str | None,
        step: Callable[[str | None], Awaitable[Context]],
    ) -> Context:
        """ADK's `step` runs a child, or skips one that has finished under the same run id."""
        if not run_id and self._is_chosen(parent) and current_call.get() is None:
            run_id = await self._run_id(parent, name, input)
        child = await step(run_id)
        has_run, place = self._lanes.has_run(child), self._lanes.place_of(child)
        if not has_run:
            self._replay.pass_over(place)
            self._skipped(child.node_path)
        if self._is_chosen(parent) and not (child.error or child.interrupt_ids):
            marks = self._attempt.trail.under(place.id)
            if not (self._lanes.by_position or any(mark.pins for mark in marks)):
                self._harmless[child.node_path] = place
        return child

    async def _run_id(self, parent: Context, name: str, input: Any) -> str:
        """The number that this input had. ADK numbers children as they come, in any order."""
        if parent not in self._children:
            self._children[parent] = Place(f"children of {parent.node_path}")
        place, prefix = self._children[parent], f"{parent.node_path}/{name}@"
        request = [name, storable(input, lambda _: None)]
        paths = (f"{prefix}{number}" for number in itertools.count(1))
        while True:
            spot = self._replay.match(f"node {name!r}", request, paths.__next__, place)
            # A retried parent runs its children anew, as ADK would, unless that would send again.
            if not (spot.key in self._harmless and self._is_retried(parent)):
                break
            await self._lanes.notes.leave_behind(f"{spot.key} replaced", [self._harmless[spot.key]])
        if not self._attempt.has_record(spot.key):
            await Entry(self._attempt, spot, StepKind.NOTE, name).keep.aio(None)
        return spot.key.removeprefix(prefix)

    @staticmethod
    def _is_retried(context: Context | None) -> bool:
        while context is not None and context.attempt_count == 1:
            context = context.parent_ctx
        return context is not None
