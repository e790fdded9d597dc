"""`outlive doctor`, `migrate`, `backup` and `blobs`."""

from pathlib import Path
from typing import Annotated

import typer

from outlive.cli import output
from outlive.cli.options import AsJson, Url, existing_ledger
from outlive.ledger import Ledger
from outlive.operating import opening
from outlive.operating.backup import back_up
from outlive.operating.blobs import adopt
from outlive.operating.doctor import examine
from outlive.operating.findings import Level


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


def migrate(
    url: Url = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="FILE",
            help="Move this SQLite ledger into the empty PostgreSQL one, and shut the file.",
        ),
    ] = None,
) -> None:
    """Make a ledger, bring its schema up to this build, or move one to PostgreSQL."""
    if source is not None:
        _move(source, url)
        return
    with Ledger(url) as ledger:
        done, where = opening.migrate(ledger), ledger._store.database.location
    if not done.before:
        output.say(f"Made a new ledger at {where}, with schema {done.after}.")
    elif done.before == done.after:
        output.say(f"{where} already has schema {done.after}.")
    else:
        output.say(f"Migrated {where} from schema {done.before} to {done.after}.")


def _move(source: str, url: str | None) -> None:
    from outlive.operating.moving import move_to_postgres  # which loads both SQL dialects

    with Ledger(source) as old, Ledger(url) as new:
        rows, where = move_to_postgres(old, new), new._store.database.location
    output.say(f"Moved {rows:,} rows to {where}. Nothing can write to {source} any more.")


def backup(
    destination: Annotated[Path, typer.Argument(help="The file to make.")], url: Url = None
) -> None:
    """Copy a SQLite ledger while it is in use."""
    with existing_ledger(url) as ledger:
        size = back_up(ledger, destination)
    output.say(f"Wrote and checked {destination}: {size:,} bytes.")


def blobs(
    location: Annotated[str, typer.Argument(help="A folder, or a URL like s3://bucket/prefix.")],
    url: Url = None,
) -> None:
    """Say where the objects are, after moving them or restoring the database."""
    with existing_ledger(url) as ledger:
        place = adopt(ledger, location)
    output.say(f"The objects in {place} are now this database's, to keep and to remove.")
