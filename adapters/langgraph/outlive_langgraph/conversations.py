"""The messages in a stored checkpoint, found without its graph."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.constants import END
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from outlive import NotFound
from outlive.adapter import Flow, Message, Store, ThreadRef, digest
from outlive.history.checkpoints import logs, reading
from outlive.history.checkpoints.memo import Memo
from outlive.history.checkpoints.model import Checkpoint, Piece, Pointer, Value
from outlive_langgraph import private
from outlive_langgraph.encoding import Codec
from outlive_langgraph.items import as_message, neutral
from outlive_langgraph.messages import as_list

_USUAL = "messages"


def messages_in(items: Sequence[Any]) -> dict[int, Message]:
    """By position. Only some reducers give each message an id of its own."""
    found: dict[int, Message] = {}
    taken: set[str] = set()
    for position, item in enumerate(map(as_message, items)):
        if item is not None and not isinstance(item, RemoveMessage):
            message, id = neutral(item), item.id
            if not id or id in taken:
                id = f"{position}-{digest(message.role, message.text).hex()[:8]}"
            taken.add(id)
            found[position] = message.model_copy(update={"id": id})
    return found


@dataclass
class Conversation:
    stored: Checkpoint
    channel: str
    items: list[Any]
    pieces: Sequence[Piece] = ()
    """Those of its items, if the checkpoint holds them as one list."""

    @functools.cached_property
    def messages(self) -> dict[int, Message]:
        return messages_in(self.items)

    @property
    def ids(self) -> set[str]:
        return {message.id for message in self.messages.values()}


class Reading:
    """One thread's root graph, through one serializer."""

    def __init__(self, store: Store, thread: ThreadRef, serde: SerializerProtocol) -> None:
        self.store, self.thread, self._memo = store, thread, Memo()
        self.codec = Codec(store, serde, self._memo, thread.key)

    def latest(self) -> Flow[Conversation | None]:
        stored = yield from reading.get(self.store, self.thread, "", None, self._memo)
        if stored is None:
            return None
        channels = self.codec.loads(stored.body)["channel_versions"]
        for channel in [] if _USUAL in channels else sorted(channels):
            if channel != END and not private.is_plumbing(channel):
                found = yield from self._in(stored, channel)
                if any(map(_is_a_message, found.items)):
                    return found
        return (yield from self._in(stored, _USUAL))

    def at(self, id: str, channel: str) -> Flow[Conversation]:
        stored = yield from reading.get(self.store, self.thread, "", id, self._memo)
        if stored is None:
            raise NotFound(f"Thread {self.thread.name!r} was pruned meanwhile. Read it again.")
        return (yield from self._in(stored, channel))

    def started_from(self, metadata: bytes) -> str | None:
        """For a subgraph's checkpoint, the id of the root graph's."""
        parents: dict[str, str] = self.codec.loads(metadata).get("parents") or {}
        return parents.get("")

    def first(self, whole: Conversation, count: int) -> Value:
        """Its first items, in the pieces that they have where that is possible."""
        kept: list[Piece] = []
        done = 0
        for piece in whole.pieces:
            if done + (size := len(self.codec.join([piece]))) > count:
                break
            kept.append(piece)
            done += size
        rest = self.codec.encode(whole.items[done:count], f"Channel {whole.channel!r}")
        return Value("list", [[*kept, *rest.parts[0]]])

    def _in(self, stored: Checkpoint, channel: str) -> Flow[Conversation]:
        if (value := stored.values.get(channel)) is not None:
            pieces = yield from self._pieces(value)
            items = self.codec.join(pieces) if pieces else self._decoded(value)
            return Conversation(stored, channel, items, pieces)
        if channel not in self.codec.loads(stored.body)["channel_versions"]:
            return Conversation(stored, channel, [])
        found = yield from reading.replay(self.store, self.thread, "", stored.address.id, [channel])
        seed, writes = found[channel]
        pieces = yield from self._pieces(seed)
        start = self.codec.join(pieces) if pieces else self._decoded(seed)
        delta = DeltaChannel(_added, list).from_checkpoint(start)
        delta.replay_writes([(one.task, channel, self.codec.decode(one.value)) for one in writes])
        return Conversation(stored, channel, as_list(delta.get()))

    def _pieces(self, value: Value | Pointer | None) -> Flow[Sequence[Piece]]:
        if isinstance(value, Pointer):
            entries, _ = yield from logs.read(self.store, self.thread, "", value)
            return [entry.piece for entry in entries]
        return value.parts[0] if value and value.form in ("list", "snapshot", "item") else ()

    def _decoded(self, value: Value | Pointer | None) -> list[Any]:
        whole = self.codec.decode(value) if isinstance(value, Value) else None
        return list(whole) if isinstance(whole, list | tuple) else []


def _is_a_message(item: Any) -> bool:
    return isinstance(item, BaseMessage) or (
        isinstance(item, dict) and {"role", "content"} <= item.keys()
    )


def _added(items: list[Any], writes: Sequence[Any]) -> list[Any]:
    """As `add_messages`, which would make up other ids at each reading."""
    found: dict[object, Any] = {}
    for item in (*items, *(one for write in writes for one in as_list(write))):
        message = as_message(item)
        id = (message and message.id) or object()
        if not isinstance(message, RemoveMessage):
            found[id] = item
        elif id == REMOVE_ALL_MESSAGES:
            found.clear()
        else:
            found.pop(id, None)
    return list(found.values())
