import asyncio
import contextlib
import sqlite3

import pytest
from google.adk.agents import Context, ParallelAgent
from google.adk.events import RequestInput
from google.adk.tools import (
    AgentTool,
    FunctionTool,
    LongRunningFunctionTool,
    ToolContext,
    request_input,
)
from google.adk.workflow import RetryConfig, Workflow

from outlive import InvalidInput, Ledger, NoAnswer
from outlive_adk import durable

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

PAY = "pay", {"order": "a"}


def confirming(world, ledger, name="shop", step=PAY):
    tool = FunctionTool(world.pay(ledger), require_confirmation=True)
    return world.agent(name, step, repr, tools=[tool])


def test_an_edited_approval_is_carried_out_once_across_a_kill(world, ledger, url):
    agent = durable(confirming(world, ledger), ledger)
    run = agent.run_sync("go", thread="t", run_id="r")
    (wait,) = run.waits
    assert (run.reason, wait.tool, wait.args) == ("approval", *PAY)
    assert agent.resume_sync("r").waits == (wait,) and not world.noted("paid")
    ledger.waits.approve(wait.id, by="ann", args={"order": "b"})

    def again():
        own = Ledger(url, lease=1)
        return durable(confirming(world, own), own).resume("r")

    world.kill("paid", again)
    edit = 'The approver changed the call of pay to have {"order": "b"}.'
    assert agent.resume_sync("r").text == repr([[{"paid": "b", "edits": edit}]])
    assert world.noted("paid") == ["b"] and len(ledger.waits.list()) == 1
    assert len(world.session(ledger, "shop").events) == 4


def test_parallel_calls_ask_at_once_and_each_gets_its_own_answer(world, sqlite_ledger):
    agent = durable(
        confirming(world, sqlite_ledger, step=[PAY, ("pay", {"order": "b"})]), sqlite_ledger
    )
    run = agent.run_sync("go")
    waits = {wait.args["order"]: wait.id for wait in run.waits}
    sqlite_ledger.waits.approve(waits["b"], by="ann")
    assert [wait.id for wait in agent.resume_sync(run.id).waits] == [waits["a"]]
    sqlite_ledger.waits.reject(waits["a"], by="ann", reason="Too much.")
    text = agent.resume_sync(run.id).text
    assert text == "[[{'error': 'This was rejected and was not done. Too much.'}, {'paid': 'b'}]]"
    assert world.noted("paid") == ["b"]


def test_a_confirmation_inside_an_agent_tool_is_a_wait_too(world, sqlite_ledger):
    tool = AgentTool(confirming(world, sqlite_ledger, "clerk"))
    agent = durable(
        world.agent("shop", ("clerk", {"request": "go"}), repr, tools=[tool]), sqlite_ledger
    )
    run = agent.run_sync("go")
    sqlite_ledger.waits.approve(run.waits[0].id, by="ann")
    assert "'paid': 'a'" in agent.resume_sync(run.id).text
    assert world.noted("reply") == ["shop", "clerk", "clerk", "shop"]


def test_a_pause_in_one_branch_lets_the_step_of_another_finish(world, sqlite_ledger):
    async def slow() -> str:
        world.note("slow", "began")
        while not await sqlite_ledger.waits.list.aio():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        return "finished"

    branches = [
        world.agent("b", ("slow", {}), repr, tools=[slow]),
        confirming(world, sqlite_ledger, "a"),
    ]
    agent = durable(ParallelAgent(name="shop", sub_agents=branches), sqlite_ledger)
    run = agent.run_sync("go")
    sqlite_ledger.waits.approve(run.waits[0].id, by="ann")
    agent.resume_sync(run.id).raise_for_status()
    assert (world.noted("slow"), world.noted("paid")) == (["began"], ["a"])


