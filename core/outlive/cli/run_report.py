"""What `runs show` prints."""

from datetime import datetime

from rich.text import Text

from outlive.cli import output
from outlive.operating.roles import Role, title
from outlive.operating.run_details import Relative, RunDetails, UndoProgress
from outlive.operating.showing import about, ago, brief, stamp, used
from outlive.operating.steering import SHORT_ID
from outlive.operating.timeline import Entry, Timeline, folded
from outlive.runs.model import Run

_MOST_WAITS = 20


def print_story(story: Timeline, full: bool) -> None:
    run = story.run
    _facts(story)
    if run.traceback is not None:
        output.heading("Traceback")
        output.say(output.block(run.traceback.rstrip()) or "")
    if run.plan is not None:
        output.heading(f"Plan: {run.plan.objective}")
        steps = [(output.state(step.status), step.id, step.description) for step in run.plan.steps]
        output.table(("", "", ""), steps, header=False)
    _children(story.circumstances)
    _waits_of_children(run, full)
    output.heading("Timeline")
    rows = [
        (f"{entry.at:%m-%d %H:%M:%S}", stretch.attempt, entry.kind, _describe(entry, full))
        for stretch in story.stretches
        for entry in (stretch.entries if full else folded(stretch.entries))
    ]
    output.table(("utc", "attempt", "kind", "what"), rows)


def _when(moment: datetime | None) -> str | None:
    return None if moment is None else f"{stamp(moment)}, {ago(moment)}"


def _status(run: Relative) -> Text:
    return output.state(run.status, "dead" if run.dead else run.reason)


def _undo(undo: UndoProgress) -> Text:
    said = f"{undo.describe()}; run {undo.run.id or '(removed)'} is "
    return Text.assemble(output.text(said), _status(undo.run))


def _facts(story: Timeline) -> None:
    run, known = story.run, story.circumstances
    agent = title(run) if known.role is Role.UNDO else f"{run.agent} (version {run.version})"
    budget = [
        one.describe() + ("" if one.run_id == run.id else f" (of run {one.run_id})")
        for one in known.budget
    ]
    usage = used(story.usage)
    output.fields(
        {
            "Run": run.id,
            "Status": output.state(run.status, "dead" if story.dead else run.reason),
            "Handler" if known.role is Role.HANDLER else "Agent": agent,
            "Undoes run": known.undoes_run,
            "Undoes effect": known.undoes_effect,
            "Parent": run.parent and run.parent + " (detached)" * known.detached,
            "Thread": run.thread,
            "User": run.user,
            "Priority": run.priority or None,
            "Created": _when(run.created_at),
            "Due": _when(known.due_at),
            "Deadline": _when(known.deadline),
            "Budget": "; ".join(budget) or None,
            "Usage": usage and usage + ", with its children" * bool(known.children.total),
            "Undo": _undo(known.undo) if known.undo else None,
            "Result": output.block(run.output if run.text is None else run.text),
            "Error": output.block(run.error),
            "Damaged": ", ".join(story.damaged) or None,
            "Content": "erased or pruned" if run.removed else None,
        }
    )


def _children(known: RunDetails) -> None:
    if not (children := known.children).total:
        return
    counts = ", ".join(f"{count:,} {status}" for status, count in children.counts.items())
    output.heading(f"Children: {counts}")
    output.table(
        ("run", "agent", "status", ""),
        [
            (one.id or "(removed)", one.agent, _status(one), "detached" * one.detached)
            for one in children.listed
        ],
    )
    if more := children.total - len(children.listed):
        output.say(output.text(f"And {more:,} more: `outlive runs list --parent` has all.", "dim"))


def _waits_of_children(run: Run, full: bool) -> None:
    if not (waits := [wait for wait in run.waits if wait.run_id != run.id]):
        return
    shown = waits if full else waits[:_MOST_WAITS]
    output.heading("Its children wait for")
    output.table(
        ("wait", "kind", "run", "deadline", "about"),
        [(w.id[:SHORT_ID], w.kind, w.run_id, ago(w.deadline), about(w)) for w in shown],
    )
    if more := len(waits) - len(shown):
        output.say(output.text(f"And {more:,} more: --full has all.", "dim"))


def _describe(entry: Entry, full: bool) -> Text:
    id = entry.run_id or (entry.id and entry.id[:SHORT_ID])
    parts = [output.text(entry.name), output.text(id, "dim"), output.state(entry.state)]
    if entry.kind == "crash":
        parts = [output.text(entry.name, "bold red")]
    parts.append(output.text(entry.note and f"({entry.note})", "dim"))
    line = Text(" ").join(part for part in parts if part)
    if entry.value is None:
        return line
    value = output.block(entry.value) if full else output.text(brief(entry.gist or entry.value))
    return Text("\n" if full else ": ").join(part for part in (line, value) if part)
