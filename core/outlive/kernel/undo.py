"""`runs.undo`, `effects.undo` and `current_run().undo`: asking for it, and telling how it went."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from outlive.base import background, flow, telemetry
from outlive.base.flow import Flow, operation
from outlive.base.names import check_name
from outlive.db import Row, Store, Tx
from outlive.db.once import Once, Token, is_repeat
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.effects import states
from outlive.effects.api import Effects, find_effect
from outlive.effects.declared import Declared
from outlive.effects.model import Effect, Undo, Undoing
from outlive.effects.tables import effects
from outlive.errors import UsageError
from outlive.kernel import children, once_writes, undo_run
from outlive.kernel.admission import Admission
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.child_records import Offspring
from outlive.kernel.driving import drive_undo
from outlive.kernel.program import Host, store_of
from outlive.runs import family, turns, undo_requests
from outlive.runs.able_workers import AbleWorkers
from outlive.runs.api import Runs
from outlive.runs.model import ENDED, RunStatus, StepKind
from outlive.runs.new_rows import Request
from outlive.runs.tables import run_key, runs
from outlive.runs.undo_requests import IsThrough
from outlive.runs.views import find, view


def may_be_undone(declared: Declared, effect: Row) -> bool:
    is_left = effect.undoing != Undoing.DONE and effect.call is not None
    return is_left and (effect.undoer is not None or declared.has_undo(effect.name))


def _is_through(declared: Declared, tx: Tx, store: Store, undo: Row) -> bool:
    return not any(may_be_undone(declared, row) for row in undo_run.subjects(tx, store, undo))


def _report(declared: Declared, tx: Tx, store: Store, undo: bytes) -> Undo:
    run = tx.get(runs, key=undo)
    lists: dict[str, list[Effect]] = {"undone": [], "pending": [], "standing": []}
    for row in undo_run.subjects(tx, store, run):
        left = "pending" if run.status not in ENDED and may_be_undone(declared, row) else "standing"
        lists["undone" if row.undoing == Undoing.DONE else left].append(states.view(store, row))
    return Undo.model_validate({"run": view(tx, store, run), **lists})


def can_do_here(declared: Declared, version: str, rows: list[Row], is_served: bool) -> bool:
    has_code = version in declared.agents or all(map(declared.knows, rows))
    return has_code or not (is_served or any(row.undoer for row in rows))


def refusal_of_run(run: Row) -> str | None:
    if run.request is not None and run.agent != undo_requests.AGENT:
        return None
    why = "was removed" if run.request is None else "is itself an undo"
    return f"Run {run.id!r} {why}, so it cannot be undone."


def refusal_of_effect(effect: Row) -> str | None:
    if effect.undoes is None:
        return None
    return f"Effect {effect.key.hex()} is itself an undo. Call the original again."


def version_for(tx: Tx, effect: Row) -> str:
    """That of the run which undoes this effect alone."""
    run = effect.run and tx.get(runs, key=effect.run)
    return run.agent if run else undo_requests.of_lone_effect(effect.name, effect.undoer)


@dataclass(frozen=True)
class Undoer:
    ledger: Host
    by: str
    vet: Callable[[Tx], None] = field(default=lambda _: None)
    """It may refuse, by raising. Nothing more can be sent between that and the undo."""
    prefers_worker: bool = False

    def run(self, id: str) -> Flow[Undo]:
        store, attempt = store_of(self.ledger), current_attempt()
        tenant, decider = store.tenant, Decider(store, check_name(self.by, "by"))
        if attempt is not None and attempt.key == run_key(tenant, id):
            raise UsageError("A run undoes itself with current_run().undo().")

        def ask(tx: Tx, is_through: IsThrough) -> Row:
            run, *_ = turns.lock_tree(tx, find(tx, tenant, id))
            if refusal := refusal_of_run(run._replace(id=id)):
                raise UsageError(refusal)
            decider.check(tx, "run", id)
            self.vet(tx)
            before = turns.cancel(tx, run, may_undo=False)
            run = undo_requests.ask_for_run(tx, before, self.by, is_through)
            if run.undo == before.undo:
                decider.check(tx, "run", id, repeats=[Action.UNDO])
            else:
                decider.note(tx, Action.UNDO, Subject.of_run(run))
            undo_run.stop_work(tx, undo := tx.get(runs, key=run.undo), run.key)
            return undo

        return self._carry_out(store, id, ask, lambda tx: find(tx, tenant, id))

    def effect(self, id: str) -> Flow[Undo]:
        store = store_of(self.ledger)
        tenant, decider = store.tenant, Decider(store, check_name(self.by, "by"))

        def ask(tx: Tx, is_through: IsThrough) -> Row:
            row = tx.get(effects, key=find_effect(tx, tenant, id).key, lock=True)
            if refusal := refusal_of_effect(row):
                raise UsageError(refusal)
            decider.check(tx, "effect", id)
            self.vet(tx)
            what = {"effect": id, "by": self.by}
            undo = undo_requests.ask(tx, row, version_for(tx, row), what, is_through)
            if undo.created_at != tx.now:
                decider.check(tx, "effect", id, repeats=[Action.UNDO_EFFECT])
            elif row.call is not None:
                decider.note(tx, Action.UNDO_EFFECT, Subject.of_effect(row))
            undo_requests.reserve(tx, undo, [row])
            return undo

        return self._carry_out(store, id, ask, lambda tx: find_effect(tx, tenant, id))

    def _carry_out(
        self,
        store: Store,
        id: str,
        ask: Callable[[Tx, IsThrough], Row],
        subject: Callable[[Tx], Row],
    ) -> Flow[Undo]:
        """A run asks once, and its replay is told what came of that, since it has acted on it."""
        declared, attempt = self.ledger._declared, current_attempt()

        def ask_once(tx: Tx, token: Token | None) -> bytes:
            if not is_repeat(token):
                return bytes(ask(tx, partial(_is_through, declared, tx, store)).key)
            if (earlier := subject(tx).undo) is None:
                raise UsageError(f"An earlier try has asked to undo {id}, which was refused.")
            return bytes(earlier)

        once = Once("undo", [store.tenant, id], binds=True)
        key = yield from once_writes.write(store, once, ask_once)
        if attempt is None or (place := attempt.locate()) is None:
            return (yield from self._see_through(store, key))
        name, lists = place.key("undone", key.hex()), ("undone", "pending", "standing")
        if (then := attempt.recorded(name)) is None:
            report = yield from self._see_through(store, key)
            # Ids alone, since the effects may be another user's, whom erasure has to reach.
            ids = {which: [effect.id for effect in getattr(report, which)] for which in lists}
            outline = {"status": str(report.status), **ids}
            yield from attempt.record.flow(name, outline, kind=StepKind.NOTE, name="undo report")
            return report

        def as_then(tx: Tx) -> Undo:
            run = view(tx, store, tx.get(runs, key=key))
            found = {
                which: [
                    states.view(store, find_effect(tx, store.tenant, x)) for x in then.value[which]
                ]
                for which in lists
            }
            run = run.model_copy(update={"status": RunStatus(then.value["status"])})
            return Undo.model_validate({"run": run, **found})

        return (yield from store.read(as_then))

    def _see_through(self, store: Store, key: bytes) -> Flow[Undo]:
        """Here, if this process has the functions. Otherwise a worker that has them does it."""
        declared = self.ledger._declared
        undo = yield from store.read(lambda tx: tx.get(runs, key=key), single=True)

        def look(tx: Tx) -> tuple[list[Row], bool]:
            return undo_run.subjects(tx, store, undo), bool(
                AbleWorkers(tx, store.database).serving(undo)
            )

        rows, is_served = yield from store.read(look)
        is_left = is_served and self.prefers_worker
        if not is_left and can_do_here(declared, undo.version, rows, is_served):
            yield from background.awaiting(lambda: drive_undo(declared, store, undo.key))
        self.ledger._nudge_workers()
        return (yield from store.read(lambda tx: _report(declared, tx, store, undo.key)))


class _Looking(Store):
    """A parent that looks its child up may fall back, and then the child must not be continued."""

    @classmethod
    def at(cls, store: Store) -> Store:
        return cls(store.database, store.own_tenant, pinned=store.pinned)

    @property
    def tenant(self) -> str:
        """Every operation asks for it, in its caller's context."""
        if (attempt := current_attempt()) is not None:
            attempt.trail.has_looked = True
        return super().tenant


