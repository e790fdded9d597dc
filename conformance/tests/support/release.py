"""Writes a release's databases, which every later build must open: `make release-databases`.

The SQLite one is plain and the PostgreSQL one is encrypted, so that both formats are held.
"""

import asyncio
import contextlib
import gzip
import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import every_record
from agents import Runner
from agents.testing import function_call
from released_agents import KEYS, Customer, Shop, token_agent

from outlive import Ledger
from outlive.base import flow
from outlive.db.schema import BUILD
from outlive.waits.tables import waits
from outlive_conformance import postgres
from outlive_openai_agents import RunStateSerializer

FOLDER = Path(__file__).parents[1] / "released" / f"{BUILD:04}"
CENTURY = timedelta(days=36500)


async def fill(ledger):
    markers = await every_record.fill(ledger)
    for framework, agent in Shop(ledger).agents.items():
        run = await agent.run("Refund order 17", thread=framework, user="ann", run_id=framework)
        assert run.reason == "approval"
    # The approvals must still be open whenever the test runs.
    later = waits.update().values(deadline=waits.c.deadline + CENTURY.total_seconds())
    flow.run(ledger._store.write(lambda tx: tx.execute(later)))

    serializer, tokens = RunStateSerializer(ledger, expires_in=CENTURY), {}
    for name in ("fresh", "spent"):
        agent = token_agent([function_call("close_account", {}, call_id="call_1")])
        paused = await Runner.run(agent, "Close my account", context=Customer("Ann"))
        tokens[name] = serializer.dumps(paused.to_state(), session_id=name, user="ann")
    await serializer.loads(agent, tokens["spent"], session_id="spent", user="ann")

    await ledger.scoped("gone").job(lambda: None, name="job").run(run_id="erased", user="zelda")
    ledger.scoped("gone").erase(user="zelda")
    ledger.usage.charge("seat", "9.99", key="seat")
    return {"markers": sorted(markers), "tokens": tokens}


def write(name, content, facts):
    (FOLDER / f"{name}.gz").write_bytes(gzip.compress(content, mtime=0))
    (FOLDER / f"{name}.json").write_text(json.dumps(facts, indent=1) + "\n")


def main():
    if FOLDER.exists():
        sys.exit(f"{FOLDER} exists, and what was released is never written again.")
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    socket.gethostname = lambda: "release"  # effects' trails name their host
    FOLDER.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outlive.db")
        with Ledger(path, keys=KEYS) as ledger:
            facts = asyncio.run(fill(ledger))
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.execute("VACUUM")
        write("sqlite", path.read_bytes(), facts)
    binaries = postgres.find_binaries()
    with postgres.Server(binaries) as server:
        with Ledger(server.url, keys=KEYS, encrypt=True) as ledger:
            facts = asyncio.run(fill(ledger))
        command = [binaries / "pg_dump", "--inserts", "--no-owner", "--no-privileges", server.url]
        dump = subprocess.run(command, capture_output=True, check=True).stdout
        # Without psql's own commands, any client can restore it.
        write("postgres", re.sub(rb"(?m)^\\(un)?restrict .*\n", b"", dump), facts)


if __name__ == "__main__":
    main()
