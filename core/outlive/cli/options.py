"""The options that commands share."""

import contextlib
import getpass
from collections.abc import Iterator
from typing import Annotated

import typer

from outlive.decisions.deciding import this_process
from outlive.errors import UsageError
from outlive.ledger import Ledger
from outlive.operating.opening import stored_revision

Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        help="The ledger's path or URL. By default $OUTLIVE_URL, else ./outlive.db.",
        show_default=False,
    ),
]
Tenant = Annotated[str, typer.Option("--tenant", help="The tenant to work in.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
Limit = Annotated[int, typer.Option(min=1, max=100_000, help="How many to list at most.")]
After = Annotated[str | None, typer.Option(help="The cursor that the page before ended with.")]
OldestFirst = Annotated[bool, typer.Option("--oldest-first", help="Instead of newest first.")]
RunFilter = Annotated[str | None, typer.Option("--run", help="Only those of this run.")]
By = Annotated[
    str | None, typer.Option(help="Who decides, for the record. By default your login name.")
]


@contextlib.contextmanager
def existing_ledger(url: str | None, tenant: str | None = None) -> Iterator[Ledger]:
    """The ledger that the options name. A mistyped path is an error, never a new database."""
    with Ledger(url) as ledger:
        stored_revision(ledger)
        yield ledger if tenant is None else ledger.scoped(tenant)


def operator(by: str | None) -> str:
    try:
        return getpass.getuser() if by is None else by
    except (KeyError, OSError):
        raise UsageError("This process has no login name. Say who decides with --by.") from None


def operator_or_process(by: str | None) -> str:
    """For a command that a script may run in a container, where there is no login name."""
    try:
        return operator(by)
    except UsageError:
        return this_process()
