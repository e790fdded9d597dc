"""What a worker does with a `reconcile` that hangs, or that may be another effect's."""

import asyncio
import contextlib
import functools
import itertools
import subprocess
import sys
import threading
from datetime import timedelta

import pytest

from outlive import (
    Applied,
    EffectPolicy,
    Ledger,
    NotApplied,
    OutcomeUnknown,
    UsageError,
    current_effect,
    current_run,
)
from outlive.base import flow
from outlive.effects import reconciling
from outlive.effects.tables import effects


def unanswered(ledger, name, reconcile, orders):
    """Leave effects unknown, and give only the workers their `reconcile`."""
    asking = []

    def find(effect):
        return reconcile(effect) if asking else None

    @ledger.effect(intent=name + ":{order}", name=name, reconcile=find)
    def send(order):
        raise TimeoutError

    for order in range(orders):
        with contextlib.suppress(OutcomeUnknown):
            send(order)
    asking.append(True)


@pytest.fixture
def release():
    release = threading.Event()
    yield release
    release.set()


async def test_a_reconcile_that_hangs_holds_up_no_run_no_other_effect_and_no_shutdown(
    ledger, age, release
):
    asked = []
    unanswered(ledger, "stuck", lambda effect: asked.append(effect.id) or release.wait(30), 9)
    unanswered(ledger, "sound", lambda _: Applied(), 1)
    age(100)

    @ledger.job
    async def work():
        return await current_run().step.aio("in a thread", lambda: "done")

    async with asyncio.timeout(20), ledger.worker(work, concurrency=8, grace=3600, poll=0.01):
        while not ledger.effects.list(state="completed"):
            await asyncio.sleep(0.01)
        age(1000)
        await work.enqueue(run_id="r")
        while ledger.runs.get("r").output != "done":
            await asyncio.sleep(0.01)
    assert len(asked) == len(set(asked))


async def test_a_run_whose_reconcile_hangs_is_parked_and_the_question_is_cancelled(
    sqlite_ledger, monkeypatch
):
    monkeypatch.setattr(reconciling, "LONGEST_ANSWER", 0.01)
    cancelled = asyncio.Event()

    async def find(effect):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    @sqlite_ledger.effect(reconcile=find)
    async def pay():
        raise TimeoutError

    async with asyncio.timeout(20):
        assert (await sqlite_ledger.job(pay, name="job").run()).reason == "unknown"
        await cancelled.wait()


async def test_the_threads_that_a_reconcile_leaves_hanging_are_bounded(
    sqlite_ledger, monkeypatch, release
):
    monkeypatch.setattr(reconciling, "LONGEST_ANSWER", 0.01)
    monkeypatch.setattr(reconciling, "MOST_HANGING", 2)
    asked = threading.Semaphore(0)

    @sqlite_ledger.effect(
        intent="pay", name="hangs", reconcile=lambda _: asked.release() or release.wait(30)
    )
    async def pay():
        raise TimeoutError

    async with asyncio.timeout(20):
        for _ in range(4):
            with pytest.raises(OutcomeUnknown):
                await pay()
    assert [asked.acquire(), asked.acquire(), asked.acquire(blocking=False)] == [True, True, False]


HANGS = """
import asyncio, contextlib, sys, threading
from outlive import Ledger, OutcomeUnknown
ledger, asked = Ledger(sys.argv[1]), threading.Event()

def find(effect):
    if threading.current_thread() is not threading.main_thread():
        asked.set()
        threading.Event().wait()

@ledger.effect(intent="pay", reconcile=find, settle_after=0)
def pay():
    raise TimeoutError

async def main():
    async with ledger.worker(grace=0, poll=0.01):
        while not asked.is_set():
            await asyncio.sleep(0.01)

with contextlib.suppress(OutcomeUnknown):
    pay()
asyncio.run(main())
"""


def test_a_process_exits_while_a_reconcile_hangs(sqlite_url):
    assert subprocess.run([sys.executable, "-c", HANGS, sqlite_url], timeout=20).returncode == 0


class Account:
    def __init__(self):
        self.paid, self.reachable = [], False

    def find(self, effect):
        verdict = Applied("found") if effect.key in self.paid else NotApplied()
        return verdict if self.reachable else None


@pytest.mark.parametrize(
    "bind",
    [
        lambda account: account.find,
        lambda account: lambda effect: account.find(effect),
        lambda account: lambda effect, account=account: account.find(effect),
        lambda account: functools.partial(Account.find, account),
    ],
    ids=["method", "closure", "default", "partial"],
)
async def test_a_worker_does_not_ask_one_account_about_anothers_payment(sqlite_ledger, bind):
    ledger, accounts = sqlite_ledger, {"acme": Account(), "beta": Account()}

    def tool_for(account):
        @ledger.effect(intent="pay:{order}", reconcile=bind(account), settle_after=0)
        def pay(order):
            account.paid.append(current_effect().key)
            raise TimeoutError

        return pay

    tools = {tenant: tool_for(account) for tenant, account in accounts.items()}
    job = ledger.job(lambda: tools[current_run().tenant]("17"), name="job")
    assert (await job.run(tenant="acme", run_id="r")).reason == "unknown"
    for account in accounts.values():
        account.reachable = True
    make_due(ledger)
    await ledger.worker(job, poll=0.01).run(until_idle=True)
    assert (ledger.scoped("acme").runs.get("r").output, len(accounts["acme"].paid)) == ("found", 1)


