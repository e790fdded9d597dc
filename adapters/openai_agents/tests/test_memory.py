"""The memory tools, in a durable run and under the SDK's own runner."""

from types import SimpleNamespace

import pytest
from agents import Agent, Runner

from outlive import Ledger, UsageError
from outlive_openai_agents import durable, memory_tools

STORE = [("store_memory", {"text": "Prefers green tea", "category": "preference", "ref": ""})]
RECALL = [("recall_memories", {"query": "tea"})]


def agent(world, tools, *steps):
    return Agent("a", model=world.model("a", *steps, "ok"), tools=tools)


def test_the_model_is_not_asked_whose_memory_it_is():
    parameters = {tool.name: set(tool.params_json_schema["properties"]) for tool in memory_tools}
    assert parameters == {"store_memory": {"text", "category", "ref"}, "recall_memories": {"query"}}


async def test_in_a_run_the_user_is_the_runs_whatever_the_context_says(world, book):
    def context(run):
        return {"context": {"user_id": "bob"}}

    learner = durable(agent(world, memory_tools, STORE, STORE), book, options=context)
    await learner.run("I like tea", user="ann", tenant="acme", thread="t1")
    (stored,) = book.scoped("acme").memory.list(user="ann")
    assert (stored.text, stored.category, stored.thread) == (
        "Prefers green tea",
        "preference",
        "t1",
    )

    asker = durable(agent(world, memory_tools, RECALL), book, name="b", options=context)
    for user, tenant in [("ann", "acme"), ("bob", "acme"), ("ann", None)]:
        await asker.run("Which tea?", user=user, tenant=tenant)
        assert ("green tea" in world.heard()[0]) == ((user, tenant) == ("ann", "acme"))
    with pytest.raises(Exception, match="know the user"):
        await asker.run("Which tea?", tenant="acme")


async def test_in_a_run_the_tools_use_the_ledgers_embedder(world):
    def embed(texts):
        return [["tea" in text or "matcha" in text, 0.1] for text in texts]

    with Ledger(world.url, embed=embed) as ledger:
        ledger.memory.remember_many(["Drinks matcha", "Has a dog"], user="ann")
        await durable(agent(world, memory_tools(limit=1), RECALL), ledger).run("?", user="ann")
    assert world.heard()[0].startswith("- Drinks matcha")
    assert "dog" not in world.heard()[0]


@pytest.mark.parametrize(
    ("context", "options"),
    [
        ({"user_id": "ann"}, {}),
        (SimpleNamespace(user_id="ann"), {}),
        (SimpleNamespace(login="ann"), {"user": lambda context: context.login}),
    ],
)
async def test_outside_a_run_the_user_comes_from_the_context(world, book, context, options):
    tools = memory_tools(book, space="shop", **options)
    await Runner.run(agent(world, tools, STORE, RECALL), "I like tea", context=context)
    assert "green tea" in world.heard()[1]
    assert len(book.memory.list(user="ann", space="shop")) == 1


async def test_without_a_user_or_a_ledger_the_tools_say_what_is_missing(world, book):
    for tools, missing in [(memory_tools(book), "know the user"), (memory_tools, "need a ledger")]:
        with pytest.raises(Exception, match=missing):
            await Runner.run(agent(world, tools, STORE), "I like tea")


def test_what_is_no_tool_is_refused_with_the_way_out(book):
    def refund():
        pass

    with pytest.raises(UsageError, match=r"function_tool\(refund\)"):
        durable(Agent("clerk", tools=[refund]), book)
    with pytest.raises(UsageError, match=r"\*memory_tools"):
        durable(Agent("clerk", tools=[memory_tools]), book)
