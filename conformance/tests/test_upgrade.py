"""The released code itself, from git, before this build and beside it."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import either_release
import pytest
from release_files import RELEASED, open_ledger
from unfinished_runs import World
from unfinished_runs_driver import finish, start
from unfinished_runs_writer import PROGRAMS

from outlive import Ledger
from outlive.db import marking, older_builds
from outlive_conformance.points import PATIENCE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning"),
]

RELEASE = "d4c6b5f508c6841d3949bb0811d8a2bf0a206b89"
SHUT_OUT = "needs Outlive schema 2 or later, and this build has 1. Upgrade Outlive"
FAMILIES = ("job", "adk", "langgraph", "openai")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Starts a process of the released code."""
    tree = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=Path(__file__).parent.parent.parent, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"This needs a clone that has the commit {RELEASE[:7]}.")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tree, check=True)
    path = [tree / "core", tree / "conformance", *tree.glob("adapters/*")]
    started = []

    def begin(*args):
        process = subprocess.Popen(
            [sys.executable, either_release.__file__, *map(str, args)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield begin
    for process in started:
        process.kill()
        process.wait()


def succeed(process):
    errors = process.communicate()[1]
    assert process.returncode == 0, errors


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def stopping(*stops, family=""):
    """The programs that the release can run, and that stop in one of these ways."""
    names = json.loads((RELEASED / "0001" / "unfinished.json").read_text())
    return [name for name in names if name.startswith(family) and PROGRAMS[name].stop in stops]


async def test_finished_waiting_unknown_and_killed_runs_of_the_release_are_taken_up(released, url):
    finished = [stopping("waiting", family=family)[0] for family in FAMILIES]
    waiting = [stopping("waiting", family=family)[-1] for family in FAMILIES]
    unfinished = waiting + stopping("in_flight", "killed")
    succeed(released("leave", url, *unfinished, *finished))
    succeed(released("finish", url, *finished))

    with open_ledger(url) as ledger:
        for name in unfinished:
            await finish(ledger, name, "0001")
        for name in finished:
            program, world = PROGRAMS[name], World(ledger, name)
            assert program.read(await program.build(world).resume(name)) == program.result
            world.did("")


def test_an_old_worker_goes_on_until_the_first_write_and_loses_no_outcome(
    released, url, tmp_path, monkeypatch
):
    monkeypatch.setattr(older_builds, "_PATIENCE", PATIENCE)
    tries, alone = [], marking.alone
    monkeypatch.setattr(marking, "alone", lambda *args: tries.append(1) or alone(*args))
    sent, hold = tmp_path / "sent", tmp_path / "hold"
    sent.touch()
    old = released("work", url, tmp_path)

    def enqueue(name, last):
        print(name, file=old.stdin, flush=True)
        until(lambda: f"old:{name}.{last}" in sent.read_text())

    enqueue("before", "mail")
    with Ledger(url, timeout=2 * PATIENCE) as ledger, ThreadPoolExecutor(1) as thread:
        until(lambda: ledger.runs.get("before").status == "completed")  # this migrates
        enqueue("beside", "mail")
        until(lambda: ledger.runs.get("beside").status == "completed")

        hold.touch()
        enqueue("long", "charge")
        order = either_release.shop(ledger, tmp_path, "new")
        writing = thread.submit(order.enqueue_sync, "after", run_id="after")
        until(lambda: len(tries) > 1 or writing.done())
        hold.unlink()
        writing.result()

        errors = old.communicate(timeout=PATIENCE)[1]
        assert old.returncode == 1
        assert SHUT_OUT in errors
        for name in ("long", "after"):
            until(lambda name=name: order.resume_sync(name).status == "completed")

    what = sorted(line.partition(":")[2] for line in sent.read_text().split())
    names = ("after", "before", "beside", "long")
    assert what == [f"{name}.{part}" for name in names for part in ("charge", "mail")]
    assert "new:after.charge" in sent.read_text()


@pytest.mark.parametrize("name", ["job_typed_intents", "openai_hooks"])
async def test_the_release_cannot_repeat_what_this_build_has_sent(released, url, name):
    """It would find neither those intents nor the places of those hooks."""
    succeed(released("leave", url, "job_steps"))
    await start(url, name)
    with open_ledger(url) as ledger:
        for wait in ledger.waits.list(run_id=name, status="open"):
            ledger.waits.approve(wait, by="bob")

    sent, errors = released("resume", url, name).communicate()

    assert sent == "[]\n"
    assert SHUT_OUT in errors
