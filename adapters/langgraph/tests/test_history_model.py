"""`OutliveSaver` and `InMemorySaver` answer the same operations alike.

They differ on purpose in the ways below, so the machine stays clear of these:

- The latest checkpoint is the last stored, not the largest id. Ids here only grow.
- A list over several namespaces or threads is latest first; in memory it is grouped. Such lists
  are compared without their order, and without a limit.
- A checkpoint or write that continues a deleted thread is refused. Parents here exist.
- A value without a version is kept, as in `SqliteSaver`. Every value here has one.
- `InMemorySaver` cannot copy or prune, so the machine does that to it by hand.
"""

import copy
import itertools

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver

from outlive_langgraph import OutliveSaver

pytestmark = pytest.mark.slow

CHANNELS = ["a", "b", "c"]
threads = st.sampled_from(["t", "u"])
namespaces = st.sampled_from(["", "sub:1"])
picks = st.integers(0, 99)
elements = st.sampled_from(
    [
        *(None, True, 1, 1.0, "", "\0🙂", "x" * 2000, b"\xff", {"k": [1]}, {"k": [True]}, {1, 2}),
        *(HumanMessage("hi", id="1"), AIMessage("hi", id="1"), AIMessage("hi", id="1", extra=1)),
    ]
)
lists = st.lists(elements, max_size=4)
values = elements | lists | lists.map(lambda some: some * 17) | lists.map(lambda some: {"m": some})
metadatas = st.dictionaries(st.sampled_from("xy"), st.sampled_from([None, 1, "1", {"n": 1}]))


def shown(found):
    """As text, so that 1, 1.0 and True differ."""
    if found is None:
        return None
    checkpoint = dict(found.checkpoint)
    channels = sorted(checkpoint.pop("channel_values").items())
    return repr([found.config, checkpoint, channels, *found[2:]])


class Machine(RuleBasedStateMachine):
    def __init__(self, ledger):
        super().__init__()
        self.ours, self.theirs = OutliveSaver(ledger), InMemorySaver()
        self.numbers = itertools.count(1)
        self.touched = None

    def both(self, call):
        ours, theirs = call(self.ours), call(self.theirs)
        assert ours == theirs
        return ours

    def stored(self):
        return list(self.theirs.list(None))

    def pick(self, number):
        return self.stored()[number % len(self.stored())]

    def put(self, config, before, changes, metadata):
        number = next(self.numbers)
        new = dict.fromkeys(changes, number)
        channels = {**before["channel_values"], **changes}
        checkpoint = {
            **before,
            "id": f"{number:04}",
            "channel_versions": {**before["channel_versions"], **new},
            "channel_values": {c: v for c, v in channels.items() if v is not ...},
        }
        self.touched = self.both(lambda saver: saver.put(config, checkpoint, metadata, new))

    @rule(thread=threads, namespace=namespaces, value=values, metadata=metadatas)
    def start(self, thread, namespace, value, metadata):
        config = {"configurable": {"thread_id": thread, "checkpoint_ns": namespace}}
        self.put(config, empty_checkpoint(), {"a": value}, metadata)

    @precondition(stored)
    @rule(
        pick=picks,
        changes=st.dictionaries(st.sampled_from(CHANNELS), values | st.just(...)),
        more=lists,
        metadata=metadatas,
    )
    def step(self, pick, changes, more, metadata):
        parent = self.pick(pick)
        if more and isinstance(old := parent.checkpoint["channel_values"].get("a"), list):
            changes["a"] = old + more
        self.put(parent.config, parent.checkpoint, changes, metadata)

    @precondition(stored)
    @rule(
        pick=picks,
        writes=st.dictionaries(st.sampled_from([*CHANNELS, "__error__", "__resume__"]), values),
        task=st.sampled_from(["one", "two"]),
        path=st.sampled_from(["", "~a", "~b"]),
    )
    def write(self, pick, writes, task, path):
        config = self.touched = self.pick(pick).config
        self.both(lambda saver: saver.put_writes(config, list(writes.items()), task, path))

    @precondition(stored)
    @rule(
        pick=picks, filter=metadatas, before=st.none() | picks, limit=st.none() | st.integers(0, 3)
    )
    def search(self, pick, filter, before, limit):
        config = self.pick(pick).config
        del config["configurable"]["checkpoint_id"]
        given = {"filter": filter, "before": (before and self.pick(before).config) or None}
        self.both(lambda saver: list(map(shown, saver.list(config, **given, limit=limit))))
        self.both(lambda saver: sorted(map(shown, saver.list(None, **given))))

    @rule(thread=threads)
    def delete(self, thread):
        self.both(lambda saver: saver.delete_thread(thread))

    @precondition(stored)
    @rule()
    def copy(self):
        self.both(lambda saver: saver.delete_thread("u"))
        self.ours.copy_thread("t", "u")
        self.theirs.storage["u"] = copy.deepcopy(self.theirs.storage["t"])
        for table in (self.theirs.blobs, self.theirs.writes):
            table.update({("u", *k[1:]): copy.copy(v) for k, v in table.items() if k[0] == "t"})

    @precondition(stored)
    @rule(thread=threads)
    def prune(self, thread):
        """A copy is pruned, so that the whole history in memory can say what must be left."""
        self.ours.delete_thread("pruned")
        self.ours.copy_thread(thread, "pruned")
        self.ours.prune(["pruned"])
        for namespace in ("", "sub:1"):
            whole, pruned = (
                {"configurable": {"thread_id": name, "checkpoint_ns": namespace}}
                for name in (thread, "pruned")
            )
            heads = list(self.theirs.list(whole, limit=1))
            assert [f.checkpoint for f in self.ours.list(pruned)] == [h.checkpoint for h in heads]
            for head in heads:
                empty = [
                    *head.checkpoint["channel_versions"] - head.checkpoint["channel_values"].keys()
                ]
                left = self.ours.get_delta_channel_history(config=pruned, channels=empty)
                assert left == self.theirs.get_delta_channel_history(config=whole, channels=empty)
        self.ours.delete_thread("pruned")

    @invariant()
    def what_was_last_touched_reads_the_same(self):
        if config := self.touched:
            latest = {"configurable": {**config["configurable"], "checkpoint_id": None}}
            self.both(lambda saver: shown(saver.get_tuple(config)))
            self.both(lambda saver: shown(saver.get_tuple(latest)))
            self.both(lambda s: s.get_delta_channel_history(config=config, channels=CHANNELS))

    def teardown(self):
        self.both(lambda saver: sorted(map(shown, saver.list(None))))


def test_the_saver_cannot_be_told_from_the_in_memory_one(ledger):
    tenants = itertools.count()
    run_state_machine_as_test(
        lambda: Machine(ledger.scoped(f"example {next(tenants)}")),
        settings=settings(
            max_examples=12,
            stateful_step_count=25,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[Phase.generate],  # shrinking takes minutes
            suppress_health_check=list(HealthCheck),
        ),
    )
