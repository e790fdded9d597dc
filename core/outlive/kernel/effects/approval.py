"""`approval=True`: a person sees the arguments that will be sent, and may edit them."""

import contextlib
import dataclasses
import functools
from typing import Any

from pydantic import TypeAdapter

from outlive import values
from outlive.base.flow import Flow
from outlive.db import Tx
from outlive.db.damage import whole
from outlive.effects import edit_checks, states
from outlive.effects.edit_checks import Signature
from outlive.effects.errors import NotApproved
from outlive.effects.model import EffectState
from outlive.effects.tables import calls, effects
from outlive.kernel.effects.call import Call
from outlive.waits import asking, checking
from outlive.waits.model import Wait, WaitKind, WaitStatus
from outlive.waits.tables import waits

_JSON = (str, int, float, bool, list, dict, type(None))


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


def obtain(call: Call, args: dict[str, Any], problem: str | None = None) -> Flow[Call]:
    """The call as approved. Parks the run until there is an answer that can be carried out.

    With a `problem`, the answer that it has so far is not one.
    """
    attempt, deadline, signature = call.attempt, call.approval, call.signature()
    assert attempt is not None and call.key is not None
    if call.has_factories:
        args = (yield from _as_asked(call, args)) or args
    accepts = signature.accepts(args, without={*call.injected, *call.policy.ignore})
    ask = functools.partial(
        attempt.ask.flow,
        call.key,
        WaitKind.APPROVAL,
        payload=_shown(call, args),
        tool=call.name,
        args=args,
        spot=call.spot,
        timeout=asking.DEFAULT_DEADLINE if isinstance(deadline, bool) else deadline,
        accepts=accepts,
    )
    wait = yield from ask()
    while wait.status is WaitStatus.APPROVED:
        if wait.entered is None:
            return call.with_args(args, approved=True)
        if problem is None:
            try:
                return _edited(call, args, wait, signature, accepts)
            except Exception as error:  # a validator or an intent's function may raise anything
                if (sent := (yield from _as_sent(call, wait))) is not None:
                    return call.with_args(sent, approved=True)
                problem = edit_checks.reason_of(error)
        wait, problem = (yield from ask(after=wait, problem=problem)), None
    if wait.status is WaitStatus.OPEN:
        attempt.park([wait])
    raise NotApproved(f"{call.name}: {wait.refusal}")


def _shown(call: Call, args: dict[str, Any]) -> dict[str, Any]:
    return {"tool": call.name, "args": values.plain(args)}


def _edited(
    call: Call, args: dict[str, Any], wait: Wait, signature: Signature, accepts: dict[str, Any]
) -> Call:
    """An edit arrives as JSON. The body gets it in its parameter's type, or that of its value."""
    edits, approved = wait.entered, dict(args)
    if wait.accepts is None:  # it was stored without a schema, so nothing has checked the edit
        checking.edited(wait.model_copy(update={"accepts": accepts}), edits)
    typed = signature.typed({**call.injected, **args}, edits)
    for name, value in edits.items():
        kept = edit_checks.over(args.get(name), value)
        if name in typed:
            approved[name] = typed[name]
        elif checking.is_typed(accepts, name):  # so its framework converts it
            approved[name] = values.plain(kept)
            if type(args.get(name)) not in _JSON:
                with contextlib.suppress(ValueError):
                    approved[name] = _like(args[name], kept)
        else:
            approved[name] = _like_throughout(args.get(name), kept)
        if wait.accepts is None:  # and it may have been sent as it was before parameters had types
            with contextlib.suppress(ValueError):
                if not call.agrees(name, approved[name], earlier := _like(args.get(name), value)):
                    approved[name] = earlier
    edited = call.with_args(approved, approved=True)
    edited.pack()
    return dataclasses.replace(edited, is_edited=True)


def _like(original: Any, edited: Any) -> Any:
    if original is None or edited is None or type(original) is type(edited):
        return edited
    return TypeAdapter(type(original)).validate_python(edit_checks.with_defaults(original, edited))


def _like_throughout(original: Any, edited: Any) -> Any:
    """Also inside lists and dicts. An item that is added to a uniform list gets its type."""
    if type(original) is type(edited) is dict:
        return {key: _like_throughout(original.get(key), part) for key, part in edited.items()}
    if type(original) is type(edited) is list and len(set(map(type, original))) == 1:
        return [
            _like_throughout(original[min(n, len(original) - 1)], v) for n, v in enumerate(edited)
        ]
    return edited if type(original) in (str, bool) else _like(original, edited)


def _as_sent(call: Call, wait: Wait) -> Flow[dict[str, Any] | None]:
    """What has been sent stands, even if a validator would no longer let it through."""

    def find(tx: Tx) -> dict[str, Any] | None:
        link = tx.get(calls, key=call.link_key)
        row = link and tx.get(effects, key=link.effect)
        if row is None or row.state == EffectState.FAILED or wait.answered_at is None:
            return None
        # A try from before this approval had the arguments that the approver has replaced.
        is_under_it = not link.pending and row.began_at >= wait.answered_at.timestamp()
        if not (is_under_it or row.state == EffectState.COMPLETED):
            return None
        return call.args if row.call is None else states.args_of(call.store, row)

    return (yield from call.store.read(find))
