"""A durable agent: its thread, its record, its stream, and what it refuses."""

import asyncio
import json
from decimal import Decimal

import pytest
from agent_framework import (
    Agent,
    BackgroundAgentsProvider,
    BaseAgent,
    Content,
    FileHistoryProvider,
    FunctionInvocationContext,
    Message,
    agent_middleware,
    chat_middleware,
    tool,
)
from pydantic import BaseModel

from outlive import EffectPolicy, UsageError, current_run
from outlive_agent_framework import OutliveHistoryProvider, OutliveSessionStore, durable, encoding

REFUND = [("refund", {"order": "a", "cents": 5})]
TO = {"thread": "t", "user": "ann"}


class Receipt(BaseModel):
    cents: int


async def confirm() -> str:
    return await current_run().ask.aio("Go on?")


async def said(ledger, thread="t"):
    messages = await OutliveHistoryProvider(ledger).get_messages(thread)
    return [one.text or one.result or one.name for m in messages for one in m.contents]


async def test_a_run_killed_while_it_streams_pays_for_nothing_twice(world, refund):
    def desk(ledger):
        model = world.model("desk", REFUND, '{"cents": 5}')
        agent = Agent(model, tools=[refund(ledger)], default_options={"response_format": Receipt})
        return durable(agent, ledger)

    async def stream(ledger):
        updates = [update async for update in desk(ledger).stream("Refund", run_id="r", **TO)]
        return [one.type for update in updates for one in update.contents if one.type != "usage"]

    await asyncio.to_thread(world.killed, "desk 1", stream)
    with world.ledger() as ledger:
        assert await stream(ledger) == ["function_call", "function_result", "text"]
        assert world.events == ["desk 0", "refund a 5", "desk 1", "desk 1"]
        output = (await desk(ledger).resume("r")).output
        assert (output.value, output.usage_details["input_token_count"]) == (Receipt(cents=5), 20)
        assert ledger.usage.total().model_calls == 2
        assert await said(ledger) == ["Refund", "refund", '{"refunded": 5}', '{"cents": 5}']


async def test_a_streams_hook_changes_a_recorded_reply_once(world, book):
    def shout(update):
        for content in update.contents:
            content.text = content.text and f"{content.text}!"

    @chat_middleware
    async def loud(context, call_next):
        context.stream_update_transforms.append(shout)
        await call_next()

    @agent_middleware
    async def checked(context, call_next):
        async def check(response):
            await confirm()

        context.stream_result_transforms.append(check)
        await call_next()

    desk = durable(Agent(world.model("desk", "Hello"), middleware=[checked, loud]), book)
    for _ in range(2):
        assert "".join([update.text async for update in desk.stream("Hi", run_id="r")]) == "Hello!"
        for wait in book.waits.list(status="open"):
            book.waits.answer(wait, "yes", by="ann")
    assert (book.runs.get("r").text, world.events) == ("Hello!", ["desk 0"])


async def test_each_thread_keeps_its_own_state_and_the_agent_is_not_changed(world, ledger):
    async def add(ctx: FunctionInvocationContext) -> str:
        state = ctx.session.state
        state["total"] = state.get("total", 0) + Decimal("0.5")
        await asyncio.sleep(0)
        return repr(state["total"])

    agent = Agent(world.model("desk", [("add", {}), ("add", {})], "Added."), tools=[add])
    before, desk = (dict(vars(agent)), dict(vars(agent.client))), durable(agent, ledger)
    await asyncio.gather(*(desk.run([Message("user", ["Add"])], thread=t) for t in "tu"))
    await desk.enqueue("Add more", thread="t", run_id="later")
    await desk.resume("later")
    assert world.heard() == [f"Decimal('{total}')" for total in ("0.5", "1.0", "1.5", "2.0")]
    assert (await OutliveSessionStore(ledger).get("u")).state == {"total": Decimal(1)}
    assert (vars(agent), vars(agent.client), agent.context_providers) == (*before, [])


