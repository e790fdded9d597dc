"""Showing the stored plan to a model that takes up an interrupted run, and what was undone.

Some providers bind a reply's thinking to all that came before it. So the briefing is a message of
its own, after those that the model has seen, and stays there in every later request of the run.
"""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from outlive.base.flow import Flow
from outlive.base.names import digest
from outlive.history.messages import Items
from outlive.kernel.attempt import Attempt
from outlive.kernel.effects.telling import undone_lately
from outlive.kernel.planning import Planner
from outlive.runs.model import StepKind

T = TypeVar("T")


class Briefings:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._given: list[dict[str, Any]] = []
        self._has_looked = attempt.number == 1 and not attempt.undone_before
        self._text: str | None = None
        for number in itertools.count():
            if (found := attempt.recorded(f"briefing {number}")) is None:
                break
            self._given.append(found.value)

    def added(self, request: Sequence[T], items: Items[T]) -> Flow[list[T]]:
        if not self._has_looked:
            self._text, self._has_looked = (yield from self._news()), True
        if not request or not (self._text or self._given):
            return list(request)
        anchors = _anchors(request, items)
        shown = {one["text"] for one in self._given if one["after"] in anchors}
        if self._text is not None and self._text not in shown:
            # The plan may have changed since, if the last one has been summarised away.
            self._text = yield from self._news()
            if self._text not in shown:
                key, new = (
                    f"briefing {len(self._given)}",
                    {"after": anchors[-1], "text": self._text},
                )
                self._given.append(new)
                yield from self._attempt.record.flow(key, new, kind=StepKind.NOTE, name="briefing")
        briefed: list[T] = []
        for item, anchor in zip(request, anchors, strict=True):
            briefed.append(item)
            briefed += [items.message(one["text"]) for one in self._given if one["after"] == anchor]
        return briefed

    def _news(self) -> Flow[str | None]:
        undone = yield from undone_lately(self._attempt)
        plan = yield from Planner(self._attempt).briefing.flow()
        return "\n".join(filter(None, [undone, plan])) or None


def _anchors(request: Sequence[T], items: Items[T]) -> list[str]:
    """Not positions, which shift when history is trimmed, and could part a call from its result."""
    counts: dict[str, int] = {}
    anchors = []
    for name in map(items.identify, request):
        counts[name] = counts.get(name, 0) + 1
        anchors.append(digest(name, counts[name]).hex())
    return anchors
