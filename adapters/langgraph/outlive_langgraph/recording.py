"""The kinds of record that tasks, subgraphs, tools and chains have in common."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from langgraph.errors import GraphBubbleUp

from outlive import StepKind
from outlive.adapter import Attempt, Codec, Entry, Flow, Place, Replay, Spot, flow


class GraphEntry(Entry):
    @flow.operation
    def keep_error(self, error: Exception) -> Flow[None]:
        """LangGraph steers by raising these, and they are no failures."""
        if not isinstance(error, GraphBubbleUp):
            yield from super().keep_error.flow(error)


def keep_number(replay: Replay, spot: Spot, inside: Place) -> Flow[None]:
    """Before LangGraph stores anything under this number, or another input could be given it."""
    if not replay.attempt.has_record(key := f"start of {spot.key}"):
        yield from replay.entry(key, StepKind.NOTE, spot.label, place=inside).keep.flow(None)


class Unkept(Codec[Any]):
    def stands(self, value: Any) -> bool:
        return False


class Fallible(GraphEntry):
    """For work that is done again on a replay, unless it raised: its caller may have paid since."""

    def __init__(self, attempt: Attempt, around: Place, inside: str, name: str) -> None:
        spot = attempt.trail.at(around, f"error of {inside}", repr(name))
        super().__init__(attempt, spot, StepKind.STEP, name, inside=inside)
        self._began = time.monotonic()

    @flow.operation
    def recall(self) -> Flow[Any]:
        yield from super().recall.flow()
        if self.replaces:
            yield from self.forget_error()
        return None

    def around(self, work: Callable[[], Any], place: Place) -> Flow[Any]:
        return self.perform.flow(
            work, Unkept(), place=place, cancellations=True, beside_pauses=True
        )

    def failed(self, error: Exception | asyncio.CancelledError) -> Flow[None]:
        """For work that is no single call, and so cannot be given to `around`."""
        if isinstance(error, asyncio.CancelledError):
            return self.keep_cancellation(error, self._began)
        return self.keep_error.flow(error)
