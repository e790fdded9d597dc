"""Graph workflows: routes, retries, fan-out, dynamic nodes and questions."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from google.adk.agents import Context
from google.adk.events import RequestInput
from google.adk.workflow import JoinNode, RetryConfig, Workflow, node

from outlive_conformance.differential import shop
from outlive_conformance.differential.adk.driver import agent
from outlive_conformance.differential.program import program
from outlive_conformance.differential.shop import QUOTE, paying
from outlive_conformance.differential.world import World, call

_AGAIN = RetryConfig(max_attempts=2, initial_delay=0, jitter=0, exceptions=["Outage"])


def _workflow(*edges: Any) -> Workflow:
    return Workflow(name="flow", edges=list(edges))


@program()
def workflow_with_decimals_and_temp_state(w: World) -> Any:
    mail = w.effect(shop.mail)

    @w.watched
    def quote(ctx: Context) -> Decimal:
        ctx.state["price"], ctx.state["temp:token"] = QUOTE.price, "t-1"
        return QUOTE.price

    def offer(ctx: Context, node_input: Any) -> str:
        return mail(
            "ann", f"{ctx.state['price'] * 2} {node_input * 2} {ctx.state.get('temp:token')}"
        )

    return _workflow(("START", quote, offer))


@program()
def workflow_that_routes_and_loops(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def instalment(ctx: Context) -> None:
        ctx.state["paid"] = ctx.state.get("paid", 0) + 1
        await pay("a", ctx.state["paid"])
        ctx.route = "more" if ctx.state["paid"] < 2 else "enough"

    report = agent(w, "report", "Done.", instruction="{paid} were paid.")
    return _workflow(("START", instalment), (instalment, {"more": instalment, "enough": report}))


@program(concurrent=True)
def workflow_that_fans_out_and_joins(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def left() -> Any:
        return await pay("a", 1)

    @w.watched
    async def right() -> Any:
        return {"paid": None, "cents": 0}

    @w.watched
    def total(node_input: dict[str, Any]) -> int:
        return sum(one["cents"] for one in node_input.values())

    join = JoinNode(name="join")
    return _workflow(("START", left, join), ("START", right, join), (join, total))


@program(concurrent=True)
def parallel_worker(w: World) -> Any:
    pay = w.effect(shop.pay)

    def orders() -> list[str]:
        return ["a", "b"]

    @node(parallel_worker=True)
    async def settle(node_input: str) -> Any:
        return await pay(node_input, 100)

    return _workflow(("START", orders, settle))


@program()
def parent_node_that_is_retried(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def settle(node_input: str) -> Any:
        return await pay(node_input, 100)

    @w.watched
    async def check(node_input: Any) -> str:
        return f"Checked {node_input['paid']}"

    @node(rerun_on_resume=True, retry_config=_AGAIN)
    async def parent(ctx: Context) -> Any:
        w.outage("stock")
        return await ctx.run_node(check, await ctx.run_node(settle, "a"))

    return _workflow(("START", parent))


@program()
def agent_node_that_is_retried(w: World) -> Any:
    def stock(order: str) -> str:
        """Check the stock."""
        w.outage("stock")
        return "In stock."

    def next_step(request: str) -> Any:
        if '"paid"' in request:
            return "Paid."
        return paying("a") if "In stock." in request else call("stock", order="a")

    desk = agent(w, "desk", next_step, tools=[stock, w.effect(shop.pay)], retry_config=_AGAIN)
    return _workflow(("START", desk))


@program()
def dynamic_node_with_a_fallback(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def by_card() -> Any:
        w.outage("cards")
        return await pay("by card", 100)

    async def by_invoice() -> Any:
        return await pay("by invoice", 100)

    @node(rerun_on_resume=True)
    async def checkout(ctx: Context) -> Any:
        try:
            return await ctx.run_node(by_card)
        except Exception:
            return await ctx.run_node(by_invoice)

    return _workflow(("START", checkout, agent(w, "report", "Done.")))


@program()
def workflow_that_asks(w: World) -> Any:
    mail = w.effect(shop.mail)

    def ask() -> Iterator[RequestInput]:
        yield RequestInput(message="Send it?", response_schema=None)

    def send(node_input: Any) -> str:
        return mail("ann", f"You said {node_input}")

    return _workflow(("START", agent(w, "draft", "A draft."), ask, send))
