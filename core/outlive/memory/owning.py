"""Which further namespaces of a LangGraph store are a user's, so that `erase` removes them.

The ledger keeps the patterns, and matches them when it erases. So they also reach what was stored
before they were declared, and a process without the application's code.
"""

import itertools
import json
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass

from sqlalchemy import bindparam, select

from outlive.base.flow import Flow
from outlive.base.names import check_name
from outlive.db import Query, Store, Tx
from outlive.db.schema import meta
from outlive.errors import UsageError
from outlive.memory import namespaces, reading
from outlive.memory.model import Shelf
from outlive.memory.namespaces import Namespace
from outlive.memory.tables import SPACE_START, shelves

USER, ANY = "{user}", "*"

_STORED = Query(select(meta.c.namespaces))
_STARTING = Query(
    select(*shelves.c["tenant", "space", "user_id"]).where(
        shelves.c.tenant == bindparam("tenant"),
        shelves.c.space_start >= bindparam("low"),
        shelves.c.space_start <= bindparam("high"),
    )
)

# Stores are often made for each request, and must not write each time. By backend, since a ledger
# under test reaches another database.
_stored: weakref.WeakKeyDictionary[object, set["Owned"]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Owned:
    """A declaration. As an operation, it stores itself."""

    tenant: str | None
    """None for all."""
    pattern: Namespace

    def __call__(self, tx: Tx) -> None:
        if self not in _declared(tx):
            _change(tx, add={self})


def _declared(tx: Tx) -> list[Owned]:
    stored = json.loads(tx.scalar(_STORED) or "[]")
    return [Owned(tenant, tuple(pattern)) for tenant, pattern in stored]


def _change(tx: Tx, add: Iterable[Owned] = (), remove: Owned | None = None) -> bool:
    tx.get(meta, lock=True, id=1)
    before = _declared(tx)
    after = [one for one in dict.fromkeys([*before, *add]) if one != remove]
    tx.update(meta, {"id": 1}, namespaces=json.dumps(list(map(astuple, after))))
    return after != before


def checked(given: object, what: str, *, of_anyone: bool) -> list[Namespace]:
    """A pattern that is kept for all users must tell them apart."""
    example = f'such as [("users", "{USER}")]'
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise UsageError(f"{what} takes a list of namespaces, {example}; got {given!r}.")
    patterns = []
    for one in given:
        if not isinstance(one, tuple | list):
            raise UsageError(f"Each of {what} is a tuple of labels, {example}; got {one!r}.")
        for label in one:
            if "." in check_name(label, f"A label in {what}"):
                raise UsageError(f"A namespace's label cannot hold a period, as {label!r} does.")
            if {*"{}*"} & set(label.replace(USER, "")) and label != ANY:
                raise UsageError(
                    f"In {what}, {USER} stands for the user and {ANY} for a whole label. "
                    f"{label!r} has something else of that kind."
                )
        if of_anyone and not any(USER in label for label in one):
            raise UsageError(f"Each of {what} must have {USER} in a label, {example}; got {one!r}.")
        if set(one) <= {ANY}:
            raise UsageError(f"{one!r} in {what} would erase every namespace, of every user.")
        patterns.append(tuple(one))
    return patterns


def declare(store: Store, patterns: Iterable[Sequence[str]]) -> list[Owned]:
    """The next write stores them, so this connects to nothing."""
    found = checked(patterns, "user_namespaces", of_anyone=True)
    owned = [Owned(store.own_tenant, pattern) for pattern in found]
    _queue(store, owned)
    return owned


def _queue(store: Store, owned: list[Owned]) -> list[Owned]:
    database = store.database
    new = [one for one in owned if one not in _stored.get(database.backend, ())]
    database.pending += [one for one in new if one not in database.pending]
    return new


def settle(store: Store, owned: list[Owned]) -> Flow[None]:
    """For a store that is used: even one that only reads has then told the ledger."""
    if owned and (new := _queue(store, owned)):
        yield from store.write(lambda _: None, fenced=False)
        _stored.setdefault(store.database.backend, set()).update(new)


def withdraw(store: Store, pattern: Sequence[str]) -> Flow[bool]:
    (found,) = checked([pattern], "the namespaces", of_anyone=True)
    owned, known = Owned(store.own_tenant, found), False
    for shard in (yield from Store(store.database).shards()):
        known |= yield from shard.write(lambda tx: _change(tx, remove=owned), fenced=False)
    _stored.get(store.database.backend, set()).discard(owned)
    return known


def shelves_of(tx: Tx, tenant: str, user: str, further: Iterable[Namespace]) -> set[bytes]:
    """The keys of the shelves that the declared patterns, and these, give to the user."""
    patterns = {*_patterns(_declared(tx), tenant), *further}
    return {shelf.key for shelf in _matching(tx, tenant, user, patterns)}


def spaces_of(tx: Tx, tenant: str, user: str) -> dict[str, Shelf]:
    """The user's shelves that hold a memory, each by the space that names it beside the user."""
    given = _matching(tx, tenant, user, _patterns(_declared(tx), tenant))
    found = {
        namespaces.own_space(namespaces.namespace_of(shelf)): shelf
        for shelf in given
        if shelf.user != user and reading.is_in_use(tx, shelf)
    }
    own = map(reading.shelf_of, reading.shelves_in_use(tx, tenant, user, ""))
    return found | {shelf.space: shelf for shelf in own}


def owners(tx: Tx, tenants: Sequence[str], users: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each pair of these to which a declared pattern gives a memory."""
    declared = _declared(tx)
    for tenant, user in itertools.product(tenants if declared else (), users):
        given = _matching(tx, tenant, user, _patterns(declared, tenant))
        if any(reading.is_in_use(tx, shelf) for shelf in given):
            yield tenant, user


def _patterns(declared: Iterable[Owned], tenant: str) -> set[Namespace]:
    return {one.pattern for one in declared if one.tenant in (None, tenant)}


def _matching(tx: Tx, tenant: str, user: str, patterns: Iterable[Namespace]) -> Iterator[Shelf]:
    name = namespaces.escape(user)
    for pattern in patterns:
        # None for any label: a user may be called "*".
        labels = [None if label == ANY else label.replace(USER, name) for label in pattern]
        fixed = labels[: [*labels, None].index(None)]
        low = namespaces.under(tuple(map(str, fixed))).space_start[:SPACE_START]
        high = low.ljust(SPACE_START, "\U0010ffff")
        for shelf in map(reading.shelf_of, tx.all(_STARTING, tenant=tenant, low=low, high=high)):
            namespace = namespaces.namespace_of(shelf)
            pairs = zip(labels, namespace, strict=False)
            if len(namespace) >= len(labels) and all(want in (None, has) for want, has in pairs):
                yield shelf
