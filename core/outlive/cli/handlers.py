"""`outlive handlers`. Handlers are declared in code, with `@ledger.on`."""

from typing import Annotated

import typer

from outlive.cli import output
from outlive.cli.options import AsJson, By, Url, Yes, existing_ledger, operator_or_process
from outlive.operating.handlers import find_handler, orphaned_notices
from outlive.operating.overview import known_handlers

app = typer.Typer(help="List the handlers of notices, and remove old ones.", no_args_is_help=True)


@app.command("list")
def list_(
    url: Url = None,
    tenant: Annotated[
        str | None, typer.Option(help="Only those that are told of this tenant. By default all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List handlers by name, with what they are told of."""
    with existing_ledger(url, tenant) as ledger:
        found = known_handlers(ledger)
    if as_json:
        output.emit({"items": found, "cursor": None})
    elif not found:
        output.say("There are no handlers.")
    else:
        output.table(
            ("handler", "version", "told of", "tenant", "worker"),
            [
                (
                    one.name,
                    one.version,
                    ", ".join(one.kinds),
                    output.text("all", "dim") if one.tenant is None else one.tenant,
                    "live" if one.served else output.text("none", "yellow"),
                )
                for one in found
            ],
        )


@app.command()
def remove(
    name: Annotated[str, typer.Argument(help="The handler's name.")],
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Also cancel the notices that it has yet to handle.")
    ] = False,
    by: By = None,
    yes: Yes = False,
    url: Url = None,
    tenant: Annotated[
        str | None, typer.Option(help="For one that was declared on a scoped ledger.")
    ] = None,
) -> None:
    """Make no more notices for a handler. Code that declares it brings it back."""
    with existing_ledger(url, tenant) as ledger:
        handler = find_handler(ledger, name)
        if not yes:
            also = ", and cancel the notices that it has yet to handle" if cancel else ""
            output.confirm(f"Remove {name}, which is told of {', '.join(handler.kinds)}{also}?")
        ledger.handlers.remove(name, by=(by := operator_or_process(by)))
        output.say(f"Handler {name} is removed.")
        left = orphaned_notices(ledger, handler)
        for notice in left if cancel else ():
            ledger.scoped(notice.tenant).runs.cancel(notice.id, by=by)
    if left:
        fate = "Cancelled" if cancel else "Left for a worker, or for `outlive runs cancel`"
        output.say(f"{fate}: {len(left):,} notice{'s' * (len(left) > 1)} that it had not handled.")
