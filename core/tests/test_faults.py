"""Bad input is refused, and a bad row, value or exception costs no more than its own run."""

import asyncio
import contextlib
import json
import math
import signal
import sqlite3
import sys
import threading
import zoneinfo
from datetime import UTC, datetime, timedelta, timezone

import pytest
from sqlalchemy import text

from outlive import (
    AgentSettings,
    Applied,
    Ledger,
    NotApplied,
    OutcomeUnknown,
    TryAgain,
    UnreadableValue,
    UsageError,
    current_run,
    generate_key,
    values,
)
from outlive.base import alarm, background, flow
from outlive.db import envelope
from outlive.effects import reconciling
from outlive.effects.tables import effects
from outlive.plans.tables import plans
from outlive.runs.tables import contents, run_key, runs, steps
from outlive.schedules.tables import schedules
from outlive.schedules.timing import Rule
from outlive.waits.tables import waits

BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")
BAD = run_key("default", "bad")


def change(ledger, table, where, **values):
    flow.run(ledger._store.write(lambda tx: tx.update(table, where, **values)))


async def work(ledger, *jobs):
    await ledger.worker(*jobs, poll=0.01).run(until_idle=True)


@pytest.mark.parametrize(
    "when",
    [
        {"at": datetime.min.replace(tzinfo=UTC)},
        {"at": datetime.max.replace(tzinfo=UTC)},
        {"at": datetime(9999, 12, 31, 23, tzinfo=timezone(timedelta(hours=-5)))},
        *({"every": every} for every in (1e-320, math.nan, math.inf, 1e11, 10**5000)),
        {"cron": "1" * 900 + " * * * *"},
        {"cron": "² * * * *"},
        {"cron": "@daily", "timezone": "Europe"},
    ],
    ids=lambda when: "-".join(when),
)
async def test_an_extreme_schedule_is_not_stored(sqlite_ledger, when):
    job = sqlite_ledger.job(lambda: None, name="job")
    with pytest.raises(UsageError):
        await job.schedule(name="s", **when)
    assert sqlite_ledger.schedules.list() == []


async def test_a_schedule_whose_run_the_database_refuses_holds_up_no_other(ledger):
    ran = []
    job = ledger.job(lambda name: ran.append(name), name="job")
    for name in ("first", "bad", "last"):
        await job.schedule(name, name=name, every=3600)
        change(ledger, schedules, {"name": name}, due_at=1.0)
    refusing = {
        "sqlite": "CREATE TRIGGER no BEFORE INSERT ON outlive_runs WHEN new.id LIKE 'bad@%' "
        "BEGIN SELECT raise(ABORT, 'no'); END",
        "postgresql": "ALTER TABLE outlive_runs ADD CHECK (id NOT LIKE 'bad@%')",
    }
    flow.run(ledger._store.write(lambda tx: tx.execute(text(refusing[tx.dialect.name]))))
    await work(ledger, job)
    assert sorted(ran) == ["first", "last"]


@pytest.mark.slow
async def test_no_stored_schedule_stops_a_worker_or_breaks_the_list(ledger):
    rows = [
        {"cron": "nonsense", "every": None},
        {"cron": "0 0 * * *", "timezone": "Mars/Olympus", "every": None},
        {"cron": "0 0 * * *", "timezone": "../etc", "every": None},
        *({"every": every} for every in (None, 0.0, -1.0, math.inf)),
        {"input": b"\x02"},
        {"every": 1e300},
        {"due_at": -1e300},
        {"every": None, "at": 1e300},
    ]
    job = ledger.job(lambda _: None, name="job")
    for number, columns in enumerate([*rows, {}]):
        await job.schedule(number, name=f"s{number:02}", every=3600)
        change(ledger, schedules, {"name": f"s{number:02}"}, **{"due_at": 1.0} | columns)
    await work(ledger, job)
    listed = ledger.schedules.list()
    assert [bool(one.damaged) for one in listed] == [True] * 9 + [False] * 3
    assert ledger.runs.get(listed[-1].last_run_id).status == "completed"
    assert "cannot be read" in ledger.runs.get(listed[7].last_run_id, allow_damaged=True).error
    assert (await job.schedule(0, name="s00", every=60)).damaged == ()


