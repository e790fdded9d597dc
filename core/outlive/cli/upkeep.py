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
    """Check the connection, the schema, the database's settings, its integrity and the keys.

    It migrates and mends nothing. It checks each shard and reads every table, so it takes longer as
    the ledger grows.

    - `connection` fails if no ledger is reached.
    - `rights` fails if the PostgreSQL role lacks a right, and names the `GRANT`.
    - `schema` fails if the revision does not fit this release, or a shard, a table or a column is
      missing.
    - `settings` fails if PostgreSQL has `fsync` or `full_page_writes` off, or is a standby. It
      warns if the clocks differ by over a minute, or if the SQLite file is readable by all or its
      disk has under 256 MB free.
    - `replication` warns if a standby could be promoted without acknowledged commits, or if writes
      wait for one that is away.
    - `integrity` fails if a run is stranded, an effect disagrees with its trail, or SQLite finds
      damage.
    - `keys` fails if a key in use is not in `$OUTLIVE_KEYS`, and warns if a rotation has reached
      only some shards.
    - `encryption` fails if its record of the keys was removed. It warns if encryption is on but
      plain payloads are accepted, or part of memory's index is plain.
    - `damage` fails if a stored value cannot be read, and names the first 50 by their records.
    """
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
    """Make a ledger, bring its schema up to this build, or move one to PostgreSQL or to shards.

    A migration that older processes cannot work beside is refused while one of them holds a lease.
    Stop them first. They cannot write afterwards.

    `--sql` reads the stored revision, and prints what the command would do from there:

    - With `--grant`, it prints only the grants for a ledger that is up to date.
    - With `--new`, the schema is the URL's `?schema=`, or else `public`.
    - The script names its schema, so it does not depend on the search path. On a ledger at another
      revision it fails, and changes nothing.
    - Each shard has a transaction of its own. Run them in one session. If one fails, the later ones
      refuse: mend the cause and print the script again, which then has only what is left.
    - For SQLite, stop every process and run `(umask 077; sqlite3 -bail agent.db < outlive.sql)`.
    """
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
    """Copy a SQLite ledger while it is in use.

    It writes one snapshot, checks it, and only then gives it its name. It never overwrites a file.
    The copy is readable by its owner alone and holds the large values too, and what was encrypted
    stays so.
    """
    with existing_ledger(url) as ledger:
        size = back_up(ledger, destination)
    output.say(f"Wrote and checked {destination}: {size:,} bytes.")


def blobs(
    location: Annotated[str, typer.Argument(help="A folder, or a URL like s3://bucket/prefix.")],
    url: Url = None,
) -> None:
    """Say where the objects are, after moving them or restoring the database.

    To move the objects of large values, stop every process, copy the ledger's prefix to the new
    location, and run this. It checks that they are there.
    """
    with existing_ledger(url) as ledger:
        place = adopt(ledger, location)
    output.say(f"The objects in {place} are now this database's, to keep and to remove.")
