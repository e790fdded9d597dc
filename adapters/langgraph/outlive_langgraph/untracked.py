"""An `UntrackedValue` lasts for one invocation, so it has to last for all the attempts of a run.

It stays out of the thread. The run's journal holds it until the run can no longer be continued.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

from langgraph.channels import UntrackedValue
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple

from outlive import StepKind, UnstorableValue
from outlive.adapter import Attempt, Entry, Flow, Place, values
from outlive_langgraph.private import UNFINISHED


class _Held(NamedTuple):
    value: Any


class _Kept(UntrackedValue[Any]):
    """Shows its value to the run's saver."""

    def checkpoint(self) -> Any:
        return _Held(self.value) if self.is_available() else super().checkpoint()

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = super().from_checkpoint(checkpoint)
        if isinstance(checkpoint, _Held):
            channel.value = checkpoint.value
        return channel


def kept(channels: Mapping[str, Any]) -> dict[str, Any]:
    swapped = dict(channels)
    for name, channel in channels.items():
        if type(channel) is UntrackedValue:
            swapped[name] = _Kept(channel.typ, channel.guard)
            swapped[name].key = channel.key
    return swapped


def keep_for_now(attempt: Attempt, key: str, name: str, stored: Any) -> Flow[None]:
    """A record that is looked up by its key alone, and is removed when the run ends."""
    entry = Entry(attempt, attempt.trail.at(Place(key), key, name), StepKind.NOTE, name)
    entry.replaces = attempt.has_record(key)
    yield from entry.keep.flow(stored, temporary=True)


def keep_writes(
    attempt: Attempt, channels: Mapping[str, Any], task: str, writes: Sequence[tuple[str, Any]]
) -> Flow[None]:
    """LangGraph stores a task's writes without these."""
    own = []
    for channel, value in writes:
        if type(channels.get(channel)) is UntrackedValue:
            with contextlib.suppress(UnstorableValue):  # such as a connection
                own.append([channel, values.capture(value)])
    if own:
        yield from keep_for_now(attempt, f"untracked by {task}", "untracked state", own)


def _key(checkpoint: Checkpoint, channel: str) -> str:
    return f"untracked {channel} {checkpoint['channel_versions'].get(channel)}"


def take_out(
    attempt: Attempt, checkpoint: Checkpoint, changed: Collection[str]
) -> Flow[Checkpoint]:
    """The checkpoint as the thread is to have it."""
    all_values = checkpoint["channel_values"]
    held = {channel: one.value for channel, one in all_values.items() if type(one) is _Held}
    for channel in held.keys() & changed:
        with contextlib.suppress(UnstorableValue):
            stored = values.capture(held[channel])
            yield from keep_for_now(attempt, _key(checkpoint, channel), "untracked state", stored)
    tracked = {channel: one for channel, one in all_values.items() if channel not in held}
    return {**checkpoint, "channel_values": tracked}


def put_back(attempt: Attempt, found: CheckpointTuple) -> None:
    checkpoint, writes = found.checkpoint, found.pending_writes or []
    for channel in checkpoint["channel_versions"].keys() - checkpoint["channel_values"].keys():
        if (kept := attempt.recorded(_key(checkpoint, channel))) is not None:
            checkpoint["channel_values"][channel] = _Held(values.restore(kept.value))
    # A task whose only writes were untracked has none stored, and is run again.
    for task in {task for task, channel, _ in writes if channel not in UNFINISHED}:
        if (kept := attempt.recorded(f"untracked by {task}")) is not None:
            writes += [(task, channel, values.restore(value)) for channel, value in kept.value]
