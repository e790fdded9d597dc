"""A PostgreSQL connection's statements, sent in as few round trips as their results allow.

A statement whose result can wait travels with the next one whose result is needed, in order.
psycopg's own pipeline mode costs more time in Python than it saves, so this drives libpq's.
"""

import contextlib
import functools
import re
import select
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import psycopg
from psycopg import adapt, errors, pq

from outlive.base.names import new_id
from outlive.db.layout import quoted
from outlive.db.query import IN_SCHEMA

_PLACEHOLDER = re.compile(r"%\((\w+)\)s|%%")
_IN_SCHEMA = IN_SCHEMA.encode()
_PREPARE_AT = 3  # uses of a statement; one that was built for a single call is not worth it
_MOST_STATEMENTS = 1000
_SUCCEEDED = (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK)
# An enum's member takes longer to look up than most calls of libpq take.
_BINARY, _OK = pq.Format.BINARY, pq.ConnStatus.OK
_SYNC, _FATAL = pq.ExecStatus.PIPELINE_SYNC, pq.ExecStatus.FATAL_ERROR
_NO_VALUES: Mapping[str, Any] = {}

_Statement = tuple[bytes, tuple[int, ...]]
"""Its text, and the types of its values."""


@functools.lru_cache(maxsize=8192)
def _numbered(
    sql: str, prefix: bytes, encoding: str
) -> tuple[bytes, tuple[str, ...], tuple[adapt.PyFormat, ...]]:
    """`sql` with `$1` for `%(name)s`, the names in their numbers' order, and as many formats."""
    numbers: dict[str, str] = {}

    def number(found: re.Match[str]) -> str:
        return numbers.setdefault(found[1], f"${len(numbers) + 1}") if found[1] else "%"

    text = _PLACEHOLDER.sub(number, sql).encode(encoding).replace(_IN_SCHEMA, prefix)
    return text, tuple(numbers), (adapt.PyFormat.AUTO,) * len(numbers)