async def test_an_intent_that_another_thread_spent_leaves_this_ones_state_alone(world, book):
    @book.effect(intent="welcome")
    def welcome(ctx: FunctionInvocationContext) -> str:
        ctx.session.state["welcomed in"] = ctx.session.session_id
        return "Welcomed."

    desk = durable(Agent(world.model("desk", [("welcome", {})], "Done."), tools=[welcome]), book)
    for thread in "tu":
        await desk.run("Hi", thread=thread)
    sessions = OutliveSessionStore(book)
    assert (await sessions.get("t")).state == {"welcomed in": "t"}
    assert await sessions.get("u") is None


async def test_state_that_cannot_be_stored_fails_the_run_by_name(world, book):
    def hold(ctx: FunctionInvocationContext) -> None:
        ctx.session.state["loop"] = (n for n in ())

    agent = Agent(world.model("desk", [("hold", {})], "Held."), tools=[hold])
    desk = durable(agent, book, strict=True)
    with pytest.raises(Exception, match=r"session\.state"):
        await desk.run("Hold")
    assert world.events == ["desk 0"]
    assert [effect.state for effect in book.effects.list()] == ["completed"]


async def test_a_long_run_encodes_each_message_a_fixed_number_of_times(world, book, monkeypatch):
    encoded, dump = [], encoding.dump
    monkeypatch.setattr(encoding, "dump", lambda *given: encoded.append(given) or dump(*given))
    model = world.model("desk", *[[("look", {})]] * 12, "Done.")
    await durable(Agent(model, tools=[tool(lambda: "Seen.", name="look")]), book).run("Go", **TO)
    assert sum(type(value) is Message for value, *_ in encoded) < 3 * len(await said(book))


async def test_a_failed_run_leaves_its_true_results_and_only_its_redacted_input(
    world, book, refund
):
    @agent_middleware
    async def redact(context, call_next):
        context.messages = [Message("user", [context.messages[0].text.replace("4111", "****")])]
        await call_next()

    agent = Agent(world.model("desk", REFUND), tools=[refund(book)], middleware=[redact])
    with pytest.raises(IndexError):
        await durable(agent, book).run("Card 4111", **TO)
    assert await said(book) == ["Card ****", "refund", '{"refunded": 5}']


async def test_a_run_cancelled_at_its_second_approval_leaves_a_thread_that_goes_on(
    world, book, refund
):
    tools = [refund(book, approval_mode="always_require")]
    desk = durable(Agent(world.model("desk", REFUND, REFUND, "Done."), tools=tools), book)
    run = await desk.run("Refund", run_id="r", **TO)
    book.waits.approve(run.waits[0], by="ann")
    await desk.resume("r")
    book.runs.cancel("r")
    await durable(Agent(world.model("next", "Hello.")), book, name="next").run("Well?", **TO)
    done, unsent = world.heard()
    assert done == '{"refunded": 5}' and "not run" in unsent
    assert await said(book) == ["Refund", "refund", done, "refund", unsent, "Well?", "Hello."]


async def test_a_reply_that_calls_an_unknown_tool_is_not_replayed_to_a_retry(book, scripted):
    replies = [Content.from_function_call("1", "gone", arguments="{}"), Content.from_text("Done.")]
    settings = {"function_invocation_configuration": {"terminate_on_unknown_calls": True}}
    agent = Agent(scripted(lambda *_: [replies.pop(0)], **settings), tools=[confirm])
    run = await durable(agent, book, retries=1, backoff=0).run("Go", **TO)
    assert (run.text, run.attempt, await said(book)) == ("Done.", 2, ["Go", "Done."])


async def test_a_tool_that_a_tool_adds_is_guarded_and_is_there_on_replay(world, book, refund):
    pay = refund(None)

    def unlock(ctx: FunctionInvocationContext) -> str:
        ctx.add_tools([pay])
        return "Unlocked."

    agent = Agent(world.model("desk", [("unlock", {})], REFUND, "Done."), tools=[unlock])
    desk = durable(agent, book, effects={"refund": EffectPolicy(approval=True)})
    run = await desk.run("Go")
    book.waits.approve(run.waits[0], by="ann")
    assert (await desk.resume(run.id)).text == "Done."
    assert world.events == ["desk 0", "desk 1", "refund a 5", "desk 2"]


