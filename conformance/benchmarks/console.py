"""Each page of the console beside 100,000 runs, and beside 1,000."""

from collections.abc import Iterator
from functools import partial
from urllib.parse import quote

import httpx
from crowd import Crowd
from harness import Bench, Clock, check

from outlive import Ledger
from outlive.console import create_app, pages

GOAL = 0.2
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
            verdict = f"{'meets' if slowest <= GOAL else 'MISSES'} {GOAL * 1e3:.0f} ms"
            ratio = f"{slowest / found[SMALL]:.1f} times the cost beside {SMALL}"
            bench.say(row, f"{slowest * 1e3:.0f} ms ({verdict}), {ratio}", found)
