"""What holds for every `outlive` command.

- `--url`, after the command, or `$OUTLIVE_URL` names the ledger. Add `?schema=agents` for one in a
  schema of its own. Every command covers all shards. Keys come from `$OUTLIVE_KEYS`.
- A path or a database that holds no ledger is an error, and is left as it is. Only `migrate`,
  `import` and `worker` make a new one.
- Commands on records work in the tenant `default`. Unless you name one with `--tenant`, a list says
  when another tenant needs a person.
- Decisions are recorded under your login name, or `--by`. Without either, a verdict, an answer, an
  undo, `revoke` and `--allow-divergence` are refused, and the rest are recorded under the host and
  process id.
- A command that has `--yes` asks first, and needs that option when there is no terminal.
- Control characters and text-direction marks in stored text are printed as escapes.

With `--json`, a list is `{"items": [...], "cursor": ...}`. Pass a cursor that is not null as
`--after`. Times are ISO 8601, spans are seconds, decimals are strings and bytes are base64. Errors
go to standard error.

| Exit code | Meaning |
|---|---|
| 0 | Done |
| 1 | Not done, such as cancelling a run that has completed; or `doctor` found a failure |
| 2 | An unknown command or option, or a value that an option does not take |
| 3 | `status --check`: a person is needed |
"""

import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from outlive.cli import (
    effects,
    handlers,
    keys,
    memory,
    output,
    retention,
    runs,
    schedules,
    threads,
    upkeep,
    waits,
)
from outlive.cli.audit import audit
from outlive.cli.console import console
from outlive.cli.find import find
from outlive.cli.importing import import_
from outlive.cli.status import status
from outlive.cli.usage import usage
from outlive.cli.worker import worker
from outlive.errors import NotFound, OutliveError


def _print_version(wanted: bool) -> None:
    if wanted:
        output.say(f"outlive {metadata.version('outlive')}")
        raise typer.Exit


def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Agent state that outlives the process."""


def build_app() -> typer.Typer:
    # Tracebacks with local variables would show URLs and keys.
    app = typer.Typer(
        callback=_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",  # the manual shows the same texts
    )
    for command in (status, find, worker, console):
        app.command(rich_help_panel="Every day")(command)
    for command_of_records in (waits.signal, usage, audit):
        app.command(rich_help_panel="Records")(command_of_records)
    for group in (runs, threads, effects, waits, schedules, handlers, memory):
        app.add_typer(group.app, name=group.__name__.rpartition(".")[2], rich_help_panel="Records")
    for chore in (upkeep.doctor, upkeep.migrate, upkeep.backup, retention.prune, retention.erase):
        app.command(rich_help_panel="Upkeep")(chore)
    app.command(rich_help_panel="Upkeep")(retention.vacuum)
    app.command(rich_help_panel="Upkeep")(retention.revoke)
    app.command(rich_help_panel="Upkeep")(upkeep.blobs)
    app.command("import", rich_help_panel="Upkeep")(import_)
    app.add_typer(keys.app, name="keys", rich_help_panel="Upkeep")
    for entry in metadata.entry_points(group="outlive.commands"):
        app.command(entry.name)(entry.load())
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        build_app()(arguments, prog_name="outlive")
    except OutliveError as error:
        hint = " `list` shows the ids; another tenant's need --tenant."
        output.say(f"outlive: {error}", hint if isinstance(error, NotFound) else "", err=True)
        sys.exit(1)
