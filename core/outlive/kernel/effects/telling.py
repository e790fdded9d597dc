"""What is true of an effect, in words for a model or a person."""

import json
from collections.abc import Callable, Collection, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import bindparam, select

from outlive import values
from outlive.base import flow
from outlive.base.flow import Flow
from outlive.db import Query, Row, Store, Tx
from outlive.db.records import Record
from outlive.effects import states
from outlive.effects.errors import IntentConflict, OutcomeUnknown
from outlive.effects.model import Effect, EffectState, Undoing
from outlive.effects.tables import calls, effects
from outlive.kernel import citations
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.effects.call import Call
from outlive.kernel.marks import Order, Trace
from outlive.kernel.places import place_id, tool_call_key
from outlive.runs import family, journal
from outlive.runs.model import ENDED, Caller, RunStatus, StepKind
from outlive.runs.tables import run_key, runs, steps


def _brief(value: Any) -> str:
    text = json.dumps(values.plain(value), ensure_ascii=False)
    return text if len(text) <= 2000 else f"{text[:2000]}…"


def describe(effect: Effect) -> str:
    call = f"{effect.name}({_brief(effect.args)})" if effect.args else effect.name
    if effect.undone:
        return f"{call} was done, and has since been undone."
    if effect.state is EffectState.COMPLETED:
        gone = effect.removed or effect.error or "result" in effect.damaged
        result = "its result is not available" if gone else f"it returned {_brief(effect.result)}"
        return f"{call} was done; {result}."
    if effect.state in (EffectState.UNKNOWN, EffectState.STARTED):
        return (
            f"The outcome of {call} is unknown: it was sent, and may or may not have happened. "
            f"Do not retry it. It has to be checked and settled first (effect {effect.id})."
        )
    return f"{call} was not done. {effect.error or ''}".strip()


def unknown(store: Store, row: Row, preface: str = "") -> OutcomeUnknown:
    effect = states.view(store, row)
    return OutcomeUnknown(preface + describe(effect), effect)


def conflict(call: Call, row: Row) -> IntentConflict:
    effect = states.view(call.store, row)
    what = ", ".join(call.differences(effect.args)) if row.name == call.name else "its tool"
    return IntentConflict(
        f"Conflict: this call was not sent. An earlier call for {call.intent} differs in {what}. "
        f"{describe(effect)}",
        effect,
    )


class Truth(StrEnum):
    DONE = "done"
    NOT_RUN = "not run"
    UNKNOWN = "unknown"


class CallOutcome(Record):
    """What became of a tool call that has no result in the transcript."""

    truth: Truth
    text: str
    """The result to put there."""


class _Met(NamedTuple):
    """What a tool call came to, itself and through the runs that it started."""

    effects: dict[str, Effect]
    open_runs: dict[bytes, Row]


_tree = family.tree_of(bindparam("run", type_=runs.c.key.type))
_OPEN_IN_TREE = Query(
    select(runs).join(_tree, _tree.c.key == runs.c.key).where(runs.c.status.not_in(sorted(ENDED)))
)
_MET_IN_TREE = Query(
    select(effects)
    .join(calls, calls.c.effect == effects.c.key)
    .join(_tree, _tree.c.key == calls.c.run)
    .order_by(effects.c.created_at)
)

_UNTRACED = CallOutcome(
    truth=Truth.UNKNOWN,
    text="This call was interrupted, and its outcome is unknown: it may or may not have been run. "
    "Check before repeating it.",
)


async def call_outcomes(
    store: Store,
    caller: Caller,
    call_ids: Collection[str],
    run_ids: Sequence[str] = (),
    *,
    reused: Collection[str] = (),
) -> dict[str, CallOutcome]:
    """For each of a thread's open calls, by id, what its effects show.

    Models reuse ids, so give the runs that the calls belong to. Without any, they are taken for
    calls of the application's own runner, under which a tool may have done anything unrecorded.
    An id that is `reused` in the thread stands for the call in the last run's latest reply.
    """
    once = [id for id in call_ids if id not in reused or not run_ids]
    met = await _effects_met(store, caller, once, run_ids)
    if again := [id for id in call_ids if id not in met]:
        since = await _latest_reply(store, run_key(caller.tenant, run_ids[-1]))
        met |= await _effects_met(store, caller, again, run_ids[-1:], lambda t: t.order > since)
    for call_id, found in met.items():
        await _screen(store, found, current_attempt() if run_ids else None, (call_id,))
    return {
        call_id: _outcome(found) if found.effects or run_ids else _UNTRACED
        for call_id, found in met.items()
    }


async def _screen(store: Store, met: _Met, attempt: Attempt | None, path: tuple[str]) -> None:
    shown = await flow.arun(citations.quotable(store, list(met.effects.values()), attempt, path))
    met.effects.update(zip(met.effects, shown, strict=True))


