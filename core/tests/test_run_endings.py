"""A heartbeat that comes just after a run has ended finds its lease gone."""

import threading

import pytest

from outlive import Ledger
from outlive.runs.execution import Execution


@pytest.fixture
def late_heartbeat(monkeypatch):
    """Holds the run's loop, from before its ending commits until the heartbeat has seen that."""
    noticed, end, on_lost = threading.Event(), Execution._end, Execution._on_lost

    def ending(self, *args):
        self._loop.call_soon_threadsafe(noticed.wait, 60)
        return end(self, *args)

    def losing(self):
        on_lost(self)
        noticed.set()

    monkeypatch.setattr(Execution, "_end", ending)
    monkeypatch.setattr(Execution, "_on_lost", losing)
    yield
    assert noticed.is_set()


async def test_a_late_heartbeat_does_not_hide_the_error_of_a_run(sqlite_url, late_heartbeat):
    with Ledger(sqlite_url, lease=1) as ledger:

        @ledger.job()
        async def job():
            raise RuntimeError("429")

        with pytest.raises(RuntimeError, match="429"):
            await job.run()
