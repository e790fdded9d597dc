"""Children as their parent's code sees them. `child_records.py` has the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Protocol, Self, runtime_checkable

from outlive.base import flow
from outlive.base.flow import Flow, operation
from outlive.base.names import digest
from outlive.db.records import seconds
from outlive.errors import UsageError
from outlive.kernel.addressing import Queueing
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.entries import Codec, Entry
from outlive.runs.model import Run, StepKind


class Child(ABC):
    """A run that another has started, from `current_run().start`. A replay makes this object anew.

    Pass what a child needs as its input or `data=`. It sees your context variables only if its
    parent's process executes it, and never those of the parent's framework.

    **Who executes it.** A live worker that serves its agent does. If that worker has the parent
    too, the parent lends its slot, so `concurrency=1` finishes a tree. Without a worker, the
    parent's process executes 16 children at a time while it waits for any, so a child that nobody
    waits for needs a worker. A child that is awaited with `run` starts in the parent's process.

    **While it waits** for a person, an event or a time, its parent is `waiting` with the reason
    `child`, and holds no process. The parent's `waits` include the child's. Answer them, and a
    worker or `resume` on the parent continues both.

    - In a worker, a parent also ends its attempt when its children are merely slow: after half a
      second, or longer if its record is long. A caller of `run` goes on waiting instead.
    - It first lets its other tasks go on for as long as they are in steps, tools or effects, with
      pauses of at most half a second and a minute for each.
    - `asyncio.gather` and `asyncio.as_completed` replay as they do over steps, but asyncio's timers
      end with the attempt, so use `timeout=`.
    - A parent replays each time that it is woken, so a thousand children that each wait days cost a
      thousand replays. Split such a fan-out over two levels.
    - Inside an effect's body, a child that waits raises `UsageError`. Under `strict=True`, list a
      tool that only runs children in `read_only`.

    **If the parent fails**, its children go on, since a retry will want them. Cancel the parent to
    stop them. If a child's error failed the parent, retrying the parent continues that child too,
    unless its work may have been done another way:

    - since the child began, the parent or another run that it has set going has sent something;
    - or such a run, or a handler that was told of the failure, has sent something or may yet;
    - or a run that the child had enqueued with a delay has begun to;
    - or the child has signalled while it handled its error, and either has `retries=`.

    A plain fan-out does not count: siblings of the same agent that do not ask, wait for an event or
    look up other runs, and one effect that the parent sends for each of their results. Beside
    a child that is awaited with `run`, such runs of any agent do not count if they are awaited too
    or enqueued without a delay, and the parent's own sends count as they do for a failed step.

    If it leaves the child failed, the parent fails again and says why. Retry the child and then the
    parent, or give the child `retries=` of its own.

    If a child's replay raises before it has come to what it had sent, as in an outage, the parent
    gets `ReplayDiverged` from that error, and does not take the work for undone. A retry goes on.

    If a tool fails or is interrupted, its model is told what the tool's children have sent, and
    which are still open.
    """

    def __init__(self, attempt: Attempt, id: str, key: bytes, name: str | None, agent: str) -> None:
        self._attempt, self._key = attempt, key
        self.id = id
        """Its run id."""
        self.name = name
        self.agent = agent

    def __repr__(self) -> str:
        return f"<Child {self.name or self.id} of {self.agent}>"

    @operation
    def result(self, *, timeout: timedelta | float | None = None) -> Flow[Any]:
        """Wait for a job's return value, or for the framework's result as `resume` gives it.

        Raises what the child raised, or `RunNotCompleted` if it was cancelled or stopped. After
        `timeout`, which also runs while the parent holds no process, it raises `RunTimeout` and the
        child goes on.
        """
        return self._checked()._result(None if timeout is None else seconds(timeout, "timeout"))

    @operation
    def wait(self, *, timeout: timedelta | float | None = None) -> Flow[Run]:
        """Like `result`, but returns the ended `Run`, however it ended."""
        return self._checked()._wait(None if timeout is None else seconds(timeout, "timeout"))

    @operation
    def cancel(self) -> Flow[None]:
        """Stop it, and its own children, unless it has ended."""
        return self._checked()._cancel()

    def _checked(self) -> Self:
        if current_attempt() is not self._attempt:
            raise UsageError(
                f"{self!r} belongs to another attempt. To wait for it elsewhere in the run, keep "
                "its id and await its agent's resume(id)."
            )
        return self

    @abstractmethod
    def _result(self, timeout: float | None) -> Flow[Any]: ...

    @abstractmethod
    def _wait(self, timeout: float | None) -> Flow[Run]: ...

    @abstractmethod
    def _cancel(self) -> Flow[None]: ...

    @abstractmethod
    def _watch(self, children: Iterable["Child"]) -> Flow[Callable[[], Flow[str]]]:
        """A function that gives the key of the next of these to end."""


@runtime_checkable
class Startable(Protocol):
    """What `durable(...)` or `@ledger.job` returns."""

    def _start_child(
        self, input: Any, name: str | None, detached: bool, to: Queueing
    ) -> Flow[Child]: ...


def recorded(entry: Entry, work: Flow[Any], codec: Codec[Any]) -> Flow[Any]:
    """What a call on children gave before, or else what it gives now."""
    with entry.attempt.children.doing("wait"):
        perform = yield from flow.as_function(work)
        return (
            yield from entry.perform.flow(perform, codec, cancellations=True, beside_pauses=True)
        )


class Completions:
    """Children as they end, for `for` or `async for`. A replay gets them in the same order."""

    def __init__(self, attempt: Attempt, children: Iterable[Child]) -> None:
        given = list(children)
        if not all(isinstance(child, Child) for child in given):
            raise UsageError("as_completed takes what current_run().start returns.")
        self._attempt, self._left = attempt, {one._checked()._key.hex(): one for one in given}
        self._place = attempt.require_place("Waiting for children")
        self._key = self._place.key("as completed", digest(*sorted(self._left)).hex())
        self._next_to_end: Callable[[], Flow[str]] | None = None

    def _next(self) -> Flow[Child | None]:
        attempt, left, label = self._attempt, self._left, "the next child to end"
        if not left:
            return None

        def work() -> Flow[str]:
            if self._next_to_end is None:
                self._next_to_end = yield from next(iter(left.values()))._watch(left.values())
            entry._tells_of(bytes.fromhex(key := (yield from self._next_to_end())))
            return key

        spot = attempt.trail.at(self._place, f"{self._key} {len(left)}", label)
        entry = Entry(attempt, spot, StepKind.STEP, label)
        return left.pop((yield from recorded(entry, work(), Codec())))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Child:
        if (child := flow.run(self._next())) is None:
            raise StopIteration
        return child

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Child:
        if (child := await flow.arun(self._next())) is None:
            raise StopAsyncIteration
        return child


class AsCompleted:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def __call__(self, children: Iterable[Child]) -> Completions:
        return Completions(self._attempt, children)

    @property
    def aio(self) -> Self:
        return self
