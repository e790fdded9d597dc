"""Ledgers with one safeguard taken out, to show that the suite notices. Pass one as `setup`.

`conformance/tests/test_broken.py` names, for each, a case that it must fail and that the sound
ledger passes.
"""

import secrets
import time
from collections import Counter
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from outlive import values
from outlive.base import background, flow
from outlive.base.names import digest, new_id
from outlive.db import Row, Tx, backend
from outlive.effects import states
from outlive.effects.model import EffectState
from outlive.effects.tables import effects
from outlive.kernel import child, child_records, child_waits, children, durable, send_gate, undo_run
from outlive.kernel.admission import Admission
from outlive.kernel.attempt import Attempt
from outlive.kernel.effects import effect_undo, guard, outcomes, sending, starting
from outlive.kernel.effects.call import Call
from outlive.kernel.execution import Execution
from outlive.kernel.program import Program
from outlive.kernel.trail import Trail
from outlive.notices import outbox
from outlive.retention import tombstones
from outlive.runs import gates, journal, turns
from outlive.runs.api import Following
from outlive.runs.claims import Claim
from outlive.runs.tables import runs
from outlive.runs.tenure import Tenure
from outlive.schedules import api as scheduling
from outlive.schedules.tables import schedules
from outlive.usage import budgets
from outlive.usage import tables as usage_tables
from outlive.waits import signals
from outlive.waits.asking import Question


def _replace(owner: object, name: str, new: object) -> None:
    """For the rest of the process. It fails if the name has gone."""
    patch.object(owner, name, new).start()


def no_commit_before_the_effect() -> None:
    """An effect's start is committed only with its result."""

    def start(self: Any) -> Any:
        return sending.transact(self._call, self._call.pack(), self._body)

    _replace(guard._Guard, "_start", start)


def no_fencing() -> None:
    """A write is taken from whoever once owned the run."""
    numbering = runs.update().values(last_seq=runs.c.last_seq + 1)

    def note(tx: Tx, run: bytes, kind: Any, name: str, **entry: Any) -> None:
        tx.execute(numbering.where(runs.c.key == run))
        numbered = tx.get(runs, key=run)
        entry = {k: v for k, v in entry.items() if k not in ("claim", "lease", "check", "heard")}
        journal.add(tx, run, numbered, kind, name, **{"detail": None, **entry})

    _replace(journal, "note", note)
    _replace(Tenure, "check", lambda self, tx: None)


def unknown_is_retryable() -> None:
    """An effect that did not report back is taken not to have happened."""

    def doubt(tx: Tx, row: Row, why: str, **columns: Any) -> Row:
        return states.move(tx, row, EffectState.RETRYABLE, why, **columns)

    _replace(states, "doubt", doubt)


def doubt_is_forgotten() -> None:
    """A resend's "not applied" is believed, though an earlier attempt may have been applied."""
    record = outcomes.record

    def forget(tx: Tx, call: Call, started: Row, *outcome: Any) -> Row:
        tx.update(effects, {"key": started.key}, doubt=False)
        return record(tx, call, started, *outcome)

    _replace(outcomes, "record", forget)


def key_from_all_arguments() -> None:
    """An effect is identified by everything that the model wrote."""
    key = property(lambda call: digest("arguments", call.name, values.canonical(call.args)))
    _replace(Call, "intent_key", key)


def lost_reply_is_a_rollback() -> None:
    """A commit that PostgreSQL did not confirm is made again."""
    from outlive.db.postgres import Postgres

    transact = Postgres._transact

    def forget(self: Postgres, op: Any, shard: int, _: Any, *rest: Any) -> Any:
        return transact(self, op, shard, [], *rest)

    _replace(Postgres, "_transact", forget)


def each_process_has_its_own_clock() -> None:
    """A lease is judged by the clock of whoever looks at it."""
    _replace(Tx, "now", property(lambda tx: time.time()))