def test_a_tool_that_asks_for_confirmation_itself_is_not_asked_for_it_again(world, sqlite_ledger):
    @sqlite_ledger.effect()
    def pay(order: str, tool_context: ToolContext):
        world.note("entered", bool(tool_context.tool_confirmation))
        if not tool_context.tool_confirmation:
            return tool_context.request_confirmation(hint="Sure?", payload={"fee": 3})
        return tool_context.tool_confirmation.payload

    agent = durable(world.agent("shop", PAY, repr, tools=[pay]), sqlite_ledger)
    run = agent.run_sync("go")
    assert run.waits[0].payload == {"hint": "Sure?", "payload": {"fee": 3}}
    sqlite_ledger.waits.approve(run.waits[0].id, by="ann")
    assert agent.resume_sync(run.id).text == "[[{'fee': 3}]]"
    assert world.noted("entered") == [False, True]


def test_the_answer_to_a_long_running_tool_is_its_result(world, sqlite_ledger):
    def ticket(topic: str, tool_context: ToolContext):
        world.note("ticket", topic)
        tool_context.state["ticket"] = 7
        return {"ticket": 7}

    tools = [LongRunningFunctionTool(ticket)]
    agent = durable(
        world.agent("shop", ("ticket", {"topic": "x"}), repr, tools=tools), sqlite_ledger
    )
    run = agent.run_sync("go", thread="t")
    (wait,) = run.waits
    assert (wait.kind, wait.payload, wait.args) == ("question", {"ticket": 7}, {"topic": "x"})
    sqlite_ledger.waits.answer(wait.id, {"status": "closed"}, by="ann")
    assert agent.resume_sync(run.id).text == "[[{'status': 'closed'}]]"
    assert world.noted("ticket") == ["x"] and world.session(sqlite_ledger, "shop").state == {
        "ticket": 7
    }


@pytest.mark.parametrize("in_workflow", [False, True])
@pytest.mark.parametrize("name", ["adk_request_input", "adk_ask_support"])
def test_a_models_call_is_not_taken_for_adks_own_by_its_name(
    world, sqlite_ledger, name, in_workflow
):
    def adk_ask_support(message: str) -> None:
        """Ask a colleague."""

    question = name, {"message": "Which order?"}
    tools = [request_input, LongRunningFunctionTool(adk_ask_support), world.pay(sqlite_ledger)]
    tools[2] = FunctionTool(tools[2], require_confirmation=True)
    shop = world.agent("shop", question, PAY, "Paid.", tools=tools)
    root = Workflow(name="flow", edges=[("START", shop)]) if in_workflow else shop
    agent = durable(root, sqlite_ledger, name="shop")
    (wait,) = agent.run_sync("go", thread="t", run_id="r").waits
    assert (wait.kind, wait.tool, wait.args) == ("question", *question)
    sqlite_ledger.waits.answer(wait.id, "a", by="ann")
    sqlite_ledger.waits.approve(agent.resume_sync("r").waits[0].id, by="ann")
    assert agent.resume_sync("r").text == "Paid."
    said = [what for _, what in world.said(world.session(sqlite_ledger, "shop").events)]
    assert said == ["go", question, {"result": "a"}, PAY, {"paid": "a"}, "Paid."]
    assert [len(request.contents) for request in world.requests] == [1, 3, 5]


def test_a_retried_agent_stores_once_the_call_of_a_tool_whose_name_looks_like_adks(
    world, sqlite_ledger
):
    pay = world.pay(sqlite_ledger)

    async def adk_checkout() -> dict:
        """Check out."""
        paid = await pay("a")
        world.note("try", None)
        if len(world.noted("try")) == 1:
            raise TimeoutError
        return paid

    retry = RetryConfig(max_attempts=2, initial_delay=0, jitter=0)
    call = "adk_checkout", {}
    shop = world.agent("shop", call, "Paid.", tools=[adk_checkout], retry_config=retry)
    run = durable(Workflow(name="flow", edges=[("START", shop)]), sqlite_ledger).run_sync("go")
    assert [what for _, what in world.said(run.output)] == [call, {"paid": "a"}, "Paid."]
    assert world.noted("paid") == ["a"]


