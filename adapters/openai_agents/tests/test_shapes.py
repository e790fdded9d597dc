"""Each shape of agent is killed after its refund, and must end as the stock runner's does."""

import asyncio
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from agents import (
    Agent,
    AgentHooks,
    GuardrailFunctionOutput,
    Handoff,
    ModelProvider,
    OpenAIProvider,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunResult,
    SQLiteSession,
    ToolOutputImage,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
)
from agents.extensions.handoff_filters import remove_all_tools
from openai import AsyncOpenAI
from pydantic import BaseModel

from outlive.db.database import Write
from outlive_openai_agents import OutliveSession, durable, plan_tools

pytestmark = pytest.mark.slow

REFUND = ("refund", {"order": "17", "cents": 500})
IMAGE = "data:image/png;base64,iVBORw0KGgo="


class Receipt(BaseModel):
    cents: int


@dataclass
class Shape:
    agent: Agent
    options: dict = field(default_factory=dict)
    input: object = "Refund order 17"


def clerk(world, refund, last="Done.", **more):
    model = world.model("clerk", [REFUND], last)
    return Agent(**{"name": "clerk", "model": model, "tools": [refund], **more})


def front(world, call, **more):
    return Agent(name="front", model=world.model("front", [call], "Anything else?"), **more)


def plain(world, refund):
    return Shape(clerk(world, refund))


def handoff_to_an_agent(world, refund):
    billing = clerk(world, refund)
    triage = front(world, ("transfer_to_clerk", {}), handoffs=[billing])
    billing.handoffs.append(triage)
    return Shape(triage)


def handoff_with_a_filter(world, refund):
    to_clerk = handoff(clerk(world, refund), input_filter=remove_all_tools)
    model = world.model("front", [("show_time", {}), ("transfer_to_clerk", {})])
    clock = function_tool(lambda: world.note("clock"), name_override="show_time")
    return Shape(Agent(name="front", model=model, tools=[clock], handoffs=[to_clerk]))


def handoff_to_an_agent_made_then(world, refund):
    async def make(context, arguments):
        return clerk(world, refund)

    return Shape(front(world, ("pass", {}), handoffs=[Handoff("pass", "", {}, make, "clerk")]))


def agent_as_a_tool(world, refund):
    ask = clerk(world, refund).as_tool("ask", "")
    return Shape(front(world, ("ask", {"input": "Do it"}), tools=[ask]))


def streamed_agent_as_a_tool_with_its_own_model(world, refund):
    inner = clerk(world, refund)
    config = RunConfig(model=inner.model)
    ask = inner.clone(model=None).as_tool("ask", "", run_config=config, on_stream=lambda _: None)
    return Shape(front(world, ("ask", {"input": "Do it"}), tools=[ask]))


def guardrails(world, refund):
    @input_guardrail
    def screen(context, agent, input):
        world.note("screen")
        return GuardrailFunctionOutput({"score": 1}, False)

    @output_guardrail
    def review(context, agent, output):
        return GuardrailFunctionOutput(None, False)

    billing = clerk(world, refund, output_guardrails=[review])
    checks = {"input_guardrails": [screen], "output_guardrails": [review]}
    return Shape(front(world, ("transfer_to_clerk", {}), handoffs=[billing], **checks))


def several_turns_under_an_output_guardrail(world, refund):
    review = output_guardrail(lambda *args: GuardrailFunctionOutput(None, False))
    second = ("refund", {"order": "18", "cents": 1})
    model = world.model("clerk", [REFUND], [second], "Done.")
    return Shape(Agent(name="clerk", model=model, tools=[refund], output_guardrails=[review]))


def a_tool_whose_result_ends_the_run(world, refund):
    review = output_guardrail(lambda *args: GuardrailFunctionOutput(None, False))
    close = function_tool(lambda: "Closed.", name_override="close")
    model = world.model("clerk", [REFUND], [("close", {})])
    ending = {"tool_use_behavior": {"stop_at_tool_names": ["close"]}, "output_guardrails": [review]}
    return Shape(Agent(name="clerk", model=model, tools=[refund, close], **ending))


def images(world, refund):
    @function_tool
    def photo() -> ToolOutputImage:
        world.note("photo")
        return ToolOutputImage(image_url=IMAGE)

    model = world.model("clerk", [REFUND, ("photo", {})], "Done.")
    content = [{"type": "input_image", "image_url": IMAGE, "detail": "auto"}]
    agent = Agent(name="clerk", model=model, tools=[refund, photo])
    return Shape(agent, input=[{"role": "user", "content": content}])


def structured_output(world, refund):
    return Shape(clerk(world, refund, '{"cents": 500}', output_type=Receipt))


def model_by_name(world, refund):
    agent = clerk(world, refund)

    class Provider(ModelProvider):
        def get_model(self, name):
            return {"small": agent.model}[name]

    return Shape(agent.clone(model="small"), {"run_config": {"model_provider": Provider()}})