def approval_usable_twice() -> None:
    """An approval stands for its tool for the rest of the run."""

    def id_in(question: Question, run: bytes) -> str:
        return digest("wait", run.hex(), question.tool).hex()[:32]

    _replace(Question, "id_in", id_in)


def a_replay_forgets_that_it_asked_again() -> None:
    """The wait that follows a refused edit is known only to the process that opened it."""
    id_in, own = Question.id_in, new_id()

    def forgetful(question: Question, run: bytes) -> str:
        return id_in(replace(question, after=question.after and question.after + own), run)

    _replace(Question, "id_in", forgetful)


def any_signal_wakes() -> None:
    """A wait takes the first signal of its name, however old or used."""
    first_after = signals.first_after
    _replace(signals, "first_after", lambda tx, tenant, event, _: first_after(tx, tenant, event, 0))


def signals_are_not_kept() -> None:
    """A signal reaches only the waits that are open when it is sent."""
    _replace(signals, "first_after", lambda *_: None)


def timers_begin_anew() -> None:
    """A replay does not find the wait that it opened before."""
    _replace(Question, "id_in", lambda question, run: secrets.token_hex(16))


def streams_start_afresh() -> None:
    """A streamed attempt does not look at the run's record, so that it has all events to show."""
    execute = Execution._execute

    async def forget(self: Execution) -> Any:
        if self.attempt.emit is not None:
            self.attempt.trail = Trail(Claim(self.attempt.row, None, None))
            _replace(self.attempt, "recorded", lambda key, **_: None)
        return await execute(self)

    _replace(Execution, "_execute", forget)


def followers_leave_early() -> None:
    """Having caught up with a run is taken for its end."""
    read = Following._read
    _replace(Following, "_read", lambda self, tx: (*read(self, tx)[:2], True))


def no_tombstone_for_an_effect() -> None:
    """A removed effect is deleted outright."""
    bury = tombstones.bury_effect

    def delete(tx: Tx, effect: Row) -> None:
        bury(tx, effect)
        tx.delete(effects, key=effect.key)

    _replace(tombstones, "bury_effect", delete)


def no_tombstone_for_a_run() -> None:
    """A removed run is deleted outright."""
    bury = tombstones.bury_run

    def delete(tx: Tx, run: Row) -> None:
        bury(tx, run)
        tx.delete(runs, key=run.key)

    _replace(tombstones, "bury_run", delete)


def any_version_is_served() -> None:
    """A run is continued by whatever code has its agent's name."""
    _replace(Program, "serves", lambda self, run: run.agent == self.name)


def any_build_may_write() -> None:
    """The oldest build that the database admits is not heeded."""
    _replace(backend, "BUILD", float("inf"))


def children_start_anew() -> None:
    """A replay does not know the child that it started before."""
    place_run = children.place_run

    def forget(store: Any, agent: str, run_id: str | None, *args: Any, **kwargs: Any) -> Any:
        return place_run(store, agent, run_id or new_id(), *args, **kwargs)

    _replace(durable, "place_run", forget)
    _replace(send_gate, "hold", lambda *_, **__: iter(()))  # or the run would stop as diverged


def order_is_not_recorded() -> None:
    """`as_completed` asks the children themselves on every replay."""
    _replace(child, "recorded", lambda entry, work, codec: work)


def parents_do_not_park() -> None:
    """An awaited child that waits is handed to its parent as it is."""

    def as_called(self: child_records.Offspring, timeout: float | None) -> Any:
        waiter = yield from child_records._waiter(self._attempt, [self._kin])
        yield from background.awaiting(lambda: child_waits.next_of(self._attempt, waiter))
        return (yield from self._read())[0]

    _replace(child_records.Offspring, "as_called", as_called)


def cancelling_stops_at_the_parent() -> None:
    """A run is cancelled without its descendants."""
    lock_tree = turns.lock_tree
    _replace(turns, "lock_tree", lambda tx, run: lock_tree(tx, run)[:1])


