"""The record of a piece of the application's code: its result, and its changes to the context."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self, TypeVar

from outlive import StepKind, UnreadableValue
from outlive.adapter import Codec, values
from outlive_openai_agents.context import Work, current_work
from outlive_openai_agents.places import Call, Scope, inside

T = TypeVar("T")


class Noting(Codec[T]):
    """For one record. Enter it around the kernel's call, and `working` around the code itself."""

    def __init__(self, scope: Scope, key: str) -> None:
        self._context, self._key = scope.shared.context, key
        self._around = [each.place.name for each in scope.and_outers()]
        self.work: Work | None = None
        self.stored: dict[str, Any] = {}
        self.is_replayed = False
        self.owner: str | None = None
        """Names the object whose method this is, for as long as that object lives."""

    def encode(self, value: T) -> Any:
        return values.capture(value)

    def decode(self, stored: Any) -> T:
        return values.restore(stored)  # type: ignore[no-any-return]

    def must_run_again(self) -> bool | str:
        """Whether it did something that its record cannot bring back. If only to `owner`, that."""
        return False

    def dump(self, value: T) -> Any:
        changes = self.work.changes() if self.work else {}
        again = {"again": why} if (why := self.must_run_again()) else {}
        return {"result": self.encode(value), **changes, **again}

    def load(self, stored: Any) -> T:
        self.stored, self.is_replayed = stored, True
        return self.decode(stored["result"])

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        context = self._context
        self.work = context.unfinished[self._key] = Work(context, self._key, self._around)
        token = current_work.set(self.work)
        try:
            yield
        finally:
            current_work.reset(token)
        context.release(self.work)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            return
        unfinished = self._context.unfinished
        for key, work in tuple(unfinished.items()):
            if self._key == key or self._key in work.around:
                del unfinished[key]
        try:
            self._context.restore(self.stored)
        except UnreadableValue as unreadable:
            self._context.attempt.stop(unreadable)


async def noted(
    scope: Scope,
    key: str,
    name: str,
    work: Callable[[], Awaitable[T]],
    noting: Noting[T] | None = None,
    *,
    call: Call | None = None,
    errors: bool = False,
) -> T:
    """What `work` gave the first time. It is part of a `call`, or else of the scope's turn."""
    replay, noting = scope.replay, noting or Noting(scope, key)
    around = call.place if call else scope.turn
    entry = replay.entry(key, StepKind.NOTE, name, request=name, place=around)
    inner = around.within(key, anchored=call is not None)

    async def run() -> T:
        with noting.working(), inside(None, inner):
            return await work()

    with noting:
        async with replay.busy(inner):
            about: dict[str, Any] = {"place": inner, "errors": errors, "beside_pauses": True}
            result: T = await entry.perform.aio(run, noting, **about)
            if noting.stored.get("again", False) not in (False, noting.owner):
                inner.repeats = True
                result = await run()
                if inner.halted:
                    await replay.finish.aio(inner)
                replay.pass_over(inner)  # it may leave out its effects while it is `replaying`
    return result
