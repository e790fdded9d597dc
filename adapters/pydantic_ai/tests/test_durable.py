"""Runs: their input, history, output and stream, and what is refused."""

import asyncio
import contextlib
from dataclasses import dataclass, replace
from decimal import Decimal

import pytest
from pydantic_ai import (
    Agent,
    BinaryContent,
    FunctionToolResultEvent,
    ModelHTTPError,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    SystemPromptPart,
    TextPart,
    Tool,
    ToolCallPart,
    UnexpectedModelBehavior,
    UsageLimitExceeded,
    UsageLimits,
)
from pydantic_ai.capabilities import Hooks, ModelFallback
from pydantic_ai.models.function import FunctionModel

from outlive import ConfigurationError, UsageError, current_run
from outlive_pydantic_ai import OutliveHistory, durable, memory_tools, seams
from outlive_pydantic_ai.engine import OutliveDurability

PAY = ("pay", {"to": "ann"})


@dataclass
class Bill:
    total: Decimal


async def test_a_result_that_is_read_back_has_its_types_messages_and_usage(ledger, world):
    steps = ("final_result", {"total": "2.50"}), ("final_result", {"total": "7"})
    agent = durable(Agent(world.model(*steps), name="desk", output_type=Bill), ledger)
    prompt = ["Add it up", BinaryContent(b"\xff\x00", media_type="image/png")]
    await agent.run(prompt, thread="t", run_id="r1")
    live, again = [await agent.run("And now?", thread="t", run_id="r2") for _ in range(2)]
    await agent.run(prompt, thread="t", run_id="r1")
    assert len(world.asked) == 2
    assert world.asked[0][0].parts[0].content[1].data == b"\xff\x00"
    assert again.output.output == live.output.output == Bill(Decimal(7))
    assert (again.text, again.output.usage) == ('{"total":"7"}', live.output.usage)
    assert again.output.new_messages() == live.output.new_messages()
    assert again.output.all_messages() == await OutliveHistory("t", ledger).messages()
    assert ledger.usage.total().input_tokens == 20


async def test_one_object_serves_tenants_at_once_and_leaves_the_agent_as_it_was(
    sqlite_ledger, world
):
    together = asyncio.Barrier(2)

    async def whose(ctx: RunContext[str]) -> str:
        if ctx.deps:
            await together.wait()
        return ctx.deps

    steps = ("whose", {}), ("store_memory", {"text": "Likes tea"}), "Done."
    desk = Agent(world.model(*steps), tools=[whose, *memory_tools])
    agent = durable(desk, sqlite_ledger, name="desk", options=lambda run: {"deps": run.tenant})
    runs = [agent.run("Hi", thread="t", user="ann", run_id="r", tenant=t) for t in "ab"]
    await asyncio.gather(*runs)
    for tenant in "ab":
        scoped = sqlite_ledger.scoped(tenant)
        assert (await OutliveHistory("t", scoped).messages())[2].parts[0].content == tenant
        assert [memory.text for memory in scoped.memory.list(user="ann")] == ["Likes tea"]
    assert (desk.name, OutliveDurability.from_agent(desk)) == (None, None)
    assert (await desk.run("Hi", model=world.model(("whose", {}), "Alone."), deps="")).output


async def test_a_stream_gives_live_deltas_and_then_the_record(sqlite_ledger, world, pay):
    tools = [Tool(pay, requires_approval=True)]
    agent = durable(
        Agent(world.model(PAY, "All is paid."), name="desk", tools=tools), sqlite_ledger
    )
    sqlite_ledger.waits.approve((await agent.run("Pay", run_id="r1")).waits[0], by="bob")
    events = [event async for event in agent.stream("Pay", run_id="r1")]
    started = [event.part for event in events if isinstance(event, PartStartEvent)]
    deltas = [event.delta.content_delta for event in events if isinstance(event, PartDeltaEvent)]
    assert (started[0].tool_name, started[1].content, deltas) == ("pay", "All ", ["is ", "paid."])
    assert sum(isinstance(event, FunctionToolResultEvent) for event in events) == 1

    stream = agent.stream("Pay", run_id="r2")
    assert [event async for event in stream]
    sqlite_ledger.waits.approve(stream.run.waits[0], by="bob")
    assert (await agent.resume("r2")).text == "All is paid."
    assert (len(world.asked), len(world.sent)) == (4, 2)


async def test_a_model_that_was_fallen_back_from_is_not_asked_on_replay(sqlite_ledger, world, pay):
    def down_at_first(messages, info):
        if current_run().attempt == 1:
            raise ModelHTTPError(503, "first")
        return ModelResponse([TextPart(f"{len(messages)} messages")])

    fallback, tools = ModelFallback(world.model(PAY)), [Tool(pay, requires_approval=True)]
    desk = Agent(name="desk", tools=tools, capabilities=[fallback])
    model = FunctionModel(down_at_first)
    agent = durable(desk, sqlite_ledger, options=lambda run: {"model": model})
    run = await agent.run("Pay")
    sqlite_ledger.waits.approve(run.waits[0], by="bob")
    assert ((await agent.resume(run.id)).text, len(world.sent)) == ("3 messages", 1)


async def test_a_model_that_a_hook_picks_is_recorded_too(sqlite_ledger, world):
    picked = world.model("Picked.")
    hooks = Hooks(before_model_request=lambda ctx, request: replace(request, model=picked))
    desk = Agent("test", name="desk", capabilities=[hooks])
    assert (await durable(desk, sqlite_ledger).run("Hi")).text == "Picked."
    assert sqlite_ledger.usage.total().input_tokens == 10


