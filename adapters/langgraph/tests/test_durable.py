"""A tool-calling agent under `durable`."""

import asyncio
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware, wrap_model_call, wrap_tool_call
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain.tools import tool as make_tool
from langchain_core.messages import HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command
from pydantic import BaseModel

from outlive import Applied, EffectPolicy, ReplayDiverged, UsageError
from outlive.adapter import current_attempt
from outlive_langgraph import OutliveSaver, durable, plan_tools

REFUND = [("refund", {"order": "17"})]
THREAD = {"configurable": {"thread_id": "t"}}


def support(world, *turns, tools=None, settings=None, **agent):
    tools = [world.refund()] if tools is None else tools
    graph = create_agent(world.model(*turns), tools, **agent)
    return durable(graph, world.ledger, name="support", **(settings or {}))


def types(messages):
    return [message.type for message in messages]


@pytest.mark.parametrize(
    ("at", "asked"), [(("model", 0), [0, 0, 1]), ("after", [0, 1]), (("model", 1), [0, 1, 1])]
)
def test_a_killed_agent_refunds_once_and_pays_for_no_recorded_reply_again(either_world, at, asked):
    world, agent = either_world, support(either_world, REFUND)
    world.crash(at, lambda: agent.run_sync("Refund 17", thread="t", user="ann", run_id="r"))

    run = agent.resume_sync("r")

    assert (run.status, run.text) == ("completed", "Told: refunded 500 on 17")
    assert world.seen("sent") == [["17", 500]]
    assert world.seen("model") == asked
    assert types(run.output["messages"]) == ["human", "ai", "tool", "ai"]
    assert len(world.journal("r", "model")) == 2
    assert [step.name for step in world.journal("r", "tool")] == ["refund"]


def test_a_run_killed_before_its_first_checkpoint_takes_its_message_once(world):
    agent = support(world, REFUND, settings={"options": lambda run: world.note("options") or {}})
    agent.run_sync("first", thread="t")
    world.crash("options", lambda: agent.run_sync("second", thread="t", run_id="r"))

    messages = agent.resume_sync("r").output["messages"]

    assert [m.content for m in messages if m.type == "human"] == ["first", "second"]
    assert len(world.seen("sent")) == 2


def test_a_finished_run_gives_its_own_output_after_the_thread_has_moved_on(world):
    agent = support(world, REFUND)
    first = agent.run_sync("first", thread="t", run_id="r", tenant="acme")
    agent.run_sync("second", thread="t", tenant="acme")

    assert agent.resume_sync("r", tenant="acme").output == first.output
    assert OutliveSaver(world.ledger).get_tuple(THREAD) is None
    stored = OutliveSaver(world.ledger.scoped("acme")).get_tuple(THREAD)
    assert len(stored.checkpoint["channel_values"]["messages"]) == 8


def test_the_graph_that_was_given_is_left_as_it_is(world):
    graph = create_agent(world.model(REFUND), [world.refund()], checkpointer=InMemorySaver())
    before = dict(vars(graph)), {name: dict(vars(n.bound)) for name, n in graph.nodes.items()}

    durable(graph, world.ledger, name="app", strict=True).run_sync(
        "go", thread="t"
    ).raise_for_status()

    assert (vars(graph), {name: vars(n.bound) for name, n in graph.nodes.items()}) == before
    assert graph.get_state(THREAD).values == {}


def test_a_conflict_reaches_the_model_and_the_run_goes_on(world):
    tools = [world.refund(intent="refund:{order}")]
    more = [("refund", {"order": "17", "cents": 900})]

    run = support(world, REFUND, more, tools=tools).run_sync("go")

    assert run.text.startswith("Told: Conflict: this call was not sent.")
    assert world.seen("sent") == [["17", 500]]


def test_an_unknown_outcome_parks_the_run_until_it_is_settled(world):
    agent = support(world, REFUND)
    world.crash("sent", lambda: agent.run_sync("go", thread="t", run_id="r"))
    assert agent.resume_sync("r").reason == "unknown"
    assert [task.error for task in agent.graph.get_state(THREAD).tasks] == [None]

    (effect,) = world.ledger.effects.list(state="unknown")
    world.ledger.effects.resolve(effect, Applied("found at the bank"), by="ann")

    assert agent.resume_sync("r").text == "Told: found at the bank"
    assert len(world.seen("sent")) == 1


def test_a_verdict_needs_no_artifact(world):
    @make_tool(response_format="content_and_artifact")
    def refund(order: str):
        """Has an artifact, as every MCP tool does."""
        raise TimeoutError

    agent = support(world, REFUND, tools=[refund], settings={"strict": True})
    agent.run_sync("go", run_id="r")
    world.ledger.effects.resolve(world.ledger.effects.list()[0], Applied("found"), by="ann")
    assert agent.resume_sync("r").text == "Told: found"


