"""The list of runs, and one run."""

from typing import Any

from starlette.responses import Response

from outlive.console import cards
from outlive.console.visit import PAGE, Visit
from outlive.effects.model import EffectState
from outlive.operating import tallies
from outlive.operating.conversations import conversation
from outlive.operating.overview import dead_runs
from outlive.operating.timeline import Stretch, folded, timeline
from outlive.runs.model import RunStatus
from outlive.waits.model import WaitKind

_CARDS, _ENTRIES = 10, 100


def filters_of(visit: Visit) -> dict[str, Any]:
    return {name: visit.asked(name) for name in ("status", "agent", "thread", "user", "parent")}


def runs(visit: Visit) -> Response:
    ledger, filters = visit.ledger, filters_of(visit)
    page = ledger.runs.list(**filters, limit=PAGE, after=visit.asked("after"), newest_first=True)
    return visit.render(
        "runs",
        runs=page,
        filters=filters,
        statuses=RunStatus,
        counts=tallies.count_runs(ledger, **filters),
        dead=dead_runs(ledger),
    )


def _window(stretches: tuple[Stretch, ...], end: int | None) -> tuple[list[Stretch], int, bool]:
    """The last entries before number `end`, the number of the first, and if any follow."""
    whole = [(stretch, tuple(folded(stretch.entries))) for stretch in stretches]
    total = sum(len(entries) for _, entries in whole)
    end = min(end or total, total)
    start, at, shown = max(end - _ENTRIES, 0), 0, []
    for stretch, entries in whole:
        if part := entries[max(start - at, 0) : max(end - at, 0)]:
            shown.append(stretch.model_copy(update={"entries": part}))
        at += len(entries)
    return shown, start, end < total


def run(visit: Visit) -> Response:
    ledger = visit.ledger
    story = timeline(ledger, visit.id)
    doubts = [one for one in story.effects if one.state is EffectState.UNKNOWN or one.flagged]
    # Its own come first, and then those of the children that it waits for.
    waits = sorted(story.run.waits, key=lambda wait: wait.run_id != story.run.id)
    waits = [wait for wait in waits if wait.kind is not WaitKind.TIMER]
    stretches, earlier, has_later = _window(story.stretches, visit.number("before"))
    return visit.render(
        "run",
        story=story,
        doubts=cards.of_effects(ledger, doubts[:_CARDS]),
        waits=cards.of_waits(ledger, waits[:_CARDS]),
        unshown=len(doubts[_CARDS:]) + len(waits[_CARDS:]),
        conversation=conversation(ledger, visit.id),
        stretches=stretches,
        earlier=earlier,
        has_later=has_later,
    )
