"""Behind PgBouncer in transaction mode, nothing of a session outlives its transaction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from outlive_conformance import child
from outlive_conformance.outage import expect_intact, on_postgres
from outlive_conformance.scenario import scenario
from outlive_conformance.scenarios import effects, owners
from outlive_conformance.servers import pgbouncer
from outlive_conformance.stage import Stage


@dataclass
class _Pooled:
    url: str
    faults: Callable[[], list[str]]
    execute: Callable[[str], None]


@scenario(
    "P1",
    "P2",
    "P4",
    variants={
        "killed": {"play": partial(effects.refund_once, restart=child.resume)},
        "racing": {"play": owners.racing_resumes},
        "frozen": {"play": partial(owners.frozen_owner, at="before-commit-2")},
    },
    kills={"killed": ["before-record-1"], "racing": ["before-effect-1"]},
    fault=True,
)
def behind_pooler(stage: Stage, play: Callable[[Stage], None]) -> None:
    """Behind PgBouncer in transaction mode, a killed, contested or frozen run refunds once."""
    site = on_postgres(stage)
    with pgbouncer(site.url, site.name) as url:
        stage.site = _Pooled(url, site.faults, site.execute)
        play(stage)
        expect_intact(stage)
