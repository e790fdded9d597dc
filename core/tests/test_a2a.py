"""The A2A task store: through the SDK's own server and client, and beside its in-memory store."""

import contextlib
import os
import random
import signal
import socket
import warnings

import pytest
import uvicorn
from a2a.auth.user import User
from a2a.client import create_client
from a2a.helpers import get_artifact_text, new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import a2a_pb2 as pb
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError
from a2a.utils.task import ListTasksCursor, encode_list_tasks_cursor
from starlette.applications import Starlette

from outlive import Ledger, generate_key
from outlive.a2a import OutliveTaskStore

State = pb.TaskState


class Named(User):
    def __init__(self, name):
        self.name = name

    is_authenticated = True
    user_name = property(lambda self: self.name)


ANN, BOB = (ServerCallContext(user=Named(name)) for name in ("ann", "bob"))


class Tailor(AgentExecutor):
    """Asks one question, and finishes on the answer."""

    async def execute(self, context, queue):
        updater = TaskUpdater(queue, context.task_id, context.context_id)
        if context.current_task is None:
            await queue.enqueue_event(new_task_from_user_message(context.message))
            await updater.requires_input(updater.new_agent_message([pb.Part(text="Which size?")]))
        else:
            order = context.current_task.history[0].parts[0].text
            await updater.add_artifact([pb.Part(text=f"{order}, {context.get_user_input()}")])
            await updater.complete()

    async def cancel(self, context, queue):
        raise NotImplementedError


@contextlib.asynccontextmanager
async def served(make_store):
    """A client of a server in another process, which is killed at the end."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        interface = pb.AgentInterface(
            url=address, protocol_binding="JSONRPC", protocol_version="1.0"
        )
        card = pb.AgentCard(name="tailor", supported_interfaces=[interface])
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            try:
                handler = DefaultRequestHandler(Tailor(), make_store(), card)
                app = Starlette(routes=create_jsonrpc_routes(handler, "/"))
                uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none")).run([listener])
            finally:
                os._exit(1)
    try:
        async with await create_client(card) as client:
            yield client
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


async def send(client, text, **ids):
    message = new_text_message(text, role=pb.Role.ROLE_USER, **ids)
    replies = [r async for r in client.send_message(pb.SendMessageRequest(message=message))]
    return replies[-1].task


async def test_a_caller_finds_and_continues_its_task_after_the_server_was_killed(url):
    async with served(lambda: OutliveTaskStore(Ledger(url))) as client:
        asked = await send(client, "A coat")
        assert asked.status.state == State.TASK_STATE_INPUT_REQUIRED
    async with served(lambda: OutliveTaskStore(Ledger(url))) as client:
        assert await client.get_task(pb.GetTaskRequest(id=asked.id)) == asked
        await send(client, "size M", task_id=asked.id, context_id=asked.context_id)
    async with served(lambda: OutliveTaskStore(Ledger(url))) as client:
        (done,) = (await client.list_tasks(pb.ListTasksRequest(include_artifacts=True))).tasks
        assert (done.id, done.status.state) == (asked.id, State.TASK_STATE_COMPLETED)
        assert get_artifact_text(done.artifacts[0]) == "A coat, size M"


async def test_the_sdks_default_store_loses_the_task():
    async with served(InMemoryTaskStore) as client:
        asked = await send(client, "A coat")
    async with served(InMemoryTaskStore) as client:
        with pytest.raises(TaskNotFoundError):
            await client.get_task(pb.GetTaskRequest(id=asked.id))


async def test_it_answers_as_the_sdks_own_store_does(ledger):
    stores, dice = (OutliveTaskStore(ledger), InMemoryTaskStore()), random.Random(7)
    states = [State.TASK_STATE_WORKING, State.TASK_STATE_COMPLETED]
    times = [None, -(10**18), 0, 1, 10**9, 10**9 + 1, 253402300799 * 10**9]

    async def both(method, *args):
        ours, theirs = [await getattr(store, method)(*args) for store in stores]
        assert ours == theirs, (method, args)
        return ours

    for _ in range(60):
        task = pb.Task(id=dice.choice("aBcDéf1_ Zz"), context_id=dice.choice(["x", "y\0"]))
        task.status.state, caller = dice.choice(states), dice.choice([ANN, ANN, BOB])
        task.history.add().parts.add(raw=dice.randbytes(8))
        if (time := dice.choice(times)) is not None:
            task.status.timestamp.FromNanoseconds(time)
        await (
            both("save", task, caller) if dice.random() < 0.85 else both("delete", task.id, caller)
        )
        await both("get", task.id, ANN)
        request = pb.ListTasksRequest(
            page_size=dice.choice([0, 2, 3]),
            context_id=dice.choice(["", "", "y\0"]),
            status=dice.choice([0, 0, *states]),
        )
        if dice.random() < 0.3:
            request.status_timestamp_after.FromNanoseconds(dice.choice(times[1:]))
        while token := (await both("list", request, caller)).next_page_token:
            request.page_token = token


async def test_tenants_and_agents_do_not_see_each_others_tasks(sqlite_ledger):
    await OutliveTaskStore(sqlite_ledger).save(pb.Task(id="t"), ANN)
    for other in (
        OutliveTaskStore(sqlite_ledger.scoped("acme")),
        OutliveTaskStore(sqlite_ledger, agent="billing"),
    ):
        assert await other.get("t", ANN) is None
        assert (await other.list(pb.ListTasksRequest(), ANN)).total_size == 0


async def test_a_bad_id_or_page_token_is_the_protocols_own_error(ledger):
    store = OutliveTaskStore(ledger)
    assert await store.get("\0", ANN) is None
    with pytest.raises(InvalidParamsError):
        await store.save(pb.Task(id="\0"), ANN)
    cursors = [ListTasksCursor(10**40, "t"), ListTasksCursor(0, "\0")]
    for token in ["nonsense", *map(encode_list_tasks_cursor, cursors)]:
        with pytest.raises(InvalidParamsError):
            await store.list(pb.ListTasksRequest(page_token=token), ANN)


async def test_erasure_removes_a_users_tasks_and_pruning_those_that_ended(ledger, age):
    store = OutliveTaskStore(ledger)
    for caller in (ANN, BOB):
        for id, state in (("open", State.TASK_STATE_WORKING), ("ended", State.TASK_STATE_FAILED)):
            await store.save(pb.Task(id=id, status=pb.TaskStatus(state=state)), caller)
    age(120)
    await ledger.erase.aio(user="ann")
    await ledger.prune.aio(older_than=60)
    left = [(await store.list(pb.ListTasksRequest(), caller)).tasks for caller in (ANN, BOB)]
    assert [[task.id for task in tasks] for tasks in left] == [[], ["open"]]


async def test_an_encrypted_ledger_holds_no_message_of_a_task(tmp_path):
    task = pb.Task(id="t", history=[new_text_message("a very private order")])
    async with Ledger(tmp_path / "outlive.db", keys=generate_key(), encrypt=True) as ledger:
        await OutliveTaskStore(ledger).save(task, ANN)
        assert (await OutliveTaskStore(ledger).list(pb.ListTasksRequest(), ANN)).tasks == [task]
    assert b"very private" not in (tmp_path / "outlive.db").read_bytes()
