"""A thread's log of citations and replies: writing it, and finding which entries are revoked.

From its first citation on, a thread logs citations, cited results and replies. An entry holds call
ids, and each text's length, digest and first 20 characters. A source is kept only as a digest.
Before a request, one query asks whether any citation is revoked, and only then is the log read. The
log goes with its thread, but if the thread's runs have left memories or effects, the part without
text stays.
"""

import secrets
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from sqlalchemy import bindparam, exists, func, select

from outlive.base.names import digest
from outlive.citations.tables import citations, revocations
from outlive.db import Query, Row, Store, Tx
from outlive.effects.tables import effects
from outlive.runs.tables import run_key

Path: TypeAlias = tuple[str, ...]
"""The ids of the tool calls that something happens inside, the outermost first."""

_log, _revoked = citations.c, revocations.c
_in_thread = _log.turn == bindparam("turn")
# A run that is accepted later and cites the source has read it with access that was given anew.
_applies = (
    (_revoked.source == _log.source)
    & (_revoked.at >= _log.since)
    & (_revoked.user_key.is_(None) | (_revoked.user_key == _log.user_key))
)
HAS_ENTRIES = exists().where(_in_thread)
HAS_REVOKED = exists().where(_in_thread, _applies)
_STATE = Query(select(HAS_ENTRIES, HAS_REVOKED))
_first_revocation = select(func.min(_revoked.number)).where(_applies).scalar_subquery()
_ENTRIES = Query(
    select(citations, _first_revocation.label("revocation")).where(_in_thread).order_by(_log.seq)
)
_LAST = Query(select(func.max(_log.seq)).where(_in_thread))
_LATEST = Query(select(func.max(_revoked.number)).where(_revoked.tenant == bindparam("tenant")))
_NEWEST = Query(select(citations).where(_in_thread).order_by(_log.seq.desc()).limit(1))
_CITED_LATELY = Query(
    select(citations).where(
        _in_thread,
        _log.source == bindparam("source"),
        _log.run_id == bindparam("run_id"),
        _log.seq
        > func.coalesce(
            select(_log.seq)
            .where(_in_thread, _log.seen.is_not(None))
            .order_by(_log.seq.desc())
            .limit(1)
            .correlate(None)
            .scalar_subquery(),
            0,
        ),
    )
)
_THREADS_OF_RUN = Query(
    select(_log.turn)
    .where(_log.run_id == bindparam("run_id"), _log.tenant == bindparam("tenant"))
    .distinct()
)

QUOTABLE = 20
"""A shorter text may stand in another by chance."""


class Mark(NamedTuple):
    """Enough of a text to find it again, also inside another."""

    start: str
    length: int
    digest: str

    @classmethod
    def of(cls, text: str) -> "Mark":
        text = text.strip()
        return cls(text[:QUOTABLE], len(text), digest(text).hex()[:24])


class Entry(NamedTuple):
    row: Row
    is_revoked: bool
    path: Path = ()
    marks: Sequence[Mark] = ()
    calls: Sequence[str] = ()
    asked: str | None = None
    """Of a reply: the digest of the user's latest message in its request."""

    @property
    def is_reply(self) -> bool:
        return self.row.seen is not None

    @property
    def is_citation(self) -> bool:
        return self.row.source is not None


def source_key(tenant: str, source: str) -> bytes:
    return digest("source", tenant, source)


def link_key(tenant: str, run_id: str) -> bytes:
    """A source that stands for all that a run has drawn on. It is revoked when any of that is."""
    return digest("link", tenant, run_id)


def take_turn(tx: Tx, tenant: str) -> None:
    """Revocations, and the writes of memories that one might have to withhold, do not overlap."""
    tx.lock(digest("revocations", tenant))


def state(tx: Tx, turn: bytes) -> tuple[bool, bool]:
    """Whether the thread has citations, and whether any of them is revoked."""
    [(has_entries, has_revoked)] = tx.tuples(_STATE, turn=turn)
    return bool(has_entries), bool(has_revoked)


def read(tx: Tx, store: Store, turn: bytes) -> list[Entry]:
    entries, latest = [], 0
    withheld_calls: set[tuple[str, Path]] = set()
    for row in tx.all(_ENTRIES, turn=turn):
        about = store.unpack(row.about) or {}
        path = tuple(about.get("path", ()))
        if row.seen is not None:
            if is_revoked := latest > row.seen:
                withheld_calls.update((row.run_id, path[: n + 1]) for n in range(len(path)))
        elif row.source is None:
            is_revoked = (row.run_id, path) in withheld_calls
        elif is_revoked := row.revocation is not None:
            latest = max(latest, row.revocation)
            withheld_calls.update((row.run_id, path[: n + 1]) for n in range(len(path)))
        marks = [Mark(*mark) for mark in about.get("marks", ())]
        entries.append(
            Entry(row, is_revoked, path, marks, about.get("calls", ()), about.get("asked"))
        )
    return entries


