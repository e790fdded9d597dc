"""`outlive usage`."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from outlive.cli import output
from outlive.cli.options import AsJson, RunFilter, Tenant, Url, existing_ledger
from outlive.errors import UsageError
from outlive.operating.showing import parse_span


def usage(
    run_id: RunFilter = None,
    no_children: Annotated[
        bool, typer.Option("--no-children", help="With --run: leave out its children's.")
    ] = False,
    user: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    last: Annotated[str | None, typer.Option(metavar="SPAN", help="Such as 30d.")] = None,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """Add up model calls, tokens and charges."""
    if no_children and run_id is None:
        raise UsageError("--no-children goes with --run.")
    since = None if last is None else datetime.now(UTC) - parse_span(last, "--last")
    with existing_ledger(url, tenant) as ledger:
        total = ledger.usage.total(run_id=run_id, children=not no_children, user=user, since=since)
    if as_json:
        output.emit(total)
        return
    output.fields(
        {
            "Model calls": f"{total.model_calls:,}",
            "Input tokens": f"{total.input_tokens:,}",
            "  cached": f"{total.cached_tokens:,}",
            "Output tokens": f"{total.output_tokens:,}",
            "  reasoning": f"{total.reasoning_tokens:,}",
            "Charges": f"{total.amount:,f}",
        }
    )
