"""One damaged value, in each payload column in turn, costs only the record that it is part of."""

import contextlib
import io
import itertools

import pytest
from a2a.server.context import ServerCallContext
from a2a.types.a2a_pb2 import ListTasksRequest
from every_record import ANN, fill
from sqlalchemy import LargeBinary, bindparam, column, select, table
from starlette.testclient import TestClient

from outlive import Ledger, current_run, generate_key
from outlive.a2a import OutliveTaskStore
from outlive.base import flow
from outlive.cli import main
from outlive.console import create_app
from outlive.db import payloads
from outlive.db.declared import metadata
from outlive.memory.tables import vectors
from outlive.operating.damage import damage
from outlive_adk import OutliveArtifactService, OutliveSessionService

pytestmark = pytest.mark.slow

KEY = generate_key("k")
COLUMNS = [one for table in metadata.sorted_tables for one in payloads.columns(table)]
COLUMNS = [one for one in COLUMNS if one is not vectors.c.sealed]  # see test_keyed_memory.py


def flipped(stored, at, bit=1):
    return stored[:at] + bytes([stored[at] ^ bit]) + stored[at + 1 :]


HARMS = [
    lambda stored: stored[: len(stored) // 2],
    lambda stored: flipped(stored, len(stored) - 6),
    lambda stored: flipped(stored, 0),
    lambda stored: flipped(stored, 2),  # in an encrypted one, the key's fingerprint
    lambda stored: b"",
]


@contextlib.contextmanager
def harmed(ledger, payload, harm, rows=1):
    """Through a table without `Payload` columns, so that nothing is encrypted or decrypted."""
    key = [column(part.name, part.type) for part in payload.table.primary_key]
    value = column(payload.name, LargeBinary)
    bare = table(payload.table.name, *key, value, schema=schema_of(ledger))
    query = select(*key, value).where(value.is_not(None)).order_by(*key).limit(rows)
    found = flow.run(ledger._store.read(lambda tx: tx.tuples(query)))

    def put(change):
        for *place, stored in found:
            where = (one == bindparam(None, at) for one, at in zip(key, place, strict=True))
            update = bare.update().where(*where).values({value: change(stored)})
            flow.run(ledger._store.write(lambda tx, update=update: tx.execute(update)))

    put(harm)
    yield
    put(bytes)


def schema_of(ledger):
    return flow.run(ledger._store.read(lambda tx: tx.schema))


@pytest.fixture(params=["sqlite-plain", "sqlite-encrypted", "postgres-plain"])
def url(request):
    return request.getfixturevalue(f"{request.param.partition('-')[0]}_url")


@pytest.fixture
async def full(request, url, monkeypatch):
    monkeypatch.setenv("OUTLIVE_KEYS", KEY)
    with Ledger(url, encrypt="encrypted" in request.node.name) as ledger:
        await fill(ledger)
        await ledger.job(lambda: current_run().ask("Size?"), name="ask").run(user="ann")
        yield ledger


async def lists(ledger):
    runs, effects, threads = ledger.runs.list(), ledger.effects.list(), ledger.threads.list()
    tasks = await OutliveTaskStore(ledger).list(ListTasksRequest(), ServerCallContext())
    transcripts = [t for t in threads if t.framework in ("adk", "openai_agents")]
    return {
        "runs": runs,
        "effects": effects,
        "waits": ledger.waits.list(),
        "schedules": ledger.schedules.list(),
        "threads": threads,
        "messages": [m for t in transcripts for m in ledger.threads.messages(t.id, user=t.user)],
        "steps": [step for run in runs for step in ledger.runs.steps(run.id)],
        "trails": [entry for effect in effects for entry in ledger.effects.trail(effect)],
        "settings": ledger.settings.versions("work"),
        "memories": ledger.memory.list(user="ann"),
        "versions": ledger.memory.versions(ref="m", user="ann"),
        "recalled": ledger.memory.recall("XQ_memory_QX XQ_batch_QX", user="ann"),
        "sessions": (await OutliveSessionService(ledger).list_sessions(**ANN)).sessions,
        "files": await OutliveArtifactService(ledger).list_artifact_keys(**ANN, session_id="s"),
        "tasks": list(tasks.tasks),
        "events": [e for run in runs for e in ledger.runs.events(run.id, until="now")],
    }


SHOWN_IN = {
    "a2a_tasks.task": "tasks",
    "effect_trail.detail": "trails",
    "effects.": "effects",
    "memory_versions.": "versions",
    "memories.": "memories",
    "plans.": "runs",
    "run_contents.": "runs",
    "schedules.": "schedules",
    "settings.": "settings",
    "steps.value": "steps",
    "steps.said": "events",
    "waits.": "waits",
}


def is_marked(one):
    in_task = "damaged" in getattr(one, "metadata", ())
    return in_task or bool(getattr(one, "damaged", ())) or getattr(one, "kind", "") == "damaged"


async def test_lists_serve_the_rest_and_doctor_names_the_one(full):
    before = await lists(full)
    assert [level for level, _ in damage(full)] == ["ok"]
    assert not any(is_marked(one) for listed in before.values() for one in listed)
    for payload, harm in zip(COLUMNS, itertools.cycle(HARMS)):
        with harmed(full, payload, harm):
            after = await lists(full)
            [(level, text)] = damage(full)
        assert level == "failed" and f"is damaged, in {payload}." in text
        for name in before.keys() - {"events", "messages", "files"}:
            assert len(after[name]) == len(before[name]), (payload, name)
        for start, name in SHOWN_IN.items():
            if str(payload).startswith(f"outlive_{start}"):
                [one] = filter(is_marked, after[name])
                assert name not in ("runs", "effects", "waits", "memories") or one.id in text


async def test_with_every_value_damaged_all_is_shown_and_can_be_removed(full, url):
    with contextlib.ExitStack() as stack:
        for payload, harm in zip(COLUMNS, itertools.cycle(HARMS)):
            stack.enter_context(harmed(full, payload, harm, rows=1000))
        found = await lists(full)
        commands = "runs list", "effects list", "waits list", "schedules list", "threads list"
        for command in (*commands, "runs show r", "memory list --user ann", "doctor"):
            with contextlib.redirect_stdout(out := io.StringIO()), contextlib.suppress(SystemExit):
                main([*command.split(), "--url", url])
            assert "damaged" in out.getvalue().lower(), command
        with TestClient(create_app(full, who=lambda _: "ann")) as client:
            for page in ("/", "/runs", "/run?id=r", "/schedules", "/memory?user=ann"):
                assert "damaged" in client.get(page).raise_for_status().text, page

        full.memory.remember("anew", user="ann", ref="m")
        assert full.memory.get(ref="m", user="ann").text == "anew"
        full.memory.reindex()
        assert full.settings.update("work", {"k": 1}, by="ann", if_version=1).values == {"k": 1}
        for run in found["runs"]:
            assert full.runs.cancel(run.id).status in ("completed", "failed", "cancelled")
        for thread in found["threads"]:
            full.threads.delete(thread.id, user=thread.user)
        full.threads.delete("r")
        full.erase(user="ann")
        full.prune(older_than=0)
        assert full.schedules.delete("once")
        assert [run.id for run in full.runs.list()] == full.threads.list() == []
        stack.pop_all()
