"""What `test_upgrade.py` has a process of the released code do: `python THIS command args...`."""

import asyncio
import importlib
import sys
import time
from pathlib import Path

from outlive import Ledger, current_run


def shop(ledger, folder, build):
    """A job that sends two things. The file `hold` keeps an effect in flight."""

    @ledger.effect
    def send(what):
        with Path(folder, "sent").open("a") as sent:
            sent.write(f"{build}:{what}\n")
        while Path(folder, "hold").exists():
            time.sleep(0.01)
        return what

    @ledger.job(name="order")
    def order(name):
        first = send(f"{name}.charge")
        if name == "long":
            current_run().sleep(1)
        return first + send(f"{name}.mail")

    return order


def work(url, folder):
    """A worker that also enqueues each name that it reads."""

    async def serve(ledger):
        order = shop(ledger, folder, "old")
        working = asyncio.create_task(ledger.worker(order, poll=0.05).run())
        while name := (await asyncio.to_thread(sys.stdin.readline)).strip():
            await order.enqueue(name, run_id=name)
        await working

    with Ledger(url) as ledger:
        asyncio.run(serve(ledger))


def _driver(names):
    for family in {name.partition("_")[0].replace("openai", "openai_agents") for name in names}:
        importlib.import_module(f"unfinished_runs_{family.replace('job', 'jobs')}")
    return importlib.import_module("unfinished_runs_driver")


def leave(url, *names):
    driver = _driver(names)
    assert all(driver.leave_unfinished(url, name) for name in names)


def finish(url, *names):
    driver = _driver(names)
    with driver.open_ledger(url) as ledger:
        for name in names:
            asyncio.run(driver.finish(ledger, name, "0001"))


def resume(url, name):
    """Prints what it has sent."""
    driver = _driver([name])
    with driver.open_ledger(url) as ledger:
        world = driver.World(ledger, name)
        try:
            driver.PROGRAMS[name].build(world).resume_sync(name)
        finally:
            print(world.done)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
