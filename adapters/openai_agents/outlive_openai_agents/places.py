"""One attempt's pass over a run, from the top: what is recorded is answered, the rest is done."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from agents import RunConfig

from outlive import StepKind, UsageError, Wait
from outlive.adapter import Attempt, ContextWatch, Halt, Place, at, current_attempt
from outlive_openai_agents.context import Kept, Watch
from outlive_openai_agents.run_history import RunSession


@dataclass
class Replay:
    attempt: Attempt
    session: RunSession
    kept: Kept
    open_waits: list[Wait] = field(default_factory=list)
    """The run parks on these once every call beside them has got as far as it can."""

    async def once(
        self,
        key: str,
        kind: StepKind,
        name: str,
        work: Callable[[], Awaitable[Any]],
        *,
        stands: Callable[[Any], bool] = lambda _: True,
    ) -> Any:
        """What `work` gave, with its changes to the context. It is recorded if it `stands`."""
        attempt = self.attempt
        if (found := attempt.recorded(key, request=name)) is not None:
            self.kept.restore(found.value.get("context", {}))
            return found.value["result"]
        attempt.proceed()
        before = self.kept.snapshot()
        result = await work()
        if attempt.halted:
            # The work may have caught the halt, or a database error, and described it as a result.
            raise Halt
        if stands(result):
            entry = {"result": result}
            if changed := self.kept.since(before):
                entry["context"] = changed
            await attempt.record.aio(key, entry, kind=kind, name=name, request=name)
        return result


class CallPlace(Place):
    """A tool call's place, which notices when an effect is called in it."""

    def __init__(self, name: str, call_id: str, outer: "CallPlace | None" = None) -> None:
        super().__init__(name, call_id=call_id)
        self._outer = outer
        self.met_effect = self.raised = False

    def key(self, *what: str) -> str:
        place = self if what[:1] == ("effect",) else None
        while place is not None:
            place.met_effect, place = True, place._outer
        return super().key(*what)

    def within(self, key: str, *, anchored: bool = False) -> "CallPlace":
        return CallPlace(key, self.call_id or "", self)


@dataclass
class Call:
    """One tool call of a recorded reply."""

    key: str
    id: str
    siblings: list["Call"]
    arguments: str | None = None
    """Set if an approver edited them."""
    started: bool = False
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    @contextlib.asynccontextmanager
    async def halting(self) -> AsyncIterator[None]:
        """Hold a halt back from the SDK, which would cancel the calls beside this one."""
        try:
            yield
        except Halt:
            self.settled.set()
            await asyncio.sleep(0)
            for sibling in self.siblings:
                if sibling.started:
                    await sibling.settled.wait()
            raise


@dataclass
class Scope:
    """One run of the SDK's runner: the top one, or that of an agent used as a tool."""

    replay: Replay
    name: str
    outer_call_id: str | None = None
    """The call under which the thread's transcript knows all that happens here."""
    config: RunConfig | None = None
    agent: str = ""
    replies: int = 0
    calls: dict[str, Call] = field(default_factory=dict)
    """Those of the latest reply."""
    saving: asyncio.Task[None] | None = None
    unused_reply: str | None = None
    """The key of the latest reply, if it is new and none of its calls can have started."""

    def __post_init__(self) -> None:
        self.place = Place(self.name, call_id=self.outer_call_id)

    def place_of(self, call: Call, part: str = "") -> CallPlace:
        return CallPlace(call.key + part, self.outer_call_id or call.id)


current_scope: ContextVar[Scope | None] = ContextVar("outlive_openai_scope", default=None)
"""None inside the application's tools and guardrails, which are recorded only as a whole."""

_current_call: ContextVar[tuple[Replay, Call] | None] = ContextVar("outlive_call", default=None)


@contextlib.contextmanager
def inside(scope: Scope | None, place: Place) -> Iterator[None]:
    token = current_scope.set(scope)
    try:
        with at(place):
            yield
    finally:
        current_scope.reset(token)


@contextlib.contextmanager
def calling(replay: Replay, call: Call) -> Iterator[None]:
    token = _current_call.set((replay, call))
    try:
        yield
    finally:
        _current_call.reset(token)


def require_scope() -> Scope:
    if (scope := current_scope.get()) is None:
        raise UsageError(
            "This is the copy of an agent that durable(...) wired, and only that can run it. "
            "Give Runner the original agent."
        )
    return scope


def current_watch() -> ContextWatch | None:
    if (found := _current_call.get()) is None:
        return None
    replay, call = found
    if not replay.kept.names or replay.attempt is not current_attempt():
        return None
    return Watch(replay.kept, f"{replay.attempt.key.hex()} {call.key}")
