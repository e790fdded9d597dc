"""LangGraph's own ways to pause, as waits."""

import contextlib
import sqlite3
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.callbacks import GraphCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send, interrupt
from pydantic import AfterValidator

from outlive import InvalidInput, NoAnswer, ReplayDiverged, UsageError
from outlive_langgraph import durable

REFUND = [("refund", {"order": "17", "cents": 500})]
THREAD = {"configurable": {"thread_id": "t"}}
modes = pytest.mark.parametrize("mode", ["batched", "per_call"])


def results(run):
    return [message.content for message in run.output["messages"] if message.type == "tool"]


def ask(question: str) -> str:
    """Ask the user."""
    return f"{question} {interrupt(question)}"


def test_two_tools_in_one_node_get_their_own_answers_in_either_order(either_world):
    world = either_world
    model = world.model([("ask", {"question": "colour?"}), ("ask", {"question": "size?"})])
    builder = StateGraph(MessagesState).add_edge(START, "model").add_edge("model", "tools")
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    agent = durable(builder.add_node(ToolNode([ask])).compile(), world.ledger, name="app")

    run = agent.run_sync("go", run_id="r")
    waits = {wait.payload: wait for wait in run.waits}
    assert (run.reason, sorted(waits)) == ("question", ["colour?", "size?"])
    world.ledger.waits.answer(waits["size?"], "large", by="ann")
    assert [wait.id for wait in agent.resume_sync("r").waits] == [waits["colour?"].id]
    world.ledger.waits.answer(waits["colour?"], "red", by="ann")

    assert results(agent.resume_sync("r")) == ["colour? red", "size? large"]


def test_an_answer_is_not_given_to_a_question_that_has_changed(world):
    amounts = iter([5, 900, 900])
    agent = durable(
        entrypoint()(lambda _: interrupt(f"Refund {next(amounts)}?")), world.ledger, name="app"
    )
    world.ledger.waits.answer(agent.run_sync(1, run_id="r").waits[0], "yes", by="ann")

    (wait,) = agent.resume_sync("r").waits
    assert wait.payload == "Refund 900?"
    world.ledger.waits.answer(wait, False, by="ann")

    assert agent.resume_sync("r").output is False


def test_an_answer_that_comes_while_the_run_is_asking_again_is_not_missed(world):
    def size(state):
        for wait in world.ledger.waits.list(status="open"):
            world.ledger.waits.answer(wait, "large", by="bob")
        return {"messages": [interrupt("Size?")]}

    builder = StateGraph(MessagesState).add_node(size).add_edge(START, "size")
    builder.add_node("colour", lambda _: {"messages": [interrupt("Colour?")]})
    agent = durable(builder.add_edge(START, "colour").compile(), world.ledger, name="app")
    waits = {wait.payload: wait for wait in agent.run_sync("go", run_id="r").waits}
    world.ledger.waits.answer(waits["Colour?"], "red", by="ann")

    run = agent.resume_sync("r")

    assert [message.content for message in run.output["messages"]] == ["go", "red", "large"]


def test_a_question_shows_what_was_asked_though_the_node_changes_it_afterwards(world):
    @entrypoint()
    def settle(_):
        asked = {"cents": 500}
        try:
            return interrupt(asked)
        finally:
            asked.clear()

    agent = durable(settle, world.ledger, name="app")
    (wait,) = agent.run_sync(1, run_id="r").waits
    world.ledger.waits.answer(wait, "yes", by="ann")

    assert (wait.payload, agent.resume_sync("r").output) == ({"cents": 500}, "yes")


def test_questions_in_a_row_are_not_asked_again_after_a_kill(world):
    refund = world.refund()

    def lucky(cents):
        assert cents != 13, "unlucky"
        return cents

    @task
    def amount():
        return interrupt("How much?", response_schema=Annotated[int, AfterValidator(lucky)])

    @entrypoint()
    def settle(_):
        return refund(interrupt("Which?"), amount().result()) + interrupt("More?")

    agent = durable(settle, world.ledger, name="app")
    run = agent.run_sync(1, run_id="r")
    with pytest.raises(InvalidInput, match="cannot be null"):
        world.ledger.waits.answer(run.waits[0], None, by="ann")
    world.ledger.waits.answer(run.waits[0], "17", by="ann")
    run = agent.resume_sync("r")
    with pytest.raises(InvalidInput, match="must be a whole number"):
        world.ledger.waits.answer(run.waits[0], "a lot", by="ann")
    world.ledger.waits.answer(run.waits[0], 13, by="ann")
    run = agent.resume_sync("r")
    assert (run.waits[0].payload, "unlucky" in run.waits[0].problem) == ("How much?", True)
    world.ledger.waits.answer(run.waits[0], "9", by="ann")
    world.crash("after", lambda: agent.resume_sync("r"))
    world.ledger.waits.answer(agent.resume_sync("r").waits[0], "!", by="ann")

    assert agent.resume_sync("r").output == "refunded 9 on 17!"
    assert (len(world.ledger.waits.list()), len(world.seen("sent"))) == (4, 1)


