"""Where each part of an invocation stands in its run.

A place is a part of the run, such as one try of a node or one tool call, in which steps and effects
are counted on their own, so that work beside it cannot shift their keys. Places nest as nodes do,
under the replay's root. Their names are part of what is stored.
"""

import asyncio
import contextlib
import contextvars
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from google.adk.agents import Context
from google.adk.workflow import Workflow

from outlive import OutliveError, StepKind, UsageError
from outlive.adapter import Halt, Place, ToolCall, background, current_place, digest
from outlive_adk import private
from outlive_adk.alerts import Alerts
from outlive_adk.notes import Notes

_BY_POSITION = "callbacks by position"


class RunHalted(OutliveError):
    """Ends a request to [ADK's server][outlive_adk.hosting] whose run cannot go on there.

    The run is waiting, as for an approval, or has another owner. It has not failed: a worker goes
    on with it.
    """


@dataclass(eq=False, kw_only=True)
class Call(ToolCall):
    """A tool call of a model's reply."""

    context: Context
    outer: "Call | None"
    around: Place
    """Where its callbacks are."""
    returned: bool = False
    inner_state: dict[str, Any] = field(default_factory=dict)
    """What agents and nodes inside it wrote, in events of their own."""
    inner_failed: bool = False
    """The last that they said was an error, which ADK may turn into this call's result."""
    nodes: dict[str, Context] = field(default_factory=dict)
    """The nodes that it ran itself, by `name_of`."""

    def name_of(self, node: str) -> str:
        """A call that is answered from the record shifts the numbers of later calls' nodes."""
        name, _, run_id = node.partition("@")
        return name if run_id.isdigit() or run_id == self.context.function_call_id else node


class _Node(NamedTuple):
    place: Place
    within: Place | None
    """The call, step or inner runner in which it was started."""


current_call: contextvars.ContextVar[Call | None] = contextvars.ContextVar(
    "outlive_adk_call", default=None
)
outer_call: contextvars.ContextVar[Context | None] = contextvars.ContextVar(
    "outlive_adk_outer_call", default=None
)
"""The outermost tool call that the running code is in, also outside a run."""
_branch: contextvars.ContextVar[str] = contextvars.ContextVar("outlive_adk_branch", default="")


