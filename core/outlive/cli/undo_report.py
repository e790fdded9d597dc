"""What `runs undo` and `effects undo` print. The command has none of the application's code."""

from collections.abc import Mapping, Sequence

import typer

from outlive.cli import output
from outlive.effects.model import Effect, Undo
from outlive.errors import UsageError
from outlive.operating.roles import name_of
from outlive.operating.showing import brief
from outlive.operating.steering import SHORT_ID
from outlive.operating.undos import Preview
from outlive.runs.model import RunReason, RunStatus

_WAITS_FOR: dict[RunReason | None, str] = {
    RunReason.UNKNOWN: "an unknown effect to be settled: see `outlive effects list`",
    RunReason.APPROVAL: "an approval: see `outlive waits list`",
    RunReason.QUESTION: "an answer: see `outlive waits list`",
    RunReason.EVENT: "an event",
}


def report(undo: Undo, as_json: bool) -> None:
    """Exits with 1 if the undo has failed."""
    if as_json:
        output.emit(undo)
    else:
        _list({"undone": undo.undone, "pending": undo.pending, "left standing": undo.standing})
        output.say(_outlook(undo))
    if undo.status in (RunStatus.FAILED, RunStatus.CANCELLED):
        raise typer.Exit(1)


def foretell(preview: Preview, as_json: bool) -> None:
    """Exits with 1 if the undo would be refused."""
    if as_json:
        output.emit(preview)
    if preview.refusal is not None:
        raise UsageError(preview.refusal)
    if as_json:
        return
    _list(
        {
            "to take back": preview.taken_back,
            "in doubt": preview.in_doubt,
            "left standing": preview.standing,
            "already undone": preview.already_undone,
        }
    )
    if preview.in_doubt:
        output.say("The undo would wait until those in doubt are settled.")
    if preview.cancels:
        output.say(f"It would cancel these runs: {', '.join(preview.cancels)}.")
    if not preview.served:
        output.say("No worker that is alive can do it.")
    output.say("Nothing was changed.")


def _list(groups: Mapping[str, Sequence[Effect]]) -> None:
    rows = [
        (
            effect.id[:SHORT_ID],
            effect.name,
            output.state(fate, None if effect.state == "completed" else effect.state),
            effect.intent and brief(effect.intent, 40),
            effect.run_id,
        )
        for fate, found in groups.items()
        for effect in found
    ]
    if rows:
        output.table(("effect", "name", "undo", "intent", "run"), rows)
        output.show()
        output.say(", ".join(f"{len(found):,} {fate}" for fate, found in groups.items()), ".")
    else:
        output.say("There is nothing to take back: no effect has happened.")


def _outlook(undo: Undo) -> str:
    run = undo.run
    it = f"The undo, run {run.id},"
    if run.status is RunStatus.COMPLETED:
        return f"{it} has ended.{' What is left standing has no undo=.' * bool(undo.standing)}"
    if run.status in (RunStatus.FAILED, RunStatus.CANCELLED):
        return f"{it} is {run.status}. {run.error or ''}"
    if run.status is RunStatus.WAITING:
        return f"{it} waits for {_WAITS_FOR.get(run.reason, 'its next try')}."
    if run.status is RunStatus.RUNNING:
        return f"{it} is under way in another process."
    if not (undo.pending or undo.standing):
        return f"{it} is queued, but leaves a worker nothing to send."
    if run.reason is RunReason.UNSERVED:
        return (
            f"{it} is queued: a worker has yet to do it, and none that is alive can. "
            f"Start one that has the code of {name_of(run)}."
        )
    return f"{it} is queued: a worker has yet to do it. `outlive runs show` says how far it is."
