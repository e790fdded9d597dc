"""What a released build stored opens, whole, in this one."""

import json
from decimal import Decimal

import every_record
import pytest
from agents import Runner
from agents.testing import assistant_message
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from release_files import KINDS, RELEASES, kind_of, restore
from released_agents import KEYS, Customer, Shop, token_agent

from outlive import Ledger, OutliveError
from outlive.base import flow
from outlive.cli import main
from outlive.db import migrations
from outlive.db.declared import metadata
from outlive.db.schema import BUILD
from outlive.operating.doctor import examine
from outlive_openai_agents import RunStateSerializer

FIRST_FRAMEWORKS = ["adk", "openai-agents", "langgraph"]


def test_this_schema_has_released_databases():
    assert int(RELEASES[-1].name) == BUILD, "Run `make release-databases`."
    assert (RELEASES[-1] / "unfinished.json").exists()


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
async def test_a_released_database_opens_whole_and_its_runs_finish(release, url):
    restore(release / f"{kind_of(url)}.gz", url)
    facts = json.loads((release / f"{kind_of(url)}.json").read_text())

    with Ledger(url, keys=KEYS) as ledger:
        ledger._store.database.backend.migrate(lambda tx: migrations.upgrade(tx, lambda _: None))
        assert flow.run(ledger._store.write(differences_from_the_declared_schema)) == []
        assert await every_record.read(ledger) == set(facts["markers"])
        assert ledger.memory.recall("XQ_memory_QX", user="ann")[0].ref == "m"
        assert ledger.scoped("gone").runs.get("erased").removed
        assert ledger.usage.total().amount == Decimal("9.99")
        decided = {one.action: one for one in ledger.decisions.list(by="ann")}
        assert ledger.waits.get(decided["wait.approve"].subject).status == "approved"
        assert ledger.waits.get(decided["wait.answer"].subject).status == "answered"
        assert ledger.effects.get(decided["effect.applied"].subject).state == "completed"
        judged = ledger.effects.correct(decided["effect.applied"].subject, "right", by="bob")
        assert ledger.effects.trail(judged)[-1].detail == {"was": "XQ_verdict_QX", "now": "right"}
        await finish_the_waiting_runs(ledger, facts.get("frameworks", FIRST_FRAMEWORKS))
        await spend_the_token(ledger, facts["tokens"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
async def test_the_first_release_moves_into_shards_whole(kind, sqlite_url, postgres_url, capsys):
    source = sqlite_url if kind == "sqlite" else postgres_url
    restore(RELEASES[0] / f"{kind}.gz", source)
    facts = json.loads((RELEASES[0] / f"{kind}.json").read_text())
    for said in ("Moved", "Finished"):
        with pytest.raises(SystemExit) as ended:
            main(["migrate", "--from", source, "--url", postgres_url, "--schema=a", "--shards=3"])
        assert (ended.value.code, capsys.readouterr().out.split()[0]) == (0, said)

    with Ledger(postgres_url, schema="a", shards=3, keys=KEYS) as ledger:
        assert await every_record.read(ledger) == set(facts["markers"])
        assert ledger.memory.recall("XQ_memory_QX", user="ann")[0].ref == "m"
        assert ledger.scoped("gone").runs.get("erased").removed
        await finish_the_waiting_runs(ledger, FIRST_FRAMEWORKS)
        await spend_the_token(ledger, facts["tokens"])
        failed = {found.check for found in examine(ledger) if found.level == "failed"}
        assert failed <= {"settings"}  # a test's server may not sync


def differences_from_the_declared_schema(tx):
    options = {"version_table": migrations.VERSION_TABLE}
    return compare_metadata(MigrationContext.configure(tx.sqlalchemy(), opts=options), metadata)


async def finish_the_waiting_runs(ledger, frameworks):
    shop = Shop(ledger, frameworks)
    for framework, agent in shop.agents.items():
        (wait,) = ledger.runs.get(framework).waits
        ledger.waits.approve(wait, by="bob")
        shop.done.clear()
        run = await agent.run("Refund order 17", thread=framework, user="ann", run_id=framework)
        assert (run.status, shop.done) == ("completed", ["refund 500", "model"]), framework
        assert "charged" in run.text
        fork = ledger.threads.fork(framework)
        said = [message.text for message in ledger.threads.messages(fork.id) if message.text]
        assert ("Refund order 17" in said, said[-1]) == (True, run.text), framework


async def spend_the_token(ledger, tokens):
    serializer, agent = RunStateSerializer(ledger), token_agent([assistant_message("Closed.")])
    with pytest.raises(OutliveError, match="already"):
        await serializer.loads(agent, tokens["spent"], session_id="spent", user="ann")
    state = await serializer.loads(agent, tokens["fresh"], session_id="fresh", user="ann")
    state.approve(*state.get_interruptions())
    result = await Runner.run(agent, state)
    assert (result.final_output, result.context_wrapper.context) == ("Closed.", Customer("Ann"))
