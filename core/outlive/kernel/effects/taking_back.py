"""Taking one effect back: it is settled first, and then its undo is an effect like any other."""

import dataclasses
import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

from outlive import values
from outlive.base import flow
from outlive.base.flow import Flow
from outlive.base.names import digest
from outlive.db import Row, Tx
from outlive.effects import reconciling, states
from outlive.effects.errors import InProgress
from outlive.effects.model import Effect, EffectState, Undoing
from outlive.effects.policy import DEFAULT_POLICY, EffectPolicy
from outlive.effects.tables import calls, effects
from outlive.kernel.attempt import Attempt
from outlive.kernel.effects import decorator
from outlive.kernel.effects.call import Call
from outlive.kernel.effects.pursuit import Pursuit
from outlive.kernel.places import Place, at
from outlive.runs.model import Caller, RunReason

_UNSENT = (EffectState.RETRYABLE, EffectState.WAITING)


def take_back(attempt: Attempt, policy: EffectPolicy, key: bytes, by: str) -> Flow[None]:
    """Returns once it is undone, or has turned out not to have happened. Until then it parks."""
    assert policy.undo is not None
    row = yield from _settled(attempt, policy, key)
    if row.state != EffectState.COMPLETED or row.undoing == Undoing.DONE or row.call is None:
        return
    effect = states.view(attempt.store, row, strict=True)
    args = attempt.store.unpack(row.call).get("defaults", {}) | effect.args
    # An approval covers exactly what was shown, so leave out what may change meanwhile.
    given = {"args": args, "result": values.restore(effect.result), "flagged": False}
    effect = effect.model_copy(update=given)
    own, name, parameter, fn = _guard_for(policy.undo, effect)
    with at(Place(effect.id)):
        call = Call.of(attempt.store, own, name, {parameter: effect}, {}, _caller(attempt, effect))
        call = dataclasses.replace(call, undoes=key, by=by).placed()
    try:
        with attempt.halts.effect_in_flight():
            yield from Pursuit(call, lambda args: fn(args[parameter])).pursue()
    except InProgress:  # another undo has come to it, and what is older waits for that
        attempt.pause(RunReason.TIMER, time.time() + 1)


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
    return policy, name, parameter, undo


def _settled(attempt: Attempt, policy: EffectPolicy, key: bytes) -> Flow[Row]:
    store, pause, asked_at = attempt.store, 0.01, None

    def look(tx: Tx) -> tuple[Row, float]:
        row = states.doubt_if_orphaned(tx, store, tx.get(effects, key=key, lock=True))
        if row.state in _UNSENT:
            row = states.move(tx, row, EffectState.FAILED, "it was undone before it was sent")
        elif row.state == EffectState.UNKNOWN:
            link = digest("call", attempt.key.hex(), key.hex())
            tx.insert(
                calls, "update", key=link, effect=key, run=attempt.key, place="", blocked=True
            )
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
