"""Which workers could take a run."""

from sqlalchemy import select

from outlive.db import Query, Row, Tx
from outlive.db.database import Database
from outlive.runs.tables import serves_tenant, workers

_ALL = Query(select(workers))


def all_workers(tx: Tx) -> list[Row]:
    """Their entries, also those that have expired."""
    return tx.in_first_shard(_ALL)


def _is_for(worker: Row, run: Row) -> bool:
    return bool((worker.agent, worker.version) == (run.agent, run.version))


class AbleWorkers:
    """For one transaction. With the `database`, it also knows who has died within a lease."""

    def __init__(self, tx: Tx, database: Database | None = None) -> None:
        self._tx, self._database = tx, database
        self._owners: dict[tuple[bytes, str], set[str]] = {}

    def serving(self, run: Row) -> set[str]:
        """The processes that have a live worker for it, as `Backend.owner` names them."""
        if (kind := (run.agent_key, run.tenant)) not in self._owners:
            if self._tx.shard:
                known = [row for row in all_workers(self._tx) if _is_for(row, run)]
            else:
                known = self._tx.find(workers, agent=run.agent, version=run.version)
            live = (row for row in known if serves_tenant(row, run.tenant) and self._lives(row))
            self._owners[kind] = {row.owner for row in live}
        return self._owners[kind]

    def _lives(self, worker: Row) -> bool:
        is_dead = self._database is not None and self._database.backend.is_dead(worker.owner)
        return bool(worker.due_at > self._tx.now and not is_dead)
