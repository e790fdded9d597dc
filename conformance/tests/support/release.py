"""Writes a release's databases, which every later build must open: `make release-databases`."""

import asyncio
import json
import sys

import every_record
import unfinished_runs_writer
from agents import Runner
from agents.testing import function_call
from release_files import CENTURY, KINDS, RELEASED, dumped_to, open_ledger
from released_agents import Customer, Shop, token_agent

from outlive.db.schema import BUILD
from outlive_conformance import harnesses
from outlive_openai_agents import RunStateSerializer

FOLDER = RELEASED / f"{BUILD:04}"


async def fill(ledger):
    markers = await every_record.fill(ledger)
    for framework, agent in Shop(ledger).agents.items():
        run = await agent.run("Refund order 17", thread=framework, user="ann", run_id=framework)
        assert run.reason == "approval"

    serializer, tokens = RunStateSerializer(ledger, expires_in=CENTURY), {}
    for name in ("fresh", "spent"):
        agent = token_agent([function_call("close_account", {}, call_id="call_1")])
        paused = await Runner.run(agent, "Close my account", context=Customer("Ann"))
        tokens[name] = serializer.dumps(paused.to_state(), session_id=name, user="ann")
    await serializer.loads(agent, tokens["spent"], session_id="spent", user="ann")

    await ledger.scoped("gone").job(lambda: None, name="job").run(run_id="erased", user="zelda")
    ledger.scoped("gone").erase(user="zelda")
    ledger.usage.charge("seat", "9.99", key="seat")
    return {"markers": sorted(markers), "tokens": tokens, "frameworks": list(harnesses.KNOWN)}


def main():
    if FOLDER.exists():
        sys.exit(f"{FOLDER} exists, and what was released is never written again.")
    FOLDER.mkdir()
    # This forks, so it comes before anything that starts a thread.
    unfinished_runs_writer.write(FOLDER)
    for kind in KINDS:
        with dumped_to(FOLDER / f"{kind}.gz", kind) as url, open_ledger(url) as ledger:
            facts = asyncio.run(fill(ledger))
        (FOLDER / f"{kind}.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main()
