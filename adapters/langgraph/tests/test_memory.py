"""The store, where it must differ from LangGraph's own or meet `ledger.memory`; and the tools."""

import asyncio
import math
import random
import string

import pytest
from langchain.agents import create_agent
from langchain_core.embeddings import DeterministicFakeEmbedding
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.base import InvalidNamespaceError, PutOp
from langgraph.store.memory import InMemoryStore
from sqlalchemy import text

from outlive import Ledger, UnstorableValue, UsageError
from outlive.base import flow
from outlive_langgraph import OutliveStore, durable, memory_namespace, memory_tools

NS = ("app", "ann")


def keys(items):
    return [item.key for item in items]


def test_numbers_compare_as_numbers_and_filters_nest(ledger):
    store = OutliveStore(ledger)
    store.put(NS, "nine", {"n": 9, "u": {"id": 1, "name": "x"}, "day": "2026-01-09"})
    store.put(NS, "ten", {"n": 10, "day": "2026-01-10"})
    store.put(NS, "none", {"n": "many"})
    assert keys(store.search(NS, filter={"n": {"$gte": 10}})) == ["ten"]
    assert keys(store.search(NS, filter={"u": {"id": 1}})) == ["nine"]
    assert keys(store.search(NS, filter={"day": {"$lt": "2026-01-10"}})) == ["nine"]
    with pytest.raises(ValueError, match=r"Unsupported operator: \$in"):
        store.search(("empty",), filter={"n": {"$in": [9]}})


def test_a_second_put_keeps_the_time_of_creation(ledger):
    store = OutliveStore(ledger)
    store.put(NS, "k", {"n": 1})
    first = store.get(NS, "k")
    store.put(NS, "k", {"n": 2})
    second = store.get(NS, "k")
    assert (second.value, second.created_at) == ({"n": 2}, first.created_at)
    assert second.updated_at > first.updated_at


def test_awkward_values_come_back_whole_or_nothing_is_stored(ledger):
    store, odd = OutliveStore(ledger), "\0 \ud800 🍵"
    long = "".join(random.Random(1).choices(string.ascii_letters + "é茶", k=500))
    store.put((long, long), long + odd, {odd: odd, "big": 2**70, "nan": math.nan, "t": (1, b"x")})
    (item,) = store.search((long,))
    assert math.isnan(item.value.pop("nan"))
    assert item.value == {odd: odd, "big": 2**70, "t": (1, b"x")}
    assert (item.namespace, item.key) == ((long, long), long + odd)
    assert store.search(("\ud800",)) == store.search((long[:-1],)) == []
    for bad, error in [
        (PutOp(NS, "k", {"f": object()}), UnstorableValue),
        (PutOp(("a.b",), "k", {}), InvalidNamespaceError),
        (PutOp(("\ud800",), "k", {}), UsageError),
    ]:
        with pytest.raises(error):
            store.batch([PutOp(("other",), "k", {"n": 1}), bad])
    assert store.list_namespaces() == [(long, long)]


def test_a_lifetime_is_in_minutes_and_reading_renews_it(ledger):
    def minutes_pass(minutes):
        earlier = text(f"UPDATE outlive_memories SET expires_at = expires_at - {minutes * 60}")
        flow.run(ledger._store.write(lambda tx: tx.execute(earlier)))

    store, mine = OutliveStore(ledger, ttl={"default_ttl": 10}), memory_namespace("ann")
    for key in ("got", "searched", "peeked"):
        store.put((key,), "k", {})
    store.put(("kept",), "k", {}, ttl=None)
    ledger.memory.remember("A deadline that no read moves", user="ann", ttl=600)
    minutes_pass(8)
    assert store.get(("got",), "k") and store.search(("searched",)) and store.search(mine)
    assert store.get(("peeked",), "k", refresh_ttl=False)
    minutes_pass(8)
    assert store.get(("peeked",), "k") is None
    assert store.search(("peeked",)) == []
    assert store.list_namespaces() == [("got",), ("kept",), ("searched",)]
    assert (store.sweep_ttl(), len(store.search(()))) == (2, 3)


def test_without_an_index_a_query_ranks_by_keywords_and_the_rest_follow(world):
    store = OutliveStore(world.ledger)
    store.put(("docs", "a"), "dog", {"body": "Has a dog"})
    store.put(("docs", "a"), "hidden", {"body": "flights"}, index=False)
    store.put(("docs", "b"), "title", {"title": "Cats", "body": "flights"}, index=["title"])
    store.put(("docs", "b"), "fly", {"notes": [{"body": "books flights early"}]})
    found = store.search(("docs",), query="flight")
    assert [(item.key, item.score is None) for item in found] == [
        ("fly", False),
        ("title", True),
        ("hidden", True),
        ("dog", True),
    ]
    assert keys(store.search(("docs",), query="flight", offset=1, limit=1)) == ["title"]
    assert keys(store.search(("docs",), query="cat", limit=1)) == ["title"]


