"""A run's journal, its effects' trails and its waits, as one story."""

import contextlib
import heapq
import itertools
import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import select

from outlive.base import flow
from outlive.db import Row, Store, Tx, leases
from outlive.db.damage import Damage
from outlive.db.records import Record, moment
from outlive.decisions import queries
from outlive.decisions.model import Decision
from outlive.effects import api as effects_api
from outlive.effects import states
from outlive.effects.model import Effect, EffectState, Transition
from outlive.effects.tables import calls, effects
from outlive.ledger import Ledger
from outlive.operating.roles import Role, title
from outlive.operating.run_details import RunDetails, circumstances
from outlive.operating.showing import stamp
from outlive.operating.undos import BEING_UNDONE, NOT_UNDONE, UNDONE
from outlive.runs import journal, undo_requests, views
from outlive.runs.model import ENDED, Run, RunReason, RunStatus, Step, StepKind
from outlive.runs.tables import run_key, runs
from outlive.usage.model import UsageTotal
from outlive.waits import asking
from outlive.waits.model import Wait
from outlive.waits.tables import waits

CRASHED = "crashed"
_EVERY_STEP = 2**31 - 1
_CHILDREN_IN_A_ROW = 10
# The names under which a run records that it has waited for children.
_END_OF, _NEXT_TO_END = "the end of ", "the next child to end"


class Entry(Record):
    at: datetime
    kind: str
    """A `StepKind`, `input`, `child`, `decision` or `crash`."""
    name: str
    state: str | None = None
    note: str | None = None
    value: Any = None
    gist: str | None = None
    """Where the value is long and in a framework's own form: what it comes to."""
    id: str | None = None
    """Of the effect or the wait."""
    run_id: str | None = None
    """Of the child."""


class Stretch(Record):
    """One attempt, or the time before, between or after attempts."""

    attempt: int | None
    outcome: str | None
    """Of an attempt: `crashed`, or the status that it left the run in."""
    entries: tuple[Entry, ...]


class Timeline(Record):
    run: Run
    dead: bool
    """Its process is gone, and no other has taken it over yet."""
    stretches: tuple[Stretch, ...]
    effects: tuple[Effect, ...]
    waits: tuple[Wait, ...]
    circumstances: RunDetails
    usage: UsageTotal
    damaged: tuple[str, ...] = ()
    """With that of its children, and theirs."""


class _Snapshot(NamedTuple):
    now: datetime
    run: Run
    dead: bool
    steps: list[Step]
    effects: list[Effect]
    waits: dict[str, Wait]
    circumstances: RunDetails
    started: dict[str, Row]
    """By key, the runs that it started or asked for."""
    decisions: list[Decision]
    trails: dict[bytes, list[Row]]


def _read(tx: Tx, store: Store, tenant: str, run_id: str) -> _Snapshot:
    row = views.find(tx, tenant, run_id)
    met = effects.c.key.in_(select(calls.c.effect).where(calls.c.run == row.key))
    # Through a ledger that is scoped otherwise, a run can reach into another tenant.
    met_rows = tx.all(select(effects).where(met).order_by(effects.c.created_at))
    effect_rows = [found for found in met_rows if found.tenant == tenant]
    wait_rows = sorted(tx.find(waits, run=row.key), key=lambda found: found.created_at)
    run, steps = views.view(tx, store, row), journal.since(tx, store, row.key, 0, _EVERY_STEP)
    started = {bytes.fromhex(step.detail or "") for step in steps if _is_start(step)}
    return _Snapshot(
        now=moment(tx.now),
        run=run.model_copy(update={"waits": tuple(w for w in run.waits if w.tenant == tenant)}),
        dead=row.status == RunStatus.RUNNING and leases.owner_gone(tx, store.database, row),
        steps=steps,
        effects=[states.view(store, found) for found in effect_rows],
        waits={found.id: asking.view(tx, store, found) for found in wait_rows},
        circumstances=circumstances(tx, store, row, run),
        started={
            found.key.hex(): found for found in tx.among(runs, started) if found.tenant == tenant
        },
        decisions=[queries.view(store, found) for found in queries.steering(tx, row)],
        trails=effects_api.trails(tx, (found.key for found in effect_rows)),
    )


