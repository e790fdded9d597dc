"""`OutliveStore` finds what LangGraph's database stores find, in their order."""

import contextlib

import pytest
from langgraph.store.postgres import PostgresStore
from langgraph.store.sqlite import SqliteStore

from outlive_langgraph import OutliveStore

pytestmark = pytest.mark.slow

ITEMS = [
    (("a", "b"), "one", {"n": 1, "s": "10", "u": {"id": 1}, "l": [{"x": 1, "y": 2}]}),
    (("a",), "two", {"n": 2, "s": "9", "u": {"id": 2}, "l": [{"x": 1}]}),
    (("a", "b"), "three", {"n": 3, "v.id": 1}),
    (("a-b",), "four", {"n": 4, "s": "x"}),
    (("a",), "five", {"n": 5, "u": 5}),
    (("a", "b"), "one", {"n": 1, "s": "10", "u": {"id": 1}, "l": [{"x": 1, "y": 2}], "new": 1}),
]
FILTERS = [
    *[None, {"n": 2}, {"n": {"$gt": 1, "$lte": 3}}, {"u": {}}],
    *[{"n": {"$ne": 2}}, {"s": {"$ne": "9"}}, {"s": {"$ne": None}}],
    *[{"s": {"$gt": "10"}}, {"s": {"$lt": "9"}}, {"l": [{"x": 1}]}, {"l": ({"x": 1},)}],
]
# Where the two disagree, an item that either finds is found.
OWN_FILTERS = {
    SqliteStore: [{"u.id": 1}, {"u.id": {"$gte": 1}}, {"u.id": {"$ne": 1}}, {"s": None}],
    PostgresStore: [{"v.id": 1}, {"u": {"$eq": {"id": 1}}}],
}


def found(store, *args, **options):
    return [(item.namespace, item.key, item.value) for item in store.search(*args, **options)]


@contextlib.contextmanager
def stock_store(url):
    kind, address = (
        (PostgresStore, url) if url.startswith("postgres") else (SqliteStore, ":memory:")
    )
    with kind.from_conn_string(address) as store:
        store.setup()
        yield store


def test_searches_give_the_same_items_in_the_same_order(ledger, url):
    ours = OutliveStore(ledger)
    with stock_store(url) as stock:
        for second, (namespace, key, value) in enumerate(ITEMS):
            stock.put(namespace, key, value)
            ours.put(namespace, key, value)
            if isinstance(stock, SqliteStore):  # its clock has only whole seconds
                at = f"2026-01-01 00:00:0{second}"
                stock.conn.execute("UPDATE store SET updated_at = ? WHERE key = ?", (at, key))
        for filter in (*FILTERS, *OWN_FILTERS[type(stock)]):
            for prefix in ((), ("a",)):
                expected = found(stock, prefix, filter=filter)
                assert expected and found(ours, prefix, filter=filter) == expected, filter
        for page in ({"limit": 2}, {"offset": 1, "limit": 2}, {"limit": 1, "filter": {"n": 2}}):
            assert found(ours, (), **page) == found(stock, (), **page)
        assert found(ours, (), query="unheard of") == found(stock, (), query="unheard of")
        if isinstance(stock, SqliteStore):  # PostgreSQL's order is that of its collation
            assert ours.list_namespaces() == stock.list_namespaces()
