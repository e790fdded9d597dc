"""A transactional effect writes your own tables through the connection that it is lent.

```python
@ledger.effect(intent="credit:{order_id}", transactional=True)
def credit(order_id: str, cents: int) -> None:
    with Session(current_effect().connection) as session:
        session.add(Credit(order=order_id, cents=cents))
        session.commit()
```

Nothing is stored until the body returns, and nothing at all if it raises. Within the body:

- `session.commit()` keeps the session's work so far.
- `session.rollback()` undoes what the connection has written since the session's transaction began.
- `session.close()` keeps what was flushed, unless an exception closes it or its last statement
  failed on PostgreSQL. With `join_transaction_mode="create_savepoint"` it rolls back.
- `session.begin_nested()` and `connection.begin()` make a savepoint.
- `connection.commit()`, `.rollback()` and `.close()` raise `UsageError`.

Foreign keys are enforced, on SQLite too. A deferred one that is broken raises `IntegrityError` from
the effect's call. The `schema_translate_map` and the `search_path` of the ledger's engine apply to
the body's statements.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, NestedTransaction, event, func, select

from outlive.db.engines import Naming
from outlive.db.tx import Tx
from outlive.errors import UsageError


class _Joined(NestedTransaction):
    """What an ORM session takes for a transaction of its own."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._handling = sys.exception()

    def close(self) -> None:
        """Keep what was flushed, as a session does in any transaction that it has only joined.

        Otherwise the effect would be recorded as done, without its rows.
        """
        driver: Any = self.connection.connection.driver_connection
        has_failed = hasattr(driver, "info") and driver.info.transaction_status.name == "INERROR"
        is_left_by_an_error = sys.exception() not in (None, self._handling)
        if has_failed or is_left_by_an_error or not self.is_active:
            super().close()
        elif self.connection.get_nested_transaction() is self:  # a release ends later ones too
            self.commit()


class _Lent(Connection):
    _is_being_joined = False

    def in_nested_transaction(self) -> bool:
        """A session asks this as it joins, and only within a savepoint takes one of its own.

        Without that, its rollback would be the ledger's. Other bodies save the round trip.
        """
        if not super().in_nested_transaction():
            super().begin_nested()
        self._is_being_joined = True
        return True

    def begin_nested(self) -> NestedTransaction:
        is_for_session, self._is_being_joined = self._is_being_joined, False
        return _Joined(self) if is_for_session else super().begin_nested()

    def begin(self) -> Any:
        return super().begin_nested() if self.get_transaction() else super().begin()


@contextlib.contextmanager
def lend(tx: Tx, naming: Naming) -> Iterator[Connection]:
    own = tx.sqlalchemy()
    connection = _Lent(own.engine, own.connection)
    connection.begin()
    for ending in ("commit", "rollback"):
        event.listen(connection, ending, _refuse_to_end)
    if naming.translated:
        connection.execution_options(schema_translate_map=dict(naming.translated))
    if naming.search_path is not None:
        ledgers = own.scalar(select(func.current_setting("search_path")))
        own.execute(select(func.set_config("search_path", naming.search_path, True)))
    yield connection
    if tx.dialect.name == "postgresql":
        # At the commit, a deferred constraint's error would pass for an outage, and be retried.
        own.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")
    if naming.search_path is not None:
        own.execute(select(func.set_config("search_path", ledgers, True)))


def _refuse_to_end(*_: object) -> None:
    raise UsageError(
        "A transactional effect neither commits nor rolls back its connection: return, or raise. "
        "For a part of its work, use connection.begin() or a Session."
    )
