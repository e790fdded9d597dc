"""Each page of the console beside 100,000 runs, and beside 1,000.

Real runs are copied, each with its thread, effect, usage, wait and decision. Of a hundred, 86 have
completed, 4 have failed, 3 are queued, 5 wait for a person or an event, and 2 for an unknown
effect. They are all in one tenant and one day, or in 1,000 tenants over a month. Each page is
requested through the ASGI app of a console for every tenant, with no worker running. These are
milliseconds beside 100,000 runs:

| Page | SQLite: one tenant | 1,000 | PostgreSQL: one tenant | 1,000 |
|---|--:|--:|--:|--:|
| Inbox | 36 | 12 | 44 | 28 |
| Inbox, approvals | 12 | 7 | 18 | 12 |
| Inbox, unknowns | 10 | 6 | 12 | 11 |
| Inbox, notices | 29 | 70 | 26 | 76 |
| A wait | 6 | 5 | 8 | 10 |
| Overview, a day | 46 | 6 | 50 | 13 |
| Overview, a month | 48 | 7 | 49 | 15 |
| Runs | 39 | 15 | 60 | 20 |
| Runs, waiting | 32 | 10 | 70 | 16 |
| Runs of a rare agent | 74 | 12 | 74 | 16 |
| Runs of a user | 13 | 13 | 17 | 18 |
| A run | 10 | 9 | 16 | 18 |
| A run of 1,000 steps and effects | 76 | 73 | 84 | 80 |
| The preview of its undo | 31 | 31 | 36 | 38 |
| Effects | 29 | 14 | 42 | 23 |
| Effects, unknown | 26 | 9 | 26 | 14 |
| Effects with a rare name | 76 | 11 | 64 | 17 |
| An effect | 6 | 5 | 8 | 10 |
| Threads | 10 | 10 | 19 | 22 |
| A thread | 6 | 5 | 9 | 11 |
| A user | 11 | 10 | 18 | 19 |
| Memory | 8 | 8 | 12 | 14 |
| Schedules | 11 | 10 | 14 | 15 |
| Events | 8 | 4 | 9 | 9 |
| Audit | 8 | 6 | 10 | 11 |
| Search, a user | 1 | 80 | 9 | 117 |
| Search, nothing | 6 | 64 | 12 | 88 |

No page uses a cache or a stored total, so these grow:

- The counts beside the filters of runs and effects read up to 150,000 of the tenant's records in
  each state, and 2,000 for the counts by agent or name. Past that they are lower bounds.
- The overview reads the runs and usage of the time that it shows, and the tenant's queued runs.
- The count in every page's bar reads the tenant's open waits and unknown effects.
- The inbox's notices read open waits, unknown effects, and due and failed runs of every tenant.
  Past 100 tenants the inbox has only its own tenant's, and links to a page with all.
- A search probes each index a few times for each tenant.
- A run's page, and the preview of its undo, read all of its steps and effects.
"""

from collections.abc import Iterator
from functools import partial
from urllib.parse import quote

import httpx
from crowd import Crowd
from harness import Bench, Clock, check

from outlive import Ledger
from outlive.console import create_app, pages

SMALL = "1,000 runs"
LEDGERS = {
    SMALL: (1000, 1, 1),
    "one tenant": (100_000, 1, 1),
    "1,000 tenants": (100_000, 1000, 30),
}
"""So many runs, in so many tenants, over so many days."""
PAGES = {
    "inbox": "",
    "inbox, approvals": "?kind=approval",
    "inbox, unknowns": "?kind=unknown",
    "inbox, notices": "?kind=notice",
    "a wait": "wait?id={wait}",
    "overview, a day": "overview",
    "overview, a month": "overview?last=month",
    "runs": "runs",
    "runs, waiting": "runs?status=waiting",
    "runs of a rare agent": "runs?agent=rare",
    "runs of a user": "runs?user=user-0",
    "a run": "run?id=approval",
    "a run of 1,000 steps and effects": "run?id=long",
    "the preview of its undo": "undo?id=long",
    "effects": "effects",
    "effects, unknown": "effects?state=unknown",
    "effects with a rare name": "effects?name=rare",
    "an effect": "effect?id={effect}",
    "threads": "threads",
    "a thread": "thread?id=completed",
    "a user": "user?id=user-0",
    "memory": "memory?user=user-0",
    "schedules": "schedules",
    "events": "events",
    "audit": "audit",
    "search, a user": "search?q=%20User-7",
    "search, nothing": "search?q=No%20Such%20Thing",
}


def addresses(ledger: Ledger) -> Iterator[str]:
    wait, effect = ledger.waits.list(run_id="approval")[0], ledger.effects.list(run_id="unknown")[0]
    return (f"/{page.format(wait=quote(wait.id), effect=effect.id)}" for page in PAGES.values())


async def visit(client: httpx.AsyncClient, address: str, clock: Clock) -> None:
    with clock():
        response = await client.get(address)
    check(response.status_code in (200, 303), f"an answer from {address}, not {response.text}")


async def measure(bench: Bench) -> None:
    visited = {page.partition("?")[0] for page in PAGES.values()}
    check(visited == pages.ALL.keys(), "a row for every page")
    if not bench.wants(*PAGES):
        return
    visits = {}
    for name, (size, tenants, days) in LEDGERS.items():
        crowd = Crowd(bench)
        await crowd.fill(size, tenants=tenants, days=days)
        await crowd.start("long")
        app = httpx.ASGITransport(create_app(crowd.ledger, who=lambda _: "ann"))
        client = httpx.AsyncClient(transport=app, base_url="http://localhost")
        await bench.enter_async_context(client)
        visits[name] = [partial(visit, client, address) for address in addresses(crowd.ledger)]
    for number, row in enumerate(PAGES):
        if bench.wants(row):
            found = await bench.race({name: each[number] for name, each in visits.items()})
            slowest = max(found.values())
            ratio = f"{slowest / found[SMALL]:.1f} times the cost beside {SMALL}"
            bench.say(row, f"{slowest * 1e3:.0f} ms, {ratio}", found)
