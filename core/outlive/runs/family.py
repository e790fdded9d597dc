"""A run's children, and theirs."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from sqlalchemy import CTE, bindparam, literal_column, select

from outlive.db import Query, Row, Tx
from outlive.runs import journal
from outlive.runs.model import ENDED, RunStatus, StepKind
from outlive.runs.tables import runs, steps


def tree_of(run: Any, *, detached: bool = True) -> CTE:
    """The `key` and `depth` of the run and of its descendants, with or without the `detached`."""
    root: Any = select(runs.c.key, literal_column("0").label("depth")).where(runs.c.key == run)
    tree, child = root.cte("tree", recursive=True), runs.alias("child")
    below = select(child.c.key, tree.c.depth + literal_column("1")).where(
        child.c.parent == tree.c.key
    )
    whole: CTE = tree.union_all(below if detached else below.where(child.c.detached.is_(None)))
    return whole


_attached = tree_of(bindparam("run", type_=runs.c.key.type), detached=False)
_ATTACHED = Query(
    select(runs)
    .join(_attached, _attached.c.key == runs.c.key)
    .order_by(_attached.c.depth, runs.c.key)
)
_OPEN_CHILDREN = Query(
    select(runs)
    .where(runs.c.parent == bindparam("run"), runs.c.status.not_in(sorted(ENDED)))
    .order_by(runs.c.created_at)
)
_STARTED = Query(
    select(steps.c.detail).where(
        steps.c.run == bindparam("run"),
        steps.c.kind == StepKind.NOTE,
        steps.c.name == journal.CHILD,
    )
)
_TAG = 8


def attached(tx: Tx, run: bytes) -> list[Row]:
    """The run, and then its descendants that are not detached, by their depth."""
    return tx.all(_ATTACHED, run=run)


def led_to(tx: Tx, top: bytes, but: Collection[bytes] = ()) -> Iterator[bytes]:
    """The run, and all that it has started or asked for, as its children or not, and so on.

    A key has no row if its run is in another shard or ledger, or a schedule has yet to make it.
    """
    seen, left = {top, *but}, [top]
    while left:
        yield (run := left.pop())
        for (detail,) in tx.tuples(_STARTED, run=run):
            if (key := bytes.fromhex(detail)) not in seen:
                seen.add(key)
                left.append(key)


def ancestors(tx: Tx, run: Row) -> Iterator[Row]:
    while run.parent is not None:
        yield (run := tx.get(runs, key=run.parent))


def tags(children: Iterable[bytes]) -> bytes | None:
    return b"".join(sorted(key[:_TAG] for key in children)) or None


def is_parked_on(parent: Row, child: bytes) -> bool:
    return parent.status == RunStatus.WAITING and child[:_TAG] in (parent.awaits or b"")


def awaited(tx: Tx, run: Row) -> tuple[list[Row], bool]:
    """The open children that a run is parked on, and whether any other of them has ended."""
    if run.status != RunStatus.WAITING or run.awaits is None:
        return [], False
    wanted = {run.awaits[at : at + _TAG] for at in range(0, len(run.awaits), _TAG)}
    found = [row for row in tx.all(_OPEN_CHILDREN, run=run.key) if row.key[:_TAG] in wanted]
    return found, len(found) < len(wanted)


def waiting_under(tx: Tx, run: Row) -> Iterator[Row]:
    """The run if it is parked, and the parked descendants that it waits for."""
    left = deque([run])
    while left:
        if (one := left.popleft()).status == RunStatus.WAITING:
            yield one
            left += awaited(tx, one)[0]
