"""One model in a loop with its tools: the keys and places of its replies and of their calls."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from typing import Any, Generic, TypeVar

from outlive.base import background
from outlive.kernel.calls import Results, ToolCall
from outlive.kernel.context import Context, Noting
from outlive.kernel.conversing import History, Requested
from outlive.kernel.entries import Codec, Entry
from outlive.kernel.places import Place
from outlive.kernel.replay import Replay
from outlive.runs.model import StepKind
from outlive.usage.model import ModelUsage

M = TypeVar("M")
R = TypeVar("R")
T = TypeVar("T")


class Replies(Codec[R]):
    """One framework's replies of a model."""

    def calls(self, reply: R) -> Sequence[Requested]:
        raise NotImplementedError

    def usage(self, reply: R) -> ModelUsage:
        raise NotImplementedError


class Loop(Generic[R]):
    """Make one for the run's agent, and one with `Loop.inside` for each agent that code runs.

    A reply is matched with its record by position, and not by the model's input: instructions may
    read the clock, and the reply that was acted on is the truth either way.

    Args:
        replay: The attempt's.
        name: The agent's.
        replies: For the framework's replies.
        history: The thread, if this is the run's own agent.
        place: Around all of it. By default the root.
    """

    def __init__(
        self,
        replay: Replay,
        name: str,
        replies: Replies[R],
        history: History[Any] | None = None,
        *,
        place: Place | None = None,
    ) -> None:
        self.replay, self.name, self.place = replay, name, place or replay.root
        self._replies, self._history = replies, history
        self._count = 0
        self._offered: Collection[str] = ()
        self._entry: Entry | None = None
        """Of the reply that is being asked for."""
        self._saving: asyncio.Task[None] | None = None
        self._latest = ""
        self._calls: list[Requested] = []
        self._being_served: dict[str, asyncio.Event] = {}
        self._is_unused = False
        """The latest reply is new, and none of its calls has begun."""

    @classmethod
    def inside(cls, replay: Replay, name: str, replies: Replies[R], input: Any = None) -> "Loop[R]":
        """For an agent that a tool or a node runs. `input` tells it from those beside it."""
        here = replay.attempt.locate() or replay.root
        spot = replay.match(f"agent {name!r}", [name, input], lambda: here.key("agent"), here)
        return cls(replay, name, replies, place=spot.inside())

    # The model

    async def recorded(self, tools: Collection[str]) -> R | None:
        """The next reply, or None if the model is to be asked. `tools` are those on offer now."""
        if self._saving is not None:  # the framework has timed the request out, and asks again
            saving, self._saving = self._saving, None
            await background.outcome(saving)
        if self.place is self.replay.root:
            self.replay.context.begin_turn()
        entry = self.replay.entry(self._next_key(), StepKind.MODEL, self.name, place=self.place)
        self._entry, self._offered, self._is_unused = entry, tools, False
        if (found := await self.replay.turn.aio(entry)) is None:
            return None
        # Told that a tool is gone, a model would do by other means what that may have done.
        if gone := ", ".join(sorted(set(found.value["tools"]) - set(tools))):
            self.replay.attempt.diverged(f"a reply calls {gone}, which {self.name!r} no longer has")
        return self._take(entry, entry.load(self._replies, found._replace(value=found.value["it"])))

    @contextlib.asynccontextmanager
    async def asking(self, request: Sequence[M]) -> AsyncIterator[list[M]]:
        """Around a request to the model, whose error it records. It gives the messages to send."""
        assert self._entry is not None, "Call `recorded` first."
        history, messages = self._history, list(request)
        if history is not None:
            messages = await self.replay.briefed.aio(request, history.messages)
        try:
            yield messages
        except Exception as error:
            await self._entry.keep_error.aio(error)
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
        commit = entry.keep.aio(stored, usage=replies.usage(reply), also=also)
        self._saving = background.spawn(commit)
        await background.outcome(self._saving)
        self._is_unused = True
        return self._take(entry, reply)

    async def discard(self) -> None:
        """The framework has found the latest reply malformed, so a retry is to get another.

        It does nothing once a call of that reply has begun.
        """
        if self._is_unused and not self.replay.attempt.halted:
            key = _discarded(self._latest)
            await self.replay.attempt.record.aio(key, None, kind=StepKind.NOTE, name="discarded")

    def _next_key(self) -> str:
        key, attempt = f"{self.place.name}/{self._count}", self.replay.attempt
        while attempt.has_record(_discarded(key)):
            attempt.trail.enter(self.place)
            attempt.trail.meet(key)
            key += "+"
        return key

    def _take(self, entry: Entry, reply: R) -> R:
        self._latest, self._calls = entry.key, list(self._replies.calls(reply))
        self._count += 1
        return reply

    # Its tools

    async def call(
        self, id: str, run: Callable[[], Awaitable[T]], results: Results[T], *, nth: int = 0
    ) -> T:
        """The outcome of the latest reply's call with this id: the recorded one, or `run`'s.

        If the reply has that id more than once, `nth` says which is meant.
        """
        position = [n for n, call in enumerate(self._calls) if call.id == id][nth]
        name, self._is_unused = self._calls[position].name, False
        # The thread's transcript knows only the outermost call.
        call = ToolCall(f"{self._latest}/{position}", name, self.place.call_id or id, request=name)
        noting = _Noted(results, self.replay.context, call.key, self.place)

        async def watched() -> T:
            await self._after_recorded_calls(call.key)
            with noting.working():
                return await run()

        if self.replay.attempt.has_record(call.key):
            self._being_served[call.key] = asyncio.Event()
        try:
            with noting:
                return await self.replay.call(call, watched, noting, place=self.place)
        finally:
            self._being_served.pop(call.key, asyncio.Event()).set()

    async def _after_recorded_calls(self, key: str) -> None:
        """Or their changes to the context would be made over those of a call that starts now."""
        self._being_served.pop(key, asyncio.Event()).set()  # its recorded error is tried again
        if self.replay.attempt.number > 1 and self.replay.context.value is not None:
            await asyncio.sleep(0)  # for those that were started with it
            for served in list(self._being_served.values()):
                await served.wait()


class _Noted(Noting[T], Results[T]):
    """A tool's result, with what the tool changed in the context."""

    def __init__(self, results: Results[T], context: Context, key: str, place: Place) -> None:
        super().__init__(context, key, [each.name for each in place.and_outers()])
        self._results = results

    def encode(self, value: T) -> Any:
        return self._results.dump(value)

    def decode(self, stored: Any) -> T:
        return self._results.load(stored)

    def stands(self, value: T) -> bool:
        return self._results.stands(value)

    def refusal(self, text: str) -> T:
        return self._results.refusal(text)

    def amended(self, result: T, text: str, about: str) -> T:
        return self._results.amended(result, text, about)

    def is_failure(self, result: T) -> bool:
        return self._results.is_failure(result)


def _discarded(key: str) -> str:
    return f"{key} discarded"
