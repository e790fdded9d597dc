"""Fixtures for every test: an empty database of each kind, and no traffic beyond loopback."""

import os
import shutil

import pytest

from outlive import Ledger
from outlive_conformance import postgres

os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    NO_GCE_CHECK="true",
)
for name in ("OUTLIVE_URL", "OUTLIVE_KEYS"):
    os.environ.pop(name, None)

NO_POSTGRES = (
    "PostgreSQL tests were SKIPPED: install the server (Debian: apt-get install postgresql), "
    "or set OUTLIVE_TEST_POSTGRES to the URL of one that may create databases."
)


def has_postgres():
    return bool(os.environ.get("OUTLIVE_TEST_POSTGRES") or postgres.find_binaries())


def pytest_configure(config):
    config.addinivalue_line("markers", "unmigrated: its ledger's database starts without tables")
    config.addinivalue_line("markers", "patience(seconds): how long an `impatient` replay waits")
    if os.environ.get("CI") == "true" and not has_postgres():
        raise pytest.UsageError(f"With CI=true this is a failure. {NO_POSTGRES}")


def pytest_terminal_summary(terminalreporter):
    if not has_postgres():
        terminalreporter.write_line(NO_POSTGRES, yellow=True, bold=True)


@pytest.fixture(scope="session")
def postgres_server():
    """The URL of a server on which databases may be created."""
    if given := os.environ.get("OUTLIVE_TEST_POSTGRES"):
        yield given
    elif binaries := postgres.find_binaries():
        with postgres.Server(binaries) as server:
            yield server.url
    else:
        pytest.skip(NO_POSTGRES)


@pytest.fixture
def own_postgres_server():
    """A server for one test, which may stop and start it."""
    if not (binaries := postgres.find_binaries()):
        pytest.skip("This test restarts PostgreSQL, so it needs the server's binaries.")
    with postgres.Server(binaries) as server:
        yield server


def migrate(url):
    with Ledger(url) as ledger:
        ledger.runs.list()
    return url


@pytest.fixture(scope="session")
def migrated_database(postgres_server):
    with postgres.scratch_database(postgres_server) as url:
        yield migrate(url)


@pytest.fixture(scope="session")
def migrated_file(tmp_path_factory):
    return migrate(tmp_path_factory.mktemp("migrated") / "outlive.db")


def is_given_a_ledger(request):
    """Such a test gets a copy of a migrated database, since migrating would be most of its time."""
    ledgers = {"ledger", "sqlite_ledger", "book", "world", "either_world"}
    return ledgers & set(request.fixturenames) and not request.node.get_closest_marker("unmigrated")


@pytest.fixture
def postgres_url(request, postgres_server):
    original = request.getfixturevalue("migrated_database") if is_given_a_ledger(request) else None
    with postgres.scratch_database(postgres_server, original) as url:
        yield url


@pytest.fixture
def sqlite_url(request, tmp_path):
    if is_given_a_ledger(request):
        shutil.copyfile(request.getfixturevalue("migrated_file"), tmp_path / "outlive.db")
    return f"sqlite:///{tmp_path / 'outlive.db'}"


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def ledger(url):
    with Ledger(url) as ledger:
        yield ledger


@pytest.fixture
def sqlite_ledger(sqlite_url):
    """For rules that do not depend on the database."""
    with Ledger(sqlite_url) as ledger:
        yield ledger


@pytest.fixture
def book(sqlite_url):
    """A ledger like those of a `BankWorld`'s children: on SQLite, with a short lease."""
    with Ledger(sqlite_url, lease=1) as ledger:
        yield ledger


@pytest.fixture
def impatient(request, monkeypatch):
    """A replay that stands still counts as diverged in a moment, and not after seconds."""
    mark = request.node.get_closest_marker("patience")
    monkeypatch.setattr("outlive.kernel.trail.PATIENCE", mark.args[0] if mark else 0.2)
