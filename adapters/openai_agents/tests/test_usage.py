"""Every request to a model is counted, and none gets past the budget."""

import asyncio

import pytest
from agents import (
    Agent,
    AgentHooks,
    GuardrailFunctionOutput,
    ModelBehaviorError,
    Runner,
    ToolGuardrailFunctionOutput,
    Usage,
    function_tool,
    input_guardrail,
    output_guardrail,
    tool_input_guardrail,
    tool_output_guardrail,
)
from agents.testing import ScriptedModel

from outlive import Budget
from outlive_openai_agents import durable

pytestmark = pytest.mark.slow

PLACES = ["input", "output", "tool input", "tool output", "hook", "instructions"]


def judged_agent(world, where, *, streams=False, needs_approval=False):
    judge = Agent(name="judge", model=world.model("judge", "Fine"))

    async def consult(place):
        if place == where and streams:
            async for _ in Runner.run_streamed(judge, "Is it fine?").stream_events():
                pass
        elif place == where:
            await Runner.run(judge, "Is it fine?")

    def verdict(place, given):
        async def check(*_):
            await consult(place)
            return given

        return check

    class Hooks(AgentHooks):
        async def on_start(self, context, agent):
            await consult("hook")

    async def instructions(context, agent):
        await consult("instructions")
        return "Help."

    fine, allowed = GuardrailFunctionOutput(None, False), ToolGuardrailFunctionOutput.allow()
    look = function_tool(
        lambda: "found",
        name_override="look",
        needs_approval=needs_approval,
        tool_input_guardrails=[tool_input_guardrail(verdict("tool input", allowed))],
        tool_output_guardrails=[tool_output_guardrail(verdict("tool output", allowed))],
    )
    return Agent(
        name="clerk",
        instructions=instructions,
        model=world.model("clerk", [("look", {})], "Done"),
        tools=[look],
        hooks=Hooks(),
        input_guardrails=[input_guardrail(verdict("input", fine))],
        output_guardrails=[output_guardrail(verdict("output", fine))],
    )


@pytest.mark.parametrize("streams", [False, True], ids=["run", "run_streamed"])
@pytest.mark.parametrize("where", PLACES)
async def test_an_agent_that_code_runs_is_counted_as_often_as_it_is_asked(
    world, book, where, streams
):
    support = durable(judged_agent(world, where, streams=streams, needs_approval=True), book)
    run = await support.run("Go")
    book.waits.approve(run.waits[0], by="ann")
    assert (await support.resume(run.id)).status == "completed"
    asked = 5 if where == "instructions" else 3  # those run again, before each of three turns
    total = book.usage.total()
    assert (len(world.asked), total.model_calls, total.input_tokens) == (asked, asked, 10 * asked)


@pytest.mark.parametrize("streams", [False, True], ids=["run", "run_streamed"])
@pytest.mark.parametrize(("where", "most"), [("output", 2), ("tool input", 1), ("tool output", 1)])
async def test_a_guardrails_agent_is_stopped_and_a_resume_asks_it(
    world, book, where, most, streams
):
    agent = judged_agent(world, where, streams=streams)
    run = await durable(agent, book, budget=Budget(model_calls=most)).run("Go")
    assert (run.status, run.reason, len(world.asked)) == ("failed", "budget", most)
    run = await durable(agent, book, budget=Budget(model_calls=3)).resume(run.id)
    assert (run.text, len(world.asked), book.usage.total().model_calls) == ("Done", 3, 3)


async def test_a_handoff_shares_the_budget(world, book):
    expert = Agent(name="expert", model=world.model("expert", "Done"))
    model = world.model("clerk", [("transfer_to_expert", {})])
    agent = Agent(name="clerk", model=model, handoffs=[expert])
    run = await durable(agent, book, budget=Budget(model_calls=1)).run("Go")
    assert (run.reason, world.events) == ("budget", ["clerk 0"])
    await durable(agent, book).resume(run.id)
    assert (world.events, book.usage.total().model_calls) == (["clerk 0", "expert 0"], 2)


async def test_a_request_that_fails_is_counted_if_it_was_billed(book):
    error = ModelBehaviorError("The reply was cut off.")
    error._terminal_usage = Usage(requests=1, input_tokens=10, output_tokens=99)

    class Cut(ScriptedModel):
        async def get_response(self, *args, **kwargs):
            raise error

    with pytest.raises(ModelBehaviorError):
        await durable(Agent(name="clerk", model=Cut([])), book).run("Go")
    assert book.usage.total().output_tokens == 99


async def test_a_runner_outside_a_run_is_left_alone(world, book):
    agent = Agent(name="clerk", model=world.model("clerk", "Done"))
    await durable(agent, book, budget=Budget(model_calls=1)).run("Go")
    assert (await Runner.run(agent, "Go")).final_output == "Done"
    assert book.usage.total().model_calls == 1


async def test_an_effect_whose_run_is_cancelled_still_gets_its_agents_reply(world, book):
    judge = Agent(name="judge", model=world.model("judge", "Fine"))
    has_begun, is_cancelled, has_ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @book.effect
    async def pay() -> None:
        has_begun.set()
        await is_cancelled.wait()
        try:
            world.note((await Runner.run(judge, "Is it fine?")).final_output)
        finally:
            has_ended.set()

    agent = Agent(name="a", model=world.model("a", [("pay", {})]), tools=[function_tool(pay)])
    running = asyncio.create_task(durable(agent, book).run("Go", run_id="r1"))
    await has_begun.wait()
    await book.runs.cancel.aio("r1")
    is_cancelled.set()
    await asyncio.gather(running, has_ended.wait())
    assert world.events[-1] == "Fine"
