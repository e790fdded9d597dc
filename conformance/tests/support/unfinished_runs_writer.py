"""Starts every program and stops it on the way, in a database of each kind."""

import asyncio
import contextlib
import json
import multiprocessing
import signal

import unfinished_runs_adk  # noqa: F401
import unfinished_runs_agent_framework  # noqa: F401
import unfinished_runs_jobs  # noqa: F401
import unfinished_runs_langgraph  # noqa: F401
import unfinished_runs_openai_agents  # noqa: F401
import unfinished_runs_pydantic_ai  # noqa: F401
from release_files import KINDS, dumped_to, open_ledger
from unfinished_runs import EDIT, PROGRAMS, World, address


def write(folder):
    for kind in KINDS:
        with dumped_to(folder / f"unfinished.{kind}.gz", kind) as url:
            wrong = [name for name in PROGRAMS if not leave_unfinished(url, name)]
            assert not wrong, f"These did not stop as they say: {wrong}"
    (folder / "unfinished.json").write_text(json.dumps(sorted(PROGRAMS), indent=1) + "\n")


def leave_unfinished(url, name):
    child = multiprocessing.get_context("fork").Process(
        target=lambda: asyncio.run(start(url, name))
    )
    child.start()
    child.join()
    dies = PROGRAMS[name].stop in ("killed", "in_flight")
    return child.exitcode == (-signal.SIGKILL if dies else 0)


async def start(url, name):
    program = PROGRAMS[name]
    with open_ledger(url) as ledger:
        world = World(ledger, name, stopping=True)
        world.on_death = lambda: world.did(program.before)
        agent = program.build(world)
        if program.greeted:
            world.greeting = True
            (await agent.run("Hello", thread=name, user="ann")).raise_for_status()
            world.greeting = False
        with contextlib.suppress(*[Exception] * (program.stop == "failed")):
            await agent.run(program.input, **address(name))
        if program.stop.startswith("edited"):
            ledger.waits.approve(*ledger.runs.get(name).waits, by="bob", args=EDIT)
        if program.stop.startswith("rejected"):
            ledger.waits.reject(*ledger.runs.get(name).waits, by="bob")
        if program.stop.endswith("_and_waiting"):
            await agent.resume(name)
        status = {"failed": "failed", "edited": "queued"}.get(program.stop, "waiting")
        assert ledger.runs.get(name).status == status, name
        world.did(program.before)
