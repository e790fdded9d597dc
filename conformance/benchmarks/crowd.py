"""A ledger in which a real run in each state has been copied, with all that a list shows of it."""

import contextlib
import random
import time
from collections import defaultdict
from typing import Any

from harness import Bench, text

from outlive import current_run
from outlive.base.names import digest, user_key
from outlive.effects.tables import KEY_PREFIX
from outlive.history.threads import ThreadRef, app_key
from outlive.history.transcripts import Transcript
from outlive.runs.tables import agent_key, run_key, turn_key

SHARES = {
    "completed": 66,
    "approved": 20,
    "failed": 4,
    "queued": 3,
    "approval": 2,
    "question": 1,
    "event": 2,
    "unknown": 2,
}
"""In a hundred runs. Each is the id of the real one."""
NAMES, USERS, SCHEDULES, LONG = 12, 5000, 60, 1000
_TABLES = {
    "runs": "key",
    "run_contents": "run",
    "waits": "run",
    "usage": "run",
    "effects": "run",
    "effect_calls": "run",
    "decisions": "run",
}

Row = dict[str, Any]


class Crowd:
    def __init__(self, bench: Bench) -> None:
        self._on_sqlite, database = bench.on_sqlite, bench.empty()
        self.ledger = ledger = bench.ledger(database)
        self._connection = bench.connect(database)

        @ledger.effect(intent="pay:{order}")
        async def pay(order: str) -> str:
            if order == "unknown":
                raise TimeoutError("The bank did not answer.")
            return text()[:300]

        @ledger.effect(approval=True)
        async def refund(order: str, cents: int) -> None: ...

        @ledger.job
        async def shop(order: str) -> str:
            run = current_run()
            await ledger.usage.charge.aio("fee", "0.25")
            await pay(order)
            match order:
                case "failed":
                    raise RuntimeError("The model is overloaded.")
                case "approval" | "approved":
                    await refund(order, 1500)
                case "question":
                    await run.ask.aio("Which size?")
                case "event":
                    await run.wait_for.aio("shipped")
                case "long":
                    for n in range(LONG):
                        await pay(await run.step.aio("look up", f"part {n}".strip))
            return text()

        self._shop = shop

    async def start(self, id: str) -> None:
        Transcript(self.ledger._store, "bench", id, user="user-0").append([{"content": text()}])
        begin = self._shop.enqueue if id == "queued" else self._shop.run
        with contextlib.suppress(RuntimeError):
            run = await begin(id, run_id=id, thread=id, user="user-0")
        if id == "approved":
            self.ledger.waits.approve(run.waits[0], by="ann")
            await begin(id, run_id=id, thread=id, user="user-0")

    async def fill(self, size: int, *, tenants: int, days: int) -> None:
        """The first of the tenants is `default`."""
        for id in SHARES:
            await self.start(id)
        for n in range(SCHEDULES):
            await self._shop.schedule("report", name=f"report {n}", cron="0 9 * * 1-5")
            self.ledger.memory.remember(text()[:200], user="user-0", space=f"space {n % 3}")
        models = {id: self._rows_of(id) for id in SHARES}
        pick, now, made = random.Random(0), time.time(), defaultdict[str, list[Row]](list)
        for n, id in enumerate(pick.choices(list(SHARES), list(SHARES.values()), k=size)):
            tenant = f"tenant-{n % tenants}" if n % tenants else "default"
            changes = _changes(n, tenant, now - days * 86400 * (1 - n / size), id == "queued")
            for table, row, varied in models[id]:
                made[table].append(row | {c: changes[c] for c in varied} | changes.get(table, {}))
        for table, rows in made.items():
            self._insert(f"outlive_{table}", rows)
        if self._on_sqlite:
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        else:
            self._connection.execute("VACUUM ANALYZE")  # as the server would have by now

    def _rows_of(self, id: str) -> list[tuple[str, Row, list[str]]]:
        """At most one from each table, with the columns that differ in a copy."""
        keys = {table: (column, run_key("default", id)) for table, column in _TABLES.items()}
        keys |= {"turns": ("key", turn_key("default", id)), "threads": ("name", id)}
        found, mark, varied = [], "?" if self._on_sqlite else "%s", _changes(0, "default", 0)
        for table, (column, key) in keys.items():
            query = f"SELECT * FROM outlive_{table} WHERE {column} = {mark}"
            cursor = self._connection.execute(query, [key])
            names = [one[0] for one in cursor.description]
            for values in cursor.fetchall()[:1]:
                row = dict(zip(names, values, strict=True))
                found.append((table, row, [c for c in varied if row.get(c) is not None]))
        return found

    def _insert(self, table: str, rows: list[Row]) -> None:
        cursor, values = self._connection.cursor(), (tuple(row.values()) for row in rows)
        if self._on_sqlite:
            cursor.execute("PRAGMA cache_size=-500000")
            cursor.execute("BEGIN")
            marks = ",".join("?" * len(rows[0]))
            cursor.executemany(f"INSERT INTO {table} VALUES ({marks})", values)
            cursor.execute("COMMIT")
        else:
            with cursor.copy(f"COPY {table} FROM STDIN") as copy:
                for row in values:
                    copy.write_row(row)


def _changes(n: int, tenant: str, at: float, is_queued: bool = False) -> Row:
    """By column, and under a table's name for the columns that mean something else in it."""
    id, user, number = f"{digest(n).hex():.32}", f"user-{n % USERS}", n % 997 % NAMES
    run, turn, other = run_key(tenant, id), turn_key(tenant, id), digest("other", n)[:16]
    agent, effect = ("rare", "rare") if n == 0 else (f"agent_{number}", f"tool_{number}")
    return {
        **dict.fromkeys(("at", "created_at", "updated_at", "first_at", "began_at"), at),
        **dict.fromkeys(("key", "effect", "intent_key", "slot", "about"), other),
        **dict.fromkeys(("id", "run_id", "thread", "subject"), id),
        "tenant": tenant,
        "run": run,
        "holder": run,
        "turn": turn,
        "user_id": user,
        "user_key": user_key(tenant, user),
        "runs": {"key": run, "agent": agent, "agent_key": agent_key(agent, "1")}
        | ({"due_at": at} if is_queued else {}),
        "effects": {"name": effect, "service_key": KEY_PREFIX + other.hex()},
        "turns": {"key": turn},
        "threads": {"key": ThreadRef(tenant, "bench", id, user).key, "name": id}
        | {"app_key": app_key(tenant, "bench")},
    }
