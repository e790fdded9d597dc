"""What each button does. It posts to its function's name, with the record's id in the query."""

from starlette.responses import RedirectResponse, Response

from outlive.console.visit import Visit
from outlive.effects.model import Applied, NotApplied, Verdict
from outlive.errors import UsageError
from outlive.operating import steering
from outlive.operating.showing import parse_json

DONE = {
    "applied": "Recorded that it happened.",
    "not_applied": "Recorded that it did not happen. It may be sent again.",
    "acknowledged": "The flag is cleared.",
    "approved": "Approved.",
    "rejected": "Rejected.",
    "answered": "Answered.",
    "cancelled": "The run is cancelled.",
    "retried": "The run is queued again.",
}


def _id(visit: Visit) -> str:
    return visit.asked("id") or ""


def _typed(visit: Visit, name: str) -> str | None:
    """A field with the line ends that were typed, not those that a form sends; None if blank."""
    return visit.form.get(name, "").replace("\r\n", "\n").strip() or None


def _back(visit: Visit, done: str, run_id: str | None = None) -> Response:
    run_id = run_id or visit.asked("run")
    return RedirectResponse(visit.link("run" if run_id else "", id=run_id, done=done), 303)


def _resolve(visit: Visit, verdict: Verdict) -> None:
    try:
        attempt = int(visit.asked("attempt") or "")
    except ValueError:
        raise UsageError("The form does not say which attempt the verdict is about.") from None
    visit.ledger.effects.resolve(_id(visit), verdict, by=visit.who, attempt=attempt)


def applied(visit: Visit) -> Response:
    _resolve(visit, Applied(parse_json(_typed(visit, "result"), "The result")))
    return _back(visit, "applied")


def not_applied(visit: Visit) -> Response:
    if "checked" not in visit.form:
        raise UsageError("Tick the box to confirm that the service has no trace of it.")
    _resolve(visit, NotApplied())
    return _back(visit, "not_applied")


def acknowledge(visit: Visit) -> Response:
    steering.acknowledge(
        visit.ledger, visit.ledger.effects.get(_id(visit), allow_damaged=True), by=visit.who
    )
    return _back(visit, "acknowledged")


def approve(visit: Visit) -> Response:
    edits = parse_json(_typed(visit, "args"), "The change to the arguments")
    visit.ledger.waits.approve(_id(visit), by=visit.who, args=edits)
    return _back(visit, "approved")


def reject(visit: Visit) -> Response:
    visit.ledger.waits.reject(_id(visit), by=visit.who, reason=_typed(visit, "reason"))
    return _back(visit, "rejected")


def answer(visit: Visit) -> Response:
    if (text := _typed(visit, "answer")) is None:
        raise UsageError("The answer is empty.")
    value = parse_json(text, "The answer") if "json" in visit.form else text
    visit.ledger.waits.answer(_id(visit), value, by=visit.who)
    return _back(visit, "answered")


def cancel(visit: Visit) -> Response:
    return _back(visit, "cancelled", steering.cancel(visit.ledger, _id(visit), by=visit.who).id)


def retry(visit: Visit) -> Response:
    return _back(visit, "retried", steering.retry(visit.ledger, _id(visit), by=visit.who).id)


def allow_divergence(visit: Visit) -> Response:
    return _back(
        visit,
        "retried",
        steering.retry(visit.ledger, _id(visit), by=visit.who, allow_divergence=True).id,
    )


ALL = (applied, not_applied, acknowledge, approve, reject, answer, cancel, retry, allow_divergence)
