"""Looking things up: who decided what, and whatever has a given name."""

from starlette.responses import RedirectResponse, Response

from outlive.console.visit import PAGE, Visit
from outlive.decisions.model import Action
from outlive.operating import lookup


def audit(visit: Visit) -> Response:
    page = visit.ledger.decisions.list(
        by=visit.asked("by"),
        action=visit.asked("action"),
        run_id=visit.asked("run"),
        limit=PAGE,
        after=visit.asked("after"),
        newest_first=True,
    )
    return visit.render("audit", decisions=page, actions=Action)


def search(visit: Visit) -> Response:
    start = visit.number("after") or 0
    end = start + PAGE
    found = lookup.search(visit.served, visit.asked("q") or "", limit=end + 1)
    links = [
        visit.link(
            hit.kind, tenant=hit.tenant, id=hit.id, user=hit.user if hit.kind == "thread" else None
        )
        for hit in found
    ]
    # In another tenant it is listed, lest the person change tenants without noticing.
    if len(found) == 1 and found[0].tenant == visit.tenant:
        return RedirectResponse(links[0], 303)
    hits = list(zip(found, links, strict=True))
    return visit.render("search", hits=hits[start:end], cursor=end if hits[end:] else None)
