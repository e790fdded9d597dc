"""`outlive migrate --from` moves a ledger to PostgreSQL, or to another schema or shard count.

The source is a SQLite file or a PostgreSQL URL, of this release or an earlier one. No keys are
needed: values are copied as they are stored, each row once, a few megabytes at a time. A move to or
from shards keeps the keys of all runs, effects, threads and users in a temporary file. Tables of
your own are not copied.

Two ledgers with the same open runs would each send their effects. So the command shuts both while
it copies, and then opens only the target. A process on a ledger that is shut gets `SchemaMismatch`,
and sends nothing.

- If the copy fails or you press Ctrl-C, the source is opened again and the target is emptied.
- If the command is killed or loses a server, what was shut stays shut. Run it again: it copies
  afresh, or only opens the target if the copy was whole.
- If it runs twice at once, the later one takes over and the earlier one stops.
- After it has finished, running it again does nothing, and another target is refused.

It refuses to start if:

- A process holds a lease on the source. Stop it, or wait `lease` seconds if it has crashed.
- The target holds records, or a part of another ledger. Name another schema, or drop this one.
- The new schema would come before the source on the search path, as one that is named after the
  role does. Choose another name.
- The source's shards are in the middle of a key rotation. Finish it with `outlive keys rotate`.
- The target has shards, and a run has a child or an effect in another tenant. Let such runs end,
  and prune them.

A few rows name no tenant: settings, spent tokens, the counts of limits, and the marks that deleted
threads leave. Every shard gets a copy of those, so `outlive keys list` counts the values of
settings once for each shard.
"""

# Two ledgers with the same open runs would each send their effects, and so would one that lacks
# some of its records. So both are shut while the rows are copied, and one commit decides which
# is opened: that which marks the source's first shard as left. Before it, only the source can be
# opened. After it, only the target that this try has filled.
#
# Each try takes the next number from the source, and may override only what bears a lower one. So a
# command that was killed, or that still runs elsewhere, harms none that comes after it.

import contextlib
import functools
import json
from collections.abc import Callable
from enum import StrEnum
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from outlive.base.names import new_id
from outlive.db import Tx, migrations, schema, setup
from outlive.db.cipher import KeysInUse
from outlive.db.large import record
from outlive.db.layout import Layout
from outlive.db.location import PostgresServer
from outlive.db.schema import FILLING, MOVED, meta
from outlive.effects.tables import calls, effects
from outlive.errors import OutliveError, UsageError
from outlive.ledger import Ledger
from outlive.notices import handlers
from outlive.operating import opening, row_copies
from outlive.operating.shard_placement import record_tables
from outlive.runs.tables import runs

T = TypeVar("T")

_OF_ITS_PLACE = ("id", "oldest_build", "shards", "shard", "move")
"""The columns of `outlive_meta` that do not move."""


class _Stage(StrEnum):
    LEAVING = "leaving"
    LEFT = "left"
    ARRIVING = "arriving"


class _Mark(NamedTuple):
    """What a shard keeps of the latest try that has touched it."""

    stage: str
    source: str
    """A random name that the source takes at its first try."""
    number: int
    oldest_build: int
    """What that column held before the shard was shut."""


def move_to_postgres(source: Ledger, target: Ledger) -> int:
    """Move every record, and return how many rows this call has copied."""
    old, new = _Source(source), _Target(target)
    if not isinstance(new.database.location, PostgresServer):
        raise UsageError("A ledger moves to PostgreSQL: name that with --url.")
    if old.database.is_same(new.database):
        raise UsageError(
            "--from and --url name the same ledger. Give the new one its own --schema."
        )
    mark, copied = old.begin(), 0
    new.mark = mark._replace(stage=_Stage.ARRIVING)
    if mark.stage == _Stage.LEAVING:
        try:
            new.shut()
            old.shut(to_shards=new.layout.count > 1)
            copied = row_copies.copy(old, new)
            old.leave()
        except BaseException:
            # If either cannot be reached, it stays shut until the command is run again.
            with contextlib.suppress(OutliveError):
                if old.reopen():
                    new.abandon()
            raise
    elif not new.is_filled():
        raise old.moved_already()
    new.open(old.carried(), old.highest_ids())
    return copied


def _state(tx: Tx) -> tuple[int, _Mark | None]:
    [(oldest_build, stored)] = tx.tuples(sa.select(meta.c.oldest_build, meta.c.move))
    return oldest_build, stored and _Mark(*json.loads(stored))


def _set(tx: Tx, oldest_build: int, mark: _Mark, **others: Any) -> None:
    tx.update(meta, {"id": 1}, oldest_build=oldest_build, move=json.dumps(mark), **others)


def _stop_writes(tx: Tx) -> None:
    """Every write reads this table first: those under way end, and new ones wait."""
    if tx.dialect.name == "postgresql":
        tx.execute(sa.text(f"LOCK TABLE {meta.name}"))


