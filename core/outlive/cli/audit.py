"""`outlive audit`."""

from typing import Annotated

import typer

from outlive.cli import output
from outlive.cli.options import (
    After,
    AsJson,
    Limit,
    OldestFirst,
    RunFilter,
    Tenant,
    Url,
    existing_ledger,
)
from outlive.decisions.model import Action
from outlive.operating.showing import brief, stamp
from outlive.operating.steering import require_run


def audit(
    by: Annotated[str | None, typer.Option(help="Only this person's.")] = None,
    action: Annotated[
        Action | None, typer.Option(metavar="NAME", help="Only these, such as run.cancel.")
    ] = None,
    run: RunFilter = None,
    limit: Limit = 50,
    after: After = None,
    oldest_first: OldestFirst = False,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """List who decided what, newest first."""
    with existing_ledger(url, tenant) as ledger:
        if run is not None:
            require_run(ledger, run)
        page = ledger.decisions.list(
            by=by,
            action=action,
            run_id=run,
            limit=limit,
            after=after,
            newest_first=not oldest_first,
        )
        output.listing(
            ledger,
            page,
            as_json,
            "decisions",
            ("when", "by", "action", "what", "run", "entered"),
            lambda one: (
                stamp(one.at),
                one.by,
                one.action,
                one.what,
                one.run_id,
                None if one.detail is None else brief(one.detail),
            ),
        )
