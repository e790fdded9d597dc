"""What each button does. It posts to its function's name, with the record's id in the query."""

import functools
from collections.abc import Callable
from typing import Any

from starlette.responses import Response

from outlive.console import cards, forms
from outlive.console.forms import Field
from outlive.console.pages import effects, inbox, runs, schedules, undoing, users
from outlive.console.visit import Page, Visit
from outlive.effects.model import Applied, NotApplied, Verdict
from outlive.errors import DatabaseError, NotFound, OutliveError, UsageError
from outlive.operating import steering
from outlive.operating.showing import parse_json

ALL: list[Page] = []


def _action(again: Page) -> Callable[[Page], Page]:
    """If it is refused, `again` shows its subject as that is now, with the reason and the input."""

    def register(act: Page) -> Page:
        @functools.wraps(act)
        def action(visit: Visit) -> Response:
            try:
                return act(visit)
            except (NotFound, DatabaseError):
                raise
            except OutliveError as error:
                visit.error = error
                return again(visit)

        ALL.append(action)
        return action

    return register


def _json(visit: Visit, name: str) -> Any:
    return parse_json(visit.typed(name), f"The {name}")


def _entered(visit: Visit, form: Field | None, as_json: str) -> Any:
    """From the form's fields, or from the one field of JSON that stands in for them."""
    if form is None or as_json in visit.form:
        return _json(visit, as_json)
    return forms.entered(form, visit.form)


def _result(visit: Visit) -> Any:
    effect = visit.ledger.effects.get(visit.id, allow_damaged=True)
    return _entered(visit, cards.form_of_result(effect), "result")


def _resolve(visit: Visit, verdict: Verdict) -> Response:
    if (attempt := visit.number("attempt")) is None:
        raise UsageError("The form does not say which attempt the verdict is about.")
    visit.ledger.effects.resolve(visit.id, verdict, by=visit.who, attempt=attempt)
    return visit.done("effect", visit.id)


@_action(effects.effect)
def applied(visit: Visit) -> Response:
    return _resolve(visit, Applied(_result(visit)))


@_action(effects.effect)
def not_applied(visit: Visit) -> Response:
    if "checked" not in visit.form:
        raise UsageError("Tick the box to confirm that the service has no trace of it.")
    return _resolve(visit, NotApplied())


@_action(effects.effect)
def correct(visit: Visit) -> Response:
    visit.ledger.effects.correct(visit.id, _result(visit), by=visit.who)
    return visit.done("effect", visit.id, "effect", id=visit.id)


@_action(effects.effect)
def acknowledge(visit: Visit) -> Response:
    effect = visit.ledger.effects.get(visit.id, allow_damaged=True)
    steering.acknowledge(visit.ledger, effect, by=visit.who)
    return visit.done("effect", visit.id)


@_action(inbox.wait)
def approve(visit: Visit) -> Response:
    waits = visit.ledger.waits
    wait = waits.get(visit.id, allow_damaged=True)
    form, payload = cards.form_of_edit(wait), cards.form_of_answer(wait)
    edits = parse_json(visit.typed("args"), "The change to the arguments")
    if edits is None and form is not None:
        edits = forms.changes(form, visit.form) or None
    if (
        payload
        and payload.is_given
        and (filled := forms.entered(payload, visit.form)) is not payload.value
    ):
        if edits is not None:
            raise UsageError("Change the arguments or the payload, not both. Nothing was changed.")
        waits.answer(visit.id, filled, by=visit.who)
    else:
        waits.approve(visit.id, by=visit.who, args=edits)
    return visit.done("wait", visit.id)


@_action(inbox.wait)
def reject(visit: Visit) -> Response:
    visit.ledger.waits.reject(visit.id, by=visit.who, reason=visit.typed("reason"))
    return visit.done("wait", visit.id)


@_action(inbox.wait)
def answer(visit: Visit) -> Response:
    waits = visit.ledger.waits
    form = cards.form_of_answer(waits.get(visit.id, allow_damaged=True))
    if form is not None and "answer" not in visit.form:
        value = forms.entered(form, visit.form)
    elif (value := visit.typed("answer")) is None:
        raise UsageError("The answer is empty.")
    elif "json" in visit.form:
        value = _json(visit, "answer")
    waits.answer(visit.id, value, by=visit.who)
    return visit.done("wait", visit.id)


@_action(runs.run)
def cancel(visit: Visit) -> Response:
    steering.cancel(visit.ledger, visit.id, by=visit.who)
    return visit.done("run", visit.id, "run", id=visit.id)


@_action(runs.run)
def retry(visit: Visit) -> Response:
    steering.retry(visit.ledger, visit.id, by=visit.who)
    return visit.done("run", visit.id, "run", id=visit.id)


@_action(runs.run)
def allow_divergence(visit: Visit) -> Response:
    steering.retry(visit.ledger, visit.id, by=visit.who, allow_divergence=True)
    return visit.done("run", visit.id, "run", id=visit.id)


@_action(undoing.preview)
def undo(visit: Visit) -> Response:
    if (token := visit.asked("token")) is None:
        raise UsageError("Look at what the undo would do, and confirm that.")
    kind, subject = undoing.subject(visit)
    steering.undo(visit.ledger, **subject, by=visit.who, token=token)
    return visit.done(kind, visit.id, kind, id=visit.id)


@_action(schedules.schedules)
def pause(visit: Visit) -> Response:
    visit.ledger.schedules.pause(visit.id, by=visit.who)
    return visit.done("schedule", visit.id, "schedules")


@_action(schedules.schedules)
def resume(visit: Visit) -> Response:
    visit.ledger.schedules.resume(visit.id, by=visit.who)
    return visit.done("schedule", visit.id, "schedules")


@_action(schedules.schedules)
def run_now(visit: Visit) -> Response:
    visit.ledger.schedules.run_now(visit.id, by=visit.who)
    return visit.done("schedule", visit.id, "schedules")


@_action(schedules.events)
def send_event(visit: Visit) -> Response:
    event, payload = visit.asked("id") or visit.typed("event") or "", _json(visit, "payload")
    steering.signal(visit.ledger, event, payload, by=visit.who, anyway="anyway" in visit.form)
    return visit.done("event", event, "events")


@_action(users.memory)
def forget(visit: Visit) -> Response:
    if not visit.ledger.memory.forget(visit.id, by=visit.who):
        raise NotFound("That memory is gone already.")
    return visit.done("memory", visit.id, "memory", user=visit.asked("user"))
