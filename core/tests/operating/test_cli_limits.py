"""What the command line shows of limits and delays, and does to schedules. On both databases."""

import asyncio

import pytest

from outlive import Limit
from outlive.operating.overview import concerns, overview

pytestmark = pytest.mark.slow


def test_limited_and_delayed_runs_are_counted_and_are_no_alarm(outlive, ledger, age):
    rare = ledger.job(lambda: None, name="rare", limits=[Limit(starts=1, every=3600)])
    for run_id in "abc":
        rare.enqueue_sync(run_id=run_id)
    rare.enqueue_sync(run_id="later", delay=7200, priority=5)
    asyncio.run(ledger.worker(rare, poll=0.01).run(until_idle=True))

    checked = outlive("status --check")
    assert checked.has("limited: 2 held back by a limit", "delayed: 1 not yet due").code == 0
    assert overview(ledger.scoped("acme")).held_back == {}
    outlive("runs show c").has("status queued (limited): A limit has no room")
    outlive("runs show later").has("Priority 5", "UTC, in 1h 59m", "(delayed): It is due at")
    findings = outlive("doctor --json").out
    assert "No run is stranded" in findings, findings

    age(600)  # and nobody has come to see whether the limit has room
    assert [(one.kind, one.count) for one in concerns(ledger)] == [("unserved", 2)]


def test_a_schedule_is_paused_run_and_resumed(outlive, shop, ledger):
    shop.echo.schedule_sync("hi", name="daily", every=86400)
    assert outlive("schedules pause daily").code == 0
    outlive("schedules list").has("daily echo every 1d paused")
    run = outlive("schedules run-now daily --json").json
    assert (ledger.runs.get(run["id"]).input, ledger.schedules.get("daily").paused) == ("hi", True)
    outlive("schedules resume daily").has("is resumed. It is due at")
    assert not ledger.schedules.get("daily").paused
    assert outlive("schedules pause daily --tenant acme").code == 1
