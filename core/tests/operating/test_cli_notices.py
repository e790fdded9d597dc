"""Handlers and the waits of all tenants on the command line, on both databases."""

import asyncio

import pytest

from outlive.operating.overview import concerns, known_handlers

pytestmark = pytest.mark.slow


def said(ledger):
    return [one.describe() for one in concerns(ledger)]


def test_a_handler_in_trouble_shows_by_its_name(outlive, shop, ledger, age):
    @ledger.on("run.ended", retries=1, backoff=600)
    def tell(notice):
        assert [one.served for one in known_handlers(ledger)] == [True]
        raise ConnectionError("Chat is down.")

    def work():
        asyncio.run(ledger.worker(poll=0.01).run(until_idle=True))

    ledger.handlers.list()  # stores the declaration
    idle = outlive("status --check").has("tell, told of run.ended; no live worker serves it")
    assert idle.code == 0
    shop.echo.run_sync("hi", run_id="r")
    assert said(ledger) == ["1 notice for handler tell (version 1) that no live worker serves"]

    work()
    checked = outlive("status --check")
    assert checked.has("retrying: 1 notice for handler tell being retried after failing").code == 3
    (notice,) = outlive(checked.lines[-1].removeprefix("outlive ") + " --json").json["items"]
    outlive(f"runs show {notice['id']}").has(
        "Handler tell", "Due ", "run.ended of run r: completed", "Chat is down."
    )
    assert outlive("status --check --ignore retrying").code == 0

    age(3600)
    work()
    assert said(ledger) == ["1 notice for handler tell that failed in the last day"]


def test_what_a_handler_starts_is_not_taken_for_the_handler(shop, ledger):
    ledger.on("wait.opened", name="tell")(lambda notice: shop.echo.enqueue_sync("hi").id)
    shop.listen.run_sync()
    asyncio.run(ledger.worker(poll=0.01).run(until_idle=True))
    assert said(ledger) == ["1 due run or schedule of echo (version 1) that no live worker serves"]


def test_handlers_are_listed_and_removed(outlive, shop, ledger):
    ledger.on("run.ended", "wait.opened", name="[red]tell\x1b")(lambda notice: None)
    ledger.scoped("acme").on("run.ended", name="bill")(lambda notice: None)
    shop.echo.run_sync("hi", tenant="acme")
    outlive("handlers list").has(
        r"[red]tell\x1b 1 run.ended, wait.opened all none", "bill 1 run.ended acme none"
    )
    assert len(outlive("handlers list --tenant zeta --json").json["items"]) == 1
    for refused, why in (
        ("bil -y", "no handler 'bil'"),
        ("bill -y", "for tenant 'acme' alone"),
        ("'[red]tell\x1b' -y --tenant acme", "for every tenant"),
        ("bill --tenant acme", "Pass --yes"),
    ):
        code, _, err = outlive(f"handlers remove {refused}")
        assert (code, why in err) == (1, True), err

    outlive("handlers remove bill --tenant acme -y").has("Left for a worker", "1 notice that")
    outlive("handlers remove '[red]tell\x1b' --cancel", typing="y\n").has("Cancelled: 1 notice")
    assert ledger.handlers.list() == []
    assert [run.agent for run in ledger.scoped("acme").runs.list(status="queued")] == ["bill"]


def test_waits_are_listed_across_tenants(outlive, shop):
    here, there = (shop.ask.run_sync(tenant=name).waits[0] for name in ("default", "acme"))
    listed = outlive("waits list --all-tenants")
    listed.has(f"{here.id[:12]} default question", f"{there.id[:12]} acme question")
    assert listed.err == ""
    for refused in ("--tenant acme", f"--run {there.run_id}"):
        assert outlive(f"waits list --all-tenants {refused}").code == 1
