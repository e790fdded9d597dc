"""What came with SDK 0.30: a model that goes on after a message or pauses, and live input."""

import agents
import pytest
from agents import Agent, RunConfig
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from outlive import UsageError, current_run
from outlive_openai_agents import durable
from outlive_openai_agents.needs import HAS_TURN_DECISIONS

pytestmark = pytest.mark.skipif(not HAS_TURN_DECISIONS, reason="They came in 0.30.")


async def finish(support, streamed):
    if not streamed:
        return await support.run("Hi", run_id="r")
    async for _ in support.stream("Hi", run_id="r"):
        pass
    return support.ledger.runs.get("r")


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_message_that_did_not_end_the_turn_does_not_end_its_replay(book, streamed):
    @agents.function_tool
    async def confirm() -> str:
        return await current_run().ask.aio("Go on?")

    progress = ModelStep(output=[assistant_message("Working.")], end_turn=False)
    steps = [progress, [function_call("confirm", {}, call_id="c")], [assistant_message("Done.")]]
    support = durable(Agent(name="a", model=ScriptedModel(steps), tools=[confirm]), book)
    book.waits.answer((await finish(support, streamed)).waits[0], "Yes.", by="ann")
    assert (await finish(support, streamed)).text == "Done."


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_models_checkpoint_fails_the_run_and_a_resume_asks_again(book, streamed):
    steps = [ModelStep(checkpoint_reason="deadline"), [assistant_message("Done.")]]
    support = durable(Agent(name="a", model=ScriptedModel(steps)), book)
    with pytest.raises(UsageError, match=r"paused at a checkpoint \(deadline\)"):
        await finish(support, streamed)
    assert (await support.resume("r")).text == "Done."


async def test_live_input_is_refused(book):
    options = {"run_config": RunConfig(input_queue=agents.RunInputQueue())}
    agent = Agent(name="a", model=ScriptedModel([[assistant_message("Done.")]]))
    with pytest.raises(UsageError, match="input_queue"):
        await durable(agent, book, options=lambda run: options).run("Hi")
