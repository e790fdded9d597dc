"""Writes that go to PostgreSQL in one round trip, and what becomes of a guess that is wrong."""

import contextvars
import math
import time

import pytest
from notes_table import write
from sqlalchemy import Column, Integer, MetaData, Table, select

from outlive import Ledger, current_run
from outlive.base import flow
from outlive.db import Query, guessing, leases
from outlive.db.pipeline import Pipeline
from outlive.db.query import Clock
from outlive.db.records import moment
from outlive.db.tx import row_of
from outlive.errors import DatabaseUnavailable, WriteInDoubt

notes = Table(
    "notes",
    MetaData(),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("stars", Integer),
)


def stored(ledger):
    return sorted(map(tuple, flow.run(ledger._store.read(lambda tx: tx.find(notes)))))


@pytest.fixture
def ledger(proxy, monkeypatch):
    monkeypatch.setattr(guessing, "_MOST_BEHIND", math.inf)  # however busy the machine is
    with Ledger(proxy.url) as ledger:
        write(ledger, lambda tx: notes.create(tx.sqlalchemy()))
        yield ledger


@pytest.fixture
def other(postgres_url):
    """Another process, for all that `ledger` can tell."""
    with Ledger(postgres_url) as ledger:
        yield ledger


@pytest.fixture
def trips(monkeypatch):
    """For each round trip, how many statements it has, or "refused"."""
    made, flush = [], Pipeline.flush

    def count(self):
        if self._queued:
            made.append(len(self._queued))
        try:
            flush(self)
        except Exception:
            made[-1] = "refused"
            raise

    monkeypatch.setattr(leases.Heartbeat, "_renew", lambda *_: None)
    monkeypatch.setattr(Pipeline, "flush", count)
    return made


def test_a_job_a_step_and_an_effect_take_one_round_trip_for_each_commit(ledger, trips):
    declared = ledger.effect(intent="send:{n}", name="send")(lambda n: "sent")
    placed = ledger.effect(name="placed")(lambda n: "sent")

    @ledger.job
    def job(n):
        current_run().step("one", int)
        declared(n), placed(n)

    job.run_sync(1)
    trips.clear()
    job.run_sync(2)
    # Of each commit's statements, five begin and end it.
    start, step, effect, effect_without_intent, end = [13], [8], [12, 12], [13, 12], [14]
    assert trips == start + step + effect + effect_without_intent + end


def test_a_run_on_a_named_thread_takes_one_more_to_read_whose_turn_it_is(ledger, trips):
    job = ledger.job(lambda: None, name="job")
    job.run_sync(thread="t")
    trips.clear()
    job.run_sync(thread="t")
    assert len(trips) == 3


@pytest.mark.parametrize(
    ("actual", "guess"),
    [((1, 5), (1, 4)), ((1, None), (1, 4)), ((1, 5), (1, None)), ((1, 5), None), (None, (1, 4))],
)
def test_nothing_of_a_wrong_guess_is_stored_and_it_is_not_made_again(ledger, trips, actual, guess):
    actual, guess = (
        one and row_of(notes, dict(zip(("number", "stars"), one, strict=True)))
        for one in (actual, guess)
    )
    if actual:
        write(ledger, lambda tx: tx.insert(notes, **actual._asdict()))

    def copy(tx, to):
        found = tx.guess_row(notes, guess, number=1)()
        tx.insert(notes, number=to, stars=found and found.stars)
        return found

    assert [write(ledger, lambda tx, to=to: copy(tx, to)) for to in (2, 3)] == [actual] * 2
    assert stored(ledger)[-2:] == [(to, actual and actual.stars) for to in (2, 3)]
    assert trips.count("refused") == 1


@pytest.mark.parametrize("then", ["inserts", "returns", "raises", "lends"])
def test_a_row_that_was_taken_to_be_missing_is_found_whatever_the_operation_does(ledger, then):
    write(ledger, lambda tx: tx.insert(notes, number=1, stars=5))
    borrowed = []

    def op(tx):
        if (row := tx.guess_free(notes, number=1)) is not None:
            return row.stars
        if then == "inserts":
            tx.insert(notes, "ignore", number=1)
        elif then == "raises":
            raise LookupError
        elif then == "lends":
            borrowed.append(tx.sqlalchemy())
        return "missing"

    assert (write(ledger, op), borrowed) == (5, [])


