"""The runs that a released build left unfinished end in this one, and repeat nothing."""

import contextlib
import json
import re

import pytest
import unfinished_runs_writer  # noqa: F401  (it loads every program)
from clicking import signed_in, words
from release_files import KINDS, RELEASED, restore
from released_agents import KEYS
from unfinished_runs import World
from unfinished_runs_driver import finish
from unfinished_runs_jobs import SPENT, spend_intents

from outlive import Ledger
from outlive.operating.moving import move_to_postgres
from outlive_conformance import postgres

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning"),
]

RELEASES = sorted(path.parent for path in RELEASED.glob("*/unfinished.json"))
STORED = [
    pytest.param(release, name, id=f"{release.name}-{name}")
    for release in RELEASES
    for name in json.loads((release / "unfinished.json").read_text())
]


@pytest.fixture(scope="module", params=KINDS)
def ledgers(request, tmp_path_factory):
    """Each release's database. Its runs have nothing in common, so their tests share it."""
    with contextlib.ExitStack() as stack:
        opened = {}
        for release in RELEASES:
            if request.param == "sqlite":
                url = f"sqlite:///{tmp_path_factory.mktemp('released') / 'outlive.db'}"
            else:
                server = request.getfixturevalue("postgres_server")
                url = stack.enter_context(postgres.scratch_database(server))
            restore(release / f"unfinished.{request.param}.gz", url)
            opened[release] = stack.enter_context(Ledger(url, keys=KEYS))
        yield opened


def test_the_console_tells_once_what_led_to_a_released_runs_approval(tmp_path):
    restore(RELEASES[0] / "unfinished.sqlite.gz", url := f"sqlite:///{tmp_path / 'outlive.db'}")
    with Ledger(url, keys=KEYS) as ledger:
        for framework in ("adk", "langgraph", "openai"):
            (wait,) = ledger.runs.get(f"{framework}_second_run_of_a_thread").waits
            shown = words(signed_in(ledger).get(f"/ops/wait?id={wait.id}"))
            assert re.findall(r"\b(Hello|go)\b", shown) == ["Hello", "Hello", "go"], shown


@pytest.mark.parametrize(("release", "name"), STORED)
async def test_a_released_run_finishes_and_repeats_nothing(ledgers, release, name):
    await finish(ledgers[release], name, release.name)


async def test_the_first_releases_runs_finish_after_a_move_into_shards(postgres_url):
    release = RELEASES[0]
    restore(release / "unfinished.postgres.gz", postgres_url)
    with Ledger(postgres_url) as old, Ledger(postgres_url, schema="a", shards=3) as new:
        move_to_postgres(old, new)
    with Ledger(postgres_url, schema="a", keys=KEYS) as ledger:
        for name in json.loads((release / "unfinished.json").read_text()):
            if name.endswith(("killed_in_an_effect", "second_run_of_a_thread", "steps", "tasks")):
                await finish(ledger, name, release.name)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_intents_that_a_release_spent_are_found_by_another_run(ledgers, release):
    world = World(ledgers[release], "another")
    job = world.ledger.job(lambda: spend_intents(world), name=world.name)
    assert job.run_sync(user="ann").output == SPENT
    world.did("")
