"""A retried run does not pay by card once it has paid by transfer in the card's place."""

from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware, wrap_tool_call
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import RetryPolicy

from outlive import Applied, EffectFailed, Refused
from outlive_langgraph import durable


class Order(TypedDict):
    paid: str


class Shop:
    """The card is declined once, and `finish` fails once."""

    def __init__(self, world):
        self.world = world

        @world.ledger.effect
        def card() -> str:
            """Pay by card."""
            world.note("sent", "card")
            if world.seen("sent").count("card") == 1:
                raise Refused("declined")
            return "card"

        @world.ledger.effect
        def transfer() -> str:
            """Pay by transfer."""
            world.note("sent", "transfer")
            return "transfer"

        self.card, self.transfer = card, transfer

    def finish(self, paid):
        self.world.note("finishing")
        if len(self.world.seen("finishing")) == 1:
            raise ConnectionError
        return paid

    def paying(self, through):
        def pay(_):
            try:
                paid = through(self.card)
            except EffectFailed:
                paid = through(self.transfer)
            return self.finish({"paid": paid})

        return pay


def graph_of(node, **options):
    return StateGraph(Order).add_node("pay", node, **options).add_edge(START, "pay").compile()


def in_a_node(shop):
    return graph_of(shop.paying(lambda effect: effect()))


def in_tools(shop):
    return graph_of(shop.paying(lambda effect: tool(effect).invoke({})))


def in_tasks(shop):
    return entrypoint()(shop.paying(lambda effect: task(effect)().result()))


def in_subgraphs(shop):
    return graph_of(
        shop.paying(lambda effect: graph_of(lambda _: {"paid": effect()}).invoke({})["paid"])
    )


def in_a_runnables_fallback(shop):
    first = RunnableLambda(lambda _: {"paid": shop.card()})
    second = RunnableLambda(lambda _: shop.finish({"paid": shop.transfer()}))
    return graph_of(first.with_fallbacks([second]))


def in_an_error_handler(shop):
    return graph_of(
        lambda _: {"paid": shop.card()},
        error_handler=lambda _: shop.finish({"paid": shop.transfer()}),
    )


def in_middleware(shop):
    @wrap_tool_call
    def fall_back(request, handler):
        if (result := handler(request)).status == "error":
            shop.finish(shop.transfer())
        return result

    model = shop.world.model([("card", {})])
    return create_agent(model, [tool(shop.card)], middleware=[fall_back])


@pytest.mark.parametrize(
    "shape",
    [
        in_a_node,
        in_tools,
        in_tasks,
        in_subgraphs,
        in_a_runnables_fallback,
        in_an_error_handler,
        in_middleware,
    ],
)
def test_a_refusal_stands_once_its_fallback_is_done(world, shape):
    agent = durable(shape(Shop(world)), world.ledger, name="shop")
    with pytest.raises((ConnectionError, EffectFailed)):
        agent.run_sync("Pay" if shape is in_middleware else {"paid": ""}, run_id="r")

    assert agent.resume_sync("r").status == "completed"
    assert world.seen("sent") == ["card", "transfer"]


def test_a_refusal_without_a_fallback_is_tried_again_by_a_retry_policy(world):
    shop = Shop(world)

    def pay(_):
        world.note("tried")
        task(lambda: None)().result()
        return {"paid": shop.card()}

    again = RetryPolicy(initial_interval=0, jitter=False, retry_on=EffectFailed)
    agent = durable(graph_of(pay, retry_policy=again), world.ledger, name="shop")

    assert agent.run_sync({"paid": ""}).output == {"paid": "card"}
    assert world.seen("sent") == ["card", "card"]


@pytest.mark.parametrize("through", ["node", "function"])
def test_an_agent_that_is_retried_after_a_model_error_pays_once(world, through):
    shop = Shop(world)
    model = world.model([("transfer", {})], lambda _: shop.finish("Done."))
    clerk = create_agent(model, [tool(shop.transfer)])
    node = clerk if through == "node" else lambda state: clerk.invoke(state)
    again = RetryPolicy(initial_interval=0, jitter=False, retry_on=ConnectionError)
    graph = StateGraph(MessagesState).add_node("a", node, retry_policy=again).add_edge(START, "a")

    assert durable(graph.compile(), world.ledger, name="shop").run_sync("Pay").text == "Done."
    assert (world.seen("sent"), world.seen("model")) == (["transfer"], [0, 1, 1])


def test_middleware_that_answers_an_error_does_not_hide_the_effect_before_it(world):
    shop = Shop(world)

    def pay() -> str:
        """Pay."""
        shop.transfer()
        raise ConnectionError("no receipt")

    middleware = [ToolRetryMiddleware(max_retries=1, initial_delay=0)]
    graph = create_agent(world.model([("pay", {})]), [pay], middleware=middleware)
    text = durable(graph, world.ledger, name="shop").run_sync("Pay").text

    assert "no receipt" in text and "transfer was done" in text


def test_a_veto_on_replay_does_not_hide_what_an_earlier_attempt_sent(world):
    @world.ledger.effect
    def pay() -> str:
        """Pay."""
        world.note("sent")
        raise TimeoutError

    @wrap_tool_call
    def limit(request, handler):
        if world.seen("sent"):
            return ToolMessage("Over today's limit.", tool_call_id=request.tool_call["id"])
        return handler(request)

    graph = create_agent(world.model([("pay", {})]), [pay], middleware=[limit])
    agent = durable(graph, world.ledger, name="shop")
    assert agent.run_sync("Pay", run_id="r").status == "waiting"
    [unknown] = world.ledger.effects.list(state="unknown")
    world.ledger.effects.resolve(unknown, Applied("paid"), by="ann")

    assert "pay was done" in agent.resume_sync("r").text


def test_a_tool_nodes_fallback_does_not_hide_the_effect_beside_the_error(world):
    shop = Shop(world)

    def look() -> str:
        """Look."""
        raise ConnectionError

    def tell(state):
        calls = state["messages"][-1].tool_calls
        return {"messages": [ToolMessage("Error.", tool_call_id=call["id"]) for call in calls]}

    model = world.model([("look", {}), ("transfer", {})])
    tools = ToolNode([look, tool(shop.transfer)])
    graph = StateGraph(MessagesState).add_edge(START, "ask").add_edge("ask", "tools")
    graph.add_node("ask", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", tools.with_fallbacks([RunnableLambda(tell)], exception_key="error"))
    run = durable(graph.compile(), world.ledger, name="shop").run_sync("Pay")

    looked, paid = (message.text for message in run.output["messages"][2:])
    assert looked == "Error." and "transfer was done" in paid