def test_the_next_message_finds_every_open_call_closed_with_the_truth(world):
    def look() -> str:
        """Look."""
        return "looked"

    @world.ledger.effect
    def refund(order: str) -> str:
        """Refund."""
        raise ConnectionError

    def reply(messages):
        return "Hello" if messages[-1].content == "again" else [("look", {}), *REFUND]

    agent = support(world, reply, tools=[look, refund])
    assert agent.run_sync("go", thread="t").reason == "unknown"

    messages = agent.run_sync("again", thread="t").output["messages"]

    assert types(messages) == ["human", "ai", "tool", "tool", "human", "ai"]
    assert messages[2].content == "looked"
    assert "is unknown" in messages[3].content


def test_the_message_of_a_run_that_failed_before_any_checkpoint_stays_in_the_transcript(world):
    agent = support(world, "Hi", settings={"options": lambda run: 1 / run.data["n"] and {}})
    with pytest.raises(ZeroDivisionError):
        agent.run_sync("lost?", thread="t", data={"n": 0})

    messages = agent.run_sync("again", thread="t", data={"n": 1}).output["messages"]

    assert [m.content for m in messages] == ["lost?", "again", "Hi"]


def test_a_run_whose_thread_was_written_by_other_code_stops_before_any_effect(world):
    agent = support(world, REFUND)
    world.crash("after", lambda: agent.run_sync("go", thread="t", run_id="r"))
    agent.graph.update_state(THREAD, {"messages": []}, as_node="model")

    with pytest.raises(ReplayDiverged, match="other code has written"):
        agent.resume_sync("r")
    assert len(world.seen("sent")) == 1


def test_a_tool_that_middleware_retries_finds_its_effect_done(world):
    send = world.refund()

    def refund(order: str) -> str:
        """Refund."""
        receipt = send(order)
        if len(world.seen("after")) == 1:
            raise ConnectionError
        return receipt

    retry = ToolRetryMiddleware(initial_delay=0, jitter=False)
    run = support(world, REFUND, tools=[refund], middleware=[retry]).run_sync("go")

    assert run.text == "Told: refunded 500 on 17"
    assert (len(world.seen("sent")), len(world.seen("after"))) == (1, 2)


def test_middleware_with_only_sync_hooks_works_and_stays_off_the_event_loop(world):
    def passing(request, handler):
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        world.note("hook")
        return handler(request)

    hooks = [wrap_model_call(passing, name="M"), wrap_tool_call(passing, name="T")]

    assert support(world, REFUND, middleware=hooks).run_sync("go").status == "completed"
    assert (len(world.seen("hook")), len(world.seen("sent"))) == (3, 1)


def test_images_a_typed_context_and_structured_output_survive_a_kill(world):
    @dataclass
    class Context:
        lock: object
        locale: str

    @world.ledger.effect
    def refund(order: str, runtime: ToolRuntime[Context]) -> str:
        """Refund."""
        with runtime.context.lock:
            world.note("sent", runtime.context.locale)
        return "done"

    def options(run):
        return {"context": Context(threading.Lock(), run.data["locale"])}

    agent = support(
        world,
        REFUND,
        [("Receipt", {"cents": 500})],
        tools=[refund],
        settings={"options": options},
        context_schema=Context,
        response_format=ToolStrategy(Receipt),
    )
    image = [{"type": "image", "base64": "aGk=", "mime_type": "image/png"}]
    asked = {"messages": [HumanMessage(image)]}
    world.crash(("model", 1), lambda: agent.run_sync(asked, run_id="r", data={"locale": "de"}))

    assert agent.run_sync(asked, run_id="r").output["structured_response"] == Receipt(cents=500)
    assert agent.resume_sync("r").output["structured_response"] == Receipt(cents=500)
    assert world.seen("model saw")[-1][0] == ["human", image]
    assert world.seen("sent") == ["de"]
    assert world.ledger.effects.list()[0].args == {"order": "17"}


class Receipt(BaseModel):
    cents: int


def test_a_recorded_command_answers_the_call_that_meets_it(world):
    @world.ledger.effect(intent="refund:{order}")
    def refund(order: str, runtime: ToolRuntime) -> Command:
        """Refund."""
        world.note("sent")
        return Command(update={"messages": [ToolMessage("ok", tool_call_id=runtime.tool_call_id)]})

    *_, call, result, _ = (
        support(world, REFUND, REFUND, tools=[refund]).run_sync("go").output["messages"]
    )

    assert (result.tool_call_id, result.content) == (call.tool_calls[0]["id"], "ok")
    assert len(world.seen("sent")) == 1


