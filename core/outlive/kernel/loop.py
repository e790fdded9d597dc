"""One model in a loop with its tools: its replies, each committed before anything acts on it."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Collection, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from outlive import values
from outlive.base import background, flow
from outlive.base.names import digest
from outlive.errors import UnstorableValue
from outlive.history.messages import Items, Message
from outlive.kernel.attempt import digest_of
from outlive.kernel.entries import Codec, Entry
from outlive.kernel.places import Place
from outlive.kernel.replay import Replay
from outlive.kernel.reply_calls import Calls, parts_of
from outlive.kernel.run_history import History, Requested
from outlive.kernel.trail import Spot
from outlive.runs.model import Halt, StepKind
from outlive.streams.voice import Said, Speech
from outlive.usage.model import ModelUsage

M = TypeVar("M")
R = TypeVar("R")


class Replies(Codec[R]):
    """One framework's replies of a model."""

    def calls(self, reply: R) -> Sequence[Requested]:
        raise NotImplementedError

    def usage(self, reply: R) -> ModelUsage:
        raise NotImplementedError

    def said(self, reply: R) -> Sequence[Message]:
        """What `Items.read` will give for it, once it is in the history."""
        return ()


class _Failed(NamedTuple):
    """An inner agent that has raised, or has been timed out."""

    loop: "Loop[Any]"
    spot: Spot
    error: BaseException
    retries: Sequence[object]
    """The requests that go on in its place."""