def test_an_error_that_rests_on_a_guess_is_raised_only_if_that_was_right(ledger):
    def op(tx):
        return tx.guess_row(notes, None, number=1)().stars

    with pytest.raises(AttributeError):
        write(ledger, op)
    write(ledger, lambda tx: tx.insert(notes, number=1, stars=5))
    assert write(ledger, op) == 5


@pytest.mark.parametrize("then", [lambda tx: None, lambda tx: tx.find(notes)], ids=["", "reads"])
@pytest.mark.parametrize("off_by", [-60, 60])
def test_a_write_has_the_servers_time_after_a_clock_was_set(ledger, off_by, then):
    ask = Query(select(Clock()))
    before = flow.run(ledger._store.read(lambda tx: tx.scalar(ask)))
    ledger._store.database.backend._experience.clock.note(time.monotonic(), before + off_by)
    now = write(ledger, lambda tx: (tx.guess_now(), tx.now, then(tx))[1])
    assert before <= now <= flow.run(ledger._store.read(lambda tx: tx.scalar(ask)))


def test_a_clock_that_was_not_read_for_long_or_only_slowly_is_not_guessed(monkeypatch):
    clock, at = guessing.ServerClock(), [100.0]
    monkeypatch.setattr(guessing.time, "monotonic", lambda: at[0])
    clock.note(99.0, 5000.0)
    assert clock.guess() is None
    clock.note(99.999, 5000.5)
    at[0] += 10
    assert 5010.49 < clock.guess() <= 5010.5
    at[0] += 1000
    assert clock.guess() is None


def test_a_run_does_not_get_a_signal_that_another_process_sent_before_it(ledger, other):
    job = ledger.job(lambda waits: waits and current_run().wait_for("paid"), name="job")
    job.run_sync(False)
    other.signal("paid")
    assert job.run_sync(True).status == "waiting"


def test_a_run_has_the_settings_that_another_process_has_just_saved(ledger, other):
    job = ledger.job(lambda: current_run().settings.values, name="job")
    assert job.run_sync().output == {}
    other.settings.update("job", {"model": "new"}, by="ann")
    assert job.run_sync().output == {"model": "new"}


def test_a_run_that_ends_passes_the_turn_to_one_that_another_process_has_queued(ledger, other):
    later = other.job(lambda: "second", name="later")
    job = ledger.job(
        lambda: contextvars.Context().run(later.enqueue_sync, thread="t").id, name="job"
    )

    assert later.resume_sync(job.run_sync(thread="t").output, timeout=0).output == "second"


def test_a_write_that_reaches_the_server_after_it_was_made_again_is_not_stored(ledger, proxy):
    numbers = iter(range(1, 9))
    deliver = proxy.hold_transaction()
    write(ledger, lambda tx: tx.insert(notes, number=next(numbers)))
    deliver()
    assert stored(ledger) == [(2, None)]


def test_a_write_that_was_given_up_does_not_land_after_a_later_one(ledger, proxy, other):
    def rate(stars):
        return lambda tx: tx.insert(notes, "update", number=1, stars=stars)

    with Ledger(proxy.url, timeout=0.2) as impatient:
        write(impatient, rate(1))
        deliver, proxy.refusing = proxy.hold_transaction(), True
        with pytest.raises(WriteInDoubt):
            write(impatient, rate(2))
    write(other, rate(3))
    deliver()
    assert stored(other) == [(1, 3)]


def test_a_run_for_a_time_that_has_just_passed_is_not_delayed(ledger):
    job = ledger.job(lambda: None, name="job")
    job.enqueue_sync()
    now = flow.run(ledger._store.read(lambda tx: tx.now))
    ledger._store.database.backend._experience.clock.note(time.monotonic(), now - 0.5)
    assert job.enqueue_sync(at=moment(now)).reason == "unserved"


def test_a_write_on_a_connection_that_is_known_to_be_lost_is_not_in_doubt(proxy, ledger):
    with Ledger(proxy.url, timeout=0.2) as impatient:
        write(impatient, lambda tx: tx.insert(notes, number=1))
        proxy.refusing = True
        proxy.cut()
        with pytest.raises(DatabaseUnavailable) as caught:
            write(impatient, lambda tx: tx.insert(notes, number=2))
    assert not isinstance(caught.value, WriteInDoubt)
