"""Finding things: `search`, a user's spaces, and the list of threads."""

import pytest
from metering import analyze, copy_rows, metered, unique, write

from outlive import Ledger, Refused, UsageError, current_effect, generate_key
from outlive.base import flow
from outlive.db.declared import metadata
from outlive.db.layout import Layout
from outlive.effects.tables import effects
from outlive.history.tables import threads
from outlive.history.transcripts import Transcript
from outlive.memory import namespaces, owning
from outlive.memory.drafts import Draft
from outlive.memory.library import Change, Library
from outlive.operating.lookup import search
from outlive.runs.tables import runs, turns

FOLDED = [c for t in metadata.tables.values() for c in t.c if c.name.startswith("folded")]


def found(ledger, text, **options):
    return [(hit.kind, hit.id) for hit in search(ledger, text, **options)]


def refund(ledger, order, **to):
    pay = ledger.effect(intent="refund:{order}", name="pay")(lambda order: None)
    run = ledger.job(lambda order: pay(order), name="refund").run_sync(order, **to)
    return ledger.effects.list(run_id=run.id)[0]


def put(ledger, namespace, text):
    """As a LangGraph store does."""
    library = Library(ledger._store)
    shelf = library.shelf(*namespaces.place_of(namespace))
    flow.run(library.write([Change.put(shelf, Draft(text=text))]))


def test_each_kind_is_found_however_it_is_typed_also_when_encrypted(url):
    with Ledger(url, keys=generate_key(), encrypt=True) as ledger:
        odd = refund(ledger, "Éa:B", run_id="Straße 7", thread="ЧаТ-1", user="İpek McCoy")
        plain = refund(ledger.scoped("acme"), 17, run_id="r1", thread="t1", user="zoë")
        ledger.memory.remember("Likes tea", user="MemOry")
        Transcript(ledger._store, "test", "HisTory", "TalKer").append(["Hello"])
        assert odd.intent == "refund:Éa%3AB"
        for hit, texts in {
            ("run", "Straße 7"): ["Straße 7", "STRASSE7", " “straße\xa0\u200b 7” "],
            ("run", "r1"): ["r1", "'R 1'\n"],
            ("thread", "ЧаТ-1"): ["чат-1", "ЧАТ - 1"],
            ("thread", "t1"): ["T1"],
            ("thread", "HisTory"): ["HisTory", "history"],
            ("user", "İpek McCoy"): ["ipek mccoy", "IPEK  MCCOY"],
            ("user", "zoë"): ["ZOË", "Zoe\u0308"],
            ("user", "MemOry"): ["memory"],
            ("user", "TalKer"): ["talker"],
            ("effect", odd.id): [odd.intent, "refund: éa%3ab", "REFUND:éA:b", odd.id[:8].upper()],
            ("effect", plain.id): ["Refund: 17", plain.key, " ".join(plain.key.upper())],
        }.items():
            assert {text: found(ledger, text) for text in texts} == {text: [hit] for text in texts}
        ways = [search(ledger, text)[0] for text in (plain.intent, plain.key, plain.id)]
        assert [hit.matched for hit in ways] == ["intent", "key", "id"]
        assert {(h.tenant, h.user, h.name, h.state, h.at) for h in ways} == {
            ("acme", "zoë", "pay", "completed", plain.created_at)
        }
        for text in ("history", "HisTory", "talker", odd.id, odd.key, odd.intent, "straße 7"):
            assert found(ledger.scoped("acme"), text) == []
        for text in ("", " \u200b", "''", "%", "r_", "refund:%", "refund:1"):
            assert found(ledger, text) == []


def test_bad_input_is_refused(sqlite_ledger):
    for text, limit in (("a\0", 1), ("\ud800", 1), ("a" * 5000, 1), (None, 1), ("a", 0)):
        with pytest.raises(UsageError):
            search(sqlite_ledger, text, limit=limit)


def test_an_exact_match_comes_first(ledger, shop):
    for id in ("aB", "ab", "AB", "A b"):
        shop.echo.run_sync(1, run_id=id, user=f"user {id}")
    assert [hit.id for hit in search(ledger, "aB")] == ["aB", "A b", "AB", "ab"]
    assert found(ledger, '"ab" ', limit=1) == [("run", "ab")]
    assert [hit.user for hit in search(ledger, "user AB")][:2] == ["user AB", "user A b"]


def test_a_wait_is_found_by_the_start_of_its_id(ledger, shop, outlive):
    (wait,) = shop.credit.run_sync(5, user="ann").waits
    assert found(ledger, f"{wait.id[:8]}…") == [("wait", wait.id)]
    assert found(ledger.scoped("acme"), wait.id) == []
    outlive(f"find {wait.id.upper()}").has(f"{wait.id} wait default ann give_credit open")
    assert outlive("find ANN --json").json["items"][0]["id"] == "ann"


@pytest.mark.parametrize("what", ["car", "CaR"])
def test_an_intent_that_was_freed_still_finds_its_effects(ledger, agency, what):
    ping = ledger.effect(intent="ping:{what}", name="ping", repeat_after=1e-6)(lambda what: None)
    ping(what), ping(what)
    agency.book(what)
    *pings, booked = ledger.effects.list()
    ledger.effects.undo(booked, by="ann")
    agency.work()
    assert ledger.effects.get(booked.id).undone
    assert found(ledger, "PING:car") == [("effect", one.id) for one in pings[::-1]]
    assert found(ledger, "book: car") == [("effect", booked.id)]


