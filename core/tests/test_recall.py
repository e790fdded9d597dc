"""Finding memories: by words, and with an embedder."""

import random
from datetime import datetime

import psycopg
import pytest

from outlive import EmbeddingFailed, Ledger, UsageError
from outlive.base import flow
from outlive.memory import vectors, words

TOPICS = [("tea", "coffee", "beverage"), ("dog", "cat", "pet"), ("oslo", "rome", "city")]


def by_topic(texts):
    return [[sum(w in text.lower() for w in topic) for topic in TOPICS] + [0.1] for text in texts]


def backwards(texts):
    return [vector[::-1] for vector in by_topic(texts)]


def recalled(ledger, query, user="ann", **options):
    return [memory.text for memory in ledger.memory.recall(query, user=user, **options)]


FINDS = {
    "books flights early": ["flight", "BOOKED", "what's the flight?"],
    "我喜欢喝绿茶": ["我喜欢喝什么茶?", "茶"],
    "私はPythonでコーヒーを注文する": ["python", "コーヒー", "ｺｰﾋｰ"],
    "저는 녹차를 좋아해요": ["녹차", "차"],
    "ฉันชอบกินข้าวผัด": ["ข้าว"],
    "Crème brûlée in Zürich, Straße 5, Tromsø": ["creme", "zurich", "STRASSE", "tromso"],
    "a cafe nearby": ["café", "cafe\u0301"],
    "Читает старые книги": ["книга"],
    "मुझे चाय पसंद है": ["चाय"],
    "bought shoes for the children": ["buy", "child"],
    "The Who": ["the who"],
}


def test_words_are_found_in_any_script_form_and_accent(ledger):
    ledger.memory.remember_many(list(FINDS), user="ann")
    for text, queries in FINDS.items():
        for query in queries:
            assert recalled(ledger, query)[:1] == [text], query
    assert recalled(ledger, "who is the fligh?") == []


def test_a_query_is_text_and_never_syntax(ledger):
    ledger.memory.remember_many(["likes tea", "likes coffee"], user="ann")
    for query in ['"tea', "tea*", "-tea", "NOT tea", "text:tea", "tea & !(", "tea'; --", "%tea_"]:
        assert recalled(ledger, query) == ["likes tea"]
    for query in ["", " ", "*", "%", '"', "\0", "🍵"]:
        assert recalled(ledger, query) == []
    assert recalled(ledger, "tea " + " ".join(f"w{n}" for n in range(5000))) == ["likes tea"]


def test_rarity_is_counted_among_the_users_own_memories(ledger):
    for user, rare, common in [("ann", "tea", "jazz"), ("bob", "jazz", "tea")]:
        ledger.memory.remember_many([f"{rare} fan", *[f"{common} fan"] * 5], user=user)
    assert recalled(ledger, "tea jazz", "ann")[0] == "tea fan"
    assert recalled(ledger, "tea jazz", "bob")[0] == "jazz fan"


def test_a_memory_is_found_by_the_date_that_it_tells_of(sqlite_ledger):
    days = {"first": (2023, 5, 8), "second": (2023, 5, 25), "third": (2024, 6, 8)}
    batch = [{"text": f"{n} hike", "happened_at": datetime(*day)} for n, day in days.items()]
    sqlite_ledger.memory.remember_many(batch, user="ann")
    for query in ("hike on 8 May", "hike May 8th", "hike 2023-05-08"):
        assert recalled(sqlite_ledger, query)[0] == "first hike"
    assert recalled(sqlite_ledger, "June") == ["third hike"]
    assert recalled(sqlite_ledger, "25") == []


def test_filters_apply_before_the_limit(sqlite_ledger):
    wanted = {"category": "diet", "importance": 0.9, "metadata": {"by": ["doctor"]}}
    batch = [{"text": "no tea after six in the evening", **wanted}, *["tea"] * 80]
    sqlite_ledger.memory.remember_many(batch, user="ann")
    assert recalled(sqlite_ledger, "tea", limit=1) == ["tea"]
    for only in ({"category": "diet"}, {"min_importance": 0.8}, {"metadata": {"by": ["doctor"]}}):
        assert recalled(sqlite_ledger, "tea", limit=1, **only) == [batch[0]["text"]]


