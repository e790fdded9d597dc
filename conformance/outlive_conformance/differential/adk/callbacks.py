"""Callbacks, plugins, and what tools do to state."""

from typing import Any

from google.adk.agents import RunConfig, SequentialAgent
from google.adk.apps import App
from google.adk.models import FallbackModel
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin, ReflectAndRetryToolPlugin
from google.adk.tools.function_tool import FunctionTool
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from outlive_conformance.differential import shop
from outlive_conformance.differential.adk.driver import APP, Setup, agent, model
from outlive_conformance.differential.program import program
from outlive_conformance.differential.shop import QUOTE, paying
from outlive_conformance.differential.world import ALWAYS, World, call


@program()
def callbacks_that_change_state(w: World) -> Any:
    def discount(callback_context: Any) -> None:
        w.count("before-agent")
        callback_context.state["user:price"] = callback_context.state.get("user:price", 100) - 10

    def tally(callback_context: Any, llm_request: Any) -> None:
        w.count("before-model")
        callback_context.state["asked"] = callback_context.state.get("asked", 0) + 1

    def reprice(tool: Any, args: dict[str, Any], tool_context: ToolContext) -> None:
        tool_context.state["user:price"] -= 1
        args["cents"] = tool_context.state["user:price"]

    def stamp(tool: Any, args: Any, tool_context: ToolContext, tool_response: Any) -> Any:
        tool_context.state["log"] = [*tool_context.state.get("log", []), tool.name]
        return {**tool_response, "asked": tool_context.state["asked"]}

    return agent(
        w,
        "desk",
        paying("a"),
        "Paid.",
        tools=[w.effect(shop.pay)],
        before_agent_callback=discount,
        before_model_callback=tally,
        before_tool_callback=reprice,
        after_tool_callback=stamp,
    )


@program()
def callback_that_skips_handled_work(w: World) -> Any:
    pay = w.effect(shop.pay)

    def skip(callback_context: Any) -> types.Content | None:
        handled = callback_context.state.get("user:handled")
        return types.ModelContent("Already handled.") if handled else None

    async def settle(tool_context: ToolContext) -> dict[str, Any]:
        """Settle the order."""
        tool_context.state["user:handled"] = True
        return await pay("a", 100)

    steps = call("settle"), call("mail", to="ann", body="Paid"), "Done."
    tools = [settle, w.effect(shop.mail)]
    return agent(w, "desk", *steps, tools=tools, before_agent_callback=skip)


@program()
def model_callbacks_that_cache_and_redact(w: World) -> Any:
    def cached(callback_context: Any, llm_request: Any) -> LlmResponse | None:
        hit = callback_context.state.get("cache")
        return LlmResponse(content=types.ModelContent(hit)) if hit else None

    def redact(callback_context: Any, llm_response: Any) -> None:
        part = llm_response.content.parts[0]
        if part.text:
            callback_context.state["cache"] = part.text = part.text.replace("4111", "X") + " [ok]"

    hooks: dict[str, Any] = {"before_model_callback": cached, "after_model_callback": redact}
    first, second = agent(w, "first", "Card 4111.", **hooks), agent(w, "second", "No.", **hooks)
    payer = agent(w, "payer", paying("a"), "Paid.", tools=[w.effect(shop.pay)])
    return SequentialAgent(name="root", sub_agents=[first, second, payer])


@program(concurrent=True)
def audit_in_a_tool_callback(w: World) -> Any:
    audit = w.effect(shop.audit)

    async def record(tool: Any, args: dict[str, Any], tool_context: ToolContext) -> None:
        await audit(args["order"])

    steps = [call("look_up", order="a"), call("look_up", order="b")], "Done."
    return agent(w, "desk", *steps, tools=[w.watched(shop.look_up)], before_tool_callback=record)