class Loop(Calls, Generic[R]):
    """Make one for the run's agent, and one with its `inside` for each agent that code runs.

    A reply is matched with its record by position, and not by the model's input: instructions may
    read the clock, and the reply that was acted on is the truth either way.

    Args:
        replay: The attempt's.
        name: The agent's.
        replies: For the framework's replies.
        history: The thread, if this is the run's own agent.
        place: Around all of it. By default the root.
        items: For its requests, if it has no `history`.
    """

    def __init__(
        self,
        replay: Replay,
        name: str,
        replies: Replies[R],
        history: History[Any] | None = None,
        *,
        place: Place | None = None,
        items: Items[Any] | None = None,
    ) -> None:
        super().__init__(replay, place or replay.root)
        self.name = name
        self._replies, self._history = replies, history
        self._items: Items[Any] = items or (history.messages if history else Items())
        self.is_shown = history is not None
        """Whether its replies are for those who read the run's events."""
        self.speech: Speech[Any] | None = None
        """Of the latest request. Inside `asking`, if it `is_live`, `add` the text as it comes."""
        self._count = 0
        self._offered: Collection[str] = ()
        self._entry: Entry | None = None
        """Of the reply that is being asked for."""
        self._saving: asyncio.Task[None] | None = None
        self._new: str | None = None
        """The key of the latest reply, if this attempt has asked for it."""
        self._failed: list[_Failed] = []

    @property
    def reply_key(self) -> str:
        """Of the latest reply's record, for `Said(retracts=)`."""
        return self._reply

    @contextlib.asynccontextmanager
    async def inside(
        self, name: str, input: Any = None, *, context: Any = None, traits: Any = None
    ) -> AsyncIterator["Loop[R]"]:
        """Around an agent that a tool or a hook runs.

        A record is its own only if that has its name and its `input`. Its `context` and `traits`
        may hold what varies, so they only tell apart agents that are otherwise equal.
        """
        replay, label = self.replay, f"agent {name!r}"
        here, request = replay.attempt.locate() or replay.root, digest_of([name, input])

        def hint() -> str:
            # The run's own context is the same for all, and is as far as their siblings have got.
            own = None if context is replay.context.value else context
            return digest(_outline(own), _outline(traits)).hex()[:16]

        asked = here.name, request, hint()
        # Started afresh, a model would not know what its tools have sent. So a retry goes on.
        again = next((one for one in self._failed if asked in one.retries), None)
        if again is None:
            key = functools.partial(here.key, "agent")
            spot = await replay.match_hinted.aio(label, request, asked[2], key, here)
        else:
            self._failed.remove(again)
            spot = again.spot
        inner = Loop(replay, name, self._replies, place=spot.inside(), items=self._items)
        inner._contexts, inner._context = self._contexts, self._context_of(context)
        try:
            yield inner
        except (Exception, asyncio.CancelledError) as error:
            has_sent = any(mark.sent for mark in replay.attempt.trail.under(inner.place.id))
            if isinstance(error, asyncio.CancelledError):  # a send may be on its way to its mark
                has_sent |= inner.place.met_effect or inner.place.met_run
            retries = [asked, (here.name, request, hint())] if has_sent else []
            self._failed.append(_Failed(inner, spot, error, retries))
            raise

    async def recorded(self, tools: Collection[str], said: Sequence[Any] | None = None) -> R | None:
        """The next reply, or None if the model is to be asked. `tools` are those on offer now.

        If the run cannot afford to ask, `said`, its own messages so far, goes to the thread.
        """
        self.park()
        if self._saving is not None:  # the framework has timed the request out, and asks again
            saving, self._saving = self._saving, None
            await background.outcome(saving)
        if self.place is self.replay.root:
            self.replay.context.begin_turn()
        entry = self.replay.entry(self._next_key(), StepKind.MODEL, self.name, place=self.place)
        self._entry, self._offered, self._new = entry, tools, None
        try:
            found = await self.replay.turn.aio(entry)
        except Halt:
            attempt, history = self.replay.attempt, self._history
            is_latest = self.replay.is_out_of_bounds and not attempt.trail.is_replaying(None)
            if said and history is not None and is_latest:
                await flow.arun(attempt.store.write(history.saving(said)))
            raise
        if found is None:
            await self._note_left_out()
            return None
        # Told that a tool is gone, a model would do by other means what that may have done.
        if gone := ", ".join(sorted(set(found.value["tools"]) - set(tools))):
            self.replay.attempt.diverged(f"a reply calls {gone}, which {self.name!r} no longer has")
        return self._take(entry, entry.load(self._replies, found._replace(value=found.value["it"])))

    @contextlib.asynccontextmanager
    async def asking(
        self, request: Sequence[M], said: Sequence[M] | None = None
    ) -> AsyncIterator[list[M]]:
        """Around a request to the model. It gives the messages to send.

        An error is recorded, and `said`, the run's own messages so far, then goes to the thread.
        """
        assert self._entry is not None, "Call `recorded` first."
        if self.speech is not None:
            self.speech.end()
        about: dict[str, Any] = {"agent": self.name, "shown": self.is_shown, "place": self.place}
        speech = self.speech = await self.replay.speech.aio(request, self._items, **about)
        history, messages = self._history, speech.request
        if history is not None:
            messages = await self.replay.briefed.aio(messages, history.messages)
        try:
            with self.replay.in_flight():
                yield messages
        except asyncio.CancelledError:
            speech.end()
            raise
        except Exception as error:
            speech.end()
            await self._entry.keep_error.aio(error)
            if history is not None and said is not None:
                await history.save(said)
            raise

    async def keep(self, reply: R, said: Sequence[Any] | None = None) -> R:
        """Commit a new reply, before anything acts on it.

        `said` is the run's own messages, this reply last. They go to the thread in the same
        transaction, so that the next run finds the calls if this one never ends.
        """
        entry, history, replies = self._entry, self._history, self._replies
        assert entry is not None, "Call `recorded` first."
        called = {call.name for call in replies.calls(reply)}
        stored = {"it": replies.dump(reply), "tools": sorted(called & set(self._offered))}
        also = None if history is None or said is None else history.saving(said)
        spoken = self.speech.said(replies.said(reply)) if self.speech else None

        async def commit() -> None:
            # It is paid for, so the attempt waits for this although a sibling's failure ends it.
            with self.replay.attempt.halts.effect_in_flight():
                await entry.keep.aio(stored, usage=replies.usage(reply), also=also, said=spoken)

        self._saving = background.spawn(commit())
        await background.outcome(self._saving)
        self._new = entry.key
        return self._take(entry, reply)

    async def discard(self, error: Exception | None = None) -> None:
        """The framework has found the latest reply malformed, so a retry is to get another.

        It does nothing once a call of that reply has begun. If `error` came from an agent
        inside this one, the reply is that agent's.
        """
        loop = next((failed.loop for failed in self._failed if failed.error is error), self)
        if loop._new is not None and not (loop._has_begun or self.replay.attempt.halted):
            key, said = _discarded(loop._new), Said(retracts=loop._new)
            about: dict[str, Any] = {"kind": StepKind.NOTE, "name": "discarded", "said": said}
            await self.replay.attempt.record.aio(key, None, **about)

    def _next_key(self) -> str:
        key, attempt = f"{self.place.name}/{self._count}", self.replay.attempt
        while attempt.has_record(_discarded(key)):
            attempt.trail.enter(self.place)
            attempt.trail.meet(key)
            key += "+"
        return key

    def _take(self, entry: Entry, reply: R) -> R:
        self._expect(entry.key, self._replies.calls(reply))
        self._count += 1
        return reply


def _discarded(key: str) -> str:
    return f"{key} discarded"


def _outline(value: Any, depth: int = 3) -> str:
    """As much of it as can be stored, without the clients and connections beside that."""
    try:
        return values.canonical(values.capture(value))
    except UnstorableValue:
        return repr([_outline(part, depth - 1) for part in parts_of(value) if depth])
