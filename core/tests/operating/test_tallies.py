"""The numbers that the console shows, and what they cost."""

import contextlib
from collections import Counter
from datetime import timedelta
from decimal import Decimal

import pytest
from clicking import signed_in, words
from metering import analyze, copy_rows, metered, unique, write

from outlive import EffectWaiting, Ledger, UsageError, WaitFor, current_run
from outlive.db import Tx
from outlive.effects.tables import effects
from outlive.operating import tallies
from outlive.operating.overview import concerns
from outlive.operating.tallies import awaited_events, count_effects, count_inbox, count_runs
from outlive.operating.timeline import timeline
from outlive.operating.trends import trends
from outlive.runs.tables import run_key, runs
from outlive.usage.tables import usage

HOUR = 3600


def change(ledger, table, *where, **values):
    write(ledger, lambda tx: tx.execute(table.update().where(*where).values(**values)))


def change_run(ledger, id, **values):
    change(ledger, runs, runs.c.key == run_key("default", id), **values)


def orphan(ledger, run_id):
    gone = {"state": "started", "owner": "gone", "due_at": 1.0, "doubt": False}
    change(ledger, effects, effects.c.run_id == run_id, **gone)


@pytest.fixture
def statements(monkeypatch):
    def count(work):
        made, bound = [], Tx._bound
        with monkeypatch.context() as patch:
            patch.setattr(Tx, "_bound", lambda *args: made.append(1) or bound(*args))
            work()
        return len(made)

    return count


def test_a_filter_counts_what_its_list_would_hold_under_the_others(ledger, shop):
    shop.echo.run_sync("hi", user="ann", thread="t")
    shop.echo.enqueue_sync("later", user="ann")
    shop.refund.run_sync("17", user="ann", thread="t", run_id="r")
    shop.refund.run_sync("18", run_id="orphaned")
    shop.refund.run_sync("19", user="ann", thread="t", tenant="acme")
    ledger.effect(name="mail", intent="mail")(lambda: None)()
    ledger.job(lambda: ledger.effect(name="note")(lambda: None)(), name="gone").run_sync(user="bob")
    ledger.erase(user="bob")
    orphan(ledger, "orphaned")

    def check(count, records, state, name, /, **given):
        found = count(ledger, **given)
        for field, counts in ((state, found.states), (name, found.names)):
            listed = Counter(getattr(one, field) for one in records.list(**given | {field: None}))
            assert +Counter(counts) == listed, given
        assert not found.partial

    for given in ({}, {"state": "unknown"}, {"name": "mail"}, {"run_id": "r"}):
        check(count_effects, ledger.effects, "state", "name", **given)
    for given in ({"status": "waiting"}, {"agent": "echo"}, {"parent": "r"}, {"thread": "t"}, {}):
        check(count_runs, ledger.runs, "status", "agent", **given)
        check(count_runs, ledger.runs, "status", "agent", **given, user="ann")
    assert list(count_effects(ledger).names.items()) == [("pay_back", 2), ("mail", 1)]
    with pytest.raises(UsageError, match="status must be one of"):
        count_runs(ledger, status="done")


def test_counting_stops_at_a_cap_and_says_so(ledger, shop, monkeypatch):
    for _ in range(4):
        shop.echo.run_sync("hi", user="ann")
    shop.ask.run_sync()
    monkeypatch.setattr(tallies, "MOST_COUNTED", 3)
    whole = count_runs(ledger)
    assert (whole.partial, whole.states["completed"], whole.states["waiting"]) == ({"states"}, 3, 1)
    monkeypatch.setattr(tallies, "MOST_COUNTED", 6)
    monkeypatch.setattr(tallies, "MOST_READ_FOR_NAMES", 2)
    whole = count_runs(ledger)
    assert (whole.partial, whole.names) == ({"names"}, {"echo": 2, "ask": 1})
    assert not count_runs(ledger, status="waiting").partial


