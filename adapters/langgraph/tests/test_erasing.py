"""`erase` and the namespaces that an application says are a user's."""

import pytest

from outlive import Ledger, UsageError
from outlive.cli import main
from outlive_langgraph import OutliveStore

PATTERNS = [("users", "{user}"), ("orgs", "*", "user-{user}"), ("memories", "team", "{user}")]
ANNS = [
    ("users", "ann"),
    ("users", "ann", "deep", "er"),
    ("orgs", "acme", "user-ann", "notes"),
    ("memories", "team", "ann"),
    ("memories", "ann"),
]
OTHERS = [("users",), ("users", "anna"), ("users", "bob", "ann"), ("orgs", "ann"), ("ann",)]


def fill(ledger, namespaces):
    store = OutliveStore(ledger)
    for namespace in namespaces:
        store.put(namespace, "k", {"text": "Takes insulin"})


def left(ledger):
    return set(OutliveStore(ledger).list_namespaces())


@pytest.mark.slow
def test_declared_namespaces_go_with_earlier_items_and_without_the_code(ledger, url):
    acme = ledger.scoped("acme")
    fill(ledger, ANNS + OTHERS), fill(acme, ANNS)
    assert OutliveStore(ledger, user_namespaces=PATTERNS).get(("users", "ann"), "k")
    with Ledger(url) as other_process:
        assert other_process.erase(user="ann").memories == len(ANNS)
        assert (left(ledger), left(acme)) == (set(OTHERS), set(ANNS))
        other_process.scoped("acme").erase(user="ann")
        assert left(acme) == set()


@pytest.mark.slow
def test_a_users_id_is_text_and_never_a_pattern(sqlite_url):
    with Ledger(sqlite_url) as ledger:
        OutliveStore(ledger, user_namespaces=[("users", "{user}")])
        fill(ledger, [("users", label) for label in ("ann", "*", "a%2Eb", "a", "{user}")])
        assert [ledger.erase(user=user).memories for user in ("*", "a.b", "{user}", "%")] == [
            1,
            1,
            1,
            0,
        ]
        assert left(ledger) == {("users", "ann"), ("users", "a")}


@pytest.mark.slow
def test_an_erasure_takes_namespaces_of_its_own(sqlite_url):
    with Ledger(sqlite_url) as ledger:
        fill(ledger, [("users", "ann"), ("by-hash", "7f3a"), ("by-hash", "0000"), ("ann", "x")])
        assert ledger.erase(user="ann", namespaces=[("by-hash", "7f3a")]).memories == 1
        given = ["--namespace", "users.{user}", "--namespace", "{user}"]
        with pytest.raises(SystemExit, match="0"):
            main(["erase", "--user", "ann", "--yes", "--url", sqlite_url, *given])
        assert left(ledger) == {("by-hash", "0000")}


@pytest.mark.slow
def test_a_declaration_is_its_tenants_and_can_be_withdrawn(ledger):
    acme, pattern = ledger.scoped("acme"), ("users", "{user}")
    store = OutliveStore(acme, user_namespaces=[pattern])
    fill(ledger, ANNS[:1]), fill(acme, ANNS[:1])
    assert (ledger.erase(user="ann").memories, acme.erase(user="ann").memories) == (0, 1)
    fill(acme, ANNS[:1])
    assert (store.disown(pattern), store.disown(pattern)) == (True, False)
    assert acme.erase(user="ann").memories == 0


@pytest.mark.parametrize(
    "given",
    [
        "users.{user}",
        ("users", "{user}"),
        [()],
        [("*",)],
        [("users", "{user_id}")],
        [("a.b", "{user}")],
        [("u*", "{user}")],
        [(1, "{user}")],
        [("", "{user}")],
        None,
    ],
)
def test_what_is_no_list_of_namespaces_is_refused(given):
    ledger = Ledger(":memory:")
    with pytest.raises(UsageError):
        OutliveStore(ledger, user_namespaces=given)
    with pytest.raises(UsageError):
        ledger.erase(user="ann", namespaces=given)


def test_a_declaration_that_is_the_same_for_all_users_is_refused():
    with pytest.raises(UsageError, match="must have"):
        OutliveStore(Ledger(":memory:"), user_namespaces=[("users",)])
