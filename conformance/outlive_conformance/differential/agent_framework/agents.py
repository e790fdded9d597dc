"""Agents, their pauses, their limits and their sessions."""

from decimal import Decimal
from typing import Any

from agent_framework import (
    Agent,
    CompactionProvider,
    FunctionInvocationContext,
    FunctionTool,
    InMemoryHistoryProvider,
    SlidingWindowStrategy,
    SummarizationStrategy,
    ToolApprovalMiddleware,
    tool,
)

from outlive_conformance.differential import shop
from outlive_conformance.differential.agent_framework.driver import Client, Setup, agent
from outlive_conformance.differential.program import program
from outlive_conformance.differential.shop import Receipt, paying
from outlive_conformance.differential.world import World, call


def gated(function: Any) -> Any:
    return tool(function, approval_mode="always_require")


def settle_tool(w: World) -> FunctionTool:
    pay = w.effect(shop.pay)

    @tool
    async def settle(ctx: FunctionInvocationContext, order: str) -> Any:
        assert ctx.session is not None
        state = ctx.session.state
        state.setdefault("paid", []).append(order)
        state["price"] = state.get("price", Decimal(100)) - 1
        if order == "bad":
            raise ValueError("No such order.")
        return await pay(order, int(state["price"]))

    return settle


@program(inputs=("Pay", "Again"))
def state_over_two_runs(w: World) -> Any:
    first = [call("settle", order="a"), call("settle", order="bad"), call("settle", order="b")]
    steps = first, "Paid.", call("settle", order="c"), "Paid again."
    return agent(w, "desk", *steps, tools=[settle_tool(w)])


@program()
def structured_output_and_tools_of_the_run(w: World) -> Any:
    desk = agent(w, "desk", paying("a"), '{"order": "a", "cents": 100}')
    return Setup(desk, {"tools": [w.foreign(shop.pay)], "options": {"response_format": Receipt}})


@program(concurrent=True)
def parallel_calls_of_which_one_needs_approval(w: World) -> Any:
    tools = [gated(w.effect(shop.pay)), w.effect(shop.mail)]
    steps = [paying("a"), call("mail", to="ann", body="Paid.")], "Paid."
    return agent(w, "desk", *steps, tools=tools)


@program()
def rules_that_approve_some_calls(w: World) -> Any:
    def is_small(request: Any) -> bool:
        return bool(request.parse_arguments()["cents"] < 50)

    rules = ToolApprovalMiddleware(auto_approval_rules=[is_small])
    steps = paying("a", 5), paying("b"), "Paid."
    return agent(w, "desk", *steps, tools=[gated(w.foreign(shop.pay))], middleware=[rules])


@program(answer="Lyon")
def tool_that_the_caller_runs(w: World) -> Any:
    locate = FunctionTool(name="locate", description="Where the customer is.")
    steps = [call("locate"), paying("a")], "Paid."
    return agent(w, "desk", *steps, tools=[locate, w.effect(shop.pay)])


@program()
def limits_on_calls(w: World) -> Any:
    limits = {"max_function_calls": 3}
    steps = paying("a"), paying("b"), call("look_up", order="a"), call("look_up", order="b")
    tools = [tool(w.effect(shop.pay), max_invocations=1), w.watched(shop.look_up)]
    return Agent(Client(w, "desk", *steps, function_invocation_configuration=limits), tools=tools)


@program()
def agent_as_a_tool_that_shares_the_session(w: World) -> Any:
    cashier = agent(w, "cashier", call("settle", order="a"), "Settled.", tools=[settle_tool(w)])
    tools = [cashier.as_tool(propagate_session=True)]
    return agent(w, "desk", call("cashier", task="Pay a"), "Paid.", tools=tools)


@program()
def agent_that_a_tool_runs(w: World) -> Any:
    cashier = agent(w, "cashier", paying("a"), "Settled.", tools=[w.foreign(shop.pay)])

    @w.watched
    async def delegate(task: str) -> str:
        return (await cashier.run(task)).text

    return agent(w, "desk", call("delegate", task="Pay a"), "Paid.", tools=[delegate])


@program()
def summaries_by_another_model(w: World) -> Any:
    summaries = SummarizationStrategy(
        client=Client(w, "scribe", "It was looked up."), target_count=2, threshold=0
    )
    steps = call("look_up", order="a"), paying("a"), "Paid."
    tools = [shop.look_up, w.effect(shop.pay)]
    return agent(w, "desk", *steps, tools=tools, compaction_strategy=summaries)


@program(inputs=("Hello", "Pay", "Thanks"))
def history_that_is_compacted_after_each_run(w: World) -> Any:
    providers = [
        CompactionProvider(after_strategy=SlidingWindowStrategy(keep_last_groups=2)),
        InMemoryHistoryProvider(skip_excluded=True),
    ]
    steps = "Hello.", paying("a"), "Paid.", "Bye."
    return agent(w, "desk", *steps, tools=[w.effect(shop.pay)], context_providers=providers)


@program()
def plan_and_history_saved_with_each_reply(w: World) -> Any:
    @w.watched
    def prepare() -> str:
        w.plan()
        return "Planned."

    return agent(
        w,
        "desk",
        *(call("prepare"), paying("a"), "Paid."),
        tools=[prepare, gated(w.foreign(shop.pay))],
        instructions="Be brief.",
        require_per_service_call_history_persistence=True,
    )
