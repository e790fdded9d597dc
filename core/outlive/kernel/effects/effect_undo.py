"""Taking one effect back: it is settled first, and then its undo is an effect like any other."""

import contextlib
import dataclasses
import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

from outlive import values
from outlive.base import flow
from outlive.base.flow import Flow
from outlive.db import Row, Tx
from outlive.effects import reconciling, states
from outlive.effects.errors import EffectFailed, InProgress, ResultUnavailable
from outlive.effects.model import Effect, EffectState, Undoing
from outlive.effects.policy import DEFAULT_POLICY, EffectPolicy
from outlive.effects.tables import effects
from outlive.kernel.attempt import Attempt
from outlive.kernel.effects import decorator, results, telling
from outlive.kernel.effects.call import Call, being_undone
from outlive.kernel.effects.foreign_effects import block_on, outwait_undo
from outlive.kernel.effects.pursuit import Pursuit
from outlive.kernel.places import Place, at
from outlive.runs import undo_requests
from outlive.runs.model import Caller, RunReason

_UNSENT = (EffectState.RETRYABLE, EffectState.WAITING)


def take_back(
    attempt: Attempt, policy: EffectPolicy, key: bytes, by: str, since: float
) -> Flow[None]:
    """Returns once it is undone, or has turned out not to have happened. Until then it parks.

    An undo that was refused `since` that time is not sent again.
    """
    assert policy.undo is not None
    yield from outwait_undo(attempt, key)
    row = yield from _settled(attempt, policy, key)
    if row.state != EffectState.COMPLETED or row.undoing == Undoing.DONE or row.call is None:
        return
    effect = states.view(attempt.store, row, strict=True)
    args = attempt.store.unpack(row.call).get("defaults", {}) | effect.args
    # An approval covers exactly what was shown, so leave out what may change meanwhile.
    result = yield from _result_of(attempt, policy, row)
    changing = {"flagged": False, "returns": None, "correctable": False}
    was_given = effect.correctable
    effect = effect.model_copy(update={"args": args, "result": result, **changing})
    own, name, parameter, fn = _guard_for(policy.undo, effect)
    with at(Place(effect.id)):
        call = Call.of(attempt.store, own, name, {parameter: effect}, {}, _caller(attempt, effect))
        call = dataclasses.replace(call, undoes=key, by=by).placed()
    earlier = yield from attempt.store.read(lambda tx: tx.get(effects, intent_key=call.intent_key))
    if earlier and earlier.state == EffectState.FAILED and earlier.updated_at >= since:
        raise EffectFailed(telling.describe(states.view(attempt.store, earlier)))

    def body(args: dict[str, Any]) -> Any:
        # Another try is given the first one's argument, whose result may have been corrected since.
        return fn(effect if was_given and not call.approval else args[parameter])

    token = being_undone.set(key)
    try:
        # Nobody needs its result.
        with attempt.halts.effect_in_flight(), contextlib.suppress(ResultUnavailable):
            yield from Pursuit(call, body).pursue()
    except InProgress:  # an earlier attempt's process still has it in flight
        attempt.pause(RunReason.TIMER, time.time() + 1)
    finally:
        being_undone.reset(token)


def _result_of(attempt: Attempt, policy: EffectPolicy, row: Row) -> Flow[Any]:
    if row.result is None:
        return None
    store, declared = attempt.store, policy._returns.get(row.name)
    returns = declared() if declared else results.stored_returns(store, row)
    stored = store.unpack(row.result, strict=False)
    return values.restore((yield from results.typed(store, None, row, stored, returns)))


def _caller(attempt: Attempt, effect: Effect) -> Caller:
    """It holds a copy of the effect, which erasing that one's user has to find."""
    return attempt.caller.model_copy(update={"tenant": effect.tenant, "user": effect.run.user})


def _guard_for(
    undo: Callable[..., Any], effect: Effect
) -> tuple[EffectPolicy, str, str, Callable[..., Any]]:
    """The undo's policy, its name, its parameter's name and its body."""
    declared, name, parameter = decorator.policy_of(undo), f"undo {effect.name}", "effect"
    if declared is not None:
        undo = decorator.unguarded(undo)
        name = decorator.effect_name(
            undo.func if isinstance(undo, functools.partial) else undo, declared
        )
        parameter = next(iter(inspect.signature(undo).parameters))
    # Under an intent of the user's, a second booking would find its cancellation spent.
    policy = dataclasses.replace(
        declared or DEFAULT_POLICY,
        intent=f"undo {effect.id}",
        may_differ=[parameter],
        ignore=(),
        repeat_after=None,
        undo=None,
    )
    vars(policy)["_fingerprint"] = declared and declared._fingerprint  # its client is used by now
    vars(policy)["_returns"] = declared._returns if declared else {}
    return policy, name, parameter, undo


def _settled(attempt: Attempt, policy: EffectPolicy, key: bytes) -> Flow[Row]:
    store, pause, asked_at = attempt.store, 0.01, None

    def look(tx: Tx) -> tuple[Row, float]:
        row = states.doubt_if_orphaned(tx, store, tx.get(effects, key=key, lock=True))
        undo_requests.reserve(tx, attempt.row, [row])
        if row.state in _UNSENT:
            row = states.move(tx, row, EffectState.FAILED, "it was undone before it was sent")
        elif row.state == EffectState.UNKNOWN:
            block_on(tx, attempt, key)
        return row, tx.now

    while True:
        attempt.proceed()
        row, now = yield from store.write(look)
        if row.state == EffectState.STARTED:
            yield from flow.sleep(pause := min(2 * pause, 0.25))
        elif row.state != EffectState.UNKNOWN:
            return row
        elif asked_at is None and policy.reconcile is not None:
            asked_at = now
            yield from reconciling.reconcile(store, policy, row, now)
        else:
            quiet_from = row.began_at + (policy.span("settle_after") or 0)
            was_early = asked_at is not None and asked_at < quiet_from
            attempt.pause(RunReason.UNKNOWN, quiet_from if was_early else None)
