"""Stopping a program on its way, and finishing it. Every release can import this."""

import asyncio
import contextlib
import multiprocessing
import signal

from release_files import open_ledger
from unfinished_runs import EDIT, PROGRAMS, World, address

from outlive import Applied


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


async def finish(ledger, name, written_by):
    program = PROGRAMS[name]
    world = World(ledger, name)
    agent = program.build(world)
    if program.stop == "in_flight":
        assert (await agent.resume(name)).reason == "unknown"
        world.did("")
        (effect,) = ledger.effects.list(run_id=name, state="unknown")
        ledger.effects.resolve(effect, Applied("<found>"), by="bob")
    for wait in ledger.waits.list(run_id=name, status="open"):
        if wait.kind == "approval":
            ledger.waits.approve(wait, by="bob")
        else:
            ledger.waits.answer(wait, "yes", by="bob")

    run = await agent.resume(name)

    assert run.status == "completed", (run.reason, run.error, run.waits, world.done)
    world.did(f"{program.after} {program.unrecorded.get(written_by, '')}")
    assert program.read(run) == program.result
