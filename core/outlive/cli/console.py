"""`outlive console`."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Annotated

import typer

from outlive.base.extras import needs_extra
from outlive.base.names import check_name
from outlive.cli import output
from outlive.cli.options import By, Url, existing_ledger, operator
from outlive.errors import UsageError
from outlive.ledger import Ledger


def console(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8377,
    by: By = None,
    url: Url = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant. By default all.")] = None,
    demo: Annotated[
        bool, typer.Option("--demo", help="Serve a throwaway ledger with something in every state.")
    ] = False,
) -> None:
    """Serve the web console to this machine, behind a link that holds a new token.

    It listens on 127.0.0.1 only. The token becomes a cookie. A request without it, or for a host
    name other than `127.0.0.1`, `localhost` or `[::1]`, is refused. A browser also sends the cookie
    to other ports of the same host, so stop the console when you are done.
    """
    if demo and url is not None:
        raise UsageError("--demo makes a ledger of its own. Leave out --url, or --demo.")
    with needs_extra("console"):
        from outlive.console.standalone import serve

    name = check_name(operator(by), "--by")
    with _demo(tenant) if demo else existing_ledger(url, tenant) as ledger:
        serve(ledger, port=port, by=name, ready=lambda link: output.say(f"Open {link}"))


@contextlib.contextmanager
def _demo(tenant: str | None) -> Iterator[Ledger]:
    from outlive.console.demo import staged

    # SIGTERM would end the process on the spot, and leave the folder behind.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with staged() as ledger:
            yield ledger if tenant is None else ledger.scoped(tenant)
    finally:
        signal.signal(signal.SIGTERM, before)