def _overtaken() -> UsageError:
    return UsageError("Another `outlive migrate --from` has taken this move over. Let it finish.")


class _End:
    """A first shard speaks for all, so it is the first to be shut and the last to be opened."""

    mark: _Mark
    """This try's."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.database, self.layout = ledger, ledger._store.database, Layout()

    def _in(self, op: Callable[[Tx], T], shard: int = 0) -> T:
        return self.database.backend.migrate(op, shard)

    def _in_each(self, op: Callable[[Tx], T], *, opening: bool = False) -> list[T]:
        shards = range(self.layout.count)
        return [self._in(op, shard) for shard in (reversed(shards) if opening else shards)]

    def _oldest_build(self) -> int | None:
        """None if there is no ledger."""
        query = sa.select(meta.c.oldest_build)
        return self._in(lambda tx: tx.scalar(query) if migrations.revision(tx) else None)

    def _is_mine(self, mark: _Mark | None) -> bool:
        return mark is not None and mark[:3] == self.mark[:3]

    def _is_later(self, mark: _Mark | None) -> bool:
        mine = self.mark
        return mark is not None and mark.source == mine.source and mark.number > mine.number


class _Source(_End):
    def run(self, op: Callable[[Tx], T], shard: int) -> T:
        def unless_overtaken(tx: Tx) -> T:
            if not self._is_mine(_state(tx)[1]):
                raise _overtaken()
            return op(tx)

        return self._in(unless_overtaken, shard)

    def moved_already(self) -> UsageError:
        return UsageError(
            f"{self.database.location} has moved already, and a second copy would send its open "
            "runs' effects again. Nothing was changed. Name the database that it moved to."
        )

    def begin(self) -> _Mark:
        """Start the next try, unless the ledger has left."""
        revision = opening.stored_revision(self.ledger)
        if revision > schema.BUILD:
            raise UsageError("A later build of Outlive has used this ledger. Move it with that.")
        if self._oldest_build() != MOVED:
            opening.migrate(self.ledger)
        elif revision < schema.BUILD or self._in(_state)[1] is None:
            # The first release kept no mark, and left this table once its copy was committed.
            if self._in(lambda tx: sa.inspect(tx.sqlalchemy()).has_table("outlive_moved")):
                raise self.moved_already()
            raise UsageError("Finish this move with the build of Outlive that began it.")
        self.layout = opening.lay_out(self.database)

        def take_number(tx: Tx) -> _Mark:
            oldest_build, last = _state(tx)
            if last is None or last.stage == _Stage.ARRIVING:
                last = _Mark(_Stage.LEAVING, new_id(), 0, oldest_build)
            if last.stage == _Stage.LEAVING:
                _set(tx, oldest_build, last := last._replace(number=last.number + 1))
            return last

        self.mark = self._in(take_number)
        return self.mark

    def shut(self, *, to_shards: bool) -> None:
        def refuse_if(held: str) -> None:
            if held:
                raise opening.StillInUse(
                    f"Processes still hold leases on {self.database.location} ({held}). "
                    "Nothing was changed. Stop them, then try again."
                )

        def shut(tx: Tx) -> None:
            _stop_writes(tx)
            oldest_build, last = _state(tx)
            if self._is_later(last):
                raise _overtaken()
            if oldest_build != MOVED:
                refuse_if(opening.live_leases(tx, self.database))
            elif last is not None:
                oldest_build = last.oldest_build
            _set(tx, MOVED, self.mark._replace(oldest_build=oldest_build))

        def check() -> None:
            self.carried()
            if to_shards:
                self._in_each(_refuse_ties_between_tenants)

        # Also beforehand, so that a refusal fails no write of a process that is at work.
        refuse_if(opening.live_leases_anywhere(self.database))
        check()
        self._in_each(shut)
        check()

    def leave(self) -> None:
        def leave(tx: Tx) -> None:
            _, last = _state(tx)
            if last is None or last[1:3] != self.mark[1:3]:
                raise _overtaken()
            _set(tx, MOVED, last._replace(stage=_Stage.LEFT))

        self._in(leave)

    def reopen(self) -> bool:
        """False if this try has left, as when only the reply to that commit was lost."""
        _, first = self._in(_state)
        if first is not None and first[:3] == (_Stage.LEFT, *self.mark[1:3]):
            return False

        def reopen(tx: Tx) -> None:
            oldest_build, last = _state(tx)
            if oldest_build == MOVED and last is not None and not self._is_later(last):
                _set(tx, last.oldest_build, last._replace(number=self.mark.number))

        if self._is_mine(first):
            self._in_each(reopen, opening=True)
        return True

    def carried(self) -> dict[str, Any]:
        """What every shard of the target is to have in `outlive_meta`."""
        rows = self._in_each(lambda tx: tx.get(meta, id=1))
        # Shards may have counted their rotations differently.
        keys = [row.encryption and [*KeysInUse.parse(row.encryption).ids] for row in rows]
        if any(one != keys[0] for one in keys):
            raise UsageError(
                "The shards are not all under the same keys. Run `outlive keys rotate` first."
            )
        stored = (one for row in reversed(rows) for one in handlers.parse(row.handlers))
        told = {(one.name, one.tenant): one.model_dump() for one in stored}
        owned = {str(one): one for row in rows for one in json.loads(row.namespaces or "[]")}
        _, mark = self._in(_state)
        assert mark is not None
        return {
            **{name: v for name, v in rows[0]._asdict().items() if name not in _OF_ITS_PLACE},
            "handlers": json.dumps([*told.values()]) if told else None,
            "namespaces": json.dumps([*owned.values()]) if owned else None,
            "large": self._in(record.moved),
            "oldest_build": mark.oldest_build,
        }

    def highest_ids(self) -> dict[sa.Column[Any], int]:
        def highest(column: sa.Column[Any], tx: Tx) -> int:
            return tx.scalar(sa.select(sa.func.max(column))) or 0

        columns = setup.generated_columns()
        return {one: max(self._in_each(functools.partial(highest, one))) for one in columns}


def _refuse_ties_between_tenants(tx: Tx) -> None:
    """Each half of such a pair would look for the other in its own shard."""
    child = runs.alias()
    is_child = (child.c.parent == runs.c.key) & child.c.request.is_not(None)
    has_met = (calls.c.run == runs.c.key) & (calls.c.effect == effects.c.key)
    for other, tied in ((child, is_child), (effects, has_met)):
        query = sa.select(runs.c.id, runs.c.tenant, other.c.tenant.label("other"))
        if found := tx.first(query.where(tied, other.c.tenant != runs.c.tenant).limit(1)):
            raise UsageError(
                f"Run {found.id!r} of tenant {found.tenant!r} has a child or an effect in tenant "
                f"{found.other!r}, and shards would part them. Let such runs end and prune them."
            )


class _Target(_End):
    def run(self, op: Callable[[Tx], T], shard: int) -> T:
        def unless_overtaken(tx: Tx) -> T:
            oldest_build, last = _state(tx)
            if oldest_build != FILLING or not self._is_mine(last):
                raise _overtaken()
            return op(tx)

        return self._in(unless_overtaken, shard)

    def _in_use(self, by: str = "a ledger") -> UsageError:
        return UsageError(
            f"{self.database.location} already holds {by}, and a move needs an empty one. "
            "Nothing was changed."
        )

    def shut(self) -> None:
        def check(tx: Tx) -> tuple[int, _Mark | None]:
            oldest_build, last = _state(tx)
            if self._is_later(last):
                raise _overtaken()
            if oldest_build == FILLING:
                if last is None or last.source != self.mark.source:
                    raise self._in_use("a part of another ledger")
            elif tx.scalar(sa.select(meta.c.encryption)) or any(
                tx.scalar(sa.select(1).select_from(table).limit(1)) for table in record_tables()
            ):
                raise self._in_use()
            return oldest_build, last

        def shut(tx: Tx) -> None:
            _stop_writes(tx)
            oldest_build, last = check(tx)
            if oldest_build == FILLING and last is not None:
                _empty(tx)
                oldest_build = last.oldest_build
            _set(tx, FILLING, self.mark._replace(oldest_build=oldest_build))

        if (oldest_build := self._oldest_build()) == MOVED:
            raise self._in_use()
        if oldest_build != FILLING:
            opening.migrate(self.ledger)
        self.layout = opening.lay_out(self.database)
        self._in_each(check)
        self._in_each(shut)

    def abandon(self) -> None:
        """Leave it as it was found: empty and open."""

        def abandon(tx: Tx) -> None:
            oldest_build, last = _state(tx)
            is_ours = last is not None and last.source == self.mark.source
            if oldest_build == FILLING and last and is_ours and not self._is_later(last):
                _empty(tx)
                _set(tx, last.oldest_build, last._replace(number=self.mark.number))

        if self._oldest_build() == FILLING or self.layout.count > 1:
            self.layout = opening.lay_out(self.database)
            self._in_each(abandon, opening=True)

    def is_filled(self) -> bool:
        """Whether the try after which the source left has filled this one."""
        if self._in(migrations.revision) < schema.BUILD:
            return False
        self.layout = opening.lay_out(self.database)
        return all(self._is_mine(last) for _, last in self._in_each(_state))

    def open(self, carried: dict[str, Any], highest_ids: dict[sa.Column[Any], int]) -> None:
        def open_(tx: Tx) -> None:
            oldest_build, last = _state(tx)
            if oldest_build == FILLING and last is not None and self._is_mine(last):
                setup.space_ids(tx, highest_ids)
                needed = max(carried["oldest_build"], last.oldest_build)  # shards need a later one
                _set(tx, mark=last, **carried | {"oldest_build": needed})

        self._in_each(open_, opening=True)


def _empty(tx: Tx) -> None:
    tx.execute(sa.text(f"TRUNCATE {', '.join(table.name for table in record_tables())}"))