def test_both_databases_rank_a_much_edited_shelf_as_a_fresh_one(sqlite_url, postgres_url):
    chance, vocabulary = random.Random(5), [f"w{n}" for n in range(40)]

    def entry(ref):
        return {
            "ref": f"{ref}",
            "text": " ".join(chance.choices(vocabulary, k=chance.randint(1, 9))),
        }

    batches = [[entry(chance.randrange(700)) for _ in range(150)] for _ in range(5)]
    forgotten = [f"{ref}" for ref in chance.sample(range(700), 25)]
    rankings = []
    for url in (sqlite_url, postgres_url):
        with Ledger(url) as ledger:
            memory = ledger.memory
            for batch in batches:
                memory.remember_many(batch, user="edited")
            for ref in forgotten:
                memory.forget(ref=ref, user="edited")
            left = memory.list(user="edited", limit=1000)
            assert len(left) > 256  # more than one block of the index
            memory.remember_many([{"text": m.text, "ref": m.ref} for m in left], user="fresh")
            for user in ("edited", "fresh"):
                found = memory.recall("w1 w2 w3 w30", user=user, limit=1000)
                rankings.append([(m.ref, m.score) for m in found])
    assert len(rankings[0]) > 100
    assert rankings[1:] == rankings[:1] * 3


