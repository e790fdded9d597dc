"""What the command line and the console share: the overview, timelines, doctor, backup, migrate."""

import contextlib
import math
import shutil
import sqlite3
import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from sqlalchemy import text

from outlive import Applied, DatabaseError, Ledger, StepKind, UsageError, current_run, generate_key
from outlive.adapter import current_attempt
from outlive.base import flow
from outlive.db import backend, migrations, schema
from outlive.effects.tables import effects, trail
from outlive.operating import showing, steering
from outlive.operating.backup import back_up
from outlive.operating.doctor import examine
from outlive.operating.opening import NoLedger, StillInUse, migrate, stored_revision
from outlive.operating.overview import concerns, dead_runs, overview, tenants
from outlive.operating.timeline import timeline
from outlive.runs.tables import contents, runs, turns
from outlive.waits.tables import waits


def write(ledger, statement):
    return flow.run(ledger._store.write(lambda tx: tx.execute(statement)))


def troubles(ledger):
    return [(one.kind, one.tenant, one.name, one.count) for one in concerns(ledger)]


def failures(ledger):
    """Without those about the settings, which are up to whoever runs the test server."""
    found = [one for one in examine(ledger) if one.level == "failed" and one.check != "settings"]
    return [f"{one.check}: {one.text}" for one in found]


def test_the_overview_counts_every_tenant_and_a_scoped_one_only_its_own(ledger, shop):
    shop.refund.run_sync("17", run_id="unknown")
    shop.refund.run_sync("18", tenant="acme")
    shop.credit.run_sync(500, tenant="zeta")
    shop.ask.run_sync()
    shop.echo.run_sync("hi")
    shop.echo.enqueue_sync("later", tenant="acme")
    with pytest.raises(RuntimeError):
        shop.flaky.run_sync()

    found = overview(ledger)
    assert {state: one.count for state, one in found.runs.items()} == {
        "queued": 1,
        "waiting": 4,
        "completed": 1,
        "failed": 1,
    }
    assert found.runs["waiting"].oldest == ledger.runs.get("unknown").created_at
    assert (found.effects["unknown"].count, found.waits["open"].count) == (2, 2)
    assert troubles(ledger) == [
        ("unknown", "default", "pay_back", 1),
        ("unknown", "acme", "pay_back", 1),
        ("approval", "zeta", "give_credit", 1),
        ("question", "default", None, 1),
        ("unserved", "acme", "echo (version 1)", 1),
        ("failed", "default", "flaky", 1),
    ]
    assert [kind for kind, *_ in troubles(ledger.scoped("acme"))] == ["unknown", "unserved"]
    assert set(overview(ledger.scoped("acme")).runs) == {"queued", "waiting"}
    assert tenants(ledger) == ["acme", "default", "zeta"]


def test_old_failures_and_expired_waits_stop_asking_for_a_person(ledger, shop, age):
    shop.credit.run_sync(500)
    with pytest.raises(RuntimeError):
        shop.flaky.run_sync()
    age(49 * 3600)
    assert set(overview(ledger).waits) == {"expired"}
    assert troubles(ledger) == [("unserved", "default", "credit (version 1)", 1)]


def test_a_killed_process_shows_as_a_dead_run_and_an_unknown_effect(ledger, shop, age):
    shop.kill_during_refund("17", run_id="r")
    age(60)
    assert set(overview(ledger).effects) == {"unknown"}
    assert troubles(ledger) == [
        ("unknown", "default", "pay_back", 1),
        ("dead", "default", "refund (version 1)", 1),
    ]
    assert dead_runs(ledger) == {"r"}
    story = timeline(ledger, "r")
    assert (story.dead, story.stretches[-1].outcome) == (True, "crashed")


def test_work_in_the_hands_of_a_live_process_needs_nobody(ledger):
    seen = ledger.effect(name="look")(
        lambda: [list(overview(ledger).effects), troubles(ledger), len(dead_runs(ledger))]
    )
    assert ledger.job(lambda: seen(), name="job").run_sync().output == [["started"], [], 0]


async def test_a_live_worker_is_listed_and_serves_only_its_own_agents(ledger, shop):
    await shop.flaky.schedule(name="nightly", at=datetime.now(UTC) - timedelta(seconds=1))

    @ledger.job
    def look():
        shop.echo.enqueue_sync("next")
        return [[list(worker.serves) for worker in overview(ledger).workers], troubles(ledger)]

    await look.enqueue(run_id="look")
    await ledger.worker(look, shop.echo, concurrency=1).run(until_idle=True)
    assert ledger.runs.get("look").output == [
        [["echo (version 1)", "look (version 1)"]],
        [("unserved", "default", "flaky", 1)],
    ]
    assert overview(ledger).workers == ()