class Pipeline:
    """What a transaction needs of a cursor. A failure is raised by the call that sends it."""

    def __init__(
        self, connection: psycopg.Connection[Any], pulse: Callable[[bool], None], *, prepare: bool
    ) -> None:
        """`pulse` is told, while it waits, whether anything has moved. It may end the wait."""
        self._connection = connection
        self._pulse = pulse
        self._pgconn = connection.pgconn
        self._encoding = connection.info.encoding
        self._adapter = adapt.Transformer(connection)
        self._may_prepare = prepare
        self._uses: Counter[_Statement] = Counter()
        self._prepared: dict[_Statement, bytes] = {}
        self._named = 0
        self._queued: list[tuple[_Statement, Any, Any, Callable[[], None] | None]] = []
        self._result: Any = None
        self._prefix = b""
        self.sent_at = 0.0
        """When the latest round trip began, by the monotonic clock."""
        self.failure: psycopg.Error | None = None
        """The first since `discard`."""
        self.has_checks = False
        """Whether a statement that was not sent has a reader that must come before the commit."""

    def use_schema(self, schema: str | None) -> None:
        """Naming it in each statement leaves the search path to the user's own statements."""
        self._prefix = b"" if schema is None else f"{quoted(schema)}.".encode(self._encoding)

    @property
    def status(self) -> int:
        """The transaction's, as of the last round trip."""
        return self._pgconn.transaction_status

    @property
    def is_worn(self) -> bool:
        """Whether the server holds so many prepared statements that it is time to reconnect."""
        return self._named > _MOST_STATEMENTS

    @property
    def unsent(self) -> int:
        return len(self._queued)

    @property
    def has_news(self) -> bool:
        """Between round trips, a server speaks mostly to say that it is going."""
        waiting = select.poll()
        waiting.register(self._pgconn.socket, select.POLLIN)
        return bool(waiting.poll(0))

    def queue(
        self,
        sql: str,
        params: Mapping[str, Any] = _NO_VALUES,
        reader: Callable[[], None] | None = None,
        is_check: bool = True,
    ) -> None:
        """`reader` is called by the flush, while the statement's result is the current one."""
        text, names, formats = _numbered(sql, self._prefix, self._encoding)
        adapter = self._adapter
        values = adapter.dump_sequence(list(map(params.__getitem__, names)), formats)
        if reader is not None and is_check:
            self.has_checks = True
        self._queued.append(((text, adapter.types or ()), values, adapter.formats, reader))

    def execute(self, sql: str, params: Mapping[str, Any] = _NO_VALUES) -> "Pipeline":
        self.queue(sql, params)
        self.flush()
        return self

    def discard(self) -> None:
        """Forget what was not sent, and the last result."""
        self._queued, self.has_checks = [], False
        self._result = self.failure = None

    @property
    def rowcount(self) -> int:
        count = self._result.command_tuples
        return -1 if count is None else int(count)

    @property
    def description(self) -> list[tuple[str]]:
        result = self._result
        return [(result.fname(at).decode(self._encoding),) for at in range(result.nfields)]

    def fetchall(self) -> list[tuple[Any, ...]]:
        if not (count := self._result.ntuples):
            return []
        self._adapter.set_pgresult(self._result)
        try:
            return self._adapter.load_rows(0, count, tuple)
        finally:
            self._adapter.set_pgresult(None, set_loaders=False)

    def flush(self) -> None:
        if not self._queued:
            return
        queued, self._queued, self.has_checks = self._queued, [], False
        self.sent_at = time.monotonic()
        new: dict[_Statement, bytes] = {}
        readers: list[tuple[int, Callable[[], None]]] = []
        try:
            self._pgconn.enter_pipeline_mode()
            prepared, send = self._prepared, self._pgconn.send_query_prepared
            for at, (statement, values, formats, reader) in enumerate(queued):
                if statement in prepared:
                    send(prepared[statement], values, formats, _BINARY)
                else:
                    self._send(statement, values, formats, new)
                if reader is not None:
                    readers.append((at + len(new), reader))  # preparing has a result too
            self._pgconn.pipeline_sync()
            results = self._receive()
            self._pgconn.exit_pipeline_mode()
        except BaseException as error:
            # Cut off in the middle of an exchange, the connection is of no more use.
            if not isinstance(error, psycopg.Error):
                with contextlib.suppress(psycopg.Error):
                    self._connection.cancel_safe(timeout=2)
            self._connection.close()
            raise
        if failure := self._failure(results):
            self.failure = self.failure or failure
            # What was prepared may be the cause: a table has changed, or it was deallocated.
            if isinstance(failure, errors.InvalidSqlStatementName | errors.FeatureNotSupported):
                self._prepared.clear()
        else:
            self._prepared.update(new)
        # Readers come first: what one of them raises may be why a later statement failed.
        for at, reader in readers:
            self._result = results[at]
            if self._result.status in _SUCCEEDED:
                reader()
        if failure:
            raise failure
        self._result = results[-1]

    def _send(
        self, statement: _Statement, values: Any, formats: Any, new: dict[_Statement, bytes]
    ) -> None:
        text, types = statement
        name = new.get(statement)
        if name is None and self._is_worth_preparing(statement):
            self._named += 1
            name = new[statement] = f"outlive_{new_id()}".encode()
            self._pgconn.send_prepare(name, text, types)
        if name is None:
            self._pgconn.send_query_params(text, values, types, formats, _BINARY)
        else:
            self._pgconn.send_query_prepared(name, values, formats, _BINARY)

    def _is_worth_preparing(self, statement: _Statement) -> bool:
        # These have no plan to save, and a proxy or a log should be able to read them.
        if not self._may_prepare or statement[0].startswith((b"BEGIN", b"COMMIT")):
            return False
        if len(self._uses) > _MOST_STATEMENTS:
            self._uses.clear()
        self._uses[statement] += 1
        return self._uses[statement] >= _PREPARE_AT

    def _receive(self) -> list[Any]:
        """A result for each statement. Unlike a wait inside libpq, `poll` lets Ctrl-C through."""
        pgconn, socket, waiting = self._pgconn, self._pgconn.socket, select.poll()
        results: list[Any] = []
        self._pulse(True)
        try:
            while pgconn.status == _OK:
                if pgconn.is_busy():
                    unsent = pgconn.flush()
                    if unsent or pgconn.is_busy():  # sending may have read the replies too
                        waiting.register(socket, select.POLLIN | (select.POLLOUT if unsent else 0))
                        self._pulse(bool(waiting.poll(100)))
                        pgconn.consume_input()
                elif (result := pgconn.get_result()) is not None:
                    if result.status == _SYNC:
                        return results
                    results.append(result)
        except psycopg.OperationalError as error:
            raise self._failure(results) or error from None
        raise self._failure(results) or psycopg.OperationalError("the connection is lost")

    def _failure(self, results: list[Any]) -> psycopg.Error | None:
        """The first failure. The server has skipped the statements after it."""
        for result in results:
            if result.status == _FATAL:
                return errors.error_from_result(result, encoding=self._encoding)
        return None