class Lanes:
    """`in_host` says that the caller is not `durable`, and must not be shown a `Halt`."""

    def __init__(self, notes: Notes, *, in_host: bool) -> None:
        self.notes, self.replay, self.attempt = notes, notes.replay, notes.replay.attempt
        trail = self.attempt.trail
        self.by_position = self.attempt.has_record(_BY_POSITION) or (
            trail.record.has_untraced and not trail.marks
        )
        """The run is from a release in which an agent's callbacks all counted in one place."""
        self.alerts = Alerts(notes)
        self._in_host = in_host
        self._counts: Counter[tuple[Hashable, ...]] = Counter()
        self._runners: dict[Hashable, Place | None] = {}
        self._nodes: dict[Context, _Node] = {}
        self._places: dict[Hashable, Place] = {}
        self._sync_turn = asyncio.Lock()
        self.attempt.locate = self._locate

    async def open(self) -> None:
        if self.by_position:  # which could not be told once this attempt has left marks
            await self.attempt.record.aio(_BY_POSITION, None, kind=StepKind.NOTE, name="layout")

    @contextlib.contextmanager
    def bind(self, *, one_thread: bool) -> Iterator[None]:
        """Sync tools leave the event loop. By default they still take turns, as they do on it."""

        async def in_thread(fn: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
            def call() -> Any:
                with private.sync_calls_through(None):
                    return fn(**kwargs)

            place, turn = self.around(), self._sync_turn if one_thread else contextlib.nullcontext()
            async with self.replay.busy(place), turn:
                if current_call.get() is None:  # a workflow's node
                    self.attempt.proceed(beside_pauses=self.attempt.trail.owes(place.id))
                return await background.in_thread(call)

        tokens = current_call.set(None), _branch.set("")
        try:
            with private.sync_calls_through(in_thread):
                yield
        finally:
            for token in tokens:
                token.var.reset(token)  # type: ignore[arg-type]

    def next_number(self, *what: Hashable) -> int:
        self._counts[what] += 1
        return self._counts[what]

    def next_key(self, *what: str) -> str:
        return digest(*what, self.next_number(*what)).hex()

    def take_back(self, *what: str) -> None:
        self._counts[what] -= 1

    @staticmethod
    def lane(path: str | None, branch: str | None) -> tuple[str, str, str]:
        """Things in one lane happen in one order, whatever runs beside them."""
        call, place = current_call.get(), current_place.get()
        scope = "" if place is None else place.name
        if call is None:
            return scope, path or "", branch or ""
        inside = (path or "").removeprefix(call.context.node_path)
        first, _, rest = inside.lstrip("/").partition("/")
        return scope, f"{call.name_of(first)}/{rest}", branch or ""

    def enter_agent(self, context: Context) -> None:
        _branch.set(context.branch or "")

    def around(self) -> Place:
        """The place of the innermost node, call or step that the running code is in."""
        place, context = current_place.get(), private.running_context()
        node = self._nodes.get(context) if context else None
        return node.place if node and node.within is place else place or self.replay.root

    def place_of(self, context: Context) -> Place:
        """The place of one try of a node, or of a tool call that ADK itself has resumed."""
        if context not in self._nodes:
            lane, outer = self.lane(context.node_path, None), self.around()
            if context.node is None:
                call_id = context.function_call_id or ""
                name = self.next_key("resumed", *lane, call_id)
                place = Place(name, call_id=call_id, outer=outer, anchored=True)
            else:
                place = outer.within(digest("node", *lane).hex(), anchored=is_in_graph(context))
            self._nodes[context] = _Node(place, current_place.get())
        return self._nodes[context].place

    async def start(self, context: Context) -> None:
        """Call it before a node's first use. Every runner that code starts has the same paths."""
        parent, outer, within = context.parent_ctx, self.around(), current_place.get()
        is_root = parent is None or not (parent.node or parent.function_call_id)
        if self.by_position or not is_root or outer is self.replay.root:
            return
        lane = self.lane(context.node_path, None)
        if context.attempt_count == 1:
            self._runners[outer, lane] = await self._scope_of_runner(outer, lane)
        if (own := self._runners.get((outer, lane))) is not None:
            outer, within, lane = own, own, (own.name, *lane[1:])
        place = outer.within(digest("node", *lane).hex(), anchored=is_in_graph(context))
        self._nodes[context] = _Node(place, within)

    async def _scope_of_runner(self, outer: Place, lane: tuple[str, str, str]) -> Place | None:
        """None for the first in a call or a step, whose name is in the lane already.

        Code that is retried starts it anew, as ADK would, unless that would send again.
        """
        number, turn = self.next_number(outer, lane), 0
        while True:
            name = digest("runner", outer.name, *lane, number, turn).hex()
            is_first = (number, turn) == (1, 0) and outer is current_place.get()
            scope, replaced = lane[0] if is_first else name, f"{name} replaced"
            if replaced not in self.notes:
                if self.next_number(name) == 1:
                    break
                marks = self.attempt.trail.under(Place(digest("node", scope, *lane[1:]).hex()).id)
                if any(mark.pins for mark in marks):
                    self._rewind(scope, lane[1])
                    break
                self.attempt.trail.excuse(marks)
                await self.notes.keep(replaced, "runner", None)
            turn += 1
        return None if is_first else outer.within(name)

    def _rewind(self, scope: str, path: str) -> None:
        """The agents at and under `path` are given their recorded replies again."""
        for what in list(self._counts):
            if what[:2] == ("reply", scope) and str(what[2]).startswith(path):
                del self._counts[what]

    def within(self, context: Context) -> Place | None:
        """What the names of the places inside a node start with, which is not its own."""
        return self._nodes[context].within

    def has_run(self, context: Context) -> bool:
        return context in self._nodes

    def _refuse_twins(self, call: Call, context: Context) -> None:
        """Two runs of a node would share a place, and the second's effects count as done."""
        while context.parent_ctx is not call.context:
            if context.parent_ctx is None:
                return
            context = context.parent_ctx
        name = call.name_of(context.node_path.rpartition("/")[2])
        if call.nodes.setdefault(name, context) is not context and context.attempt_count == 1:
            self.attempt.halts.fault = self.attempt.halts.fault or UsageError(
                f"One tool call runs the node {name!r} twice, and a replay could not tell the "
                "two apart. Give each run_node its own run_id=, such as 'order-17'."
            )
            raise self.attempt.halts.halt(self.around())

    def _locate(self) -> Place:
        place, call, context = current_place.get(), current_call.get(), private.running_context()
        around = self.around()
        in_a_step = place is not None and (call is None or place is not call.place)
        if place is not None and (around is place or (in_a_step and self.by_position)):
            return place
        if context is not None and not hasattr(context.node, "sub_agents"):
            if call is not None:
                self._refuse_twins(call, context)
            return around
        # The code of a custom agent.
        lane = *self.lane(context.node_path if context else None, None), _branch.get()
        if (lane, around) not in self._places:
            self._places[lane, around] = around.within(digest("agent", *lane).hex())
        return self._places[lane, around]

    @contextlib.asynccontextmanager
    async def halting(self, place: Place) -> AsyncIterator[None]:
        """ADK cancels whatever runs beside code that raises, so a halt waits for that."""
        try:
            yield
        except Halt:
            await self.replay.halting.aio(place)
            if self._in_host and current_call.get() is None:
                raise RunHalted(f"Run {self.attempt.run_id!r} cannot go on here for now.") from None
            raise


def is_in_graph(context: Context) -> bool:
    """Whether only edges lead to the node, so no code chose it, and none can catch its error."""
    while (parent := context.parent_ctx) is not None and isinstance(parent.node, Workflow):
        context = parent
    return parent is None or (parent.node is None and current_call.get() is None)
