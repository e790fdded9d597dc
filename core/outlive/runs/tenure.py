"""An attempt's hold on its run's row: the fence, the lease, and what it knows the row to be."""

from typing import Any

from sqlalchemy import bindparam, select

from outlive.db import Query, Row, Tx
from outlive.db.tx import row_of
from outlive.errors import LeaseLost
from outlive.runs import journal, turns
from outlive.runs.model import StepKind
from outlive.runs.tables import runs
from outlive.runs.tables import turns as turn_rows

_mine = (
    runs.c.key == bindparam("run"),
    runs.c.owner.is_not(None),
    runs.c.attempt == bindparam("claim"),
)
# Under a lock: with a plain read, a stale write could still commit after a takeover.
_FENCE = Query(select(runs.c.attempt).where(*_mine).with_for_update())
_KEEP_LEASE = Query(
    runs.update().where(*_mine, journal.IS_HALF_SPENT).values(due_at=journal.RENEWED)
)
_NOT_FOR_COMPLETING = frozenset({"due_at", "woken", "deaths", "deaths_alone", "watched"})
"""These change under a running run, and its completion does not read them."""

_BESIDE_ITS_QUEUE = frozenset(turn_rows.c.keys()) - {"key", "holder", "last_position"}


class Tenure:
    def __init__(self, run: Row, lease: float) -> None:
        self._run, self._lease = run, lease
        self._last_seq: int = run.last_seq
        self._is_known = True

    def lost(self) -> LeaseLost:
        return LeaseLost(
            f"Attempt {self._run.attempt} of run {self._run.id!r} is over: the run has ended, "
            "paused or been taken over. Nothing was written."
        )

    def check(self, tx: Tx) -> None:
        """Lock the run's row, and fail the transaction unless it is still this attempt's."""
        mine = {"run": self._run.key, "claim": self._run.attempt}
        if not tx.guess_any(_FENCE, **mine):
            tx.expect(self._require, _FENCE, **mine)
        tx.many(_KEEP_LEASE, [{**mine, "lease": self._lease}])

    def note(self, tx: Tx, kind: StepKind, name: str, **columns: Any) -> None:
        """Add an entry to the journal, which checks as much as `check` does."""
        self._note(tx, kind, name, check=self._require, lease=self._lease, **columns)

    def note_if_held(self, tx: Tx, kind: StepKind, name: str, **columns: Any) -> None:
        """It leaves the lease alone, since the attempt may be over."""
        self._note(tx, kind, name, **columns)

    def _note(self, tx: Tx, kind: StepKind, name: str, **entry: Any) -> None:
        run = self._run
        journal.note(tx, run.key, kind, name, claim=run.attempt, heard=self._hear, **entry)

    def _hear(self, seq: int) -> None:
        self._last_seq = max(self._last_seq, seq)

    def _require(self, locked: Row | None) -> None:
        if locked is None:
            raise self.lost()

    def lose_track(self) -> None:
        """The run's row is changing in some other way."""
        self._is_known = False

    def lock_to_complete(self, tx: Tx) -> tuple[Row, Row]:
        """`turns.lock`, for a run that has nothing left but to complete."""
        if not self._is_known:
            return turns.lock(tx, self._run)
        known = self._run._replace(last_seq=self._last_seq)
        last = {"key": known.turn, "holder": known.key, "last_position": known.position}
        turn = tx.guess_row(turn_rows, row_of(turn_rows, last), _BESIDE_ITS_QUEUE, key=known.turn)
        run = tx.guess_row(runs, known, _NOT_FOR_COMPLETING, key=known.key)
        tx.guess_now()
        return turn(), run()
