"""The run that undoes another, or one effect. It goes by the effects' rows, and replays nothing."""

import functools
from collections.abc import Iterable
from typing import Any

from outlive.base import background, flow
from outlive.db import Row, Store, Tx
from outlive.effects import states
from outlive.effects.declared import Declared
from outlive.effects.model import EffectState, Undoing
from outlive.effects.tables import effects
from outlive.errors import OutliveError
from outlive.kernel.attempt import Attempt
from outlive.kernel.effects.effect_undo import take_back
from outlive.kernel.program import Finished, Program
from outlive.kernel.retries import Retries
from outlive.runs import failures, family, journal, turns, undo_requests
from outlive.runs.model import Run, RunReason
from outlive.runs.tables import contents, runs
from outlive.runs.terms import NO_TERMS


class UndoIncomplete(OutliveError):
    """It fails the undo's run, so that `status` shows it."""


def program_of(declared: Declared, served_with: str) -> Program:
    async def load_output(run: Run) -> Any:
        return run.output

    return Program(
        name=undo_requests.AGENT,
        version=served_with,
        versions=frozenset({served_with}),
        options=None,
        refused_options={},
        report_unknown=False,
        retries=Retries(),
        execute=functools.partial(_execute, declared),
        load_output=load_output,
        terms=NO_TERMS,
        declared=declared,
    )


def _tree(undo: Row, rows: list[Row]) -> list[Row]:
    """A run that undoes itself goes on, and keeps the children that it starts later."""
    root, *rest = rows
    kept = {root.key: root}
    for row in rest:
        is_later = row.parent == undo.parent and row.created_at > undo.created_at
        if row.parent in kept and not is_later:
            kept[row.key] = row
    return list(kept.values())


def subjects(tx: Tx, store: Store, undo: Row) -> list[Row]:
    """The effects that an undo is about, and that may have happened, newest first."""
    if (content := tx.get(contents, run=undo.key)) is None:  # it was erased or pruned meanwhile
        return []
    what = store.unpack(content.input)
    if "effect" in what:
        return happened(tx.find(effects, key=bytes.fromhex(what["effect"])))
    sent = sent_by(tx, _tree(undo, family.attached(tx, bytes.fromhex(what["run"]))))
    return [row for row in sent if row.run != undo.parent or row.began_at <= undo.created_at]


def sent_by(tx: Tx, tree: Iterable[Row]) -> list[Row]:
    return happened(row for run in tree for row in tx.find(effects, run=run.key))


def happened(rows: Iterable[Row]) -> list[Row]:
    found = (row for row in rows if row.state != EffectState.FAILED)
    return sorted(found, key=lambda row: (row.began_at, row.key), reverse=True)


def stop_work(tx: Tx, undo: Row, run: bytes) -> None:
    """After this no run of the tree sends anything, or can be retried."""
    for row in _tree(undo, turns.lock_tree(tx, tx.get(runs, key=run))):
        if row.key != undo.parent:
            row = turns.cancel_alone(tx, row, None, may_undo=False)
            tx.change(runs, row, undo=row.undo or undo.key)
            states.give_up_unsent(tx, row.key, "its run was undone")


def _leave(undo: Row, effect: bytes, tx: Tx) -> None:
    """Whoever waits for this undo to take the effect back can go on."""
    if (row := tx.get(effects, key=effect, lock=True)).undo == undo.key:
        states.wake_blocked_runs(tx, tx.change(effects, row, undo=None))


async def _execute(declared: Declared, attempt: Attempt, _: dict[str, Any]) -> Finished:
    store, undo, what, errors = attempt.store, attempt.row, attempt.input, []
    attempt.trail.checks_path = True
    if "run" in what:
        run = bytes.fromhex(what["run"])
        await flow.arun(store.write(lambda tx: stop_work(tx, undo, run), fenced=False))

    def reserve(tx: Tx) -> tuple[list[Row], float]:
        undo_requests.reserve(tx, undo, found := subjects(tx, store, undo))
        # A refusal stands until a person asks again.
        asked_at = 0 if what["by"] == undo_requests.BY_ITSELF else undo.created_at
        return found, journal.last_moved(tx, undo.key, [RunReason.RETRY]) or asked_at

    rows, since = await flow.arun(store.write(reserve, fenced=False))
    for row in rows:
        try:
            if row.undoing == Undoing.DONE or (policy := declared.undoing(row)) is None:
                continue
            work = take_back(attempt, policy, row.key, what["by"], since)
            if flow.is_async(policy.undo):
                await background.outcome(background.spawn(flow.arun(work)))
            else:
                await background.in_thread(functools.partial(flow.run, work))
        except Exception as error:
            # It is known to stand, like one that has no undo, and that holds up no other.
            errors.append(f"{row.name} (effect {row.key.hex()}): {failures.describe(error)}")
            await flow.arun(store.write(functools.partial(_leave, undo, row.key), fenced=False))
    if errors:
        raise UndoIncomplete(f"{len(errors)} could not be undone. {' '.join(errors[:10])}")
    return Finished(None, None, None)