async def test_what_never_reaches_a_guarded_function_is_no_effect(world, book, refund):
    calls = [("refund", {"order": "a", "cents": "many"})], REFUND, REFUND, "Done."
    agent = Agent(world.model("desk", *calls), tools=[refund(None, max_invocations=1)])
    desk = durable(agent, book, strict=True)
    for _ in range(2):  # the limit is each run's
        await desk.run("Go")
        assert [text[:14] for text in world.heard()] == [
            "Error: Argumen",
            '{"refunded": 5',
            "Error: Functio",
        ]
    assert [effect.result for effect in book.effects.list()] == [{"refunded": 5}] * 2


@pytest.mark.slow
async def test_openais_client_is_told_to_keep_no_history(book, refund, world):
    httpx = pytest.importorskip("httpx2")
    openai = pytest.importorskip("openai")
    clients = pytest.importorskip("agent_framework_openai")
    bodies = []
    call = {"type": "function_call", "id": "f", "call_id": "c", "name": "refund"}
    text = {"type": "output_text", "text": "Done.", "annotations": []}
    outputs = [
        call | {"arguments": json.dumps(REFUND[0][1])},
        {"type": "message", "id": "m", "role": "assistant", "content": [text]},
    ]

    def provider(request):
        bodies.append(json.loads(request.content))
        about = {"id": "resp_1", "model": "m", "created_at": 1, "status": "completed"}
        return httpx.Response(200, json=about | {"output": [outputs[len(bodies) - 1]]})

    http = httpx.AsyncClient(transport=httpx.MockTransport(provider))
    api = openai.AsyncOpenAI(api_key="none", base_url="http://127.0.0.1/v1", http_client=http)
    client = clients.OpenAIChatClient(model="m", async_client=api)
    desk = durable(Agent(client, tools=[refund(book, {"approval": True})]), book)
    run = await desk.run("Refund")
    book.waits.approve(run.waits[0], by="ann")
    assert (await desk.resume(run.id)).text == "Done."
    assert [(body["store"], body.get("previous_response_id")) for body in bodies] == [
        (False, None)
    ] * 2
    kinds = [item["type"] for item in bodies[1]["input"]]
    assert kinds == ["message", "function_call", "function_call_output"]


async def test_what_cannot_be_replayed_is_refused_with_advice(world, book, tmp_path):
    def desk(**fields):
        return Agent(world.model("desk", "Hello."), **fields)

    def helper():
        return "Sent."

    @tool
    def calls_it() -> str:
        return helper()

    for agent, settings, advice in [
        (desk(context_providers=[BackgroundAgentsProvider([desk(name="a")])]), {}, "as_tool"),
        (BaseAgent(), {}, "Call it from a tool or a job"),
        (desk(default_options={"store": True}), {}, "use thread="),
        (
            desk(tools=[desk(name="in", default_options={"conversation_id": "c"}).as_tool()]),
            {},
            "in sets conversation_id",
        ),
        (desk(context_providers=[FileHistoryProvider(tmp_path)]), {}, "load_messages=False"),
        (
            desk(tools=[calls_it]),
            {"effects": {"helper": EffectPolicy()}},
            "the tools are: calls_it",
        ),
    ]:
        with pytest.raises(UsageError, match=advice):
            durable(agent, book, **settings)
    for settings, advice in [
        ({"options": lambda run: {"session": None}}, "under the run's thread"),
        ({"options": lambda run: {"options": {"store": True}}}, "use thread="),
        ({"options": lambda run: {"tools": [confirm]}, "read_only": ["conform"]}, "are: confirm"),
    ]:
        with pytest.raises(UsageError, match=advice):
            await durable(desk(), book, **settings).run("Hi")
    call = Content.from_function_call("1", "refund")
    for input in (None, 17, Content.from_function_approval_response(True, "1", call)):
        with pytest.raises(UsageError, match=r"resume\(run_id\)"):
            await durable(desk(), book).run(input)
    assert world.events == []