@pytest.mark.parametrize("day", [datetime(2026, 3, 28), datetime(2026, 10, 24)])
def test_a_six_field_cron_has_one_occurrence_on_the_day_of_a_clock_change(day):
    rule, times = Rule.of("15 30 2 * * *", "Europe/Berlin", None, None), []
    now = day.replace(tzinfo=BERLIN).timestamp()
    for _ in range(3):
        times.append(datetime.fromtimestamp(now := rule.after(now, now), BERLIN))
    assert [(one.day - day.day, one.second) for one in times] == [(0, 15), (1, 15), (2, 15)]


def test_zones_are_known_on_a_machine_without_their_files():
    zoneinfo.reset_tzpath([])
    zoneinfo.ZoneInfo.clear_cache(only_keys=["Asia/Seoul"])  # other tests hold other zones
    try:
        assert Rule.of("0 9 * * *", "Asia/Seoul", None, None).first(1) == 86400
    finally:
        zoneinfo.reset_tzpath()


@pytest.mark.slow
@pytest.mark.parametrize(
    "columns", [{"last_seq": -1}, {"last_seq": 1}, {"reason": "?"}, {"created_at": 1e300}], ids=str
)
async def test_a_bad_run_row_holds_up_no_other_run(ledger, columns):
    job = ledger.job(lambda: current_run().wait_for("go"), name="job")
    for id in ("bad", "good"):
        await job.run(run_id=id)
    ledger.signal("go")
    change(ledger, runs, {"key": BAD}, **columns)
    await work(ledger, job)
    assert [run.status for run in ledger.runs.list() if run.id == "good"] == ["completed"]


async def test_a_bad_effect_row_breaks_no_list_and_no_worker(ledger):
    charge = ledger.effect(intent="charge:{n}", name="charge")(lambda n: n)
    charge(1), charge(2)
    bad, good = (bytes.fromhex(effect.id) for effect in ledger.effects.list())
    for key in (bad, good):
        change(ledger, effects, {"key": key}, state="started", owner="gone", due_at=1.0)
    change(ledger, effects, {"key": bad}, last_seq=0)
    assert [effect.state for effect in ledger.effects.list()] == ["started", "unknown"]


def test_any_flipped_bit_is_noticed_or_changes_nothing():
    sealed = envelope.seal(content := b'{"cents":500}', "A value")
    for at in range(len(sealed)):
        for bit in range(8):
            harmed = sealed[:at] + bytes([sealed[at] ^ 1 << bit]) + sealed[at + 1 :]
            with contextlib.suppress(UnreadableValue):
                assert envelope.unseal(harmed) == content


def test_a_sound_record_has_the_digest_that_it_had_before_records_could_be_damaged():
    assert "damaged" not in values.canonical(AgentSettings(agent="a"))