@program()
def tool_error_callback_that_pays_otherwise(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def by_card(order: str) -> dict[str, Any]:
        """Pay by card."""
        w.outage("cards")
        return await pay(f"{order} by card", 100)

    async def by_invoice(tool: Any, args: Any, tool_context: Any, error: Exception) -> Any:
        return await pay(f"{args['order']} by invoice", 100)

    steps = call("by_card", order="a"), "Paid."
    return agent(w, "desk", *steps, tools=[by_card], on_tool_error_callback=by_invoice)


@program()
def plugin_that_counts_and_rewrites(w: World) -> Any:
    class Meter(BasePlugin):
        requests = 0

        async def on_user_message_callback(self, *, user_message: Any, **_: Any) -> Any:
            w.count("user-message")
            return types.UserContent(f"[gold] {user_message.parts[0].text}")

        async def before_model_callback(self, *, llm_request: Any, **_: Any) -> None:
            self.requests += 1
            llm_request.append_instructions([f"This is request {self.requests}."])

        async def after_tool_callback(self, **_: Any) -> None:
            w.count("after-tool")

        async def after_run_callback(self, **_: Any) -> None:
            w.count("after-run")

    desk = agent(w, "desk", paying("a"), "Paid.", tools=[w.effect(shop.pay)])
    return App(name=APP, root_agent=desk, plugins=[Meter("meter")])


@program()
def reflect_and_retry_plugin(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def settle(order: str) -> dict[str, Any]:
        """Settle an order."""
        if not order.isdigit():
            raise ValueError(f"{order} is no number")
        return await pay(order, 100)

    steps = [call("settle", order=order) for order in ("a", "b", "7")]
    desk = agent(w, "desk", *steps, "Paid.", tools=[settle])
    return App(name=APP, root_agent=desk, plugins=[ReflectAndRetryToolPlugin(max_retries=3)])


@program()
def fallback_model_and_error_callback(w: World) -> Any:
    def apologise(callback_context: Any, llm_request: Any, error: Any) -> LlmResponse | None:
        if getattr(error, "status_code", None) != 503:
            return None
        return LlmResponse(content=types.ModelContent("No greeting today."))

    greeter = agent(w, "greeter", "Hello.", down=1, on_model_error_callback=apologise)
    payer = agent(w, "payer", tools=[w.effect(shop.pay)])
    payer.model = FallbackModel(
        models=[model(w, "main", "No.", down=ALWAYS), model(w, "spare", paying("a"), "Paid.")]
    )
    return SequentialAgent(name="root", sub_agents=[greeter, payer])


@program()
def temp_state_dates_and_decimals(w: World) -> Any:
    mail = w.effect(shop.mail)

    @w.watched
    def quote(tool_context: ToolContext) -> dict[str, Any]:
        """Get a quote."""
        tool_context.state["temp:token"] = "t-1"
        tool_context.state["price"] = QUOTE.price
        return {"until": QUOTE.until, "price": QUOTE.price}

    def offer(tool_context: ToolContext) -> str:
        """Mail an offer for two."""
        return mail("ann", f"{tool_context.state['price'] * 2} {tool_context.state['temp:token']}")

    return agent(w, "desk", call("quote"), call("offer"), "Done.", tools=[quote, offer])


@program()
def artifacts(w: World) -> Any:
    mail = w.effect(shop.mail)

    async def report(tool_context: ToolContext) -> dict[str, Any]:
        """Save the report, and mail its version."""
        version = await tool_context.save_artifact("report.txt", types.Part(text="All paid."))
        mail("ann", f"Version {version}")
        return {"files": await tool_context.list_artifacts(), "version": version}

    return agent(w, "desk", call("report"), "Done.", tools=[report])


@program()
def confirmation(w: World) -> Any:
    def large(order: str, cents: int) -> bool:
        return cents > 50

    tool = FunctionTool(w.effect(shop.pay), require_confirmation=large)
    return agent(w, "desk", paying("a"), "Paid.", tools=[tool])


@program(raises="LlmCallsLimitExceededError")
def model_call_limit(w: World) -> Any:
    desk = agent(w, "desk", paying("a"), tools=[w.foreign(shop.pay)])
    return Setup(desk, {"run_config": RunConfig(max_llm_calls=2)})


@program()
def plan(w: World) -> Any:
    @w.watched
    def prepare() -> str:
        """Make a plan."""
        w.plan()
        return "Planned."

    steps = call("prepare"), paying("a"), "Paid."
    return agent(w, "desk", *steps, tools=[prepare, w.foreign(shop.pay)], instruction="Be brief.")
