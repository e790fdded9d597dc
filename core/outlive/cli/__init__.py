"""The `outlive` command."""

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
