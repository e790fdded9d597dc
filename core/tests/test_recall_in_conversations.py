"""What ranks the turns of a conversation besides their words, and the reranker."""

import asyncio
import importlib.util
import sys
import threading
from datetime import datetime
from unittest.mock import Mock

import pytest

from outlive import Ledger, LocalReranker, MissingExtra, UsageError, generate_key
from outlive.adapter import flow, store_of
from outlive.adapter.memory import Conversation, Draft, Library, Turn


def converse(ledger, *conversations, user="ann"):
    library = Library(store_of(ledger))
    for n, said in enumerate(conversations):
        fields = [{"text": one} if isinstance(one, str) else one for one in said]
        drafts = [Draft(**one, ref=f"{n}.{m}") for m, one in enumerate(fields)]
        turns = [Turn(draft.ref, draft.ref, draft) for draft in drafts]
        flow.run(library.take_in(library.shelf("default", user), Conversation(f"{n}", None, turns)))


def recalled(ledger, query, user="ann", **options):
    return [memory.text for memory in ledger.memory.recall(query, user=user, **options)]


def refs(ledger, query, **options):
    return [memory.ref for memory in ledger.memory.recall(query, user="ann", **options)]


def by(author, text):
    return {"text": text, "metadata": {"author": author}}


# Of equals the newer leads, so without its cue the first conversation would lose.
CUES = {
    "its label": ("Bo tea", ["Hi", "Bo: tea Al"], ["Hi", "Al: tea Bo"], "0.1"),
    "its author": ("Bo's tea", ["Hi", by("Bo", "tea")], ["Hi", by("Al", "tea")], "0.1"),
    "its role": ("user tea", [{"text": "tea", "metadata": {"role": "user"}}], ["tea"], "0.0"),
    "it is no question": ("tea", ["Hi", "tea."], ["Hi", "tea?"], "0.1"),
    "it answers": ("tea", ["Hi?", "tea"], ["Hi.", "tea"], "0.1"),
    "it opens": ("tea", ["tea", "Hi"], ["Hi", "tea"], "0.0"),
    "its conversation": (
        "tea scone",
        ["Hi", "tea tea", *"xyz", "scone"],
        ["Hi", "tea tea", *"xyz"],
        "0.1",
    ),
}


@pytest.mark.parametrize(("query", "first", "second", "best"), CUES.values(), ids=CUES)
def test_of_two_turns_with_the_same_words_a_cue_decides(sqlite_ledger, query, first, second, best):
    converse(sqlite_ledger, first, second)
    rival = next(f"1.{n}" for n, turn in enumerate(second) if "tea" in str(turn))
    found = refs(sqlite_ledger, query)
    assert found.index(best) < found.index(rival)


def test_of_two_neighbours_of_a_match_the_one_that_says_more_leads(sqlite_ledger):
    converse(sqlite_ledger, ["Hi", "A long tale of what came to pass", "tea", "Oh"])
    assert refs(sqlite_ledger, "tea")[:3] == ["0.2", "0.1", "0.3"]


def test_a_fact_does_not_lose_to_a_turn_for_having_no_speaker(sqlite_ledger):
    converse(sqlite_ledger, ["Hi", "Bo: likes tea"])
    sqlite_ledger.memory.remember("Bo likes tea", user="ann")
    assert recalled(sqlite_ledger, "Bo tea")[0] == "Bo likes tea"


def shortest(query, texts):
    return [-len(text) for text in texts]


MANY = [
    [
        f"{'Bo' if m % 2 else 'Al'}: {'tea ' * (1 + m % 3)}{'x' * (n + m)}{'?.'[m % 2]}"
        for m in range(13)
    ]
    for n in range(10)
]


@pytest.mark.slow
@pytest.mark.parametrize("rerank", [None, shortest])
def test_the_order_is_the_same_for_any_limit_database_and_key(sqlite_url, postgres_url, rerank):
    rankings = []
    for url, options in [
        (sqlite_url, {}),
        (":memory:", {"keys": generate_key(), "encrypt": True}),
        (postgres_url, {"shards": 2}),
    ]:
        with Ledger(url, rerank=rerank, **options) as whole:
            converse(ledger := whole.scoped("acme"), *MANY)
            found = ledger.memory.recall("Bo tea", user="ann", limit=200)
            assert len(found) == 130
            assert [m.score for m in found] == sorted((m.score for m in found), reverse=True)
            for limit in (1, 10, 70):
                assert refs(ledger, "Bo tea", limit=limit) == [m.ref for m in found[:limit]]
            rankings.append([(m.ref, m.score) for m in found])
    assert rankings[1:] == rankings[:1] * 2


TEAS = ["tea with milk and honey", "tea with lemon", "tea"]


def honey(query, texts):
    return [float("honey" in text) for text in texts]


