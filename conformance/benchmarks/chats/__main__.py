"""`python -m chats FRAMEWORK` says where its Outlive is, then takes turns as it is asked.

A request is a line of JSON: a database, a way, and a thread for each turn. The answer is a line.
"""

import asyncio
import contextlib
import gc
import importlib
import json
import sys
import warnings

import outlive
from chats import Ways


async def serve(framework: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # what a framework prints is no answer
    module = importlib.import_module(f"chats.{framework}")
    opened: dict[str, Ways] = {}
    print(outlive.__file__, file=answers, flush=True)
    with contextlib.ExitStack() as stack:
        while line := await asyncio.to_thread(sys.stdin.readline):
            database, way, threads = json.loads(line)
            if database not in opened:
                ledger = stack.enter_context(outlive.Ledger(database))
                ledger.runs.list()  # creates the tables
                opened[database] = module.ways(ledger)
                gc.collect()
                gc.freeze()  # as `Bench.race` does in its own process
            for thread in threads:
                await getattr(opened[database], way)(thread)
            print("done", file=answers, flush=True)


warnings.simplefilter("ignore", UserWarning)  # ADK announces its experimental features
asyncio.run(serve(sys.argv[1]))
