"""Moving in: copy the threads of a framework's stock store into a ledger, then compare both sides.

Each adapter has an `Importer`, registered in the entry-point group `outlive.importers`.
"""

import asyncio
import contextlib
import os
import sqlite3
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Literal, Protocol

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from outlive.base.extras import install_command, needs_extra
from outlive.db.location import Location, PostgresServer, SqliteFile, locate
from outlive.errors import ConfigurationError, DatabaseError, OutliveError, UsageError
from outlive.ledger import Ledger


class SourceError(OutliveError):
    """The store to import from cannot be read."""


class ImportConflict(OutliveError):
    """The ledger holds something else under this thread's id. It was left as it is."""


@dataclass(frozen=True)
class Source:
    """A stock store's database or folder, known to exist. `str` of it shows no password."""

    location: Location | Path
    path: Path | None
    """The folder. For SQLite, a private copy of the file, since stock stores write when opened."""
    options: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return str(self.location)

    def url(self, driver: str | None = None) -> str:
        """The URL, password included, for `driver` (such as "aiosqlite" or "psycopg")."""
        plus = f"+{driver}" if driver else ""
        if isinstance(self.location, PostgresServer):
            url = self.location.url.set(drivername=f"postgresql{plus}")
        else:
            url = sa.URL.create(f"sqlite{plus}", database=str(self.path))
        return url.render_as_string(hide_password=False)

    def columns(self, table: str) -> list[str]:
        """The names of a table's columns; none if there is no such table."""
        with self._connect() as connection:
            found = sa.inspect(connection)
            return [c["name"] for c in found.get_columns(table)] if found.has_table(table) else []

    def require(self, store: str, *tables: str) -> None:
        """Call this first: a stock store would create its tables in the wrong database."""
        for table in tables:
            if not self.columns(table):
                raise SourceError(f"{self} has no table {table!r}, so it is not {store}.")

    def distinct(self, table: str, *columns: str, **where: str) -> list[tuple[Any, ...]]:
        """The distinct values of `columns`, sorted, for stores that cannot list their threads."""
        wanted: list[sa.ColumnClause[Any]] = [sa.column(name) for name in columns]
        query = sa.select(*wanted).select_from(sa.table(table)).distinct().order_by(*wanted)
        query = query.where(*(sa.column(name) == value for name, value in where.items()))
        with self._connect() as connection:
            return [tuple(row) for row in connection.execute(query)]

    def explain(self, error: BaseException) -> str:
        """An error on one line, without the password."""
        if isinstance(self.location, PostgresServer):
            text = self.location.scrub(error)
        else:
            text = " ".join(str(getattr(error, "orig", None) or error).split())
        return text if isinstance(error, OutliveError) else f"{type(error).__name__}: {text}"

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        try:
            url = self.url(None if self.path else "psycopg")
            with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
                yield connection
        except ImportError:
            raise ConfigurationError(
                f"Reading PostgreSQL needs its driver: {install_command('postgres')}"
            ) from None
        except DBAPIError as error:
            raise SourceError(f"{self} cannot be read. {self.explain(error)}") from None


class Importer(Protocol):
    """An open stock store and the ledger that it goes to.

    One whose store is a folder of files says so with a class attribute, `reads_folder = True`.
    """

    options: Sequence[str]
    """A class attribute: the names that `Source.options` may hold."""

    @classmethod
    def open(cls, source: Source, ledger: Ledger) -> AbstractAsyncContextManager["Importer"]:
        """Open the store without changing it, or raise `SourceError`."""

    async def threads(self) -> Sequence[Any]:
        """A handle for each thread, or other unit that is copied. `str` of it is shown."""

    async def copy(self, thread: Any, /) -> bool:
        """Copy what the ledger lacks of one thread; False if it lacked nothing.

        It may be killed at any point and called again. It overwrites nothing that was written
        to the ledger since, and raises `ImportConflict` where the two sides have parted.
        """

    async def compare(self, thread: Any, /) -> str | None:
        """Read both sides again: None if the ledger has all of the thread, else what differs."""


