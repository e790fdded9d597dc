"""Logs: append-only lists that checkpoints point into. A fork shares its origin's pieces."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from outlive.base.flow import Flow
from outlive.base.names import digest
from outlive.db import Store, Tx
from outlive.errors import UsageError
from outlive.history.checkpoints import pieces
from outlive.history.checkpoints.model import Append, Entry, LogConflict, Pointer
from outlive.history.checkpoints.pieces import Batch, Content, Name
from outlive.history.checkpoints.tables import logs
from outlive.history.threads import ThreadRef


class Log(NamedTuple):
    length: int
    fork: Pointer | None
    name: Name
    """Two parts: the entries' pieces, and their labels."""


_EMPTY = Log(0, None, ["", "", ""])


def _key(namespace: str, log: str) -> bytes:
    return digest(namespace, log)


def _unpack(store: Store, stored: bytes) -> Log:
    length, fork, name = store.unpack(stored)
    return Log(length, fork and Pointer(*fork), name)


def read(
    store: Store, thread: ThreadRef, namespace: str, pointer: Pointer
) -> Flow[tuple[list[Entry], bool]]:
    """The entries that `pointer` covers, and whether the log has later ones of its own."""

    def op(tx: Tx) -> tuple[list[Entry], bool]:
        view = Logs(store, tx, thread.key, namespace)
        log = view.get(pointer.log) or _EMPTY
        _require(0 <= pointer.head <= log.length, pointer.log, f"has no entry {pointer.head}")
        inherited = log.fork.head if log.fork else 0
        return view.entries(log)[: pointer.head], log.length > max(pointer.head, inherited)

    return store.read(op)


def _require(holds: bool, log: str, problem: str) -> None:
    if not holds:
        raise UsageError(f"Transcript {log!r} {problem}.")


class Logs:
    """The logs of one namespace, within a transaction."""

    def __init__(self, store: Store, tx: Tx, thread: bytes, namespace: str) -> None:
        self._store, self._tx, self._thread, self._namespace = store, tx, thread, namespace

    def get(self, log: str) -> Log | None:
        row = self._tx.get(logs, thread=self._thread, key=_key(self._namespace, log))
        return None if row is None else _unpack(self._store, row.payload)

    def entries(self, log: Log) -> list[Entry]:
        found, labels = Content(self._store, self._tx, self._thread, [log.name]).value(log.name)[1]
        return [
            Entry(self._store.unseal(label.sealed).decode("utf-8", "surrogatepass"), piece)
            for piece, label in zip(found, labels, strict=True)
        ]

    def apply(
        self,
        moved: Mapping[str, Append],
        carried: Mapping[str, Append],
        parent: Mapping[str, Pointer],
    ) -> None:
        """Check and store a new checkpoint's appends, given its parent's pointers."""
        appends = {**moved, **carried}
        names = [append.log for append in appends.values()]
        heads = dict(parent[channel] for channel in appends if channel in parent)
        for name in names:
            _require(names.count(name) == 1, name, "is written twice in one checkpoint")
        for append in carried.values():
            log = self.get(append.log)
            _require(not append.entries, append.log, "gets entries without a new version")
            stored = log is not None and 0 <= append.base == append.head <= log.length
            _require(stored, append.log, f"has no stored entry {append.head} to carry forward")
            same = log is not None and append.fork in (None, log.fork)
            _require(same, append.log, "has another fork point")
        for append in moved.values():
            self._append(append, heads)

    def check_replay(self, appends: Mapping[str, Append], stored: Mapping[str, Pointer]) -> None:
        """A checkpoint that is stored again must say what it said before."""
        for channel, append in appends.items():
            same = stored.get(channel) == (append.log, append.head)
            _require(same, append.log, f"is not where the stored checkpoint's {channel!r} points")
            log = self.get(append.log)
            if log and append.entries:
                labels = [entry.label for entry in self.entries(log)[append.base : append.head]]
                if labels != [entry.label for entry in append.entries]:
                    raise LogConflict(f"Transcript {append.log!r} holds other entries there.")

    def _append(self, append: Append, heads: Mapping[str, int]) -> None:
        name, fork = append.log, append.fork
        start = own = self.get(name)
        if own is not None:
            _require(fork in (None, own.fork), name, "has another fork point")
            _require(name in heads, name, "is not one that the parent checkpoint points at")
            base, fork = heads[name], own.fork
        elif fork is not None:
            start, base = self.get(fork.log), fork.head
            shared = start is not None and 0 <= base <= heads.get(fork.log, -1)
            _require(shared, name, "forks from entries that the parent checkpoint does not hold")
        else:
            base = 0
        _require(append.base == base, name, f"has base {base} here, not {append.base}")
        _require(append.head == base + len(append.entries), name, "has a head unlike its entries")
        if own is not None and not append.entries:
            return
        if own is not None and own.length > base:
            raise LogConflict(f"Transcript {name!r} already holds entry {base + 1}.")

        row = {"thread": self._thread, "key": _key(self._namespace, name)}
        _save(
            self._store, self._tx, row, (start or _EMPTY)._replace(fork=fork), base, append.entries
        )


def trim(
    store: Store, tx: Tx, thread: bytes, pointers: Iterable[tuple[str, Pointer]]
) -> list[Name]:
    """Drop the entries that none of these namespaces' pointers covers, and name the rest."""
    heads: dict[bytes, int] = {}
    for namespace, pointer in pointers:
        its = _key(namespace, pointer.log)
        heads[its] = max(heads.get(its, 0), pointer.head)
    names = []
    for row in tx.find(logs, thread=thread):
        log, where = _unpack(store, row.payload), {"thread": thread, "key": row.key}
        if row.key not in heads:
            tx.delete(logs, **where)
        elif heads[row.key] < log.length:
            names.append(_save(store, tx, where, log, heads[row.key], ()))
        else:
            names.append(log.name)
    return names


def _save(
    store: Store, tx: Tx, row: dict[str, Any], log: Log, keep: int, entries: Sequence[Entry]
) -> Name:
    """Store, as `row`, the first `keep` entries of `log` and then `entries`."""
    content = Content(store, tx, row["thread"], [log.name], leaves=False)
    labels = [
        pieces.make(store, entry.label.encode("utf-8", "surrogatepass"), "A message's id")
        for entry in entries
    ]
    batch = Batch(store)
    name = [
        "",
        batch.extend(content.leaves(log.name[1])[:keep], [entry.piece for entry in entries]),
        batch.extend(content.leaves(log.name[2])[:keep], labels),
    ]
    batch.save(tx, row["thread"], content.digests)
    payload = store.pack([keep + len(entries), log.fork and list(log.fork), name], "A transcript")
    tx.insert(logs, "update", **row, payload=payload)
    return name