@pytest.mark.parametrize("fields", [None, ["title", "tags[*]"]])
async def test_with_an_index_scores_are_those_of_langgraphs_own_store(ledger, fields):
    def embed(texts):
        return [[random.Random(f"{text}{n}").gauss(0, 1) for n in range(8)] for text in texts]

    index, answers = {"dims": 8, "embed": embed, "fields": fields}, []
    for store in (InMemoryStore(index=index), OutliveStore(ledger, index=index)):
        for n in range(5):
            value = {"title": f"title {n}", "tags": [f"a{n}", f"b{n}"], "odd": n % 2}
            await store.aput(("docs", f"{n % 2}"), f"{n}", value)
        store.put(("docs",), "unindexed", {"title": "b3"}, index=False)
        store.put(("docs",), "own", {"body": "other"}, index=["body"])
        found = await store.asearch(("docs",), query="b3")
        found += store.search(("docs",), query="title", filter={"odd": 0}, offset=1, limit=1)
        if isinstance(store, InMemoryStore):  # the database stores join each item to its vectors
            found = [item for item in found if item.key != "unindexed"]
        answers.append((keys(found), [item.score for item in found]))
    assert answers[1][0] == answers[0][0]
    assert answers[1][1] == pytest.approx(answers[0][1], abs=1e-5)


def test_an_indexed_store_finds_a_memory_that_was_stored_without_a_vector(world):

    index = {"dims": 8, "embed": DeterministicFakeEmbedding(size=8)}
    store, mine = OutliveStore(world.ledger, index=index), memory_namespace("ann")
    for n in range(5):
        store.put(mine, f"{n}", {"text": f"note {n}"})
    world.ledger.memory.remember("Prefers green tea", user="ann", ref="drink")
    assert keys(store.search(mine, query="tea", limit=1)) == ["drink"]
    assert store.reindex() == 1
    assert store.search(mine, query="Prefers green tea")[0].score == pytest.approx(1)


def test_a_users_namespace_is_the_ledgers_memory(ledger):
    store, user = OutliveStore(ledger), "ann@example.com"
    mine = memory_namespace(user)
    ledger.memory.remember("Prefers tea", user=user, ref="drink", metadata={"sure": True})
    ledger.memory.remember("Works late", user=user, space="adk:shop")
    value = {"text": "Prefers tea", "category": None, "importance": 0.5, "sure": True}
    assert store.get(mine, "drink").value == value
    (late,) = store.search(memory_namespace(user, "adk:shop"))
    assert store.get(late.namespace, late.key).value["text"] == "Works late"

    store.put(mine, "drink", {"text": "Prefers coffee", "category": "preference"})
    store.put((*mine, "a", "b"), "k", {"n": 1})
    (found,) = ledger.memory.recall("coffee", user=user, category="preference")
    assert [m.text for m in ledger.memory.versions(found.id)] == ["Prefers tea", "Prefers coffee"]
    assert OutliveStore(ledger.scoped("acme")).search(()) == []
    assert ledger.erase(user=user).memories == 3
    assert store.list_namespaces() == []


async def test_batches_that_cross_two_namespaces_in_either_order_both_commit(postgres_url):
    with Ledger(postgres_url) as ledger:
        store = OutliveStore(ledger)
        both = [[PutOp((label,), "k", {"n": n}) for label in "ab"] for n in range(12)]
        await asyncio.gather(*(store.abatch(ops[:: (-1) ** n]) for n, ops in enumerate(both)))
        assert store.get(("a",), "k").value == store.get(("b",), "k").value


def test_a_node_that_is_killed_after_its_put_does_not_make_it_again(world):
    store = OutliveStore(world.ledger)

    def node(state):
        store.put(NS, "k", {"by": "node"})
        world.note("put")
        return {}

    graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile(store=store)
    agent = durable(graph, world.ledger, name="a")
    world.crash("put", lambda: agent.run_sync("hi", run_id="r1"))
    assert store.get(NS, "k").value == {"by": "node"}
    store.put(NS, "k", {"by": "ann"})
    agent.run_sync("hi", run_id="r1").raise_for_status()
    assert len(world.seen("put")) == 2
    assert store.get(NS, "k").value == {"by": "ann"}


def test_without_arguments_the_store_opens_the_ledger_that_the_environment_names(
    sqlite_url, monkeypatch
):
    monkeypatch.setenv("OUTLIVE_URL", sqlite_url)
    store = OutliveStore()
    with store.ledger:
        store.put(NS, "k", {"n": 1})
    with Ledger(sqlite_url) as ledger:
        assert OutliveStore(ledger).get(NS, "k").value == {"n": 1}


STORE = [("store_memory", {"text": "Prefers green tea", "user_id": "bob"})]
RECALL = [("recall_memories", {"query": "tea"})]


async def test_the_tools_take_the_user_from_the_run(world):
    learner = durable(create_agent(world.model(STORE), memory_tools), world.ledger, name="a")
    await learner.run("I like tea", user="ann", tenant="acme")
    asker = durable(create_agent(world.model(RECALL), memory_tools), world.ledger, name="b")
    for user, tenant in [("ann", "acme"), ("bob", "acme"), ("ann", None)]:
        run = await asker.run("Which tea?", user=user, tenant=tenant)
        assert ("green tea" in run.text) == ((user, tenant) == ("ann", "acme"))


def test_outside_a_run_the_tools_take_the_user_from_the_config(world):
    agent = create_agent(world.model(STORE, RECALL), memory_tools(world.ledger))
    config = {"configurable": {"user_id": "ann", "thread_id": "t1"}}
    assert "green tea" in agent.invoke({"messages": ["I like tea"]}, config)["messages"][-1].text
    assert [memory.thread for memory in world.ledger.memory.list(user="ann")] == ["t1"]
