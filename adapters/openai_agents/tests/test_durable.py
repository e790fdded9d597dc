"""What a durable run records, guards, tells the model and refuses."""

import asyncio
import contextlib
import dataclasses
from datetime import datetime
from types import SimpleNamespace

import pytest
from agents import (
    Agent,
    FunctionTool,
    GuardrailFunctionOutput,
    HostedMCPTool,
    InputGuardrailTripwireTriggered,
    ModelBehaviorError,
    Runner,
    SQLiteSession,
    ToolGuardrailFunctionOutput,
    function_tool,
    input_guardrail,
    tool_input_guardrail,
)
from agents.realtime import RealtimeAgent
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from outlive import EffectPolicy, current_run
from outlive.adapter import current_attempt
from outlive.base import flow
from outlive.errors import LeaseLost, UnstorableValue, UsageError
from outlive.runs.model import ReplayDiverged
from outlive.runs.tables import steps as journal
from outlive_openai_agents import OutliveSession, durable, failure_error_function

INTENT = {"intent": "refund:{order}"}


def call(cents=500):
    return "refund", {"order": "17", "cents": cents}


def clerk(world, tools, *steps, **more):
    model = world.model("clerk", *(steps or [[call()]]), "Done.")
    return Agent(name="clerk", model=model, tools=tools, **more)


def failing_once(tools, tool="refund", **more):
    """Its model calls the tool, is rate limited, and then answers."""
    first = [function_call(tool, call()[1], call_id="c")]
    steps = [first, ModelStep.raise_error(RuntimeError("429")), [assistant_message("Done.")]]
    return Agent(name="clerk", model=ScriptedModel(steps), tools=tools, **more)


async def fail(support):
    with pytest.raises(RuntimeError, match="429"):
        await support.run("Hi", thread="t", run_id="r")


async def test_the_agent_that_was_given_still_runs_as_it_did(world, refund, book):
    inner = clerk(world, [refund(None, needs_approval=True)])
    agent = Agent(name="front", model=inner.model, handoffs=[inner], tools=[*inner.tools])
    before = [dict(vars(each)) for each in (agent, inner, inner.tools[0])]
    support = durable(agent, book, strict=True)
    assert [vars(each) for each in (agent, inner, inner.tools[0])] == before
    paused = await Runner.run(agent, "Hi")
    (state := paused.to_state()).approve(paused.interruptions[0])
    assert (await Runner.run(agent, state)).final_output == "Done."
    assert world.heard() == ["{'refunded': 500}"]
    with pytest.raises(UsageError, match="original agent"):
        await Runner.run(support.agent, "Hi")


async def test_the_journal_shows_each_reply_and_result_once(world, refund, book):
    support = durable(failing_once([refund(book)]), book)
    await fail(support)
    await support.resume("r")
    steps = [(step.kind, step.name) for step in book.runs.follow("r") if hasattr(step, "kind")]
    assert [step for step in steps if step[0] in ("model", "tool")] == [
        ("model", "clerk"),
        ("tool", "refund"),
        ("model", "clerk"),
    ]


async def test_a_failure_or_an_unstorable_result_is_replayed_as_the_model_saw_it(world, book):
    @function_tool
    def broken(order: str, cents: int):
        world.note("broken")
        raise OSError

    @function_tool
    def opaque(order: str, cents: int):
        world.note("opaque")
        return object()

    for tool in broken, opaque:
        agent = failing_once([tool], tool.name)
        support = durable(agent, book.scoped(tool.name))
        await fail(support)
        await support.resume("r")
        assert agent.model.calls[2].input == agent.model.calls[1].input
    assert world.events == ["broken", "opaque"]


async def test_a_call_that_fails_after_an_effect_tells_the_model_of_both(world, refund, book):
    ask = failing_once([refund(book)]).as_tool("ask", "")
    await durable(clerk(world, [ask], [("ask", {"input": "Go"})]), book).run("Hi")
    [heard] = world.heard()
    assert heard.startswith("An error occurred") and 'was done; it returned {"refunded"' in heard


async def test_a_tool_guardrail_does_not_change_its_mind_on_replay(world, refund, book):
    @tool_input_guardrail
    def only_once(data):
        if world.events:
            return ToolGuardrailFunctionOutput.reject_content("Already refunded.")
        return ToolGuardrailFunctionOutput.allow()

    agent = failing_once([refund(book, tool_input_guardrails=[only_once])])
    await fail(support := durable(agent, book))
    await support.resume("r")
    assert agent.model.last_call.input[-1]["output"] == "{'refunded': 500}"


