"""The `outlive` command."""

import sys
from importlib import metadata

import typer

from outlive.cli.importing import import_
from outlive.cli.worker import worker
from outlive.errors import OutliveError


def build_app() -> typer.Typer:
    # Tracebacks with local variables would show URLs and keys.
    app = typer.Typer(
        help="Agent state that outlives the process.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.command("worker")(worker)
    app.command("import")(import_)
    for entry in metadata.entry_points(group="outlive.commands"):
        app.command(entry.name)(entry.load())
    return app


def main() -> None:
    try:
        build_app()()
    except OutliveError as error:
        typer.echo(f"outlive: {error}", err=True)
        sys.exit(1)