def undone_oldest_first() -> None:
    """Effects are taken back in the order in which they were sent."""
    subjects = undo_run.subjects
    _replace(undo_run, "subjects", lambda *args: subjects(*args)[::-1])


def unknown_is_not_undone() -> None:
    """An undo passes over an effect that did not report back."""

    def as_it_is(attempt: Attempt, policy: Any, key: bytes) -> Any:
        return attempt.store.read(lambda tx: tx.get(effects, key=key))

    _replace(effect_undo, "_settled", as_it_is)


def undone_is_free_to_its_replay() -> None:
    """A replay looks its effect up by the intent alone, which the undo has freed."""
    _replace(Call, "may_be_replayed", False)
    _replace(starting, "_is_being_undone", lambda *_: False)  # or that would hold the replay up


def undone_runs_go_on() -> None:
    """A failed run is retried although it has been undone."""
    revive = Admission._revive

    def regardless(self: Admission, tx: Tx, run: Row) -> Row:
        return revive(self, tx, tx.change(runs, run, undo=None))

    _replace(Admission, "_revive", regardless)


def each_process_counts_its_own_runs() -> None:
    """A slot is taken only if this process has taken it."""

    def own(tx: Tx, store: Any, bucket: gates.Bucket, recover: Any) -> list[bytes]:
        rows = tx.all(gates._OCCUPANTS, bucket=bucket.key)
        return [row.key for row in rows if row.owner == store.database.backend.owner]

    _replace(gates, "_occupants", own)


def the_dead_keep_their_slots() -> None:
    """Whoever asks for a slot does not look whether its owner lives."""
    occupants = gates._occupants

    def all_of_them(tx: Tx, store: Any, bucket: gates.Bucket, recover: Any) -> list[bytes]:
        kept: list[Row] = []
        return [*occupants(tx, store, bucket, kept.append), *(row.key for row in kept)]

    _replace(gates, "_occupants", all_of_them)


def starts_are_counted_in_memory() -> None:
    """A new process begins a new period."""
    started, own = gates._started, Counter[bytes]()

    def in_memory(tx: Tx, run: Row, bucket: gates.Bucket) -> tuple[int, int, float]:
        used, number, opens_at = started(tx, run, bucket)
        own[bucket.key] += 1
        return min(used, own[bucket.key] - 1), number, opens_at

    _replace(gates, "_started", in_memory)


def each_attempt_has_its_own_budget() -> None:
    """What earlier attempts used is not held against a run."""
    declare = budgets.declare

    def afresh(tx: Tx, run: Row, budget: Any) -> bytes | None:
        tx.update(usage_tables.budgets, {"run": run.key}, tokens=0, model_calls=0, micros=0)
        return declare(tx, run, budget)

    _replace(budgets, "declare", afresh)


def declaring_ends_a_pause() -> None:
    """A schedule that is declared again is due again."""
    declare = scheduling.declare

    def unpause(tx: Tx) -> None:
        paused = schedules.update().where(schedules.c.paused.is_not(None))
        tx.execute(paused.values(paused=None, due_at=tx.now + schedules.c.every))

    def afresh(store: Any, *args: Any) -> Any:
        yield from store.write(unpause)
        return (yield from declare(store, *args))

    _replace(scheduling, "declare", afresh)


def notices_follow_their_change() -> None:
    """A notice is kept in memory, and committed after its process's next attempt."""
    post, perform = outbox._post, Execution.perform
    kept: list[Any] = []

    def commit(tx: Tx) -> None:
        while kept:
            args, about = kept.pop(0)
            post(tx, *args, **about)

    async def perform_and_post(self: Execution, **how: Any) -> Any:
        ending = await perform(self, **how)
        await flow.arun(self.attempt.store.write(commit, fenced=False))
        return ending

    _replace(outbox, "_post", lambda tx, *args, **about: kept.append((args, about)))
    _replace(Execution, "perform", perform_and_post)
