"""The database goes away, and comes back."""

import contextlib
import os
import resource
import secrets
import sqlite3
import threading
from collections.abc import Callable, Iterator

from outlive.db.declared import metadata
from outlive_conformance.databases import File
from outlive_conformance.outage import Fault, keep_result, on_postgres, outlast, ride_out
from outlive_conformance.protocol import NotApplicable
from outlive_conformance.proxy import Proxy
from outlive_conformance.scenario import scenario
from outlive_conformance.servers import OwnServer, pgbouncer
from outlive_conformance.stage import Stage

Meet = Callable[..., None]

LENGTHS: dict[str, dict[str, object]] = {"brief": {"meet": ride_out}, "long": {"meet": outlast}}
_ALSO_POOLED = {**LENGTHS, "behind-pooler": {"meet": ride_out, "pooled": True}}
_ROUND_THE_EFFECT = {"brief": ["before-record-1"], "long": ["after-effect-1"]}


def _reach(url: str, schema: str, pooled: bool) -> contextlib.AbstractContextManager[str]:
    return pgbouncer(url, schema) if pooled else contextlib.nullcontext(url)


@scenario(
    "P1",
    "P2",
    "P4",
    variants=_ALSO_POOLED,
    kills={**_ROUND_THE_EFFECT, "behind-pooler": ["before-record-1"]},
    sweep="before-commit",
    fault=True,
    stops_server=True,
)
def server_crash(stage: Stage, meet: Meet, pooled: bool = False) -> None:
    """PostgreSQL is stopped in immediate mode under a run, and started again."""
    site = on_postgres(stage)
    assert isinstance(site, OwnServer)
    with _reach(site.url, site.name, pooled) as url:
        meet(stage, Fault(site.server.stop, site.server.start), url)


@scenario(
    "P1", "P2", "P4", variants=LENGTHS, kills=_ROUND_THE_EFFECT, sweep="before-commit", fault=True
)
def connections_cut(stage: Stage, meet: Meet) -> None:
    """Every connection to PostgreSQL is cut under a run, and new ones are refused for a time."""
    with Proxy(on_postgres(stage).url) as proxy:
        meet(stage, _cutting(proxy), proxy.url)


def _cutting(proxy: Proxy) -> Fault:
    def cut() -> None:
        proxy.refusing = True
        proxy.cut()

    return Fault(cut, lambda: setattr(proxy, "refusing", False))


@scenario(
    "P2",
    "P3",
    variants={"started": {"doubted": False}, "unknown": {"doubted": True}},
    kills=["after-effect-1"],
    fault=True,
)
def result_outlasts_outage(stage: Stage, doubted: bool) -> None:
    """A result that the database could not take in time is stored once it is back."""
    if stage.backend == "sqlite":
        with _full_file(stage) as fault:
            keep_result(stage, fault, doubted=doubted)
    else:
        with Proxy(on_postgres(stage).url) as proxy:
            keep_result(stage, _cutting(proxy), proxy.url, doubted=doubted)


@scenario(
    "P1",
    "P2",
    "P4",
    variants=_ALSO_POOLED,
    kills=["before-commit-1", "before-record-1"],
    sweep="before-commit",
    fault=True,
)
def commit_reply_lost(stage: Stage, meet: Meet, pooled: bool = False) -> None:
    """PostgreSQL commits, and the connection breaks before its reply arrives."""
    site, armed = on_postgres(stage), list[threading.Event]()
    with Proxy(site.url) as proxy, _reach(proxy.url, site.name, pooled) as url:
        fault = Fault(
            lambda: armed.append(proxy.drop_commit_reply(then_refuse=meet is outlast)),
            lambda: setattr(proxy, "refusing", False),
            lambda: armed[0].is_set(),
        )
        meet(stage, fault, url)


@scenario(
    "P1", "P2", "P4", kills=["after-model-1", "after-effect-1"], sweep="after-commit", fault=True
)
def full_disk(stage: Stage) -> None:
    """The disk fills up under a run, and is cleared later."""
    with (_full_file if stage.backend == "sqlite" else _full_server)(stage) as fault:
        outlast(stage, fault)


@contextlib.contextmanager
def _full_file(stage: Stage) -> Iterator[Fault]:
    """The kernel lets the log grow by less than a page, so the next commit is torn."""
    if not hasattr(resource, "prlimit"):
        raise NotApplicable("It needs Linux, to limit the size of another process's files.")
    assert isinstance(stage.site, File)
    log, usual = f"{stage.site.path}-wal", resource.getrlimit(resource.RLIMIT_FSIZE)
    # The limit holds for all the process's files, so the log must be the largest.
    stage.ledger.signal("ballast", secrets.token_hex(200_000))

    def limit(size: int) -> None:
        resource.prlimit(stage.processes[1].pid, resource.RLIMIT_FSIZE, (size, usual[1]))

    yield Fault(lambda: limit(os.path.getsize(log) + 1000), lambda: limit(usual[0]))


# A sequence is the switch, because setting one waits for no lock and shows at once.
_FULL_DISK = """
CREATE SEQUENCE disk MINVALUE 0;
CREATE FUNCTION full_disk() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF (SELECT last_value FROM disk) = 1 THEN
        RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device';
    END IF;
    RETURN NULL;
END $$;
"""
_ON_TABLE = "CREATE TRIGGER full_disk AFTER INSERT OR UPDATE ON {} EXECUTE FUNCTION full_disk();"


@contextlib.contextmanager
def _full_server(stage: Stage) -> Iterator[Fault]:
    """Triggers give the server's own error, in the middle of a transaction."""
    site = on_postgres(stage)
    tables = metadata.tables.keys() - {"outlive_commits"}
    site.execute(_FULL_DISK + "".join(map(_ON_TABLE.format, tables)))
    try:
        yield Fault(
            lambda: site.execute("SELECT setval('disk', 1)"),
            lambda: site.execute("SELECT setval('disk', 0)"),
        )
    finally:
        for process in stage.processes.values():
            process.kill()  # one may hold a lock on a table
        site.execute("DROP FUNCTION full_disk CASCADE; DROP SEQUENCE disk")


@scenario(
    "P1", "P2", "P4", variants=LENGTHS, kills=["after-effect-1"], sweep="after-commit", fault=True
)
def locked_file(stage: Stage, meet: Meet) -> None:
    """Another program takes the SQLite file's write lock under a run, and keeps it for a time."""
    if not isinstance(stage.site, File):
        raise NotApplicable("It is about SQLite.")
    other = sqlite3.connect(stage.site.path, 0, isolation_level=None, check_same_thread=False)

    locked = threading.Event()

    def lock() -> None:
        while not locked.is_set() and not stage.service.dead:
            try:
                other.execute("BEGIN IMMEDIATE")
                locked.set()
            except sqlite3.OperationalError:
                stage.wait_until(lambda: False, 0.01)  # lets a commit under way report itself

    with contextlib.closing(other):
        meet(stage, Fault(lock, other.rollback, locked.is_set))
