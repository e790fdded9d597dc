"""What the view of a run needs from other rows."""

from collections.abc import Callable, Sequence

from outlive.db import Row, Store, Tx
from outlive.plans import plan_storage
from outlive.plans.model import Plan
from outlive.plans.tables import plans
from outlive.runs.able_workers import AbleWorkers
from outlive.runs.model import RunStatus
from outlive.runs.tables import contents, runs
from outlive.waits import asking
from outlive.waits.model import WaitStatus
from outlive.waits.tables import waits


class ViewExtras:
    """For `rows` it is read at once, with one statement to a table. For any other, when asked."""

    def __init__(self, tx: Tx, rows: Sequence[Row] = ()) -> None:
        self._tx, self.staff = tx, AbleWorkers(tx)
        keys = [row.key for row in rows]
        self._contents: dict[bytes, Row] = dict.fromkeys(keys) | {
            c.run: c for c in tx.among(contents, keys, by="run")
        }
        self._planless = {*keys} - {one.run for one in tx.among(plans, keys, ("run",), by="run")}
        parents = {row.parent for row in rows if row.parent}
        self._ids = {row.key: row.id for row in tx.among(runs, parents, ("key", "id"))}
        self._waits: dict[bytes, list[Row]] = {
            row.key: [] for row in rows if row.status == RunStatus.WAITING
        }
        for wait in tx.among(waits, self._waits, by="run", status=WaitStatus.OPEN):
            self._waits[wait.run].append(wait)

    def know(self, content: Row, *, may_have_plan: bool) -> None:
        """For the transaction that has written it."""
        self._contents[content.run] = content
        if not (may_have_plan or self._tx.guess_row(plans, None, run=content.run)()):
            self._planless.add(content.run)

    def content_soon(self, run: bytes) -> Callable[[], Row]:
        if run in self._contents:
            return lambda: self._contents[run]
        return self._tx.get_soon(contents, run=run)

    def id_of(self, run: bytes) -> str:
        return str(self._ids[run] if run in self._ids else self._tx.get(runs, key=run).id)

    def open_waits(self, run: bytes) -> list[Row]:
        """Oldest first."""
        if (rows := self._waits.get(run)) is None:
            rows = self._tx.find(waits, run=run, status=WaitStatus.OPEN)
        rows = sorted(rows, key=lambda row: (row.created_at, row.id))
        return [row for row in rows if not asking.is_overdue(self._tx, row)]

    def plan(self, store: Store, run: bytes) -> Plan | None:
        return None if run in self._planless else plan_storage.load(self._tx, store, run)
