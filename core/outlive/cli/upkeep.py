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
from outlive.operating.migration_sql import script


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
    schema: Annotated[
        str | None, typer.Option(help="The PostgreSQL schema, like ?schema= in the URL.")
    ] = None,
    shards: Annotated[
        int | None, typer.Option(help="Over how many schemas a new ledger spreads its tenants.")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="FILE_OR_URL",
            help="Move this ledger into the empty PostgreSQL one, and shut it for good.",
        ),
    ] = None,
    sql: Annotated[bool, typer.Option("--sql", help="Print the SQL, and change nothing.")] = False,
    role: Annotated[
        str | None,
        typer.Option("--grant", metavar="ROLE", help="With --sql: add the GRANTs for this role."),
    ] = None,
    new: Annotated[
        bool, typer.Option("--new", help="With --sql: for a new ledger, without connecting.")
    ] = False,
) -> None:
    """Make a ledger, bring its schema up to this build, or move one to PostgreSQL or to shards."""
    if (sql and source is not None) or (not sql and (role is not None or new)):
        raise typer.BadParameter("--grant and --new need --sql, and --from cannot have it.")
    with Ledger(url, schema=schema, shards=shards) as ledger:
        if sql:
            print(script(ledger, role=role, new=new))  # as it is: psql reads it
            return
        if source is not None:
            _move(source, ledger)
            return
        done, where = opening.migrate(ledger), ledger._store.database.location
    if not done.before:
        output.say(f"Made a new ledger at {where}, with schema {done.after}.")
    elif done.before == done.after:
        output.say(f"{where} already has schema {done.after}.")
    else:
        output.say(f"Migrated {where} from schema {done.before} to {done.after}.")


def _move(source: str, new: Ledger) -> None:
    from outlive.operating.moving import move_to_postgres  # which loads both SQL dialects

    with Ledger(source) as old:
        rows = move_to_postgres(old, new)
    was, where = old._store.database.location, new._store.database.location
    done = f"Moved {rows:,} rows" if rows else "Finished the move"
    output.say(f"{done} to {where}. Nothing can write to {was} any more.")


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
