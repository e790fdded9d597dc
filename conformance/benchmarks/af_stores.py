"""Agent Framework's history providers and checkpoint storage.

Its file stores never sync, and are the only checkpoint storage that needs no cloud account. So
each row is against the fastest of all, and then against the fastest that syncs, if there is one.

`RedisHistoryProvider` syncs here, because its server has `appendfsync always`.
`VectorStoreHistoryProvider` is measured beside PostgreSQL only. Redis syncs the appends of 32
sessions together, while on PostgreSQL each has a transaction of its own.
"""

import asyncio
import logging
import shutil
import tempfile
import warnings
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Never

import agent_framework as af
import redis_server
from agent_framework_postgres import PostgresStore
from agent_framework_redis import RedisHistoryProvider
from bare import Bare
from harness import BARE, OUTLIVE, Bench, Clock, Contender, check, each, new_name, text

from outlive_agent_framework import OutliveCheckpointStorage, OutliveHistoryProvider

NO_SYNC = " (never syncs)"
STEPS = 40

Storages = Callable[[str], af.CheckpointStorage]
"""Gives the storage of a thread. For the stock storage that is a folder of its own."""


def messages(count: int) -> list[af.Message]:
    return [af.Message("assistant" if n % 2 else "user", [text()]) for n in range(count)]


def plain_turn() -> list[af.Message]:
    return messages(2)


def tool_turn() -> list[af.Message]:
    id, (asked, reply) = new_name(), messages(2)
    call = af.Content.from_function_call(id, "refund", arguments='{"order": "17"}')
    result = af.Content.from_function_result(id, result=text())
    return [asked, af.Message("assistant", [call]), af.Message("tool", [result]), reply]


async def add(history: af.HistoryProvider, session: str, turns: list[list[af.Message]]) -> None:
    for turn in turns:  # an agent stores a turn's messages together
        await history.save_messages(session, turn)


async def append(
    turn: Callable[[], list[af.Message]],
    history: af.HistoryProvider,
    clock: Clock,
    *,
    at_once: int = 1,
    before: int = 0,
    turns: int = 10,
) -> None:
    work = {new_name(): [turn() for _ in range(turns)] for _ in range(at_once)}
    for session in work:
        await history.save_messages(session, messages(before))
    with clock(at_once * turns):
        await asyncio.gather(*(add(history, *one) for one in work.items()))
    count = before + sum(map(len, work[session]))
    check(len(await history.get_messages(session)) == count, "every message")


async def load(count: int, history: af.HistoryProvider, clock: Clock) -> None:
    repeats = 50 if count < 100 else 5
    with clock(repeats):
        for _ in range(repeats):
            found = await history.get_messages(f"of-{count}")
    check(len(found) == count, "every message")


def folder(bench: Bench) -> str:
    return bench.enter_context(tempfile.TemporaryDirectory())


async def stock_histories(bench: Bench) -> dict[str, af.HistoryProvider]:
    found: dict[str, af.HistoryProvider] = {
        f"FileHistoryProvider, {format}{NO_SYNC}": af.FileHistoryProvider(
            folder(bench), serialization_format=format
        )
        for format in ("json", "msgpack")
    }
    if not bench.on_sqlite:  # the one embedded vector store, DuckDB, refuses the history's indexes
        store = await bench.enter_async_context(PostgresStore(connection_string=bench.empty()))
        vectors = af.VectorStoreHistoryProvider(store, application_id="bench")
        found["VectorStoreHistoryProvider on PostgresStore (syncs)"] = vectors
    if program := shutil.which("redis-server"):
        url = await bench.enter_async_context(redis_server.running(program))
        redis = RedisHistoryProvider(redis_url=url, application_id="bench")
        bench.push_async_callback(redis.aclose)
        found["RedisHistoryProvider (syncs, with appendfsync always)"] = redis
    else:
        print("  RedisHistoryProvider is left out: install redis-server.")
    return found


class Speaker(af.Executor):
    """Adds a message to the conversation in the workflow's state, and hands it to itself."""

    @af.handler
    async def speak(self, said: af.Message, ctx: af.WorkflowContext[af.Message, Never]) -> None:
        conversation = [*ctx.get_state("conversation", []), said]
        ctx.set_state("conversation", conversation)
        if len(conversation) < STEPS:
            await ctx.send_message(af.Message("assistant", [text()]))


