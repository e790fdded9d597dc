"""Pydantic AI's own suite for engines, against `durable`."""

import contextlib
import itertools
import sqlite3

import pytest
from pydantic_ai.agent import WrapperAgent
from pydantic_ai.capabilities import CombinedCapability
from pydantic_ai.durable_exec import conformance

from outlive import Ledger, StepKind
from outlive_pydantic_ai import durable
from outlive_pydantic_ai.engine import OutliveDurability


class Attached(OutliveDurability):
    """The suite puts its engine on the agent, but `durable` brings a new one to each attempt."""

    def __init__(self):
        pass

    def for_agent(self, agent):
        return CombinedCapability([])


class Crash(Exception):
    """Ends an attempt once the agent has answered, so that the run can be continued."""


class Crashing(WrapperAgent):
    async def run(self, *args, **kwargs):
        raise Crash((await super().run(*args, **kwargs)).output)


class Engine:
    name = "Outlive"

    def __init__(self, ledger, path):
        self.ledger, self.path, self.ids = ledger, path, map(str, itertools.count())

    def durability(self):
        return Attached()

    async def run(self, agent, prompt):
        self.agent, id = durable(Crashing(agent), self.ledger), next(self.ids)
        return await self.outcome(id, self.agent.run(prompt, run_id=id))

    async def recover(self, run, *, after=None):
        if after is not None:
            with contextlib.closing(sqlite3.connect(self.path)) as database, database:
                last = self.units(run.id)[after - 1].seq
                assert database.execute("DELETE FROM outlive_steps WHERE seq > ?", [last]).rowcount
        return await self.outcome(run.id, self.agent.resume(run.id))

    def units(self, id):
        kinds = (StepKind.MODEL, StepKind.TOOL, StepKind.STEP)
        return [step for step in self.ledger.runs.steps(id) if step.kind in kinds]

    async def outcome(self, id, running):
        with pytest.raises(Exception) as raised:
            await running
        output = raised.value.args[0] if raised.type is Crash else raised.value
        return conformance.EngineRun(id, output, [step.name for step in self.units(id)])


class TestOutlive(conformance.DurableEngineSuite):
    pytestmark = pytest.mark.slow  # in place of anyio's mark: pytest-asyncio runs these

    @pytest.fixture
    def engine(self, sqlite_url, tmp_path):
        with Ledger(sqlite_url) as ledger:
            yield Engine(ledger, tmp_path / "outlive.db")
