"""A thread as one run reads and writes it, for a framework whose history is a list of messages."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from outlive import values
from outlive.base import flow
from outlive.base.names import digest
from outlive.db import Store, Tx
from outlive.history.messages import Items
from outlive.history.transcripts import Transcript
from outlive.kernel.attempt import Attempt
from outlive.kernel.effects.telling import call_outcomes
from outlive.kernel.entries import Codec
from outlive.kernel.leftovers import Unfinished, split_unstored, unfinished_before
from outlive.kernel.replay import Replay
from outlive.runs.model import Run, StepKind
from outlive.runs.tables import run_key

M = TypeVar("M")

_START = "history"
"""In a run's record, once its input is in the thread: what the thread held before."""


class Requested(NamedTuple):
    """A call of a tool, as a model asked for it."""

    id: str
    name: str


class Messages(Items[M], Codec[M]):
    """One framework's messages. `dump` and `load` take one at a time."""

    def calls(self, message: M) -> Sequence[Requested]:
        """The calls in it whose results the application must give."""
        raise NotImplementedError

    def answers(self, message: M) -> Collection[str]:
        """The ids of the calls whose results it holds."""
        raise NotImplementedError

    def closing(self, told: Sequence[tuple[Requested, str]]) -> Sequence[M]:
        """Messages that give each of these calls its text as a result."""
        raise NotImplementedError

    def of_input(self, input: Any) -> Sequence[M]:
        """A run's input, as `Durable._prepare_input` returned it."""
        return [self.message(input)]


class History(Generic[M]):
    """Make it with `await History.open(...)`. It never changes what another writer has added."""

    def __init__(self, attempt: Attempt, framework: str, messages: Messages[M]) -> None:
        self.messages = messages
        self.earlier: list[M] = []
        """The thread as it was when the run began, with what earlier runs left open closed."""
        self._attempt = attempt
        self._transcript = Transcript(attempt.store, framework, attempt.thread, attempt.user)
        self._start: dict[str, Any] = {}
        self._own: list[bytes] = []
        """The run's own messages that the thread holds."""

    @classmethod
    async def open(cls, replay: Replay, framework: str, messages: Messages[M]) -> "History[M]":
        """On a run's first attempt, this also puts its input in the thread."""
        history = cls(replay.attempt, framework, messages)
        await history._read(replay)
        return history

    async def _read(self, replay: Replay) -> None:
        attempt, messages = self._attempt, self.messages
        thread = await self._transcript.tail.aio(None)
        seqs = [seq for seq, _ in thread.rows]
        if (found := attempt.recorded(_START)) is None:
            self.earlier = [messages.load(value) for value in thread.values]
            added = await self._missing()
            self.earlier += added
            start = {"seq": max(seqs, default=0), "count": len(seqs)}
            self._start = start | {"closing": [messages.dump(message) for message in added]}
            await self._begin()
            return
        start = self._start = found.value
        count = sum(seq <= start["seq"] for seq in seqs)
        if count != start["count"]:
            replay.left_path("its thread's history was rewritten after it began")
        self.earlier = [messages.load(v) for v in (*thread.values[:count], *start["closing"])]
        named = dict(await self._transcript.named.aio(start["seq"]))
        # Where someone has removed one, the gap differs from any message, and so is filled again.
        refs = [self._ref(n) for n in range(max(seqs, default=0) - start["seq"])]
        while refs and refs[-1] not in named:
            refs.pop()
        self._own = [values.dumps(named[ref]) if ref in named else b"" for ref in refs]

    async def _begin(self) -> None:
        close = self._transcript.appending(self._start["closing"])
        say = self.saving(self.messages.of_input(self._attempt.input))

        def write(tx: Tx) -> None:
            close(tx)
            say(tx)

        about: dict[str, Any] = {"kind": StepKind.NOTE, "name": _START, "also": write}
        await self._attempt.record.aio(_START, self._start, **about)

    async def _missing(self) -> list[M]:
        """Results for the open calls, then the messages of runs that never got to store theirs."""
        attempt, messages, calls = self._attempt, self.messages, self._open_calls()
        begun, unstored = await split_unstored(await unfinished_before(attempt), _has_stored)
        ids, runs = [call.id for call in calls], [run.id for run in begun]
        seen = Counter(call.id for one in self.earlier for call in messages.calls(one) if calls)
        reused = {id for id, count in Counter(ids).items() if seen[id] > count}
        told = await call_outcomes(attempt.store, attempt.caller, ids, runs, reused=reused)
        closing = messages.closing([(call, told[call.id].text) for call in calls]) if calls else ()
        return [*closing, *(one for run in unstored for one in messages.of_input(run.input))]

    def _open_calls(self) -> list[Requested]:
        """Those at the thread's end. A result for an older one would be out of place."""
        answered: set[str] = set()
        found: list[Requested] = []
        for message in reversed(self.earlier):
            calls, answers = self.messages.calls(message), self.messages.answers(message)
            if not (calls or answers):
                break
            answered.update(answers)
            found[:0] = (call for call in calls if call.id not in answered)
            answered.update(call.id for call in calls)
        return found

    def saving(self, said: Sequence[M]) -> Callable[[Tx], None]:
        """For `also=`: makes `said` the run's own part of the thread, from its input on."""
        stored = [self.messages.dump(message) for message in said]
        before, self._own = self._own, [values.dumps(value, "A message") for value in stored]
        pairs = enumerate(zip(before, self._own, strict=False))
        same = next((n for n, (old, new) in pairs if old != new), min(len(before), len(stored)))
        gone = [self._ref(n) for n in range(same, len(before))]
        new = {self._ref(n): stored[n] for n in range(same, len(stored))}
        return self._transcript.exchanging(gone, new)

    async def save(self, said: Sequence[M]) -> None:
        """For a run that is failing. One that has yet to catch up with its record knows less."""
        attempt = self._attempt
        if said and not (attempt.halted or attempt.trail.is_replaying(None)):
            await flow.arun(attempt.store.write(self.saving(said)))

    def _ref(self, position: int) -> bytes:
        return _name(self._attempt.key, position)


async def messages_of(
    store: Store, framework: str, run: Run, messages: Messages[M]
) -> tuple[list[M], list[M]]:
    """For `_load_output`: the thread before this run, and the run's own part, as they are now."""
    transcript = Transcript(Store(store.database, run.tenant), framework, run.thread, run.user)
    rows, key = await transcript.named.aio(0), run_key(run.tenant, run.id)
    names = {_name(key, position) for position in range(len(rows))}
    own = [n for n, (name, _) in enumerate(rows) if name in names]
    earlier = [messages.load(value) for _, value in rows[: min(own, default=0)]]
    return earlier, [messages.load(rows[n][1]) for n in own]


def _name(run: bytes, position: int) -> bytes:
    return digest("said", run.hex(), position)


def _has_stored(run: Unfinished) -> bool:
    return (StepKind.NOTE, _START) in run.journal
