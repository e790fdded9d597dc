"""`outlive worker`. The library handles no signals; this command does."""

import asyncio
import logging
import os
import signal
import sys
from typing import Annotated

import typer

from outlive.cli import output
from outlive.cli.targets import load
from outlive.db.database import all_databases
from outlive.operating.showing import visible
from outlive.worker.worker import Worker


def worker(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="MODULE:OBJECT...",
            help="Durable agents or jobs, or lists of them. A module or a .py file alone stands "
            "for all that it holds. The handlers of their ledgers are served too.",
        ),
    ],
    concurrency: Annotated[int, typer.Option(help="How many runs to execute at once.")] = 16,
    grace: Annotated[float, typer.Option(help="Seconds to let steps finish on SIGTERM.")] = 25,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Stop when nothing is left to do.")
    ] = False,
) -> None:
    """Take over dead runs, start queued and scheduled ones, and reconcile unknown effects.

    For example, `outlive worker my_app:support my_app:ingest`, or `outlive worker my_app` for all
    that the module holds. There is no `--url`: the ledger is the one that the agents were made
    with. A module that has only handlers will do, if it imports their ledger or its module.

    After SIGTERM it waits for a missing database only until `--grace` is over, and a few seconds
    more. Runs that it could not hand back are taken over when their leases end.
    """
    sys.path.insert(0, os.getcwd())
    agents = list(dict.fromkeys(agent for target in targets for agent in load(target)))
    _log_to_the_terminal()
    made = agents[0].ledger.worker(*agents, concurrency=concurrency, grace=grace)
    handlers = [job for agent in agents for job in agent.ledger._handlers.values()]
    served = ", ".join(
        f"{'handler ' * (one in handlers)}{one.name} (version {one.version})"
        for one in dict.fromkeys([*agents, *handlers])
    )
    asyncio.run(_work(made, until_idle, grace, f"Serving {served} from {agents[0].ledger}"))


class _Escaping(logging.Formatter):
    """Log lines quote run ids, which a client may have chosen."""

    def format(self, record: logging.LogRecord) -> str:
        return visible(super().format(record))


def _log_to_the_terminal() -> None:
    """Unless the application has set up logging itself."""
    if logging.root.handlers:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(_Escaping("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.root.addHandler(handler)
    if not (own := logging.getLogger("outlive")).level:
        own.setLevel(logging.INFO)


async def _work(made: Worker, until_idle: bool, grace: float, greeting: str) -> None:
    loop = asyncio.get_running_loop()

    def drain() -> None:
        output.say("Finishing the steps in hand. A second signal ends the process.", err=True)
        made.stop()
        for database in all_databases():
            database.backend.hurry(grace)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, drain)
    output.say(greeting, err=True)
    await made.run(until_idle=until_idle)
