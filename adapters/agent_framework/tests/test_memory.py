import pytest
from agent_framework import Agent, AgentSession

from outlive import UsageError
from outlive_agent_framework import OutliveMemoryProvider, durable, memory_tools


def session(thread, user):
    made = AgentSession(session_id=thread)
    made.state["user_id"] = user
    return made


async def test_the_provider_shows_a_user_what_was_said_before_and_nobody_else(ledger, world):
    agent = Agent(world.model("m", "Noted."), context_providers=[OutliveMemoryProvider(ledger)])
    await ledger.memory.remember.aio("Takes her tea without sugar.", user="ann")
    for _ in range(2):
        await agent.run("I like green tea.", session=session("monday", "ann"))
    assert [one.text for one in await ledger.memory.list.aio(user="ann")] == [
        "Takes her tea without sugar.",
        "I like green tea.",
        "Noted.",
    ]

    await agent.run("Which tea?", session=session("friday", "ann"))
    shown, asked = world.asked[-1]
    assert ("green tea" in shown.text, "without sugar" in shown.text) == (True, True)
    assert (shown.role, asked.text) == ("user", "Which tea?")
    await agent.run("Which tea?", session=session("friday", "bob"))
    assert len(world.asked[-1]) == 1
    with pytest.raises(UsageError, match="needs to know the user"):
        await agent.run("Which tea?")


async def test_the_tools_find_the_user_in_the_session_or_in_the_calls_arguments(book, world):
    store = [("store_memory", {"text": "Lives in Oslo."})]
    recall = [("recall_memories", {"query": "Oslo"})]
    agent = Agent(world.model("m", store, "Noted."), tools=memory_tools(book))
    await agent.run("I live in Oslo.", session=session("t", "ann"))
    [memory] = book.memory.list(user="ann")
    assert (memory.text, memory.thread) == ("Lives in Oslo.", "t")

    agent = Agent(world.model("m", recall, "There."), tools=memory_tools(book))
    for user, heard in ("ann", "Lives in Oslo."), ("bob", "Nothing is remembered"):
        await agent.run("Where?", function_invocation_kwargs={"user_id": user})
        assert heard in world.heard()[0]


async def test_a_continued_run_is_shown_the_memories_that_it_began_with(book, world, refund):
    def agent(ledger):
        model = world.model("m", [("refund", {"order": "A", "cents": 5})], "Done.")
        providers = [OutliveMemoryProvider(ledger, user="somebody else")]
        tools = [refund(ledger, {"approval": True})]
        return durable(Agent(model, name="a", tools=tools, context_providers=providers), ledger)

    book.memory.remember("Refunds go to her card.", user="ann")
    run = await agent(book).run("Refund A.", thread="t", user="ann")
    book.memory.remember("Refunds go to her bank.", user="ann")
    book.waits.approve(run.waits[0].id, by="bob")
    assert (await agent(book).resume(run.id)).text == "Done."
    first, second = (request[0].text for request in world.asked)
    assert (first, "her card" in first) == (second, True)
    assert [one.text for one in book.memory.list(user="ann")][2:] == ["Refund A.", "Done."]


async def test_a_pasted_document_does_not_fill_every_later_request(book, world):
    providers = [OutliveMemoryProvider(book, user="ann")]
    agent = Agent(world.model("m", "Noted."), context_providers=providers)
    await agent.run("The contract says this. " * 2000)
    await agent.run("Which contract?")
    assert 1000 < len(world.asked[-1][0].text) < 3000
