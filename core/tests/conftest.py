import pytest
from forking import fork
from sqlalchemy import Double

from outlive import Ledger
from outlive.base import flow
from outlive.db.declared import metadata
from outlive_conformance.proxy import Proxy


@pytest.fixture
def connect(url):
    """Opens the database again, with these keys and options, until the test ends."""
    opened = []

    def connect(*keys, **options):
        opened.append(Ledger(url, keys=list(keys) or None, **options))
        return opened[-1]

    yield connect
    for ledger in opened:
        ledger.close()


@pytest.fixture
def proxy(postgres_url):
    with Proxy(postgres_url) as proxy:
        yield proxy


@pytest.fixture
def age(ledger):
    """Move every stored time back, as if that many seconds had passed."""

    def age(seconds):
        def shift(tx):
            for table in metadata.tables.values():
                times = {
                    column.name: column - seconds
                    for column in table.c
                    if isinstance(column.type, Double) and column.name.endswith(("at", "deadline"))
                }
                if times and table.name != "outlive_commits":
                    tx.execute(table.update().values(times))

        flow.run(ledger._store.write(shift, fenced=False))

    return age


@pytest.fixture
def spawn():
    children = []

    def spawn(target):
        children.append(fork.Process(target=target))
        children[-1].start()
        return children[-1]

    yield spawn
    for child in children:
        child.kill()
        child.join()


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(ledger, sent):
    @ledger.effect(intent="send:{what}")
    async def send(what):
        sent.append(what)

    return send