@pytest.mark.parametrize("arrived", [True, False])
async def test_a_parked_run_resends_only_on_the_word_of_its_own_reconcile(url, ledger, arrived):
    own, other, sent = Account(), Account(), []

    def job_in(ledger):
        def tool_for(account):
            @ledger.effect(intent="pay", reconcile=account.find, settle_after=0)
            def pay():
                sent.append(current_effect().key)
                if len(sent) == 1:
                    raise TimeoutError

            return pay

        return ledger.job(lambda: tool_for(own)(), name="job"), tool_for

    await job_in(ledger)[0].run(run_id="r")
    own.paid, own.reachable, other.reachable = sent[:arrived], True, True
    make_due(ledger)
    async with Ledger(url) as restarted:
        job, tool_for = job_in(restarted)
        tool_for(other)  # the only one that this process has made so far
        await restarted.worker(job, poll=0.01).run(until_idle=True)
    assert (ledger.runs.get("r").status, len(sent)) == ("completed", 1 if arrived else 2)


async def test_a_factory_that_closes_over_the_same_objects_is_one_effect(sqlite_ledger):
    def tool_for(account):
        @sqlite_ledger.effect(intent="pay", reconcile=lambda effect: account.find(effect))
        def pay():
            account.paid.append(current_effect().key)
            raise TimeoutError

        return pay

    account = Account()
    for _ in range(2):
        with pytest.raises(OutcomeUnknown):
            tool_for(account)()
    account.reachable = True
    make_due(sqlite_ledger)
    await sqlite_ledger.worker(poll=0.01).run(until_idle=True)
    assert [effect.result for effect in sqlite_ledger.effects.list()] == ["found"]


async def test_a_worker_of_a_scoped_ledger_without_agents_keeps_to_its_tenant(sqlite_ledger):
    unanswered(sqlite_ledger.scoped("beta"), "pay", lambda _: Applied(), 1)
    make_due(sqlite_ledger)
    await sqlite_ledger.scoped("acme").worker(poll=0.01).run(until_idle=True)
    assert [effect.state for effect in sqlite_ledger.scoped("beta").effects.list()] == ["unknown"]


@pytest.mark.parametrize(
    "option", [{"approval": timedelta(0)}, {"settle_after": None}, {"backoff": None}]
)
def test_a_policy_that_would_go_wrong_only_after_sending_is_refused(option):
    with pytest.raises(UsageError, match=next(iter(option))):
        EffectPolicy(**option)


PIDS = itertools.count()


class Client:
    def __init__(self, key):
        self.settings, self.calls, self._pid = {"key": key}, 0, next(PIDS)

    def find(self, effect):
        self.calls += 1
        return Applied(self.settings["key"]) if ANSWERING else None


ANSWERING = False


def find_here(effect):
    return Applied("here") if ANSWERING else None


def find_there(effect):
    return Applied("there") if ANSWERING else None


def closing_over(client):
    return lambda effect: client.find(effect)


@pytest.mark.parametrize(
    "reconcile",
    [
        {"here": find_here, "there": find_there}.get,
        lambda key: Client(key).find,
        lambda key: closing_over(Client(key)),
        lambda key: functools.partial(Client.find, Client(key)),
    ],
    ids=["function", "method", "closure", "partial"],
)
async def test_only_the_reconcile_that_an_effect_was_sent_with_judges_it(
    url, ledger, monkeypatch, reconcile
):
    def declare(ledger, account):
        @ledger.effect(intent="pay", reconcile=reconcile(account), settle_after=0)
        def pay():
            raise TimeoutError

        return pay

    with pytest.raises(OutcomeUnknown):
        declare(ledger, "here")()
    monkeypatch.setitem(globals(), "ANSWERING", True)
    make_due(ledger)
    async with Ledger(url) as other:
        with pytest.raises(OutcomeUnknown):
            declare(other, "there")()
        make_due(ledger)
        await other.worker(poll=0.01).run(until_idle=True)
    assert [effect.state for effect in ledger.effects.list()] == ["unknown"]
    async with Ledger(url) as restarted:
        declare(restarted, "there")
        declare(restarted, "here")
        await restarted.worker(poll=0.01).run(until_idle=True)
    assert [effect.result for effect in ledger.effects.list()] == ["here"]


SCRIPT = """
from outlive import Applied

def find(effect):
    return {answer}
"""


@pytest.mark.parametrize("released", [False, True])
async def test_a_worker_reconciles_for_a_script_that_it_imports_after_an_edit(
    url, ledger, tmp_path, released
):
    def declare(ledger, module, answer):
        scope = {"__name__": module, "__file__": str(tmp_path / module / "shop.py")}
        exec(SCRIPT.format(answer=answer), scope)
        policy = {"intent": "pay", "name": "pay", "reconcile": scope["find"]}
        return ledger.effect(**policy)(lambda: 1 / 0)

    with pytest.raises(OutcomeUnknown):
        declare(ledger, "__main__", "None")()
    if released:
        flow.run(
            ledger._store.write(lambda tx: tx.update(effects, {"name": "pay"}, reconciler=None))
        )
    make_due(ledger)
    async with Ledger(url) as restarted:
        declare(restarted, "other" if released else "shop", "Applied(1)")
        await restarted.worker(poll=0.01).run(until_idle=True)
    assert [effect.result for effect in ledger.effects.list()] == [1]


def make_due(ledger):
    flow.run(ledger._store.write(lambda tx: tx.update(effects, {"state": "unknown"}, due_at=0)))
