"""The record of a piece of the application's code: its result, and its changes to the context."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from outlive import StepKind, adapter
from outlive_openai_agents.places import Call, Scope, inside

T = TypeVar("T")


class Noting(adapter.Noting[T]):
    def __init__(self, scope: Scope, key: str) -> None:
        super().__init__(scope.shared.context, key, [one.place.name for one in scope.and_outers()])
        self.owner: str | None = None
        """Names the object whose method this is, for as long as that object lives."""

    def must_run_again(self) -> bool | str:
        """Whether it did something that its record cannot bring back. If only to `owner`, that."""
        return False

    def dump(self, value: T) -> Any:
        stored = super().dump(value)
        return stored | ({"again": why} if (why := self.must_run_again()) else {})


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
