"""What readers of a run's events get, where Pydantic AI has ways of its own."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ModelHTTPError,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    SkipModelRequest,
    TextPart,
    Tool,
)
from pydantic_ai.capabilities import AbstractCapability, Hooks, ModelFallback, ProcessEventStream
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.models.wrapper import WrapperModel

from outlive_pydantic_ai import durable

pytestmark = pytest.mark.slow

PAY = ("pay", {"to": "ann"})


def saying(text):
    return FunctionModel(lambda messages, info: ModelResponse([TextPart(text)]))


def streaming(*pieces):
    """A piece is a text, an error, or an event to wait for."""

    async def stream(messages, info):
        for piece in pieces:
            if isinstance(piece, Exception):
                raise piece
            if isinstance(piece, asyncio.Event):
                await piece.wait()
            else:
                yield piece

    return FunctionModel(saying("Not streamed.").function, stream_function=stream)


def told(events):
    """Each event in short. A reply's pieces are joined."""
    found, texts = [], {}
    for event in events:
        if event.kind == "text":
            texts[event.message] = texts.get(event.message, "") + event.text
        elif event.kind == "text_end":
            found.append(texts[event.message])
        elif event.kind == "discard":
            found.append("discard")
        elif event.call:
            found.append(event.result or event.call.name)
    return found


@pytest.fixture
def run(sqlite_ledger):
    async def run(model, *, live=True, **given):
        agent = durable(Agent(model, name="desk", **given), sqlite_ledger, live=live)
        ended = await agent.run("Hi", run_id="r1", thread="t")
        if ended.waits:  # so that what came before is replayed
            sqlite_ledger.waits.approve(ended.waits[0], by="bob")
            ended = await agent.resume("r1")
        return ended, told(sqlite_ledger.runs.events("r1"))

    return run


async def read_live(ledger, agent, gate, **settings):
    """The text that a reader has while the model waits at the gate, and all that it is told."""
    support = durable(agent, ledger, live=True, **settings)
    await support.enqueue("Hi", run_id="r1")
    first, events = None, []
    async with ledger.worker(support, poll=0.01), asyncio.timeout(20):
        async for event in ledger.runs.events("r1"):
            events.append(event)
            if event.kind == "text":
                first = first or event.text
                gate.set()
    return first, told(events)


class Shouting(WrapperModel):
    async def request(self, *args):
        return ModelResponse([TextPart((await super().request(*args)).text.upper())])


class Unverified(WrapperModel):
    @asynccontextmanager
    async def request_stream(self, *args):
        raise ModelHTTPError(400, "model", "Your organization must be verified to stream.")
        yield


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (saying("Whole."), "Whole."),
        (TestModel(custom_output_text="In a few words."), "In a few words."),
        (WrapperModel(streaming("Str", "eamed.")), "Streamed."),
        (WrapperModel(saying("Whole.")), "Whole."),
        (Shouting(streaming("Streamed.")), "NOT STREAMED."),
        (Unverified(streaming("Streamed.")), "Not streamed."),
        (FallbackModel(saying("Whole."), streaming("Streamed.")), "Whole."),
    ],
)
async def test_a_model_streams_for_a_reader_only_if_that_comes_to_the_same(run, model, text):
    ended, events = await run(model)
    assert [ended.text] == events == [text]


async def test_a_fallback_model_falls_back_from_half_a_reply(sqlite_ledger):
    gate = asyncio.Event()
    broken = streaming("Hal", gate, ModelHTTPError(503, "first"))
    agent = Agent(FallbackModel(broken, streaming("Second.")), name="desk")
    assert await read_live(sqlite_ledger, agent, gate) == ("Hal", ["discard", "Second."])


def is_rude(response: ModelResponse) -> bool:
    return response.text == "Go away."


async def test_a_reply_that_a_fallback_rejects_does_not_stand(run):
    model = FallbackModel(streaming("Go away."), streaming("Welcome."), fallback_on=is_rude)
    ended, events = await run(model)
    assert [ended.text] == events == ["Welcome."]


async def test_a_reply_that_a_hook_has_asked_again_for_is_discarded(run):
    fallback = ModelFallback(saying("Welcome."), fallback_on=is_rude)
    _, events = await run(saying("Go away."), capabilities=[fallback])
    assert events == ["Go away.", "discard", "Welcome."]


