"""Async code that uses the adapter never waits for the database on the event loop's thread."""

from agents import Agent, Runner, function_tool
from loop_watch import blocking_calls

from outlive import EffectPolicy, generate_key
from outlive_openai_agents import OutliveSession, RunStateSerializer, durable, memory_tools

CALLS = [("refund", {"order": "17", "cents": 500}), ("store_memory", {"text": "Likes tea"})]


async def test_a_durable_turn_with_effects_and_an_approval(world, book, refund):
    @function_tool
    def mail() -> str:
        return "sent"

    tools = [refund(book, needs_approval=True), mail, *memory_tools]
    model = world.model("clerk", [*CALLS, ("mail", {})], "Done")
    agent = durable(
        Agent("clerk", model=model, tools=tools), book, effects={"mail": EffectPolicy()}
    )

    with blocking_calls() as seen:
        run = await agent.run("go", user="ann", run_id="r")
        await book.waits.approve.aio(run.waits[0], by="ann")
        texts = [(await agent.resume("r")).text for _ in range(2)]

    assert (seen, texts) == (set(), ["Done"] * 2)
    assert len(await book.effects.list.aio(state="completed")) == 2


async def test_the_session_and_the_serializer(world, book, refund):
    tools = [refund(book, {"intent": "refund:{order}"}, needs_approval=True), *memory_tools(book)]
    agent = Agent("clerk", model=world.model("clerk", CALLS, "Done"), tools=tools)
    session, tokens = OutliveSession("t", book), RunStateSerializer(book, keys=generate_key())

    with blocking_calls() as seen:
        paused = await Runner.run(agent, "go", session=session, context={"user_id": "ann"})
        token = tokens.dumps(paused.to_state(), session_id="t")
        assert await tokens.pending(token, session_id="t")
        state = await tokens.loads(agent, token, session_id="t")
        state.approve(*state.get_interruptions())
        assert (await Runner.run(agent, state, session=session)).final_output == "Done"
        assert await session.pop_item()
        await session.clear_session()

    assert seen == set()
    assert len(await book.effects.list.aio(state="completed")) == 1
