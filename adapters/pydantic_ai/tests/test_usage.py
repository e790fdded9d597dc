"""Every request to a model is counted, and none gets past the budget."""

import pytest
from pydantic_ai import Agent, ModelRequest, ModelResponse, RequestUsage, TextPart
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.exceptions import FallbackExceptionGroup
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from outlive import Budget
from outlive_pydantic_ai import durable

pytestmark = pytest.mark.slow

QUESTION = [ModelRequest.user_text_prompt("Is it fine?")]


async def stopped_then_resumed(agent, ledger, world):
    """With one request before the stop, and three in all."""
    run = await durable(agent, ledger, budget=Budget(model_calls=1)).run("Go")
    assert (run.status, run.reason, len(world.asked)) == ("failed", "budget", 1)
    assert (await durable(agent, ledger).resume(run.id)).status == "completed"
    assert (len(world.asked), ledger.usage.total().model_calls) == (3, 3)


def look() -> str:
    return "found"


@pytest.mark.parametrize("streams", [False, True])
async def test_a_direct_request_is_stopped_and_counted(world, sqlite_ledger, streams):
    async def consult() -> None:
        if not streams:
            await model_request(world.model("Fine"), QUESTION)
            return
        async with model_request_stream(world.model("Fine"), QUESTION) as stream:
            async for _ in stream:
                pass

    agent = Agent(world.model(("consult", {}), "Done"), name="clerk", tools=[consult])
    await stopped_then_resumed(agent, sqlite_ledger, world)


@pytest.mark.parametrize("where", ["validator", "hook"])
async def test_an_agent_that_judges_is_stopped_and_counted(world, sqlite_ledger, where):
    judge = Agent(world.model(("look", {}), "Fine"), name="judge", tools=[look])

    class Judging(AbstractCapability):
        async def after_model_request(self, ctx, *, request_context, response):
            if where == "hook":
                await judge.run("Is it fine?")
            return response

    agent = Agent(world.model("Done"), name="clerk", capabilities=[Judging()])

    @agent.output_validator
    async def check(output: str) -> str:
        if where == "validator":
            await judge.run("Is it fine?")
        return output

    await stopped_then_resumed(agent, sqlite_ledger, world)


async def test_a_compaction_is_stopped_and_counted(world, sqlite_ledger):
    class Compactable(WrapperModel):
        async def compact_messages(self, request_context, *, instructions=None):
            world.asked.append(request_context.messages)
            return ModelResponse([TextPart("In short")], usage=RequestUsage(input_tokens=500))

    class Compacting(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            if len(request_context.messages) > 1:
                await request_context.model.compact_messages(request_context)
            return request_context

    model = Compactable(world.model(("look", {}), "Done"))
    agent = Agent(model, name="clerk", tools=[look], capabilities=[Compacting()])
    await stopped_then_resumed(agent, sqlite_ledger, world)
    assert sqlite_ledger.usage.total().input_tokens == 520


async def test_a_direct_request_to_the_model_of_a_hook_is_counted_once(world, sqlite_ledger):
    class Asking(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            await model_request(request_context.model, QUESTION)
            return request_context

    agent = Agent(world.model("Done"), name="clerk", capabilities=[Asking()])
    await durable(agent, sqlite_ledger).run("Go")
    assert (len(world.asked), sqlite_ledger.usage.total().model_calls) == (2, 2)


def is_poor(response: ModelResponse) -> bool:
    return response.text == "No idea"


async def test_a_reply_that_a_fallback_rejects_is_counted(world, sqlite_ledger):
    model = FallbackModel(world.model("No idea"), world.model("Done"), fallback_on=is_poor)
    await durable(Agent(model, name="clerk"), sqlite_ledger).run("Go")
    assert sqlite_ledger.usage.total().input_tokens == 20

    model = FallbackModel(world.model("No idea"), world.model("No idea"), fallback_on=is_poor)
    with pytest.raises(FallbackExceptionGroup):
        await durable(Agent(model, name="other"), sqlite_ledger).run("Go")
    assert sqlite_ledger.usage.total().input_tokens == 40
