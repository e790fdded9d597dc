"""Whatever is done at once on PostgreSQL, no write waits for another in a circle."""

import contextlib
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from working import work_off_sync

from outlive import Applied, Ledger, current_run
from outlive.errors import DatabaseError, OutliveError
from outlive.history.transcripts import Transcript

pytestmark = pytest.mark.slow

IN_ORDER = ("outlive_turns", "outlive_runs", "outlive_effects", "outlive_threads")
BLOCKED = "SELECT count(*) FROM pg_locks WHERE NOT granted AND %s = ANY(pg_blocking_pids(pid))"


@pytest.fixture
def url(postgres_url):
    return postgres_url


class Shop:
    """An order has sent an effect, and has children that wait for a person, event and verdict."""

    def __init__(self, ledger):
        self.ledger = ledger

        @ledger.effect(intent="book:{name}", undo=lambda effect: None)
        def book(name):
            return name

        @ledger.effect(intent="refund:{name}", approval=True)
        def refund(name):
            return name

        @ledger.effect(intent="mail:{name}")
        def mail(name):
            raise TimeoutError

        @ledger.job
        def part(input):
            kind, name = input
            return {"refund": refund, "mail": mail, "event": current_run().wait_for}[kind](name)

        @ledger.job
        def order(name):
            book(name)
            kinds = ("refund", "mail", "event")
            for child in [current_run().start(part, [kind, name]) for kind in kinds]:
                child.result()

        @ledger.job
        def failing():
            raise ValueError

        self.jobs = order, part, failing

    def open(self, name):
        """What can then be done about it."""
        ledger, (order, _, failing) = self.ledger, self.jobs
        Transcript(ledger._store, "test", name, user=name).append(["Hello"])
        order.enqueue_sync(name, run_id=name, thread=name, user=name)
        failing.enqueue_sync(run_id=f"failing {name}", user=name)
        work_off_sync(ledger, *self.jobs)
        [wait] = (w for w in ledger.waits.list(status="open") if w.args == {"name": name})
        [doubt] = (e for e in ledger.effects.list(state="unknown") if e.args == {"name": name})
        return {
            "cancel": lambda: ledger.runs.cancel(name),
            "approve": lambda: ledger.waits.approve(wait, by="ann"),
            "signal": lambda: ledger.signal(name),
            "resolve": lambda: ledger.effects.resolve(doubt, Applied(None), by="ann"),
            "retry": lambda: ledger.runs.retry(f"failing {name}"),
            "undo": lambda: ledger.runs.undo(name, by="ann"),
            "erase": lambda: ledger.erase(user=name),
            "delete": lambda: ledger.threads.delete(name),
            "prune": lambda: ledger.prune(older_than=0),
            "work": lambda: work_off_sync(ledger, *self.jobs),
        }


@pytest.mark.parametrize(
    "steps",
    ["cancel", "resolve", "undo", "erase", "delete", "cancel prune"],
)
def test_a_write_that_waits_for_a_row_holds_none_that_comes_after_it(ledger, url, steps):
    actions = Shop(ledger).open("ann")
    *before, action = (actions[name] for name in steps.split())
    for one in before:
        one()
    with (
        ThreadPoolExecutor(1) as pool,
        psycopg.connect(url, autocommit=True) as watcher,
        psycopg.connect(url) as holder,
    ):
        found = (watcher.execute(f"SELECT '{t}', key FROM {t} ORDER BY key") for t in IN_ORDER)
        held, free, waited = [*itertools.chain(*found)], [], False
        for number, (table, key) in enumerate(held):
            holder.execute(f"SAVEPOINT s{number}")
            holder.execute(f"SELECT FROM {table} WHERE key = %s FOR UPDATE", [key])
        acting = pool.submit(action)
        while held:
            while not (
                acting.done() or watcher.execute(BLOCKED, [holder.info.backend_pid]).fetchone()[0]
            ):
                time.sleep(0.002)
            waited |= not acting.done()
            for table, key in free:
                watcher.execute(f"SELECT FROM {table} WHERE key = %s FOR UPDATE NOWAIT", [key])
            free.append(held.pop())
            holder.execute(f"ROLLBACK TO s{len(held)}")
        acting.result()
    assert waited


def test_steering_removing_and_working_at_once_give_no_deadlock(url):
    def act(action):
        try:
            action()
        except DatabaseError:
            raise
        except OutliveError:
            pass  # another was first

    with Ledger(url) as ledger, ThreadPoolExecutor(10) as pool:
        shop = Shop(ledger)
        for round in range(6):
            actions = [*shop.open(f"user {round}").values()]
            random.Random(round).shuffle(actions)
            list(pool.map(act, actions))
    with contextlib.closing(psycopg.connect(url, autocommit=True)) as watcher:
        stats = "SELECT numbackends, deadlocks FROM pg_stat_database WHERE datname = %s"
        # A connection reports its counts as it ends.
        while (found := watcher.execute(stats, [watcher.info.dbname]).fetchone())[0] > 1:
            time.sleep(0.01)
    assert found == (1, 0)


@pytest.mark.parametrize("timeout", [30, 0.0001])
def test_a_named_lock_that_is_asked_for_late_is_waited_for_in_its_turn(url, timeout):
    def op(tx):
        tx.lock(b"\x02")
        tx.lock(b"\x01")
        return "done"

    with Ledger(url, timeout=timeout) as ledger, psycopg.connect(url, autocommit=True) as holder:
        holder.execute("SELECT pg_advisory_lock(1)")
        writing = ledger._store.database.backend.submit(op)
        while not holder.execute(BLOCKED, [holder.info.backend_pid]).fetchone()[0]:
            assert not writing.done()
            time.sleep(0.002)
        assert holder.execute("SELECT pg_try_advisory_lock(2)").fetchone() == (True,)
    assert writing.result() == "done"
