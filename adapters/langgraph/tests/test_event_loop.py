"""Async code that uses the adapter never waits for the database on the event loop's thread."""

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.types import interrupt
from loop_watch import blocking_calls

from outlive import EffectPolicy
from outlive_langgraph import OutliveMiddleware, OutliveSaver, OutliveStore, durable, memory_tools

CALLS = [("refund", {"order": "17"}), ("mail", {}), ("store_memory", {"text": "Likes tea"})]
MAIL = {"mail": EffectPolicy("mail")}


async def mail() -> str:
    """Send a mail."""
    return "sent"


async def test_a_durable_turn_with_effects_and_interrupts(world):
    async def ask() -> str:
        """Ask the user."""
        return interrupt("Sure?")

    review = HumanInTheLoopMiddleware({"refund": True})
    tools = [world.refund(), mail, ask, *memory_tools]
    graph = create_agent(world.model(CALLS, [("ask", {})]), tools, middleware=[review])
    agent, waits = durable(graph, world.ledger, name="app", effects=MAIL), world.ledger.waits

    with blocking_calls() as seen:
        run = await agent.run("go", user="ann", run_id="r")
        await waits.approve.aio(run.waits[0], by="ann")
        await waits.answer.aio((await agent.resume("r")).waits[0], "yes", by="ann")
        texts = [(await agent.resume("r")).text for _ in range(2)]

    assert (seen, texts) == (set(), ["Told: yes"] * 2)
    assert len(await world.ledger.effects.list.aio(state="completed")) == 2


async def test_the_saver_the_store_and_the_middleware(world):
    saver, store = OutliveSaver(world.ledger), OutliveStore(world.ledger)
    tools = [world.refund(intent="refund:{order}"), mail, *memory_tools(world.ledger)]
    guard = OutliveMiddleware(world.ledger, effects=MAIL)
    graph = create_agent(world.model(CALLS), tools, middleware=[guard], checkpointer=saver)
    config = {"configurable": {"thread_id": "t", "user_id": "ann"}}

    with blocking_calls() as seen:
        await graph.ainvoke({"messages": ["go"]}, config)
        assert [state async for state in graph.aget_state_history(config)]
        await saver.acopy_thread("t", "u")
        await saver.aprune(["u"])
        await saver.adelete_for_runs(["r"])
        await saver.adelete_thread("u")
        await store.aput(("notes",), "k", {"text": "Milk"})
        assert await store.aget(("notes",), "k")
        assert await store.asearch(("memories", "ann"), query="tea")
        assert len(await store.alist_namespaces()) == 2
        await store.adelete(("notes",), "k")

    assert seen == set()
    assert len(await world.ledger.effects.list.aio(state="completed")) == 2
