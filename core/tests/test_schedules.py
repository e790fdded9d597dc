import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from outlive import Ledger, NotFound, ThreadOwnedByAnother, UsageError, current_run
from outlive.base import flow
from outlive.history import threads
from outlive.schedules.tables import schedules
from outlive.schedules.timing import Rule

BERLIN = ZoneInfo("Europe/Berlin")


async def test_three_workers_make_one_catch_up_run_of_three_missed_occurrences(ledger, url, age):
    def report(ledger):
        return ledger.job(
            lambda what: (what, current_run().data, current_run().user), name="report"
        )

    hourly = {"name": "hourly", "every": timedelta(hours=1), "user": "ann", "data": {"n": 1}}
    await report(ledger).schedule("sales", **hourly)
    age(3.5 * 3600)
    await report(ledger).schedule("sales", **hourly)  # as at every start of the application

    async def work():
        async with Ledger(url) as own:
            await own.worker(report(own), poll=0.01).run(until_idle=True)

    await asyncio.gather(work(), work(), work())
    (run,) = ledger.runs.list()
    assert (run.output, run.thread) == (("sales", {"n": 1}, "ann"), run.id)
    schedule = ledger.schedules.get("hourly")
    assert schedule.last_run_id == run.id
    assert round((schedule.next_at - run.created_at) / timedelta(hours=1), 1) == 0.5


async def test_a_one_off_time_runs_once_even_if_it_is_declared_again(ledger):
    job, at = ledger.job(lambda: None, name="job"), datetime(2020, 1, 1, tzinfo=UTC)
    for _ in range(2):
        await job.schedule(name="once", at=at, thread="t")
        await ledger.worker(job).run(until_idle=True)
    assert [(run.thread, run.status) for run in ledger.runs.list()] == [("t", "completed")]
    assert [schedule.next_at for schedule in ledger.schedules.list()] == [None]
    assert (ledger.schedules.delete("once"), ledger.schedules.delete("once")) == (True, False)


async def test_an_occurrence_that_is_refused_does_not_give_its_user_the_thread(ledger):
    job = ledger.job(lambda: None, name="job")
    job.framework = "chat"
    anns = threads.ThreadRef(ledger.tenant, "chat", "t", "ann")
    await flow.arun(ledger._store.write(lambda tx: threads.lock_or_create(tx, anns)))
    await job.schedule(name="once", at=datetime(2020, 1, 1, tzinfo=UTC), thread="t", user="bob")
    await ledger.worker(job).run(until_idle=True)
    await job.run(thread="t", user="ann")
    with pytest.raises(ThreadOwnedByAnother):
        await job.run(thread="t", user="bob")
    assert len(ledger.runs.list(user="ann")) == 1


async def test_a_time_zone_that_a_worker_lacks_does_not_stop_it(ledger, age, caplog):
    job = ledger.job(lambda: None, name="job")
    await job.schedule(name="abroad", cron="@daily")
    await flow.arun(ledger._store.write(lambda tx: tx.update(schedules, {}, timezone="No/Where")))
    await job.schedule(name="here", cron="@daily")
    age(86400)
    await ledger.worker(job).run(until_idle=True)
    assert [run.id.partition("@")[0] for run in ledger.runs.list()] == ["here"]
    assert ledger.schedules.get("abroad").next_at < datetime.now(UTC) + timedelta(minutes=2)
    assert "No/Where" in caplog.text


@pytest.mark.parametrize("first_day", [(2026, 3, 28), (2026, 10, 24)], ids=["forward", "back"])
@pytest.mark.parametrize("late", [0, 2700])
def test_a_change_of_the_clocks_neither_skips_nor_doubles_a_daily_run(first_day, late):
    rule = Rule.of("30 2 * * *", "Europe/Berlin", None, None)
    due, days = rule.first(datetime(*first_day, tzinfo=BERLIN).timestamp()), []
    for _ in range(3):
        days.append(datetime.fromtimestamp(due, BERLIN).day)
        due = rule.after(due, due + late)
    assert days == [first_day[2] + n for n in range(3)]


def test_a_clock_that_steps_back_repeats_no_occurrence():
    for rule in (Rule.of("@hourly", None, None, None), Rule.of(None, None, 3600, None)):
        assert rule.after(36000, now=30000) == 39600


@pytest.mark.parametrize(
    "when",
    [
        {},
        {"cron": "* * * * *", "every": 60},
        {"cron": "61 * * * *"},
        {"cron": "0 0 30 2 *"},
        {"cron": "0 3 * * *", "timezone": "Berlin"},
        {"every": 0},
        {"at": datetime(2030, 1, 1)},
    ],
)
def test_a_timing_that_makes_no_sense_is_refused(sqlite_ledger, when):
    with pytest.raises(UsageError):
        sqlite_ledger.job(lambda: None, name="job").schedule_sync(name="s", **when)


def work_off(job):
    asyncio.run(job.ledger.worker(job, poll=0.01).run(until_idle=True))


@pytest.mark.parametrize("every", [3600, 1800], ids=["unchanged", "changed"])
def test_a_pause_survives_the_next_declaration_and_skips_what_it_missed(ledger, sent, age, every):
    job = ledger.job(sent.append, name="report")
    job.schedule_sync("sales", name="hourly", every=3600)
    ledger.schedules.pause("hourly")
    declared = job.schedule_sync("sales", name="hourly", every=every)
    assert (declared.paused, declared.next_at) == (True, None)
    age(7200)
    work_off(job)
    assert not ledger.schedules.resume("hourly").paused
    work_off(job)
    assert sent == []
    age(every)
    work_off(job)
    assert sent == ["sales"]


def test_a_one_off_time_that_passed_in_a_pause_runs_once(ledger, sent):
    job = ledger.job(sent.append, name="report")
    job.schedule_sync("sales", name="once", at=datetime(2020, 1, 1, tzinfo=UTC))
    for _ in range(2):
        ledger.schedules.pause("once")
        work_off(job)
        ledger.schedules.resume("once")
        work_off(job)
    assert sent == ["sales"]


def test_run_now_adds_a_run_for_the_served_version_and_keeps_the_next_time(ledger, sent):
    before = ledger.job(print, name="report").schedule_sync("sales", name="daily", cron="@daily")
    work_off(job := ledger.job(sent.append, name="report", version="2"))
    run = ledger.schedules.run_now("daily")
    work_off(job)
    after = ledger.schedules.get("daily")
    assert (sent, after.next_at, after.last_run_id) == (["sales"], before.next_at, run.id)


@pytest.mark.parametrize("call", ["pause", "resume", "run_now"])
def test_steering_a_schedule_that_is_not_there_is_an_error(ledger, call):
    with pytest.raises(NotFound):
        getattr(ledger.schedules, call)("nightly")
