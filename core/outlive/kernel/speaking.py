"""Before a request to a model: what it may be shown, and whether anyone is listening."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from outlive.base.flow import Flow
from outlive.base.names import new_id
from outlive.history.messages import Items, Message
from outlive.kernel.attempt import Attempt
from outlive.kernel.calls import Results
from outlive.kernel.places import Place, call_path
from outlive.runs.model import StepKind
from outlive.streams.voice import Said, Speech

T = TypeVar("T")


def speech(
    attempt: Attempt,
    request: Sequence[T],
    items: Items[T],
    place: Place,
    agent: str | None,
    *,
    shown: bool,
) -> Flow[Speech[T]]:
    voice, path = attempt.voice, call_path(place)
    if shown and not path and voice.unanswered and items.can_read:
        # A call that was rejected, or that a hook has answered, has no record of its own.
        newest = (one for item in reversed(request) for one in reversed(items.read(item)))
        latest = itertools.takewhile(lambda one: not one.calls, newest)
        if results := [one for one in latest if one.call_id in voice.unanswered][::-1]:
            about: dict[str, Any] = {"kind": StepKind.NOTE, "name": "told", "said": Said(results)}
            yield from attempt.record.flow(f"told {new_id()}", None, **about)
    streams = attempt.emit is not None
    return (yield from voice.speech(request, items, path, agent, shown=shown, streams=streams))


def result_of(place: Place, result: T, results: Results[T]) -> Said | None:
    """`place` is that of the tool's body."""
    *around, id = call_path(place)
    with contextlib.suppress(Exception):  # the tool has run, so its result must be recorded
        if (text := results.text(result)) is not None:
            return Said([Message(role="tool", text=text, call_id=id)], tuple(around))
    return None
