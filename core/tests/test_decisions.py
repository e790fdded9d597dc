"""Who decided what: recording it, refusing what is stale, and letting it go."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from metering import analyze, copy_rows, metered, write

from outlive import (
    AlreadyDecided,
    Applied,
    Ledger,
    OutcomeUnknown,
    RunError,
    current_run,
    generate_key,
)
from outlive.base import flow
from outlive.decisions.deciding import Decider, as_of
from outlive.decisions.tables import decisions
from outlive.history.transcripts import Transcript
from outlive.operating.damage import damage
from outlive.operating.timeline import timeline


def said(ledger, **only):
    return [f"{one.by} {one.what}" for one in ledger.decisions.list(**only)]


def now(ledger):
    return flow.run(ledger._store.read(lambda tx: tx.now))


def told(ledger, run_id):
    entries = (entry for one in timeline(ledger, run_id).stretches for entry in one.entries)
    return [entry.name for entry in entries if entry.kind == "decision"]


@pytest.fixture
def ask(ledger):
    return ledger.job(lambda _=None: current_run().ask("Which?"), name="ask")


def unknown(ledger, order, **caller):
    @ledger.effect(intent="pay:{order}")
    def pay(order):
        raise TimeoutError

    if caller:
        ledger.job(lambda _: pay(order), name="pay").run_sync(**caller)
    else:
        with pytest.raises(OutcomeUnknown):
            pay(order)
    return ledger.effects.list(state="unknown")[-1]


def test_every_act_of_an_operator_is_recorded_with_a_name(ledger, ask):
    Transcript(ledger._store, "test", "t", user="uma").append(["hello"])
    ledger.on("run.ended", name="tell")(lambda notice: None)
    ask.schedule(name="daily", every=86400)
    memory = ledger.memory.remember("likes tea", user="uma")

    ledger.handlers.remove("tell", by="a")
    ledger.waits.answer(ask.run_sync(run_id="r").waits[0], "this", by="b")
    ledger.runs.cancel("r", by="c")
    ledger.runs.cancel("r", by="late")
    ledger.schedules.pause("daily", by="d")
    ledger.memory.forget(memory.id, by="e")
    ledger.memory.forget(ledger.memory.remember("routine", user="uma").id)
    ledger.threads.delete("t", by="f")
    ledger.revoke("doc:1", user=None, by="g")
    ledger.settings.update("ask", {"model": "small"}, by="h")
    ledger.prune(older_than=3600, by="i")
    ledger.erase(user="nobody", by="j")
    ledger.signal("routine")
    assert said(ledger) == [
        "a removed handler tell",
        "b answered a question",
        "c cancelled run r",
        "d paused schedule daily",
        "e forgot a memory",
        "f deleted thread t",
        "g revoked a source",
        "h changed the settings of ask",
        "i pruned old records",
        "j erased a user",
    ]
    assert "tea" not in repr(ledger.decisions.list())
    assert said(ledger, run_id="r", action="run.cancel") == ["c cancelled run r"]
    assert said(ledger.scoped("other")) == said(ledger.scoped("other"), run_id="r") == []


def test_a_repeat_names_whoever_made_it_so_and_not_whoever_came_last(ledger, ask):
    ask.schedule(name="daily", every=86400)
    memory = ledger.memory.remember("likes tea", user="uma")
    ledger.schedules.pause("daily", by="ann")
    ledger.schedules.run_now("daily", by="bob")
    ledger.memory.forget(memory.id, by="ann")
    with as_of(now(ledger)):
        with pytest.raises(AlreadyDecided, match="ann paused schedule daily at 2"):
            ledger.schedules.pause("daily", by="cy")
        with pytest.raises(AlreadyDecided, match="ann forgot"):
            ledger.memory.forget(memory.id, by="cy")
        ledger.schedules.delete("daily", by="bob")
        for act in (ledger.schedules.delete, ledger.schedules.run_now):
            with pytest.raises(AlreadyDecided, match="bob deleted"):
                act("daily", by="cy")


def test_a_child_says_who_cancelled_it_with_its_parent(ledger, ask):
    @ledger.job
    def parent(_):
        children = [current_run().start(ask, run_id=id) for id in ("first", "second")]
        current_run().start(ask, run_id="apart", detached=True)
        return [child.result() for child in children]

    parent.run_sync(run_id="p")
    ledger.runs.cancel("first", by="ann")
    ledger.runs.cancel("p", by="bob")
    assert [told(ledger, id) for id in ("p", "first", "second", "apart")] == [
        ["bob cancelled run p"],
        ["ann cancelled run first"],
        ["bob cancelled run p"],
        [],
    ]
    with as_of(math.inf), pytest.raises(AlreadyDecided, match="bob cancelled run p"):
        ledger.runs.cancel("second", by="cy")
    ledger.runs.undo("p", by="cy")
    assert told(ledger, "second") == ["bob cancelled run p", "cy asked to undo run p"]

    write(ledger, lambda tx: tx.execute(decisions.delete()))  # as an older build leaves it
    with as_of(math.inf), pytest.raises(RunError, match="was cancelled at 2"):
        ledger.runs.cancel("p", by="cy")


def test_of_people_who_act_at_once_on_the_same_page_one_is_heard(ledger, ask):
    ask.schedule(name="daily", every=86400)
    ask.run_sync(run_id="r")
    ledger.effect(name="book", undo=lambda effect: None)(lambda: None)()
    (effect,), seen = ledger.effects.list(), now(ledger)
    acts = [
        lambda by: ledger.schedules.run_now("daily", by=by),
        lambda by: ledger.signal("paid", by=by),
        lambda by: ledger.runs.cancel("r", by=by),
        lambda by: ledger.effects.undo(effect, by=by),
    ]
    together = threading.Barrier(3)

    def press(act, by):
        together.wait()
        try:
            with as_of(seen):
                act(by)
        except AlreadyDecided as refusal:
            return refusal.decision.by
        return by

    with ThreadPoolExecutor(3) as pool:
        heard = [set(pool.map(press, [act] * 3, "abc")) for act in acts]
    assert heard == [{one.by} for one in ledger.decisions.list()]
    assert (len(ledger.runs.list(agent="ask")), ledger.signal("paid")) == (2, 2)


def test_a_page_drawn_while_a_decision_waited_for_its_lock_is_stale(postgres_url, monkeypatch):
    with Ledger(postgres_url) as ledger:
        ledger.job(lambda _: None, name="job").schedule(name="daily", every=86400)
        drawn, check = [], Decider.check

        def held_up(self, tx, *about, **how):
            assert tx.now
            drawn.append(now(ledger))
            check(self, tx, *about, **how)

        with monkeypatch.context() as patch:
            patch.setattr(Decider, "check", held_up)
            ledger.schedules.run_now("daily", by="ann")
        with as_of(drawn[0]), pytest.raises(AlreadyDecided, match="ann ran"):
            ledger.schedules.run_now("daily", by="bob")


def test_erasure_leaves_nothing_of_the_user(ledger, ask):
    ask.schedule(name="uma-daily", every=86400)
    ledger.schedules.pause("uma-daily", by="op")
    ask.schedule(name="uma-daily", every=86400, user="uma")
    ledger.schedules.run_now("uma-daily", by="op")
    ledger.waits.answer(ask.run_sync(run_id="uma-1", user="uma").waits[0], "uma", by="uma")
    effect = unknown(ledger, 1, run_id="uma-2", user="uma")
    ledger.effects.resolve(effect, Applied("uma"), by="op")
    late = unknown(ledger, 2, run_id="uma-3", user="uma")
    ledger.memory.forget(ledger.memory.remember("tea", user="uma").id, by="uma")
    ledger.revoke("uma.pdf", user="uma", by="op")
    Transcript(ledger._store, "test", "uma-chat", user="uma").append(["hello"])
    ledger.threads.delete("uma-chat", by="op")

    ledger.erase(user="uma", by="uma")
    ledger.effects.resolve(late, Applied("uma"), by="op")
    assert said(ledger) == ["the user erased a user", "op found that pay happened"]
    assert "uma" not in repr(ledger.decisions.list())


def test_a_decision_goes_with_its_run_or_effect_and_otherwise_by_age(ledger, ask, age):
    lone = unknown(ledger, 1)
    ledger.effects.resolve(lone, Applied("secret"), by="ann")
    for id in ("open", "deleted", "ended"):
        ledger.waits.answer(ask.run_sync(run_id=id, thread=id).waits[0], "secret", by=id)
    ledger.runs.cancel("ended")
    ledger.signal("old", by="old")
    ledger.threads.delete("deleted")
    age(7200)
    ledger.signal("new", by="new")
    young = decisions.update().where(decisions.c.actor == "ann").values(at=now(ledger))
    write(ledger, lambda tx: tx.execute(young))
    assert ledger.prune(older_than=3600).other == {"decisions": 1}
    assert [one.by for one in ledger.decisions.list()] == ["open", "new"]


def test_what_was_entered_is_encrypted_rotated_and_scanned_for_damage(url):
    old, new = generate_key("old"), generate_key("new")
    with Ledger(url, keys=[old], encrypt=True) as ledger:
        ledger.signal("paid", "secret", by="ann")
    with Ledger(url, keys=[new, old]) as ledger:
        assert ledger.reencrypt(by="bob") == 2
    with Ledger(url, keys=[new]) as ledger:
        first, second = ledger.decisions.list()
        assert (first.detail, second.what) == ("secret", "put every value under key new")
        write(ledger, lambda tx: tx.update(decisions, {"id": first.id}, detail=b"\x01broken"))
        assert [one.damaged for one in ledger.decisions.list()] == [("detail",), ()]
        assert [f"Decision {first.id}" in text for _, text in damage(ledger)] == [True]


def test_a_filter_reads_only_what_it_shows(ledger):
    long = "".join(map(chr, range(0x20000, 0x20400)))
    for by in ("crowd", long, long[:-1]):
        ledger.signal("paid", by=by)
    ledger.prune(older_than=3600, by="rare")
    row = write(ledger, lambda tx: tx.get(decisions, actor="crowd"))
    copy_rows(ledger, decisions, row, range(3000), lambda n: {"id": str(n), "at": row.at + n})
    analyze(ledger, [decisions])
    for only, count in [
        ({"by": "rare"}, 1),
        ({"by": long}, 1),
        ({"action": "tenant.prune"}, 1),
        ({"by": "crowd"}, 5),
    ]:
        with metered(ledger) as counts:
            assert len(ledger.decisions.list(**only, limit=5, newest_first=True)) == count
        assert counts["work"] < 200, only
