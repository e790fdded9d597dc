"""One search for whatever a person has in hand: a run, a thread, a user, an intent or a key.

Rows are found by digests that include their tenant, so each spelling is tried for each tenant.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, Literal

from sqlalchemy import (
    Column,
    ColumnElement,
    LargeBinary,
    Select,
    Table,
    Text,
    bindparam,
    func,
    null,
    select,
)

from outlive.base.folded_names import fold_intent
from outlive.base.names import check_name, digest, digests
from outlive.db import Query, Row, Tx
from outlive.db.index_probes import beside, present, tenants_in
from outlive.db.records import Record, moment, positive
from outlive.effects.tables import HAS_OTHER_KEY, KEY_PREFIX, effects
from outlive.history.tables import threads
from outlive.ledger import Ledger
from outlive.memory import owning
from outlive.memory.tables import shelves
from outlive.operating import spellings
from outlive.operating.survey import in_each_shard
from outlive.runs.tables import IS_KEPT, runs, turns
from outlive.waits.tables import waits

MAX_TEXT = 4096
MAX_HITS = 1000
_GUESSES = 400
"""For all the tenants of a shard together."""
_ID = re.compile(f"({KEY_PREFIX})?([0-9a-f]{{8,32}})(?:\\.\\.\\.)?")
_KEY_WITHIN = re.compile(f"({KEY_PREFIX})([0-9a-f]{{32}})")

Kind = Literal["run", "thread", "user", "effect", "wait"]


class Hit(Record):
    kind: Kind
    tenant: str
    id: str
    user: str | None
    name: str | None
    """Of the agent, the effect or the tool."""
    state: str | None
    matched: str
    """For an effect "intent", "key" or "id", and otherwise "id"."""
    at: datetime | None
    """When it began. For a thread, its latest change, and for a user, their latest run."""


def search(ledger: Ledger, text: str, *, limit: int = 50) -> list[Hit]:
    """What `text` names in any tenant that the ledger sees: exact matches first, then the newest.

    It forgives letter case, spaces and quotes. What was erased or pruned is not found.
    """
    check_name(text, "The text to find", limit=MAX_TEXT, empty=True)
    positive(limit, "limit", MAX_HITS)
    if not spellings.folds(text):
        return []
    store = ledger._store
    found = in_each_shard(store, lambda tx: list(_Search(tx, store.own_tenant, limit).ranked(text)))
    ranked = sorted(
        itertools.chain(*found),
        key=lambda pair: (pair[0], -pair[1].at.timestamp() if pair[1].at else 0),
    )
    hits: dict[tuple[str | None, ...], Hit] = {}
    for _, hit in ranked:
        hits.setdefault((hit.kind, hit.tenant, hit.id, hit.user), hit)
    return list(hits.values())[:limit]


def _fields(table: Table, *columns: Any) -> Select[*tuple[Any, ...]]:
    """No payload is among them, so a search needs no key and meets no damage."""
    names = "id", "user", "name", "state", "at"
    labelled = (c.label(name) for c, name in zip(columns, names, strict=True))
    return select(table.c.tenant, *labelled).limit(bindparam("limit"))


_RUNS = _fields(runs, *runs.c["id", "user_id", "agent", "status", "created_at"]).where(IS_KEPT)
_EFFECTS = _fields(effects, *effects.c["key", "user_id", "name", "state", "created_at"])
_EFFECTS = _EFFECTS.where(effects.c.call.is_not(None))
_THREADS = _fields(threads, *threads.c["name", "user_id"], null(), null(), threads.c.updated_at)
_THREADS = _THREADS.where(threads.c.framework.not_like("%/%"))
_WAITS = _fields(waits, waits.c.id, runs.c.user_id, *waits.c["tool", "status", "created_at"])
_WAITS = _WAITS.join_from(waits, runs, runs.c.key == waits.c.run)


def _seen(table: Table) -> ColumnElement[bool]:
    """Any tenant, if the parameter is None."""
    return func.coalesce(bindparam("tenant", type_=Text), table.c.tenant) == table.c.tenant


def _by(query: Select[*tuple[Any, ...]], column: Column[Any]) -> Query:
    return Query(query.where(column == bindparam("value"), _seen(column.table)))


def _within(query: Select[*tuple[Any, ...]], column: Column[Any]) -> Query:
    between = column.between(bindparam("low"), bindparam("high"))
    return Query(query.where(between, _seen(column.table)).order_by(column))


_BY = {
    **{column: _by(_RUNS, column) for column in runs.c["key", "folded"]},
    **{column: _by(_THREADS, column) for column in threads.c["name", "folded"]},
    effects.c.intent_key: _by(_EFFECTS, effects.c.intent_key),
    effects.c.folded: _by(_EFFECTS.order_by(effects.c.created_at.desc()), effects.c.folded),
}
_EFFECTS_BY_ID = _within(_EFFECTS, effects.c.key)
_EFFECTS_BY_KEY = _within(_EFFECTS.where(HAS_OTHER_KEY), effects.c.service_key)
_WAITS_BY_ID = _within(_WAITS, waits.c.id)
_LATEST_ON_THREAD = Query(
    _fields(runs, *runs.c["thread", "user_id", "agent"], null(), runs.c.updated_at)
    .add_columns(runs.c.id.label("run_id"))
    .where(runs.c.turn == bindparam("value"))
    .order_by(runs.c.position.desc())
)
_TURNS = Query(select(turns.c.key).where(turns.c.folded == bindparam("value")))


@functools.cache
def _user_in(table: Table) -> Query:
    at = runs.c.created_at if table is runs else null()
    found = _fields(table, table.c.user_id, table.c.user_id, null(), null(), at)
    # The tombstone of an effect in doubt may keep the digest alone.
    found = found.where(table.c.user_id.is_not(None))
    key, value = table.c.user_key, bindparam("value", type_=LargeBinary)
    if table is runs:
        return Query(found.where(key == value).order_by(runs.c.created_at.desc()))
    # As a range in order, or PostgreSQL may hope for an early match and go through the table.
    return Query(found.where(key.between(value, value)).order_by(key))


def _hit(kind: Kind, row: Row, matched: str = "id") -> Hit:
    return Hit(
        kind=kind,
        tenant=row.tenant,
        id=row.id.hex() if kind == "effect" else row.id,
        user=row.user,
        name=row.name,
        state=row.state,
        matched=matched,
        at=moment(row.at),
    )


class _Search:
    """Of one shard."""

    def __init__(self, tx: Tx, tenant: str | None, limit: int) -> None:
        self._tx, self._tenant, self._limit = tx, tenant, limit
        found = (name for t in (runs, effects, threads, shelves) for name in tenants_in(tx, t))
        self._tenants = sorted({*found}) if tenant is None else [tenant]
        self._digests = {k: digests(k, self._tenants) for k in ("run", "turn", "user", "intent")}

    def ranked(self, text: str) -> Iterator[tuple[int, Hit]]:
        """Each hit with how far it is from the text. One may come several times."""
        exact = list(dict.fromkeys([text, spellings.tidied(text) or text]))
        folds = spellings.folds(text)
        guesses = spellings.guesses(text)[: _GUESSES // (len(self._tenants) or 1)]
        near = [one for one in dict.fromkeys([*folds, *guesses]) if one not in exact]
        for rank, names in enumerate([*([one] for one in exact), near]):
            is_loose = names is near
            for finder in (self._runs, self._threads, self._users, self._intents):
                # Only an intent can be among the folded as it was written.
                loose = [*folds, *exact] if finder == self._intents else folds
                hits = finder(names, loose if is_loose else [])
                yield from ((rank, hit) for hit in itertools.islice(hits, self._limit))
        if found := _ID.fullmatch(folds[0]) or _KEY_WITHIN.search(folds[0]):
            rank = 0 if len(found[2]) == 32 else len(exact)
            yield from ((rank, hit) for hit in self._ids(found[2], is_key=bool(found[1])))

    def _keys(self, kind: str, names: Sequence[str]) -> list[bytes]:
        # In order, so that the probes read each page of an index once.
        return sorted(key for name in {*names} for key in self._digests[kind](name))

    def _rows(self, query: Query, **params: Any) -> list[Row]:
        return self._tx.all(query, limit=self._limit, tenant=self._tenant, **params)

    def _having(self, column: Column[Any], values: Sequence[Any]) -> Iterator[Row]:
        for value in present(self._tx, column, values):
            yield from self._rows(_BY[column], value=value)

    def _runs(self, names: Sequence[str], folds: Sequence[str]) -> Iterator[Hit]:
        for column, tried in ((runs.c.key, names), (runs.c.folded, folds)):
            yield from (_hit("run", row) for row in self._having(column, self._keys("run", tried)))

    def _threads(self, names: Sequence[str], folds: Sequence[str]) -> Iterator[Hit]:
        tx, folded = self._tx, self._keys("turn", folds)
        stored = [row for name in names for row in self._rows(_BY[threads.c.name], value=name)]
        stored += itertools.islice(self._having(threads.c.folded, folded), self._limit)
        yield from (_hit("thread", row) for row in stored)
        known = {(row.tenant, row.id) for row in stored}
        values = present(tx, turns.c.folded, folded)
        unfolded = (key for value in values for (key,) in tx.tuples(_TURNS, value=value))
        for key in itertools.chain(present(tx, turns.c.key, self._keys("turn", names)), unfolded):
            row = tx.first(_LATEST_ON_THREAD, value=key, limit=1)
            # A run that was given no thread has one with its own id, which tells nothing more.
            if row and row.id != row.run_id and (row.tenant, row.id) not in known:
                yield _hit("thread", row)

    def _users(self, names: Sequence[str], folds: Sequence[str]) -> Iterator[Hit]:
        tx, keys, folded = self._tx, {*self._keys("user", names)}, self._keys("user", folds)
        for table in (turns, threads, shelves, effects):
            for value in itertools.islice(present(tx, table.c.folded_user, folded), self._limit):
                keys.update(beside(tx, table.c.folded_user, value, table.c.user_key))
        for table in (runs, threads, shelves, effects):
            for key in present(tx, table.c.user_key, sorted(keys)):
                if row := tx.first(_user_in(table), value=key, limit=1):
                    keys.remove(key)
                    yield _hit("user", row)
        for tenant, user in owning.owners(tx, self._tenants, names):
            if digest("user", tenant, user) in keys:
                blank: dict[str, Any] = dict.fromkeys(("name", "state", "at"))
                yield Hit(kind="user", tenant=tenant, id=user, user=user, matched="id", **blank)

    def _intents(self, names: Sequence[str], folds: Sequence[str]) -> Iterator[Hit]:
        keys = self._keys("intent", [*names, *map(fold_intent, folds)])
        # An intent that was freed has left its own digest among the folded.
        folded = [*keys, *self._keys("intent", folds)] if folds else []
        for column, values in ((effects.c.intent_key, keys), (effects.c.folded, folded)):
            yield from (_hit("effect", row, "intent") for row in self._having(column, values))

    def _ids(self, start: str, *, is_key: bool) -> Iterator[Hit]:
        low, high = start.ljust(32, "0"), start.ljust(32, "f")
        for row in self._rows(_EFFECTS_BY_ID, low=bytes.fromhex(low), high=bytes.fromhex(high)):
            yield _hit("effect", row, "key" if is_key else "id")
        for row in self._rows(_EFFECTS_BY_KEY, low=KEY_PREFIX + low, high=KEY_PREFIX + high):
            yield _hit("effect", row, "key")
        if not is_key:
            yield from (_hit("wait", row) for row in self._rows(_WAITS_BY_ID, low=low, high=high))