def test_a_workflow_asks_each_question_once_across_a_kill(world, sqlite_ledger, sqlite_url):
    def build(ledger):
        pay = world.pay(ledger)

        def which():
            world.note("asked", "which")
            yield RequestInput(message="Which order?")

        async def settle(ctx: Context, node_input: str):
            return await pay(node_input)

        def happy():
            world.note("asked", "happy")
            yield RequestInput(message="Happy?")

        def end(node_input: str):
            return f"happy: {node_input}"

        return durable(Workflow(name="shop", edges=[("START", which, settle, happy, end)]), ledger)

    agent = build(sqlite_ledger)
    (wait,) = agent.run_sync("go", run_id="r").waits
    assert wait.payload["message"] == "Which order?"
    sqlite_ledger.waits.answer(wait.id, "a", by="ann")
    world.kill("paid", lambda: build(Ledger(sqlite_url)).resume("r"))
    sqlite_ledger.waits.answer(agent.resume_sync("r").waits[0].id, "yes", by="ann")
    assert agent.resume_sync("r").text == "happy: yes"
    assert (world.noted("asked"), world.noted("paid")) == (["which", "happy"], ["a"])


@pytest.mark.parametrize("answer", [5, "5", {"result": 5}, None])
def test_an_answer_must_fit_the_schema_of_a_request_for_input(sqlite_ledger, answer):
    def ask():
        yield RequestInput(message="How many?", response_schema=int)

    def end(node_input: int):
        return repr(node_input)

    agent = durable(Workflow(name="shop", edges=[("START", ask, end)]), sqlite_ledger)
    (wait,) = agent.run_sync("go", run_id="r").waits
    with pytest.raises(InvalidInput, match="must be a whole number"):
        sqlite_ledger.waits.answer(wait, 5.5, by="ann")
    if answer is None:
        sqlite_ledger.waits.reject(wait, by="ann")
        with pytest.raises(NoAnswer):
            agent.resume_sync("r")
    else:
        sqlite_ledger.waits.answer(wait, answer, by="ann")
        assert agent.resume_sync("r").text == "5"


@pytest.mark.parametrize("decision", ["approve", "reject", "edit"])
def test_a_workflows_tool_node_runs_only_as_approved(world, sqlite_ledger, sqlite_url, decision):
    def order():
        return {"order": "a"}

    tool = FunctionTool(world.pay(sqlite_ledger), require_confirmation=True)
    agent = durable(Workflow(name="shop", edges=[("START", order, tool)]), sqlite_ledger)
    (wait,) = agent.run_sync("go", run_id="r").waits
    assert (wait.kind, wait.tool, wait.args) == ("approval", *PAY)
    if decision == "edit":
        with pytest.raises(InvalidInput, match="order cannot be edited"):
            sqlite_ledger.waits.approve(wait.id, by="ann", args={"order": "b"})
        with contextlib.closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as db, db:
            db.execute("UPDATE outlive_waits SET terms = NULL")  # as an earlier release stored it
        sqlite_ledger.waits.approve(wait.id, by="ann", args={"order": "b"})
        assert "from the graph" in agent.resume_sync("r").waits[0].problem
    else:
        getattr(sqlite_ledger.waits, decision)(wait.id, by="ann")
        agent.resume_sync("r").raise_for_status()
    assert world.noted("paid") == ["a"] * (decision == "approve")


def test_a_superseded_pause_is_closed_in_the_transcript(world, sqlite_ledger):
    agent = durable(confirming(world, sqlite_ledger), sqlite_ledger, on_waiting="supersede")
    agent.run_sync("first", thread="t")
    agent.run_sync("second", thread="t")
    said = [what for _, what in world.said(world.session(sqlite_ledger, "shop").events)]
    assert said[:2] == ["first", PAY] and said[3:] == ["second", PAY]
    assert "not run" in said[2]["error"] and not world.noted("paid")
