"""The options that commands share."""

from typing import Annotated

import typer

Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        help="The ledger's path or URL. By default $OUTLIVE_URL, else ./outlive.db.",
        show_default=False,
    ),
]
Tenant = Annotated[str, typer.Option("--tenant", help="The tenant to work in.")]
