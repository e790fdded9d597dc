"""Storing a plan at a cost that goes by the change, and not by the plan.

A small plan's row is written at each change. A large one's falls behind while an attempt goes on,
and names the entry of the journal after which its changes are found. The attempt's end folds them
into the row.
"""

import contextlib
import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import ValidationError
from sqlalchemy import bindparam, select

from outlive import values
from outlive.db import Query, Row, Store, Tx
from outlive.db.damage import unreadable
from outlive.errors import UnreadableValue, UnstorableValue
from outlive.plans import changes
from outlive.plans.model import Plan, PlanStep
from outlive.plans.tables import plans
from outlive.runs.model import StepKind
from outlive.runs.tables import runs, steps

SMALL = 16_384
"""In bytes, before compression."""

_END = 2**62
_LAST_SEQ = Query(select(runs.c.last_seq).where(runs.c.key == bindparam("run")))
_CHANGES = Query(
    select(steps)
    .where(steps.c.run == bindparam("run"), steps.c.kind == StepKind.PLAN)
    .where(steps.c.seq > bindparam("after"), steps.c.seq <= bindparam("through"))
    .order_by(steps.c.seq)
)


@dataclass(frozen=True)
class PlanThatNeedsANewerOutlive:
    """In a row that is behind. An older build cannot import this, and so takes up no stale plan."""

    after: int


class Known(NamedTuple):
    plan: Plan | None
    seq: int
    """The entry of the journal as of which it holds."""
    is_behind: bool
    """Whether the row is."""


def load(tx: Tx, store: Store, run: bytes) -> Plan | None:
    """For showing."""
    return _load(tx, store, run, _END, strict=False).plan


def _load(tx: Tx, store: Store, run: bytes, through: int, *, strict: bool) -> Known:
    if (row := tx.get(plans, run=run)) is None:
        return Known(None, through, False)
    fields = store.unpack(row.plan, strict=strict)
    try:
        plan, behind = Plan.model_validate(fields), fields.get("behind")
    except ValidationError as error:
        raise unreadable("The run", "plan") from error
    if behind is None:
        return Known(plan, through, False)
    later = tx.all(_CHANGES, run=run, after=behind.after, through=through)
    return Known(_changed(store, plan, later, strict=strict), through, True)


def _changed(store: Store, plan: Plan | None, entries: list[Row], *, strict: bool) -> Plan | None:
    for entry in entries:
        about, given = changes.of_entry(entry.name, store.unpack(entry.value, strict=strict))
        plan = changes.apply(plan, entry.name, about, given)
    return plan


def _fields(plan: Plan) -> dict[str, Any]:
    """Plain ones, so that the stored form does not depend on where the classes live."""
    listed = [{**dict(step), "status": str(step.status)} for step in plan.steps]
    return {**dict(plan), "steps": listed}


class Keeper:
    """An attempt's copy of its plan.

    Each use checks it against the journal, since tasks may change the plan at once, and a write
    that was cancelled may have been committed.
    """

    def __init__(self, store: Store, run: bytes) -> None:
        self._store, self._run = store, run
        self._known: Known | None = None
        self._lent: dict[str, tuple[PlanStep, PlanStep]] = {}

    @property
    def was_used(self) -> bool:
        return self._known is not None

    def keep(self, known: Known) -> Plan | None:
        """Take what `read` or `change` gave, once its transaction is over."""
        if self._known is None or self._known.seq < known.seq:
            self._known = known
        return known.plan

    def read(self, tx: Tx) -> Known:
        return self._as_of(tx, tx.scalar(_LAST_SEQ, run=self._run), self._known)

    def _as_of(self, tx: Tx, seq: int, known: Known | None) -> Known:
        if known is not None and known.seq >= seq:
            return known
        if known is not None:
            later = tx.all(_CHANGES, run=self._run, after=known.seq, through=seq)
            if not later or (known.is_behind and all(one.name != changes.SET for one in later)):
                plan = _changed(self._store, known.plan, later, strict=True)
                return Known(plan, seq, known.is_behind)
        return _load(tx, self._store, self._run, seq, strict=True)

    def change(self, tx: Tx, name: str, about: Any, given: Any) -> Known:
        """In the transaction that has just numbered the change's entry."""
        seq = tx.scalar(_LAST_SEQ, run=self._run)
        known = self._as_of(tx, seq - 1, self._known)
        plan = changes.apply(known.plan, name, about, copy.deepcopy(given))
        if known.is_behind and name != changes.SET:
            return Known(plan, seq, True)
        fields = _fields(plan)
        if is_large := len(values.dumps(fields, "The plan")) > SMALL:
            fields["behind"] = PlanThatNeedsANewerOutlive(seq)
        self._save(tx, fields)
        return Known(plan, seq, is_large)

    def fold(self, tx: Tx) -> None:
        """At the attempt's end, under the lock on its run. If that fails, nothing is lost."""
        if self._known is not None and self._known.is_behind:
            with contextlib.suppress(UnreadableValue, UnstorableValue):
                self._save(tx, _fields(changes.existing(self.read(tx).plan)))

    def _save(self, tx: Tx, fields: dict[str, Any]) -> None:
        tx.insert(plans, "update", run=self._run, plan=self._store.pack(fields, "The plan"))

    def lend(self, plan: Plan) -> Plan:
        """A copy for the user's code, which may alter a result. One that it has not is reused."""
        lent = []
        for step in plan.steps:
            pair = self._lent.get(step.id)
            if pair is None or pair[0] is not step or pair[1].result != step.result:
                pair = self._lent[step.id] = step, step.model_copy(deep=True)
            lent.append(pair[1])
        return plan.model_copy(update={"steps": tuple(lent), "inputs": copy.deepcopy(plan.inputs)})
