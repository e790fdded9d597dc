"""LangGraph's savers, under a chat whose state is a plain `add_messages` list.

The stock ones are `AsyncSqliteSaver`, and `AsyncPostgresSaver` on one connection and on a pool. All
run with `durability="sync"`. `OutliveSaver` keeps the decoded messages of a thread that it has read
twice, so its load is given warm and also cold, from a new saver.

The 32 chats have five turns each, so there is no history to save work on. On PostgreSQL a turn's
five transactions do not share a commit.
"""

import asyncio
from typing import Any

from bare import Bare
from harness import BARE, IN_MEMORY, OUTLIVE, Bench, Clock, check, each, new_name, text
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

from outlive_langgraph import OutliveSaver

TURNS = 100
COMMITS = 5  # in a turn: three checkpoints, and the writes of two tasks
LONG: Any = {"configurable": {"thread_id": "long"}}


def chatbot(saver: BaseCheckpointSaver[Any] | None = None) -> Any:
    async def model(state: MessagesState) -> dict[str, Any]:
        return {"messages": [AIMessage(text())]}

    builder = StateGraph(MessagesState).add_node(model).add_edge(START, "model")
    return builder.compile(checkpointer=saver)


async def chat(graph: Any, thread: str, turns: int) -> None:
    config = {"configurable": {"thread_id": thread}}
    for _ in range(turns):
        state = await graph.ainvoke({"messages": [HumanMessage(text())]}, config, durability="sync")
    check(len(state["messages"]) == 2 * turns, "every message")


async def long_chat(graph: Any, clock: Clock) -> None:
    with clock(TURNS):
        await chat(graph, new_name(), TURNS)


async def many_chats(graph: Any, clock: Clock) -> None:
    with clock(32 * 5):
        await asyncio.gather(*(chat(graph, new_name(), 5) for _ in range(32)))


async def load(savers: Any, clock: Clock) -> None:
    ready = [savers() for _ in range(20)]
    with clock(len(ready)):
        for saver in ready:
            head = await saver.aget_tuple(LONG)
    check(len(head.checkpoint["channel_values"]["messages"]) == 2 * TURNS, "every message")


async def stock_savers(bench: Bench) -> dict[str, tuple[Any, str]]:
    """Each with its database."""
    enter, found = bench.enter_async_context, {}
    if bench.on_sqlite:
        path = bench.empty()
        found["AsyncSqliteSaver"] = await enter(AsyncSqliteSaver.from_conn_string(path)), path
    else:
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
        from psycopg_pool import AsyncConnectionPool

        url = bench.empty()
        found["AsyncPostgresSaver"] = await enter(AsyncPostgresSaver.from_conn_string(url)), url
        url = bench.empty()
        pool = AsyncConnectionPool(url, min_size=8, kwargs={"autocommit": True}, open=False)
        found["AsyncPostgresSaver on a pool"] = AsyncPostgresSaver(await enter(pool)), url
    for saver, _ in found.values():
        await saver.setup()
    return found


async def measure(bench: Bench) -> None:
    database = bench.empty()
    ledger = bench.ledger(database)
    savers = {OUTLIVE: (OutliveSaver(ledger), database), **await stock_savers(bench)}
    graphs = {name: chatbot(saver) for name, (saver, _) in savers.items()}
    sizes = {}
    for name, (_, database) in savers.items():
        grown = bench.meter(database)
        await chat(graphs[name], "long", TURNS)
        sizes[name] = grown()
    if bench.wants(row := "bytes stored"):
        ratio = min(size for name, size in sizes.items() if name != OUTLIVE) / sizes[OUTLIVE]
        listed = "; ".join(f"{name} {size / 1e6:.2f} MB" for name, size in sizes.items())
        bench.say(row, f"{ratio:.1f}x fewer\n      {listed}")

    bare = Bare(bench)
    warm = {name: lambda saver=saver: saver for name, (saver, _) in savers.items()}
    cold = warm | {OUTLIVE: lambda: OutliveSaver(ledger)}
    ceiling = graphs | {IN_MEMORY: chatbot(InMemorySaver())}
    for row, contenders, floor in [
        ("load the head, warm", each(load, warm), bare.load(2 * TURNS)),
        ("load the head, cold", each(load, cold), bare.load(2 * TURNS)),
        ("a turn of a 100-turn chat", each(long_chat, graphs), bare.commits(COMMITS)),
        ("32 threads at once", each(many_chats, ceiling), bare.grouped(32, COMMITS)),
    ]:
        await bench.compare(row, contenders | {BARE: floor})
