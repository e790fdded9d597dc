"""What there is to know of a run beyond `Run`: its children, its bounds and its undo."""

from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal

from sqlalchemy import case, func, select

from outlive.db import Row, Store, Tx, leases
from outlive.db.records import Record, moment
from outlive.effects.model import EffectState, Undoing
from outlive.effects.tables import effects
from outlive.operating.roles import Role, role_of, title
from outlive.runs import family, views
from outlive.runs.model import Run, RunReason, RunStatus
from outlive.runs.tables import runs
from outlive.usage.tables import budgets

MOST_CHILDREN = 20

_FIRST = (
    RunStatus.FAILED,
    RunStatus.WAITING,
    RunStatus.RUNNING,
    RunStatus.QUEUED,
    RunStatus.CANCELLED,
    RunStatus.COMPLETED,
)
"""Where not all children are listed, the order in which they matter."""


class Relative(Record):
    id: str | None
    """None if it was erased or pruned."""
    agent: str
    status: RunStatus
    reason: RunReason | None
    dead: bool
    detached: bool


class Children(Record):
    counts: dict[str, int]
    """By status."""
    listed: tuple[Relative, ...]
    """At most `MOST_CHILDREN`. Failed and open ones come first."""

    @property
    def total(self) -> int:
        return sum(self.counts.values())


class Allowance(Record):
    """One measure of a budget."""

    run_id: str
    """The run that declares it: this one, or an ancestor."""
    of: str
    """`tokens`, `model_calls` or `amount`."""
    allowed: int | Decimal
    used: int | Decimal

    def describe(self) -> str:
        unit = "in charges" if self.of == "amount" else self.of.replace("_", " ")
        return f"{Decimal(self.used):,f} of {Decimal(self.allowed):,f} {unit}"


class UndoProgress(Record):
    run: Relative
    """The latest run that undoes this one, or an ancestor with it."""
    undone: int
    """How many of the effects that this run and its children sent have been taken back."""
    left: int

    def describe(self) -> str:
        if not (total := self.undone + self.left):
            return "no effect to take back"
        return f"{self.undone:,} of {total:,} effect{'s' * (total > 1)} taken back"


class RunDetails(Record):
    role: Role | None
    detached: bool
    children: Children
    due_at: datetime | None
    """When a queued run may start, if that is still ahead: after its delay, or for a retry."""
    deadline: datetime | None
    budget: tuple[Allowance, ...]
    undo: UndoProgress | None
    undoes_run: str | None
    undoes_effect: str | None


def circumstances(tx: Tx, store: Store, row: Row, run: Run) -> RunDetails:
    is_ahead = row.status == RunStatus.QUEUED and (row.due_at or 0) > tx.now
    role = role_of(row)
    what = run.input if role is Role.UNDO and isinstance(run.input, dict) else {}
    undone = tx.get(runs, key=bytes.fromhex(what["run"])) if "run" in what else None
    return RunDetails(
        role=role,
        detached=bool(row.detached),
        children=_children(tx, store, row),
        due_at=moment(row.due_at) if is_ahead else None,
        deadline=moment(row.deadline_at),
        budget=tuple(_allowances(tx, row)),
        undo=_undo(tx, store, row),
        undoes_run=(undone and undone.id) or None,
        undoes_effect=what.get("effect"),
    )


def _relative(tx: Tx, store: Store, row: Row) -> Relative:
    return Relative(
        id=row.id or None,
        agent=title(row),
        status=row.status,
        reason=views._reason(tx, row),
        dead=row.status == RunStatus.RUNNING and leases.owner_gone(tx, store.database, row),
        detached=bool(row.detached),
    )


def _children(tx: Tx, store: Store, parent: Row) -> Children:
    # As an expression, the tenant does not draw SQLite to its index.
    own = (runs.c.parent == parent.key) & (runs.c.tenant + "" == parent.tenant)
    counts = dict(tx.tuples(select(runs.c.status, func.count()).where(own).group_by(runs.c.status)))
    place = case(*((runs.c.status == status, place) for place, status in enumerate(_FIRST)))
    first = select(runs).where(own).order_by(place, runs.c.created_at, runs.c.id)
    return Children(
        counts={status.value: counts[status] for status in _FIRST if status in counts},
        listed=tuple(_relative(tx, store, row) for row in tx.all(first.limit(MOST_CHILDREN))),
    )


def _allowances(tx: Tx, run: Row) -> Iterator[Allowance]:
    key = run.budget
    while key is not None and (row := tx.get(budgets, run=key)) is not None:
        owner = run.id if key == run.key else tx.get(runs, key=key).id
        for of in ("tokens", "model_calls"):
            if (most := getattr(row, f"most_{of}")) is not None:
                yield Allowance(run_id=owner, of=of, allowed=most, used=getattr(row, of))
        if row.most_micros is not None:
            allowed, used = (Decimal(micros) / 10**6 for micros in (row.most_micros, row.micros))
            yield Allowance(run_id=owner, of="amount", allowed=allowed, used=used)
        key = row.within


def _undo(tx: Tx, store: Store, run: Row) -> UndoProgress | None:
    # The effects of a removed run no longer say whose they were.
    if run.undo is None or run.request is None or (undo := tx.get(runs, key=run.undo)) is None:
        return None
    tree = family.tree_of(run.key, detached=False)
    sent = effects.c.run.in_(select(tree.c.key)), effects.c.state != EffectState.FAILED
    tally = select(effects.c.undoing, func.count()).where(*sent).group_by(effects.c.undoing)
    counts = dict(tx.tuples(tally))
    undone = counts.pop(Undoing.DONE, 0)
    return UndoProgress(run=_relative(tx, store, undo), undone=undone, left=sum(counts.values()))