@pytest.mark.parametrize("through", ["option", "capability"])
async def test_text_is_live_in_a_run_that_the_users_handler_streams(sqlite_ledger, through):
    gate, kinds = asyncio.Event(), []

    async def handler(ctx, events):
        kinds.extend([event.event_kind async for event in events])

    options = {"event_stream_handler": handler}
    if through == "capability":
        options = {"capabilities": [ProcessEventStream(handler)]}
    agent = Agent(streaming("One ", gate, "two."), name="desk")
    read = await read_live(sqlite_ledger, agent, gate, options=lambda run: options)
    assert read == ("One ", ["One two."])
    assert kinds.count("part_start") == 1


class Redacting(AbstractCapability):
    async def after_model_request(self, ctx, *, request_context, response):
        if response.text:
            return replace(response, parts=[TextPart(response.text.replace("4711", "****"))])
        return response


class Filtering(Redacting):
    async def wrap_run_event_stream(self, ctx, *, stream):
        async for event in stream:
            if "4711" not in repr(event):
                yield event


@pytest.mark.parametrize(
    ("hook", "last"),
    [(Redacting, ["PIN 4711", "discard", "PIN ****"]), (Filtering, ["PIN ****"])],
)
async def test_readers_end_with_the_reply_as_hooks_leave_it(run, world, pay, hook, last):
    tools = [Tool(pay, requires_approval=True)]
    _, events = await run(world.model(PAY, "PIN 4711"), tools=tools, capabilities=[hook()])
    assert events == ["pay", "paid ann 100", *last]


async def test_a_blocked_reply_is_discarded_until_a_retry_lets_it_through(sqlite_ledger):
    objections = [ValueError("Blocked")]

    def guard(ctx, *, request_context, response):
        if objections:
            raise objections.pop()
        return response

    hooks = Hooks(after_model_request=guard)
    agent = durable(Agent(saying("Hello."), name="desk", capabilities=[hooks]), sqlite_ledger)
    with pytest.raises(ValueError, match="Blocked"):
        await agent.run("Hi", run_id="r1")
    assert told(sqlite_ledger.runs.events("r1")) == ["Hello.", "discard"]
    await agent.resume("r1")
    assert told(sqlite_ledger.runs.events("r1")) == ["Hello.", "discard", "Hello."]


async def test_readers_get_a_hooks_stand_in_and_not_what_it_asks_the_model(run, world):
    async def route(ctx, request):
        question = [ModelRequest.user_text_prompt("Which desk?")]
        await request.model.request(question, None, request.model_request_parameters)
        await Agent(saying("Harmless."), name="judge").run("Is it safe?")
        raise SkipModelRequest(ModelResponse([TextPart("We are closed.")]))

    _, events = await run(world.model("Sales."), capabilities=[Hooks(before_model_request=route)])
    assert (events, len(world.asked)) == (["We are closed."], 1)


async def test_readers_get_a_result_as_hooks_leave_it(run, world, pay):
    hooks = Hooks(after_tool_execute=lambda ctx, *, result, **_: result.replace("ann", "***"))
    _, events = await run(world.model(PAY, "Done."), tools=[pay], capabilities=[hooks])
    assert events == ["pay", "paid *** 100", "Done."]


async def test_a_result_is_told_while_its_sibling_waits(sqlite_ledger, world, pay):
    tools = [pay, Tool(pay, name="wire", requires_approval=True)]
    agent = Agent(world.model([PAY, ("wire", {"to": "bo"})]), name="desk", tools=tools)
    await durable(agent, sqlite_ledger).run("Hi", run_id="r1")
    assert told(sqlite_ledger.runs.events("r1", until="now")) == ["pay", "wire", "paid ann 100"]


class Bill(BaseModel):
    cents: int


async def test_each_call_of_an_output_tool_has_its_result(run, world):
    def check(bill: Bill) -> Bill:
        if bill.cents < 0:
            raise ModelRetry("Not negative.")
        return bill

    model = world.model(("final_result", {"cents": -1}), ("final_result", {"cents": 5}))
    ended, (first, retry, second, result) = await run(model, output_type=check)
    assert (ended.output.output, first, second) == (Bill(cents=5), "final_result", "final_result")
    assert "Not negative." in retry and result == "Final result processed."