def read_if_revoked(tx: Tx, store: Store, turn: bytes) -> list[Entry]:
    return read(tx, store, turn) if state(tx, turn)[1] else []


def revoked_runs(entries: Iterable[Entry]) -> set[str]:
    return {entry.row.run_id for entry in entries if entry.is_revoked}


def add(tx: Tx, store: Store, run: Row, about: dict[str, Any], **columns: Any) -> None:
    tx.lock(digest("citations", run.turn.hex()))
    tx.insert(
        citations,
        turn=run.turn,
        seq=(tx.scalar(_LAST, turn=run.turn) or 0) + 1,
        tenant=run.tenant,
        run_id=run.id,
        user_key=run.user_key,
        about=store.pack(about, "A citation"),
        **columns,
    )


def cite(tx: Tx, store: Store, run: Row, path: Path, source: bytes, since: float) -> None:
    """A call that runs again, after a wait or a crash, adds nothing."""
    for row in tx.all(_CITED_LATELY, turn=run.turn, source=source, run_id=run.id):
        if row.since <= since and tuple(store.unpack(row.about)["path"]) == path:
            return
    add(tx, store, run, {"path": list(path)}, source=source, since=since)


def add_revocation(
    tx: Tx, tenant: str, source: bytes, whose: bytes | None = None, actor: str | None = None
) -> None:
    """Under `take_turn`."""
    number = (tx.scalar(_LATEST, tenant=tenant) or 0) + 1
    about: dict[str, Any] = {"source": source, "user_key": whose, "actor": actor}
    tx.insert(revocations, tenant=tenant, number=number, at=tx.now, **about)


def revoke_link(tx: Tx, tenant: str, run_id: str) -> None:
    if not tx.find(revocations, source=link_key(tenant, run_id)):
        add_revocation(tx, tenant, link_key(tenant, run_id))


def threads_of(tx: Tx, tenant: str, run_id: str) -> list[bytes]:
    """The logs in which the run has an entry: its thread's, and those of its forks."""
    return [turn for (turn,) in tx.tuples(_THREADS_OF_RUN, run_id=run_id, tenant=tenant)]


def revoked_among(tx: Tx, store: Store, tenant: str, run_ids: Collection[str]) -> set[str]:
    turns = {turn for id in run_ids for turn in threads_of(tx, tenant, id)}
    return revoked_runs(e for turn in turns for e in read_if_revoked(tx, store, turn)) & set(
        run_ids
    )


def drawn_on(tx: Tx, store: Store, tenant: str, run_ids: Collection[str]) -> dict[bytes, float]:
    """The sources that these runs have cited or been shown, each with its earliest `since`."""
    found: dict[bytes, float] = {}
    for turn in {turn for id in run_ids for turn in threads_of(tx, tenant, id)}:
        entries = read(tx, store, turn)
        theirs = [entry for entry in entries if entry.row.run_id in run_ids]
        has_seen_revoked = any(entry.is_revoked for entry in theirs)
        for entry in entries:
            row, is_shown = entry.row, has_seen_revoked or not entry.is_revoked
            if entry.is_citation and is_shown and row.seq <= theirs[-1].row.seq:
                found[row.source] = min(row.since, found.get(row.source, row.since))
    return found


def copy(tx: Tx, entries: Iterable[Entry], turn: bytes, **changes: Any) -> None:
    rows = ({name: getattr(entry.row, name) for name in _log.keys()} for entry in entries)  # noqa: SIM118
    tx.insert_many(citations, [{**row, "turn": turn, **changes} for row in rows])


def as_cleared(store: Store, entry: Entry) -> Entry:
    """For a thread that is emptied. It still finds whole messages, but holds none of their text."""
    marks = [["", 0, mark.digest] for mark in entry.marks]
    about = store.unpack(entry.row.about) | {"marks": marks, "cleared": True}
    return entry._replace(row=entry.row._replace(about=store.pack(about, "A citation")))


def newest(tx: Tx, turn: bytes) -> Row | None:
    return tx.first(_NEWEST, turn=turn)


def is_cleared(tx: Tx, store: Store, turn: bytes) -> bool:
    """Whether nothing has been logged since the thread was emptied."""
    row = newest(tx, turn)
    return row is not None and "cleared" in store.unpack(row.about)


def retire(tx: Tx, turn: bytes) -> None:
    """Its thread is gone. What its runs have left must stay within a revocation's reach."""
    from outlive.memory.tables import memories

    if not (rows := tx.find(citations, turn=turn)):
        return
    tx.delete(citations, turn=turn)
    has_left = Query(
        select(
            exists().where(memories.c.run_id == bindparam("id"))
            | exists().where(effects.c.run == bindparam("run"))
            | exists().where(_log.source == bindparam("link"))
        )
    )
    if any(
        tx.scalar(has_left, id=id, run=run_key(tenant, id), link=link_key(tenant, id))
        for tenant, id in {(row.tenant, row.run_id) for row in rows}
    ):
        copy(tx, (Entry(row, False) for row in rows), secrets.token_bytes(20), about=None)
