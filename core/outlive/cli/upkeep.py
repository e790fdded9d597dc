"""`outlive doctor`, `migrate` and `backup`."""

from pathlib import Path
from typing import Annotated

import typer

from outlive.cli import output
from outlive.cli.options import AsJson, Url, existing_ledger
from outlive.ledger import Ledger
from outlive.operating import opening
from outlive.operating.backup import back_up
from outlive.operating.doctor import Level, examine


def doctor(url: Url = None, as_json: AsJson = False) -> None:
    """Check the connection, the schema, the database's settings, its integrity and the keys."""
    with Ledger(url) as ledger:
        findings = examine(ledger)
    if as_json:
        output.emit(findings)
    else:
        rows = [(output.state(found.level), found.check, found.text) for found in findings]
        output.table(("", "", ""), rows, header=False)
    if any(found.level is Level.FAILED for found in findings):
        raise typer.Exit(1)


def migrate(url: Url = None) -> None:
    """Make a ledger, or bring its schema up to this build."""
    with Ledger(url) as ledger:
        done, where = opening.migrate(ledger), ledger._store.database.location
    if not done.before:
        output.say(f"Made a new ledger at {where}, with schema {done.after}.")
    elif done.before == done.after:
        output.say(f"{where} already has schema {done.after}.")
    else:
        output.say(f"Migrated {where} from schema {done.before} to {done.after}.")


def backup(
    destination: Annotated[Path, typer.Argument(help="The file to make.")], url: Url = None
) -> None:
    """Copy a SQLite ledger while it is in use."""
    with existing_ledger(url) as ledger:
        size = back_up(ledger, destination)
    output.say(f"Wrote and checked {destination}: {size:,} bytes.")