def test_the_inbox_and_the_events_count_only_what_still_waits(ledger, shop, age):
    @ledger.effect(intent="ship:{order}")
    def ship(order):
        raise WaitFor("stocked")

    shop.credit.run_sync(1)
    ledger.job(lambda: current_run().wait_for("late", timeout=HOUR), name="late").run_sync()
    age(49 * HOUR)
    for tenant in ("acme", "default"):
        for job in (shop.ask, *[shop.listen] * 3, ledger.job(lambda: ship("17"), name=tenant)):
            job.run_sync(tenant=tenant)
        shop.credit.run_sync(2, tenant=tenant)
        for order in ("17", "18"):
            shop.refund.run_sync(order, run_id=order, tenant=tenant)
    orphan(ledger, "17")
    change(ledger, effects, effects.c.run_id == "18", flagged=True)
    assert count_inbox(ledger) == {"unknown": 2, "flagged": 1, "approval": 1, "question": 1}
    with pytest.raises(EffectWaiting):
        ship("outside a run")
    assert list(awaited_events(ledger).items()) == [("shipped", 3), ("stocked", 2)]
    assert awaited_events(ledger, limit=1) == {"shipped": 3}


def check_tenants(ledger):
    ledger.job(lambda: None, name="job").enqueue_sync(tenant="d")
    ledger.scoped("c").effect(name="mail", intent="mail")(lambda: None)()
    ledger.scoped("b").memory.remember("Likes tea", user="ann")
    ledger.scoped("a").usage.charge("fee", 1, key="k")
    assert tallies.tenants(ledger) == ["a", "b", "c", "d"]
    assert tallies.tenants(ledger, limit=2) == ["a", "b"]
    assert tallies.tenants(ledger.scoped("c")) == ["c"]


def test_a_tenant_is_known_by_anything_that_it_has_to_show(ledger):
    check_tenants(ledger)


@pytest.mark.slow
@pytest.mark.unmigrated
def test_tenants_are_found_in_every_shard(postgres_url):
    with Ledger(postgres_url, schema="agents", shards=2) as ledger:
        check_tenants(ledger)


def test_runs_and_usage_fall_into_the_step_in_which_they_began(ledger, shop):
    shop.echo.run_sync("hi", run_id="on the edge")
    shop.echo.run_sync("hi", run_id="too old")
    shop.echo.run_sync("hi", tenant="acme")
    ledger.runs.cancel(shop.ask.run_sync(run_id="cancelled").id)
    shop.ask.run_sync()
    with contextlib.suppress(RuntimeError):
        shop.flaky.run_sync()
    for key, tenant in (("a", "default"), ("b", "default"), ("c", "acme")):
        ledger.scoped(tenant).usage.charge("fee", "0.25", key=key)
    change(ledger, usage, model_calls=1, input_tokens=10, output_tokens=5)

    step = timedelta(days=3650)  # so that no step ends while this test runs
    edge = trends(ledger, span=step, buckets=1).buckets[0].start.timestamp()
    assert edge % step.total_seconds() == 0
    change_run(ledger, "on the edge", created_at=edge)
    change_run(ledger, "cancelled", created_at=edge - 0.001)
    change_run(ledger, "too old", created_at=edge - step.total_seconds() - 1)
    found = trends(ledger, span=2 * step, buckets=2)
    assert found.step == step
    assert found.buckets[1].start <= found.at < found.buckets[1].start + step
    assert [tuple(dict(one).values())[1:] for one in found.buckets] == [
        (0, 0, 1, 0, 0, 0, 0),
        (1, 1, 0, 1, 30, 2, Decimal("0.5")),
    ]


