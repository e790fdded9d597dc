"""Where in a run the current code stands: in which graph, task and tool call."""

import contextlib
import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from langchain_core.messages import AIMessage, BaseMessage, ToolCall
from langgraph.prebuilt import ToolRuntime
from langgraph.pregel import Pregel
from langgraph.runtime import Runtime
from pydantic import BaseModel

from outlive import UnstorableValue
from outlive.adapter import (
    Attempt,
    Flow,
    Place,
    Replay,
    Spot,
    Store,
    ToolPolicies,
    at,
    current_attempt,
    current_place,
    digest,
    is_storable,
    values,
)
from outlive_langgraph import namesakes, private
from outlive_langgraph.run_history import Line, RunSaver

Graph: TypeAlias = Pregel[Any, Any, Any, Any]

_PER_CALL = 10**6
"""How many subgraphs and tasks one tool call can start."""
_MADE = ("__", "checkpoint_", "langgraph_")
"""How the keys begin that LangGraph puts in a config."""


@dataclass(eq=False)
class Running:
    """What all the graphs of one attempt share."""

    attempt: Attempt
    saver: RunSaver
    store: Store
    policies: ToolPolicies
    answer: Callable[[Any, Any], Any]
    """Gets the value and the schema of each `interrupt()`. None lets it interrupt."""
    refusals: dict[str, str]
    """By checkpoint: what to answer the tool calls that a person did not let past a breakpoint."""
    replies: dict[str, bool] = field(default_factory=dict)
    """The keys of the models' replies that code has seen, and whether each came from the record."""
    spoken: set[str] = field(default_factory=set)
    """What identifies the replies that this attempt has given to readers."""


@dataclass(eq=False)
class GraphCall:
    """One invocation of a graph."""

    run: Running
    replay: Replay
    graph: Graph
    caller: "Scope | None" = None
    place: Place | None = None
    """Around its tasks. The root graph's have none."""
    asked: Place | None = None
    """Where it was invoked."""
    request: str = ""
    resumes: bool = True
    """It goes on from its checkpoints, so a replay does not come to its finished tasks."""
    spots: dict[str, Spot] = field(default_factory=dict)
    """By id, for the tasks whose ids differ between attempts."""
    widths: Counter[str] = field(default_factory=Counter)
    """By checkpoint, how many tasks are running."""


@dataclass(eq=False)
class Task:
    """One execution of a node or a `@task`."""

    id: str
    call: GraphCall
    place: Place
    checkpointed: bool
    """Its graph's checkpoints are the run's, so it has the same id on every attempt."""
    namespace: str
    checkpoint_id: str
    bound: object = None
    """What its node runs."""
    calls: list[ToolCall] = field(default_factory=list)
    """The tool calls in its input, which are committed."""
    has_progress: bool = False
    """The journal shows that it got somewhere."""
    has_ended: bool = False
    has_recorded_reads: bool = False
    """Of the store."""
    passed_over: list[str] = field(default_factory=list)
    """The keys of recorded replies in whose place a model may have been asked again."""

    def journal(self, line: Line) -> None:
        """Commit it with the writes of the nearest task that has any stored."""
        if self.checkpointed or self.call.caller is None:
            self.call.run.saver.journal(self.id, line)
        else:
            self.call.caller.task.journal(line)


@dataclass(eq=False)
class Scope:
    """A task, or a tool call in one."""

    task: Task
    place: Place
    tool: str | None = None
    """The tool call that this is, or is inside."""
    position: int | None = 0
    """Which of its task's committed calls this is."""
    called: object = None
    """The tool, if this is its call."""
    counts: dict[str, Iterator[int]] = field(default_factory=lambda: defaultdict(itertools.count))

    @property
    def run(self) -> Running:
        return self.task.call.run

    @property
    def replay(self) -> Replay:
        return self.task.call.replay

    @property
    def here(self) -> Place:
        """Its place, unless a step or an effect has begun inside it."""
        return current_place.get() or self.place

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _scope.set(self)
        try:
            with at(self.place):
                yield
        finally:
            _scope.reset(token)

    def count(self, what: str) -> int:
        """As LangGraph counts them in a plain node, and apart for each call or step inside one."""
        if self.here is self.place and self.position is not None:
            return self.position * _PER_CALL + next(self.counts[what])
        return int(self.here.key(what)[:15], 16)

    def match(
        self, label: str, input: Any, next_key: Callable[[], str], doer: object = None
    ) -> Flow[Spot]:
        """The key that this input had here before, or else a free one."""
        request, hint = identify([label, input])
        if doer is not None:
            hint = digest(hint or "", *namesakes.traits(doer)).hex()[:8]
        return self.replay.match_hinted.flow(label, request, hint, next_key, self.here)

    def numbered(self, what: str, name: str, doer: object, input: Any) -> Flow[tuple[Spot, int]]:
        """LangGraph finds the stored work of a `@task` or a subgraph by this number alone."""
        here = self.here.name
        spot = yield from self.match(
            f"{what} {name!r}", input, lambda: f"{what} {self.count(what)} {here}", doer
        )
        return spot, int(spot.key.split()[1])


