"""What starts runs and what wakes them: schedules and events."""

from starlette.responses import Response

from outlive.console.visit import PAGE, Visit
from outlive.operating import tallies


def schedules(visit: Visit) -> Response:
    page = visit.ledger.schedules.list(limit=PAGE, after=visit.asked("after"))
    return visit.render("schedules", schedules=page)


def events(visit: Visit) -> Response:
    start = visit.number("after") or 0
    end = start + PAGE
    awaited = list(tallies.awaited_events(visit.ledger, limit=end + 1).items())
    return visit.render("events", awaited=awaited[start:end], cursor=end if awaited[end:] else None)
