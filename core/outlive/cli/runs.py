"""`outlive runs`."""

from collections.abc import Callable
from typing import Annotated

import typer

from outlive.cli import output, repeats, undo_report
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
    operator_or_process,
)
from outlive.cli.run_report import print_story
from outlive.decisions.model import AlreadyDecided
from outlive.errors import DatabaseError, OutliveError
from outlive.operating import steering
from outlive.operating.overview import dead_runs
from outlive.operating.roles import title
from outlive.operating.showing import ago
from outlive.operating.timeline import timeline
from outlive.operating.undos import preview
from outlive.runs.model import NotRetryable, RunError, RunStatus

app = typer.Typer(help="List, inspect, cancel, retry and undo runs.", no_args_is_help=True)

RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
RunIds = Annotated[list[str], typer.Argument(metavar="RUN...", help="The runs' ids.")]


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
    """Show a run as one timeline: its plan, model calls, effects, children, waits and crashes.

    Above the timeline stand these, where the run has them:

    - Its parent, and whether it is detached.
    - Its priority unless that is 0, and when a delayed run or a retry may start.
    - Its deadline, and what is used and allowed of its own budget and its ancestors'. Those that
      its agent declares are known from its first attempt.
    - Its usage, with that of its descendants.
    - How many of its and its children's effects have been undone, and by which run. For an undo,
      what it takes back.
    - Its children by status, and 20 of them, failed and open ones first. `runs list --parent` has
      all.
    - The open waits of the descendants that it is waiting for, with ids to approve or answer.

    The timeline says who cancelled, retried or undid the run, and has a line where it started a
    child and one where it learned of the child's end. Without `--full`, a long row of these is
    folded after ten, and only 20 waits are listed.
    """
    with existing_ledger(url, tenant) as ledger:
        story = timeline(ledger, run_id)
    if as_json:
        output.emit(story)
    else:
        print_story(story, full)


def _each(run_ids: list[str], act: Callable[[str], None]) -> None:
    """One that is refused does not hold up the rest. Exits with 1 if any was."""
    has_failed = False
    for run_id in dict.fromkeys(run_ids):
        try:
            act(run_id)
        except OutliveError as error:
            if len(run_ids) == 1 or isinstance(error, DatabaseError):
                raise
            output.say(f"outlive: {error}", err=True)
            has_failed = True
    if has_failed:
        raise typer.Exit(1)


@app.command()
def cancel(run_id: RunIds, by: By = None, url: Url = None, tenant: Tenant = "default") -> None:
    """Stop runs and their children. An effect in flight finishes and is recorded.

    Detached children go on. Of several runs, each is reported, and the exit code is 1 if any was
    refused.
    """
    name = operator_or_process(by)

    def one(id: str) -> None:
        try:
            with repeats.told():
                steering.cancel(ledger, id, by=name)
        except RunError as error:
            if error.run.status is not RunStatus.CANCELLED:
                raise
            output.say(str(error), err=True)
        output.say(f"Run {id} is cancelled.")

    with existing_ledger(url, tenant) as ledger:
        _each(run_id, one)


@app.command()
def retry(
    run_id: RunIds,
    allow_divergence: Annotated[
        bool, typer.Option("--allow-divergence", help="Let a diverged run go its new way.")
    ] = False,
    by: By = None,
    url: Url = None,
    tenant: Tenant = "default",
) -> None:
    """Queue failed runs again. What they have done is not done twice.

    Of several runs, each is reported, and the exit code is 1 if any was refused.
    """
    name = operator(by) if allow_divergence else operator_or_process(by)

    def one(id: str) -> None:
        try:
            with repeats.refused():
                run = steering.retry(ledger, id, by=name, allow_divergence=allow_divergence)
        except AlreadyDecided as repeat:
            run = ledger.runs.get(id, allow_damaged=True)
            why = "was undone" if run.undone else f"is {run.status}; only a failed run is retried"
            raise NotRetryable(f"Run {id!r} {why}. {repeat}", run) from None
        output.say(f"Run {run.id} is ", output.state(run.status, run.reason), ".")

    with existing_ledger(url, tenant) as ledger:
        _each(run_id, one)


@app.command()
def undo(
    run_id: RunId,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what it would do, and change nothing.")
    ] = False,
    by: By = None,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """Take back what a run and its children have sent, newest first. A worker does the sending.

    Without asking, it cancels an open run first, and the run can no longer be retried. `--dry-run`
    lists what would be taken back, waited for, left standing or cancelled.

    The command has none of your code, so it needs a worker that has the `undo=` functions. An
    effect is left standing if it has no `undo=`, or if that was refused. Asking again goes on with
    what is left. The exit code is 0 once the undo is queued, and 1 if it has failed.
    """
    with existing_ledger(url, tenant) as ledger:
        if dry_run:
            undo_report.foretell(preview(ledger, run_id=run_id), as_json)
            return
        name, asked = operator(by), None
        with repeats.told():
            asked = ledger.runs.undo(run_id, by=name)
        undo_report.report(asked or ledger.runs.undo(run_id, by=name), as_json)