def model_in_the_run_config(world, refund):
    agent = clerk(world, refund)
    return Shape(agent.clone(model="unused"), {"run_config": RunConfig(model=agent.model)})


SHAPES = [
    plain,
    handoff_to_an_agent,
    handoff_with_a_filter,
    handoff_to_an_agent_made_then,
    agent_as_a_tool,
    streamed_agent_as_a_tool_with_its_own_model,
    guardrails,
    several_turns_under_an_output_guardrail,
    a_tool_whose_result_ends_the_run,
    images,
    structured_output,
    model_by_name,
    model_in_the_run_config,
]


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


async def send(agent, input, streamed):
    if not streamed:
        return await agent.run(input, thread="t", run_id="r")
    stream = agent.stream(input, thread="t", run_id="r")
    assert [event async for event in stream]
    return stream.run


def check(world, refund, make, *, streamed_first):
    stock, session = make(world, refund(None)), SQLiteSession("t")
    expected = asyncio.run(Runner.run(stock.agent, stock.input, session=session, **stock.options))
    clean, transcript = world.events, asyncio.run(session.get_items())
    world.path.write_text("")

    def work(ledger, streamed=streamed_first):
        shape = make(world, refund(ledger))
        agent = durable(shape.agent, ledger, options=lambda run: shape.options)
        return send(agent, shape.input, streamed)

    world.killed("clerk 1", work)
    with world.ledger() as ledger:
        run = asyncio.run(work(ledger, not streamed_first))
        stored = asyncio.run(OutliveSession("t", ledger).get_items())
        shape = make(world, refund(ledger))
        loaded = asyncio.run(durable(shape.agent, ledger).resume("r")).output

    assert sorted(world.events) == sorted([*clean, "clerk 1"])
    assert without_ids(stored) == without_ids(transcript)
    assert isinstance(loaded, RunResult)
    for result in (run.output, loaded):
        assert result.final_output == expected.final_output
        assert result.context_wrapper.usage.total_tokens == 12 * sum(
            event.startswith(("clerk", "front")) for event in clean
        )
        assert [item.type for item in result.new_items] == [i.type for i in expected.new_items]
        assert result.tool_input_guardrail_results == []
    assert without_ids(loaded.to_input_list()) == without_ids(expected.to_input_list())
    assert run.output.last_agent.name == expected.last_agent.name


@pytest.mark.parametrize("streamed_first", [False, True])
@pytest.mark.parametrize("make", SHAPES)
def test_a_killed_run_repeats_only_the_request_in_flight(world, refund, make, streamed_first):
    check(world, refund, make, streamed_first=streamed_first)


def test_a_killed_run_ends_the_same_on_postgres(world, refund, postgres_url):
    world.url = postgres_url
    check(world, refund, agent_as_a_tool, streamed_first=False)


def test_a_kill_after_each_commit_outside_the_effect_changes_nothing(world, refund, tmp_path):
    async def work(ledger):
        perform = Write.arun

        async def counted(write):
            result = await perform(write)
            world.note(f"commit {sum(event.startswith('commit') for event in world.events)}")
            return result

        shape = handoff_with_a_filter(world, refund(ledger))
        with mock.patch.object(Write, "arun", counted):
            run = await send(durable(shape.agent, ledger), shape.input, streamed=False)
        assert run.text == "Done."
        return without_ids(await OutliveSession("t", ledger).get_items())

    with world.ledger() as ledger:
        expected = asyncio.run(work(ledger))
    commits = [event for event in world.events if event.startswith("commit")]
    assert len(commits) >= 8
    for commit in commits:
        world.path.write_text("")
        world.url = str(tmp_path / f"{commit}.db")
        world.killed(commit, work)
        with world.ledger() as ledger:
            assert asyncio.run(work(ledger)) == expected
        rest = [event for event in world.events if not event.startswith("commit")]
        assert rest == ["front 0", "clock", "clerk 0", "refund 17 500", "clerk 1"]


def test_a_replayed_stream_has_the_recorded_text_and_calls(world, refund):
    class Fatal(AgentHooks):
        async def on_end(self, context, agent, output):
            world.note("end")

    async def work(ledger):
        agent = durable(clerk(world, refund(ledger), hooks=Fatal()), ledger)
        return [event async for event in agent.stream("Hi", run_id="r")]

    world.killed("end", work)
    with world.ledger() as ledger:
        events = asyncio.run(work(ledger))
    raw = [event.data for event in events if event.type == "raw_response_event"]
    assert [event.delta for event in raw if event.type.endswith(".delta")] == [
        '{"order":"17","cents":500}',
        "Done.",
    ]
    names = [event.name for event in events if event.type == "run_item_stream_event"]
    assert names == ["tool_called", "tool_output", "message_output_created"]
    assert world.events == ["clerk 0", "refund 17 500", "clerk 1", "end", "end"]