def test_a_flag_needs_a_person_until_one_acknowledges_it(ledger, shop):
    shop.refund.run_sync("17")
    (effect,) = ledger.effects.list()
    ledger.effects.resolve(effect, Applied(), by="ann")
    write(ledger, effects.update().values(flagged=True))
    assert troubles(ledger)[0] == ("flagged", "default", "pay_back", 1)
    steering.acknowledge(ledger, effect, by="bob")
    assert "flagged" not in [kind for kind, *_ in troubles(ledger)]
    assert ledger.effects.trail(effect)[-1].by == "bob"
    with pytest.raises(UsageError, match="not flagged"):
        steering.acknowledge(ledger, effect, by="bob")


def test_a_timeline_tells_a_crash_a_verdict_and_the_attempts_in_order(ledger, shop, age):
    shop.kill_during_refund("17", run_id="r")
    age(60)
    shop.refund.resume_sync("r")
    ledger.effects.resolve(ledger.effects.list()[0], Applied("re_1"), by="ann")
    shop.refund.resume_sync("r")
    stretches = timeline(ledger, "r").stretches
    assert [
        (one.attempt, one.outcome, [entry.state or entry.kind for entry in one.entries])
        for one in stretches
    ] == [
        (None, None, ["input"]),
        (1, "crashed", ["running", "plan", "step", "started", "unknown", "crashed"]),
        (2, "waiting", ["running", "waiting"]),
        (None, None, ["completed", "queued"]),
        (3, "completed", ["running", "done", "completed"]),
    ]
    verdict = stretches[3].entries[0]
    assert (verdict.note, verdict.value) == ("found applied, by ann", "re_1")


def test_a_timeline_has_each_wait_with_its_answer_and_each_failure(sqlite_ledger):
    @sqlite_ledger.job
    def work():
        raise RuntimeError(current_run().ask("Which size?"))

    sqlite_ledger.waits.answer(work.run_sync(run_id="r").waits[0], "M", by="ann")
    with pytest.raises(RuntimeError):
        work.resume_sync("r")
    entries = [e for one in timeline(sqlite_ledger, "r").stretches for e in one.entries]
    assert [(e.state, e.value) for e in entries if e.value] == [
        ("question", "Which size?"),
        ("answered", "M"),
        ("failed", "RuntimeError: M"),
    ]


@pytest.mark.parametrize(
    "reply",
    [
        {"text": "On it.", "tool_calls": [{"name": "refund", "args": {"text": "no"}}]},
        {"output": [{"content": [{"text": "On it."}]}, {"name": "refund", "arguments": "{}"}]},
        ['{"parts": [{"text": "On it."}, {"function_call": {"name": "refund", "args": {}}}]}'],
    ],
)
def test_a_timeline_has_the_gist_of_a_reply_in_any_frameworks_form(sqlite_ledger, reply):
    def think():
        current_attempt().record("reply", reply, kind=StepKind.MODEL, name="model")

    sqlite_ledger.job(think).run_sync(run_id="r")
    assert timeline(sqlite_ledger, "r").stretches[1].entries[1].gist == "On it. → refund"


def test_the_start_of_an_id_names_a_record_only_if_it_is_the_only_one(ledger, shop):
    shop.refund.run_sync("17")
    (effect,) = ledger.effects.list()
    first, second = (shop.ask.run_sync().waits[0] for _ in range(2))
    assert steering.find_effect(ledger, effect.id[:13]) == effect
    assert steering.find_wait(ledger, first.id[:12]) == first
    write(ledger, waits.update().where(waits.c.id == second.id).values(id=first.id[:12] + "0" * 20))
    with pytest.raises(UsageError, match="Several"):
        steering.find_wait(ledger, first.id[:12])
    for view, id in ((ledger, effect.id[:11]), (ledger.scoped("acme"), effect.id[:12])):
        with pytest.raises(LookupError):
            steering.find_effect(view, id)


def test_doctor_passes_every_sound_state_and_names_each_broken_rule(ledger, shop):
    shop.refund.run_sync("17", run_id="parked")
    shop.credit.run_sync(5)
    shop.ask.run_sync(run_id="asks")
    shop.echo.run_sync("hi", user="ann")
    ledger.erase(user="ann")
    for run_id in ("first", "second"):
        shop.echo.enqueue_sync("later", thread="t", run_id=run_id)
    assert failures(ledger) == []

    for damage, told in (
        (runs.update().where(runs.c.id == "first").values(due_at=None), "never due: 1, such as f"),
        (text("UPDATE outlive_effect_calls SET blocked = false"), "nothing: 1, such as parked"),
        (trail.delete(), "does not end in their state: 1"),
        (turns.update().values(holder=None), "none has the turn: 5"),
        (contents.delete(), "without their input: 5"),
        (text("ALTER TABLE outlive_schedules DROP COLUMN cron"), "outlive_schedules.cron"),
    ):
        assert told not in str(failures(ledger))
        write(ledger, damage)
        assert told in str(failures(ledger))


