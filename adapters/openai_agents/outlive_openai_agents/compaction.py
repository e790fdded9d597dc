"""The SDK's compaction over an `OutliveSession`, which must neither delete it nor lose items."""

import inspect
from collections.abc import Callable, Sequence

from agents import OpenAIResponsesCompactionSession

from outlive.adapter import Flow, Store, Transcript, flow


def steps_under_way() -> list[str]:
    """The functions of a compaction that the caller is inside, the innermost first.

    It clears a session with the very call that an application deletes one with, and through any
    wrappers in between, so only the stack tells the two apart.
    """
    found, frame = [], inspect.currentframe()
    while frame is not None:
        is_sdks = frame.f_globals.get("__name__") == OpenAIResponsesCompactionSession.__module__
        if is_sdks or frame.f_code.co_name == "run_compaction":  # as any such session calls it
            found.append(frame.f_code.co_name)
        frame = frame.f_back
    return [name for name in found if name != "clear_session"]


def is_replacing(steps: Sequence[str]) -> bool:
    """Whether the summary comes next. After a failure it is all of the old history instead."""
    return any("replace" in name for name in steps[:1])


class Compactable(Transcript):
    """`replace` leaves what the session's limit has hidden from the summary."""

    def __init__(
        self,
        store: Store,
        framework: str,
        name: str,
        user: str | None,
        limit: Callable[[], int | None],
    ) -> None:
        super().__init__(store, framework, name, user)
        self._limit = limit
        self._left = 0
        """The newest seq that it has left. The SDK's next summary may begin with its last."""

    @flow.operation
    def replace(self, batch: Sequence[object]) -> Flow[None]:
        if (limit := self._limit()) is None and not self._left:
            return (yield from super().replace.flow(batch))
        tail = yield from self.tail.flow(limit)
        start = sum(seq <= self._left for seq, _ in tail.rows)
        if not tail.complete and not start and tail.rows:
            self._left = tail.rows[0][0] - 1
        if not (yield from self.replace_tail.flow(tail, start, batch)):
            yield from self.append.flow(batch)
        return None

    @flow.operation
    def clear(self) -> Flow[None]:
        return super().replace.flow([])
