"""A retried run does not pay by card once it has paid by transfer in the card's place."""

import pytest
from agents import Agent, AgentHooks, UserError, function_tool

from outlive import EffectFailed, Refused
from outlive_openai_agents import durable


class Shop:
    """The card is declined once, and `finish` fails once."""

    def __init__(self, world, ledger):
        self.world = world

        @ledger.effect
        async def card() -> str:
            world.note("card")
            if world.events.count("card") == 1:
                raise Refused("declined")
            return "card"

        @ledger.effect
        async def transfer() -> str:
            world.note("transfer")
            return "transfer"

        self.card, self.transfer = card, transfer

    def finish(self):
        self.world.note("finishing")
        if self.world.events.count("finishing") == 1:
            raise ConnectionError
        return "Paid."

    def agent(self, name, tool, **fields):
        model = self.world.model(
            name, [(tool.name, {"input": "Go"} if name == "front" else {})], "Done."
        )
        return Agent(name=name, model=model, tools=[tool], **fields)


def in_a_tool(shop):
    @function_tool(failure_error_function=None)
    async def pay() -> str:
        try:
            await shop.card()
        except EffectFailed:
            await shop.transfer()
        return shop.finish()

    return shop.agent("clerk", pay)


def in_an_agent_used_as_a_tool(shop):
    return shop.agent("front", in_a_tool(shop).as_tool("ask", "", failure_error_function=None))


def in_a_failure_handler(shop):
    async def fall_back(context, error):
        await shop.transfer()
        return shop.finish()

    @function_tool(failure_error_function=fall_back)
    async def pay() -> str:
        try:
            return await shop.card()
        except EffectFailed as error:
            raise ValueError("The card was declined.") from error

    return shop.agent("clerk", pay)


def in_a_hook(shop):
    class FallBack(AgentHooks):
        async def on_tool_end(self, context, agent, tool, result):
            if "declined" in result:
                await shop.transfer()
                shop.finish()

    return shop.agent("clerk", function_tool(shop.card), hooks=FallBack())


@pytest.mark.parametrize(
    "shape", [in_a_tool, in_an_agent_used_as_a_tool, in_a_failure_handler, in_a_hook]
)
async def test_a_refusal_stands_once_its_fallback_is_done(world, book, shape):
    agent = durable(shape(Shop(world, book)), book)
    with pytest.raises((UserError, ConnectionError)):
        await agent.run("Pay", run_id="r")
    assert (await agent.resume("r")).text == "Done."
    assert [event for event in world.events if event in ("card", "transfer")] == [
        "card",
        "transfer",
    ]
