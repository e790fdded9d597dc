"""`outlive runs`."""

from typing import Annotated

import typer

from outlive.cli import output, undoing
from outlive.cli.options import (
    After,
    AsJson,
    By,
    Limit,
    OldestFirst,
    Tenant,
    Url,
    existing_ledger,
    operator,
)
from outlive.cli.story import print_story
from outlive.operating import steering
from outlive.operating.overview import dead_runs
from outlive.operating.roles import title
from outlive.operating.showing import ago
from outlive.operating.timeline import timeline
from outlive.runs.model import RunStatus

app = typer.Typer(help="List, inspect, cancel, retry and undo runs.", no_args_is_help=True)

RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]


@app.command("list")
def list_(
    status: Annotated[RunStatus | None, typer.Option(help="Only those in this status.")] = None,
    agent: Annotated[str | None, typer.Option(help="Only this agent's or job's.")] = None,
    thread: Annotated[str | None, typer.Option(help="Only this thread's.")] = None,
    user: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    parent: Annotated[
        str | None, typer.Option(metavar="RUN", help="Only the children of this run.")
    ] = None,
    limit: Limit = 50,
    after: After = None,
    oldest_first: OldestFirst = False,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    with existing_ledger(url, tenant) as ledger:
        if parent is not None:
            steering.require_run(ledger, parent)
        page = ledger.runs.list(
            status=status,
            agent=agent,
            thread=thread,
            user=user,
            parent=parent,
            limit=limit,
            after=after,
            newest_first=not oldest_first,
        )
        dead = dead_runs(ledger)
        output.listing(
            ledger,
            page,
            as_json,
            "runs",
            ("run", "agent", "status", "attempts", "user", "created"),
            lambda run: (
                run.id,
                title(run),
                output.state(run.status, "dead" if run.id in dead else run.reason),
                run.attempt,
                run.user,
                ago(run.created_at),
            ),
        )


@app.command()
def show(
    run_id: RunId,
    full: Annotated[
        bool, typer.Option("--full", help="Do not shorten values or the timeline.")
    ] = False,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """Show a run as one timeline: its plan, model calls, effects, children, waits and crashes."""
    with existing_ledger(url, tenant) as ledger:
        story = timeline(ledger, run_id)
    if as_json:
        output.emit(story)
    else:
        print_story(story, full)


@app.command()
def cancel(run_id: RunId, by: By = None, url: Url = None, tenant: Tenant = "default") -> None:
    """Stop a run and its children. An effect in flight finishes and is recorded."""
    with existing_ledger(url, tenant) as ledger:
        output.say(f"Run {steering.cancel(ledger, run_id, by=operator(by)).id} is cancelled.")


@app.command()
def retry(
    run_id: RunId,
    allow_divergence: Annotated[
        bool, typer.Option("--allow-divergence", help="Let a diverged run go its new way.")
    ] = False,
    by: By = None,
    url: Url = None,
    tenant: Tenant = "default",
) -> None:
    """Queue a failed run again. What it has done is not done twice."""
    with existing_ledger(url, tenant) as ledger:
        run = steering.retry(ledger, run_id, by=operator(by), allow_divergence=allow_divergence)
    output.say(f"Run {run.id} is ", output.state(run.status, run.reason), ".")


@app.command()
def undo(
    run_id: RunId,
    by: By = None,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """Take back what a run and its children have sent, newest first. A worker does the sending.

    An open run is cancelled first, and the run can no longer be retried.
    """
    with existing_ledger(url, tenant) as ledger:
        undoing.report(ledger.runs.undo(run_id, by=operator(by)), as_json)