@pytest.mark.parametrize("where", ["agent", "run config"])
async def test_a_parallel_input_guardrail_trips_before_anything_is_sent(world, refund, book, where):
    @input_guardrail(run_in_parallel=True)
    async def slow(context, agent, input):
        for _ in range(20):
            await book.runs.get.aio("r")
        return GuardrailFunctionOutput(None, True)

    checks = {"input_guardrails": [slow]}
    agent = clerk(world, [refund(book)], **(checks if where == "agent" else {}))
    options = {} if where == "agent" else {"run_config": checks}
    with pytest.raises(InputGuardrailTripwireTriggered):
        await durable(agent, book, options=lambda run: options).run("Hi", run_id="r")
    assert world.events == []


@pytest.mark.parametrize("handler", [{}, {"failure_error_function": None}])
async def test_a_conflict_reaches_the_model_whatever_the_tools_handler(
    world, refund, book, handler
):
    agent = clerk(world, [refund(book, INTENT, **handler)], [call()], [call(900)])
    assert (await durable(agent, book).run("Hi")).text == "Done."
    assert world.heard()[1].startswith("Conflict: this call was not sent.")


async def test_at_level_one_the_model_hears_of_an_unknown_and_a_conflict(world, book):
    @function_tool(failure_error_function=failure_error_function)
    @book.effect(**INTENT)
    def refund(order: str, cents: int):
        world.note("sent")
        raise TimeoutError

    steps = [call()], [call()], [call(900)], [("refund", {"cents": "many"})]
    await Runner.run(clerk(world, [refund], *steps), "Hi")
    first, again, other, invalid = world.heard()
    assert "is unknown" in first and again == first and other.startswith("Conflict")
    assert invalid == "An error occurred while running the tool."
    assert world.events.count("sent") == 1


async def test_at_level_one_an_unknown_is_heard_through_an_agent_used_as_a_tool(world, book):
    @function_tool(failure_error_function=None)
    @book.effect(**INTENT)
    def refund(order: str, cents: int):
        raise TimeoutError

    ask = clerk(world, [refund]).as_tool("ask", "", failure_error_function=failure_error_function)
    model = world.model("front", [("ask", {"input": "Go"})], "Sorry.")
    await Runner.run(Agent(name="front", model=model, tools=[ask]), "Hi")
    assert "is unknown" in world.heard()[0]


@pytest.mark.parametrize("by_hand", [False, True])
async def test_a_policy_guards_a_tool_that_others_wrote(world, refund, book, by_hand):
    tool = inner = refund(None)
    if by_hand:

        async def invoke(context, arguments):
            return await inner.on_invoke_tool(context, arguments)

        tool = FunctionTool("refund", "", inner.params_json_schema, invoke)
    agent = clerk(world, [tool], [call()], [call()])
    await durable(agent, book, effects={"refund": EffectPolicy(**INTENT)}).run("Hi")
    assert world.events.count("refund 17 500") == 1
    assert world.heard() == ["{'refunded': 500}"] * 2


async def test_a_policy_takes_one_instant_in_two_zones_for_one_intent(world, book):
    @function_tool
    def book_slot(at: datetime):
        world.note("booked")

    steps = ([("book_slot", {"at": f"2030-01-01T{at}"})] for at in ("10:00:00Z", "12:00:00+02:00"))
    effects = {"book_slot": EffectPolicy("slot:{at}")}
    await durable(clerk(world, [book_slot], *steps), book, effects=effects).run("Hi")
    assert world.events.count("booked") == 1 and world.heard() == ["None"] * 2


async def test_invalid_arguments_to_a_guarded_tool_leave_nothing_unknown(world, refund, book):
    agent = clerk(world, [refund(None)], [call("many")], [("refund", {})], [call()])
    assert (await durable(agent, book, strict=True).run("Hi")).text == "Done."
    assert sorted(effect.state for effect in book.effects.list()) == ["completed", "failed"]


async def test_a_timeout_ends_a_harmless_tool_but_not_an_effect_under_way(world, book):
    timed_out = asyncio.Event()

    def late(context, error):
        timed_out.set()
        return "Too slow."

    @function_tool(timeout=0.2, timeout_error_function=late)
    async def lookup():
        await asyncio.Event().wait()

    @function_tool(timeout=0.01)
    @book.effect()
    async def refund(order: str, cents: int):
        await timed_out.wait()
        return "Refunded."

    await durable(clerk(world, [refund, lookup], [call(), ("lookup", {})]), book).run("Hi")
    assert world.heard() == ["Refunded.", "Too slow."]


