"""What each page reads."""

from starlette.responses import Response

from outlive.console.actions import DONE
from outlive.console.visit import Visit
from outlive.db.records import Page
from outlive.effects.model import EffectState
from outlive.operating.overview import concerns, dead_runs, live_workers
from outlive.operating.timeline import timeline
from outlive.operating.troubles import Trouble
from outlive.runs.model import RunStatus
from outlive.waits.model import WaitKind, WaitStatus

_PAGE = 50
_ABOUT_RUNS = {
    Trouble.DEAD: RunStatus.RUNNING,
    Trouble.UNSERVED: RunStatus.QUEUED,
    Trouble.RETRYING: RunStatus.QUEUED,
    Trouble.FAILED: RunStatus.FAILED,
}


def inbox(visit: Visit) -> Response:
    ledger = visit.ledger
    effects = [
        ledger.effects.list(state=EffectState.UNKNOWN, limit=_PAGE),
        ledger.effects.list(flagged=True, limit=_PAGE),
    ]
    waits = [
        ledger.waits.list(status=WaitStatus.OPEN, kind=kind, limit=_PAGE)
        for kind in (WaitKind.APPROVAL, WaitKind.QUESTION)
    ]
    found = concerns(visit.served)
    return visit.render(
        "inbox",
        effects={effect.id: effect for page in effects for effect in page}.values(),
        waits=[wait for page in waits for wait in page],
        more=any(page.cursor for page in effects) or any(page.cursor for page in waits),
        notices=[
            one
            for one in found
            if one.kind in _ABOUT_RUNS or one.role or one.tenant != visit.tenant
        ],
        about_runs=_ABOUT_RUNS,
        workers=live_workers(ledger),
        done=DONE.get(visit.asked("done") or ""),
    )


def runs(visit: Visit) -> Response:
    filters = {name: visit.asked(name) for name in ("status", "agent", "thread", "user", "parent")}
    page = visit.ledger.runs.list(
        status=filters["status"],
        agent=filters["agent"],
        thread=filters["thread"],
        user=filters["user"],
        parent=filters["parent"],
        limit=_PAGE,
        after=visit.asked("after"),
        newest_first=True,
    )
    return visit.render(
        "runs", runs=page, filters=filters, statuses=RunStatus, dead=dead_runs(visit.ledger)
    )


def run(visit: Visit) -> Response:
    story = timeline(visit.ledger, visit.asked("id") or "")
    return visit.render("run", story=story, done=DONE.get(visit.asked("done") or ""))


def schedules(visit: Visit) -> Response:
    page = visit.ledger.schedules.list(limit=_PAGE, after=visit.asked("after"))
    return visit.render("schedules", schedules=page)


def memory(visit: Visit) -> Response:
    query, user, space = visit.asked("q"), visit.asked("user"), visit.asked("space") or "default"
    memories, found = visit.ledger.memory, None
    if user is not None and query is not None:
        found = Page(memories.recall(query, user=user, space=space, limit=_PAGE))
    elif user is not None:
        found = memories.list(user=user, space=space, limit=_PAGE, after=visit.asked("after"))
    return visit.render("memory", query=query, user=user, space=space, found=found)
