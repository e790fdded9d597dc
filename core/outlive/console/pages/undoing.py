"""What an undo would do."""

from starlette.responses import Response

from outlive.console.visit import PAGE, Visit
from outlive.operating import undos


def subject(visit: Visit) -> tuple[str, dict[str, str]]:
    kind = "effect" if visit.asked("kind") == "effect" else "run"
    return kind, {f"{kind}_id": visit.id}


def preview(visit: Visit) -> Response:
    kind, which = subject(visit)
    found, start = undos.preview(visit.ledger, **which), visit.number("after") or 0
    end = start + PAGE
    lists = found.taken_back, found.in_doubt, found.standing, found.already_undone
    cursor = end if any(one[end:] for one in lists) else None
    return visit.render("undo", kind=kind, preview=found, start=start, end=end, cursor=cursor)