def test_reindexing_follows_a_changed_stemmer(sqlite_ledger, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(words, "_term", words._digest)
        sqlite_ledger.memory.remember("books flights", user="ann")
    assert recalled(sqlite_ledger, "flight") == []
    assert sqlite_ledger.memory.reindex() == 0
    assert recalled(sqlite_ledger, "flight") == ["books flights"]


class LikeLangChain:
    def __init__(self):
        self.calls = set()

    def embed_documents(self, texts):
        self.calls.add("documents")
        return by_topic(texts)

    def embed_query(self, text):
        self.calls.add("query")
        return by_topic([text])[0]

    async def aembed_query(self, text):
        self.calls.add("async query")
        return by_topic([text])[0]


async def by_topic_async(texts):
    return by_topic(texts)


FACTS = ["Drinks tea", "Has a dog", "Has a cat named Miso", "Lives in Oslo"]


async def test_any_kind_of_embedder_makes_recall_hybrid(url):
    langchain = LikeLangChain()
    for user, embed in enumerate([by_topic, by_topic_async, langchain]):
        with Ledger(url, embed=embed) as ledger:
            await ledger.memory.remember_many.aio(FACTS, user=f"{user}")
            assert recalled(ledger, "favourite beverage", f"{user}")[0] == "Drinks tea"
            found = await ledger.memory.recall.aio("pet called Miso", user=f"{user}", limit=2)
            assert [m.text for m in found] == ["Has a cat named Miso", "Has a dog"]
    assert langchain.calls == {"documents", "query", "async query"}


def test_changed_text_gets_a_new_vector_and_unchanged_text_is_not_embedded_again(sqlite_url):
    asked = []
    with Ledger(sqlite_url, embed=lambda texts: asked.extend(texts) or by_topic(texts)) as ledger:
        ledger.memory.remember_many(FACTS[2:], user="ann")
        for text, importance in [("Has a dog", 0), ("Drinks tea", 0), ("Drinks tea", 1)]:
            ledger.memory.remember(text, user="ann", ref="r", importance=importance)
        assert asked.count("Drinks tea") == 1
        assert recalled(ledger, "beverage")[0] == "Drinks tea"


@pytest.mark.parametrize(
    "fault",
    [
        lambda _: 1 / 0,
        lambda _: [],
        lambda t: [[float("nan")] * 4] * len(t),
        lambda t: [[1]] * len(t),
    ],
    ids=["raises", "too few", "not a number", "other dimensions"],
)
def test_a_failing_embedder_loses_no_memory(sqlite_url, fault, caplog):
    current = [by_topic]
    with Ledger(sqlite_url, embed=lambda texts: current[0](texts)) as ledger:
        ledger.memory.remember_many(FACTS[1:], user="ann")
        current[0] = fault
        ledger.memory.remember("Drinks tea daily", user="ann")
        assert "reindex()" in caplog.text
        assert recalled(ledger, "daily") == ["Drinks tea daily"]
        with pytest.raises(EmbeddingFailed):
            ledger.memory.reindex()
        current[0] = by_topic
        assert recalled(ledger, "daily")[0] == "Drinks tea daily"
        assert (ledger.memory.unembedded(), ledger.memory.reindex()) == (1, 1)
        assert recalled(ledger, "beverage")[0] == "Drinks tea daily"


def test_one_text_that_the_embedder_refuses_holds_up_no_other(sqlite_url):
    with Ledger(sqlite_url, embed=lambda t: 1 / 0 if "Has a dog" in t else by_topic(t)) as ledger:
        ledger.memory.remember_many(FACTS, user="ann")
        with pytest.raises(EmbeddingFailed, match="3 memories were embedded, and 1 were not"):
            ledger.memory.reindex()
        assert ledger.memory.unembedded() == 1


def test_a_changed_embedder_is_noticed_and_its_vectors_are_never_mixed_up(url, caplog):
    with Ledger(url, embed=by_topic) as old, Ledger(url, embed=backwards) as new:
        old.memory.remember_many(FACTS, user="ann")
        assert recalled(new, "beverage") == []
        assert "reindex()" in caplog.text
        assert (new.memory.unembedded(), new.memory.reindex(), new.memory.reindex()) == (4, 4, 0)
        assert recalled(new, "beverage")[0] == recalled(old, "beverage")[0] == "Drinks tea"
        new.memory.reindex(prune=True)
        assert (old.memory.unembedded(), new.memory.unembedded()) == (4, 0)


def test_no_vector_is_stored_for_a_text_that_changed_while_it_was_embedded(url):
    def slow(texts):
        if texts == ["Has a dog"]:
            plain.memory.remember("Drinks tea", user="ann", ref="r")
        return by_topic(texts)

    with Ledger(url) as plain, Ledger(url, embed=slow) as ledger:
        ledger.memory.remember("Has a dog", user="ann", ref="r")
        assert ledger.memory.unembedded() == 1


def noisy(texts):
    return [[random.Random(f"{text}{n}").gauss(0, 1) for n in range(16)] for text in texts]


def scores(ledger):
    found = ledger.memory.recall("anything", user="ann")
    assert len(found) == len(FACTS)
    return {memory.text: memory.score for memory in found}


def test_similarity_is_the_same_without_numpy(url, monkeypatch):
    assert vectors._numpy()
    with Ledger(url, embed=noisy) as ledger:
        ledger.memory.remember_many(FACTS, user="ann")
        expected = scores(ledger)
        monkeypatch.setattr(vectors, "_numpy", lambda: None)
        assert scores(ledger) == pytest.approx(expected, abs=1e-9)


def test_pgvector_compares_in_the_server_once_it_is_there(postgres_url, monkeypatch):
    with Ledger(postgres_url, embed=noisy) as ledger:
        ledger.memory.remember_many(FACTS, user="ann")
        expected = scores(ledger)
        with psycopg.connect(postgres_url, autocommit=True) as admin:
            if not admin.execute(
                "SELECT FROM pg_available_extensions WHERE name = 'vector'"
            ).rowcount:
                pytest.skip("This PostgreSQL server does not have pgvector installed.")
            admin.execute('CREATE SCHEMA "Add-ons"; CREATE EXTENSION vector SCHEMA "Add-ons"')
        assert flow.run(ledger._store.read(vectors.pgvector_schema)) == '"Add-ons"'
        monkeypatch.delattr(vectors, "_products")
        assert scores(ledger) == pytest.approx(expected, abs=1e-5)


def test_what_cannot_embed_is_refused_at_once():
    with pytest.raises(UsageError, match="embed must be a function"):
        Ledger(":memory:", embed="openai:text-embedding-3-small")