@dataclass
class Desk:
    connection: object
    refunded: list[str]


@pytest.mark.parametrize("fatal", ["between the effect's record and the tool's", "clerk 1"])
def test_what_tools_changed_in_a_typed_context_is_there_after_a_kill(world, fatal):
    def work(ledger):
        @ledger.effect()
        def pay(context: RunContextWrapper[Desk], order: str) -> None:
            with context.context.connection:
                world.note(f"refund {order}")
            context.context.refunded.append(order)

        @function_tool
        def refund(context: RunContextWrapper[Desk], order: str) -> str:
            pay(context, order)
            if order == "b":
                world.note("between the effect's record and the tool's")
            return "ok"

        model = world.model("clerk", [("refund", {"order": order}) for order in "ab"], "Done.")
        agent = Agent(
            name="clerk",
            model=model,
            tools=[refund],
            instructions=lambda context, _: f"Refunded: {context.context.refunded}",
        )

        def options(run):
            return {"context": Desk(threading.Lock(), run.data["earlier"])}

        support = durable(agent, ledger, options=options, keep=["refunded"])
        return support.run("Hi", run_id="r", data={"earlier": ["z"]})

    world.killed(fatal, work)
    with world.ledger() as ledger:
        run = asyncio.run(work(ledger))
    assert run.output.context_wrapper.context.refunded == ["z", "a", "b"]
    assert world.asked[-1].system_instructions == "Refunded: ['z', 'a', 'b']"
    assert [event for event in world.events if "refund" in event] == ["refund a", "refund b"]


def test_a_resumed_model_is_shown_its_plan_and_the_transcript_is_not(world):
    steps = [{"id": "pay", "description": "Pay it back", "depends_on": []}]
    plan = ("set_plan", {"objective": "Refund", "steps": steps})

    def work(ledger):
        model = world.model("clerk", [plan], "Done.")
        agent = Agent(name="clerk", instructions="Be brief.", model=model, tools=plan_tools)
        return durable(agent, ledger, strict=True).run("Hi", thread="t", run_id="r")

    world.killed("clerk 1", work)
    with world.ledger() as ledger:
        asyncio.run(work(ledger))
        assert "interrupted" not in str(asyncio.run(OutliveSession("t", ledger).get_items()))
        assert list(ledger.effects.list()) == []
    *before, briefing = world.asked[-1].input
    assert world.asked[-1].system_instructions == "Be brief." and len(before) == 3
    assert briefing["role"] == "user"
    assert "interrupted" in briefing["content"] and "Pay it back" in briefing["content"]


@pytest.fixture
def model_server():
    """Speaks the Responses API, and keeps the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request)
            thought = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "x"}
            call = {"type": "function_call", "id": "fc", "call_id": f"c{len(requests)}"}
            output = [thought, call | {"name": "refund", "arguments": json.dumps(REFUND[1])}]
            if len(request["input"]) > 1:
                text = {"type": "output_text", "text": "Done.", "annotations": []}
                message = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
                output = [message | {"content": [text]}]
            usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
            reply = {"id": "resp", "object": "response", "output": output, "usage": usage}
            body, kind = json.dumps(reply), "application/json"
            if request.get("stream"):
                event = {"type": "response.completed", "sequence_number": 0, "response": reply}
                body, kind = f"data: {json.dumps(event)}\n\n", "text/event-stream"
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", requests
        server.shutdown()


@pytest.mark.parametrize("streamed", [False, True])
def test_the_real_client_sends_what_the_stock_runner_would_across_a_kill(
    world, refund, model_server, streamed
):
    address, requests = model_server

    class Fatal(AgentHooks):
        async def on_tool_end(self, *args):
            world.note("tool ended")

    def options(run=None):
        client = AsyncOpenAI(base_url=address, api_key="unused")
        return {"run_config": {"model_provider": OpenAIProvider(openai_client=client)}}

    def work(ledger):
        agent = Agent(name="clerk", model="gpt-5", tools=[refund(ledger)], hooks=Fatal())
        return send(durable(agent, ledger, options=options), "Hi", streamed)

    world.killed("tool ended", work)
    with world.ledger() as ledger:
        assert asyncio.run(work(ledger)).text == "Done."
        stored = asyncio.run(OutliveSession("t", ledger).get_items())
    assert world.events.count("refund 17 500") == 1 and len(requests) == 2

    durably, session = [request | {"stream": None} for request in requests], SQLiteSession("t")
    requests.clear()
    stock = Agent(name="clerk", model="gpt-5", tools=[refund(None)])
    asyncio.run(Runner.run(stock, "Hi", session=session, **options()))
    assert durably == [request | {"stream": None} for request in requests]
    assert stored == asyncio.run(session.get_items())
