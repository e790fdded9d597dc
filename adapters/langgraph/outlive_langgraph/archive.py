"""LangGraph's threads, for `ledger.threads`. There is no graph to ask, so it reads checkpoints.

The messages are those of the root graph's latest checkpoint: its `messages` channel, or else the
first that holds messages. A subgraph's messages appear once it has returned them. A `DeltaChannel`
is read as if its reducer were `add_messages`. A summary has the role `system`.

A fork has the whole state from before the step that added the first message to be left out. That
includes delta channels, subgraphs with `checkpointer=True` and the earlier checkpoints, but no
pending task or interrupt. If those checkpoints were pruned, it has the oldest state that is left,
or none if it keeps no message. A `TranscriptChannel` that is cut inside one step goes on as a plain
list.

A thread that needs its own serializer, such as an `EncryptedSerializer`, can be read and forked in
a process that holds a `durable(...)` or an `OutliveSaver` with it. Elsewhere that raises
`UnreadableValue`, and the thread is listed without a preview.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

from langgraph.checkpoint.base.id import uuid6
from langgraph.types import Command

from outlive import NotFound, OutliveError, UnreadableValue
from outlive.adapter import Archive, Cut, Flow, Message, Store, ThreadRef, Tx
from outlive.history.checkpoints import forks
from outlive.history.checkpoints.model import Address, Append, Draft, Pointer, Value
from outlive_langgraph import private, serializers
from outlive_langgraph.checkpoints import next_version
from outlive_langgraph.conversations import Conversation, Reading, messages_in
from outlive_langgraph.messages import as_list

T = TypeVar("T")


class _Archive(Archive):
    def messages(self, store: Store, thread: ThreadRef) -> Flow[list[Message]]:
        head = yield from _with_its_serializer(store, thread, Reading.latest)
        return list(head.messages.values()) if head else []

    def fork(
        self, store: Store, thread: ThreadRef, to: ThreadRef, cut: Cut
    ) -> Flow[Callable[[Tx], None]]:
        def prepare(reading: Reading) -> Flow[Callable[[Tx], None]]:
            if (found := (yield from _state_at(reading, cut))) is None:
                return lambda _: None
            return lambda tx: forks.fork(store, tx, thread, to, *found, reading.started_from)

        return _with_its_serializer(store, thread, prepare)

    def of_input(self, input: Any) -> Sequence[Message]:
        input = input.update if isinstance(input, Command) else input
        if isinstance(input, Mapping):
            input = input.get("messages")
        elif not isinstance(input, str | list):
            input = getattr(input, "messages", None)
        return list(messages_in(as_list(input)).values())


def _with_its_serializer(
    store: Store, thread: ThreadRef, work: Callable[[Reading], Flow[T]]
) -> Flow[T]:
    failure = None
    for serde in serializers.known():
        try:
            return (yield from work(Reading(store, thread, serde)))
        except OutliveError:
            raise
        except Exception as error:  # a serializer may raise anything at another's bytes
            failure = error
    raise UnreadableValue(
        f"No serializer in this process can read thread {thread.name!r}: {failure}. Make its "
        "graph's durable(...) or its OutliveSaver(ledger, serde=...) first, and keep it."
    ) from failure


def _state_at(reading: Reading, cut: Cut) -> Flow[tuple[Address, Draft] | None]:
    """The last checkpoint that has none of the dropped messages, and what is to replace it."""
    head, count = (yield from reading.latest()), len(cut.kept)
    ids = [message.id for message in head.messages.values()] if head else []
    if ids[:count] != [message.id for message in cut.kept]:
        raise NotFound(f"Thread {reading.thread.name!r} was rewritten meanwhile. Read it again.")
    if head is None:
        return None
    base, dropped = head, set(ids[count:])
    if dropped:
        line = yield from forks.lineage(reading.store, reading.thread, head.stored.address)
        # Halving, because each checkpoint holds the whole conversation.
        low, high = 0, len(line) - 1
        while low < high:
            middle = (low + high + 1) // 2
            has = (yield from reading.at(line[middle], head.channel)).ids
            low, high = (middle, high) if dropped.isdisjoint(has) else (low, middle - 1)
        base = yield from reading.at(line[low], head.channel)
        if not count and not dropped.isdisjoint(base.ids):
            return None  # nothing is stored from before its first message
    end = list(head.messages)[count] if dropped else len(head.items)
    kept = None if base.items == head.items[:end] else reading.first(head, end)
    return base.stored.address, _at_rest(reading, base, kept)


def _at_rest(reading: Reading, base: Conversation, messages: Value | None) -> Draft:
    """Its state with no task to run. Values stay as stored, since their classes may be unknown."""
    codec, stored = reading.codec, base.stored
    body, about = codec.loads(stored.body), codec.loads(stored.metadata)
    versions, id = body["channel_versions"], str(uuid6())
    values: dict[str, Any] = dict.fromkeys(versions)
    values.update({c: v for c, v in stored.values.items() if not private.is_plumbing(c)})
    if messages is not None:
        values[base.channel] = messages
        versions[base.channel] = next_version(versions.get(base.channel))
    body.update(id=id, ts=datetime.now(UTC).isoformat(), updated_channels=[])
    body.pop("pending_sends", None)
    counters = {name: about[name] for name in ["counters_since_delta_snapshot"] if name in about}
    metadata = {"source": "fork", "step": about.get("step", -1), "parents": {}, **counters}
    return Draft(
        Address("", id),
        stored.parent,
        codec.dumps(body, "The checkpoint"),
        codec.dumps(metadata, "The checkpoint's metadata"),
        {channel: str(version) for channel, version in versions.items()},
        {c: v for c, v in values.items() if not isinstance(v, Pointer)},
        carried={
            c: Append(v.log, v.head, v.head) for c, v in values.items() if isinstance(v, Pointer)
        },
    )


ARCHIVE = _Archive()