async def test_the_timeout_of_a_tool_with_a_policy_makes_its_outcome_unknown(world, book):
    @function_tool(timeout=0.01)
    async def refund(order: str, cents: int):
        await asyncio.Event().wait()

    await durable(clerk(world, [refund]), book, strict=True, on_unknown="report").run("Hi")
    assert "is unknown" in world.heard()[0]


async def test_a_tool_that_swallows_a_pause_records_no_result(world, book):
    @function_tool
    async def refund(order: str, cents: int):
        with contextlib.suppress(BaseException):
            return await current_run().ask.aio("Which card?")
        return "It failed."

    support = durable(clerk(world, [refund]), book)
    run = await support.run("Hi")
    book.waits.answer(run.waits[0].id, "Visa", by="ann")
    await support.resume(run.id)
    assert world.heard() == ["Visa"]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_draining_run_stops_before_its_next_request(world, book, streamed):
    @function_tool
    async def refund(order: str, cents: int):
        world.note(f"attempt {current_run().attempt}")
        current_attempt().drain()

    support = durable(clerk(world, [refund]), book)
    if streamed:
        assert [event async for event in support.stream("Hi", run_id="r")]
    run = await support.run("Hi", run_id="r")
    assert (run.text, run.attempt) == ("Done.", 2)
    assert world.events == ["clerk 0", "attempt 1", "clerk 1"]


async def test_a_malformed_reply_that_nothing_acted_on_is_asked_for_again(book):
    steps = [[function_call("missing", {}, call_id="c")], [assistant_message("Done.")]]
    support = durable(Agent(name="clerk", model=ScriptedModel(steps)), book)
    with pytest.raises(ModelBehaviorError):
        await support.run("Hi", thread="t", run_id="r")
    assert (await support.resume("r")).text == "Done."
    assert [item["role"] for item in await OutliveSession("t", book).get_items()] == [
        "user",
        "assistant",
    ]


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"name": "other"}, "recorded for agent 'clerk'"), ({"tools": []}, "no longer has")],
)
async def test_other_code_stops_a_replay_with_the_reason(world, refund, book, change, reason):
    await fail(durable(agent := failing_once([refund(book)]), book))
    with pytest.raises(ReplayDiverged, match=reason):
        await durable(agent.clone(**change), book, name="clerk").resume("r")


async def test_a_rewritten_history_stops_a_replay(world, refund, book):
    session = OutliveSession("t", book)
    await session.add_items([{"role": "user", "content": "Earlier"}])
    await fail(support := durable(failing_once([refund(book)]), book))
    while await session.pop_item():
        pass
    with pytest.raises(ReplayDiverged, match="rewritten"):
        await support.resume("r")


async def test_a_session_used_in_a_run_follows_its_tenant_and_its_fence(world, ledger):
    session, note = OutliveSession("notes", ledger), {"role": "user", "content": "Noted"}
    release, late = asyncio.Event(), []

    async def write_late():
        await release.wait()
        await session.add_items([note])

    @function_tool
    async def refund(order: str, cents: int):
        await session.add_items([note])
        late.append(asyncio.create_task(write_late()))

    await durable(clerk(world, [refund]), ledger).run("Hi", tenant="acme", thread="t", user="ann")
    release.set()
    with pytest.raises(LeaseLost):
        await late[0]
    acme = ledger.scoped("acme")
    assert await OutliveSession("notes", acme).get_items() == [note]
    assert len(await OutliveSession("t", acme, user="ann").get_items()) == 4
    assert await session.get_items() == await OutliveSession("t", ledger).get_items() == []


async def test_what_a_run_stores_does_not_grow_with_its_thread(world, refund, book):
    support, sizes = durable(clerk(world, [refund(book)]), book), []
    for _ in range(4):
        await support.run("Hi", thread="t")
        rows = await flow.arun(book._store.read(lambda tx: tx.find(journal)))
        sizes.append(sum(len(row.value or b"") for row in rows))
    assert len(world.asked[-1].input) == 15
    assert sizes[3] - sizes[2] < 1.1 * sizes[0]


@dataclasses.dataclass
class Desk:
    connection: object


@pytest.mark.parametrize(
    ("options", "keep", "error", "message"),
    [
        ({"session": SQLiteSession("s")}, (), UsageError, "may not set session"),
        ({"conversation_id": "c"}, (), UsageError, "may not set conversation_id"),
        ({}, ["cart"], UsageError, "needs a context"),
        ({"context": Desk(None)}, ["cart"], UsageError, "which a Desk lacks"),
        ({"context": Desk(object())}, ["connection"], UnstorableValue, "context's connection"),
    ],
)
async def test_options_that_would_break_recovery_fail_before_the_model_is_asked(
    world, book, options, keep, error, message
):
    with pytest.raises(error, match=message):
        await durable(clerk(world, []), book, options=lambda run: options, keep=keep).run("Hi")
    assert world.events == []


