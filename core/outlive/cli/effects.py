"""`outlive effects`."""

from datetime import datetime
from typing import Annotated

import typer

from outlive.cli import output, undo_report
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
)
from outlive.effects.model import Applied, Effect, EffectState, NotApplied
from outlive.errors import UsageError
from outlive.ledger import Ledger
from outlive.operating import steering
from outlive.operating.doubts import Inquiry, inquiries
from outlive.operating.showing import ago, brief, parse_json, stamp
from outlive.operating.steering import SHORT_ID
from outlive.operating.undos import UNDONE, UndoLink, undos_of
from outlive.runs.model import RunStatus

app = typer.Typer(
    help="See what was done to the world, settle what is unknown, and take it back.",
    no_args_is_help=True,
)

EffectId = Annotated[
    str, typer.Argument(metavar="EFFECT", help=f"Its id, or the first {SHORT_ID} characters.")
]


def _state(effect: Effect, undo: UndoLink | None = None) -> output.Cell:
    mark = undo.mark if undo else UNDONE if effect.undone else None
    if effect.flagged:
        mark = f"flagged, {mark}" if mark else "flagged"
    return output.state(effect.state, mark)


def _link(effect: Effect, undo: UndoLink | None) -> str | None:
    if effect.undoes is not None:
        return f"undoes {effect.undoes[:SHORT_ID]}"
    return f"its undo is {undo.id[:SHORT_ID]}" if undo else None


