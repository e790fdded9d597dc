"""Asking for an undo. It is a run of its own, so it survives, waits and shows as any run does."""

import itertools
from collections.abc import Callable, Iterable
from typing import TypeAlias

from sqlalchemy import bindparam, select

from outlive.db import Query, Row, Tx
from outlive.effects.model import Undoing
from outlive.effects.tables import effects
from outlive.runs import family
from outlive.runs.model import ENDED, RunStatus
from outlive.runs.new_rows import Request, create_alone, traceparent_of
from outlive.runs.tables import run_key, runs

AGENT = "outlive.undo"
"""Its version is the name of the agent, or of the effect, whose workers have the functions."""

BY_ITSELF = "undo_on"
"""As who has asked."""

IsThrough: TypeAlias = Callable[[Row], bool]
"""Whether a completed undo has left nothing that another could take back."""

_RECENT = 50
"""How many of a thread's runs are searched for an undo, so that a long thread costs no more."""
_undo = runs.alias("undo")
_BEFORE = Query(
    select(runs.c.key, runs.c.undo, _undo.c.status, _undo.c.version)
    .join(_undo, _undo.c.key == runs.c.undo)
    .where(runs.c.turn == bindparam("turn"))
    .where(runs.c.position.between(bindparam("first"), bindparam("last")))
    .order_by(runs.c.position)
)


def before(tx: Tx, run: Row) -> list[Row]:
    """Its thread's recent runs that have an undo, with that undo's `status` and `version`."""
    return tx.all(_BEFORE, turn=run.turn, first=run.position - _RECENT, last=run.position - 1)


def _never(_: Row) -> bool:
    return False


def ask_for_run(tx: Tx, run: Row, by: str, is_through: IsThrough = _never) -> Row:
    """For an ended run, which can then no longer be retried. Returns that run as it is now."""
    what = {"run": run.key.hex(), "by": by}
    undo = ask(tx, run, run.agent, what, is_through, run.heard)
    for one in family.attached(tx, run.key):
        reserve(tx, undo, tx.find(effects, run=one.key))
    return tx.change(runs, run, undo=undo.key)


def reserve(tx: Tx, undo: Row, subjects: Iterable[Row]) -> None:
    """From now on no new call is answered with these, and no other undo takes them back."""
    for effect in subjects if undo.status not in ENDED else ():
        is_left = effect.undoer is not None and effect.undoing != Undoing.DONE
        if is_left and effect.undo != undo.key and open_undo_of(tx, effect) is None:
            tx.change(effects, effect, undo=undo.key)


def open_undo_of(tx: Tx, effect: Row) -> Row | None:
    undo = effect.undo and tx.get(runs, key=effect.undo)
    return undo if undo and undo.status not in ENDED else None


def ask(
    tx: Tx,
    subject: Row,
    served_with: str,
    what: dict[str, str],
    is_through: IsThrough,
    heard: str | None = None,
) -> Row:
    """For a run or an effect whose row is locked: its latest undo if that will do, or a new one."""
    latest = None
    for number in itertools.count(1):
        id = f"undo-{subject.key.hex()[:24]}-{number}"
        if (found := tx.get(runs, key=run_key(subject.tenant, id))) is None:
            break
        latest = found
    if latest is not None and latest.request is not None:
        has_completed = latest.status == RunStatus.COMPLETED
        if latest.status not in ENDED or (has_completed and is_through(latest)):
            return latest
    about = subject.tenant, id, AGENT, served_with, subject.user_id, what
    started_by = traceparent_of(tx, getattr(subject, "run", subject.key))  # an effect has a run
    return create_alone(tx, Request.of_job(*about, started_by, heard=heard))


def of_lone_effect(name: str, undoer: bytes | None) -> str:
    """The version for an effect that no run sent, which only a worker with its `undo` serves."""
    return name if undoer is None else f"{name} {undoer.hex()}"
