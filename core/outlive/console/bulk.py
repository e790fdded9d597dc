"""Retrying or cancelling many runs: a review of exactly which, and then the outcome of each."""

from typing import NamedTuple
from urllib.parse import unquote

from starlette.responses import Response

from outlive.console.pages.runs import filters_of
from outlive.console.visit import Visit
from outlive.errors import DatabaseError, NotFound, OutliveError, UsageError
from outlive.operating import steering
from outlive.runs.model import ENDED, Run, RunStatus

MOST = 200
_COVERED = "Its work may have been done another way: {}. To retry it anyway, tick it."


class Outcome(NamedTuple):
    id: str
    run: Run | None
    refusal: str | None = None


def _chosen(visit: Visit) -> list[str]:
    ids = list(dict.fromkeys(map(unquote, visit.form.getlist("run"))))
    if not 0 < len(ids) <= MOST:
        raise UsageError(f"Tick from 1 to {MOST} runs.")
    return ids


def _find(visit: Visit, id: str) -> Run | None:
    try:
        return visit.ledger.runs.get(id, allow_damaged=True)
    except NotFound:
        return None


def _why_not(verb: str, run: Run | None, scope: str) -> str | None:
    if run is None or run.removed:
        return "It is gone."
    if verb == "cancel":
        return "It has ended." if run.status in ENDED else None
    if run.status is not RunStatus.FAILED:
        return "Only a failed run is retried."
    if run.parent is not None and scope == "all":
        return "Its parent may have had the work done since. Retry the parent, or tick this one."
    return "It was undone." if run.undone else None


def review(visit: Visit) -> Response:
    """It changes nothing. It is a post because the ids may be too long for an address."""
    verb, _, scope = visit.form.get("do", "").partition(" ")
    if verb not in ("retry", "cancel"):
        raise UsageError("Say whether to retry or to cancel.")
    has_more, found = False, dict[str, Run | None]()
    if scope == "all":
        page = visit.ledger.runs.list(**filters_of(visit), limit=MOST, newest_first=True)
        has_more, found = page.cursor is not None, {run.id: run for run in page}
    else:
        found = {id: _find(visit, id) for id in _chosen(visit)}
    outcomes = [Outcome(id, run, _why_not(verb, run, scope)) for id, run in found.items()]
    if (verb, scope) == ("retry", "all"):  # nobody has looked at each
        covered = steering.stand_ins_for(visit.ledger, [x.id for x in outcomes if not x.refusal])
        outcomes = [
            x._replace(refusal=_COVERED.format(covered[x.id])) if x.id in covered else x
            for x in outcomes
        ]
    return visit.render("bulk", verb=verb, outcomes=outcomes, has_more=has_more, is_done=False)


def _each(visit: Visit, verb: str) -> Response:
    outcomes, outage = [], None
    for id in _chosen(visit):
        try:
            if outage is None:
                act = steering.retry if verb == "retry" else steering.cancel
                outcomes.append(Outcome(id, act(visit.ledger, id, by=visit.who)))
            else:
                outcomes.append(Outcome(id, None, "It was not tried."))
        except DatabaseError as error:  # each of the rest would wait as long
            outage = visit.error = error
            outcomes.append(Outcome(id, None, str(error)))
        except OutliveError as error:
            outcomes.append(Outcome(id, getattr(error, "run", None), str(error)))
    return visit.render("bulk", verb=verb, outcomes=outcomes, has_more=False, is_done=True)


def retry_many(visit: Visit) -> Response:
    return _each(visit, "retry")


def cancel_many(visit: Visit) -> Response:
    return _each(visit, "cancel")


ALL = (review, retry_many, cancel_many)
