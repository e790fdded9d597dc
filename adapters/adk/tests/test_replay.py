"""Matching what a replay emits with what is stored."""

import asyncio

import pytest
from google.adk.agents import Context
from google.adk.workflow import Workflow, node

from outlive import Ledger, UsageError
from outlive_adk import durable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_two_runs_of_one_agent_side_by_side_keep_their_own_calls(world, sqlite_ledger, sqlite_url):
    def build(ledger, *, overtakes):
        second_paid = asyncio.Event()

        async def before_model(callback_context, llm_request):
            """The second run pays and stalls, and only then is the first one's model asked."""
            if overtakes and world.noted("paid") and not second_paid.is_set():
                second_paid.set()
                await asyncio.Future()
            if overtakes and "order a" in repr(llm_request.contents[-1]):
                await second_paid.wait()

        def before_tool(tool, args, tool_context):
            world.point(f"about to pay {args['order']}")

        def pay_next(heard):
            return "pay", {"order": "a" if world.noted("paid") else "b"}

        callbacks = {"before_model_callback": before_model, "before_tool_callback": before_tool}
        clerk = world.agent("clerk", pay_next, repr, tools=[world.pay(ledger)], **callbacks)

        @node(rerun_on_resume=True)
        async def fan(ctx: Context):
            return await asyncio.gather(*(ctx.run_node(clerk, f"order {one}") for one in "ab"))

        return durable(Workflow(name="shop", edges=[("START", fan)]), ledger)

    dying = build(Ledger(sqlite_url), overtakes=True)
    world.kill("about to pay a", lambda: dying.run("go", run_id="r"))
    assert world.noted("paid") == ["b"]
    build(sqlite_ledger, overtakes=False).resume_sync("r").raise_for_status()
    assert world.noted("paid") == ["b", "a"]


@pytest.mark.parametrize("run_ids", [("first", "second"), (None, None)])
def test_a_tool_that_runs_a_node_twice_has_to_name_the_runs(
    world, sqlite_ledger, sqlite_url, run_ids
):
    def build(ledger):
        async def settle():
            return await world.pay(ledger)("a")

        async def twice(tool_context: Context):
            return [await tool_context.run_node(settle, run_id=run_id) for run_id in run_ids]

        return durable(world.agent("shop", ("twice", {}), "done", tools=[twice]), ledger)

    world.kill("paid", lambda: build(Ledger(sqlite_url)).run("go", run_id="r"))
    if run_ids[0] is None:
        with pytest.raises(UsageError, match="its own run_id="):
            build(sqlite_ledger).resume_sync("r")
    else:
        assert build(sqlite_ledger).resume_sync("r").text == "done"
    assert world.noted("paid") == ["a"] * len(set(run_ids))


def test_a_task_that_an_earlier_run_delegated_is_replayed_after_it_has_finished(
    world, sqlite_ledger
):
    """ADK would skip it only once it had skipped the task before it, to which no replay comes."""

    def ask_or_pay(heard):
        has_answer = world.requests[-1].contents[-1].parts[0].text == "By card"
        return ("pay", {"order": "17"}) if has_answer else "How will you pay?"

    finish = "finish_task", {"result": "done"}
    waiter = world.agent("waiter", finish, mode="task")
    cashier = world.agent(
        "cashier", ask_or_pay, finish, mode="task", tools=[world.pay(sqlite_ledger)]
    )
    steps = ("waiter", {"request": "order"}), ("cashier", {"request": "charge"}), "Enjoy."
    shop = durable(world.agent("root", *steps, sub_agents=[waiter, cashier]), sqlite_ledger)
    assert shop.run_sync("A pizza", thread="t").text == "How will you pay?"

    world.kill("model root 2", lambda: shop.run("By card", thread="t", run_id="r"))
    run = shop.run_sync("By card", thread="t", run_id="r")

    assert run.text == "Enjoy."
    assert world.noted("paid") == ["17"]
    assert world.noted("reply").count("cashier") == 3
    assert [author for author, _ in world.said(run.output)] == [*["cashier"] * 4, "user", "root"]