@pytest.mark.parametrize("answer", ["yes", None])
def test_a_question_inside_an_effect_leaves_nothing_unknown(world, answer):
    @world.ledger.effect
    def refund(order: str, cents: int) -> str:
        """Refund."""
        world.note("sent", interrupt("Sure?"))
        return "done"

    agent = durable(create_agent(world.model(REFUND), [refund]), world.ledger, name="app")
    (wait,) = agent.run_sync("go", run_id="r").waits
    if answer:
        world.ledger.waits.answer(wait, answer, by="ann")
    else:
        world.ledger.waits.reject(wait, by="ann", reason="Too much.")

    assert ("done" if answer else "Too much.") in agent.resume_sync("r").text
    assert world.seen("sent") == ([answer] if answer else [])
    assert not world.ledger.effects.list(state="unknown")


def reviewed(world, mode, calls, config=True):
    review = HumanInTheLoopMiddleware({"refund": config}, interrupt_mode=mode)
    graph = create_agent(world.model(calls), [world.refund()], middleware=[review])
    return durable(graph, world.ledger, name="app")


@modes
def test_each_reviewed_call_is_approved_edited_or_rejected_by_itself(world, mode):
    agent = reviewed(world, mode, [("refund", {"order": n, "cents": 500}) for n in "123"])
    run = agent.run_sync("go", run_id="r")
    waits = {wait.args["order"]: wait for wait in run.waits}
    assert (run.reason, [wait.tool for wait in run.waits]) == ("approval", ["refund"] * 3)

    world.ledger.waits.reject(waits["3"], by="ann", reason="Too late.")
    world.ledger.waits.approve(waits["2"], by="ann", args={"cents": 100})
    assert agent.resume_sync("r").waits == (waits["1"],)
    world.ledger.waits.approve(waits["1"], by="ann")
    world.crash(("model", 1), lambda: agent.resume_sync("r"))

    assert sum("Too late." in result for result in results(agent.resume_sync("r"))) == 1
    assert sorted(world.seen("sent")) == [["1", 500], ["2", 100]]
    assert len(world.ledger.waits.list()) == 3


@modes
def test_an_edit_that_the_middleware_does_not_allow_is_refused(world, mode):
    agent = reviewed(world, mode, REFUND, {"allowed_decisions": ["approve", "reject"]})
    (wait,) = agent.run_sync("go", run_id="r").waits
    with pytest.raises(InvalidInput, match="cents cannot be edited"):
        world.ledger.waits.approve(wait, by="ann", args={"cents": 100})
    world.ledger.waits.approve(wait, by="ann")
    world.crash("after", lambda: agent.resume_sync("r"))

    assert agent.resume_sync("r").text == "Told: refunded 500 on 17"
    assert world.seen("sent") == [["17", 500]]


@modes
def test_a_rejection_that_the_middleware_does_not_allow_never_fails_the_run(world, mode):
    agent = reviewed(world, mode, REFUND, {"allowed_decisions": ["approve", "edit"]})
    (wait,) = agent.run_sync("go", run_id="r").waits
    if mode == "batched":
        with pytest.raises(InvalidInput, match="cancel the run"):
            world.ledger.waits.reject(wait, by="ann")
        assert agent.resume_sync("r").waits == (wait,)
    else:
        world.ledger.waits.reject(wait, by="ann")
        assert "rejected" in agent.resume_sync("r").text
    assert (wait.rejectable, world.seen("sent")) == (mode == "per_call", [])


def test_parallel_effects_that_need_approval_are_shown_together(world):
    calls = [("refund", {"order": n}) for n in "123"]
    graph = create_agent(world.model(calls), [world.refund(approval=True)])

    assert len(durable(graph, world.ledger, name="app").run_sync("go").waits) == 3


def test_a_message_that_supersedes_a_question_closes_its_call(world):
    def reply(messages):
        return "Fine" if messages[-1].content == "stop" else [("ask", {"question": "sure?"})]

    agent = durable(
        create_agent(world.model(reply), [ask]), world.ledger, name="app", on_waiting="supersede"
    )
    agent.run_sync("go", thread="t")

    run = agent.run_sync("stop", thread="t")

    assert (run.text, results(run)[0][:26]) == ("Fine", "This call was interrupted.")
    assert not agent.graph.get_state(THREAD).interrupts


