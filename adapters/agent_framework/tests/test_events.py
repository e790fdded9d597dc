"""What readers get of agents behind middleware, of clients that cannot stream, and of workflows."""

import pytest
from agent_framework import (
    Agent,
    AgentResponse,
    BaseChatClient,
    ChatResponse,
    Content,
    Message,
    SummarizationStrategy,
    WorkflowBuilder,
    WorkflowContext,
    agent_middleware,
    chat_middleware,
    executor,
    function_middleware,
)
from agent_framework.exceptions import ChatClientException
from agent_framework.orchestrations import GroupChatBuilder, SequentialBuilder
from pydantic import BaseModel

from outlive import UsageError, current_run
from outlive_agent_framework import durable

pytestmark = pytest.mark.slow

REFUND = [("refund", {"order": "17", "cents": 5})]


async def told(book, run="r"):
    """Texts, the names of calls, and results."""
    return [
        "discard" if e.kind == "discard" else e.text or e.result or e.call.name
        async for e in book.runs.events(run, until="now")
        if e.kind in ("text", "tool_call", "tool_result", "discard")
    ]


def watched(client):
    """The list gets `stream=` of each request."""
    streams, ask = [], client._inner_get_response
    client._inner_get_response = lambda **given: streams.append(given["stream"]) or ask(**given)
    return streams


async def redact(context, call_next):
    def hide(said):
        for part in said.contents:
            part.text = part.text and part.text.replace("4111", "****")
        return said

    if context.stream:
        context.stream_transform_hooks.append(hide)
    await call_next()
    for message in () if context.stream else context.result.messages:
        hide(message)


def as_kind(kind, fn):
    async def middleware(context, call_next):
        await fn(context, call_next)

    return kind(middleware)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("kind", [chat_middleware, agent_middleware])
async def test_readers_get_a_reply_once_and_as_middleware_leaves_it(
    book, world, refund, kind, streams
):
    model = world.model("desk", REFUND, "Card 4111 it is.")
    tools, middleware = [refund(book, {"approval": True})], [as_kind(kind, redact)]
    agent = durable(Agent(model, tools=tools, middleware=middleware), book, live=True)
    run = await agent.run("Refund", run_id="r")
    assert await told(book) == ["refund"]
    await book.waits.approve.aio(run.waits[0], by="ann")
    if streams:
        assert "4111" not in "".join([update.text async for update in agent.resume_stream("r")])
    else:
        await agent.resume("r")
    assert await told(book) == ["refund", '{"refunded": 5}', "Card **** it is."]


@pytest.mark.parametrize("is_marked", [False, True])
async def test_text_streams_past_middleware_only_if_that_says_it_may(book, world, is_marked):
    @chat_middleware
    async def log(context, call_next):
        await call_next()

    log.outlive_live = is_marked
    streams = watched(model := world.model("desk", "Hello."))
    await durable(Agent(model, middleware=[log]), book, live=True).run("Hi", run_id="r")
    assert (streams, await told(book)) == ([is_marked], ["Hello."])


async def test_readers_get_a_result_as_function_middleware_leaves_it(book, world, refund):
    @function_middleware
    async def hide(context, call_next):
        await call_next()
        context.result = "Done."

    model = world.model("desk", REFUND, "Refunded.")
    await durable(Agent(model, tools=[refund(book)], middleware=[hide]), book).run("Go", run_id="r")
    assert await told(book) == ["refund", "Done.", "Refunded."]


async def test_readers_get_a_stand_in_and_nothing_of_its_judge(book, world):
    judge = Agent(world.model("judge", "Unsafe."))

    @agent_middleware
    async def guard(context, call_next):
        await call_next()
        if (await judge.run(context.result.text)).text == "Unsafe.":
            context.result = AgentResponse(messages=[Message("assistant", ["I cannot say."])])

    agent = Agent(world.model("desk", "The code is 4111."), middleware=[guard])
    await durable(agent, book, live=True).run("Code?", run_id="r")
    assert await told(book) == ["I cannot say."]


async def test_a_model_that_middleware_falls_back_to_is_heard_once(book, world, refund):
    spare = world.model("spare", REFUND, "Refunded.")

    @chat_middleware
    async def fall_back(context, call_next):
        context.result = await spare.get_response(context.messages, options=context.options)

    agent = Agent(world.model("desk"), tools=[refund(book)], middleware=[fall_back])
    await durable(agent, book).run("Go", run_id="r")
    assert await told(book) == ["refund", '{"refunded": 5}', "Refunded."]


