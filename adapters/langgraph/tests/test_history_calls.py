"""`OutliveSaver` called directly: odd values, bad input, and faults of the stock savers."""

import random

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.base import TranscriptConflictError, empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver

from outlive.db import envelope
from outlive.errors import UnstorableValue, UsageError
from outlive_langgraph import OutliveSaver
from outlive_langgraph.private import TranscriptEntry, TranscriptRef, TranscriptWrite

T = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}


@pytest.fixture
def saver(ledger):
    return OutliveSaver(ledger)


def put(saver, config=T, id=None, metadata=None, **values):
    versions = {channel: saver.get_next_version(None, None) for channel in values}
    checkpoint = {**empty_checkpoint(), "channel_values": values, "channel_versions": versions}
    checkpoint["id"] = id or checkpoint["id"]
    return saver.put(config, checkpoint, metadata or {}, versions)


def ids(found):
    return [each.checkpoint["id"] for each in found]


def test_odd_values_and_ids_come_back_as_from_the_in_memory_saver(saver):
    long = "".join(chr(random.Random(at).randrange(0x4E00, 0x9FFF)) for at in range(500))
    odd = ["a\0b", "\ud83d", "🙂", float("nan"), 2**64 - 1, b"\0", None, {1: (2,)}, [], {}]
    values = {f"c{at}\0": value for at, value in enumerate(odd)}
    values.update(all=odd, inside={"list": odd, "n": 1}, said=[HumanMessage("\0\ud83d🙂", id="m")])
    values.update(
        numbers=list(range(1500)), many=[{"pad": "x" * 1024, "n": n} for n in range(1100)]
    )

    def round_trip(saver):
        config = {"configurable": {"thread_id": long, "checkpoint_ns": long * 9}}
        config = put(saver, config, long, {"odd": odd}, **values)
        saver.put_writes(config, list(values.items()), long, long * 9)
        found = saver.get_tuple(config)
        channels = sorted(found.checkpoint["channel_values"].items())
        return repr([channels, found.metadata, found.pending_writes, found.config])

    assert round_trip(saver) == round_trip(InMemorySaver())


@pytest.mark.parametrize("bad", [2**64, object()], ids=["a large integer", "an object"])
def test_an_unstorable_value_is_refused_by_its_place_and_nothing_is_stored(saver, bad):
    config = put(saver, id="1", log=["fine"])

    with pytest.raises(UnstorableValue, match=r"Channel 'log'\[1\] cannot be stored"):
        put(saver, config, good="fine", log=["fine", bad])
    with pytest.raises(UnstorableValue, match="write to channel 'second'"):
        saver.put_writes(config, [("first", "fine"), ("second", bad)], "task")
    with pytest.raises(UnstorableValue, match="metadata"):
        put(saver, config, metadata={"bad": bad})

    [only] = saver.list(T)
    assert (only.checkpoint["id"], only.pending_writes) == ("1", [])


def test_a_value_of_64_mb_is_stored_and_one_past_the_limit_is_refused(saver):
    large = bytes(64 * 2**20)
    config = put(saver, id="1", file=large)
    assert saver.get(T)["channel_values"]["file"] == large

    with pytest.raises(UnstorableValue, match=r"Channel 'file' takes .* the limit"):
        put(saver, config, good="fine", file=bytes(envelope.MAX_BYTES + 1))
    assert saver.get(T)["id"] == "1"


def test_bad_arguments_are_refused_with_what_to_do(saver):
    put(saver, id="1")
    put(saver, {"configurable": {"thread_id": "other"}}, id="2")
    calls = {
        "names no thread": lambda: saver.get_tuple({"configurable": {}}),
        "must not contain NUL": lambda: put(saver, {"configurable": {"thread_id": "a\0"}}),
        "the limit is 512": lambda: put(saver, id="x" * 513),
        "needs a checkpoint_id": lambda: saver.put_writes(T, [("a", 1)], "task"),
        "takes a list of ids": lambda: saver.prune("t", strategy="delete"),
        "strategy must be": lambda: saver.prune(["t"], strategy="latest"),
        "already has checkpoints": lambda: saver.copy_thread("t", "other"),
    }
    for message, call in calls.items():
        with pytest.raises(UsageError, match=message):
            call()
    assert ids(saver.list(None)) == ["2", "1"]


