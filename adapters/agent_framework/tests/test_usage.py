"""Every request to a model is counted, and none gets past the budget."""

import asyncio

import pytest
from agent_framework import Agent, ChatResponse, Message, chat_middleware, tool
from agent_framework.orchestrations import ConcurrentBuilder
from deadlines import HOUR, pass_while_running

from outlive import Budget
from outlive.adapter import current_attempt
from outlive_agent_framework import durable

pytestmark = pytest.mark.slow


@tool
def look() -> str:
    """Read something."""
    return "found"


async def test_middleware_neither_answers_for_a_stop_nor_gets_past_it(world, book):
    @chat_middleware
    async def careless(context, call_next):
        try:
            await call_next()
        except BaseException:
            try:
                context.result = await world.model("other", "Hi").get_response(context.messages)
            except BaseException:
                context.result = ChatResponse(messages=Message("assistant", ["Sorry"]))

    model = world.model("clerk", [("look", {})], "Done")
    agent = Agent(model, name="clerk", tools=[look], middleware=[careless])
    run = await durable(agent, book, budget=Budget(model_calls=1)).run("Go")
    assert (run.reason, world.events) == ("budget", ["clerk 0"])
    assert (await durable(agent, book).resume(run.id)).text == "Done"
    assert (world.events, book.usage.total().model_calls) == (["clerk 0", "clerk 1"], 2)


@pytest.mark.parametrize("streams", [False, True], ids=["run", "stream"])
async def test_a_reply_in_flight_in_a_parallel_executor_is_recorded(
    world, book, monkeypatch, streams
):
    slow, has_begun = world.model("slow", "Done"), asyncio.Event()
    request = type(slow)._inner_get_response

    class Slow(type(slow)):
        def _inner_get_response(self, *, stream, **given):
            async def whole():
                reply = await request(self, stream=False, **given)
                has_begun.set()
                while current_attempt().number == 1 and not current_attempt().halted:
                    await asyncio.sleep(0.005)
                await asyncio.sleep(0.1)  # in which a run that does not wait for it would end
                return reply

            async def updates():
                for update in (await whole()).to_updates():
                    yield update

            return self._build_response_stream(updates()) if stream else whole()

    @tool
    async def overstay() -> str:
        """Take long."""
        await has_begun.wait()
        pass_while_running(monkeypatch)
        return "late"

    def workflow():
        quick = world.model("quick", [("overstay", {})], "Done")
        both = Agent(Slow(slow.respond), name="slow"), Agent(quick, name="quick", tools=[overstay])
        return ConcurrentBuilder(participants=both).build()

    agent = durable(workflow, book, name="both", deadline=HOUR)
    if streams:
        async for _ in agent.stream("Go", run_id="r1"):
            pass
    else:
        await agent.run("Go", run_id="r1")
    assert (book.runs.get("r1").reason, book.usage.total().model_calls) == ("deadline", 2)
    assert (await agent.resume("r1")).status == "completed"
    assert sorted(world.events) == ["quick 0", "quick 1", "slow 0"]
    assert book.usage.total().model_calls == 3