@pytest.mark.parametrize("where", [{"interrupt_before": ["tools"]}, {"interrupt_after": ["model"]}])
@pytest.mark.parametrize("nested", [False, True])
def test_a_breakpoint_holds_even_if_the_process_dies_on_reaching_it(world, where, nested):
    class Dying(GraphCallbackHandler):
        def on_interrupt(self, event):
            world.note("stopped")

    graph = create_agent(world.model(REFUND), [world.refund()], **where)
    if nested:
        graph = StateGraph(MessagesState).add_node("in", graph).add_edge(START, "in").compile()
    agent = durable(
        graph, world.ledger, name="app", options=lambda run: {"config": {"callbacks": [Dying()]}}
    )
    world.crash("stopped", lambda: agent.run_sync("go", run_id="r"))

    run = agent.resume_sync("r")
    assert (run.reason, world.seen("sent")) == ("approval", [])
    assert run.waits[0].payload["tool_calls"][0]["args"] == REFUND[0][1]
    while run.waits:
        world.ledger.waits.approve(run.waits[0], by="ann")
        run = agent.resume_sync("r")

    assert (run.text, len(world.seen("sent"))) == ("Told: refunded 500 on 17", 1)
    assert len(world.ledger.waits.list()) == 1 + ("interrupt_after" in where)


def test_a_rejected_breakpoint_before_tools_is_told_to_the_model(world):
    graph = create_agent(world.model(REFUND), [world.refund()], interrupt_before=["tools"])
    agent = durable(graph, world.ledger, name="app")
    world.ledger.waits.reject(agent.run_sync("go", run_id="r").waits[0], by="ann", reason="No.")

    assert agent.resume_sync("r").text == "Told: This was rejected and was not done. No."
    assert world.seen("sent") == []


def test_a_rejected_breakpoint_anywhere_else_fails_the_run(world):
    agent = durable(
        create_agent(world.model("Hi"), interrupt_before=["model"]), world.ledger, name="app"
    )
    world.ledger.waits.reject(agent.run_sync("go", run_id="r").waits[0], by="ann")

    with pytest.raises(NoAnswer):
        agent.resume_sync("r")
    assert world.seen("model") == []


def test_state_that_is_edited_at_a_breakpoint_is_what_the_run_goes_on_with(world):
    graph = create_agent(world.model(REFUND), [world.refund()], interrupt_before=["tools"])
    agent = durable(graph, world.ledger, name="app")
    run = agent.run_sync("go", thread="t", run_id="r")
    reply = agent.graph.get_state(THREAD).values["messages"][-1].model_copy(deep=True)
    reply.tool_calls[0]["args"]["cents"] = 100
    agent.graph.update_state(THREAD, {"messages": [reply]})
    world.ledger.waits.approve(run.waits[0], by="ann")
    world.crash("after", lambda: agent.resume_sync("r"))

    assert agent.resume_sync("r").text == "Told: refunded 100 on 17"
    assert world.seen("sent") == [["17", 100]]


def test_a_pause_that_asks_nobody_is_an_error_and_no_completed_run(world):
    @entrypoint()
    def stop(_):
        raise GraphInterrupt

    with pytest.raises(UsageError, match="nobody can be asked"):
        durable(stop, world.ledger, name="app").run_sync(1)


def one_node(fn, **settings):
    return StateGraph(MessagesState).add_node("n", fn).add_edge(START, "n").compile(**settings)


def test_a_retry_does_not_pass_a_breakpoint_that_nobody_could_be_asked_about(world):
    def build_and_invoke(state):
        agent = create_agent(world.model(REFUND), [world.refund()], interrupt_before=["tools"])
        return agent.invoke(state)

    agent = durable(one_node(build_and_invoke), world.ledger, name="app")

    for _ in range(2):
        with pytest.raises(UsageError, match="nobody can be asked"):
            agent.run_sync("go", run_id="r")
    assert world.seen("sent") == []


def test_a_rejected_breakpoint_holds_in_an_agent_that_a_function_invokes(world):
    inner = create_agent(world.model(REFUND), [world.refund()], interrupt_before=["tools"])

    def invoke(state):
        return inner.invoke(state)

    agent = durable(one_node(invoke), world.ledger, name="app")
    world.ledger.waits.reject(agent.run_sync("go", run_id="r").waits[0], by="ann")

    with pytest.raises(NoAnswer):
        agent.resume_sync("r")
    assert world.seen("sent") == []


