"""Middleware and context providers."""

from decimal import Decimal
from typing import Any

from agent_framework import (
    ContextProvider,
    Message,
    MiddlewareTermination,
    agent_middleware,
    chat_middleware,
    function_middleware,
    tool,
)

from outlive_conformance.differential import shop
from outlive_conformance.differential.agent_framework.agents import gated, settle_tool
from outlive_conformance.differential.agent_framework.driver import Client, agent
from outlive_conformance.differential.program import program
from outlive_conformance.differential.shop import paying
from outlive_conformance.differential.world import ALWAYS, Outage, World, call


@program()
def middleware_that_changes_the_state(w: World) -> Any:
    @agent_middleware
    async def discount(context: Any, call_next: Any) -> None:
        w.count("agent")
        context.session.state["price"] = context.session.state.get("price", Decimal(100)) - 10
        await call_next()

    @chat_middleware
    async def count(context: Any, call_next: Any) -> None:
        await call_next()
        context.session.state["replies"] = context.session.state.get("replies", 0) + 1

    @function_middleware
    async def halve(context: Any, call_next: Any) -> None:
        await call_next()
        context.session.state["price"] /= 2

    steps = [call("settle", order="a"), call("settle", order="b")], "Paid."
    return agent(w, "desk", *steps, tools=[settle_tool(w)], middleware=[discount, count, halve])


@program(concurrent=True)
def audit_in_middleware(w: World) -> Any:
    audit = w.effect(shop.audit)

    @function_middleware
    async def audited(context: Any, call_next: Any) -> None:
        await audit(str(context.arguments))
        await call_next()

    steps = [call("look_up", order="a"), call("look_up", order="b")], "Done."
    return agent(w, "desk", *steps, tools=[w.watched(shop.look_up)], middleware=[audited])


@program()
def middleware_that_retries_and_splits_a_call(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def check_out(order: str, cents: int) -> Any:
        w.outage("cards")
        return await pay(order, cents)

    @function_middleware
    async def insist(context: Any, call_next: Any) -> None:
        results = []
        for cents in (60, 40):
            context.arguments = {**context.arguments, "cents": cents}
            try:
                await call_next()
            except Outage:
                await call_next()
            results += context.result
        context.result = results

    steps = call("check_out", order="a", cents=100), "Paid."
    return agent(w, "desk", *steps, tools=[check_out], middleware=[insist])


@program()
def fallback_to_another_model(w: World) -> Any:
    spare = Client(
        w, "spare", paying("a"), "Paid.", function_invocation_configuration={"enabled": False}
    )

    @chat_middleware
    async def fall_back(context: Any, call_next: Any) -> None:
        try:
            await call_next()
        except Outage:
            context.result = await spare.get_response(context.messages, options=context.options)

    tools = [w.effect(shop.pay)]
    return agent(w, "desk", "Unused.", down=ALWAYS, tools=tools, middleware=[fall_back])


@program()
def middleware_that_redacts_and_ends_the_run(w: World) -> Any:
    @agent_middleware
    async def redact(context: Any, call_next: Any) -> None:
        context.messages = [Message("user", ["[redacted]"])]
        await call_next()

    @function_middleware
    async def stop_once_paid(context: Any, call_next: Any) -> None:
        await call_next()
        raise MiddlewareTermination(result=context.result)

    tools = [w.effect(shop.pay)]
    return agent(w, "desk", paying("a"), tools=tools, middleware=[redact, stop_once_paid])


@program()
def provider_that_reads_and_writes_the_world(w: World) -> Any:
    audit = w.effect(shop.audit)

    class Notes(ContextProvider):
        async def before_run(self, *, agent: Any, session: Any, context: Any, state: Any) -> None:
            def note(text: str) -> str:
                state.setdefault("notes", []).append(text)
                return "Noted."

            state["runs"] = state.get("runs", 0) + 1
            context.extend_instructions(self.source_id, f"Sent so far: {len(w.noted('sent'))}.")
            context.extend_messages(self, [Message("system", [f"Notes: {state.get('notes')}"])])
            context.extend_tools(self.source_id, [tool(note)])

        async def after_run(self, *, agent: Any, session: Any, context: Any, state: Any) -> None:
            state["ends"] = state.get("ends", 0) + 1
            await audit(f"end {state['ends']}")

    steps = call("note", text="tea"), paying("a"), "Paid."
    tools = [gated(w.effect(shop.pay))]
    return agent(w, "desk", *steps, tools=tools, context_providers=[Notes("notes")])