def test_the_queue_goes_by_age_and_the_oldest_of_each_kind_is_named(ledger, shop):
    for age in (-HOUR, 300, 301, 2 * HOUR, 48 * HOUR):
        shop.echo.enqueue_sync("later", run_id=str(age))
        change_run(ledger, str(age), due_at=runs.c.due_at - age)
    shop.echo.enqueue_sync("later", tenant="acme")
    shop.ask.run_sync(tenant="acme")
    for turn in ("first", "second"):
        shop.listen.run_sync(run_id=f"{turn} event")
        shop.refund.run_sync(turn, run_id=f"{turn} unknown")
        shop.credit.run_sync(1, run_id=f"{turn} approval")
    orphan(ledger, "first unknown")

    found = trends(ledger, span=timedelta(hours=1), buckets=2)
    assert (found.queue, found.oldest_queued.id) == ((0, 0, 2, 0, 1, 1), str(48 * HOUR))
    assert [(one.kind, one.name, one.run_id) for one in found.oldest_waiting] == [
        ("event", "shipped", "first event"),
        ("unknown", "pay_back", "first unknown"),
        ("approval", "give_credit", "first approval"),
    ]
    assert ledger.effects.get(found.oldest_waiting[1].id).args == {"order": "first"}
    assert ledger.waits.get(found.oldest_waiting[2].id).tool == "give_credit"


def test_a_page_of_runs_takes_no_statement_for_each_run(ledger, shop, statements):
    family = ledger.job(lambda: current_run().start(shop.echo, "hi").result(), name="family")

    def add():
        family.run_sync()
        shop.ask.run_sync()
        shop.echo.enqueue_sync("later")
        return statements(ledger.runs.list)

    assert add() == add()
    shop.refund.run_sync("17")
    listed = ledger.runs.list()
    assert listed == [ledger.runs.get(run.id) for run in listed]


def test_a_timeline_takes_no_statement_for_each_effect(ledger, statements):
    mail = ledger.effect(name="mail")(lambda n: n)
    job = ledger.job(lambda count: [mail(n) for n in range(count)], name="job")
    few, more = (job.run_sync(count).id for count in (1, 3))
    assert statements(lambda: timeline(ledger, few)) == statements(lambda: timeline(ledger, more))


def test_what_needs_a_person_is_found_without_reading_what_went_well(ledger, shop):
    ledger.job(lambda: ledger.effect(name="mail")(lambda: None)(), name="job").run_sync()
    for table, keys in ((runs, ("key", "turn")), (effects, ("key", "intent_key", "run"))):
        model = write(ledger, lambda tx, table=table: tx.first(table.select()))
        copy_rows(ledger, table, model, range(1500), lambda n, k=keys: dict.fromkeys(k, unique(n)))
    shop.refund.run_sync("17")
    shop.echo.enqueue_sync("later")
    with contextlib.suppress(RuntimeError):
        shop.flaky.run_sync()
    analyze(ledger, [runs, effects])
    with metered(ledger) as counts:
        assert len(concerns(ledger)) == len(concerns(ledger.scoped("default"))) == 3
        assert count_inbox(ledger)["unknown"] == 1
        assert tallies.tenants(ledger) == ["default"]
    assert counts["work"] < 500

    model = write(ledger, lambda tx: tx.first(runs.select().where(runs.c.status == "waiting")))
    copy_rows(ledger, runs, model, range(1500), lambda n: {"key": unique("waiting", n)})
    analyze(ledger, [runs])
    with metered(ledger) as counts:
        assert len(concerns(ledger)) == 3
    assert counts["work"] < 500


def test_the_overview_page_shows_outcomes_usage_the_queue_and_what_waits(shop, ledger):
    for id in ("a", "b", "c"):
        shop.echo.run_sync("hi", run_id=id)
    with pytest.raises(RuntimeError):
        shop.flaky.run_sync(run_id="broken")
    shop.credit.run_sync(500, run_id="asking")
    shop.echo.enqueue_sync("hi", run_id="next")
    ledger.usage.charge("sms", 2, key="sms-1")
    client = signed_in(ledger)
    for last in ("hour", "day", "week", "month"):
        page = words(client.get(f"/ops/overview?last={last}"))
        assert "3 completed 1 failed 0 cancelled 2 open" in page
        assert "2 in charges" in page
        assert "1 due the oldest, next" in page
        assert "Waiting longest approval give_credit" in page
    assert client.get("/ops/overview?last=year").status_code == 400