def forking(graph, world):
    return durable(
        graph, world.ledger, name="app", options=lambda run: {"config": {"configurable": run.data}}
    )


@pytest.mark.parametrize("fork", [False, True])
@pytest.mark.parametrize("input", [None, Command(update={"messages": ["again"]})])
def test_a_run_that_starts_at_a_breakpoint_asks_once(world, fork, input):
    refund = world.refund()
    agent = forking(one_node(lambda _: {"messages": [refund("17")]}, interrupt_before=["n"]), world)
    world.ledger.runs.cancel(agent.run_sync("go", thread="t", data={}).id)
    head = agent.graph.get_state(THREAD).config["configurable"]
    data = {"checkpoint_id": head["checkpoint_id"]} if fork else {}

    run = agent.run_sync(input, thread="t", run_id="r", data=data)
    assert (run.reason, world.seen("sent")) == ("approval", [])
    world.ledger.waits.approve(run.waits[0], by="ann")
    world.crash("after", lambda: agent.resume_sync("r"))

    assert agent.resume_sync("r").status == "completed"
    assert len(world.seen("sent")) == 1


def test_a_rejected_fork_from_a_breakpoint_before_tools_sends_nothing(world):
    graph = create_agent(world.model(REFUND), [world.refund()], interrupt_before=["tools"])
    agent = forking(graph, world)
    world.ledger.runs.cancel(agent.run_sync("go", thread="t", data={}).id)
    data = {"checkpoint_id": agent.graph.get_state(THREAD).config["configurable"]["checkpoint_id"]}
    run = agent.run_sync(None, thread="t", data=data)
    world.ledger.waits.reject(run.waits[0], by="ann")

    with pytest.raises(NoAnswer):
        agent.resume_sync(run.id)
    assert world.seen("sent") == []


def test_a_graph_on_a_thread_of_its_own_is_answered_by_the_function_that_invokes_it(world):
    inner = entrypoint(checkpointer=InMemorySaver())(lambda _: interrupt("Colour?"))

    @entrypoint()
    def outer(_):
        inner.invoke(1, THREAD)
        return inner.invoke(Command(resume="red"), THREAD)

    assert durable(outer, world.ledger, name="app").run_sync(1).output == "red"
    assert not world.ledger.waits.list()


@pytest.mark.parametrize("route", [str, lambda name: Send(name, {})], ids=["edge", "send"])
def test_a_run_whose_next_node_was_renamed_stops_and_goes_on_with_the_old_code(world, route):
    def agent(name):
        builder = StateGraph(MessagesState).add_node(name, lambda _: {"messages": interrupt("?")})
        graph = builder.add_conditional_edges(START, lambda _: route(name)).compile()
        return durable(graph, world.ledger, name="shop")

    world.ledger.waits.answer(agent("old").run_sync("go", run_id="r").waits[0], "yes", by="ann")

    with pytest.raises(ReplayDiverged, match="next node, 'old'"):
        agent("new").resume_sync("r")
    assert agent("old").resume_sync("r").output["messages"][-1].content == "yes"


def after_its_deadline(world, agent):
    assert agent.run_sync("go", run_id="r").status == "waiting"
    path = world.url.removeprefix("sqlite:///")
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE outlive_waits SET deadline = deadline - 48 * 3600 - 1")
        database.execute("UPDATE outlive_runs SET due_at = due_at - 48 * 3600 - 1")
    return agent.resume_sync("r")


@pytest.mark.parametrize("pause", ["interrupt", "batched", "per_call", "breakpoint"])
def test_the_model_is_told_of_a_pause_that_expired(world, pause):
    if pause == "interrupt":
        graph = create_agent(world.model([("ask", {"question": "sure?"})]), [ask])
        agent = durable(graph, world.ledger, name="app")
    elif pause == "breakpoint":
        graph = create_agent(world.model(REFUND), [world.refund()], interrupt_before=["tools"])
        agent = durable(graph, world.ledger, name="app")
    else:
        agent = reviewed(world, pause, REFUND)

    run = after_its_deadline(world, agent)

    (wait,) = world.ledger.waits.list()
    assert (wait.status, world.seen("sent")) == ("expired", [])
    assert wait.refusal in run.text


def test_a_question_that_expires_in_a_node_raises_there(world):
    agent = durable(
        one_node(lambda _: world.note("sent", interrupt("Sure?"))), world.ledger, name="app"
    )

    with pytest.raises(NoAnswer):
        after_its_deadline(world, agent)
    assert (world.ledger.runs.get("r").status, world.seen("sent")) == ("failed", [])