def test_a_resumed_model_is_shown_the_plan_outside_the_transcript(world):
    plan = {"objective": "Refund", "steps": [{"id": "pay", "description": "Pay it back"}]}
    tools = [*plan_tools, world.refund()]
    agent = support(world, [("set_plan", plan)], REFUND, tools=tools, system_prompt="Be kind.")
    world.crash("after", lambda: agent.run_sync("go", run_id="r"))

    run = agent.resume_sync("r")

    before, _, resumed = world.seen("model saw")
    assert resumed[:2] == before
    assert resumed[-1][0] == "human" and "Pay it back" in resumed[-1][1]
    assert types(run.output["messages"]).count("human") == 1


async def test_a_stream_gives_langgraphs_events_and_then_the_run(world):
    options = {"stream_mode": ["updates", "messages"]}
    stream = support(world, REFUND, settings={"options": lambda run: options}).stream("go")

    events = [event async for event in stream]

    assert [next(iter(e)) for mode, e in events if mode == "updates"] == ["model", "tools", "model"]
    assert "messages" in {mode for mode, _ in events}
    assert stream.run.text == "Told: refunded 500 on 17"
    assert types(stream.run.output["messages"]) == ["human", "ai", "tool", "ai"]


async def test_a_draining_worker_finishes_the_step_and_hands_the_run_back(world):
    started = asyncio.Event()

    @entrypoint()
    async def send(order):
        world.note("sent")
        return "done"

    @world.ledger.effect
    async def refund(order: str) -> str:
        """Refund."""
        started.set()
        while not current_attempt().draining:
            await asyncio.sleep(0)
        return await send.ainvoke(order)

    agent = support(world, REFUND, tools=[refund])
    await agent.enqueue("go", run_id="r")
    async with world.ledger.worker(agent):
        await started.wait()

    assert (await world.ledger.runs.get.aio("r")).status == "queued"
    assert world.seen("model") == [0]
    assert (await agent.resume("r")).text == "Told: done"
    assert (world.seen("model"), len(world.seen("sent"))) == ([0, 1], 1)


@pytest.mark.parametrize(
    ("options", "named"),
    [({"durability": "exit"}, "durability"), ({"config": THREAD}, "configurable.thread_id")],
)
def test_options_that_would_break_recovery_are_refused_by_name(world, options, named):
    with pytest.raises(UsageError, match=f"may not set {named}"):
        support(world, "Hi", settings={"options": lambda run: options}).run_sync("go")


def test_what_durable_cannot_take_is_refused_with_the_way_out(world):
    with pytest.raises(UsageError, match="compile"):
        durable(StateGraph(MessagesState), world.ledger, name="app")
    with pytest.raises(UsageError, match="names refnud, but the tools are: refund"):
        support(world, settings={"effects": {"refnud": EffectPolicy()}})
    with pytest.raises(UsageError, match=r"ledger\.waits"):
        support(world).run_sync(Command(resume="yes"))


def test_a_graph_needs_a_name_of_its_own_since_workers_find_its_runs_by_that(world):
    @entrypoint()
    def settle(_):
        pass

    assert durable(settle, world.ledger).name == "settle"
    assert durable(create_agent(world.model(), name="clerk"), world.ledger).name == "clerk"
    with pytest.raises(UsageError, match="name="):
        durable(create_agent(world.model()), world.ledger)


@pytest.fixture
def openai_server(world):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            last = asked["messages"][-1]
            world.note("http", last["role"])
            message = {"role": "assistant", "content": last["content"]}
            if last["role"] == "user":
                function = {"name": "refund", "arguments": '{"order": "17"}'}
                call = {"id": f"c{len(world.seen('http'))}", "type": "function"}
                message |= {"content": None, "tool_calls": [{**call, "function": function}]}
            reply = {
                "id": f"reply-{len(world.seen('http'))}",
                "model": "scripted-1",
                "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": 11, "completion_tokens": 2, "total_tokens": 13},
            }
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_an_agent_on_the_real_openai_client_survives_a_kill(world, openai_server):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="scripted", base_url=openai_server, api_key="none", max_retries=0)
    agent = durable(create_agent(model, [world.refund()]), world.ledger, name="app")
    world.crash("after", lambda: agent.run_sync("go", run_id="r"))

    assert agent.resume_sync("r").text == "refunded 500 on 17"
    assert (world.seen("http"), len(world.seen("sent"))) == (["user", "tool"], 1)
    assert [step.name for step in world.journal("r", "model")] == ["scripted-1"] * 2


def test_a_tool_that_the_provider_runs_is_warned_about(world, openai_server):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model="scripted", base_url=openai_server, api_key="none", use_responses_api=False
    )
    graph = create_agent(model, [world.refund(), {"type": "code_interpreter"}])

    with pytest.warns(UserWarning, match="provider runs the tool 'code_interpreter'"):
        durable(graph, world.ledger, name="app").run_sync("go")