_scope: ContextVar[Scope | None] = ContextVar("outlive_scope", default=None)

number: ContextVar[int | None] = ContextVar("outlive_number", default=None)
"""Of the `@task` or subgraph that is about to start."""


def current_scope() -> Scope | None:
    """None also in a run that a node has started, which is no part of that node."""
    scope = _scope.get()
    return scope if scope is not None and scope.run.attempt is current_attempt() else None


def identify(value: Any) -> tuple[bytes, str | None]:
    """A digest of what the ledger could store of it, and one of its other objects' attributes.

    Those may be a client's counters, so they only tell apart what is otherwise equal.
    """
    others: list[str] = []

    def hint_at(one: Any, depth: int) -> None:
        others.append(values.canonical(shown(one, depth + 1)))

    def shown(one: Any, depth: int) -> Any:
        if one is None or type(one) in (str, int, bool) or depth > 40:
            return one if depth <= 40 else None
        # LangGraph makes a task's runtime and most of its config anew for each attempt.
        if isinstance(one, Runtime | ToolRuntime):
            return None
        if isinstance(one, dict) and _is_a_config(one):
            parts = one["configurable"], one.get("metadata") or {}
            own = [{k: part[k] for k in part if not str(k).startswith(_MADE)} for part in parts]
            hint_at(own, depth)
            return None
        if isinstance(one, dict) and _has_a_made_up_id(one):
            one = {name: value for name, value in one.items() if name != "id"}
        if isinstance(one, BaseMessage):  # without its id, which is made up anew
            calls = [[call["name"], call["args"]] for call in getattr(one, "tool_calls", ())]
            if one.name is not None:
                hint_at(one.name, depth)
            one = [one.type, one.content, calls]
        elif isinstance(one, BaseModel):
            # A default may be a fresh id, but an empty container may have been filled since.
            unset = (value for name, value in one if name not in one.model_fields_set)
            filled = [value for value in unset if isinstance(value, list | dict | set) and value]
            hint_at([type(one).__name__, filled], depth)
            one = {name: getattr(one, name) for name in sorted(one.model_fields_set)}
        elif dataclasses.is_dataclass(one) and not isinstance(one, type):
            hint_at(type(one).__name__, depth)
            one = {each.name: getattr(one, each.name, None) for each in dataclasses.fields(one)}
        if isinstance(one, Mapping):
            return {values.canonical(shown(k, depth + 1)): shown(one[k], depth + 1) for k in one}
        if isinstance(one, list | tuple):
            return [shown(member, depth + 1) for member in one]
        if is_storable(one):
            return one
        with contextlib.suppress(UnstorableValue):
            others.append(values.canonical(values.capture(one)))
        return None

    request = digest(values.canonical(shown(value, 0)))
    return request, digest(*others).hex()[:8] if others else None


def _is_a_config(one: dict[Any, Any]) -> bool:
    return isinstance(given := one.get("configurable"), dict) and private.CALL in given


def _has_a_made_up_id(one: dict[Any, Any]) -> bool:
    """A message that is written as a dict, or a content block that LangChain has numbered."""
    if not isinstance(id := one.get("id"), str):
        return False
    if "content" in one and isinstance(role := one.get("role", one.get("type")), str):
        return role in ("user", "human", "assistant", "ai", "system", "developer", "tool")
    return "type" in one and id.startswith("lc_")


def calls_in(input: Any, key: str = "messages") -> list[ToolCall]:
    """The tool calls that a node is given, in any of the forms that a `ToolNode` takes."""
    if isinstance(input, Mapping):
        input = [input["tool_call"]] if "tool_call" in input else input.get(key)
    elif not isinstance(input, list):
        input = getattr(input, key, None)
    if not isinstance(input, list) or not input:
        return []
    if isinstance(input[-1], dict) and input[-1].get("type") == "tool_call":
        return input
    return next((m.tool_calls for m in reversed(input) if isinstance(m, AIMessage)), [])
