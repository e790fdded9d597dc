"""What an operation costs goes by what it is about, and not by all else that is stored."""

import itertools
import time
from datetime import UTC, datetime

import pytest
from metering import analyze, copy_rows, metered, unique, write

from outlive import Ledger, current_run
from outlive.base.names import user_key
from outlive.db.declared import metadata
from outlive.history.transcripts import Transcript
from outlive.retention import tombstones

pytestmark = pytest.mark.slow

TABLES = {name.removeprefix("outlive_"): table for name, table in metadata.tables.items()}
DAY, CROWD = 86400, 1000


class Crowded:
    """A ledger with a few real records, and as many copies of them as a test asks for."""

    def __init__(self, ledger):
        self.ledger, self._numbers = ledger, itertools.count()

        @ledger.effect(intent="send:{name}")
        def send(name):
            return name

        @ledger.job
        def job(name):
            current_run().sleep(0)
            ledger.usage.charge("fee", 1)
            return send(name)

        self.job = job

    def real(self, name):
        Transcript(self.ledger._store, "test", name, user=name).append([name])
        assert self.job.run_sync(name, run_id=name, thread=name, user=name).status == "completed"

    def add(self, count):
        """Of each kind: old tombstones, and recent records that are open and that have ended."""
        now, many = time.time(), user_key("default", "many")

        def copies(name, keys, *, age=0, times=1, **columns):
            table = TABLES[name]
            template = write(self.ledger, lambda tx: tx.first(table.select().limit(1)))

            def vary(n):
                made = dict.fromkeys(("created_at", "updated_at"), now - age + n / 1e6)
                made |= {"user_key": unique(n) if n % 2 else many}
                made |= {key: unique(key, n) for key in keys if key not in ("id", "name")}
                made |= {key: f"copy {n}" for key in keys if key in ("id", "name")}
                made |= {c: given(n) if callable(given) else given for c, given in columns.items()}
                return {c: value for c, value in made.items() if c in table.c}

            numbers = itertools.islice(self._numbers, count * times)
            copy_rows(self.ledger, table, template, numbers, vary)

        run, effect = ("key", "turn", "id"), ("key", "intent_key", "run")
        gone = {"age": 90 * DAY, "user_key": None, "times": 5}
        copies("runs", run, status="completed")
        copies("runs", run, status="waiting", reason="event")
        copies("effects", effect)
        copies("runs", run, status=lambda n: ("completed", "failed")[n % 2], request=None, **gone)
        copies("effects", effect, state="completed", call=None, result=None, **gone)
        wait = "id", "slot", "run"
        copies("waits", wait, status=lambda n: ("open", "answered")[n % 2], deadline=None)
        copies("threads", ("key", "name"))
        copies("threads", ("key", "name"), tenant="other", age=90 * DAY, user_key=None)
        copies("turns", ("key",))
        copies("steps", ("run",))
        copies("run_contents", ("run",))
        copies("effect_calls", ("key", "effect", "run"))
        copies("effect_trail", ("effect",))
        copies("usage", ("key", "run"))
        analyze(self.ledger, TABLES.values())


def lists(ledger):
    since, own = datetime(2001, 1, 1, tzinfo=UTC), {"run_id": "ann", "children": False}
    filters = {
        ledger.runs: [
            *({"status": status} for status in ("completed", "failed", "waiting", "queued")),
            *({"agent": "job"}, {"thread": "ann"}, {"user": "ann"}, {"user": "many"}),
            *({"parent": "ann"}, {"thread": "ann", "status": "completed"}),
        ],
        ledger.effects: [
            *({"state": state} for state in ("completed", "failed", "unknown")),
            *({"name": "send"}, {"run_id": "ann"}, {"flagged": True}, {"flagged": False}),
            {"run_id": "ann", "state": "completed"},
        ],
        ledger.waits: [
            *({"status": status} for status in ("open", "answered", "rejected")),
            *({"kind": "timer"}, {"run_id": "ann"}, {"run_id": "ann", "status": "open"}),
            *({"all_tenants": True}, {"all_tenants": True, "status": "open"}),
        ],
    }
    for records, each in filters.items():
        for given, newest_first in itertools.product([{}, *each], (False, True)):
            yield records, {**given, "newest_first": newest_first}
    for given in ({}, own, {"user": "ann"}, {"user": "many"}, {"since": since}):
        yield ledger.usage, given
    yield ledger.threads, {"user": "ann"}


def test_a_page_of_a_list_does_not_go_through_the_records_that_it_leaves_out(ledger):
    crowded, costly = Crowded(ledger), {}
    crowded.real("ann")
    crowded.add(CROWD)
    for records, given in lists(ledger):
        with metered(ledger) as counts:
            if (cursor := records.list(limit=2, **given).cursor) is not None:
                assert records.list(limit=2, after=cursor, **given)
        if counts["work"] > CROWD / 5:
            costly[f"{type(records).__name__} {given}"] = counts["work"]
    assert costly == {}


def test_removing_costs_the_same_however_much_stays(ledger, age):
    crowded, costs = Crowded(ledger), []
    removals = {
        "prune": lambda _: ledger.prune(older_than=DAY),
        "erase": lambda name: ledger.erase(user=name),
        "delete": ledger.threads.delete,
    }
    for round, crowd in enumerate((0, CROWD)):
        crowded.real(f"prune {round}")
        age(2 * DAY)
        for how in ("erase", "delete"):
            crowded.real(f"{how} {round}")
        if crowd:
            crowded.add(crowd)
        costs.append({})
        for how, remove in removals.items():
            with metered(ledger) as counts:
                removed = remove(f"{how} {round}")
            assert (removed.runs, removed.effects, removed.threads) == (1, 1, 1)
            costs[-1][how] = counts["work"]
    alone, crowded = costs
    assert {how: n for how, n in crowded.items() if n > alone[how] + CROWD / 5} == {}


def test_pruning_is_linear_in_what_goes_and_misses_nothing_between_its_pages(ledger, monkeypatch):
    monkeypatch.setattr(tombstones, "_PAGE", 25)
    crowded, runs, costs = Crowded(ledger), TABLES["runs"], []
    crowded.real("ann")
    crowded.add(CROWD // 2)
    template = write(ledger, lambda tx: tx.get(runs, id="ann"))

    def old(n):
        times = dict.fromkeys(("created_at", "updated_at"), 1e9 + n // 7)
        return {"key": unique("old", n), "turn": unique(n), **times}

    for numbers in (range(30), range(30, 330)):
        copy_rows(ledger, runs, template, numbers, old)
        with metered(ledger) as counts:
            assert ledger.prune(older_than=DAY).runs == len(numbers)
        costs.append(counts["work"])
    assert costs[1] < 13 * costs[0]


@pytest.mark.unmigrated
def test_pruning_one_tenant_frees_expired_memory_in_every_shard(postgres_url):
    with Ledger(postgres_url, schema="agents", shards=2) as ledger:
        tenants = [f"tenant {n}" for n in range(6)]
        for tenant in tenants:
            ledger.scoped(tenant).memory.remember("Likes tea", user="ann", ttl=1e-6)
        assert len({*map(ledger._store.database.backend.layout.shard_of, tenants)}) == 2
        assert ledger.prune(older_than=DAY).memories == len(tenants)
