"""LangGraph's checkpoints, configs and writes in the ledger's terms, and back."""

import functools
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointTuple,
    DeltaChannelHistory,
    PendingWrite,
)

from outlive import UsageError
from outlive.history.checkpoints import model
from outlive.history.checkpoints.model import Address, Append, Draft, Entry, Pointer, Value, Write
from outlive.history.threads import ThreadRef
from outlive_langgraph.encoding import Codec
from outlive_langgraph.private import UNFINISHED, TranscriptRef, TranscriptWrite

FRAMEWORK = "langgraph"

_thread = functools.lru_cache(512)(ThreadRef)  # so that its key is worked out once


def settings(config: RunnableConfig | None) -> Mapping[str, Any]:
    return (config or {}).get("configurable") or {}


def text(value: object) -> str | None:
    """Ids come as UUIDs and numbers too."""
    return None if value is None else str(value)


def thread_of(tenant: str, config: RunnableConfig) -> ThreadRef:
    given = settings(config)
    if given.get("thread_id") is None:
        raise UsageError('The config names no thread. Pass {"configurable": {"thread_id": ...}}.')
    return _thread(tenant, FRAMEWORK, str(given["thread_id"]), text(given.get("user_id")) or None)


def namespace_of(config: RunnableConfig) -> str:
    return settings(config).get("checkpoint_ns") or ""


def id_of(config: RunnableConfig | None) -> str | None:
    return text(settings(config).get("checkpoint_id")) or None


def config_for(thread_id: object, namespace: str, id: str) -> RunnableConfig:
    return {
        "configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": id}
    }


def next_version(current: object) -> str:
    """As the stock savers write them, with a suffix that keeps two branches apart."""
    number = 0 if current is None else int(str(current).partition(".")[0])
    return f"{number + 1:032}.{secrets.token_hex(8)}"


def encode_channel(codec: Codec, checkpoint: Checkpoint, channel: str) -> Value:
    return codec.encode(checkpoint["channel_values"][channel], f"Channel {channel!r}")


def to_draft(
    codec: Codec,
    config: RunnableConfig,
    checkpoint: Checkpoint,
    metadata: Mapping[str, Any],
    new_versions: ChannelVersions,
) -> Draft:
    versions, values = checkpoint["channel_versions"], checkpoint["channel_values"]
    changed: dict[str, Value | Append | None] = dict.fromkeys(new_versions)
    carried: dict[str, Append] = {}
    unchanged = []
    for channel, value in values.items():
        if isinstance(value, (TranscriptWrite, TranscriptRef)):
            append = _to_append(codec, channel, value)
            (changed if channel in new_versions else carried)[channel] = append
        elif channel in new_versions or channel not in versions:
            changed[channel] = encode_channel(codec, checkpoint, channel)
        else:
            unchanged.append(channel)
    body = {key: value for key, value in checkpoint.items() if key != "channel_values"}
    parents = metadata.get("parents")
    return Draft(
        Address(namespace_of(config), checkpoint["id"]),
        id_of(config),
        codec.dumps(body, "The checkpoint"),
        codec.dumps(metadata, "The checkpoint's metadata"),
        {channel: str(version) for channel, version in versions.items()},
        changed,
        unchanged,
        carried,
        text(metadata.get("run_id")),
        [Address(ns, str(id)) for ns, id in parents.items()] if isinstance(parents, dict) else (),
    )


def _to_append(codec: Codec, channel: str, value: "TranscriptWrite | TranscriptRef") -> Append:
    if isinstance(value, TranscriptRef):
        return Append(value.transcript_id, value.head, value.head)
    what = f"Transcript {value.transcript_id!r} of channel {channel!r}"
    if not all(isinstance(entry.message_id, str) and entry.message_id for entry in value.entries):
        raise UsageError(f"{what} needs a non-empty message_id on every entry.")
    if any(entry.seq != seq for seq, entry in enumerate(value.entries, value.base + 1)):
        raise UsageError(f"{what} needs entries with seqs from {value.base + 1}, without gaps.")
    fork = None
    if value.parent_transcript_id is not None and value.fork_seq is not None:
        fork = Pointer(value.parent_transcript_id, value.fork_seq)
    elif (value.parent_transcript_id, value.fork_seq) != (None, None):
        raise UsageError(f"{what} needs parent_transcript_id and fork_seq together.")
    entries = [
        Entry(entry.message_id, codec.item(entry.value, f"Channel {channel!r}[{entry.seq - 1}]"))
        for entry in value.entries
    ]
    return Append(value.transcript_id, value.base, value.head, entries, fork)


def to_write(codec: Codec, path: str, task: str, position: int, channel: str, value: Any) -> Write:
    codec = codec.as_usual() if channel in UNFINISHED else codec
    encoded = codec.encode(value, f"A write to channel {channel!r}")
    return Write(path, task, position, channel, encoded)


def to_tuple(codec: Codec, thread_id: object, found: model.Checkpoint) -> CheckpointTuple:
    namespace = found.address.namespace
    checkpoint = codec.loads(found.body)
    checkpoint["channel_values"] = {c: _decode(codec, value) for c, value in found.values.items()}
    return CheckpointTuple(
        config_for(thread_id, *found.address),
        checkpoint,
        codec.loads(found.metadata),
        config_for(thread_id, namespace, found.parent) if found.parent else None,
        _pending(codec, found.writes),
    )


def to_history(codec: Codec, replay: model.Replay) -> DeltaChannelHistory:
    history = DeltaChannelHistory(writes=_pending(codec, replay.writes))
    if replay.seed is not None:
        history["seed"] = _decode(codec, replay.seed)
    return history


def _pending(codec: Codec, writes: Sequence[Write]) -> list[PendingWrite]:
    return [(write.task, write.channel, codec.decode(write.value)) for write in writes]


def _decode(codec: Codec, value: Value | Pointer) -> Any:
    return TranscriptRef(*value) if isinstance(value, Pointer) else codec.decode(value)
