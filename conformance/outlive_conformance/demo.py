"""`outlive demo`. Every `outlive` command loads this module, so it imports the suite late."""

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from outlive import UsageError
from outlive.base.extras import install_command

if TYPE_CHECKING:
    from outlive_conformance.suite import Suite

_STORY = """\
A support agent is asked to refund order 17. Its process is killed (SIGKILL)
just after the bank commits the refund. A new process then picks the run up.

The frameworks are real. The bank and the model are scripted, and count requests
outside the killed process. Asked again, the model rewords its arguments and
mints new call ids. A clean run makes 1 refund and 2 model calls.
"""


class _Counted(NamedTuple):
    refunds: int
    model_calls: int
    outcome: str
    known: str


def demo(
    framework: Annotated[
        list[str] | None,
        typer.Option(help="Such as adk or pydantic-ai. By default all that are installed."),
    ] = None,
) -> None:
    """Kill a refund agent just after the bank commits, with and without Outlive."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from outlive_conformance import harnesses
    from outlive_conformance.suite import Suite

    frameworks = list(dict.fromkeys(map(harnesses.check, framework or harnesses.installed())))
    if not frameworks:
        raise UsageError(f"No framework is installed. Run: {install_command('demo')}")
    console, once = Console(highlight=False), True
    console.print(_STORY)
    with Suite() as suite, ThreadPoolExecutor(2 * len(frameworks)) as pool:
        playing = {
            (name, backend): pool.submit(_play, suite, name, backend)
            for name in frameworks
            for backend in ("stock", "sqlite")
            if backend != "stock" or harnesses.has_stock(name)
        }
        for name in frameworks:
            with console.status(f"Running {name}"):
                sides = {b: future.result() for (n, b), future in playing.items() if n == name}
            heads = ["stock backend" if backend == "stock" else "Outlive" for backend in sides]
            table = Table(f"{name:21}", *heads, box=box.SIMPLE_HEAD)
            counts = sides.values()
            table.add_row(
                "refunds made",
                *(Text(str(c.refunds), "green" if c.refunds == 1 else "bold red") for c in counts),
            )
            table.add_row("model calls", *(str(c.model_calls) for c in counts))
            table.add_row("the run", *(Text(c.outcome) for c in counts))
            table.add_row("what the ledger knows", *(Text(c.known) for c in counts))
            console.print(table)
            once &= (sides["sqlite"].refunds, sides["sqlite"].outcome) == (1, "completed")
    for name in frameworks:
        if not harnesses.has_stock(name):
            typer.echo(f"For {name}'s stock backend, run: {install_command('demo')}")
    for name in () if framework else harnesses.KNOWN:
        if name not in frameworks:
            typer.echo(f"{name} is not installed. To add it: {install_command(name)}")
    if not once:
        raise typer.Exit(1)


def _play(suite: "Suite", framework: str, backend: str) -> _Counted:
    from outlive_conformance.child import Agent
    from outlive_conformance.errand import Errand
    from outlive_conformance.points import Point
    from outlive_conformance.script import ask, refund

    with suite.stage(framework, backend, [Point("after", "effect", 1)]) as stage:
        outcome = Errand(stage, Agent(), ask("Refund order 17", refund("17"))).drive()
        if not stage.deaths:
            raise UsageError(f"The {framework} agent never reached the bank. Its run is {outcome}.")
        known = []
        for effect in stage.ledger.effects.list() if stage.site else ():
            known.append(f"{effect.intent}, {(effect.result or {}).get('receipt', 'no receipt')}")
            known += [f"{step.state}: {step.why}" for step in stage.ledger.effects.trail(effect)]
        counts = len(stage.bank.refunds), len(stage.model.calls)
        return _Counted(*counts, str(outcome), "\n".join(known) or "(no ledger)")
