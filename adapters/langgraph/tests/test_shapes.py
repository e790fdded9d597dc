"""Graphs of every shape, each with a crash or a retry in it."""

import asyncio
import operator
import threading
import uuid
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy, Send
from pydantic import BaseModel

from outlive import ReplayDiverged, current_run
from outlive.adapter import current_attempt
from outlive_langgraph import OutliveSaver, durable, plan_tools

pytestmark = pytest.mark.slow

REFUND = [("refund", {"order": "17"})]
THREAD = {"configurable": {"thread_id": "t"}}
AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, retry_on=ConnectionError)


class Orders(TypedDict):
    orders: list[str]
    done: Annotated[list[str], operator.add]


def chain(*nodes, state=Orders, checkpointer=None, **options):
    builder, last = StateGraph(state), START
    for number, node in enumerate(nodes):
        builder.add_node(name := f"n{number}", node, **options).add_edge(last, name)
        last = name
    return builder.compile(checkpointer=checkpointer)


def tool_loop(model, tools):
    builder = StateGraph(MessagesState)
    builder.add_node("ask", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", tools).add_edge(START, "ask").add_edge("tools", "ask")
    return builder.add_conditional_edges("ask", tools_condition).compile()


def results(run):
    return [message.content for message in run.output["messages"] if message.type == "tool"]


def test_parallel_calls_that_share_an_id_and_arguments_are_two_effects(either_world):
    world = either_world
    graph = tool_loop(world.model(REFUND * 2, call_id="same"), ToolNode([world.refund()]))

    assert (
        results(durable(graph, world.ledger, name="app").run_sync("go"))
        == ["refunded 500 on 17"] * 2
    )
    assert len(world.seen("sent")) == 2


def test_a_finished_call_of_a_tool_node_is_not_run_again_for_its_slower_sibling(world):
    send = world.refund()

    def look() -> str:
        """Look."""
        world.note("looked")
        return "looked"

    def refund(order: str) -> str:
        """Refund."""
        next(step for step in world.ledger.runs.follow("r") if step.kind == "tool")
        return send(order)

    model = world.model([*REFUND, ("look", {})])
    agent = durable(tool_loop(model, ToolNode([refund, look])), world.ledger, name="app")
    world.crash("after", lambda: agent.run_sync("go", run_id="r"))

    assert results(agent.resume_sync("r")) == ["refunded 500 on 17", "looked"]
    assert (len(world.seen("looked")), len(world.seen("sent"))) == (1, 1)


def test_a_tool_node_that_handles_every_error_still_tells_a_conflict_in_its_words(world):
    node = ToolNode([world.refund(intent="refund:{order}")], handle_tool_errors="Something broke")
    model = world.model(REFUND, [("refund", {"order": "17", "cents": 9})])

    assert results(durable(tool_loop(model, node), world.ledger, name="app").run_sync("go"))[
        1
    ].startswith("Conflict")


def test_an_error_that_the_tool_node_was_not_told_to_handle_fails_the_run(world):
    def refund(order: str) -> str:
        """Refund."""
        raise KeyError(order)

    graph = tool_loop(world.model(REFUND), ToolNode([refund], handle_tool_errors=(ValueError,)))

    with pytest.raises(KeyError):
        durable(graph, world.ledger, name="app").run_sync("go")


def test_a_hand_written_model_node_is_shown_the_plan_on_resume(world):
    plan = {"objective": "Refund", "steps": [{"id": "pay", "description": "Pay it back"}]}
    model = world.model([("set_plan", plan)], REFUND)
    agent = durable(
        tool_loop(model, ToolNode([*plan_tools, world.refund()])), world.ledger, name="app"
    )
    world.crash("after", lambda: agent.run_sync("go", run_id="r"))

    messages = agent.resume_sync("r").output["messages"]

    kind, text = world.seen("model saw")[-1][-1]
    assert kind == "human" and "Pay it back" in text
    assert [message.type for message in messages].count("human") == 1


class Claim(BaseModel):
    order: str
    receipt: str = ""


def test_a_node_replays_its_steps_and_effects_over_custom_state(world):
    refund = world.refund()

    def settle(claim):
        cents = current_run().step("decide", lambda: uuid.uuid4().int % 10**9)
        return {"receipt": refund(claim.order, cents)}

    agent = durable(chain(settle, state=Claim), world.ledger, name="app")
    world.crash("after", lambda: agent.run_sync(Claim(order="17"), run_id="r"))

    output = agent.resume_sync("r").output

    ((_, cents),) = world.seen("sent")
    assert output == {"order": "17", "receipt": f"refunded {cents} on 17"}
    assert agent.resume_sync("r").output == output


@pytest.mark.parametrize("as_tool", [False, True])
def test_a_node_that_acts_on_an_unrecorded_choice_stops_the_replay(world, as_tool):
    refund = world.refund()

    def settle(state):
        args = {"order": "17", "cents": uuid.uuid4().int % 10**9}
        call = {"type": "tool_call", "name": "refund", "args": args, "id": uuid.uuid4().hex}
        tool(refund).invoke(call) if as_tool else refund(**args)

    agent = durable(chain(settle), world.ledger, name="app")
    world.crash("after", lambda: agent.run_sync({"orders": []}, run_id="r"))

    with pytest.raises(ReplayDiverged):
        agent.resume_sync("r")
    assert len(world.seen("sent")) == 1


def test_a_node_in_a_loop_makes_a_new_effect_each_time_round(world):
    refund = world.refund()

    def again(state):
        return Command(update={"done": [refund("17")]}, goto=[] if state["done"] else "n0")

    durable(chain(again), world.ledger, name="app").run_sync({"orders": []})

    assert len(world.seen("sent")) == 2


@pytest.mark.parametrize("through", ["node", "subgraph", "task"])
def test_a_retry_policy_repeats_no_effect(world, through):
    refund = world.refund()
    inner = chain(lambda state: {"done": [refund("17")]})

    def flaky(state):
        if through == "subgraph":
            inner.invoke({"orders": []})
        else:
            task(refund)("17").result() if through == "task" else refund("17")
        world.note("tried")
        if len(world.seen("tried")) == 1:
            raise ConnectionError

    durable(chain(flaky, retry_policy=AT_ONCE), world.ledger, name="app").run_sync({"orders": []})

    assert (len(world.seen("tried")), len(world.seen("sent"))) == (2, 1)


def test_a_run_that_parks_is_not_sent_to_the_nodes_error_handler(world):
    refund = world.refund(approval=True)
    builder = StateGraph(Orders).add_edge(START, "pay").add_edge(START, "other")
    builder.add_node(
        "pay", lambda _: {"done": [refund("17")]}, error_handler=lambda _: {"done": ["handled"]}
    )
    builder.add_node("other", lambda _: world.note("other"))
    agent = durable(builder.compile(), world.ledger, name="app")
    run = agent.run_sync({"orders": []})
    world.ledger.waits.approve(run.waits[0], by="ann")

    assert agent.resume_sync(run.id).output["done"] == ["refunded 500 on 17"]
    assert len(world.seen("other")) == 1


def test_a_node_that_parks_the_run_lets_its_siblings_finish(world):
    async def slow(_):
        world.note("began")
        while current_run().attempt == 1 and not current_attempt().halted:
            await asyncio.sleep(0)
        for _ in range(20):
            await world.ledger.waits.list.aio()

    builder = StateGraph(Orders).add_edge(START, "ask").add_edge(START, "slow").add_node(slow)
    builder.add_node("ask", lambda _: {"done": [current_run().ask("Which?")]})
    agent = durable(builder.compile(), world.ledger, name="app")
    world.ledger.waits.answer(agent.run_sync({"orders": []}, run_id="r").waits[0], "17", by="ann")

    assert agent.resume_sync("r").output["done"] == ["17"]
    assert len(world.seen("began")) == 1


def test_sends_to_a_subgraph_each_refund_once_across_a_kill(either_world):
    world, refund = either_world, either_world.refund()
    recorded = threading.Barrier(3)

    def pay(state):
        receipt = refund(state["orders"][0])
        if current_run().attempt == 1:
            recorded.wait()
            world.note("all paid")
        return {"done": [receipt]}

    inner = StateGraph(Orders, output_schema=Done).add_node(pay).add_edge(START, "pay").compile()
    builder = StateGraph(Orders).add_node("each", inner)
    builder.add_conditional_edges(
        START, lambda state: [Send("each", {"orders": [order]}) for order in state["orders"]]
    )
    agent = durable(builder.compile(), world.ledger, name="app")
    world.crash("all paid", lambda: agent.run_sync({"orders": ["1", "1", "2"]}, run_id="r"))

    assert len(agent.resume_sync("r").output["done"]) == 3
    assert sorted(order for order, _ in world.seen("sent")) == ["1", "1", "2"]


class Done(TypedDict):
    done: Annotated[list[str], operator.add]


def test_a_subgraph_without_checkpoints_replays_its_effects(world):
    refund = world.refund()
    inner = chain(lambda _: {"done": [refund("17")]}, checkpointer=False)
    agent = durable(chain(inner), world.ledger, name="app")
    world.crash("after", lambda: agent.run_sync({"orders": []}, run_id="r"))

    assert agent.resume_sync("r").output["done"] == ["refunded 500 on 17"]
    assert len(world.seen("sent")) == 1


def test_a_subgraph_with_its_own_state_takes_the_input_that_a_kill_kept_from_it(world):
    inner = chain(lambda state: {"done": state["orders"]}, checkpointer=True)

    def call(state):
        world.note("calling")
        world.note("kept", inner.invoke({"orders": state["orders"]})["done"])

    agent = durable(chain(call), world.ledger, name="app")
    agent.run_sync({"orders": ["1"]}, thread="t")
    world.crash("calling", lambda: agent.run_sync({"orders": ["2"]}, thread="t", run_id="r"))
    agent.resume_sync("r")

    assert world.seen("kept") == [["1"], ["1", "2"]]


def delegating(world, helper, *orders):
    def delegate(order: str) -> str:
        """Ask the refund agent."""
        if order == "2" and current_run().attempt == 1:
            next(step for step in world.ledger.runs.follow("r") if step.name == "delegate")
        return helper.invoke({"messages": [("user", order)]})["messages"][-1].text

    model = world.model([("delegate", {"order": order}) for order in orders], name="outer")
    return durable(tool_loop(model, ToolNode([delegate])), world.ledger, name="app")


def test_agents_as_parallel_tools_each_go_on_from_their_own_checkpoints(world):
    model = world.model(lambda messages: [("refund", {"order": messages[0].content})])
    agent = delegating(world, create_agent(model, [world.refund()]), "1", "2")
    world.crash(("after", "2"), lambda: agent.run_sync("go", run_id="r"))

    assert results(agent.resume_sync("r")) == [f"Told: refunded 500 on {n}" for n in "12"]
    assert world.seen("sent") == [["1", 500], ["2", 500]]
    assert world.seen("model") == [0, 1, 0, 1]
    assert len(world.journal("r", "model")) == 6


def test_an_agent_inside_a_tool_hears_of_a_conflict_itself(world):
    model = world.model(REFUND, [("refund", {"order": "17", "cents": 9})])
    helper = create_agent(model, [world.refund(intent="refund:{order}")])

    (result,) = results(delegating(world, helper, "1").run_sync("go"))

    assert result.startswith("Told: Conflict: this call was not sent.")


def test_a_tool_hands_off_to_another_agent_across_a_kill(world):
    def transfer() -> Command:
        """Hand over."""
        return Command(goto="refunds", graph=Command.PARENT)

    builder = StateGraph(MessagesState).add_edge(START, "triage")
    builder.add_node("triage", create_agent(world.model([("transfer", {})], name="t"), [transfer]))
    builder.add_node("refunds", create_agent(world.model(REFUND), [world.refund()]))
    agent = durable(builder.compile(), world.ledger, name="app")
    world.crash("after", lambda: agent.run_sync("go", run_id="r"))

    assert agent.resume_sync("r").text == "Told: refunded 500 on 17"
    assert (world.seen("t"), world.seen("model"), len(world.seen("sent"))) == ([0], [0, 1], 1)


@pytest.mark.parametrize("form", ["sync", "async"])
def test_an_entrypoint_acts_only_on_task_results_that_are_stored(either_world, form):
    world, refund = either_world, either_world.refund()

    @task
    def decide():
        world.note("decided")
        return uuid.uuid4().int % 10**9

    def settle(order):
        cents = decide().result()
        head = OutliveSaver(world.ledger).get_tuple(THREAD)
        assert [value for _, _, value in head.pending_writes] == [cents]
        return refund(order, cents)

    async def asettle(order):
        return refund(order, await decide())

    agent = durable(entrypoint()(settle if form == "sync" else asettle), world.ledger)
    world.crash("after", lambda: agent.run_sync("17", thread="t", run_id="r"))

    run = agent.resume_sync("r")

    ((_, cents),) = world.seen("sent")
    assert run.text == run.output == agent.resume_sync("r").output == f"refunded {cents} on 17"
    assert (len(world.seen("decided")), run.agent.lstrip("a")) == (1, "settle")


def test_no_task_starts_before_its_checkpoint_is_stored(world):
    @entrypoint()
    async def first(_):
        return OutliveSaver(world.ledger).get_tuple(THREAD) is not None

    @entrypoint()
    def second(_):
        return OutliveSaver(world.ledger).get_tuple(THREAD).metadata["step"]

    assert durable(first, world.ledger, name="app").run_sync(1, thread="t").output is True
    assert durable(second, world.ledger, name="app").run_sync(1, thread="t").output == 1


@pytest.mark.parametrize("form", ["node", "invoke", "invoke on the loop"])
def test_no_node_of_a_subgraph_starts_before_its_checkpoint_is_stored(world, form):
    def check(state, config):
        at = {"thread_id": "t", "checkpoint_ns": config["configurable"]["checkpoint_ns"]}
        at["checkpoint_ns"] = at["checkpoint_ns"].rpartition("|")[0]
        stored = OutliveSaver(world.ledger).get_tuple({"configurable": at})
        world.note("behind", config["metadata"]["langgraph_step"] - stored.metadata["step"])

    async def blocking(state):
        return inner.invoke(state)

    inner = chain(check, check, check)
    node = {"node": inner, "invoke": lambda s: inner.invoke(s), "invoke on the loop": blocking}
    durable(chain(node[form]), world.ledger, name="app").run_sync({"orders": []}, thread="t")

    assert world.seen("behind") == [1, 1, 1]


@pytest.mark.parametrize("input", [None, "another way"])
def test_a_fork_from_an_earlier_checkpoint_survives_a_kill(world, input):
    def options(run):
        return {"config": {"configurable": run.data}}

    graph = create_agent(world.model(REFUND), [world.refund()])
    agent = durable(graph, world.ledger, name="app", options=options)
    agent.run_sync("go", thread="t")
    early = next(s for s in agent.graph.get_state_history(THREAD) if s.metadata["step"] == 0)
    data = {"checkpoint_id": early.config["configurable"]["checkpoint_id"]}
    world.crash("after", lambda: agent.run_sync(input, thread="t", run_id="r", data=data))

    messages = agent.resume_sync("r").output["messages"]

    assert [m.content for m in messages if m.type == "human"] == ["go", *([input] if input else [])]
    assert (len(world.seen("sent")), world.seen("model")) == (2, [0, 1, 0, 1])


def test_a_call_that_a_plain_invoke_left_open_is_closed_before_the_next_message(world):
    agent = durable(create_agent(world.model("Hello"), [world.refund()]), world.ledger, name="app")
    call = AIMessage("", tool_calls=[{"name": "refund", "args": {"order": "1"}, "id": "c"}])
    agent.graph.update_state(THREAD, {"messages": [("user", "go"), call]}, as_node="model")

    (result,) = results(agent.run_sync("again", thread="t"))

    assert "its outcome is unknown" in result
    assert world.seen("sent") == []


def test_a_command_as_input_is_applied_once(world):
    refund = world.refund()
    agent = durable(chain(lambda _: None, lambda s: refund("1") and None), world.ledger, name="app")
    agent.run_sync({"orders": []}, thread="t")
    jump = Command(update={"done": ["noted"]}, goto="n1")
    world.crash("after", lambda: agent.run_sync(jump, thread="t", run_id="r"))

    assert agent.resume_sync("r").output["done"] == ["noted"]
    assert len(world.seen("sent")) == 2


def test_the_next_message_finds_what_an_unfinished_subgraph_did(world):
    def reply(messages):
        return "Hello" if messages[-1].content == "again" else REFUND

    inner = create_agent(world.model(reply), [world.refund()])
    agent = durable(chain(inner, state=MessagesState), world.ledger, name="app")
    world.crash("sent", lambda: agent.run_sync("go", thread="t", run_id="r"))
    agent.resume_sync("r")

    run = agent.run_sync("again", thread="t")

    assert [m.type for m in run.output["messages"]] == ["human", "ai", "tool", "human", "ai"]
    assert "is unknown" in results(run)[0]


def test_open_calls_are_closed_in_a_graph_whose_input_has_no_messages(world):
    class Question(TypedDict):
        question: str

    class State(MessagesState):
        question: str

    model = world.model(lambda messages: REFUND if len(messages) == 1 else "Hello")
    builder = StateGraph(State, input_schema=Question).add_edge(START, "ask")
    builder.add_node("tools", ToolNode([world.refund()]))

    def ask(state: State):
        asked = HumanMessage(state["question"])
        return {"messages": [asked, model.invoke([*state["messages"], asked])]}

    graph = builder.add_node(ask).add_conditional_edges("ask", tools_condition).compile()
    agent = durable(graph, world.ledger, name="app")
    world.crash("sent", lambda: agent.run_sync({"question": "go"}, thread="t", run_id="r"))
    agent.resume_sync("r")

    run = agent.run_sync({"question": "again"}, thread="t")

    assert [m.type for m in run.output["messages"]] == ["human", "ai", "tool", "human", "ai"]


def test_a_graph_without_a_store_gets_the_ledgers_memory_for_the_runs_tenant(world):
    def note(state, runtime):
        runtime.store.put(("memories", "ann"), "drink", {"text": "Likes green tea"})

    durable(chain(note), world.ledger, name="app").run_sync(
        {"orders": []}, user="ann", tenant="acme"
    )

    assert len(world.ledger.scoped("acme").memory.recall("tea", user="ann")) == 1
    assert len(world.ledger.memory.recall("tea", user="ann")) == 0