@app.command("list")
def list_(
    state: Annotated[EffectState | None, typer.Option(help="Only those in this state.")] = None,
    name: Annotated[str | None, typer.Option(help="Only those with this name.")] = None,
    run_id: RunFilter = None,
    flagged: Annotated[
        bool, typer.Option("--flagged", help="Only those whose verdict was contradicted.")
    ] = False,
    limit: Limit = 50,
    after: After = None,
    oldest_first: OldestFirst = False,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """List effects, newest first.

    An effect is marked as `undone`, `being undone` or `not undone`, with the id of its undo. An
    undo has the id of the effect that it takes back.
    """
    with existing_ledger(url, tenant) as ledger:
        page = ledger.effects.list(
            state=state,
            name=name,
            run_id=run_id,
            flagged=flagged or None,
            limit=limit,
            after=after,
            newest_first=not oldest_first,
        )
        undos = {} if as_json else undos_of(ledger, page)
        has_links = bool(undos) or any(effect.undoes for effect in page)
        output.listing(
            ledger,
            page,
            as_json,
            "effects",
            ("effect", "name", "state", "attempt", "intent", "run", "changed", "undo" * has_links),
            lambda effect: (
                effect.id[:SHORT_ID],
                effect.name,
                _state(effect, undos.get(effect.id)),
                effect.attempt,
                effect.intent and brief(effect.intent, 40),
                effect.run_id,
                ago(effect.updated_at),
                _link(effect, undos.get(effect.id)),
            ),
        )


@app.command()
def show(
    id: EffectId, url: Url = None, tenant: Tenant = "default", as_json: AsJson = False
) -> None:
    """Show an effect, the key that the service was given, and every transition."""
    with existing_ledger(url, tenant) as ledger:
        effect = steering.find_effect(ledger, id)
        trail = ledger.effects.trail(effect)
        undo = undos_of(ledger, [effect]).get(effect.id)
        inquiry = _inquiry(ledger, effect)
    if as_json:
        output.emit({**dict(effect), "undo": undo, "inquiry": inquiry, "trail": trail})
        return
    _print(effect, undo, inquiry)
    output.heading("Trail")
    output.table(
        ("at", "attempt", "state", "by", "why", "detail"),
        [
            (stamp(t.at), t.attempt, output.state(t.state), t.by, t.why, output.block(t.detail))
            for t in trail
        ],
    )


def _inquiry(ledger: Ledger, effect: Effect) -> Inquiry | None:
    is_unknown = effect.state is EffectState.UNKNOWN
    return inquiries(ledger, [effect]).get(effect.id) if is_unknown else None


def _when(moment: datetime | None) -> str | None:
    return None if moment is None else f"{stamp(moment)}, {ago(moment)}"


def _doubt(inquiry: Inquiry) -> dict[str, output.Cell]:
    said = {True: "not asked yet", False: "none", None: None}[inquiry.has_reconcile]
    if inquiry.said:
        last = inquiry.said[-1]
        said = f"{last.why}, at {stamp(last.at)}" + (f": {last.detail}" if last.detail else "")
    return {
        "Sent": _when(inquiry.sent_at),
        "Unknown because": inquiry.cause or None,
        "May arrive until": _when(inquiry.quiet_at),
        "Reconcile": said,
        "Asked again": _when(inquiry.next_at),
    }


def _print(effect: Effect, undo: UndoLink | None = None, inquiry: Inquiry | None = None) -> None:
    output.fields(
        {
            "Effect": effect.id,
            "Name": effect.name,
            "State": _state(effect, undo),
            "Undo": f"{undo.id} ({undo.state})" if undo else None,
            "Undoes": effect.undoes,
            "Attempt": effect.attempt,
            "Intent": effect.intent,
            "Arguments": "erased or pruned" if effect.removed else output.block(effect.args),
            "Key": effect.key,
            "Run": effect.run_id,
            "User": effect.run.user,
            "Result": output.block(effect.result),
            "Error": output.block(effect.error),
            **(_doubt(inquiry) if inquiry else {}),
            "Returns": output.block(effect.returns),
        }
    )


@app.command()
def resolve(
    id: EffectId,
    applied: Annotated[bool, typer.Option("--applied", help="It happened.")] = False,
    not_applied: Annotated[
        bool, typer.Option("--not-applied", help="It did not happen, so it will be sent again.")
    ] = False,
    result: Annotated[
        str | None, typer.Option(metavar="JSON", help="With --applied: what the tool returns.")
    ] = None,
    attempt: Annotated[
        int | None,
        typer.Option(help="The attempt that you looked into. Without it, you are asked."),
    ] = None,
    by: By = None,
    url: Url = None,
    tenant: Tenant = "default",
) -> None:
    """Settle an unknown effect after asking the service, and queue the runs that wait for it.

    `effects show` gives the arguments and the key that went with the request. Look that up at the
    service, and record what you found. `--result` is what the tool returns to the agent, by default
    null. After `--not-applied` the effect is sent again, so first make sure that no request is
    still on its way.

    A verdict is about one attempt. The command shows the effect and asks, and a script names the
    attempt with `--attempt`. If the effect has been sent again since, the verdict is refused.
    """
    if applied == not_applied:
        raise UsageError("Give one verdict: --applied or --not-applied.")
    if not_applied and result is not None:
        raise UsageError("--result goes with --applied.")
    verdict = Applied(parse_json(result, "--result")) if applied else NotApplied()
    with existing_ledger(url, tenant) as ledger:
        effect = steering.find_effect(ledger, id)
        if attempt is None and effect.state is EffectState.UNKNOWN:
            _print(effect, inquiry=_inquiry(ledger, effect))
            claim = "happened" if applied else "did not happen, so that it is sent again"
            question = f"Record that attempt {effect.attempt} {claim}?"
            output.confirm(question, instead=f"--attempt {effect.attempt}")
        effect = ledger.effects.resolve(effect, verdict, by=operator(by), attempt=attempt)
    output.say(f"Effect {effect.id[:SHORT_ID]} ({effect.name}) is ", _state(effect), ".")


@app.command()
def correct(
    id: EffectId,
    result: Annotated[str, typer.Option(metavar="JSON", help="What the tool returns.")],
    by: By = None,
    url: Url = None,
    tenant: Tenant = "default",
) -> None:
    """Replace a result that came with a verdict. Then retry the run that failed on it."""
    given = parse_json(result, "--result")
    with existing_ledger(url, tenant) as ledger:
        effect = ledger.effects.correct(steering.find_effect(ledger, id), given, by=operator(by))
    output.say(f"The result of effect {effect.id[:SHORT_ID]} ({effect.name}) is corrected.")


@app.command()
def acknowledge(id: EffectId, by: By = None, url: Url = None, tenant: Tenant = "default") -> None:
    """Take the flag off an effect that you have looked into."""
    with existing_ledger(url, tenant) as ledger:
        effect = steering.find_effect(ledger, id)
        steering.acknowledge(ledger, effect, by=operator(by))
    output.say(f"Effect {effect.id[:SHORT_ID]} ({effect.name}) is no longer flagged.")


@app.command()
def undo(
    id: EffectId,
    by: By = None,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """Take one effect back. A worker does the sending, and the effect's run is left as it is.

    The exit code is 0 once the undo is queued, and 1 if it has failed or has ended with the effect
    left standing.
    """
    with existing_ledger(url, tenant) as ledger:
        found = ledger.effects.undo(steering.find_effect(ledger, id), by=operator(by))
    undo_report.report(found, as_json)
    if found.standing and found.status is RunStatus.COMPLETED:
        raise typer.Exit(1)
