"""Storing a reply's text as it is produced, without ever holding up the model.

One thread writes for all of a process's runs, so a hundred replies share each commit.
"""

import os
import threading
import time
import weakref

from sqlalchemy import select

from outlive.base import flow
from outlive.base.telemetry import log
from outlive.db import Row, Store, Tx
from outlive.db.database import Database
from outlive.errors import OutliveError
from outlive.runs.tables import runs
from outlive.streams.tables import drafts

PACE = 0.02
"""Seconds from one write to the next."""
_BATCH = 256


class Draft:
    """Any thread may call its methods."""

    def __init__(self, store: Store, run: Row, id: str, agent: str | None) -> None:
        self.store, self.run, self.id, self.agent = store, run, id, agent
        self.pieces: list[str] = []
        self.stored = 0, 0
        """How many of its pieces, and of its characters, the database has."""
        self.is_closed = self.is_given_up = False

    def add(self, text: str) -> None:
        if text and not self.is_closed:
            self.pieces.append(text)
            _scribe(self.store.database).take(self)

    def close(self) -> str:
        """Before its reply is committed, which takes the lock under which this is heeded."""
        self.is_closed = True
        return "".join(self.pieces)

    def give_up(self) -> None:
        if self.pieces and not self.is_given_up:
            self.is_closed = self.is_given_up = True
            _scribe(self.store.database).take(self)


class _Scribe:
    def __init__(self) -> None:
        self._due: dict[Draft, None] = {}
        self._lock = threading.Lock()
        self._is_writing = False

    def take(self, *due: Draft) -> None:
        with self._lock:
            self._due.update(dict.fromkeys(due))
            if self._due and not self._is_writing:
                threading.Thread(target=self._work, name="outlive-scribe", daemon=True).start()
                self._is_writing = True

    def _work(self) -> None:
        while True:
            with self._lock:
                due, self._due = list(self._due), {}
                if not due:
                    self._is_writing = False
                    return
            for alike in due[0].store.database.by_shard(due, lambda draft: draft.run.tenant):
                for start in range(0, len(alike), _BATCH):
                    self._store(alike[start : start + _BATCH])
            time.sleep(PACE)

    def _store(self, due: list[Draft]) -> None:
        if not (due := [draft for draft in due if draft.is_given_up or not draft.is_closed]):
            return
        try:
            written = flow.run(due[0].store.write(lambda tx: _write(tx, due), fenced=False))
        except Exception as error:
            # Nothing is lost: the next piece, or the recorded reply, brings this text too.
            log.warning(
                "Live text was not stored: %s", error, exc_info=not isinstance(error, OutliveError)
            )
            return
        for draft, stored in written.items():
            draft.stored = stored
        self.take(*(draft for draft in due if draft not in written))


def _write(tx: Tx, due: list[Draft]) -> dict[Draft, tuple[int, int]]:
    """A run whose row another transaction holds is left out, so that this one waits for none."""
    keys = sorted({draft.run.key for draft in due})
    query = select(*runs.c["key", "attempt", "owner", "drafted"]).where(runs.c.key.in_(keys))
    free = {row.key: row for row in tx.all(query.with_for_update(skip_locked=True))}
    numbers = {key: row.drafted or 0 for key, row in free.items()}
    written, rows = {}, []
    for draft in due:
        if (run := free.get(draft.run.key)) is None:
            continue
        count, offset = written[draft] = draft.stored
        pieces = draft.pieces[count:]
        if run.owner is None or run.attempt != draft.run.attempt:
            continue
        if draft.is_given_up:
            payload = None
        elif pieces and not draft.is_closed:
            text = "".join(pieces)
            payload = draft.store.pack([draft.agent, offset, text], "A reply's text")
            written[draft] = count + len(pieces), offset + len(text)
        else:
            continue
        numbers[run.key] += 1
        rows.append(
            {"run": run.key, "number": numbers[run.key], "draft": draft.id, "payload": payload}
        )
    tx.insert_many(drafts, rows)
    for key in {row["run"] for row in rows}:
        tx.update(runs, {"key": key}, drafted=numbers[key])
    return written


_scribes: weakref.WeakKeyDictionary[Database, _Scribe] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_scribes.clear)


def _scribe(database: Database) -> _Scribe:
    return _scribes.get(database) or _scribes.setdefault(database, _Scribe())