async def checkpoints_of_a_run() -> list[af.WorkflowCheckpoint]:
    """Those of a real workflow, which grow by a message with each superstep."""
    storage, speaker = af.InMemoryCheckpointStorage(), Speaker("speaker")
    builder = af.WorkflowBuilder(name="chat", start_executor=speaker, checkpoint_storage=storage)
    await builder.add_edge(speaker, speaker).build().run(af.Message("user", [text()]))
    return await storage.list_checkpoints(workflow_name="chat")


def is_last(checkpoint: af.WorkflowCheckpoint | None) -> bool:
    return checkpoint is not None and len(checkpoint.state["conversation"]) == STEPS


async def save(storages: Storages, clock: Clock) -> None:
    storage, made = storages(new_name()), await checkpoints_of_a_run()
    with clock(len(made)):
        for checkpoint in made:
            await storage.save(checkpoint)
    check(is_last(await storage.load(made[-1].checkpoint_id)), "the whole conversation")


async def read(
    how: Callable[[Any], Awaitable[Any]],
    holds: Callable[[Any], bool],
    repeats: int,
    storages: Storages,
    clock: Clock,
) -> None:
    ready = [storages("long") for _ in range(repeats)]
    with clock(repeats):
        for storage in ready:
            found = await how(storage)
    check(holds(found), "what was saved")


async def compare(bench: Bench, row: str, contenders: Mapping[str, Contender]) -> None:
    if not bench.wants(row):
        return
    found = await bench.race(contenders)
    bench.report(row, found)
    syncing = {name: seconds for name, seconds in found.items() if NO_SYNC not in name}
    if peers := syncing.keys() - {OUTLIVE, BARE}:
        ratio = min(found[name] for name in peers) / found[OUTLIVE]
        print(f"      against those that sync: {ratio:.2f}x")


async def measure(bench: Bench) -> None:
    warnings.filterwarnings("ignore", module="agent_framework|af_stores")  # "experimental"
    logging.getLogger("agent_framework").setLevel(logging.ERROR)  # it warns of the workflow's loop
    ledger, bare = bench.ledger(), Bare(bench)
    histories = {OUTLIVE: OutliveHistoryProvider(ledger), **await stock_histories(bench)}
    for history in histories.values():
        for count in (20, 300):
            await history.save_messages(f"of-{count}", messages(count))
    crowd = partial(append, plain_turn, at_once=32, turns=2)
    for row, work, floor in [
        ("load 20 messages", partial(load, 20), bare.load(20)),
        ("load 300 messages", partial(load, 300), bare.load(300)),
        ("append a turn of a 10-turn chat", partial(append, plain_turn), bare.commits()),
        ("append a turn with a tool call", partial(append, tool_turn), bare.commits()),
        (
            "append a turn after 100 messages",
            partial(append, plain_turn, before=100),
            bare.commits(),
        ),
        ("32 sessions appending at once", crowd, bare.grouped(32)),
    ]:
        await compare(bench, f"history: {row}", each(work, histories) | {BARE: floor})

    root = folder(bench)
    storages: dict[str, Storages] = {
        OUTLIVE: lambda thread: OutliveCheckpointStorage(ledger, thread=thread),
        f"FileCheckpointStorage{NO_SYNC}": lambda name: af.FileCheckpointStorage(f"{root}/{name}"),
    }
    made = await checkpoints_of_a_run()
    for storage in (one("long") for one in storages.values()):
        for checkpoint in made:
            await storage.save(checkpoint)
    await compare(bench, "checkpoints: save", each(save, storages) | {BARE: bare.commits()})

    def are_all(found: list[Any]) -> bool:
        return len(found) == len(made)

    for row, how, holds, repeats in [
        ("load the last by its id", lambda s: s.load(made[-1].checkpoint_id), is_last, 20),
        ("load the latest", lambda s: s.get_latest(workflow_name="chat"), is_last, 3),
        ("list them", lambda s: s.list_checkpoints(workflow_name="chat"), are_all, 2),
        ("list their ids", lambda s: s.list_checkpoint_ids(workflow_name="chat"), are_all, 3),
    ]:
        work = partial(read, how, holds, repeats)
        await compare(bench, f"checkpoints: {row}", each(work, storages))