@pytest.mark.parametrize("is_screened", [False, True])
async def test_a_reply_that_is_set_aside_is_discarded(book, world, refund, is_screened):
    model = world.model("desk", [("refnud", {})])
    model.function_invocation_configuration["terminate_on_unknown_calls"] = True
    middleware = [as_kind(chat_middleware, redact)] * is_screened
    agent = durable(
        Agent(model, tools=[refund(book)], middleware=middleware), book, retries=1, backoff=0
    )
    with pytest.raises(KeyError):
        await agent.run("Go", run_id="r")
    asked = len(world.asked)
    assert await told(book) == ["refnud", "discard"] * asked


@pytest.mark.parametrize("refusal", [NotImplementedError(), ChatClientException("No stream"), None])
async def test_a_client_that_cannot_stream_is_asked_as_usual(book, world, refusal):
    model = world.model("desk", "Hello.")
    ask = model._inner_get_response

    def whole(*, stream, **given):
        if stream and refusal:
            raise refusal
        return ask(stream=False, **given)

    model._inner_get_response = whole
    run = await durable(Agent(model), book, live=True).run("Hi", run_id="r")
    assert (run.text, await told(book), world.events) == ("Hello.", ["Hello."], ["desk 0"])


async def test_a_streamed_reply_has_its_structured_value(book, world):
    class Verdict(BaseModel):
        pays: bool

    streams = watched(model := world.model("desk", '{"pays": true}'))
    agent = Agent(model, default_options={"response_format": Verdict})
    run = await durable(agent, book, live=True).run("Pay?")
    assert (streams, run.output.value) == ([True], Verdict(pays=True))


@pytest.mark.parametrize("has_loop", [False, True])
async def test_a_summary_is_not_for_readers(book, world, refund, has_loop):
    class Bare(BaseChatClient):
        async def _inner_get_response(self, **_):
            world.note("scribe 0")
            return ChatResponse(messages=[Message("assistant", ["In short."])])

    scribe = world.model("scribe", "In short.") if has_loop else Bare()
    strategy = SummarizationStrategy(client=scribe, target_count=1, threshold=0)
    model = world.model("desk", REFUND, "Refunded.")
    agent = Agent(model, tools=[refund(book)], compaction_strategy=strategy)
    await durable(agent, book, live=True).run("Go", run_id="r")
    assert "scribe 0" in world.events
    assert await told(book) == ["refund", '{"refunded": 5}', "Refunded."]


async def test_a_workflows_agents_are_heard_once_and_its_thread_has_no_messages(
    book, world, refund
):
    writer = Agent(world.model("writer", "A draft."), name="writer")
    tools = [refund(book, approval_mode="always_require")]
    clerk = Agent(world.model("clerk", REFUND, "Refunded."), name="clerk", tools=tools)
    flow = durable(SequentialBuilder(participants=[writer, clerk]).build(), book, live=True)
    run = await flow.run("Refund 17", thread="t", run_id="r")
    assert [thread.preview for thread in await book.threads.list.aio()] == ["Refund 17"]
    await book.waits.approve.aio(run.waits[0], by="ann")
    await flow.resume("r")
    assert await told(book) == ["A draft.", "refund", '{"refunded": 5}', "Refunded."]
    assert [e.agent async for e in book.runs.events("r") if e.text] == ["writer", "clerk"]
    assert await book.threads.messages.aio("t") == []
    with pytest.raises(UsageError, match="nothing to fork"):
        await book.threads.fork.aio("t")


@pytest.mark.parametrize("is_reworded", [False, True])
async def test_a_workflows_output_is_said_unless_an_agent_has_said_it(book, world, is_reworded):
    writer = Agent(world.model("writer", "A draft."))

    @executor
    async def write(text: str, ctx: WorkflowContext[str]) -> None:
        await ctx.send_message((await writer.run(text)).text)

    @executor
    async def publish(text: str, ctx: WorkflowContext[str, str]) -> None:
        await current_run().ask.aio("Now?")
        await ctx.yield_output("Published." if is_reworded else text)

    flow = durable(WorkflowBuilder(start_executor=write).add_edge(write, publish).build(), book)
    await book.waits.answer.aio((await flow.run("Go", run_id="r")).waits[0], "yes", by="ann")
    await flow.resume("r")
    assert await told(book) == ["A draft.", *["Published."] * is_reworded]


async def test_a_group_chats_manager_is_not_heard(book, world, scripted):
    verdicts = iter(
        [
            '{"terminate": false, "reason": "Begin.", "next_speaker": "writer"}',
            '{"terminate": true, "reason": "Done.", "final_message": "That is all."}',
        ]
    )
    manager = Agent(scripted(lambda *_: [Content.from_text(next(verdicts))]), name="manager")
    writer = Agent(world.model("writer", "A draft."), name="writer")
    chat = GroupChatBuilder(participants=[writer], orchestrator_agent=manager).build()
    await durable(chat, book, live=True).run("Go", run_id="r")
    assert await told(book) == ["A draft.", "That is all."]