async def test_what_cannot_be_durable_is_refused_or_warned_about(world, refund, book):
    agent = clerk(world, [refund(None)])
    with pytest.raises(UsageError, match="names refnud"):
        durable(agent, book, effects={"refnud": EffectPolicy()})
    with pytest.raises(UsageError, match="Realtime"):
        durable(RealtimeAgent(name="voice"), book)
    with pytest.raises(UsageError, match="every replay would run again"):
        durable(clerk(world, [SimpleNamespace(name="of_a_later_release")]), book)
    with pytest.raises(UsageError, match="has session="):
        durable(clerk(world, [agent.as_tool("ask", "", session=SQLiteSession("s"))]), book)
    with pytest.warns(UserWarning, match="runs at the model provider"):
        durable(clerk(world, [HostedMCPTool({"type": "mcp", "server_label": "mail"})]), book)
    for bad in None, 7, ["Hi"]:
        with pytest.raises(UsageError, match="list of input items"):
            await durable(agent, book).run(bad)


def said(world):
    return [item["content"] for item in world.asked[-1].input if item.get("role") == "user"]


@pytest.mark.parametrize("dies_at", ["starting", "clerk 0"])
async def test_the_message_of_a_killed_and_cancelled_run_is_in_the_thread_once(world, dies_at):
    def send(ledger, text):
        agent = Agent(name="clerk", model=world.model("clerk", "Done."))
        support = durable(agent, ledger, options=lambda run: world.note("starting"))
        return support.run(text, thread="t", run_id=text)

    for text, at in ("One", "starting"), ("Two", dies_at):
        world.killed(at, lambda ledger, text=text: send(ledger, text))
        with world.ledger() as ledger:
            ledger.runs.cancel(text)
    with world.ledger() as ledger:
        await send(ledger, "Three")
        await send(ledger, "Four")
    assert said(world) == ["One", "Two", "Three", "Four"]


async def test_the_message_of_a_run_whose_options_failed_is_in_the_thread(world, book):
    def options(run):
        if run.id == "r":
            raise RuntimeError("No pool")

    agent = Agent(name="clerk", model=world.model("clerk", "Done."))
    support = durable(agent, book, options=options)
    items = [{"type": "function_call"}, {"role": "user", "content": "Hi"}]
    with pytest.raises(RuntimeError, match="No pool"):
        await support.run(items, thread="t", run_id="r")
    await support.run("Hello?", thread="t")
    assert [item["content"] for item in world.asked[-1].input] == ["Hi", "Hello?"]


async def test_an_agent_tool_that_times_out_after_an_effect_tells_the_model_of_it(world, book):
    @function_tool
    @book.effect()
    async def refund(order: str, cents: int):
        return "Refunded."

    async def hang(call):
        # Ends the outer tool's time now, however long it took to get here.
        loop = asyncio.get_running_loop()
        loop.time = lambda real=loop.time: real() + 3600
        await asyncio.Event().wait()

    inner = ScriptedModel([[function_call(*call(), call_id="c")], ModelStep.respond(hang)])
    ask = Agent(name="inner", model=inner, tools=[refund]).as_tool("ask", "")
    ask.timeout_seconds = 600
    await durable(clerk(world, [ask], [("ask", {"input": "Go"})]), book).run("Hi")
    [heard] = world.heard()
    assert "timed out" in heard and 'was done; it returned "Refunded."' in heard


def test_a_clone_of_the_wired_copy_is_refused_since_its_policies_are_set(world, refund, book):
    wired = durable(clerk(world, [refund(None)]), book).agent
    with pytest.raises(UsageError, match="Give the original"):
        durable(wired.clone(), book, strict=True)


@pytest.mark.parametrize("together", [False, True])
async def test_an_approval_does_not_cover_another_call_with_its_id(world, refund, book, together):
    first, second = (function_call(*call(cents), call_id="same") for cents in (500, 900))
    replies = [[first, second]] if together else [[first], [second]]
    model = ScriptedModel([*replies, [assistant_message("Done.")]])
    support = durable(Agent(name="a", model=model, tools=[refund(book, needs_approval=True)]), book)
    with pytest.raises(ModelBehaviorError):
        run = await support.run("Hi")
        book.waits.approve(run.waits[0].id, by="bob")
        await support.resume(run.id)
    assert world.events == ([] if together else ["refund 17 500"])
