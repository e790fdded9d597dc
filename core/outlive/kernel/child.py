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
    """From `current_run().start`. It is good for one attempt: a replay makes it anew."""

    def __init__(self, attempt: Attempt, id: str, key: bytes, name: str | None, agent: str) -> None:
        self._attempt, self._key = attempt, key
        self.id = id
        self.name = name
        self.agent = agent

    def __repr__(self) -> str:
        return f"<Child {self.name or self.id} of {self.agent}>"

    @operation
    def result(self, *, timeout: timedelta | float | None = None) -> Flow[Any]:
        """Its output, once it has completed. The run parks while the child waits.

        Raises what the child raised, or `RunNotCompleted` if it ended otherwise. After `timeout`,
        which holds while the run is parked, it raises `RunTimeout` and the child goes on.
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
            return (yield from self._next_to_end())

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