async def _latest_reply(store: Store, run: bytes) -> Order:
    """When the run's outermost agent got it."""
    query = select(steps.c.trace).where(steps.c.run == run, steps.c.kind == StepKind.MODEL)
    rows = await flow.arun(store.read(lambda tx: tx.all(query), single=True))
    traces = [Trace.unpack(row.trace) for row in rows if row.trace]
    return max(((-len(one.path), one.order) for one in traces), default=(0, (0, 0)))[1]


async def effects_behind(
    attempt: Attempt,
    call_ids: Collection[str],
    besides: Effect | None = None,
    places: Collection[str] = (),
) -> str:
    """What these calls of the run may have done, in words for a model that hears of a failure.

    With the names of `places`, only what they did in those.
    """
    ids = set(map(place_id, places))

    def counts(trace: Trace) -> bool:
        return not ids or not ids.isdisjoint(trace.path)

    met = await _effects_met(attempt.store, attempt.caller, call_ids, [attempt.run_id], counts)
    if besides is not None:
        for found in met.values():
            found.effects.pop(besides.id, None)
    for call_id, found in met.items():
        await _screen(attempt.store, found, attempt, (call_id,))
    outcomes = map(_outcome, met.values())
    return " ".join(one.text for one in outcomes if one.truth is not Truth.NOT_RUN)


def undone_lately(attempt: Attempt) -> Flow[str | None]:
    """The transcript still shows it as done. It is told until a run completes that has heard it."""
    store, row = attempt.store, attempt.row

    def read(tx: Tx) -> list[Effect]:
        completed = select(runs.c.created_at).where(
            runs.c.turn == row.turn,
            runs.c.position < row.position,
            runs.c.status == RunStatus.COMPLETED,
        )
        since = tx.scalar(completed.order_by(runs.c.position.desc()).limit(1)) or 0
        tree = (run for key in attempt.undone_before for run in family.attached(tx, key))
        return [
            states.view(store, effect)
            for run in tree
            for effect in tx.find(effects, run=run.key)
            if effect.undoing == Undoing.DONE and effect.updated_at >= since
        ]

    undone = (yield from store.read(read)) if attempt.undone_before else []
    told = list(map(describe, (yield from citations.quotable(store, undone, None))))
    return " ".join(["Earlier in this conversation:", *told]) if told else None


async def _effects_met(
    store: Store,
    caller: Caller,
    call_ids: Collection[str],
    run_ids: Collection[str],
    counts: Callable[[Trace], bool] = lambda _: True,
) -> dict[str, _Met]:
    if not (keys := {tool_call_key(caller, call_id): call_id for call_id in call_ids}):
        return {}
    query = (
        select(calls.c.tool_call, calls.c.trace, effects)
        .join(effects, effects.c.key == calls.c.effect)
        .where(calls.c.tool_call.in_(keys))
        .order_by(effects.c.created_at)
    )
    own = [run_key(caller.tenant, id) for id in run_ids]
    query = query.where(calls.c.run.in_(own) if own else calls.c.run.is_(None))
    started = (
        select(steps.c.request, steps.c.detail, steps.c.trace)
        .where(steps.c.run.in_(own), steps.c.name == journal.CHILD, steps.c.request.in_(keys))
        .order_by(steps.c.seq)
    )

    def read(tx: Tx) -> dict[str, _Met]:
        met = {call_id: _Met({}, {}) for call_id in call_ids}

        def add(to: _Met, row: Row) -> None:
            to.effects[row.key.hex()] = states.view(store, row)

        for row in tx.all(query):
            if row.trace is None or counts(Trace.unpack(row.trace)):
                add(met[keys[row.tool_call]], row)
        for note in tx.all(started) if own else ():
            if counts(Trace.unpack(note.trace)):
                found, run = met[keys[note.request]], bytes.fromhex(note.detail)
                # First, or one that ended in between would be missed with its last effect.
                found.open_runs.update((row.key, row) for row in tx.all(_OPEN_IN_TREE, run=run))
                for row in tx.all(_MET_IN_TREE, run=run):
                    add(found, row)
        return met

    return await flow.arun(store.read(read))


def _outcome(met: _Met) -> CallOutcome:
    reached = {effect.state for effect in met.effects.values()}
    if met.open_runs or reached & {EffectState.UNKNOWN, EffectState.STARTED}:
        truth = Truth.UNKNOWN
    else:
        truth = Truth.DONE if EffectState.COMPLETED in reached else Truth.NOT_RUN
    going_on = (
        f"It started run {run.id} of {run.agent}, which has not ended. Do not start that again."
        for run in met.open_runs.values()
    )
    told = " ".join([*map(describe, met.effects.values()), *going_on])
    told = told or "It was not run to its end, and sent no guarded effect."
    return CallOutcome(truth=truth, text=f"This call was interrupted. {told}")
