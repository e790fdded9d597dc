"""`outlive waits` and `outlive signal`."""

import math
from collections.abc import Callable
from typing import Annotated

import typer

from outlive.cli import output
from outlive.cli.options import (
    After,
    AsJson,
    By,
    Limit,
    OldestFirst,
    RunFilter,
    Tenant,
    Url,
    existing_ledger,
    operator,
    operator_or_process,
)
from outlive.decisions.deciding import as_of
from outlive.errors import UsageError
from outlive.operating.showing import about, ago, parse_json, stamp
from outlive.operating.steering import SHORT_ID, find_wait
from outlive.waits.model import Wait, WaitClosed, WaitKind, WaitStatus

app = typer.Typer(help="Approve calls and answer questions.", no_args_is_help=True)

WaitId = Annotated[
    str, typer.Argument(metavar="WAIT", help=f"Its id, or the first {SHORT_ID} characters.")
]


@app.command("list")
def list_(
    status: Annotated[WaitStatus | None, typer.Option(help="Instead of the open ones.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Whatever their status.")] = False,
    kind: Annotated[WaitKind | None, typer.Option(help="Only those of this kind.")] = None,
    run_id: RunFilter = None,
    limit: Limit = 50,
    after: After = None,
    oldest_first: OldestFirst = False,
    url: Url = None,
    tenant: Annotated[str | None, typer.Option(help="By default, the default tenant.")] = None,
    all_tenants: Annotated[
        bool, typer.Option("--all-tenants", help="Of every tenant, each with its name.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List open waits, newest first."""
    if every and status is not None:
        raise UsageError("Give --all or --status, not both.")
    if all_tenants and tenant is not None:
        raise UsageError("Give --tenant or --all-tenants, not both.")
    if all_tenants and run_id is not None:
        raise UsageError("A run is in one tenant: give --run with --tenant, not --all-tenants.")
    wanted = None if every else status or WaitStatus.OPEN
    with existing_ledger(url, tenant) as ledger:
        page = ledger.waits.list(
            status=wanted,
            kind=kind,
            run_id=run_id,
            all_tenants=all_tenants,
            limit=limit,
            after=after,
            newest_first=not oldest_first,
        )
        output.listing(
            ledger,
            page,
            as_json,
            "waits" if wanted is None else f"{wanted} waits",
            ("wait", *["tenant"] * all_tenants, "kind", "status", "run", "deadline", "about"),
            lambda wait: (
                wait.id[:SHORT_ID],
                *[wait.tenant] * all_tenants,
                wait.kind,
                output.state(wait.status),
                wait.run_id,
                ago(wait.deadline) if wait.status is WaitStatus.OPEN else None,
                about(wait),
            ),
            all_tenants=all_tenants,
        )


@app.command()
def show(id: WaitId, url: Url = None, tenant: Tenant = "default", as_json: AsJson = False) -> None:
    """Show in full what a wait asks."""
    with existing_ledger(url, tenant) as ledger:
        wait = find_wait(ledger, id)
    if as_json:
        output.emit(wait)
        return
    output.fields(
        {
            "Wait": wait.id,
            "Kind": wait.kind,
            "Status": output.state(wait.status),
            "Run": wait.run_id,
            "Tool": wait.tool,
            "Arguments": output.block(wait.args),
            "Event": wait.event,
            "Asks": output.block(wait.payload),
            "Accepts": output.block(wait.accepts),
            "Asked again": wait.problem,
            "Deadline": f"{stamp(wait.deadline)}, {ago(wait.deadline)}" if wait.deadline else None,
            "Answer": output.block(wait.answer),
            "Answered by": wait.answered_by,
        }
    )


def _decide(decide: Callable[[], Wait]) -> None:
    try:
        with as_of(math.inf):  # so that a repeat is not passed off as this decision
            wait = decide()
    except WaitClosed:
        wait = decide()  # which raises again, unless the wait has this very answer
        output.say(
            f"Wait {wait.id[:SHORT_ID]} of run {wait.run_id} was already {wait.describe_end()}. "
            "Nothing was changed."
        )
        return
    output.say(
        f"Wait {wait.id[:SHORT_ID]} of run {wait.run_id} is ",
        output.state(wait.status),
        f" by {wait.answered_by}.",
    )


@app.command()
def approve(
    id: WaitId,
    args: Annotated[
        str | None,
        typer.Option(metavar="JSON", help='Arguments to change, such as {"cents": 500}.'),
    ] = None,
    by: By = None,
    url: Url = None,
    tenant: Tenant = "default",
) -> None:
    """Let a call go ahead."""
    edits = parse_json(args, "--args")
    with existing_ledger(url, tenant) as ledger:
        _decide(lambda: ledger.waits.approve(find_wait(ledger, id), by=operator(by), args=edits))


@app.command()
def reject(
    id: WaitId,
    reason: Annotated[str | None, typer.Option(help="What the agent is told.")] = None,
    by: By = None,
    url: Url = None,
    tenant: Tenant = "default",
) -> None:
    """Refuse a call or a question."""
    with existing_ledger(url, tenant) as ledger:
        _decide(lambda: ledger.waits.reject(find_wait(ledger, id), by=operator(by), reason=reason))


@app.command()
def answer(
    id: WaitId,
    text: Annotated[str | None, typer.Argument(help="The answer, as a string.")] = None,
    value: Annotated[
        str | None, typer.Option(metavar="JSON", help="The answer, if it is not a string.")
    ] = None,
    by: By = None,
    url: Url = None,
    tenant: Tenant = "default",
) -> None:
    """Answer a question."""
    if (text is None) == (value is None):
        raise UsageError("Give one answer: as text, or as JSON with --value.")
    given = parse_json(value, "--value") if text is None else text
    with existing_ledger(url, tenant) as ledger:
        _decide(lambda: ledger.waits.answer(find_wait(ledger, id), given, by=operator(by)))


def signal(
    event: Annotated[str, typer.Argument(help="The event's name.")],
    payload: Annotated[
        str | None, typer.Option(metavar="JSON", help="What the waiting runs receive.")
    ] = None,
    by: By = None,
    url: Url = None,
    tenant: Tenant = "default",
) -> None:
    """Wake the runs and effects that wait for an event."""
    value = parse_json(payload, "--payload")
    with existing_ledger(url, tenant) as ledger:
        number = ledger.signal(event, value, by=operator_or_process(by))
    output.say(f"Sent {event} as signal {number}.")
