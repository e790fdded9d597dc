"""What the two databases implement: the open connections and threads of one process."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias, TypeVar

from outlive.base.names import new_id
from outlive.db.cipher import Encryption
from outlive.db.layout import Layout, Where
from outlive.db.schema import BUILD, FILLING, MOVED
from outlive.db.tx import Tx
from outlive.errors import DatabaseUnavailable, SchemaMismatch

T = TypeVar("T")
Op: TypeAlias = Callable[[Tx], T]


class ShardAway(DatabaseUnavailable):
    """The coordinator has lost this shard's node. A read by the shard's number does not wait."""


class Backend(ABC):
    """Constructing one does no I/O; the first operation connects and brings the schema up."""

    def __init__(self, threads: int, encryption: Encryption) -> None:
        self.encryption = encryption
        self.layout = Layout()
        self.is_laid_out = True
        """If not, `layout` has only the first shard, until an operation has opened the ledger."""
        self.has_older_beside = False
        """Whether, as of opening, a write has first to shut out `older_builds`."""
        self.large_records: dict[int, str | None] = {}
        """By shard, that column of `outlive_meta` as a write last read it."""
        self.owner = new_id()
        """What this process signs its leases with."""
        self.threads = ThreadPoolExecutor(threads, thread_name_prefix="outlive")

    def own_schema(self) -> str | None:
        """None for the search path's. If an engine has implied one, the first call connects."""
        return None

    @abstractmethod
    def read(self, op: Op[T], single: bool, where: Where = 0) -> T:
        """Run `op` on one snapshot. With `single` it has one statement, so needs no transaction."""

    @abstractmethod
    def write(self, op: Op[T], where: Where = 0) -> T:
        """Run `op` in a transaction, and return once that is on disk."""

    @abstractmethod
    def submit(self, op: Op[T], where: Where = 0) -> Future[T]:
        """`write`, from another thread."""

    @abstractmethod
    def write_urgently(self, op: Op[T], where: Where = 0) -> T:
        """`write`, without waiting for a pooled connection."""

    @abstractmethod
    def migrate(self, op: Op[T], shard: int = 0) -> T:
        """Run `op` alone among migrations, whatever state the schema is in."""

    def scrub(self, rebuild: bool) -> bool:
        """Clear our own files of what was deleted. False if a reader keeps it in the log."""
        return True

    @abstractmethod
    def is_dead(self, owner: str) -> bool:
        """Whether the process that signed with `owner` has provably ended."""

    def hurry(self, within: float) -> None:  # noqa: B027
        """The process is ending: after so many seconds, wait no more for a server that is away."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def before_fork(self) -> None: ...

    @abstractmethod
    def after_fork(self, in_child: bool) -> None: ...


def check_build(oldest_build: int) -> None:
    if oldest_build == MOVED:
        raise SchemaMismatch(
            "This ledger has moved to PostgreSQL: give this process its new URL. "
            "If `outlive migrate --from` was interrupted, run it again."
        )
    if oldest_build == FILLING:
        raise SchemaMismatch(
            "`outlive migrate --from` has not finished filling this ledger. "
            "If it was interrupted, run it again."
        )
    if oldest_build > BUILD:
        raise SchemaMismatch(
            f"The database needs Outlive schema {oldest_build} or later, and this build has "
            f"{BUILD}. Upgrade Outlive in this process."
        )