PARTS = [
    (contents, "input"),
    (contents, "data"),
    (steps, "value"),
    (steps, "trace"),
    (plans, "plan"),
    (effects, "call"),
    (effects, "result"),
    (waits, "shown"),
    (waits, "answer"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("table", "column"), PARTS, ids=[f"{t}.{c}" for t, c in PARTS])
async def test_a_damaged_run_stops_alone_whatever_its_code_catches(ledger, table, column):
    sent = []
    pay = ledger.effect(name="pay")(lambda how: sent.append((current_run().id, how)))

    @ledger.job
    def job(order):
        run = current_run()
        try:
            run.plan.set("Pay", ["pay"])
            run.step("look", lambda: order)
            pay(run.data)
            run.ask("Done?")
        except Exception:
            pay("again")

    for id in ("bad", "good"):
        [wait] = (await job.run(17, data="once", run_id=id)).waits
        ledger.waits.answer(wait, "yes", by="ann")
    where = {"run": BAD} | ({"kind": "step"} if table is steps else {})
    change(ledger, table, where, **{column: "{" if column == "trace" else b"\x02x"})
    await work(ledger, job)
    bad, good = ledger.runs.list()
    assert (bad.status, good.status) == ("failed", "completed")
    assert bad.error.startswith("UnreadableValue") and "'bad'" in bad.error
    assert sent == [("bad", "once"), ("good", "once")]


def test_a_damaged_effect_still_spends_its_intent_as_it_was_spelled(sqlite_ledger):
    sent = []
    pay = sqlite_ledger.effect(intent="pay:{at:%F %H}", name="pay")(lambda at: sent.append(at))
    pay(at := datetime(2026, 5, 1, 12, tzinfo=UTC))
    change(sqlite_ledger, effects, {"name": "pay"}, call=b"\x02x")
    with pytest.raises(UnreadableValue):
        pay(at.astimezone(BERLIN))
    assert sent == [at]


async def test_a_run_that_has_lost_its_contents_fails_alone(sqlite_ledger):
    job = sqlite_ledger.job(lambda _: None, name="job")
    for id in ("bad", "good"):
        await job.enqueue(1, run_id=id)
    flow.run(sqlite_ledger._store.write(lambda tx: tx.delete(contents, run=BAD)))
    await work(sqlite_ledger, job)
    assert [run.status for run in sqlite_ledger.runs.list()] == ["failed", "completed"]


async def test_a_damaged_wait_is_not_answered_and_a_damaged_output_not_returned(sqlite_url):
    with Ledger(sqlite_url, keys=generate_key(), encrypt=True) as ledger:
        job = ledger.job(lambda: current_run().ask("Size?"), name="job")
        [wait] = (await job.run(run_id="asks")).waits
        change(ledger, waits, {"id": wait.id}, shown=b"\x01[1]")
        with pytest.raises(UnreadableValue, match=wait.id):
            ledger.waits.answer(wait, "L", by="ann")
        echo = ledger.job(lambda: 1, name="echo")
        await echo.run(run_id="bad")
        change(ledger, contents, {"run": BAD}, outcome=b"\x01{")
        with pytest.raises(UnreadableValue, match="'bad' is damaged"):
            await echo.run(run_id="bad")
        with pytest.raises(UnreadableValue, match="'bad' is damaged"):
            ledger.runs.get("bad")


def refuse(*_):
    raise RuntimeError("no")


HOSTILE = {
    **dict.fromkeys(["__str__", "__repr__", "__reduce__", "__reduce_ex__", "__format__"], refuse),
    **dict.fromkeys(["__getstate__", "__eq__", "__hash__", "__iter__", "__dir__"], refuse),
    **dict.fromkeys(["args", "__dict__", "__notes__", "__cause__"], property(refuse)),
    **dict.fromkeys(["__getattr__", "__setattr__", "__bool__"], refuse),
    "__len__": lambda _: 0,
}
globals().update(
    {f"Bad{name}": type(f"Bad{name}", (Exception,), {name: how}) for name, how in HOSTILE.items()}
)


@pytest.mark.slow
@pytest.mark.parametrize("name", HOSTILE)
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
async def test_an_exception_that_cannot_be_examined_is_like_any_other(
    sqlite_ledger, name, is_async
):
    ledger, kind, calls = sqlite_ledger, globals()[f"Bad{name}"], []

    def fail(what):
        calls.append(what)
        raise kind("text")

    def catching():
        try:
            current_run().step("s", fail, "step")
        except kind:
            calls.append("caught")
        current_run().wait_for("go")

    def make(fn, name):
        async def wrapper():
            return fn()

        return ledger.job(wrapper if is_async else fn, name=name)

    unsure = ledger.effect(name="unsure", reconcile=lambda _: fail("reconcile"))(fail)
    ledger.on("run.ended", name="handler")(lambda notice: notice.run.id == "raises" and fail("on"))
    bodies = {"raises": lambda: fail("job"), "catches": catching, "sends": lambda: unsure("effect")}
    jobs = [make(fn, id) for id, fn in bodies.items()]
    for job in jobs:
        await job.enqueue(run_id=job.name)
    async with ledger.worker(*jobs, poll=0.01):
        for job in jobs:
            [_ async for _ in ledger.runs.follow(job.name)]
        ledger.signal("go")
        [_ async for _ in ledger.runs.follow("catches")]
    raises, catches, sends = (ledger.runs.get(id) for id in bodies)
    assert (raises.status, raises.attempt) == ("failed", 1) and kind.__name__ in raises.error
    assert (catches.status, catches.error, sends.reason) == ("completed", None, "unknown")
    assert [calls.count(what) for what in ("job", "step", "caught", "effect")] == [1, 1, 2, 1]


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("on_main", [True, False], ids=["main", "thread"])
def test_a_sync_caller_gives_up_on_a_reconcile_that_hangs(
    sqlite_ledger, monkeypatch, is_async, on_main
):
    monkeypatch.setattr(reconciling, "LONGEST_ANSWER", 0.01)
    ended = threading.Event()

    async def silent(_):
        await asyncio.Event().wait()

    @sqlite_ledger.effect(intent="x", reconcile=silent if is_async else lambda _: ended.wait())
    def charge():
        raise TimeoutError

    try:
        with pytest.raises(OutcomeUnknown):
            charge() if on_main else background.on_thread(charge).result()
    finally:
        ended.set()


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
async def test_a_reconcile_that_swallows_its_interruption_gives_no_verdict(
    sqlite_ledger, monkeypatch, is_async
):
    monkeypatch.setattr(reconciling, "LONGEST_ANSWER", 0.05)
    sent = []

    def find(_):
        with contextlib.suppress(BaseException):  # as a bare `except:` does
            threading.Event().wait()
        return NotApplied()

    async def find_async(_):
        with contextlib.suppress(BaseException):
            await asyncio.Event().wait()
        return NotApplied()

    def charge():
        sent.append(1)
        raise TimeoutError

    async def charge_async():
        charge()

    guard = sqlite_ledger.effect(
        intent="x", reconcile=find_async if is_async else find, settle_after=0
    )
    with pytest.raises(OutcomeUnknown):
        await guard(charge_async)() if is_async else guard(charge)()
    assert sent == [1]


def test_no_alarm_is_set_where_its_signal_could_not_come(monkeypatch):
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    try:
        assert not alarm.is_available()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    assert alarm.is_available()
    # A server that embeds Python may first import `threading` on a request's thread.
    monkeypatch.setattr(threading, "main_thread", threading.current_thread)
    assert not background.on_thread(alarm.is_available).result()


def test_a_scripts_reconcile_can_use_what_is_tied_to_its_thread(sqlite_ledger):
    with contextlib.closing(sqlite3.connect(":memory:")) as bank:

        def find(_):
            return Applied(bank.execute("SELECT 17").fetchone()[0])

        @sqlite_ledger.effect(intent="x", reconcile=find)
        def charge():
            raise TimeoutError

        assert charge() == 17


@pytest.mark.slow
async def test_numbers_and_cursors_beyond_a_database_are_refused(ledger):
    job = ledger.job(lambda: None, name="job")
    await job.run(run_id="r")
    ledger.memory.remember("tea", user="ann")
    lists = [
        *(
            getattr(ledger, one).list
            for one in ["runs", "effects", "waits", "schedules", "threads", "usage"]
        ),
        lambda **page: ledger.memory.list(user="ann", **page),
        lambda **page: ledger.settings.versions("job", **page),
    ]
    parts = [10**30, math.nan, math.inf, True, None, [], {}, "\0", "\ud800"]
    made_up = [json.dumps([one] * n) for one in parts for n in (1, 2, 3) if one != 10**30 or n == 1]
    for listing in lists:
        assert listing(limit=sys.maxsize - 1) == listing()
        for limit in (sys.maxsize, 10**5000, math.inf, 0, "1"):
            with pytest.raises(UsageError, match="at most 9,223"):
                listing(limit=limit)
        for after in (*made_up, "[" * 100_000, '"abc"', 7):
            with pytest.raises(UsageError, match="cursor"):
                listing(after=after)
    assert ledger.runs.steps("r", limit=sys.maxsize) == ledger.runs.steps("r")
    assert ledger.runs.steps("r", after=sys.maxsize) == []
    assert len(ledger.memory.recall("tea", user="ann", limit=sys.maxsize)) == 1
    await ledger.worker(job, concurrency=10**30).run(until_idle=True)
    for number in (10**5000, -(10**30), math.nan, math.inf, "x"):
        for call in (
            lambda n: ledger.runs.steps("r", limit=n),
            lambda n: ledger.runs.steps("r", after=n),
            lambda n: ledger.runs.follow("r", after=n),
            lambda n: ledger.settings.get("job", version=n),
            lambda n: ledger.memory.recall("tea", user="ann", limit=n),
            lambda n: ledger.threads.messages("r", limit=n),
            lambda n: ledger.prune(older_than=n),
            lambda n: job.enqueue_sync(priority=n),
            lambda n: job.enqueue_sync(delay=n),
            lambda n: job.enqueue_sync(at=n),
            lambda n: ledger.usage.total(since=n),
            lambda n: TryAgain(after=n),
        ):
            with pytest.raises(UsageError):
                call(number)
    with pytest.raises(UsageError, match="less than 1e11"):
        ledger.prune(older_than=1e11)
