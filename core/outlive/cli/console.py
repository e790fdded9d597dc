"""`outlive console`."""

from typing import Annotated

import typer

from outlive.base.extras import needs_extra
from outlive.base.names import check_name
from outlive.cli import output
from outlive.cli.options import By, Url, existing_ledger, operator


def console(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8377,
    by: By = None,
    url: Url = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant. By default all.")] = None,
) -> None:
    """Serve the web console to this machine, behind a link that holds a new token."""
    with needs_extra("console"):
        from outlive.console.standalone import serve

    name = check_name(operator(by), "--by")
    with existing_ledger(url, tenant) as ledger:
        serve(ledger, port=port, by=name, ready=lambda link: output.say(f"Open {link}"))