@pytest.mark.parametrize("strategy", ["delete", "delete_all"])
def test_pruning_deletes_by_the_librarys_word_and_by_the_servers(saver, strategy):
    put(saver, a=1)
    saver.prune(["t"], strategy=strategy)

    assert saver.get(T) is None


def test_the_latest_is_the_last_stored_even_if_its_clock_was_behind(saver):
    first = put(saver, id="5")
    behind = put(saver, first, id="3")
    put(saver, id="5")

    assert saver.get(T)["id"] == "3"
    assert ids(saver.list(T)) == ["3", "5"]
    assert ids(saver.list(T, before=behind)) == ["5"]


async def test_a_half_read_list_does_not_hold_up_a_write(saver):
    for number in range(70):
        put(saver, id=f"{number:02}", metadata={"third": number % 3})
    half_read = saver.alist(T)
    await anext(half_read)

    await saver.aput(T, {**empty_checkpoint(), "id": "99"}, {}, {})

    assert ids([found async for found in half_read]) == [f"{n:02}" for n in range(68, -1, -1)]
    for scope in (T, None):
        thirds = saver.list(scope, filter={"third": 0}, limit=22)
        assert ids(thirds) == [f"{n:02}" for n in range(69, 3, -3)]


def test_a_filter_compares_whole_values_and_none_matches_a_missing_key(saver):
    put(saver, id="1", metadata={"u": {"id": 1}, "a.b": 1})
    put(saver, id="2", metadata={"u": {"id": 1, "more": 2}, "a": {"b": 1}, "n": None})
    put(saver, id="3", metadata={"n": 0})

    assert ids(saver.list(T, filter={"u": {"id": 1}})) == ["1"]
    assert ids(saver.list(T, filter={"a.b": 1})) == ["1"]
    assert ids(saver.list(T, filter={"n": None})) == ["2", "1"]


def test_writes_that_arrive_before_their_checkpoint_survive_a_prune(saver):
    first = put(saver, id="1")
    early = {"configurable": {**T["configurable"], "checkpoint_id": "2"}}
    saver.put_writes(early, [("a", "long " * 99)], "task")
    saver.prune(["t"])
    put(saver, first, id="2")

    assert saver.get_tuple(T).pending_writes == [("task", "a", "long " * 99)]


def test_a_transcript_write_that_breaks_a_rule_is_refused_as_in_memory(saver):
    def entries(*seqs):
        return [TranscriptEntry(seq, f"m{seq}", f"text {seq}") for seq in seqs]

    attempts = [
        TranscriptWrite("a", 2, 3, entries(3)),
        TranscriptWrite("a", 1, 2, entries(2)),
        TranscriptWrite("a", 2, 4, entries(4)),
        TranscriptWrite("a", 2, 2, [], "other", 1),
        TranscriptWrite("b", 1, 2, entries(2)),
        TranscriptWrite("b", 3, 4, entries(4), "a", 3),
        TranscriptWrite("b", 1, 2, entries(2), "a"),
        TranscriptWrite("b", 0, 1, [TranscriptEntry(1, "", "no id")]),
        TranscriptRef("unknown", 1),
        TranscriptWrite("b", 1, 2, entries(2), "a", 1),
    ]

    def outcomes(saver):
        parent = put(saver, m=TranscriptWrite("a", 0, 2, entries(1, 2)))
        again = put(saver, parent, m=attempts[0])["configurable"]["checkpoint_id"]
        for id, attempt in [*((None, each) for each in attempts), *((again, a) for a in attempts)]:
            try:
                ref = saver.get(put(saver, parent, id, m=attempt))["channel_values"]["m"]
                yield saver.get_transcript(config=T, ref=ref)
            except TranscriptConflictError:
                yield "conflict"
            except ValueError:
                yield "refused"
        yield saver.get_transcript(config=T, ref=TranscriptRef("a", 2))
        yield len(list(saver.list(T)))

    assert list(outcomes(saver)) == list(outcomes(InMemorySaver()))
