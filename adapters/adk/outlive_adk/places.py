"""Where each part of an invocation stands in its run, and which parts are in flight."""

import asyncio
import contextlib
import contextvars
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from google.adk.agents import Context

from outlive import OutliveError, UsageError
from outlive.adapter import Attempt, Halt, Place, background, current_place, digest
from outlive_adk import private


class RunHalted(OutliveError):
    """Ends a host's invocation whose run is waiting, or has another owner. A worker goes on."""


@dataclass(eq=False)
class Call:
    """A tool call in flight."""

    name: str
    context: Context
    outer: "Call | None"
    place: Place | None = None
    inner_state: dict[str, Any] = field(default_factory=dict)
    """What agents and nodes inside it wrote, in events of their own."""
    inner_calls: list[str] = field(default_factory=list)
    """The ids of their tool calls."""
    inner_failed: bool = False
    """The last that they said was an error, which ADK may turn into this call's result."""
    nodes: dict[str, Context] = field(default_factory=dict)
    """The nodes that it ran itself, by `name_of`."""

    def name_of(self, node: str) -> str:
        """A call that is answered from the record shifts the numbers of later calls' nodes."""
        name, _, run_id = node.partition("@")
        return name if run_id.isdigit() or run_id == self.context.function_call_id else node


current_call: contextvars.ContextVar[Call | None] = contextvars.ContextVar(
    "outlive_adk_call", default=None
)
_branch: contextvars.ContextVar[str] = contextvars.ContextVar("outlive_adk_branch", default="")


class Lanes:
    """`in_host` says that the caller is not `durable`, and must not be shown a `Halt`."""

    def __init__(self, attempt: Attempt, *, in_host: bool) -> None:
        self.attempt = attempt
        self.busy: set[object] = set()
        self._in_host = in_host
        self._counts: Counter[Hashable] = Counter()
        self._places: dict[Hashable, Place] = {}
        self._idle = asyncio.Event()
        self._sync_turn = asyncio.Lock()
        attempt.locate = self._locate

    @contextlib.contextmanager
    def bind(self, *, one_thread: bool) -> Iterator[None]:
        """Sync tools leave the event loop. By default they still take turns, as they do on it."""

        async def in_thread(fn: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
            def call() -> Any:
                with private.sync_calls_through(None):
                    return fn(**kwargs)

            async with self.step(), self._sync_turn if one_thread else contextlib.nullcontext():
                if current_call.get() is None:  # a workflow's node
                    self.attempt.proceed()
                return await background.in_thread(call)

        tokens = current_call.set(None), _branch.set("")
        try:
            with private.sync_calls_through(in_thread):
                yield
        finally:
            for token in tokens:
                token.var.reset(token)  # type: ignore[arg-type]

    def next_key(self, *what: str) -> str:
        self._counts[what] += 1
        return digest(*what, self._counts[what]).hex()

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

    def place_of(self, context: Context) -> Place:
        """The place of a node, or of a tool call that ADK itself has resumed."""
        if context not in self._places:
            lane = self.lane(context.node_path, None)
            if context.node is None:
                call_id = context.function_call_id or ""
                place = Place(self.next_key("resumed", *lane, call_id), call_id=call_id)
            else:
                if (outer := current_call.get()) is not None:
                    self._refuse_twins(outer, context)
                call_id_outside = outer.place.call_id if outer and outer.place else None
                place = Place(digest("node", *lane).hex(), call_id=call_id_outside)
            self._places[context] = place
        return self._places[context]

    def _refuse_twins(self, call: Call, context: Context) -> None:
        """Two runs of a node would share a place, and the second's effects count as done."""
        while context.parent_ctx is not call.context:
            if context.parent_ctx is None:
                return
            context = context.parent_ctx
        name = call.name_of(context.node_path.rpartition("/")[2])
        if call.nodes.setdefault(name, context) is not context and context.attempt_count == 1:
            self.attempt.stop(
                UsageError(
                    f"One tool call runs the node {name!r} twice, and a replay could not tell the "
                    "two apart. Give each run_node its own run_id=, such as 'order-17'."
                )
            )

    def _locate(self) -> Place | None:
        place, call, context = current_place.get(), current_call.get(), private.running_context()
        if place is not None and (call is None or place is not call.place):
            return place
        if call is not None and context in (None, call.context):
            return place
        if context is not None and not hasattr(context.node, "sub_agents"):
            return self.place_of(context)
        # A callback, or the code of a custom agent.
        lane = *self.lane(context.node_path if context else None, None), _branch.get()
        return self._places.setdefault(lane, Place(digest("agent", *lane).hex()))

    @contextlib.asynccontextmanager
    async def step(self, step: object = None) -> AsyncIterator[None]:
        """ADK cancels whatever runs beside a step that raises, so a halt waits for those."""
        step = step or object()
        self.busy.add(step)
        self._idle.clear()
        try:
            yield
        except Halt:
            call = current_call.get()
            while call is not None:
                self._leave(call)
                call = call.outer
            self._leave(step)
            await self._idle.wait()
            if self._in_host and current_call.get() is None:
                raise RunHalted(f"Run {self.attempt.run_id!r} cannot go on here for now.") from None
            raise
        finally:
            self._leave(step)

    def _leave(self, step: object) -> None:
        self.busy.discard(step)
        if not self.busy:
            self._idle.set()
