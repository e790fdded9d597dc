"""Memory in an encrypted ledger: a keyed index, sealed vectors, and the same recall."""

import functools
import random
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from outlive import Ledger, UnreadableValue, WrongKey, generate_key
from outlive.db.schema import meta
from outlive.memory import key_rotation, keyed_terms, words
from outlive.memory.tables import memories, postings, vectors
from outlive.operating import moving

pytestmark = pytest.mark.slow

OLD, NEW = generate_key("old"), generate_key("a-longer-new-id")
FACTS = [
    "Drinks green tea every morning",
    "Allergic to peanuts and to green beans",
    "Flies to Lisbon in May, and drinks tea on the flight",
    "Has two cats",
    "Takes insulin",
]
QUERIES = "green tea", "flight to Lisbon", "insulin cats", "nothing alike"
DICTIONARY = set(words.terms(" ".join(FACTS)))


def embed(texts):
    return [[random.Random(f"{text}{n}").gauss(0, 1) for n in range(16)] for text in texts]


@pytest.fixture
def connect(connect):
    return functools.partial(connect, embed=embed)


def remember(ledger, facts=FACTS, user="ann"):
    ledger.memory.remember_many([{"text": text, "ref": text} for text in facts], user=user)


def answers(ledger):
    return [
        [(one.text, round(one.score, 4)) for one in ledger.memory.recall(query, user="ann")]
        for query in QUERIES
    ]


@pytest.fixture(scope="module")
def expected():
    with Ledger(":memory:", embed=embed) as plain:
        remember(plain)
        return answers(plain)


def raw(ledger, op):
    """Run `op` on the bytes as they are stored, in the shard of the ledger's tenant."""
    backend = ledger._store.database.backend
    return backend.migrate(op, backend.layout.shard_of(ledger.tenant))


def stored_terms(ledger):
    listed = b"".join(row.terms for row in raw(ledger, lambda tx: tx.find(memories)))
    posted = {row.term for row in raw(ledger, lambda tx: tx.find(postings))}
    return posted | {term for (term,) in struct.iter_unpack("<q", listed)}


def plain_vectors(ledger):
    return sum(bool(row.vector) for row in raw(ledger, lambda tx: tx.find(vectors)))


def as_an_older_build_left_it(ledger):
    raw(ledger, lambda tx: tx.update(meta, {"id": 1}, coverage=None))


def test_no_dictionary_reads_the_index_and_recall_is_as_in_a_plain_ledger(connect, expected):
    ledger = connect(OLD, encrypt=True)
    remember(ledger)
    assert answers(ledger) == answers(connect(OLD)) == expected
    assert (stored_terms(ledger) & DICTIONARY, plain_vectors(ledger)) == (set(), 0)
    assert ledger.key_usage() == {"old": 3 * len(FACTS)}
    assert (ledger.memory.unembedded(), ledger.memory.reindex(prune=True)) == (0, 0)
    assert answers(ledger) == expected
    with pytest.raises(WrongKey):  # and not an empty answer
        connect(embed=None).memory.recall("tea", user="ann")

    ledger.memory.remember("Drinks coffee", ref=FACTS[0], user="ann")
    assert connect(OLD, embed=None).memory.recall("morning", user="ann") == []
    for ref in FACTS:
        ledger.memory.forget(ref=ref, user="ann")
    assert (stored_terms(ledger), ledger.key_usage()) == (set(), {})


def test_equal_words_have_other_terms_for_each_user_and_tenant(connect):
    ledger = connect(OLD, encrypt=True, embed=None)
    views = [(ledger, "ann"), (ledger, "bob"), (ledger.scoped("acme"), "ann")]
    terms = set()
    for view, user in views:
        id = bytes.fromhex(view.memory.remember("insulin", user=user).id)
        terms.update(
            keyed_terms.unpack(raw(view, lambda tx, id=id: tx.get(memories, key=id).terms))
        )
    assert len(terms) == len(views)


