"""`outlive schedules`. Schedules are declared in code, beside the agent that they start."""

from typing import Annotated

import typer

from outlive.cli import output
from outlive.cli.options import After, AsJson, Limit, Tenant, Url, Yes, existing_ledger
from outlive.operating.showing import ago, timing

app = typer.Typer(help="List and delete schedules.", no_args_is_help=True)


@app.command("list")
def list_(
    limit: Limit = 50,
    after: After = None,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """List schedules by name."""
    with existing_ledger(url, tenant) as ledger:
        output.listing(
            ledger,
            ledger.schedules.list(limit=limit, after=after),
            as_json,
            "schedules",
            ("schedule", "agent", "when", "next", "last run"),
            lambda one: (one.name, one.agent, timing(one), ago(one.next_at), one.last_run_id),
        )


@app.command()
def delete(
    name: Annotated[str, typer.Argument(help="The schedule's name.")],
    yes: Yes = False,
    url: Url = None,
    tenant: Tenant = "default",
) -> None:
    """End a schedule. Runs that it made go on, and code that declares it brings it back."""
    with existing_ledger(url, tenant) as ledger:
        schedule = ledger.schedules.get(name)
        if not yes:
            output.confirm(f"Delete {name}, which starts {schedule.agent} {timing(schedule)}?")
        ledger.schedules.delete(name)
    output.say(f"Schedule {name} is deleted.")
