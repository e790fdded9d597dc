"""Where the framework stands in a run: in which run of an agent, and in which loop of a client."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from agent_framework import FunctionTool, Message, ResponseStream

from outlive.adapter import (
    Place,
    Replay,
    Spot,
    ToolPolicies,
    at,
    current_attempt,
    current_place,
    digest,
)
from outlive_agent_framework.run_history import RunHistory
from outlive_agent_framework.wiring import Names

T = TypeVar("T")


@dataclass
class Recording:
    """What all the agents and clients of one attempt have in common."""

    replay: Replay
    policies: ToolPolicies
    names: Names | None = None
    history: RunHistory | None = None
    limited: dict[int, tuple[FunctionTool, FunctionTool]] = field(default_factory=dict)
    """By its id, each tool that counts its calls, and the copy that counts this run's."""
    failed: dict[tuple[Place, bytes, str], Spot] = field(default_factory=dict)
    """What raised after it had called tools, by where and how it was asked for."""
    malformed: str | None = None
    """The key of the run's own latest reply, if that is new and calls an unknown tool."""
    latest_said: str | None = None
    """The key of the record from which readers had the latest new calls."""

    @property
    def here(self) -> Place:
        return current_place.get() or self.replay.root


class Scope:
    """Something that code may start at any time: an agent's run, a client's loop, a request.

    Make it where it is asked for, and `open` it when it starts.
    """

    place: Place

    def __init__(self, recording: Recording, label: str, messages: Sequence[Message]) -> None:
        self.recording, self.replay = recording, recording.replay
        self.attempt = recording.replay.attempt
        self.outer = _scope.get()
        self.has_calls = False
        self._replies = 0
        self.latest_reply = ""
        """The key of the latest reply here."""
        self._label = label
        said = messages[-1].text if messages else ""
        self._asked = recording.here, digest(label), digest(said).hex()

    @property
    def parent(self) -> "Scope | None":
        """The scope that asked for this one itself, not through a tool, a step or a provider."""
        return self.outer if self.outer and self.outer.place is self._asked[0] else None

    async def open(self) -> None:
        """Started afresh, a model would not know what its tools did before. So a retry goes on."""
        here, request, hint = self._asked
        if (spot := self.recording.failed.pop(self._asked, None)) is None:
            next_key = functools.partial(here.key, self._label)
            spot = await self.replay.match_hinted.aio(self._label, request, hint, next_key, here)
        self._spot: Spot = spot
        self.place = self._spot.inside()

    def take_reply(self) -> str:
        """The key of the next reply here. One that was discarded is passed over."""
        key, self._replies = f"{self.place.name}/{self._replies}", self._replies + 1
        while self.attempt.has_record(discarded(key)):
            self.attempt.trail.enter(self.place)
            self.attempt.trail.meet(key)
            key += "+"
        self.latest_reply = key
        return key

    @property
    def turn(self) -> str:
        """Names the time until the next reply is asked for. It is that reply's first key."""
        return f"{self.place.name}/{self._replies}"

    def note_call(self) -> None:
        self.has_calls = True
        if self.outer is not None:
            self.outer.note_call()

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        token = _scope.set(self)
        try:
            with at(self.place):
                yield
        except (Exception, asyncio.CancelledError) as error:  # a timeout is retried too
            if self.has_calls and not isinstance(error, StopAsyncIteration):
                self.recording.failed[self._asked] = self._spot
            raise
        finally:
            _scope.reset(token)

    async def pulled(self, stream: ResponseStream[T, Any]) -> AsyncIterator[T]:
        """A stream's work is done in its reader's context, so each pull enters this scope."""
        async with stream:
            while True:
                try:
                    with self.inside():
                        update = await anext(stream)
                except StopAsyncIteration:
                    return
                yield update


def discarded(reply: str) -> str:
    """The key of the note that says that a retry is to get another reply."""
    return f"{reply} discarded"


_recording: ContextVar[Recording | None] = ContextVar("outlive_af_recording", default=None)
_scope: ContextVar[Scope | None] = ContextVar("outlive_af_scope", default=None)


PROVIDER = "context of "
"""How the id begins under which a context provider cites, as if it were a call of a tool."""


def outside_providers(place: Place) -> Place:
    """A model that a context provider asks may be shown its agent's history, and not its own."""
    for one in place.and_outers():
        if one.own_call is not None:
            if one.outer is None or not one.own_call.startswith(PROVIDER):
                break
            place = one.outer
    return place


@contextlib.contextmanager
def recording(
    replay: Replay,
    policies: ToolPolicies,
    names: Names | None = None,
    history: RunHistory | None = None,
) -> Iterator[Recording]:
    """Each agent and chat client that runs in here is recorded, under the current place."""
    made = Recording(replay, policies, names, history)
    token, outermost = _recording.set(made), _scope.set(None)
    try:
        yield made
    finally:
        _scope.reset(outermost)
        _recording.reset(token)


def current() -> Recording | None:
    """None outside a durable run of this framework, and in another run that such a one started."""
    found = _recording.get()
    return found if found and found.replay.attempt is current_attempt() else None


def scope_here(recording: Recording) -> Scope | None:
    """The scope whose own place is the current one."""
    found = _scope.get()
    return found if found and found.place is recording.here else None
