"""Deleting a conversation with all that its runs have stored, in one transaction."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable

from sqlalchemy import Table, select

from outlive.db import Row, Tx
from outlive.effects.model import EffectState
from outlive.effects.tables import calls, effects
from outlive.history.artifacts.tables import artifacts
from outlive.history.tables import threads
from outlive.history.threads import ThreadRef, alias_of
from outlive.retention import tombstones
from outlive.retention.model import Removed
from outlive.runs import turns
from outlive.runs.model import RunStatus
from outlive.runs.tables import runs, turn_key
from outlive.runs.tables import turns as turn_rows

_WHY = "its thread was deleted"

Pick = Callable[[list[Row]], list[Row]]


def delete(
    tx: Tx,
    tenant: str,
    name: str,
    histories: Iterable[Row],
    *,
    with_runs: bool,
    pick: Pick = list,
    keep: Container[Table] = (),
) -> Removed:
    """`histories` are rows of threads with this name. A turn is locked before its history."""
    counts: Counter[str] = Counter()
    tx.purge()
    if with_runs:
        _delete_runs(tx, tenant, name, counts, pick)
    histories = sorted(histories, key=lambda row: row.key)
    for alias in (alias_of(row.app, row.user_id, row.name) for row in histories if row.app):
        _delete_runs(tx, tenant, alias, counts, list)
        tombstones.drop_citations_if_unused(tx, tenant, alias)
    for row in histories:
        counts["threads"] += tombstones.delete_thread(tx, row.key, keep=keep)
        counts["effects"] += _erase_lone_effects(tx, row)
    tombstones.drop_citations_if_unused(tx, tenant, name)
    return Removed(runs=counts["runs"], effects=counts["effects"], threads=counts["threads"])


def delete_stored(
    tx: Tx, thread: ThreadRef, *, pick: Pick = list, keep_artifacts: bool = False
) -> None:
    """For a framework's own call that deletes a thread. Another framework's runs stay.

    Where apps and users may share a name, `pick` is given the runs that have that name, and
    returns the thread's own.
    """
    tenant, name = thread.tenant, thread.name
    turn = tx.get(turn_rows, key=turn_key(tenant, name), lock=True)
    is_ours = turn is not None and turn.framework == thread.framework
    found, keep = tx.find(threads, key=thread.key), [artifacts] if keep_artifacts else []
    delete(tx, tenant, name, found, with_runs=is_ours, pick=pick, keep=keep)


def users_of_runs(tx: Tx, tenant: str, thread: str) -> set[str | None]:
    """For a framework's own call to check, before it deletes a thread that has no history."""
    return {run.user_id for run in tx.find(runs, turn=turn_key(tenant, thread))}


def _delete_runs(tx: Tx, tenant: str, name: str, counts: Counter[str], pick: Pick) -> None:
    turn = turn_key(tenant, name)
    if tx.get(turn_rows, key=turn, lock=True) is None:
        return
    # The last first, so that cancelling one does not pass the turn to the next.
    own = sorted(pick(tx.find(runs, turn=turn)), key=lambda run: -run.position)
    doomed: dict[bytes, Row] = {}
    left = own[::-1]
    while left:
        if (run := left.pop()).key not in doomed and run.request is not None:
            doomed[run.key] = turns.cancel(tx, run, may_undo=False)
            left += _holding_text_of(tx, doomed[run.key])
    for effect in _effects_of(tx, doomed):
        counts["effects"] += tombstones.erase_effect(tx, effect.key, _WHY)
        if effect.turn and effect.state in (EffectState.UNKNOWN, EffectState.STARTED):
            # Without an intent, this is all that keeps a fork from sending it again.
            tx.update(effects, {"key": effect.key}, turn=effect.turn, user_key=effect.user_key)
    for run in doomed.values():
        tombstones.bury_run(tx, tx.get(runs, key=run.key))
        counts["runs"] += 1
    for run in doomed.values():
        # A child's own thread goes with it. One that it was sent to may be another conversation.
        if run.thread == run.id and run.turn != turn and not turns.has_runs(tx, run.turn):
            tombstones.drop_turn_if_unused(tx, run.turn)
            theirs = tx.find(threads, tenant=run.tenant, name=run.thread)
            counts["threads"] += delete(tx, run.tenant, run.thread, theirs, with_runs=False).threads
    tombstones.drop_turn_if_unused(tx, turn)


def _effects_of(tx: Tx, doomed: Collection[bytes]) -> list[Row]:
    """Their own, and those that they have met and whose own run is gone.

    One that an unfinished run of another thread has met stays: its replay needs the result. It
    then goes with that thread, or is pruned.
    """

    def may_go_on(key: bytes | None) -> bool:
        if key is None or key in doomed:
            return False
        return tx.get(runs, key=key).status not in (RunStatus.COMPLETED, RunStatus.CANCELLED)

    found = {effect.key: effect for run in doomed for effect in tx.find(effects, run=run)}
    met = {call.effect for run in doomed for call in tx.find(calls, run=run)} - found.keys()
    for effect in tx.among(effects, met):
        if effect.run and tx.get(runs, key=effect.run).request is None:
            found[effect.key] = effect
    return [
        effect
        for key, effect in sorted(found.items())
        if not any(may_go_on(call.run) for call in tx.find(calls, effect=key))
    ]


def _holding_text_of(tx: Tx, run: Row) -> list[Row]:
    """Its children, also the detached, its undos, and the handlers that have been told of it."""
    undos = {run.undo, *(effect.undo for effect in tx.find(effects, run=run.key))} - {None}
    # A notice that is still queued holds ids alone, and will find the run gone.
    notices = (turns.lock(tx, notice)[1] for notice in tx.find(runs, about=run.key))
    told = [notice for notice in notices if notice.attempt]
    return [*tx.find(runs, parent=run.key), *tx.among(runs, undos), *told]


def _erase_lone_effects(tx: Tx, thread: Row) -> int:
    """Those that were sent in it under the framework's own runner."""
    if thread.app and tx.find(threads, name=thread.name, user_key=thread.user_key):
        return 0  # they do not name their app, so they go with the user's last such session
    query = select(effects.c.key).where(
        effects.c.tenant == thread.tenant, effects.c.thread == thread.name, effects.c.run.is_(None)
    )
    if thread.user_key is not None:
        query = query.where(effects.c.user_key.is_(None) | (effects.c.user_key == thread.user_key))
    return sum(tombstones.erase_effect(tx, key, _WHY) for (key,) in tx.tuples(query))
