"""Where the SDK's runner stands in a run: its scope, its turn and the calls of that turn."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from agents import Agent, RunConfig, Usage

from outlive import UsageError
from outlive.adapter import Context, Place, Replay, ToolPolicies, at
from outlive_openai_agents import call_items
from outlive_openai_agents.run_history import RunSession


@dataclass
class Shared:
    """What all the runners of one attempt have in common."""

    replay: Replay
    session: RunSession
    context: Context
    records_hooks: bool = True


@dataclass
class Call:
    """One tool call of a recorded reply."""

    key: str
    id: str
    place: Place
    """Around all of it: its approval, its guardrails, its hooks and its tool."""
    arguments: str | None = None
    """Set if an approver edited them."""
    needs_approval: bool = False
    started: bool = False
    has_result: asyncio.Event = field(default_factory=asyncio.Event)

    def begin(self, task: "asyncio.Task[Any]", replay: Replay) -> None:
        """The SDK gives each call a task, and would cancel it if another's raised a halt."""
        self.started, end = True, replay.begin(self.place)
        task.add_done_callback(lambda _: end())
        task.add_done_callback(lambda _: self.has_result.set())


@dataclass
class Scope:
    """One run of the SDK's runner: the top one, or that of an agent used as a tool."""

    shared: Shared
    place: Place
    outer: "Scope | None" = None
    edits: dict[str, str] = field(default_factory=dict)
    """By a call's id, what the model is told of an approver's edit."""
    config: RunConfig | None = None
    policies: ToolPolicies = field(default_factory=ToolPolicies)
    agent: str = ""
    replies: int = 0
    failures: list[Usage | None] = field(default_factory=list)
    """This attempt's failed requests for the next reply, with what each was billed."""
    offered: dict[str, bool] = field(default_factory=dict)
    """If this turn's reply is recorded: whether each tool that it calls was enabled."""
    about_to_run: set[str] = field(default_factory=set)
    """The tools that this turn's reply calls, once the runner has it."""
    calls: dict[str, Call] = field(default_factory=dict)
    """Those of the latest reply."""
    saving: asyncio.Task[None] | None = None
    unused_reply: str | None = None
    """The key of the latest reply, if it is new and none of its calls can have started."""

    def __post_init__(self) -> None:
        self.replay, self.attempt = self.shared.replay, self.shared.replay.attempt
        self.turn = self.place
        """The place of all that follows from the latest reply, until the next."""
        self._find_next_reply()

    def _find_next_reply(self) -> None:
        self.next_reply = f"{self.place.name}/{self.replies}"
        while self.attempt.has_record(discarded(self.next_reply)):
            self.replay.pass_over(self._turn_of(self.next_reply))
            self.attempt.trail.meet(self.next_reply)
            self.next_reply += "+"

    def _turn_of(self, reply: str) -> Place:
        return self.place.within(f"{reply} turn")

    def and_outers(self) -> Iterator["Scope"]:
        yield self
        yield from self.outer.and_outers() if self.outer else ()

    def begin_turn(self, agent: str, policies: ToolPolicies) -> None:
        self.agent, self.offered, self.about_to_run = agent, {}, set()
        self.policies = policies
        if self.outer is None:
            self.shared.context.begin_turn()
        if (found := self.attempt.recorded(self.next_reply)) is not None:
            calls = (item for item in found.value["output"] if item.get("type") == "function_call")
            self.offered = {call["name"]: call["name"] in found.value["tools"] for call in calls}

    def take_reply(self, key: str, output: Sequence[Any]) -> None:
        self.turn, self.calls, self.failures = self._turn_of(key), {}, []
        for position, item in call_items.calls_in(output).items():
            # The thread's transcript knows only the outermost call.
            own, known_as = f"{key}/{position}", self.place.call_id or item.call_id
            place = Place(f"{own} call", call_id=known_as, outer=self.turn)
            self.calls.setdefault(item.call_id, Call(own, item.call_id, place))
            if item.type == "function_call":
                self.about_to_run.add(item.name)
        self.replies += 1
        self._find_next_reply()

    def call_of(self, context: Any) -> Call | None:
        """For a tool's hook. Those of a shell, an editor or a computer get the run's context."""
        own = getattr(context, "tool_call_id", "")
        return current_call.get() or self.calls.get(own)

    async def after_recorded_calls(self, call: Call) -> None:
        """Or their changes to the context would be made over those of a call that starts now."""
        if self.shared.context.value is None or self.attempt.number == 1:
            return
        for other in self.calls.values():
            if other is not call and other.started and self.attempt.has_record(other.key):
                await other.has_result.wait()


def discarded(key: str) -> str:
    """The key of the note that says that a reply was unusable."""
    return f"{key} discarded"


current_scope: ContextVar[Scope | None] = ContextVar("outlive_openai_scope", default=None)
"""None inside the application's tools, hooks and guardrails, which are recorded only as a whole."""

current_call: ContextVar[Call | None] = ContextVar("outlive_openai_local_call", default=None)
"""The call of a local tool that the current scope's runner is executing in this task."""


def scope_of(agent: Agent[Any]) -> Scope | None:
    """None for an agent that was not wired, such as one that instructions run by themselves."""
    return require_scope() if "get_all_tools" in vars(agent) else None


@contextlib.contextmanager
def inside(scope: Scope | None, place: Place) -> Iterator[None]:
    token = current_scope.set(scope)
    try:
        with at(place):
            yield
    finally:
        current_scope.reset(token)


def require_scope() -> Scope:
    if (scope := current_scope.get()) is None:
        raise UsageError(
            "This is the copy of an agent that durable(...) wired, and only that can run it. "
            "Give Runner the original agent."
        )
    return scope