def timeline(ledger: Ledger, run_id: str) -> Timeline:
    store, tenant = ledger._store, ledger.tenant
    flow.run(effects_api.doubt_orphans(store))
    now, run, dead, steps, its_effects, its_waits, known, started, decided, trails = flow.run(
        store.read(lambda tx: _read(tx, store, tenant, run_id))
    )
    beside = [
        _of_transition(run, effect, effects_api.transition(Damage(store), entry))
        for effect in its_effects
        for entry in trails[bytes.fromhex(effect.id)]
    ]
    beside += [
        _of_answer(wait, wait.answered_at) for wait in its_waits.values() if wait.answered_at
    ]
    beside += map(_of_decision, decided)
    beside.sort(key=lambda entry: entry.at)
    # The journal keeps its own order whatever the clock did. At the same instant an answer or a
    # verdict comes first, because the change of status follows from it.
    entries = [
        _of_input(run, known),
        *heapq.merge(beside, _of_steps(run, steps, its_waits, started), key=lambda entry: entry.at),
        *_held_back(run, known, now),
    ]
    if dead:
        entries.append(_crash(now, "no other has taken over yet"))
    return Timeline(
        run=run,
        dead=dead,
        stretches=tuple(_stretches(entries)),
        effects=tuple(its_effects),
        waits=tuple(its_waits.values()),
        circumstances=known,
        usage=ledger.usage.total(run_id=run_id),
        damaged=(
            *run.damaged,
            *(f"step {step.seq}" for step in steps if step.damaged),
            *(f"effect {effect.id}" for effect in its_effects if effect.damaged),
            *(f"wait {wait.id}" for wait in its_waits.values() if wait.damaged),
        ),
    )


def folded(entries: Iterable[Entry]) -> Iterator[Entry]:
    """With one entry for most of a long row of children. Those that went wrong stay."""

    def is_routine(entry: Entry) -> bool:
        return entry.kind == "child" and entry.state in (None, "started", RunStatus.COMPLETED)

    for routine, group in itertools.groupby(entries, is_routine):
        row = list(group)
        if routine and len(rest := row[_CHILDREN_IN_A_ROW:]) > 1:
            more = f"and {len(rest):,} more starts and ends"
            row[_CHILDREN_IN_A_ROW:] = [Entry(at=rest[-1].at, kind="child", name=more)]
        yield from row


def _of_input(run: Run, known: RunDetails) -> Entry:
    gist = None
    match known.role, run.input:
        case Role.UNDO, {"effect": effect, "by": by}:
            gist = f"undo effect {effect}, asked for by {by}"
        case Role.UNDO, {"by": by}:
            gist = f"undo run {known.undoes_run or '(removed)'}, asked for by {by}"
        case Role.HANDLER, {"kind": kind, "run": about, "status": status}:
            gist = f"{kind} of run {about}: {status}" if about else f"{kind}: {status}"
    return Entry(at=run.created_at, kind="input", name=run.user or "", value=run.input, gist=gist)


def _held_back(run: Run, known: RunDetails, now: datetime) -> Iterator[Entry]:
    """Neither is a change of status, so the journal has nothing of it."""
    if run.reason is RunReason.DELAYED and known.due_at is not None:
        at, why = run.created_at, f"It is due at {stamp(known.due_at)}."
    elif run.reason is RunReason.LIMITED:
        at, why = now, "A limit has no room for it yet."
    else:
        return
    yield Entry(at=at, kind="status", name="", state=run.status, note=run.reason, value=why)


def _crash(at: datetime, note: str) -> Entry:
    return Entry(at=at, kind="crash", name="The process died", state=CRASHED, note=note)


def _is_start(step: Step) -> bool:
    return step.kind is StepKind.NOTE and step.name == journal.CHILD


def _of_child(run: Run, step: Step, started: dict[str, Row]) -> Entry | None:
    """None if the step is not about a child. A user's own step may have any name."""
    value = step.value
    is_next = step.kind is StepKind.STEP and step.name == _NEXT_TO_END and isinstance(value, str)
    if child := started.get((step.detail or "") if _is_start(step) else value if is_next else ""):
        is_own = child.parent == run_key(run.tenant, run.id)
        return Entry(
            at=step.at,
            kind="child",
            name=title(child),
            state="started" if is_own and not is_next else None,
            note="the next to end" if is_next else None if is_own else "a run that it asked for",
            run_id=child.id or None,
        )
    if not step.name.startswith(_END_OF):
        return None
    name = step.name.removeprefix(_END_OF)
    name = "its undo" if name == undo_requests.AGENT else name
    match step.kind, value:
        case StepKind.STEP, [str(status), reason, error] if status in ENDED:
            note = reason if isinstance(reason, str) else None
            return Entry(at=step.at, kind="child", name=name, state=status, note=note, value=error)
        case StepKind.ERROR, {"text": str(error)}:
            return Entry(at=step.at, kind="child", name=name, state="error", value=error)
    return None


