"""Asking the service, through `reconcile`, what became of an unknown effect."""

import asyncio
import functools
import inspect
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from outlive.base import alarm, background, flow, telemetry
from outlive.base.flow import Flow
from outlive.base.telemetry import log
from outlive.db import Row, Store, Tx
from outlive.db.records import seconds
from outlive.effects import states
from outlive.effects.errors import StaleVerdict
from outlive.effects.model import Applied, Effect, EffectState, NotApplied, Verdict
from outlive.effects.policy import EffectPolicy, Reconcile
from outlive.effects.tables import calls, effects, trail
from outlive.errors import UnstorableValue
from outlive.runs import failures
from outlive.runs import status as run_status
from outlive.runs.model import ENDED, RunReason, RunStatus
from outlive.runs.tables import runs

_LONGEST_PAUSE = 900
LONGEST_ANSWER = 60
"""After this many seconds, `reconcile`'s silence is taken for "can't tell"."""
MOST_HANGING = 16
"""A thread cannot be stopped, so a `reconcile` that has left this many is not asked for now."""
_MOST_ANSWERS = 10
"""About one attempt. Beyond that, the trail's last answer gives way to the next."""


class _NoVerdict(NamedTuple):
    why: str
    detail: Any = None


def reconcile(
    store: Store, policy: EffectPolicy, row: Row, asked_at: float, *, by_name: bool = False
) -> Flow[Row]:
    """Ask once about an unknown effect, and return its row as it is afterwards.

    `asked_at` is the database's time from before the question: a "not applied" given while the
    request could still be on its way does not count, however late it is stored.

    A worker finds the policy `by_name` and fingerprint, which cannot see a global or a setting made
    later. So its "not applied" only continues the runs that wait, if any do, to ask their own.
    """
    verdict = yield from _ask(store, policy, row)
    quiet_from = row.began_at + seconds(policy.settle_after, "settle_after")
    too_early = isinstance(verdict, NotApplied) and asked_at < quiet_from
    if too_early:
        verdict = _NoVerdict("found not applied, but too early to count")
    elif isinstance(verdict, NotApplied) and row.retried:
        verdict = _NoVerdict("found not applied again, which is left to a person")

    def store_answer(tx: Tx) -> Row:
        answer, by = verdict, states.RECONCILE
        if by_name and isinstance(answer, NotApplied) and wake_parked(tx, row.key):
            answer = _NoVerdict("found not applied, which its run has to confirm")
        if isinstance(answer, Applied | NotApplied):
            try:
                spent = {"retried": True} if isinstance(answer, NotApplied) else {}
                return states.settle(tx, store, row.key, row.attempt, answer, by, **spent)
            except StaleVerdict:
                pass
            except UnstorableValue as error:
                current, text = tx.get(effects, key=row.key), store.pack(str(error), "The error")
                return states.complete(tx, current, states.FOUND_APPLIED, None, by=by, error=text)
        current = tx.get(effects, key=row.key, lock=True)
        if current.state != EffectState.UNKNOWN or current.attempt != row.attempt:
            return current
        if isinstance(answer, _NoVerdict):
            current = _note(tx, store, current, answer)
        due_at = quiet_from if too_early else next_check(tx.now, current)
        return tx.change(effects, current, due_at=due_at)

    return (yield from store.write(store_answer))


def _note(tx: Tx, store: Store, row: Row, answer: _NoVerdict) -> Row:
    """It is no change of the effect, so `updated_at`, which the pauses go by, stays as it is."""
    if row.call is None:
        return row
    detail = None if answer.detail is None else store.pack(answer.detail, "The answer")
    said = tx.find(trail, effect=row.key, attempt=row.attempt, actor=states.RECONCILE)
    last = max(said, key=lambda entry: entry.seq, default=None)
    if last is not None and (last.why, last.detail) == (answer.why, detail):
        return row
    if last is None or len(said) < _MOST_ANSWERS:
        return states.note(tx, row, answer.why, by=states.RECONCILE, detail=detail)
    tx.change(trail, last, at=tx.now, why=answer.why, detail=detail)
    return row


