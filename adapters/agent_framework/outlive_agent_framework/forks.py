"""What a fork needs beside the messages before its cut: their marks, the state and the copies.

Stored values are changed as JSON, since the process that forks may not have their classes.
"""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from agent_framework import (
    EXCLUDE_REASON_KEY,
    EXCLUDED_KEY,
    GROUP_ANNOTATION_KEY,
    GROUP_ID_KEY,
    SUMMARIZED_BY_SUMMARY_ID_KEY,
    SUMMARY_OF_MESSAGE_IDS_KEY,
    Message,
)

from outlive.adapter import Cut, Store, ThreadRef, Tx, values
from outlive.adapter import Message as Neutral
from outlive.history import tables, transcripts
from outlive_agent_framework import encoding, items, private
from outlive_agent_framework.history import COPIES, FRAMEWORK
from outlive_agent_framework.messages import group_of, is_summary
from outlive_agent_framework.sessions import SESSIONS

STATES = f"{FRAMEWORK}/states"
"""For each run that changed the session's state, what `replaced_state` gave."""

Write: TypeAlias = Callable[[Tx], Any]


def replaced_state(session: Sequence[Any], history: Sequence[Message]) -> dict[str, Any]:
    """The stored session that a run began with, if any, and how many messages it ended with."""
    count = sum(len(items.read(one)) for one in history if not is_summary(one))
    return {"until": count, "session": [values.dumps(one) for one in session]}


class _Row(NamedTuple):
    seq: int
    payload: bytes


def rest(tx: Tx, store: Store, thread: ThreadRef, to: ThreadRef, cut: Cut) -> list[Write]:
    """Read the source. What it returns is written once the fork has its messages."""

    def rows(key: bytes) -> list[_Row]:
        return sorted(_Row(row.seq, row.payload) for row in tx.find(tables.items, thread=key))

    beside = {
        row.framework: rows(row.key)
        for row in tx.find(tables.threads, tenant=thread.tenant, name=thread.name)
        if row.framework in (SESSIONS, STATES) or row.framework.startswith(COPIES)
        if thread.user is None or row.user_id in (None, thread.user)
    }
    states, session = _state_at(store, cut, beside.pop(STATES, []), beside.pop(SESSIONS, []))
    held = {name: _copy_at(store, cut, copy) for name, copy in beside.items()}
    held[STATES] = states
    held[SESSIONS] = [_edited(store, one, functools.partial(_rename, to.name)) for one in session]
    writes: list[Write] = [
        functools.partial(
            transcripts.append, ref=ThreadRef(to.tenant, name, to.name, to.user), payloads=payloads
        )
        for name, payloads in held.items()
        if payloads
    ]
    return [*writes, *_undo_compaction(store, to, cut, rows(thread.key))]


def _state_at(
    store: Store, cut: Cut, states: list[_Row], sessions: list[_Row]
) -> tuple[list[bytes], list[bytes]]:
    """The earlier states, and the session as it was before the runs that the cut undoes."""
    session, later = [row.payload for row in sessions[-1:]], len(cut.kept) + len(cut.dropped)
    while states and cut.dropped:
        replaced = store.unpack(states[-1].payload)
        # Counts from before the history was cleared or shortened say nothing of this cut.
        if not len(cut.kept) < replaced["until"] <= later:
            break
        session = [store.seal(one, "The session") for one in replaced["session"]]
        states, later = states[:-1], replaced["until"]
    return [row.payload for row in states], session


def _rename(name: str, session: dict[str, Any]) -> None:
    """A session's id names its history. It has the framework's own form, or a durable run's."""
    session["_session_id" if encoding.KIND in session else "session_id"] = name
    session["service_session_id"] = None  # the provider's conversation has gone on
    session["state"] = private.without_pending_approvals(session.get("state", {}))


def _copy_at(store: Store, cut: Cut, copy: list[_Row]) -> list[bytes]:
    """A copy may lack some of the history's messages and have others, so they go by their text."""

    def gist(message: Neutral) -> tuple[Any, ...]:
        return message.role, message.text, message.call_id, *(call.id for call in message.calls)

    kept, dropped = set(map(gist, cut.kept)), Counter(map(gist, cut.dropped))
    while copy and cut.dropped:
        said = Counter(map(gist, items.read(_message(store, copy[-1]))))
        if not said & dropped and not kept.isdisjoint(said):
            break
        copy, dropped = copy[:-1], dropped - said
    return [row.payload for row in copy]


def _undo_compaction(store: Store, to: ThreadRef, cut: Cut, rows: list[_Row]) -> Iterator[Write]:
    """Compaction has made room for messages that the fork drops, and may have summarised them."""
    if not (cut.kept and cut.dropped):
        return
    last = int(cut.kept[-1].id.partition(".")[0])
    kept = {row: _message(store, row) for row in rows if row.seq <= last}
    while ahead := _summaries_of_what_is_gone(kept):
        for row in ahead:
            del kept[row]
            yield functools.partial(_remove, to, row.seq)
    ids = {message.message_id for message in kept.values()}
    room = sum(not _is_excluded(_message(store, row)) for row in rows if row.seq > last)
    latest_group: Any = ...
    for row, message in reversed(kept.items()):
        group = group_of(message)
        if not _is_excluded(message):
            continue
        if (summary := group.get(SUMMARIZED_BY_SUMMARY_ID_KEY)) is not None:
            if summary in ids:
                continue
        elif room > 0 or group.get(GROUP_ID_KEY) == latest_group:  # a call goes with its result
            room, latest_group = room - 1, group.get(GROUP_ID_KEY, ...)
        else:
            continue
        yield functools.partial(_replace, to, row.seq, _edited(store, row.payload, _include))


def _summaries_of_what_is_gone(kept: dict[_Row, Message]) -> list[_Row]:
    ids = {message.message_id for message in kept.values()}
    return [
        row
        for row, message in kept.items()
        if not ids.issuperset(group_of(message).get(SUMMARY_OF_MESSAGE_IDS_KEY, ()))
    ]


def _is_excluded(message: Message) -> bool:
    return bool(message.additional_properties.get(EXCLUDED_KEY))


def _include(message: dict[str, Any]) -> None:
    marks = message["additional_properties"]
    marks[EXCLUDED_KEY] = False
    marks.pop(EXCLUDE_REASON_KEY, None)
    marks.get(GROUP_ANNOTATION_KEY, {}).pop(SUMMARIZED_BY_SUMMARY_ID_KEY, None)


def _remove(thread: ThreadRef, seq: int, tx: Tx) -> None:
    tx.delete(tables.items, thread=thread.key, seq=seq)


def _replace(thread: ThreadRef, seq: int, payload: bytes, tx: Tx) -> None:
    tx.update(tables.items, {"thread": thread.key, "seq": seq}, payload=payload)


def _message(store: Store, row: _Row) -> Message:
    message: Message = encoding.load(store.unpack(row.payload, strict=False))
    return message


def _edited(store: Store, payload: bytes, edit: Callable[[dict[str, Any]], None]) -> bytes:
    outer = json.loads(store.unseal(payload))
    if outer.get("$") == "captured":
        edit(inner := json.loads(outer["v"]))
        outer["v"] = json.dumps(inner)
    else:
        edit(outer)
    return store.seal(json.dumps(outer).encode(), "The fork")
