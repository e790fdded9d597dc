"""What needs a person: first what they can decide, and then what they should know."""

from typing import Any

from starlette.responses import Response

from outlive.console import cards
from outlive.console.visit import Visit
from outlive.db.records import Page
from outlive.effects.model import EffectState
from outlive.errors import UsageError
from outlive.operating.overview import concerns, live_workers
from outlive.operating.tallies import tenants
from outlive.operating.troubles import Trouble
from outlive.runs.model import RunStatus
from outlive.waits.model import WaitStatus

KINDS = {
    "unknown": "Outcomes in doubt",
    "flagged": "Verdicts that a late result contradicted",
    "approval": "Approvals",
    "question": "Questions",
}
_OF_EACH, _OF_ONE, _NOTICES = 5, 15, 20
_TENANTS = 100
"""With more, the notices of the others are a page of their own, which takes longer."""
_ABOUT_RUNS = {
    Trouble.DEAD: RunStatus.RUNNING,
    Trouble.UNSERVED: RunStatus.QUEUED,
    Trouble.RETRYING: RunStatus.QUEUED,
    Trouble.FAILED: RunStatus.FAILED,
}


def _section(visit: Visit, kind: str, **window: Any) -> Page[Any]:
    ledger = visit.ledger
    if kind in ("approval", "question"):
        waits = ledger.waits.list(status=WaitStatus.OPEN, kind=kind, **window)
        return Page(cards.of_waits(ledger, waits), waits.cursor)
    where: dict[str, Any] = {"flagged": True} if kind == "flagged" else {"state": kind}
    effects = ledger.effects.list(**where, **window)
    # One that is both has one card, which asks for the verdict.
    shown = (one for one in effects if kind == "unknown" or one.state is not EffectState.UNKNOWN)
    return Page(cards.of_effects(ledger, shown), effects.cursor)


def inbox(visit: Visit) -> Response:
    if (kind := visit.asked("kind")) not in (None, "notice", *KINDS):
        raise UsageError(f"kind must be one of {', '.join(KINDS)} or notice.")
    sections, notices = {}, Page[Any]()
    is_crowded = kind is None and bool(tenants(visit.served, limit=_TENANTS + 1)[_TENANTS:])
    if kind is None:
        sections = {one: _section(visit, one, limit=_OF_EACH) for one in KINDS}
    elif kind in KINDS:
        sections = {kind: _section(visit, kind, limit=_OF_ONE, after=visit.asked("after"))}
    if kind not in KINDS:
        found = [
            one
            for one in concerns(visit.ledger if is_crowded else visit.served)
            if one.kind in _ABOUT_RUNS or one.role or one.tenant != visit.tenant
        ]
        found.sort(key=lambda one: (one.kind in _ABOUT_RUNS, one.tenant != visit.tenant))
        start = (visit.number("after") or 0) if kind else 0
        end = start + _NOTICES
        notices = Page(found[start:end], str(end) if found[end:] else None)
    return visit.render(
        "inbox",
        kind=kind,
        kinds=KINDS,
        sections=sections,
        notices=notices,
        is_crowded=is_crowded,
        about_runs=_ABOUT_RUNS,
        workers=live_workers(visit.ledger),
    )


def wait(visit: Visit) -> Response:
    found = visit.ledger.waits.get(visit.id, allow_damaged=True)
    return visit.render("wait", card=cards.of_waits(visit.ledger, [found])[0])