class UndoableRuns(Runs):
    """Reads and steers a tenant's runs, from any process."""

    def __init__(self, ledger: Host) -> None:
        super().__init__(_Looking.at(store_of(ledger)))
        self._ledger, self._write_once = ledger, once_writes.write

    @operation
    def undo(self, id: str, *, by: str) -> Flow[Undo]:
        """Take back what a run and its children have sent, newest first. An open run is cancelled.

        Effects that the run only met, because another run had sent them, are left alone. Asking
        again goes on with what is left. This process does the work if it has the `undo` functions,
        and otherwise a worker of the run's agent does.

        The run cannot be retried afterwards, because its record no longer says what is so. If it is
        among its thread's last 50 runs, the thread's next run first lets the undo finish, unless
        that waits, and its model is told what was taken back.
        """
        return Undoer(self._ledger, by).run(id)


class UndoableEffects(Effects):
    """Reads a tenant's effects, settles those that are unknown, and takes them back."""

    def __init__(self, ledger: Host) -> None:
        super().__init__(_Looking.at(store_of(ledger)))
        self._ledger, self._write_once = ledger, once_writes.write

    @operation
    def undo(self, effect: Effect | str, *, by: str) -> Flow[Undo]:
        """Take one effect back. Its run is left as it is, and does not send it again."""
        id = effect.id if isinstance(effect, Effect) else effect
        return Undoer(self._ledger, by).effect(id)