def test_doctor_finds_a_damaged_file(tmp_path):
    path = tmp_path / "outlive.db"
    with Ledger(path) as ledger:
        ledger.job(lambda: None, name="job").run_sync()
    with contextlib.closing(sqlite3.connect(path)) as connection:
        (size,) = connection.execute("PRAGMA page_size").fetchone()
        root = "SELECT rootpage FROM sqlite_master WHERE name = 'outlive_steps'"
        (page,) = connection.execute(root).fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    with Ledger(path) as ledger:
        assert failures(ledger)[0].startswith("integrity")
        with pytest.raises(DatabaseError):
            back_up(ledger, tmp_path / "copy.db")
    assert all(found.name.startswith("outlive.db") for found in tmp_path.iterdir())


def test_doctor_fails_a_server_exactly_if_it_does_not_sync(postgres_url):
    with Ledger(postgres_url) as ledger:
        syncs = flow.run(ledger._store.read(lambda tx: tx.scalar(text("SHOW fsync")))) == "on"
        assert any("fsync is off" in found.text for found in examine(ledger)) != syncs


def test_doctor_names_a_key_that_is_missing(sqlite_url):
    key = generate_key("spring")
    with Ledger(sqlite_url, keys=key, encrypt=True) as ledger:
        ledger.signal("event", "payload")
        assert failures(ledger) == []
    for keys in (None, generate_key("spring")):
        with Ledger(sqlite_url, keys=keys) as ledger:
            assert "spring" in failures(ledger)[0]


@pytest.mark.unmigrated
def test_looking_for_a_ledger_does_not_make_one(ledger):
    for _ in range(2):
        with pytest.raises(NoLedger):
            stored_revision(ledger)
    assert failures(ledger)[0].startswith("connection: There is no ledger")
    assert dict(migrate(ledger)) == {"before": 0, "after": schema.BUILD}
    assert stored_revision(ledger) == schema.BUILD


def test_a_backup_made_beside_a_writer_has_every_write_acknowledged_before_it(tmp_path):
    copy, sent, begun, stop = tmp_path / "copy.db", [], threading.Event(), threading.Event()
    with Ledger(tmp_path / "outlive.db") as ledger:
        echo = ledger.job(lambda input: input, name="echo")

        def keep_writing():
            while not stop.is_set():
                sent.append(echo.enqueue_sync("hi").id)
                if len(sent) == 20:
                    begun.set()

        writer = threading.Thread(target=keep_writing)
        writer.start()
        begun.wait()
        before = set(sent)
        try:
            back_up(ledger, copy)
        finally:
            stop.set()
            writer.join()
        for taken in (copy, tmp_path / "outlive.db", tmp_path / "outlive.db-journal"):
            with pytest.raises(UsageError, match="Name a"):
                back_up(ledger, taken)
        with pytest.raises(UsageError, match="Cannot write"):
            back_up(ledger, tmp_path / "no" / "copy.db")
    assert copy.stat().st_mode & 0o077 == 0
    with Ledger(copy) as restored:
        assert before <= {run.id for run in restored.runs.list(limit=100_000)}
        assert failures(restored) == []


def test_a_breaking_revision_is_refused_while_an_older_lease_lives(
    ledger, url, tmp_path, monkeypatch
):
    number = schema.BUILD + 1
    scripts = shutil.copytree(migrations.SCRIPTS, tmp_path / "scripts")
    (scripts / "versions" / "next.py").write_text(
        f'revision, down_revision, additive = "{number:04}", "{number - 1:04}", False\n'
        "def upgrade(): pass"
    )

    @contextlib.contextmanager
    def newer_build():
        with monkeypatch.context() as patch, Ledger(url) as newer:
            patch.setattr(migrations, "SCRIPTS", scripts)
            patch.setattr(schema, "BUILD", number)
            patch.setattr(backend, "BUILD", number)
            yield newer

    @ledger.job
    def older_work():
        with newer_build() as newer, pytest.raises(StillInUse, match="runs: 1"):
            migrate(newer)

    older_work.run_sync().raise_for_status()
    with newer_build() as newer:
        assert "outlive migrate" in failures(newer)[0]
        assert dict(migrate(newer)) == {"before": number - 1, "after": number}


def test_any_stored_value_can_be_shown_as_json():
    value = {1: math.nan, "d": Decimal("1.10"), "b": b"\xff", "s": {2}, "t": timedelta(minutes=1)}
    assert showing.jsonable(value) == {"1": "nan", "d": "1.10", "b": "/w==", "s": [2], "t": 60}
    assert showing.jsonable({1: "a", "1": "b"}) == [[1, "a"], ["1", "b"]]
    assert showing.as_json("é\ud800\u202e\x9b") == r'"é\ud800\u202e\x9b"'


@pytest.mark.parametrize(
    ("seconds", "shown"), [(0.25, "250ms"), (59.9, "59s"), (3601, "1h"), (90061, "1d 1h")]
)
def test_a_span_is_shown_in_its_two_largest_units(seconds, shown):
    assert showing.span(timedelta(seconds=seconds)) == shown
