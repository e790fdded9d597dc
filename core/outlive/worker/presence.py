"""A worker's entry in the database, from which a run can be shown as unserved."""

from collections.abc import Callable, Iterable

from outlive.base.flow import Flow
from outlive.base.names import digest, new_id
from outlive.db import Store, Tx, leases
from outlive.decisions.deciding import this_process
from outlive.runs.tables import agent_key, workers
from outlive.worker.duties import Duty

_FORGET_AFTER = 3600


class Presence:
    def __init__(self, store: Store) -> None:
        self._store = Store(store.database, pinned=0)  # so an idle worker renews one shard's rows
        self._id = new_id()
        self._serves: dict[bytes, Duty] = {}
        self._leases: list[leases.Lease] = []
        self.announced = False

    def announce(self, duties: Iterable[Duty], alive: Callable[[], bool]) -> Flow[None]:
        database = self._store.database
        self._serves = {digest(self._id, one.program.name, one.version): one for one in duties}

        def write(tx: Tx) -> None:
            tx.execute(workers.delete().where(workers.c.due_at < tx.now - _FORGET_AFTER))
            for key, (program, version, tenant) in self._serves.items():
                tx.insert(
                    workers,
                    "update",
                    key=key,
                    worker=f"{this_process()}/{self._id[:6]}",
                    agent=program.name,
                    version=version,
                    agent_key=agent_key(program.name, version, tenant),
                    attempt=0,
                    owner=database.backend.owner,
                    due_at=tx.now + database.lease,
                    started_at=tx.now,
                )

        yield from self._store.write(write, fenced=False)
        self._drop_leases()
        self._leases = [
            leases.heartbeat(database).hold(
                leases.Lease(workers, key, 0, 0, alive, self._forgotten)
            )
            for key in self._serves
        ]
        self.announced = True

    def _forgotten(self) -> None:
        self.announced = False

    def _drop_leases(self) -> None:
        for lease in self._leases:
            leases.heartbeat(self._store.database).drop(lease)

    def withdraw(self) -> Flow[None]:
        self._drop_leases()
        self.announced = False
        gone = workers.delete().where(workers.c.key.in_(self._serves))
        yield from self._store.write(lambda tx: tx.execute(gone), fenced=False)
