"""`approval=True`: a person sees the arguments that will be sent, and may edit them."""

from typing import Any

from pydantic import TypeAdapter

from outlive import values
from outlive.base.flow import Flow
from outlive.db import Tx
from outlive.db.damage import whole
from outlive.effects.errors import NotApproved
from outlive.kernel.effects.call import Call
from outlive.values import freshness
from outlive.values.kinds import fields_of
from outlive.waits import asking
from outlive.waits.model import WaitKind, WaitStatus
from outlive.waits.tables import waits


def was_asked(call: Call) -> Flow[bool]:
    """Whether this very call has an approval already. An edit may have changed its intent."""
    return (yield from _as_asked(call, call.args)) is not None


def _as_asked(call: Call, args: dict[str, Any]) -> Flow[dict[str, Any] | None]:
    """`args` with the fresh defaults that a person was shown, if these have been shown."""
    assert call.attempt is not None and call.key is not None
    run, key, store = call.attempt.key, call.key, call.store

    def id_for(shown: dict[str, Any]) -> str:
        question = asking.Question(key, WaitKind.APPROVAL, _shown(call, shown), call.name, shown)
        return question.id_in(run)

    def find(tx: Tx) -> dict[str, Any] | None:
        if tx.get(waits, id=id_for(args)) is not None:
            return args
        for row in asking.in_slot(tx, run, key):
            shown = call.as_before(
                args, whole(asking.view(tx, store, row), f"Wait {row.id}").args or {}
            )
            if id_for(shown) == row.id:
                return shown
        return None

    return (yield from store.read(find))


def obtain(call: Call, args: dict[str, Any]) -> Flow[Call]:
    """The call as approved. Parks the run until there is an answer."""
    assert call.attempt is not None and call.key is not None
    if call.has_factories:
        args = (yield from _as_asked(call, args)) or args
    deadline = call.approval
    wait = yield from call.attempt.ask.flow(
        call.key,
        WaitKind.APPROVAL,
        payload=_shown(call, args),
        tool=call.name,
        args=args,
        spot=call.spot,
        timeout=asking.DEFAULT_DEADLINE if isinstance(deadline, bool) else deadline,
    )
    if wait.status is WaitStatus.OPEN:
        call.attempt.park([wait])
    if wait.status is not WaitStatus.APPROVED:
        raise NotApproved(f"{call.name}: {wait.refusal}")
    try:
        approved = {name: _like(args[name], value) for name, value in wait.answer.items()}
        return call.with_args(approved, approved=True)
    except ValueError as error:
        raise NotApproved(
            f"{call.name} was not done: the approver's edit is invalid. {error}"
        ) from None


def _shown(call: Call, args: dict[str, Any]) -> dict[str, Any]:
    return {"tool": call.name, "args": values.plain(args)}


def _like(original: Any, edited: Any) -> Any:
    """An edit arrives as JSON. The body gets it in the type that it was called with."""
    if values.canonical(original) == values.canonical(edited):
        return original
    if original is None or edited is None or type(original) is type(edited):
        return edited
    return TypeAdapter(type(original)).validate_python(_with_defaults(original, edited))


def _with_defaults(shown: Any, edited: Any) -> Any:
    """A fresh default that an edit leaves out stays as it was shown."""
    if isinstance(shown, list | tuple) and isinstance(edited, list) and len(shown) == len(edited):
        return [_with_defaults(*pair) for pair in zip(shown, edited, strict=True)]
    fields = shown if isinstance(shown, dict) else fields_of(shown)
    if fields is None or not isinstance(edited, dict):
        return edited
    kept = {name: fields[name] for name in freshness.factory_fields(shown)}
    return kept | {name: _with_defaults(fields.get(name), item) for name, item in edited.items()}
