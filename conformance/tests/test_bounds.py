"""`deadline=`, `budget=` and what counts as usage, on every adapter."""

import asyncio
import contextlib

import pytest
from deadlines import HOUR, pass_while_parked, pass_while_running
from desk import completed, failed, use

from outlive import Budget, current_run
from outlive.adapter import current_attempt
from outlive_conformance.harnesses import USED
from outlive_conformance.protocol import Envelope

pytestmark = pytest.mark.slow

REPLY = USED.input_tokens + USED.output_tokens


async def look_up() -> str:
    """Read something."""
    return "found"


async def confirm() -> str:
    """Ask a person."""
    return await current_run().ask.aio("Go on?")


async def until_stopped():
    while not current_attempt().halted:
        await asyncio.sleep(0.005)
    await asyncio.sleep(0.1)  # in which a run that does not wait for its caller would end


def counted(desk):
    return desk.ledger.usage.total().model_calls


def expect_counted(desk, calls):
    assert (len(desk.requests), counted(desk)) == (calls, calls)


def stream(desk, agent, *rounds):
    async def read():
        async for _ in agent.stream("Go", thread="t1", user="ann", run_id="r1"):
            pass

    desk.script("Go", *rounds)
    asyncio.run(read())
    return desk.ledger.runs.get("r1")


async def stock_run(desk, text, *tools, model=None):
    """An agent that the framework's own runner runs, with nothing of Outlive's."""
    blueprint = desk.blueprint(*tools, name="expert", model=model)
    async with desk.harness.native(blueprint, "memory", None) as native:
        return (await native.send(Envelope(text, text, "ann", text))).text


# Usage


def test_usage_keeps_cached_and_reasoning_tokens_once_across_a_replay(desk):
    agent = desk.agent(confirm)
    completed(desk.agree(agent, desk.start(agent, use("confirm"))))
    total = desk.ledger.usage.total(run_id="r1")
    assert (total.model_calls, total.input_tokens, total.output_tokens) == (2, 200, 40)
    assert (total.cached_tokens, total.reasoning_tokens) == (120, 10)


def test_an_agent_as_a_tool_is_counted_once_across_a_replay(desk):
    desk.script("Ask Bea", use("confirm"))
    agent = desk.agent(agents=[desk.blueprint(confirm, name="cashier")])
    completed(desk.agree(agent, desk.start(agent, use("cashier", request="Ask Bea"))))
    expect_counted(desk, 4)


@pytest.mark.parametrize("where", ["tool", "step", "effect"])
def test_an_agent_that_code_runs_is_counted_once_across_a_replay(desk, where):
    async def consult() -> str:
        """Ask an expert."""
        if where == "step":
            return await current_run().step.aio("consult", stock_run, desk, "Advise", look_up)
        return await stock_run(desk, "Advise", look_up)

    desk.script("Advise", use("look_up"))
    agent = desk.agent(desk.ledger.effect(consult) if where == "effect" else consult, confirm)
    completed(desk.agree(agent, desk.start(agent, use("consult"), use("confirm"))))
    expect_counted(desk, 5)
    assert desk.ledger.usage.total().cached_tokens == 5 * USED.cached_tokens


# Stopping


@pytest.mark.parametrize("streams", [False, True], ids=["run", "stream"])
def test_a_budget_of_calls_stops_before_the_next_and_a_larger_one_goes_on(desk, streams):
    pay, rounds = desk.effect("pay"), [use("pay", what=who) for who in "abc"]
    agent = desk.agent(pay, budget=Budget(model_calls=2), retries=2, backoff=0)
    run = stream(desk, agent, *rounds) if streams else desk.start(agent, *rounds)
    assert failed(run, "budget").attempt == 1
    assert desk.sent == ["pay a", "pay b"]
    expect_counted(desk, 2)

    failed(desk.resume(agent), "budget")
    expect_counted(desk, 2)

    completed(desk.resume(desk.agent(pay, budget=Budget(model_calls=4))))
    assert desk.sent == ["pay a", "pay b", "pay c"]
    expect_counted(desk, 4)


def test_a_recorded_reply_is_served_although_the_budget_is_used_up(desk):
    agent = desk.agent(look_up, confirm, budget=Budget(model_calls=2))
    run = desk.agree(agent, desk.start(agent, use("look_up"), use("confirm")))
    failed(run, "budget")
    assert desk.history(agent)[-1].role == "tool"
    assert "yes" in desk.history(agent)[-1].text


def test_a_budget_of_tokens_stops_before_an_effect_which_a_resume_sends(desk):
    pay = desk.effect("pay")
    agent = desk.agent(pay, budget=Budget(tokens=REPLY), tool_errors="tell")
    failed(desk.start(agent, use("pay")), "budget")
    assert desk.sent == desk.effect_names() == []
    completed(desk.resume(desk.agent(pay, budget=Budget(tokens=9 * REPLY), tool_errors="tell")))
    assert desk.sent == ["pay"]
    assert "receipt for pay" in desk.heard()[0]
    expect_counted(desk, 2)


def test_a_deadline_lets_an_effect_finish_and_a_resume_has_a_new_one(desk, monkeypatch):
    @desk.ledger.effect
    async def pay() -> str:
        """Pay."""
        pass_while_running(monkeypatch)
        return desk.sender("pay", sync=True)()

    agent = desk.agent(pay, deadline=HOUR)
    failed(desk.start(agent, use("pay")), "deadline")
    assert [effect.state for effect in desk.ledger.effects.list()] == ["completed"]
    expect_counted(desk, 1)
    completed(desk.resume(agent))
    assert desk.sent == ["pay"]
    expect_counted(desk, 2)


