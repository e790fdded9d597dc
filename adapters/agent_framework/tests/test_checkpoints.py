import contextlib
import dataclasses
import json
import pickle
import random
import sqlite3
from decimal import Decimal
from typing import Never

import pytest
from agent_framework import (
    Agent,
    AgentExecutorResponse,
    Executor,
    FileCheckpointStorage,
    InMemoryCheckpointStorage,
    Message,
    WorkflowBuilder,
    WorkflowCheckpoint,
    WorkflowCheckpointException,
    WorkflowContext,
    handler,
    response_handler,
)

from outlive import UnstorableValue
from outlive_agent_framework import OutliveCheckpointStorage, json_pieces


def checkpoint(id, name="w", **fields):
    return WorkflowCheckpoint(name, "graph", id, **fields)


@pytest.mark.slow
async def test_it_answers_as_the_frameworks_storages_do(ledger, tmp_path):
    async def answer(storage, verb, id, name, made):
        try:
            if verb == "save":
                return await storage.save(made)
            if verb in ("load", "delete"):
                return await getattr(storage, verb)(id)
            found = await getattr(storage, verb)(workflow_name=name)
            return sorted(found, key=repr) if isinstance(found, list) else found
        except WorkflowCheckpointException as error:
            return str(error)

    storages = InMemoryCheckpointStorage(), FileCheckpointStorage(tmp_path / "files")
    ours, chance, stamps = OutliveCheckpointStorage(ledger), random.Random(1), {}
    verbs = ["save", "load", "delete", "get_latest", "list_checkpoints", "list_checkpoint_ids"]
    for turn in range(120):
        verb, id = chance.choice(["save", *verbs]), chance.choice("abcdef")
        name = "first" if id < "d" else "second"
        if verb == "delete":
            stamps.pop(id, None)
        elif verb == "save":
            stamps.setdefault(id, f"{2000 + turn}-01-01T00:00:00+00:00")
        state = {"turn": (turn, Decimal(turn)), "log": ["x" * 300] * turn}
        made = checkpoint(id, name, timestamp=stamps.get(id), state=state)
        answers = [await answer(one, verb, id, name, made) for one in (ours, *storages)]
        assert answers[0] == answers[1] == answers[2], (turn, verb)


async def test_the_latest_is_the_last_stored_whatever_the_clocks_said(book):
    storage, ids = OutliveCheckpointStorage(book), [f"c{n}" for n in range(120, 0, -1)]
    for n, id in enumerate(ids):
        await storage.save(checkpoint(id, timestamp=f"{2200 - n}-01-01T00:00:00+00:00"))
    assert (await storage.get_latest(workflow_name="w")).checkpoint_id == "c1"
    assert await storage.list_checkpoint_ids(workflow_name="w") == ids


async def test_nobody_else_loads_lists_deletes_or_overwrites_a_checkpoint(ledger):
    hers = OutliveCheckpointStorage(ledger, user="ann")
    await hers.save(checkpoint("c", state={"of": "ann"}))
    for other in (
        OutliveCheckpointStorage(ledger, user="bob"),
        OutliveCheckpointStorage(ledger),
        OutliveCheckpointStorage(ledger, user="ann", thread="another"),
        OutliveCheckpointStorage(ledger.scoped("acme"), user="ann"),
    ):
        with pytest.raises(WorkflowCheckpointException, match="No checkpoint"):
            await other.load("c")
        assert await other.get_latest(workflow_name="w") is None
        assert await other.list_checkpoints(workflow_name="w") == []
        assert not await other.delete("c")
        await other.save(checkpoint("c"))
        assert await other.delete("c")
        await other.clear()
    assert not await hers.delete("")
    assert (await hers.load("c")).state == {"of": "ann"}
    await ledger.erase.aio(user="ann")
    assert await hers.get_latest(workflow_name="w") is None


@dataclasses.dataclass
class Review:
    draft: Message
    cents: Decimal


