"""LangChain's `create_agent`, with its middleware."""

from typing import Any

from langchain.agents import middleware as m
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import ToolMessage
from langgraph.types import Command

from outlive_conformance.differential import shop
from outlive_conformance.differential.langgraph.driver import agent, model
from outlive_conformance.differential.program import program
from outlive_conformance.differential.shop import QUOTE, Quote, Receipt, paying
from outlive_conformance.differential.world import ALWAYS, Outage, World, call


class Priced(m.AgentState[Any]):
    price: int


def _payer(w: World, *middleware: Any, **fields: Any) -> Any:
    tools = [w.effect(shop.pay)]
    return agent(w, "desk", paying("a"), "Paid.", tools=tools, middleware=middleware, **fields)


@program()
def tool_call_limit(w: World) -> Any:
    limit = m.ToolCallLimitMiddleware[Any, Any](run_limit=1)
    steps = paying("a"), paying("b"), "Done."
    return agent(w, "desk", *steps, tools=[w.effect(shop.pay)], middleware=[limit])


@program()
def model_call_limit(w: World) -> Any:
    limit = m.ModelCallLimitMiddleware[Any, Any](run_limit=2)
    return agent(w, "desk", paying("a"), tools=[w.foreign(shop.pay)], middleware=[limit])


@program()
def model_retry_and_fallback(w: World) -> Any:
    spare = model(w, "spare", paying("a"), "Paid.", down=1)
    retry = m.ModelRetryMiddleware(
        max_retries=1, retry_on=(Outage,), on_failure="error", initial_delay=0
    )
    return _payer(w, m.ModelFallbackMiddleware(spare), retry, down=ALWAYS)


@program()
def tool_retry(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def settle(order: str) -> Any:
        """Settle an order."""
        w.outage("bank", 2)
        return await pay(order, 100)

    retry = m.ToolRetryMiddleware(retry_on=(Outage,), on_failure="error", initial_delay=0)
    return agent(w, "desk", call("settle", order="a"), "Paid.", tools=[settle], middleware=[retry])


@program(inputs=["Pay", "Thanks"])
def summarization(w: World) -> Any:
    summary = m.SummarizationMiddleware[Any, Any](
        model(w, "summary", "Order a was paid."), trigger=("messages", 5), keep=("messages", 1)
    )
    return _payer(w, summary)


@program()
def tool_selection(w: World) -> Any:
    selector = model(w, "selector", call("ToolSelectionResponse", tools=["pay"]))
    tools = [w.foreign(shop.pay), shop.look_up]
    middleware = [m.LLMToolSelectorMiddleware(model=selector)]
    return agent(w, "desk", paying("a"), "Paid.", tools=tools, middleware=middleware)


@program(concurrent=True)
def human_in_the_loop(w: World) -> Any:
    steps = [paying("a"), call("look_up", order="b")], "Paid."
    tools = [w.effect(shop.pay), w.watched(shop.look_up)]
    review = m.HumanInTheLoopMiddleware[Any, Any, Any]({"pay": True})
    return agent(w, "desk", *steps, tools=tools, middleware=[review])


@program(inputs=["Pay, and tell ann@example.com"])
def redaction_and_todo_list(w: World) -> Any:
    todos = call("write_todos", todos=[{"content": "Pay", "status": "in_progress"}])
    middleware = [m.PIIMiddleware("email", apply_to_output=True), m.TodoListMiddleware()]
    steps = todos, paying("a"), "Told bob@example.com."
    return agent(w, "desk", *steps, tools=[w.foreign(shop.pay)], middleware=middleware)


@program()
def wrapper_that_splits_a_call(w: World) -> Any:
    class Halves(m.AgentMiddleware):
        async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
            asked = request.tool_call
            for cents in (60, 40):
                part = {**asked, "args": {**asked["args"], "cents": cents}}
                result = await handler(request.override(tool_call=part))
            return result

    return _payer(w, Halves())


@program()
def wrapper_that_falls_back(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def settle(by: str) -> Any:
        """Settle the order."""
        if by == "card":
            w.outage("cards")
        return await pay(by, 100)

    class Otherwise(m.AgentMiddleware):
        async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
            try:
                return await handler(request)
            except Outage:
                other = {**request.tool_call, "args": {"by": "invoice"}}
                return await handler(request.override(tool_call=other))

    steps = call("settle", by="card"), "Paid."
    return agent(w, "desk", *steps, tools=[settle], middleware=[Otherwise()])


@program()
def hooks_that_change_state(w: World) -> Any:
    pay = w.effect(shop.pay)

    class Discount(m.AgentMiddleware[Priced]):
        state_schema = Priced

        def before_agent(self, state: Priced, runtime: Any) -> dict[str, Any]:
            w.count("before-agent")
            return {"price": state.get("price", 100) - 10}

        def after_model(self, state: Priced, runtime: Any) -> dict[str, Any]:
            w.count("after-model")
            return {"price": state["price"] - 1}

        async def awrap_model_call(self, request: Any, handler: Any) -> Any:
            return await handler(request.override(system_prompt=f"{request.state['price']} cents"))

    async def settle(runtime: ToolRuntime[Any, Any]) -> Command[Any]:
        """Settle the order."""
        paid = await pay("a", runtime.state["price"])
        message = ToolMessage(str(paid), tool_call_id=runtime.tool_call_id)
        return Command(update={"price": 0, "messages": [message]})

    return agent(w, "desk", call("settle"), "Paid.", tools=[settle], middleware=[Discount()])


@program()
def structured_output_and_artifacts(w: World) -> Any:
    @tool(response_format="content_and_artifact")
    @w.watched
    def quote() -> tuple[str, Quote]:
        """Get a quote."""
        return "Quoted.", QUOTE

    steps = call("quote"), call("Receipt", order="a"), call("Receipt", order="a", cents=100)
    return agent(w, "desk", *steps, tools=[quote], response_format=ToolStrategy(Receipt))


@program()
def agent_in_a_tool(w: World) -> Any:
    clerk = agent(w, "clerk", paying("a"), "Paid.", tools=[w.foreign(shop.pay)])

    async def delegate(request: str) -> Any:
        """Ask the clerk."""
        return (await clerk.ainvoke({"messages": [("user", request)]}))["messages"][-1].content

    return agent(w, "desk", call("delegate", request="Pay a"), "Done.", tools=[delegate])


@program()
def plan(w: World) -> Any:
    @w.watched
    def prepare() -> str:
        """Make a plan."""
        w.plan()
        return "Planned."

    steps = call("prepare"), paying("a"), "Paid."
    return agent(w, "desk", *steps, tools=[prepare, w.foreign(shop.pay)], system_prompt="Be brief.")
