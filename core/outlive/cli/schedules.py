"""`outlive schedules`. Schedules are declared in code, beside the agent that they start."""

from typing import Annotated

import typer

from outlive.cli import output, repeats
from outlive.cli.options import (
    After,
    AsJson,
    By,
    Limit,
    Tenant,
    Url,
    Yes,
    existing_ledger,
    operator_or_process,
)
from outlive.operating.showing import ago, stamp, timing

app = typer.Typer(help="List, pause, resume, run and delete schedules.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The schedule's name.")]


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
            lambda one: (
                one.name,
                one.agent,
                timing(one),
                output.state("paused") if one.paused else ago(one.next_at),
                one.last_run_id,
            ),
        )


@app.command()
def pause(name: Name, by: By = None, url: Url = None, tenant: Tenant = "default") -> None:
    """Make no runs until it is resumed. Code that declares it again leaves it paused."""
    with existing_ledger(url, tenant) as ledger, repeats.told():
        ledger.schedules.pause(name, by=operator_or_process(by))
    output.say(f"Schedule {name} is paused. Runs that it has made go on.")


@app.command()
def resume(name: Name, by: By = None, url: Url = None, tenant: Tenant = "default") -> None:
    """Go on with the next occurrence. Those that were missed are skipped, but not a one-off."""
    with existing_ledger(url, tenant) as ledger:
        with repeats.told():
            ledger.schedules.resume(name, by=operator_or_process(by))
        at = ledger.schedules.get(name, allow_damaged=True).next_at
    following = "It has no next time" if at is None else f"It is due at {stamp(at)}, {ago(at)}"
    output.say(f"Schedule {name} is resumed. {following}.")


@app.command("run-now")
def run_now(
    name: Name, by: By = None, url: Url = None, tenant: Tenant = "default", as_json: AsJson = False
) -> None:
    """Queue one more run, also while it is paused. Its next time stays as it is."""
    with existing_ledger(url, tenant) as ledger:
        run = ledger.schedules.run_now(name, by=operator_or_process(by))
    if as_json:
        output.emit(run)
    else:
        output.say(f"Run {run.id} is ", output.state(run.status, run.reason), ".")


@app.command()
def delete(
    name: Name,
    by: By = None,
    yes: Yes = False,
    url: Url = None,
    tenant: Tenant = "default",
) -> None:
    """End a schedule. Runs that it made go on, and code that declares it brings it back."""
    with existing_ledger(url, tenant) as ledger:
        schedule = ledger.schedules.get(name, allow_damaged=True)
        if not yes:
            output.confirm(f"Delete {name}, which starts {schedule.agent} {timing(schedule)}?")
        ledger.schedules.delete(name, by=operator_or_process(by))
    output.say(f"Schedule {name} is deleted.")
