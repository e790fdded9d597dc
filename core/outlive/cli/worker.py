"""`outlive worker`. The library handles no signals; this command does."""

import asyncio
import importlib
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from outlive.errors import UsageError
from outlive.runs.durable import Durable
from outlive.worker.worker import Worker


def worker(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="MODULE:OBJECT...",
            help="Durable agents or jobs, or lists of them. A bare module stands for all of its.",
        ),
    ],
    concurrency: Annotated[int, typer.Option(help="How many runs to execute at once.")] = 16,
    grace: Annotated[float, typer.Option(help="Seconds to let steps finish on SIGTERM.")] = 25,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Stop when nothing is left to do.")
    ] = False,
) -> None:
    """Take over dead runs, start queued and scheduled ones, and reconcile unknown effects."""
    sys.path.insert(0, os.getcwd())
    agents = list(dict.fromkeys(agent for target in targets for agent in _load(target)))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    made = agents[0].ledger.worker(*agents, concurrency=concurrency, grace=grace)
    served = ", ".join(f"{agent.name} (version {agent.version})" for agent in agents)
    asyncio.run(_work(made, until_idle, f"Serving {served} from {agents[0].ledger}"))


async def _work(made: Worker, until_idle: bool, greeting: str) -> None:
    loop = asyncio.get_running_loop()

    def drain() -> None:
        typer.echo("Finishing the steps in hand. A second signal ends the process.", err=True)
        made.stop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, drain)
    typer.echo(greeting, err=True)
    await made.run(until_idle=until_idle)


def _load(target: str) -> list[Durable]:
    name, _, attribute = target.partition(":")
    if name.endswith(".py"):
        sys.path.insert(0, str(Path(name).resolve().parent))
        name = Path(name).stem
    if not name or name.startswith("."):
        raise UsageError(f"{target!r} names no module. Write it like my_app:support.")
    try:
        found: Any = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name!r} in {os.getcwd()} or on the path.") from None
    offered = {key: value for key, value in vars(found).items() if isinstance(value, Durable)}
    for part in filter(None, attribute.split(".")):
        found = getattr(found, part, None)
    if not attribute:
        found = list(offered.values())
    agents = list(found) if isinstance(found, list | tuple) else [found]
    if not agents or not all(isinstance(agent, Durable) for agent in agents):
        raise UsageError(
            f"{target} is not what durable(...) or @ledger.job returns. "
            f"The module has: {', '.join(offered) or 'nothing of that kind'}."
        )
    return agents