def may_judge(policy: EffectPolicy, row: Row, run: bytes | None) -> bool:
    """Whether a call's `reconcile` is the one that the effect was sent with, or its run's."""
    if policy.reconcile is None:
        return False
    is_own_run = run is not None and row.run == run
    return is_own_run or row.reconciler in (None, policy._reconciler(row.name))


def wake_parked(tx: Tx, effect: bytes, only: Callable[[Row], bool] = lambda _: True) -> bool:
    """Continue the runs that wait for an unknown effect. False if there is none."""
    tx.get(effects, key=effect, lock=True)
    found = False
    for call in tx.find(calls, effect=effect, blocked=True):
        run = tx.get(runs, key=call.run, lock=True)
        waits_for_else = run.status == RunStatus.WAITING and run.reason != RunReason.UNKNOWN
        if run.status not in ENDED and not waits_for_else and only(run):
            run_status.wake(tx, run)
            found = True
    return found


def next_check(now: float, row: Row) -> float:
    """The pause between questions doubles, since it is as long as the doubt is old."""
    return now + min(max(now - float(row.updated_at), 1), _LONGEST_PAUSE)


class _Question:
    """One call of `reconcile`, as a step of a flow."""

    def __init__(self, ask: Reconcile, effect: Effect) -> None:
        self._ask, self._effect = ask, effect
        self._overdue_at = time.monotonic() + LONGEST_ANSWER

    @property
    def is_overdue(self) -> bool:
        return self._overdue_at <= time.monotonic()

    def run(self) -> object:
        async def finish(answer: Awaitable[object]) -> object:
            return await asyncio.wait_for(answer, LONGEST_ANSWER)

        ask = functools.partial(self._ask, self._effect)
        # A script's `reconcile` may use what is tied to its thread, such as a SQLite connection.
        if alarm.is_available():
            answer: object = alarm.within(LONGEST_ANSWER, ask)
        else:
            answer = self._aside(ask).result(LONGEST_ANSWER)
        if not inspect.isawaitable(answer):
            return answer
        return background.on_thread(lambda: asyncio.run(finish(answer))).result(LONGEST_ANSWER)

    async def arun(self) -> object:
        async with asyncio.timeout(LONGEST_ANSWER):
            ask = functools.partial(self._ask, self._effect)
            answer = (
                ask() if flow.is_async(self._ask) else await asyncio.wrap_future(self._aside(ask))
            )
            return await answer if inspect.isawaitable(answer) else answer

    def _aside(self, question: Callable[[], object]) -> Future[object]:
        """Not in the loop's pool: runs need that, and the process cannot exit until it is idle."""
        name = self._effect.name
        hanging = sum(q._effect.name == name and q.is_overdue for q in tuple(_on_threads))
        if hanging >= MOST_HANGING:
            raise TimeoutError(f"{hanging} earlier calls of it have not returned.")

        def ask() -> object:
            try:
                return question()
            finally:
                _on_threads.discard(self)

        _on_threads.add(self)
        return background.on_thread(ask)


_on_threads: set[_Question] = set()
os.register_at_fork(after_in_child=_on_threads.clear)


def _ask(store: Store, policy: EffectPolicy, row: Row) -> Flow[Verdict | _NoVerdict | None]:
    ask = policy.reconcile
    if ask is None or row.call is None:
        return None
    try:
        question = _Question(ask, states.view(store, row, strict=True))
        verdict = yield question
        if question.is_overdue:  # a bare `except:` may have made a verdict of its interruption
            raise TimeoutError
    except Exception as error:
        telemetry.failure(f"reconcile for effect {row.key.hex()}, which stays unknown,", error)
        return _NoVerdict("raised an error", failures.describe(error))
    if verdict is None:
        return _NoVerdict("could not tell")
    if isinstance(verdict, Applied | NotApplied):
        return verdict
    log.error(
        "reconcile for %s must return Applied(result), NotApplied() or None, not a %s",
        row.name,
        type(verdict).__name__,
    )
    return _NoVerdict("returned no verdict", f"It returned a {type(verdict).__name__}.")