async def test_any_kind_of_reranker_reorders_and_a_sync_one_stays_off_the_loop(sqlite_url):
    threads = []

    def lazily(query, texts):
        threads.append(threading.current_thread())
        yield from honey(query, texts)

    async def later(query, texts):
        await asyncio.sleep(0)
        return honey(query, texts)

    with Ledger(sqlite_url) as plain:
        plain.memory.remember_many(TEAS, user="ann")
        assert recalled(plain, "tea") == TEAS[::-1]
    for rerank in (honey, lazily, later):
        with Ledger(sqlite_url, rerank=rerank) as ledger:
            found = await ledger.memory.recall.aio("tea", user="ann", limit=1)
            assert [memory.text for memory in found] == recalled(ledger, "tea")[:1] == TEAS[:1]
    assert threads[0] is not threading.current_thread()


def test_a_turn_gains_from_the_rerankers_score_for_the_one_before_and_its_conversation(sqlite_url):
    def alike(word):
        return ["Hi", f"tea {word}", "tea", "tea milk", "tea", "tea milk", "Bye"]

    with Ledger(sqlite_url) as plain, Ledger(sqlite_url, rerank=honey) as ledger:
        converse(plain, alike("honey"), alike("lemon"))
        before, after = (
            {m.ref: m.score for m in one.memory.recall("tea", user="ann", limit=20)}
            for one in (plain, ledger)
        )
    assert before["0.2"] == before["0.4"] == before["1.4"]
    assert after["0.2"] > after["0.4"] > after["1.4"]


def test_the_reranker_is_shown_only_what_the_caller_may_be_and_outside_any_transaction(url):
    shown = []

    def rerank(query, texts):
        shown.append((query, sorted(texts)))
        ledger.memory.remember("Written meanwhile", user="cy")  # on the one connection
        return shortest(query, texts)

    with Ledger(url, rerank=rerank, **({"pool": 2} if "postgres" in url else {})) as ledger:
        memory, diet = ledger.memory, {"category": "diet"}
        memory.remember("tea of Bob's", user="bob", **diet)
        memory.remember("tea elsewhere", user="ann", space="work", **diet)
        ledger.scoped("acme").memory.remember("tea of Acme's", user="ann", **diet)
        memory.forget(memory.remember("tea forgotten", user="ann", **diet).id)
        memory.remember("tea filtered out", user="ann")
        memory.remember("green tea", user="ann", happened_at=datetime(2023, 5, 8), **diet)
        memory.remember("black tea", user="ann", **diet)
        assert recalled(ledger, "tea?", **diet) == ["black tea", "green tea"]
    assert shown == [("tea?", ["8 May 2023. green tea", "black tea"])]


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (lambda query, texts: 1 / 0, "ZeroDivisionError"),
        (lambda query, texts: [1], "gave 1 scores for 3 texts"),
        (lambda query, texts: [1, 2, float("nan")], "not a finite number"),
        (lambda query, texts: None, "must return a list of numbers"),
        (lambda query, texts: texts, "ValueError"),
        (lambda texts: [], "positional argument"),
    ],
)
def test_a_failing_reranker_is_reported_and_recall_goes_on_without_it(fault, told, caplog):
    with Ledger(":memory:", rerank=fault) as ledger:
        ledger.memory.remember_many(TEAS, user="ann")
        assert recalled(ledger, "tea") == TEAS[::-1]
    assert told in caplog.text and "Ranking without it." in caplog.text


def test_what_cannot_rerank_is_refused_at_once(monkeypatch):
    for wrong in ("cross-encoder/ms-marco-MiniLM-L6-v2", LocalReranker):
        with pytest.raises(UsageError, match="rerank must be a function"):
            Ledger(":memory:", rerank=wrong)
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(MissingExtra, match=r"\[rerank\]"):
        LocalReranker()


@pytest.mark.parametrize(("options", "most"), [({}, 4096), ({"max_length": 1024}, 8192)])
def test_the_local_reranker_cuts_what_its_model_could_not_read(options, most, monkeypatch):
    library = Mock(__spec__=Mock())
    predict = library.CrossEncoder.return_value.predict
    predict.return_value.tolist.return_value = [0, 1]
    monkeypatch.setitem(sys.modules, "sentence_transformers", library)
    assert LocalReranker(**options)("q" * 10**5, ["t" * 10**5, "tea"]) == [0, 1]
    assert [tuple(map(len, pair)) for pair in predict.call_args[0][0]] == [(most, most), (most, 3)]


@pytest.mark.slow
@pytest.mark.skipif(
    not importlib.util.find_spec("sentence_transformers"), reason="It needs the `rerank` extra."
)
def test_the_local_reranker_prefers_the_memory_that_answers(sqlite_url):
    facts = ["Ann moved to Oslo last year and is living there now", "Ann loves live music"]
    with Ledger(sqlite_url) as plain, Ledger(sqlite_url, rerank=LocalReranker()) as ledger:
        plain.memory.remember_many(facts, user="ann")
        assert recalled(plain, "Which city does Ann live in?") == facts[::-1]
        assert recalled(ledger, "Which city does Ann live in?") == facts