async def test_a_limit_is_final_and_a_malformed_reply_is_asked_for_again(sqlite_ledger, world, pay):
    desk = Agent(world.model(PAY), name="desk", tools=[pay], retries=0)
    limits = {"usage_limits": UsageLimits(request_limit=1)}
    with pytest.raises(UsageLimitExceeded):
        await durable(desk, sqlite_ledger, retries=3, options=lambda run: limits).run("Go")
    assert [(run.attempt, run.reason) for run in sqlite_ledger.runs.list()] == [(1, "stopped")]

    with pytest.raises(UnexpectedModelBehavior), desk.override(model=world.model(("pay", {}))):
        await durable(desk, sqlite_ledger).run("Go", run_id="r2")
    with desk.override(model=world.model("Better.")):
        assert (await durable(desk, sqlite_ledger).resume("r2")).text == "Better."


async def test_a_thread_whose_first_run_failed_early_still_gets_the_system_prompt(
    sqlite_ledger, world
):
    desk = Agent(world.model("Hello."), name="desk", system_prompt="Be brief.")
    with pytest.raises(ZeroDivisionError):
        await durable(desk, sqlite_ledger, options=lambda run: 1 / 0).run("One", thread="t")
    for text in ("Two", "Three"):
        await durable(desk, sqlite_ledger).run(text, thread="t")
    parts = [part for message in world.asked[-1] for part in message.parts]
    assert isinstance(parts[0], SystemPromptPart)
    assert [part.content for part in parts] == ["Be brief.", "One", "Two", "Hello.", "Three"]


async def test_what_would_break_recovery_is_refused_with_advice(sqlite_ledger, world):
    with pytest.raises(UsageError, match="name="):
        durable(Agent(world.model("Hi.")), sqlite_ledger)
    with pytest.raises(UsageError, match="takes an Agent"):
        durable(object(), sqlite_ledger)
    desk = Agent(world.model("Hi."), name="desk")
    for input in ({"text": "Hi"}, [object()], None):
        with pytest.raises(UsageError, match="list of user content"):
            await durable(desk, sqlite_ledger).run(input)
    with pytest.raises(UsageError, match="thread is its history"):
        await durable(desk, sqlite_ledger, options=lambda run: {"message_history": []}).run("Hi")
    assert world.asked == []


def test_an_untested_release_is_refused_if_it_no_longer_calls_a_seam(
    sqlite_ledger, world, monkeypatch
):
    desk = Agent(world.model("Hi."), name="desk")
    monkeypatch.setitem(seams.SEAMS.tested, "pydantic-ai-slim", ("0.1", "0.1"))
    monkeypatch.setattr(seams.SEAMS, "_passed", False)
    durable(desk, sqlite_ledger)
    monkeypatch.setattr(seams.SEAMS, "_passed", False)
    monkeypatch.setattr(Agent, "iter", Agent.iter.__wrapped__)
    with pytest.raises(ConfigurationError, match="pydantic-ai-slim"):
        durable(desk, sqlite_ledger)


async def test_the_next_run_hears_the_truth_of_a_reply_whose_call_failed(sqlite_ledger, world, pay):
    charge, looked = sqlite_ledger.effect(pay), asyncio.Semaphore(0)

    async def look() -> str:
        return "open"

    async def check_out() -> str:
        for _ in range(2):
            await looked.acquire()
        await charge("ann")
        raise ConnectionError

    async def watch(ctx, events):
        async for event in events:
            if isinstance(event, FunctionToolResultEvent):
                looked.release()

    model = world.model(("look", {}), [("check_out", {}), ("look", {})], "Sorry.")
    desk = Agent(model, name="desk", tools=[look, check_out])
    agent = durable(desk, sqlite_ledger, options=lambda run: {"event_stream_handler": watch})
    with pytest.raises(ConnectionError):
        await agent.run("Pay", thread="t")
    await agent.run("What happened?", thread="t")
    first, *others = world.heard()
    assert first == "open" and len(others) == 2 and "open" in others
    assert "was done" in str(others) and "paid ann 100" in str(others)


async def test_an_inner_agent_that_fails_is_retried_from_where_it_was(sqlite_ledger, world, pay):
    replies = iter([PAY, None, ("pay", {}), ("pay", {"to": "bea"}), "Paid."])

    def flaky(messages, info):
        if (step := PAY if len(messages) == 1 and world.sent else next(replies)) is None:
            raise ModelHTTPError(503, "flaky")
        return ModelResponse([TextPart(step) if step == "Paid." else ToolCallPart(*step)])

    clerk = Agent(FunctionModel(flaky), name="clerk", tools=[sqlite_ledger.effect(pay)], retries=0)

    async def delegate() -> str:
        with contextlib.suppress(ModelHTTPError):
            return (await clerk.run("Pay")).output
        return (await clerk.run("Pay")).output

    desk = Agent(world.model(("delegate", {}), "Done."), name="desk", tools=[delegate])
    agent = durable(desk, sqlite_ledger)
    with pytest.raises(UnexpectedModelBehavior):
        await agent.run("Go", run_id="r")
    assert ((await agent.resume("r")).text, world.heard()) == ("Done.", ["Paid."])
    assert world.sent == [("ann", 100), ("bea", 100)]


async def test_a_change_to_deps_that_cannot_be_stored_is_warned_of_once(
    sqlite_ledger, world, caplog
):
    def load(ctx: RunContext[dict], name: str) -> None:
        ctx.deps[name] = "plain" if name == "title" else memoryview(name.encode())

    steps = [("load", {"name": name}) for name in ("title", "sales", "costs")]
    analyst = Agent(world.model(*steps, "Done."), name="analyst", tools=[load])
    await durable(analyst, sqlite_ledger, options=lambda _: {"deps": {}}).run("Go")
    (warning,) = caplog.messages
    assert warning.startswith("A tool of analyst put a memoryview in its context")