def test_the_key_of_an_effect_that_was_called_anew_finds_it(ledger):
    keys = []

    @ledger.effect(intent="pay")
    def pay():
        keys.append(current_effect().key)
        raise Refused("No.")

    for _ in range(2):
        with pytest.raises(Exception, match="No"):
            pay()
    (effect,) = ledger.effects.list()
    assert [found(ledger, key) for key in {*keys}] == [[("effect", effect.id)]] * 2


def test_rows_without_folded_names_are_found_by_their_likely_spellings(ledger):
    effect = refund(ledger, "AB17", run_id="RUN-1", thread="Chat", user="Émile Zola")
    for column in FOLDED:
        write(ledger, lambda tx, c=column: tx.execute(c.table.update().values({c.name: None})))
    texts = "run-1", "CHAT", "émile  zola", "Refund: ab17"
    assert [hit for text in texts for hit in found(ledger, text)] == [
        *(("run", "RUN-1"), ("thread", "Chat"), ("user", "Émile Zola"), ("effect", effect.id))
    ]


def test_nothing_is_found_or_left_of_an_erased_user(ledger):
    effect = refund(ledger, "A", run_id="R", thread="T", user="Ann")
    ledger.memory.remember("Likes tea", user="Ann")
    Transcript(ledger._store, "test", "H", "Ann").append(["Hello"])
    ledger.erase(user="Ann")
    for text in ("R", "r", "T", "H", "Ann", "ann", effect.intent, effect.key, effect.id):
        assert found(ledger, text) == []
    for column in FOLDED:
        left = column.table.select().where(column.is_not(None))
        assert write(ledger, lambda tx, left=left: tx.all(left)) == []


@pytest.mark.unmigrated
def test_every_shard_is_searched(postgres_url):
    tenants = {Layout("a", 2).shard_of(name): name for name in "abcdef"}
    with Ledger(postgres_url, schema="a", shards=2) as ledger:
        for tenant in tenants.values():
            refund(ledger.scoped(tenant), "A")
        assert [hit.tenant for hit in search(ledger, "refund:a")] == [*tenants.values()][::-1]
        assert [hit.tenant for hit in search(ledger.scoped(tenants[1]), "refund:a")] == [tenants[1]]


def test_each_of_a_users_spaces_can_be_listed_searched_and_forgotten(ledger, outlive):
    memory = ledger.memory
    owning.declare(ledger._store, [("users", "{user}")])
    for space in ("adk:shop", "default"):
        memory.remember("Likes tea", user="ann", space=space)
    memory.remember("Gone", user="ann", space="expired", ttl=1e-6)
    for namespace in (("users", "ann", "likes"), ("memories", "ann", "a", "b"), ("users", "bob")):
        put(ledger, namespace, "Likes tea")
    spaces = memory.spaces(user="ann")
    assert spaces[:2] == ["default", "adk:shop"]
    assert spaces[2:] == ["langgraph:memories.ann.a.b.", "langgraph:users.ann.likes."]
    assert found(ledger, "BOB") == [("user", "bob")]
    outlive("memory list --user ann").has(*(f"Likes tea {space}" for space in spaces))
    assert len(outlive("memory search tea --user ann --json").json["items"]) == 1
    for space in spaces:
        (one,) = memory.list(user="ann", space=space)
        assert [m.id for m in memory.recall("tea", user="ann", space=space)] == [one.id]
        assert memory.list(user="bob", space=space) == []
        assert not memory.forget(one.id, user="bob", space=space)
        assert memory.forget(one.id, user="ann", space=space)
    assert memory.spaces(user="ann") == []


def test_pages_of_threads_miss_and_repeat_nothing(ledger, shop):
    def say(name, framework="test"):
        Transcript(ledger._store, framework, name, "ann").append(["Hello"])

    def queue(name):
        shop.echo.enqueue_sync(1, thread=name, user="ann")
        write(ledger, lambda tx: tx.execute(turns.update().values(framework="test")))

    say("twice"), queue("Queued"), say("a"), say("twice", "other"), queue("late"), say("a", "x/y")
    for name in map(str, range(5)):
        shop.echo.enqueue_sync(1, run_id=name, thread=name, user="ann")
        write(ledger, lambda tx, name=name: tx.update(runs, {"id": name}, parent=b"another"))
        say(name)
    for limit, user in ((1, None), (2, "ann"), (4, None)):
        pages = [ledger.threads.list(limit=limit, user=user)]
        while cursor := pages[-1].cursor:
            pages.append(ledger.threads.list(limit=limit, user=user, after=cursor))
        assert [one.id for page in pages for one in page] == ["late", "twice", "a", "Queued"]
        assert len(pages) == 4 // limit


def test_neither_a_search_nor_a_page_of_threads_goes_through_other_records(ledger):
    effect = refund(ledger, "A", run_id="R", thread="T", user="Ann")
    Transcript(ledger._store, "test", "T", "Ann").append(["Hello"])
    tables = runs, turns, effects, threads
    for table in tables:

        def vary(n, table=table):
            own = dict.fromkeys(("key", "turn", "intent_key", "folded"), unique(n))
            own |= dict.fromkeys(("id", "name", "service_key"), f"copy {n}") | {"updated_at": n}
            return {name: value for name, value in own.items() if name in table.c}

        copy_rows(
            ledger,
            table,
            write(ledger, lambda tx, t=table: tx.first(t.select())),
            range(1000),
            vary,
        )
    analyze(ledger, tables)
    for text in ("ann", "t", "r", "refund:a", effect.key):
        with metered(ledger) as counts:
            assert len(search(ledger, text)) == 1
        assert counts["work"] < 400, text
    with metered(ledger) as counts:
        assert ledger.threads.list(limit=2, after=ledger.threads.list(limit=2).cursor)
    assert counts["work"] < 400
