import contextlib
import random
import sqlite3

from outlive import Ledger
from outlive_adk import durable


def stored_bytes(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        rows = [row for (table,) in tables for row in database.execute(f"SELECT * FROM {table}")]
    return sum(len(value) for row in rows for value in row if isinstance(value, str | bytes))


def test_a_late_turn_stores_no_more_than_an_early_one(world, tmp_path):
    noise, sizes = random.Random(0), []

    def text(_=None):
        return noise.randbytes(500).hex()

    with Ledger(path := tmp_path / "agent.db") as ledger:
        steps, tools = (("pay", {"order": "a"}), text), [world.pay(ledger)]
        agent = durable(world.agent("shop", *steps, tools=tools, output_key="last"), ledger)
        for _ in range(20):
            agent.run_sync(text(), thread="t").raise_for_status()
            sizes.append(stored_bytes(path))
    early, late = sizes[4] - sizes[1], sizes[19] - sizes[16]
    assert 3000 < late < early * 1.05
