"""A new thread that begins as another did."""

from collections.abc import Callable, Sequence

from outlive.base.flow import Flow
from outlive.citations import log
from outlive.citations.withholding import Withholding
from outlive.db import Store, Tx
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.errors import NotFound, UsageError
from outlive.history import threads as history
from outlive.history.archives import Archive, Cut, archive_of, position_of
from outlive.history.messages import Message
from outlive.history.tables import threads
from outlive.runs.tables import turn_key, turns
from outlive.threads.lookup import Found, ref_of
from outlive.threads.model import ThreadExists


def prepare(
    store: Store, source: Found, at: str | None, to: str, by: str | None
) -> Flow[Callable[[Tx], None]]:
    """Reads the source, and returns the write."""
    decider = Decider(store, by)
    if (row := source.history) is None:
        raise UsageError(f"Thread {source.name!r} has no messages, so there is nothing to fork.")
    archive, ref, new = archive_of(row.framework), ref_of(row), ref_of(row, to)
    messages = yield from archive.messages(store, ref)
    count = _whole_part(
        archive, messages, len(messages) if at is None else position_of(at, messages)
    )
    copy = yield from archive.fork(store, ref, new, Cut(messages[:count], messages[count:]))
    key = turn_key(row.tenant, source.runs_of)
    # After the messages: a result's citation is committed before the result.
    entries = yield from store.read(lambda tx: log.read(tx, store, key))
    entries = Withholding(entries).before(messages, count) if source.turn else []
    turn = source.turn

    def write(tx: Tx) -> None:
        is_new = not tx.find(threads, tenant=row.tenant, name=to) and tx.insert(
            turns,
            "ignore",
            key=turn_key(row.tenant, to),
            framework=row.framework,
            user_key=(turn or row).user_key,
            last_position=0,
            origin=(turn and turn.origin) or source.runs_of,
        )
        if not (is_new and history.create(tx, new)):
            raise ThreadExists(f"Thread {to!r} exists. Give the fork another name.")
        if tx.get(threads, key=row.key, lock=True) is None:
            raise NotFound(f"Thread {row.name!r} has been deleted.")
        copy(tx)
        log.copy(tx, entries, turn_key(row.tenant, to))
        decider.note_if_named(tx, Action.FORK, Subject(to, source.name, user_key=source.user_key))

    return write


def _whole_part(archive: Archive, messages: Sequence[Message], count: int) -> int:
    """How many of the first `count` can stand alone. A provider wants each call's result."""
    whole = 0
    unanswered: set[str | None] = set()
    for position, message in enumerate(messages[:count], 1):
        if message.role == "user":
            unanswered.clear()  # the thread has gone on without them
        unanswered.update(call.id for call in message.calls)
        unanswered.discard(message.call_id)
        if not unanswered and (
            position == len(messages) or archive.begins_item(messages[position])
        ):
            whole = position
    return whole
