"""Approvals, unknown outcomes, and what the thread's next run is told."""

import asyncio

import pytest
from agents import Agent, AgentHooks, RunConfig, Runner, ToolGuardrailFunctionOutput, function_tool
from agents import tool_input_guardrail as guardrail
from pydantic import BaseModel

from outlive import Applied
from outlive.runs.model import RunReason
from outlive_openai_agents import OutliveSession, durable


def call(order, cents=500):
    return "refund", {"order": order, "cents": cents}


def clerk(world, tool, *calls, name="clerk", **more):
    model = world.model(name, list(calls or [call("17")]), "Done.")
    return Agent(name=name, model=model, tools=[tool], **more)


def refunds(world):
    return sorted(event for event in world.events if event.startswith("refund"))


@pytest.mark.parametrize("nested", [False, True])
def test_a_kill_after_an_approved_effect_asks_nobody_again(world, refund, nested):
    def work(ledger):
        agent = clerk(world, refund(ledger, needs_approval=True))
        if nested:
            agent = clerk(world, agent.as_tool("ask", ""), ("ask", {"input": "Go"}), name="front")
        return durable(agent, ledger).run("Hi", run_id="r")

    with world.ledger() as ledger:
        [wait] = asyncio.run(work(ledger)).waits
        assert (wait.tool, wait.args) == call("17") and refunds(world) == []
        ledger.waits.approve(wait.id, by="ann")
    world.killed("clerk 1", work)
    with world.ledger() as ledger:
        assert asyncio.run(work(ledger)).text == "Done."
        assert len(list(ledger.waits.list())) == 1
    assert refunds(world) == ["refund 17 500"] and world.events.count("clerk 0") == 1


async def test_parallel_calls_are_asked_together_and_each_gets_its_own_answer(
    world, refund, ledger
):
    async def large(context, args, call_id):
        return args["cents"] > 100

    calls = call("a"), call("b"), call("c"), call("small", 5)
    support = durable(clerk(world, refund(ledger, needs_approval=large), *calls), ledger)
    run = await support.run("Hi")
    waits = {wait.args["order"]: wait.id for wait in run.waits}
    assert sorted(waits) == ["a", "b", "c"] and refunds(world) == ["refund small 5"]

    ledger.waits.reject(waits["c"], by="ann", reason="Too late.")
    ledger.waits.approve(waits["b"], by="ann", args={"order": "b", "cents": 200})
    assert [wait.id for wait in (await support.resume(run.id)).waits] == [waits["a"]]
    ledger.waits.approve(waits["a"], by="ann")
    assert (await support.resume(run.id)).text == "Done."
    assert refunds(world) == ["refund a 500", "refund b 200", "refund small 5"]
    assert world.heard()[2] == "This was rejected and was not done. Too late."


async def test_parallel_agents_as_tools_ask_together(world, refund, book):
    ask = clerk(world, refund(book, needs_approval=True)).as_tool("ask", "")
    agent = clerk(world, ask, ("ask", {"input": "A"}), ("ask", {"input": "B"}), name="front")
    assert len((await durable(agent, book).run("Hi")).waits) == 2


async def test_hooks_and_guardrails_meet_a_call_only_as_it_was_approved(world, refund, book):
    @guardrail
    def limit(data):
        world.note(data.context.tool_arguments)
        return ToolGuardrailFunctionOutput.reject_content("Over the limit.")

    class Hooks(AgentHooks):
        async def on_tool_start(self, *args):
            world.note("started")

    tool = refund(book, needs_approval=True, tool_input_guardrails=[limit])
    support = durable(clerk(world, tool, hooks=Hooks()), book)
    run = await support.run("Hi")
    book.waits.approve(run.waits[0].id, by="ann", args={"order": "17", "cents": 900})
    await support.resume(run.id)
    assert world.events == ["clerk 0", '{"order": "17", "cents": 900}', "clerk 1"]
    assert world.heard() == ["Over the limit."]


async def test_a_rejection_stands_when_the_rule_no_longer_asks(world, refund, book):
    answers = [True, False]

    async def rule(*args):
        return answers.pop(0)

    support = durable(clerk(world, refund(book, needs_approval=rule)), book)
    run = await support.run("Hi")
    book.waits.reject(run.waits[0].id, by="ann")
    assert (await support.resume(run.id)).text == "Done." and refunds(world) == []


def formatting(formatter):
    return lambda run: {"run_config": RunConfig(tool_error_formatter=formatter)}


def naming(args):
    return f"{args.kind} {args.tool_type} {args.tool_name}"


@pytest.mark.parametrize(
    ("formatter", "reason", "heard"),
    [
        (naming, None, "approval_rejected function refund"),
        (naming, "Too late.", "This was rejected and was not done. Too late."),
        (lambda args: None, None, "This was rejected and was not done."),
        (lambda args: 1 / 0, None, "This was rejected and was not done."),
    ],
)
async def test_the_formatter_words_a_rejection_that_has_no_reason(
    world, refund, book, formatter, reason, heard
):
    agent = clerk(world, refund(book, needs_approval=True))
    support = durable(agent, book, options=formatting(formatter))
    run = await support.run("Hi")
    book.waits.reject(run.waits[0].id, by="ann", reason=reason)
    assert (await support.resume(run.id)).text == "Done."
    assert world.heard() == [heard] and refunds(world) == []