@dataclass
class Report:
    total: int = 0
    copied: int = 0
    """Threads of which this run copied something."""
    problems: dict[str, str] = field(default_factory=dict)
    """For each thread that could not be copied, or that differs, the reason."""


Progress = Callable[[Literal["copy", "compare"], int, int], None]
"""Told the phase, how many threads it has done, and how many it has."""


def find_importer(framework: str) -> type[Importer]:
    known = entry_points(group="outlive.importers")
    if framework not in known.names:
        names = ", ".join(sorted(known.names))
        # Not repeated, since it may be a URL in the wrong place.
        raise UsageError(f"The framework must be one of {names}; it comes before the source.")
    with needs_extra(framework):
        return known[framework].load()  # type: ignore[no-any-return]


async def import_threads(
    importer: type[Importer],
    source: str | Path,
    ledger: Ledger,
    *,
    options: Mapping[str, str] | None = None,
    progress: Progress = lambda *_: None,
) -> Report:
    """Copy every thread of `source`, then compare each. A bad thread does not stop the others."""
    options = options or {}
    if unknown := sorted(set(options) - set(importer.options)):
        takes = ", ".join(importer.options) or "none"
        raise UsageError(f"Unknown option {unknown[0]!r}. This importer takes: {takes}.")
    if not str(source).strip():
        raise UsageError("The source is empty. Give the stock store's path or URL.")
    location = _folder(source) if getattr(importer, "reads_folder", False) else locate(source)
    report = Report()

    async with _opened(importer, location, ledger, options) as (store, opened, threads):
        for done, thread in enumerate(threads):
            progress("copy", done, len(threads))
            with _noting(report, thread, opened):
                report.copied += await store.copy(thread)
        progress("copy", len(threads), len(threads))

    # Opened afresh, so that whatever was written to the source meanwhile shows as a difference.
    async with _opened(importer, location, ledger, options) as (store, opened, threads):
        report.total = len(threads)
        for done, thread in enumerate(threads):
            progress("compare", done, len(threads))
            with _noting(report, thread, opened):
                if difference := await store.compare(thread):
                    report.problems.setdefault(str(thread), difference)
        progress("compare", len(threads), len(threads))
    return report


def _folder(source: str | Path) -> Path:
    folder = Path(os.path.expanduser(source))
    if not os.path.isdir(folder):
        # Not repeated, since it may be a URL with a password.
        raise SourceError("The source is not a folder. Give the stock store's storage_path.")
    return folder


@contextlib.contextmanager
def _noting(report: Report, thread: object, source: Source) -> Iterator[None]:
    try:
        yield
    except (DatabaseError, ConfigurationError):
        raise  # the ledger is at fault, so every other thread would fail too
    except Exception as error:
        report.problems.setdefault(str(thread), source.explain(error))


@contextlib.asynccontextmanager
async def _opened(
    importer: type[Importer], location: Location | Path, ledger: Ledger, options: Mapping[str, str]
) -> AsyncIterator[tuple[Importer, Source, Sequence[Any]]]:
    async with contextlib.AsyncExitStack() as stack:
        path = location if isinstance(location, Path) else None
        if isinstance(location, SqliteFile):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="outlive-import-"))
            path = Path(folder) / "source.db"
            await asyncio.to_thread(_snapshot, location, path)
        source = Source(location, path, options)
        try:
            store = await stack.enter_async_context(importer.open(source, ledger))
            threads = await store.threads()
        except OutliveError:
            raise
        except Exception as error:
            raise SourceError(f"{source} cannot be read. {source.explain(error)}") from None
        yield store, source, threads


def _snapshot(location: SqliteFile, to: Path) -> None:
    if location.path is None or not location.path.is_file():
        raise SourceError(f"There is no file {location}. Check the source's path.")
    to.touch(0o600)
    try:
        with (
            contextlib.closing(sqlite3.connect(f"{location.path.as_uri()}?mode=ro", uri=True)) as a,
            contextlib.closing(sqlite3.connect(to)) as b,
        ):
            a.backup(b)
    except sqlite3.Error as error:
        raise SourceError(f"{location} cannot be copied to {to.parent}: {error}.") from None
