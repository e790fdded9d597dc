"""Lets a deadline of `HOUR` pass, without waiting for it."""

import time
from types import SimpleNamespace

from outlive.base import flow
from outlive.runs.tables import runs

HOUR = 3600


def pass_while_running(monkeypatch):
    """For the attempts that are under way. A later one starts from the new time."""
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 2 * HOUR)
    monkeypatch.setattr("outlive.runs.bounds.time", later)


def pass_while_parked(ledger):
    times = {column: column - 2 * HOUR for column in (runs.c.deadline_at, runs.c.due_at)}
    flow.run(ledger._store.write(lambda tx: tx.execute(runs.update().values(times)), fenced=False))