@pytest.mark.parametrize("first", ["Declined.", None])
async def test_a_rejection_keeps_the_words_that_the_model_has_heard(world, refund, book, first):
    async def declining(args):
        return first

    model = world.model("clerk", [call("a")], [call("b")], "Done.")
    agent = Agent(name="clerk", model=model, tools=[refund(book, needs_approval=True)])
    support = durable(agent, book, options=formatting(first and declining))
    run = await support.run("Hi")
    book.waits.reject(run.waits[0].id, by="ann")
    run = await support.resume(run.id)
    book.waits.reject(run.waits[0].id, by="ann")
    await durable(agent, book, options=formatting(lambda args: "No.")).resume(run.id)
    assert world.heard() == [first or "This was rejected and was not done.", "No."]


async def test_results_keep_the_order_of_their_calls_across_an_approval(world, refund, book):
    async def large(context, args, call_id):
        return args["cents"] > 100

    tool = refund(book, needs_approval=large)
    support = durable(clerk(world, tool, call("a"), call("b", 5)), book)
    run = await support.run("Hi")
    book.waits.approve(run.waits[0].id, by="ann")
    await support.resume(run.id)
    assert world.heard() == ["{'refunded': 500}", "{'refunded': 5}"]


class Order(BaseModel):
    id: str


async def test_the_sdk_still_forces_an_approval_for_arguments_that_it_would_convert(world, book):
    async def never(*args):
        return False

    @function_tool(needs_approval=never)
    def cancel(order: Order) -> str:
        return "Cancelled."

    run = await durable(clerk(world, cancel, ("cancel", {"order": {"id": "1"}})), book).run("Hi")
    assert run.reason == "approval"


async def test_an_effect_that_needs_approval_waits_in_a_streamed_run(world, refund, book):
    support = durable(clerk(world, refund(book, {"approval": True}), call("a"), call("b")), book)
    stream = support.stream("Hi")
    assert [event async for event in stream]
    assert len(stream.run.waits) == 2 and refunds(world) == []
    for wait in stream.run.waits:
        book.waits.approve(wait.id, by="ann")
    assert (await support.resume(stream.run_id)).text == "Done."
    assert refunds(world) == ["refund a 500", "refund b 500"]


def test_a_run_killed_inside_an_effect_waits_until_that_is_settled(world, refund):
    def work(ledger):
        return durable(clerk(world, refund(ledger)), ledger).run("Hi", run_id="r")

    world.killed("refund 17 500", work)
    with world.ledger() as ledger:
        assert asyncio.run(work(ledger)).reason == RunReason.UNKNOWN
        [effect] = ledger.effects.list(state="unknown")
        ledger.effects.resolve(effect, Applied("It went through."), by="ann")
        assert asyncio.run(work(ledger)).text == "Done."
    assert world.heard() == ["It went through."] and refunds(world) == ["refund 17 500"]


@pytest.mark.parametrize("nested", [False, True])
def test_the_next_run_is_told_that_an_open_call_has_an_unknown_outcome(world, refund, nested):
    def work(ledger, text="First"):
        agent = clerk(world, refund(ledger))
        if nested:
            agent = clerk(world, agent.as_tool("ask", ""), ("ask", {"input": "Go"}), name="front")
        return durable(agent, ledger, on_unknown=report).run(text, thread="t", run_id=text)

    report = "wait"
    world.killed("refund 17 500", work)
    with world.ledger() as ledger:
        assert asyncio.run(work(ledger)).status == "waiting"
        report = "report"
        assert asyncio.run(work(ledger, "Second")).text == "Done."
        items = asyncio.run(OutliveSession("t", ledger).get_items())
    kinds = [item.get("role") or item["type"] for item in items]
    assert kinds == [*["user", "function_call", "function_call_output"] * 2, "assistant"]
    assert items[2]["call_id"] == items[1]["call_id"] and "is unknown" in items[2]["output"]
    assert world.asked[0].input == items[:4]
    assert refunds(world) == ["refund 17 500"]


async def test_a_call_left_at_a_pause_of_the_stock_runner_is_closed_once(world, refund, book):
    session = OutliveSession("t", book)
    agent = clerk(world, refund(book, needs_approval=True))
    assert (await Runner.run(agent, "First", session=session)).interruptions
    support = durable(agent, book)
    run = await support.run("Second", thread="t")
    book.waits.approve(run.waits[0].id, by="ann")
    await support.resume(run.id)
    first, second = [item["output"] for item in await session.get_items() if "output" in item]
    assert "may or may not have been run" in first and second == "{'refunded': 500}"


async def test_what_others_add_to_a_waiting_thread_is_kept_and_not_replayed(world, refund, book):
    support = durable(clerk(world, refund(book, needs_approval=True)), book)
    run = await support.run("Hi", thread="t")
    session, note = OutliveSession("t", book), {"role": "assistant", "content": "One moment."}
    await session.add_items([note])
    book.waits.approve(run.waits[0].id, by="ann")
    await support.resume(run.id)
    assert note not in world.asked[-1].input
    items = await session.get_items()
    assert len(items) == 5 and items[2] == note
