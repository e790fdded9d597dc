"""`outlive import`: copy a stock store's threads into the ledger, and compare both sides."""

import asyncio
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from outlive.cli import output
from outlive.cli.options import Tenant, Url
from outlive.errors import UsageError
from outlive.ledger import Ledger
from outlive.operating.importing import find_importer, import_threads

_PHASES = {"copy": "Copying", "compare": "Comparing"}


def import_(
    framework: Annotated[
        str, typer.Argument(help="adk, openai-agents, langgraph or agent-framework.")
    ],
    source: Annotated[str, typer.Argument(help="The stock store's file, folder or database URL.")],
    url: Url = None,
    tenant: Tenant = "default",
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A setting of the stock store. May be repeated."),
    ] = None,
) -> None:
    """Copy a framework's stock store into the ledger, then compare both sides.

    The source is left as it is. The stock store's package must be installed.

    - `adk`: a `DatabaseSessionService` or a `SqliteSessionService`, in the current or the legacy
      schema.
    - `openai-agents`: a `SQLiteSession` or a `SQLAlchemySession`. The options are `sessions_table`
      and `messages_table`.
    - `langgraph`: a `SqliteSaver`, a `PostgresSaver` or their async forms. The option is
      `serde=module:name`.
    - `agent-framework`: the folder of a `FileHistoryProvider`, a `FileSessionStore` or a
      `FileCheckpointStorage`. The options are `user`, `thread` and `torn=drop`.

    A SQLite file is read from a copy in `$TMPDIR`, which needs room for it. Put a password in
    `$PGPASSWORD` or `~/.pgpass`.

    The command can be killed and run again, and then copies only what is missing. A thread that has
    gone on in the ledger is left as it is, and one that has changed on both sides is reported and
    left. One that was deleted from the ledger comes back if the source still has it.

    The exit code is 0 if the ledger has all of every thread, and 130 after an interruption. It is 1
    if the command could not run, or if some threads differ: each is named, and the others were
    copied.
    """
    if any("=" not in given for given in option or ()):
        raise UsageError("--option takes NAME=VALUE.")
    options = dict(given.split("=", 1) for given in option or ())
    importer = find_importer(framework)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()

    with Ledger(url) as ledger, Progress(*columns, console=Console(stderr=True)) as bars:
        tasks = {phase: bars.add_task(title, visible=False) for phase, title in _PHASES.items()}

        def show(phase: str, done: int, total: int) -> None:
            bars.update(tasks[phase], completed=done, total=total, visible=True)

        work = import_threads(
            importer, source, ledger.scoped(tenant), options=options, progress=show
        )
        try:
            report = asyncio.run(work)
        except KeyboardInterrupt:
            bars.stop()
            output.say("Interrupted. Run the same command again to copy the rest.", err=True)
            raise typer.Exit(130) from None

    for thread, problem in report.problems.items():
        output.say(f"{thread!r}: {problem}", err=True)
    matching = max(report.total - len(report.problems), 0)
    output.say(
        f"Copied {report.copied} of {report.total} to {ledger._store.database.location}. "
        f"Compared both sides: {matching} match, {len(report.problems)} do not."
    )
    if report.problems:
        raise typer.Exit(1)
