"""`outlive runs`."""

from typing import Annotated

import typer
from rich.text import Text

from outlive.cli import output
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
from outlive.operating import steering
from outlive.operating.overview import dead_runs
from outlive.operating.showing import ago, brief, stamp
from outlive.operating.steering import SHORT_ID
from outlive.operating.timeline import Entry, Timeline, timeline
from outlive.runs.model import RunStatus

app = typer.Typer(help="List, inspect, cancel and retry runs.", no_args_is_help=True)

RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]


@app.command("list")
def list_(
    status: Annotated[RunStatus | None, typer.Option(help="Only those in this status.")] = None,
    agent: Annotated[str | None, typer.Option(help="Only this agent's or job's.")] = None,
    thread: Annotated[str | None, typer.Option(help="Only this thread's.")] = None,
    user: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    limit: Limit = 50,
    after: After = None,
    oldest_first: OldestFirst = False,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    with existing_ledger(url, tenant) as ledger:
        page = ledger.runs.list(
            status=status,
            agent=agent,
            thread=thread,
            user=user,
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
                run.agent,
                output.state(run.status, "dead" if run.id in dead else run.reason),
                run.attempt,
                run.user,
                ago(run.created_at),
            ),
        )


@app.command()
def show(
    run_id: RunId,
    full: Annotated[bool, typer.Option("--full", help="Do not shorten values.")] = False,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """Show a run as one timeline: its plan, model calls, effects, waits and crashes."""
    with existing_ledger(url, tenant) as ledger:
        story = timeline(ledger, run_id)
    if as_json:
        output.emit(story)
    else:
        _print(story, full)


def _print(story: Timeline, full: bool) -> None:
    run = story.run
    output.fields(
        {
            "Run": run.id,
            "Status": output.state(run.status, "dead" if story.dead else run.reason),
            "Agent": f"{run.agent} (version {run.version})",
            "Thread": run.thread,
            "User": run.user,
            "Created": f"{stamp(run.created_at)}, {ago(run.created_at)}",
            "Result": output.block(run.output if run.text is None else run.text),
            "Error": output.block(run.error),
            "Content": "erased or pruned" if run.removed else None,
        }
    )
    if run.plan is not None:
        output.heading(f"Plan: {run.plan.objective}")
        steps = [(output.state(step.status), step.id, step.description) for step in run.plan.steps]
        output.table(("", "", ""), steps, header=False)
    output.heading("Timeline")
    rows = [
        (f"{entry.at:%m-%d %H:%M:%S}", stretch.attempt, entry.kind, _describe(entry, full))
        for stretch in story.stretches
        for entry in stretch.entries
    ]
    output.table(("utc", "attempt", "kind", "what"), rows)


def _describe(entry: Entry, full: bool) -> Text:
    short = entry.id and entry.id[:SHORT_ID]
    parts = [output.text(entry.name), output.text(short, "dim"), output.state(entry.state)]
    if entry.kind == "crash":
        parts = [output.text(entry.name, "bold red")]
    parts.append(output.text(entry.note and f"({entry.note})", "dim"))
    line = Text(" ").join(part for part in parts if part)
    if entry.value is None:
        return line
    value = output.block(entry.value) if full else output.text(brief(entry.gist or entry.value))
    return Text("\n" if full else ": ").join(part for part in (line, value) if part)


@app.command()
def cancel(run_id: RunId, url: Url = None, tenant: Tenant = "default") -> None:
    """Stop a run. An effect in flight finishes and is recorded."""
    with existing_ledger(url, tenant) as ledger:
        output.say(f"Run {steering.cancel(ledger, run_id).id} is cancelled.")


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
        run = steering.retry(ledger, run_id, operator(by) if allow_divergence else None)
    output.say(f"Run {run.id} is ", output.state(run.status, run.reason), ".")