class Reviewer(Executor):
    def __init__(self, world, keep=None):
        super().__init__("reviewer")
        self.world, self.keep = world, keep

    @handler
    async def ask(self, written: AgentExecutorResponse, ctx: WorkflowContext) -> None:
        ctx.set_state("kept", self.keep)
        await ctx.request_info(Review(written.agent_response.messages[-1], Decimal("1.50")), bool)

    @response_handler
    async def answered(self, review: Review, yes: bool, ctx: WorkflowContext[Never, str]) -> None:
        await ctx.yield_output(f"{review.draft.text} {review.cents!r} {yes}")


def reviewed(world, storage, keep=None):
    writer, reviewer = Agent(world.model("m", "Draft."), name="writer"), Reviewer(world, keep)
    builder = WorkflowBuilder(
        name="w", start_executor=writer, checkpoint_storage=storage, output_from=[reviewer]
    )
    return builder.add_edge(writer, reviewer).build()


async def test_a_workflow_paused_for_a_person_goes_on_in_another_process_without_pickle(
    world, url, monkeypatch
):
    async def pause(ledger):
        await reviewed(world, OutliveCheckpointStorage(ledger, user="ann")).run("Write.")
        world.note("paused")

    for name in "dumps", "loads", "Unpickler":
        monkeypatch.setattr(pickle, name, None)
    world.url = url
    world.killed("paused", pause)
    with world.ledger() as ledger:
        storage = OutliveCheckpointStorage(ledger, user="ann")
        latest = await storage.get_latest(workflow_name="w")
        [request] = latest.pending_request_info_events
        workflow = reviewed(world, storage)
        result = await workflow.run(checkpoint_id=latest.checkpoint_id, responses={request: True})
        storage.raise_if_unsaved()
    assert result.get_outputs() == ["Draft. Decimal('1.50') True"]
    assert world.events == ["m 0", "paused"]


async def test_a_save_that_the_workflow_swallowed_is_logged_and_can_be_raised(book, world, caplog):
    storage = OutliveCheckpointStorage(book)
    result = await reviewed(world, storage, keep=[Review(Message("user"), lambda: 5)]).run("Go")
    assert len(result.get_request_info_events()) == 1
    with pytest.raises(UnstorableValue, match=r"checkpoint\['state'\]\['kept'\]") as raised:
        storage.raise_if_unsaved()
    assert isinstance(raised.value, WorkflowCheckpointException)
    assert [one.levelname for one in caplog.records if one.name == "outlive"] == ["ERROR"]


@pytest.mark.slow
async def test_what_is_stored_grows_with_the_job_and_not_with_its_square(world, book):
    def size():
        columns = ("checkpoints", "contents"), ("checkpoint_pieces", "payload")
        with contextlib.closing(sqlite3.connect(world.url.removeprefix("sqlite:///"))) as db:
            query = "select sum(length({1})) from outlive_{0}"
            return sum(db.execute(query.format(*one)).fetchone()[0] for one in columns)

    storage, chance, sizes = OutliveCheckpointStorage(book), random.Random(1), []
    said, results, notes = [], {}, ""
    for step in range(1, 81):
        said.append(Message("assistant", [chance.randbytes(400).hex()]))
        results[f"step {step}"], notes = chance.randbytes(200), notes + chance.randbytes(200).hex()
        state = {"a": {"review": Review(said, step)}, "results": results, "notes": notes}
        await storage.save(checkpoint(f"c{step}", state=state))
        sizes += [size()] * (step % 40 == 0)
    assert sizes[1] < 2.4 * sizes[0]
    assert (await storage.load("c80")).state["results"] == results


def test_the_pieces_of_a_text_join_to_that_text():
    def grown(depth):
        kind = chance.randrange(4) if depth else 0
        if kind < 2:
            return chance.choice([None, 1.5, {}, [], '\ud83d"é' * chance.choice([0, 60, 2000])])
        members = [grown(depth - 1) for _ in range(chance.randrange(7))]
        return members if kind == 2 else {f"k{n}": one for n, one in enumerate(members)}

    chance = random.Random(1)
    for _ in range(200):
        tree = [grown(4)]
        text = json.dumps(tree, ensure_ascii=False, separators=(",", ":"))
        joined = b"".join(piece for part in json_pieces.cut(tree) for piece in part)
        assert joined.decode("utf-8", "surrogatepass") == text