def _of_steps(
    run: Run, steps: list[Step], its_waits: dict[str, Wait], started: dict[str, Row]
) -> Iterator[Entry]:
    met: set[str | None] = set()
    for step in steps:
        if _is_start(step):
            if step.detail in met:
                continue
            met.add(step.detail)
        if started and (of_child := _of_child(run, step, started)):
            yield of_child
        elif step.kind is StepKind.STATUS:
            if step.detail in (RunReason.CRASHED, RunReason.CRASH_LOOP):
                yield _crash(step.at, "noticed at this time")
            if step.detail != RunReason.CRASHED:
                error = step.value and step.value.get("error")
                yield Entry(
                    at=step.at,
                    kind="status",
                    name="",
                    state=step.name,
                    note=step.detail,
                    value=error,
                )
        elif step.kind is StepKind.WAIT and (wait := its_waits.get(step.detail or "")):
            shown = wait.payload if wait.args is None else wait.args
            yield Entry(
                at=step.at,
                kind="wait",
                name=_subject(wait),
                state=wait.kind,
                value=shown,
                id=wait.id,
            )
        elif step.kind is StepKind.MODEL:
            gist = " ".join(_said(step.value)) or None
            yield Entry(at=step.at, kind=step.kind, name=step.name, value=step.value, gist=gist)
        elif step.kind is StepKind.PLAN and isinstance(step.value, str):
            yield Entry(at=step.at, kind=step.kind, name=step.value, state=step.name)
        elif step.kind is StepKind.PLAN:
            objective = step.value[0] if isinstance(step.value, list) else None
            yield Entry(
                at=step.at, kind=step.kind, name=step.name, value=step.value, gist=objective
            )
        elif step.kind is StepKind.NOTE and step.name == journal.ALLOWED:
            yield Entry(at=step.at, kind=step.kind, name=step.name, note=f"by {step.detail}")
        elif step.kind in (StepKind.ERROR, StepKind.REFUSAL):
            frozen = step.value
            gist = frozen.get("text") if isinstance(frozen, dict) else None
            yield Entry(
                at=step.at, kind=step.kind, name=step.name, state="error", value=frozen, gist=gist
            )
        elif step.kind not in (StepKind.NOTE, StepKind.EFFECT):  # an effect's trail tells more
            yield Entry(at=step.at, kind=step.kind, name=step.name, value=step.value)


def _said(reply: Any) -> Iterator[str]:
    """The words and the calls in a model's reply. Every framework has these fields somewhere."""
    if isinstance(reply, str) and reply.startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            reply = json.loads(reply)
    if isinstance(reply, list):
        for part in reply:
            yield from _said(part)
    elif isinstance(reply, dict):
        if "name" in reply and ("args" in reply or "arguments" in reply):
            yield f"→ {reply['name']}"
            return
        for field, part in reply.items():
            if field == "text" and isinstance(part, str):
                yield from part.split()
            else:
                yield from _said(part)


def _subject(wait: Wait) -> str:
    return wait.tool or wait.event or ""


def _of_answer(wait: Wait, at: datetime) -> Entry:
    return Entry(
        at=at,
        kind="wait",
        name=_subject(wait),
        state=wait.status,
        note=wait.answered_by and f"by {wait.answered_by}",
        value=wait.answer,
        id=wait.id,
    )


def _of_decision(decision: Decision) -> Entry:
    return Entry(at=decision.at, kind="decision", name=f"{decision.by} {decision.what}")


def _of_transition(run: Run, effect: Effect, transition: Transition) -> Entry:
    if transition.why in (UNDONE, BEING_UNDONE, NOT_UNDONE):
        return Entry(
            at=transition.at,
            kind="effect",
            name=effect.name,
            state=transition.why,
            note=f"by {transition.by}",
            id=effect.id,
        )
    value = transition.detail
    if value is None and transition.state is EffectState.STARTED:
        # An undo's argument is the whole of the effect that it takes back.
        value = effect.args if effect.undoes is None else f"takes back {effect.undoes}"
    elif value is None and transition.state is EffectState.COMPLETED:
        value = effect.result
    note = f"{transition.why}, by {transition.by}"
    if transition.at < run.created_at:
        note += ", before this run"
    return Entry(
        at=transition.at,
        kind="effect",
        name=effect.name,
        state=transition.state,
        note=note,
        value=value,
        id=effect.id,
    )


def _stretches(entries: list[Entry]) -> Iterator[Stretch]:
    attempt, running = 0, False
    gathered: list[Entry] = []
    for entry in entries:
        if entry.kind == "status" and entry.state == RunStatus.RUNNING:
            if gathered:
                yield Stretch(attempt=None, outcome=None, entries=tuple(gathered))
            attempt, running, gathered = attempt + 1, True, []
            gathered.append(entry)
            continue
        gathered.append(entry)
        if running and entry.kind in ("status", "crash"):
            yield Stretch(attempt=attempt, outcome=entry.state, entries=tuple(gathered))
            running, gathered = False, []
    if running:
        yield Stretch(attempt=attempt, outcome=RunStatus.RUNNING, entries=tuple(gathered))
    elif gathered:
        yield Stretch(attempt=None, outcome=None, entries=tuple(gathered))
