"""`CrashTest`, as a user has it: on an agent and a ledger of their own."""

import os
import threading
from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph

from outlive import Applied, Ledger, NotApplied, UsageError, current_effect
from outlive_conformance.testing import CrashTest
from outlive_langgraph import durable

pytestmark = pytest.mark.slow


class FakeBank:
    def __init__(self):
        self.refunds = []

    def refund(self, order, key=None):
        self.refunds.append((order, key))
        return "receipt"

    async def find(self, key):
        return any(key == made for _, made in self.refunds)

    def close(self, order):
        raise KeyError(order)


class State(TypedDict, total=False):
    order: str
    receipt: str


@pytest.fixture
def crashes():
    return CrashTest()


@pytest.fixture
def bank(crashes):
    return crashes.outside(FakeBank)


@pytest.fixture
def real(tmp_path):
    """The user's ledger, whose file no test may create."""
    with Ledger(tmp_path / "real.db") as ledger:
        yield ledger
    assert list(tmp_path.iterdir()) == []


def refunding(ledger, refund):
    graph = StateGraph(State)
    graph.add_node("refund", lambda state: {"receipt": refund(state["order"])})
    support = durable(graph.add_edge(START, "refund").compile(), ledger, name="support")
    return lambda: support.run({"order": "17"}, thread="t1", run_id="r1")


def refunded_once(bank):
    def check(run):
        assert run.status == "completed"
        assert len(bank.refunds) == 1, f"{len(bank.refunds)} refunds"

    return check


def test_a_guarded_agent_passes_at_every_point(crashes, bank, real):
    async def find(effect):
        return Applied("receipt") if await bank.find(effect.key) else NotApplied()

    @real.effect(intent="refund:{order}", reconcile=find)
    def refund(order):
        return bank.refund(order, current_effect().key)

    def check(run):
        refunded_once(bank)(run)
        assert [effect.state for effect in real.effects.list()] == ["completed"]

    killed = crashes.run(refunding(real, refund), check)
    assert {"before-commit-1", "before-refund-1", "after-refund-1", "after-commit-4"} <= set(killed)


def test_an_unguarded_agent_fails_where_it_repeats_itself(crashes, bank, real):
    start = refunding(real, lambda order: bank.refund(order))
    with pytest.raises(AssertionError, match="after-refund-1: 2 refunds") as failure:
        crashes.run(start, refunded_once(bank))
    assert "before-refund-1" not in str(failure.value)
    with pytest.raises(AssertionError, match="1 of 1 kills went wrong"):
        crashes.run(start, refunded_once(bank), only="after-refund-1")


def test_the_process_is_killed_outright_and_another_one_recovers(crashes, bank, tmp_path):
    seen = []

    def start():
        try:
            bank.refund(os.getpid())
        except BaseException:
            (tmp_path / "noticed").touch()

    killed = crashes.run(start, lambda pid: seen.append((pid, bank.refunds)), recover=os.getpid)
    assert killed == ["before-refund-1", "after-refund-1"]
    _, (_, before), (recoverer, [(victim, _)]) = seen
    assert before == []
    assert len({victim, recoverer, os.getpid()}) == 3
    assert not (tmp_path / "noticed").exists()
    with pytest.raises(ProcessLookupError):
        os.kill(victim, 0)


async def test_a_ledger_that_the_agent_opens_itself_is_a_throwaway_too(crashes, bank, tmp_path):
    async def start():
        @Ledger(tmp_path / "real.db").job
        def job():
            with pytest.raises(KeyError):
                bank.close("17")
            return str(bank.refunds)

        return await job.run(run_id="r1")

    async def check(run):
        assert run.text == "[]"

    assert crashes.run(start, check, only="after-close-1") == ["after-close-1"]
    assert list(tmp_path.iterdir()) == []


def test_a_recovery_that_raises_dies_or_hangs_is_a_failure():
    crashes = CrashTest()
    bank = crashes.outside(FakeBank)
    for recover, told in (
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: os._exit(3), "ended by itself"),
    ):
        with pytest.raises(AssertionError, match=f"after-refund-1: The process {told}"):
            crashes.run(lambda: bank.refund("17"), print, recover=recover)
    with pytest.raises(AssertionError, match="stuck"):
        CrashTest(patience=0.05).run(threading.Event().wait, print)


def test_a_test_that_would_kill_nothing_is_refused(crashes, bank):
    with pytest.raises(UsageError, match="neither wrote"):
        crashes.run(lambda: None, print)
    with pytest.raises(UsageError, match="There are: before-refund-1, after-refund-1"):
        crashes.run(lambda: bank.refund("17"), print, only="after-refnud-1")
    with pytest.raises(UsageError, match="where the fake is made"):
        bank.refunds = []


def test_a_handler_that_was_declared_before_the_test_is_told(crashes, sqlite_ledger):
    chat, job = crashes.outside(FakeBank), sqlite_ledger.job(lambda: None, name="job")
    sqlite_ledger.on("run.ended", name="tell")(lambda notice: chat.refund(notice.run_id))
    sqlite_ledger.signal("a write, which stores the handler")

    async def start():
        await job.run(run_id="r")
        await sqlite_ledger.worker(poll=0.01).run(until_idle=True)

    def check(_):
        assert ("r", None) in chat.refunds

    assert crashes.run(start, check, only="before-commit-1")