@pytest.mark.parametrize("start", ["plain", "encrypted by an older build", "keyed"])
def test_recall_is_the_same_at_every_step_of_a_rotation(connect, expected, monkeypatch, start):
    if start != "plain":
        (opener := connect(OLD, encrypt=True)).runs.list()
        if start != "keyed":
            as_an_older_build_left_it(opener)
    remember(live := connect(NEW, OLD))
    if start != "keyed":  # as processes of an older build search for them
        assert (stored_terms(live), plain_vectors(live)) == (DICTIONARY, len(FACTS))
        assert live.key_usage()[None] >= 2 * len(FACTS)
    before, walk, steps = stored_terms(live), key_rotation._walk, []

    def interrupted(store, table, limit, visit):
        def step(rows):
            unchanged = stored_terms(live), plain_vectors(live)
            yield from visit(rows)
            if (stored_terms(live), plain_vectors(live)) != unchanged:
                raise InterruptedError

        return walk(store, table, 3, step)

    with monkeypatch.context() as patch:
        patch.setattr(key_rotation, "_walk", interrupted)
        while True:
            try:
                live.reencrypt()
                break
            except InterruptedError:
                steps.append(answers(live))
    assert steps == [expected] * (2 if start == "keyed" else 4)
    after = connect(NEW)
    assert (answers(after), plain_vectors(after)) == (expected, 0)
    assert stored_terms(after) & before <= {int.from_bytes(keyed_terms._KEYED, "little")}
    assert after.key_usage() == {"a-longer-new-id": 3 * len(FACTS)}
    assert after.reencrypt() == 0


def test_rotation_under_live_writes_leaves_a_whole_index(connect, monkeypatch):
    monkeypatch.setattr(key_rotation, "STEP", 2)
    live, stop = connect(OLD, NEW), threading.Event()
    remember(live)

    def keep_writing():
        while not stop.is_set():
            for ref in FACTS:
                live.memory.remember("Something else", ref=ref, user="ann")
                remember(live, [ref])

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(keep_writing)
        try:
            for keys in [(OLD, NEW), (NEW, OLD)]:
                connect(*keys).reencrypt()
        finally:
            stop.set()
    writer.result()
    after = connect(NEW, embed=None)
    with Ledger(":memory:") as plain:
        remember(plain)
        assert answers(after) == answers(plain)
    assert set(after.key_usage()) == {"a-longer-new-id"}
    assert len(raw(after, lambda tx: tx.find(postings))) == len(DICTIONARY)


def test_a_damaged_vector_is_passed_over_until_reindex_replaces_it(connect, expected):
    remember(ledger := connect(OLD, encrypt=True))
    row = raw(ledger, lambda tx: tx.find(vectors)[0])
    raw(ledger, lambda tx: tx.change(vectors, row, sealed=row.sealed[:-1]))
    assert ledger.memory.recall("tea morning", user="ann")[0].text == FACTS[0]
    with pytest.raises(UnreadableValue, match="1 in outlive_memory_vectors"):
        connect(NEW, OLD).reencrypt()
    both = connect(NEW, OLD)
    assert (both.memory.reindex(), answers(both), both.reencrypt()) == (1, expected, 0)


def test_pgvector_compares_the_plain_vectors_beside_the_sealed(postgres_url, expected):
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        if not admin.execute("SELECT FROM pg_available_extensions WHERE name = 'vector'").rowcount:
            pytest.skip("This PostgreSQL server does not have pgvector installed.")
        admin.execute("CREATE EXTENSION vector")
    with Ledger(postgres_url, embed=embed) as plain:
        remember(plain, FACTS[:2])
    with Ledger(postgres_url, embed=embed, keys=OLD, encrypt=True) as ledger:
        remember(ledger, FACTS[2:])
        assert (plain_vectors(ledger), answers(ledger)) == (2, expected)


def test_keyed_memory_moves_to_postgres_without_its_key(sqlite_url, postgres_url, expected):
    with Ledger(sqlite_url, keys=OLD, encrypt=True, embed=embed) as old:
        remember(old)
    with Ledger(sqlite_url) as old, Ledger(postgres_url) as new:
        moving.move_to_postgres(old, new)
    with Ledger(postgres_url, keys=OLD, embed=embed) as new:
        assert answers(new) == expected
        assert raw(new, lambda tx: tx.get(meta, id=1).coverage) == "all"
