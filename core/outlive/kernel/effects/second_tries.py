"""Without an intent, a second try at an unknown call looks like a new action, and is refused.

Calls are compared within a *line*: a thread, its forks, and the children of their runs that were
given no thread of their own.
"""

from sqlalchemy import bindparam, exists, select

from outlive.db import Query, Row, Tx, leases
from outlive.effects import states
from outlive.effects.model import EffectState
from outlive.effects.tables import SETTLED, calls, effects
from outlive.kernel.attempt import Attempt
from outlive.kernel.effects.call import Call, link_key
from outlive.runs import family
from outlive.runs.model import ENDED, StepKind
from outlive.runs.tables import runs, steps, turn_key

_in_doubt = select(effects).where(
    effects.c.turn == bindparam("turn"),
    effects.c.state.in_([EffectState.UNKNOWN, EffectState.STARTED]),
    effects.c.name == bindparam("name"),
    # The name of a deleted thread has a new owner.
    effects.c.user_key.is_not_distinct_from(bindparam("user_key")),
    # A run's model cannot be retrying a call of its own that it has not heard about.
    effects.c.run.is_distinct_from(bindparam("run")) | (effects.c.state == bindparam("heard")),
)
_by_an_open_sibling = exists().where(
    runs.c.key == effects.c.run,
    runs.c.key != bindparam("run"),
    runs.c.parent == bindparam("parent"),
    runs.c.status.not_in(sorted(ENDED)),
    (effects.c.state == EffectState.STARTED) | (effects.c.updated_at > bindparam("created_at")),
)
_IN_DOUBT = Query(_in_doubt), Query(_in_doubt.limit(1))
_beside_siblings = _in_doubt.where(~_by_an_open_sibling)
_IN_DOUBT_FOR_A_CHILD = Query(_beside_siblings), Query(_beside_siblings.limit(1))
_REPLIES = Query(
    select(steps.c.seq)
    .where(steps.c.run == bindparam("run"), steps.c.kind == StepKind.MODEL)
    .where(steps.c.at.between(bindparam("since"), bindparam("until")))
    .limit(1)
)


def line_of(tx: Tx, attempt: Attempt) -> bytes:
    top = _own_way_up(tx, attempt)[-1]
    return turn_key(top.tenant, top.origin) if top.origin else bytes(top.turn)


def earlier_call_in_doubt(tx: Tx, call: Call) -> Row | None:
    """The effect that this call, which has no intent, may be a second try at."""
    attempt = call.attempt
    assert attempt is not None
    if (own := _given_up(tx, call, attempt)) is not None:
        return own
    run, ours = attempt.row, _own_way_up(tx, attempt)
    about = {"turn": line_of(tx, attempt), "name": call.name, "user_key": run.user_key}
    about.update(run=run.key, heard=EffectState.UNKNOWN if attempt.report_unknown else None)
    every, first = _IN_DOUBT
    if len(ours) > 1:  # a wide fan-out has many in flight, and need not read them
        every, first = _IN_DOUBT_FOR_A_CHILD
        about.update(parent=run.parent, created_at=run.created_at)
    if tx.guess_first(None, first, **about)() is None:
        return None
    return next((row for row in tx.all(every, **about) if _repeats(tx, call, ours, row)), None)


def _given_up(tx: Tx, call: Call, attempt: Attempt) -> Row | None:
    """A timeout tells its caller as little as an unknown outcome does, and the effect goes on."""
    for key in sorted(attempt.given_up - {call.key}):
        link = tx.get(calls, key=link_key(attempt, key))
        row = link and tx.get(effects, key=link.effect)
        if not row or row.state in SETTLED:
            attempt.given_up.discard(key)
        elif row.name == call.name and row.state in (EffectState.STARTED, EffectState.UNKNOWN):
            was_told = tx.all(_REPLIES, run=attempt.key, since=row.first_at, until=tx.now)
            if was_told or not (row.call and call.differences(states.args_of(call.store, row))):
                return row
    return None


def _repeats(tx: Tx, call: Call, ours: list[Row], doubted: Row) -> bool:
    sender = tx.get(runs, key=doubted.run) if doubted.run else None
    if sender is None or sender.key == ours[0].key:
        return True
    theirs = _way_up(tx, sender)
    is_given_up, keys = _is_given_up(theirs), {run.key for run in theirs}
    shared = next((n for n, run in enumerate(ours) if run.key in keys), None)
    # A model that is asked again may well word its arguments otherwise, so these go by the name.
    is_a_fork = theirs[-1].turn != ours[-1].turn
    if shared is None and (is_given_up or is_a_fork or len(theirs) == len(ours) == 1):
        return True
    is_in_flight = doubted.state == EffectState.STARTED and not leases.owner_gone(
        tx, call.store.database, doubted
    )
    if is_in_flight and not is_given_up:
        return False
    if shared is not None:
        began = ours[shared - 1].created_at if shared else tx.now
        is_later, between = doubted.updated_at <= began, {"since": doubted.first_at, "until": began}
        if is_later and tx.all(_REPLIES, run=ours[shared].key, **between):
            return True
        # They work side by side, and an unknown call holds up only the run that needs its result.
        if not (is_later or is_given_up or sender.key == ours[shared].key):
            return False
    return doubted.call is None or not call.differences(states.args_of(call.store, doubted))


def _is_given_up(way_up: list[Row]) -> bool:
    """Whether the run has ended, or one that was to wait for it."""
    for run in way_up:
        if run.status in ENDED or run.detached:
            return run.status in ENDED
    return False


def _own_way_up(tx: Tx, attempt: Attempt) -> list[Row]:
    if attempt.way_up is None:
        attempt.way_up = _way_up(tx, attempt.row)
    return attempt.way_up


def _way_up(tx: Tx, run: Row) -> list[Row]:
    """The run and its ancestors, up to the one whose thread is their line."""
    way, above = [run], family.ancestors(tx, run)
    while way[-1].thread == way[-1].id and (parent := next(above, None)):
        if parent.tenant != run.tenant:
            break
        way.append(parent)
    return way
