"""A saver goes by the checkpoint that it has last seen, and never by one that is out of date."""

import math

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.base import empty_checkpoint

from outlive import Ledger
from outlive.base import flow
from outlive.db import envelope, guessing, guessing_tx
from outlive.db.pipeline import Pipeline
from outlive.history.checkpoints import tables
from outlive.history.checkpoints.model import ThreadDeleted
from outlive.history.threads import ThreadOwnedByAnother
from outlive_langgraph import OutliveSaver

NOTE = "A note that is too long to stand in its name. " * 2


def on(thread, **more):
    return {"configurable": {"thread_id": thread, "checkpoint_ns": "", **more}}


def put(saver, config, id, *, kept=(), **changed):
    """The channels in `kept` have not changed since the parent."""
    new = dict.fromkeys(changed, id)
    values, versions = {**dict(kept), **changed}, {**dict.fromkeys(kept, "1"), **new}
    checkpoint = {**empty_checkpoint(), "channel_values": values, "channel_versions": versions}
    return saver.put(config, {**checkpoint, "id": id}, {}, new)


def history(ledger, thread):
    found = OutliveSaver(ledger).list(on(thread))
    return [(one.checkpoint["id"], one.checkpoint["channel_values"]) for one in found]


def test_what_happened_to_a_thread_behind_a_savers_back_is_not_overlooked(ledger):
    saver, other, kept = OutliveSaver(ledger), OutliveSaver(ledger), {"note": NOTE}

    def begin(thread):
        ledger.close()  # or after one wrong guess on PostgreSQL it would make no other
        return put(saver, on(thread), "1", note=NOTE)

    first = begin("overtaken")
    put(other, put(other, first, "2"), "3")
    put(saver, first, "4", kept=kept)
    assert history(ledger, "overtaken") == [("4", kept), ("3", {}), ("2", {}), ("1", kept)]

    first = begin("pruned")
    put(other, first, "2", note="other")
    other.prune(["pruned"])
    put(saver, first, "3", kept=kept)
    assert history(ledger, "pruned") == [("3", kept), ("2", {"note": "other"})]

    first = begin("restored")  # to the same revision, by other writes
    for table in (tables.checkpoints, tables.pieces):
        flow.run(ledger._store.write(lambda tx, table=table: tx.execute(table.delete())))
    put(saver, first, "2", kept=kept)
    assert history(ledger, "restored") == [("2", kept)]

    first = begin("deleted")
    other.delete_thread("deleted")
    with pytest.raises(ThreadDeleted):
        put(saver, first, "2", kept=kept)
    with pytest.raises(ThreadDeleted):
        saver.put_writes(first, [("note", 1)], "task")


def test_a_checkpoint_that_is_stored_again_after_its_child_keeps_its_place(ledger):
    saver = OutliveSaver(ledger)
    put(saver, put(saver, put(saver, on("t"), "1", n=1), "2", n=2), "1", n=3)

    assert history(ledger, "t") == [("2", {"n": 2}), ("1", {"n": 3})]


def test_a_thread_that_a_saver_knows_still_goes_to_its_first_user_and_refuses_others(ledger):
    saver = OutliveSaver(ledger)
    put(saver, on("t"), "1")
    put(saver, on("t", checkpoint_id="1", user_id="ann"), "2")

    bobs = on("t", checkpoint_id="2", user_id="bob")
    with pytest.raises(ThreadOwnedByAnother):
        put(saver, bobs, "3")
    with pytest.raises(ThreadOwnedByAnother):
        saver.put_writes(bobs, [("n", 1)], "task")


def test_a_short_piece_that_gets_a_row_has_a_checksum(ledger):
    put(OutliveSaver(ledger), on("t"), "1", items=["short", HumanMessage("long")])

    rows = flow.run(ledger._store.read(lambda tx: tx.all(tables.pieces.select())))
    assert [envelope.is_bare(row.payload) for row in rows] == [False, False]


def test_each_call_of_a_turn_is_one_round_trip_and_a_cold_read_one_for_each_level(
    postgres_url, monkeypatch
):
    # On a busy machine a write takes more trips: if it knows the server's clock too roughly to
    # guess it, or if its guess arrives late.
    patient = guessing.CLOCK_CHECK.removesuffix(str(guessing.MOST_LATE)) + "'Infinity'"
    monkeypatch.setattr(guessing, "_MOST_BEHIND", math.inf)
    monkeypatch.setattr(guessing_tx, "CLOCK_CHECK", patient)
    monkeypatch.setattr(guessing_tx, "MOST_LATE", 3600)
    trips, flush = [], Pipeline.flush

    def counting(pipeline):
        if sent := [statement[0] for statement, *_ in pipeline._queued]:
            trips.append(sum(b"outlive_checkpoint" in s or b"outlive_threads" in s for s in sent))
        flush(pipeline)

    with Ledger(postgres_url) as ledger:
        saver, said = OutliveSaver(ledger), [HumanMessage(f"number {n}") for n in range(70)]
        put(saver, on("t"), "1", messages=said)
        saver.get(on("t"))
        monkeypatch.setattr(Pipeline, "flush", counting)

        head = saver.get_tuple(on("t")).config
        saver.put_writes(head, [("messages", [reply := AIMessage("new")])], "task")
        put(saver, head, "2", messages=[*said, reply])
        assert saver.get(on("t"))["channel_values"] == {"messages": [*said, reply]}
        assert trips == [1, 3, 3, 1]

        trips.clear()
        assert OutliveSaver(ledger).get(on("t")) == saver.get(on("t"))
        assert trips == [1, 1, 1, 1]