async def finish_earlier(declared: Declared, attempt: Attempt) -> None:
    """Before a thread's next run, which would otherwise count on what is about to be taken back."""
    store, row = attempt.store, attempt.row

    def read(tx: Tx) -> list[Row]:
        found = undo_requests.before(tx, row)
        callers = {run.key for run in family.ancestors(tx, row)} if found else set()
        return [earlier for earlier in found if earlier.undo not in callers]

    may_have_any = row.position > 1 and declared.undoable()
    for earlier in await flow.arun(store.read(read, single=True)) if may_have_any else ():
        attempt.undone_before.append(earlier.key)
        if earlier.status not in ENDED and earlier.version in declared.agents:
            await drive_undo(declared, store, earlier.undo)


def undo_so_far(declared: Declared, attempt: Attempt) -> Flow[Undo]:
    """The undo is the run's child, so it is asked for once, and the run parks while it waits."""
    store, row = attempt.store, attempt.row
    attempt.require_place("An undo")
    placed = children.place_run(store, undo_requests.AGENT, None, children.Asked())
    what = {"run": attempt.key.hex(), "by": f"run {attempt.run_id}"}
    inherited = {"parent": attempt.key, "detached": True, "heard": row.heard}
    request = Request.of_job(
        row.tenant,
        placed.run_id,
        undo_requests.AGENT,
        row.agent,
        row.user_id,
        what,
        telemetry.traceparent(),
        **inherited,
    )
    program = undo_run.program_of(declared, row.agent)
    child = Offspring(Admission(program, store, placed, request), is_awaited=True)
    yield from child.start(is_bounded=False)
    yield from child.wait.flow()
    report = store.read(lambda tx: _report(declared, tx, store, child._key))
    return (yield from attempt.first_seen(f"report {placed.run_id}", "undo", report))
