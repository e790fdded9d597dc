"""`current_run().plan`. Each change is committed as it is made, and not again on replay."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from outlive import values
from outlive.base.flow import Flow, call, operation
from outlive.db.records import member
from outlive.kernel import send_gate
from outlive.kernel.attempt import Attempt
from outlive.kernel.entries import Entry
from outlive.kernel.marks import A_START, TOLD_OF, label_of
from outlive.kernel.places import Place, at
from outlive.plans import changes
from outlive.plans.model import Plan, PlanStepStatus
from outlive.runs.model import StepKind

_CHANGE = label_of(StepKind.PLAN, "")


class Planner:
    """A run's own list of what it means to do. Each change is committed as it is made.

    ```python
    plan = current_run().plan
    plan.set("Move the account", ["export", {"id": "import", "depends_on": ["export"]}])
    archive = plan.do("export", export_account)
    plan.do("import", import_account, archive)
    ```

    For a model to keep a plan, add the adapter's `*plan_tools` to its tools. A model that takes up
    an interrupted run is shown the stored plan, in one user message after all that it has seen. The
    message stays there for the rest of the run, so that a provider's cached or signed prefix holds.
    It is not added to the history.

    Changing a step costs the same in a plan of any size, because a plan of over 16 KB is written
    whole only by `set` and at the end of each attempt. In between, a process with an older Outlive
    shows it as it last was. If that process takes the run over after a crash, it fails the run with
    an error that names `PlanThatNeedsANewerOutlive`: upgrade, and retry the run.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @operation
    def get(self) -> Flow[Plan | None]:
        """The plan as it is stored now, or None if the run has none."""
        self._may_skip()
        plan = yield from self._load()
        return plan and self._attempt.plan.lend(plan)

    def _load(self) -> Flow[Plan | None]:
        keeper = self._attempt.plan
        with self._attempt.needing("The plan"):
            return keeper.keep((yield from self._attempt.store.read(keeper.read)))

    def _may_skip(self) -> None:
        """Code that reads its plan may go on from there, and skip what it did for earlier steps."""
        trail, place = self._attempt.trail, self._attempt.locate()
        if place is None:
            return
        trail.enter(place)
        trail.last_met = None
        is_first_look = self._attempt.number > 1 and trail.planned_until == (0, 0)
        if trail.owes(place.scope) or is_first_look:
            changes = (mark.first for mark in trail.under(place.scope) if mark.label == _CHANGE)
            last = max(changes, default=(0, 0))
            trail.planned_until = max(trail.planned_until, last, (0, 1))
            done = (
                mark
                for mark in trail.owed(place.scope)
                if mark.result or mark.error or mark.once or not mark.pins or mark.label == A_START
            )
            trail.excuse(mark for mark in done if mark.first <= last)

    @operation
    def briefing(self) -> Flow[str | None]:
        """What to show a model that takes up this run again, if the run has a plan."""
        plan = (yield from self._load()) if self._attempt.number > 1 else None
        if plan is None:
            return None
        return (
            "This task was interrupted and is being continued. Below is its stored plan. "
            f"Do not repeat steps that are done.\n{plan.describe()}"
        )

    @operation
    def set(self, objective: str, steps: Iterable[changes.StepLike]) -> Flow[Plan]:
        """Make or revise the plan. A step is a `PlanStep`, a dict of its fields, or just its id.

        Steps that keep their ids keep their progress, and a finished step stays even if it is left
        out.
        """
        parsed = changes.parse_steps(steps)
        return self._lent(self._change(changes.SET, [objective, parsed], [objective, parsed]))

    @operation
    def provide(self, /, **inputs: Any) -> Flow[Plan]:
        """Store inputs that steps name in their `requires`."""
        return self._lent(self._change(changes.INPUT, inputs, inputs))

    @operation
    def mark(self, step: str, status: str, result: Any = None) -> Flow[Plan]:
        """Set a step's status. It starts or ends only after its dependencies and inputs."""
        to = member(PlanStepStatus, status, "status")
        return self._lent(self._change(to, step, result))

    @operation
    def do(self, step: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Flow[Any]:
        """Carry out a step with `fn` and store its result. A finished step only returns that."""
        attempt, label = self._attempt, f"step {step!r} of the plan"
        outer = attempt.locate()
        place = Place(f"plan:{step}", outer=outer)
        around = outer or Place("plan")
        spot = attempt.trail.at(around, around.key("plan", "do", step), label)
        entry = Entry(attempt, spot, StepKind.STEP, step, inside=place.name)
        yield from entry.recall_error()
        stored = changes.existing((yield from self._load())).step(step)
        if stored.finished:
            attempt.trail.pass_over(place)
            return copy.deepcopy(stored.result)
        attempt.trail.enter(place)
        attempt.proceed(beside_pauses=attempt.trail.owes(place.id))
        with at(place):
            yield from self._change(PlanStepStatus.STARTED, step, None)
            try:
                result = yield from call(lambda: fn(*args, **kwargs))
            except Exception as error:
                if not place.halted:
                    yield from entry.keep_error.flow(error)
                raise
            yield from send_gate.settle(attempt, place, label)
            yield from self._change(PlanStepStatus.DONE, step, result)
        return result

    def _lent(self, change: Flow[Plan]) -> Flow[Plan]:
        return self._attempt.plan.lend((yield from change))

    def _change(self, name: str, about: Any, given: Any) -> Flow[Plan]:
        """The arguments are those of `changes.apply`."""
        attempt, keeper = self._attempt, self._attempt.plan
        place = attempt.require_place("A change to the plan")
        spot = attempt.trail.at(place, place.key("plan", name, values.canonical(about)), _CHANGE)
        if attempt.has_record(spot.key):
            attempt.trail.meet(spot.key)
            return changes.existing((yield from self._load()))
        self._check_it_has_done_it(place, spot.key)
        with attempt.needing("The plan"):
            changed = yield from Entry(attempt, spot, StepKind.PLAN, name).keep.flow(
                changes.as_entry(name, values.plain(about), given),
                also=lambda tx: keeper.change(tx, name, about, given),
            )
        # Another task of this attempt may have recorded the same change meanwhile.
        return changes.existing(keeper.keep(changed) if changed else (yield from self._load()))

    def _check_it_has_done_it(self, place: Place, key: str) -> None:
        """Code that has skipped a step is given that one's send if the next step's is equal."""
        trail = self._attempt.trail
        met = trail.last_met
        if met is None or met.first > trail.planned_until or met.trace.path != place.path:
            return
        is_a_send = (met.sent or met.once) and met.trace.request is not None
        if not (is_a_send or (met.trace.anywhere or "").startswith(TOLD_OF)):
            return
        here = (mark for mark in trail.under(place.id) if mark.trace.path == place.path)
        after = min((m for m in here if m.first > met.first), key=lambda m: m.first, default=None)
        if after is not None and after.label == _CHANGE and after.trace.key != key:
            self._attempt.diverged(
                f"for a new step of its plan it took {met.label} from a finished one. Name the "
                "step in what is sent, or use plan.do"
            )