@pytest.mark.parametrize("budget", [Budget(tokens=REPLY), Budget(model_calls=1)], ids=repr)
def test_after_a_stop_the_thread_takes_the_next_message(desk, budget):
    agent = desk.agent(desk.effect("pay"), look_up, budget=budget)
    failed(desk.start(agent, [use("pay"), use("look_up")]), "budget")
    completed(desk.start(agent, text="And now?", run_id="r2"))
    assert [m.text for m in desk.requests[-1] if m.role == "user"] == ["Go", "And now?"]
    paid, _ = desk.heard()
    assert ("receipt" in paid) == bool(desk.sent) == (budget.tokens is None)


@pytest.mark.parametrize("tool_errors", ["tell", "raise"])
def test_an_agent_as_a_tool_is_stopped_and_no_model_hears_of_it(desk, tool_errors):
    desk.script("Pay Bea", use("pay"))
    given = {"agents": [desk.blueprint(desk.effect("pay"), name="cashier")]}
    given["tool_errors"] = tool_errors
    agent = desk.agent(budget=Budget(model_calls=2), **given)
    failed(desk.start(agent, use("cashier", request="Pay Bea")), "budget")
    expect_counted(desk, 2)
    completed(desk.resume(desk.agent(budget=Budget(model_calls=4), **given)))
    expect_counted(desk, 4)
    assert desk.sent == ["pay"]
    assert "receipt for pay" in desk.heard()[0]


def test_an_agent_that_a_tool_runs_is_stopped_although_the_tool_catches_everything(desk):
    async def consult() -> str:
        """Ask an expert."""
        for _ in range(3):
            with contextlib.suppress(BaseException):
                return await stock_run(desk, "Advise", look_up)
        return "gave up"

    desk.script("Advise", use("look_up"))
    failed(desk.start(desk.agent(consult, budget=Budget(model_calls=2)), use("consult")), "budget")
    expect_counted(desk, 2)
    completed(desk.resume(desk.agent(consult, budget=Budget(model_calls=9))))
    assert counted(desk) == len(desk.requests)
    assert "found" in desk.heard()[0]


# What is in flight beside a stop


class Race:
    """A model's reply that comes only after the deadline has stopped a sibling."""

    def __init__(self, desk, monkeypatch):
        self.desk, self.monkeypatch, self.has_begun = desk, monkeypatch, False
        desk.script("Slow")
        desk.script("Quick", use("overstay"))

    async def linger(self):
        if not self.has_begun:
            self.has_begun = True
            await until_stopped()

    async def slow(self, shown):
        await self.linger()
        return await self.desk.reply(shown)

    def overstay(self):
        async def overstay() -> str:
            """Take long."""
            while not self.has_begun:
                await asyncio.sleep(0.005)
            pass_while_running(self.monkeypatch)
            return "late"

        return overstay


@pytest.fixture
def race(desk, monkeypatch):
    return Race(desk, monkeypatch)


def test_a_reply_in_flight_in_a_parallel_call_is_recorded(desk, race):
    slow = desk.blueprint(name="slow", model=race.slow)
    agent = desk.agent(agents=[slow, desk.blueprint(race.overstay(), name="quick")], deadline=HOUR)
    calls = [use("slow", request="Slow"), use("quick", request="Quick")]
    failed(desk.start(agent, calls), "deadline")
    expect_counted(desk, 3)
    completed(desk.resume(agent))
    expect_counted(desk, 5)


@pytest.mark.parametrize("cancels", [False, True], ids=["gather", "task group"])
def test_a_reply_in_flight_in_the_same_tool_is_counted(desk, race, cancels):
    async def consult() -> str:
        """Ask two experts."""
        both = stock_run(desk, "Slow", model=race.slow), stock_run(desk, "Quick", race.overstay())
        if not cancels:
            return str(await asyncio.gather(*both))
        async with asyncio.TaskGroup() as group:
            for one in both:
                group.create_task(one)
        return "asked"

    failed(desk.start(desk.agent(consult, deadline=HOUR), use("consult")), "deadline")
    expect_counted(desk, 3)


@pytest.mark.parametrize("then", ["returns", "asks a model"])
def test_an_effect_in_flight_in_a_parallel_call_finishes(desk, race, then):
    @desk.ledger.effect
    async def pay() -> str:
        """Pay."""
        await race.linger()
        return "paid" if then == "returns" else await stock_run(desk, "Slow")

    agent = desk.agent(pay, agents=[desk.blueprint(race.overstay(), name="quick")], deadline=HOUR)
    failed(desk.start(agent, [use("pay"), use("quick", request="Quick")]), "deadline")
    assert [effect.state for effect in desk.ledger.effects.list()] == ["completed"]
    completed(desk.resume(agent))
    expect_counted(desk, 4 if then == "returns" else 5)


# A run that waits


@pytest.mark.parametrize("own", [True, False], ids=["the framework's", "approval=True"])
def test_a_run_that_waits_for_an_approval_ends_at_its_deadline(desk, own):
    pay = desk.effect("pay", approval=not own)
    agent = desk.agent(pay, gated=["pay"] if own else [], deadline=HOUR)
    [wait] = desk.start(agent, use("pay")).waits
    pass_while_parked(desk.ledger)
    asyncio.run(desk.ledger.worker(agent).run(until_idle=True))
    failed(desk.ledger.runs.get("r1"), "deadline")
    assert desk.ledger.waits.get(wait.id).status == "withdrawn"
    assert desk.sent == []

    completed(desk.agree(agent, desk.resume(agent)))
    assert desk.sent == ["pay"]
    expect_counted(desk, 2)
