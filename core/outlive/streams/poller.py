"""Waiting for runs to change. One thread polls for all of a process's readers."""

import functools
import itertools
import os
import threading
import time
import weakref
from typing import Any, NamedTuple, cast

from outlive.base import flow
from outlive.base.bells import Bells
from outlive.base.flow import Flow
from outlive.db import Row, Store, Tx
from outlive.db.database import Database
from outlive.runs.model import RunStatus
from outlive.runs.tables import runs

PACE = 0.02
"""Seconds from one look at running runs to the next."""
_OTHERS_EVERY = 0.1
_SHARE = 0.05
"""However many runs are watched, looking takes about this much of the time, for each of the two."""


class Sight(NamedTuple):
    """A run as a reader last saw it."""

    key: bytes
    tenant: str
    last_seq: int
    drafted: int | None
    status: str
    ready: bool | None

    @classmethod
    def of(cls, run: Row) -> "Sight":
        return cls(*(getattr(run, name) for name in cls._fields))

    @classmethod
    def from_afar(cls, run: Row) -> "Sight":
        """It stays the same for as long as the run is running, whatever that says."""
        is_running = run.status == RunStatus.RUNNING
        return cls(run.key, run.tenant, 0, None, run.status, None) if is_running else cls.of(run)


class _Poller:
    def __init__(self) -> None:
        self.bells = Bells()
        self._lock = threading.Lock()
        self._is_looking = False

    def start(self, database: Database) -> bool:
        with self._lock:
            if not self._is_looking:
                about: dict[str, Any] = {"name": "outlive-poller", "daemon": True}
                threading.Thread(target=self._work, args=[database], **about).start()
                self._is_looking = True
        return False

    def _work(self, database: Database) -> None:
        due = {True: 0.0, False: 0.0}
        quiet_since = time.monotonic()
        while True:
            time.sleep(PACE)
            with self._lock:
                if topics := cast(list[tuple[Sight, ...]], self.bells.topics()):
                    quiet_since = time.monotonic()
                elif time.monotonic() - quiet_since > 1:  # readers are away while they read
                    self._is_looking = False
                    return
            for is_running, pause in ((True, 0), (False, _OTHERS_EVERY)):
                if (now := time.monotonic()) >= due[is_running]:
                    began = time.thread_time()  # not the clock, which runs on while readers work
                    alike = [t for t in topics if (t[0].status == RunStatus.RUNNING) == is_running]
                    self._look(database, alike)
                    due[is_running] = now + max(pause, (time.thread_time() - began) / _SHARE)

    def _look(self, database: Database, topics: list[tuple[Sight, ...]]) -> None:
        if not topics:
            return
        rows: list[Row] = []
        for alike in database.by_shard(itertools.chain(*topics), lambda sight: sight.tenant):
            look = functools.partial(_runs, {sight.key for sight in alike})
            try:
                rows += flow.run(Store(database, alike[0].tenant).read(look, single=True))
            except Exception:
                time.sleep(_OTHERS_EVERY)  # each reader meets the error itself
        now = {*map(Sight.of, rows), *map(Sight.from_afar, rows)}
        for sights in topics:
            if not now.issuperset(sights):
                self.bells.ring(sights)


def _runs(keys: set[bytes], tx: Tx) -> list[Row]:
    return tx.among(runs, keys, Sight._fields)


_pollers: weakref.WeakKeyDictionary[Database, _Poller] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_pollers.clear)


def changed(database: Database, sights: tuple[Sight, ...], seconds: float) -> Flow[None]:
    """Return once one of the runs is no longer so, or after `seconds`. The first sets the pace."""
    poller = _pollers.get(database) or _pollers.setdefault(database, _Poller())
    return poller.bells.wait(sights, lambda: poller.start(database), seconds)
