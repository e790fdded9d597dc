"""`durable(workflow, ledger)`: the framework's engine, replayed from the top over the record."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Unpack

from agent_framework import (
    AgentResponseUpdate,
    Executor,
    Workflow,
    WorkflowConvergenceException,
    WorkflowEvent,
    WorkflowEventSource,
    WorkflowMessage,
    WorkflowRunResult,
    WorkflowRunState,
)

from outlive import Durable, NoAnswer, Run, UsageError
from outlive.adapter import (
    Attempt,
    DurableSettings,
    Finished,
    LedgerLike,
    Replay,
    StepKind,
    as_ledger,
    at,
    values,
)
from outlive_agent_framework import encoding, places, seams, speaking, wiring, workflow_probe
from outlive_agent_framework.engine import Engine
from outlive_agent_framework.history import FRAMEWORK
from outlive_agent_framework.holdings import agents_in, parts_in
from outlive_agent_framework.outlines import outline
from outlive_agent_framework.requests import Requests
from outlive_agent_framework.workflow_copy import REFUSED, Copier, is_random

_BY_THE_RECORD = "a run is continued from its record, with resume."
_STREAMS = "streams"


def is_workflow(value: object) -> bool:
    """Whether `DurableWorkflow` takes it, or has advice about it."""
    return isinstance(value, (Workflow, *REFUSED)) or callable(value)


class DurableWorkflow(Durable):
    """What `durable` returns for a workflow, with the methods of [`Durable`][outlive.Durable].

    Inner workflows and the sequential, concurrent, handoff, group chat and Magentic orchestrations
    all [continue after a crash][outlive_agent_framework.executors].

    - `run.output` is one `WorkflowRunResult` for the whole run. Read back later, it has only the
      outputs and intermediate outputs, which must be storable. `run.text` is the last output.
    - `stream` gives the workflow's events, and a continued run gives them again from the start.
      Agents give updates if the first attempt to record anything was streamed, and otherwise whole
      responses.
    - `options(run)` may return `tools`, `function_invocation_kwargs` and `client_kwargs`.
    - The iteration limit counts for the whole run, and a run that reaches it is not retried.
    """

    framework = FRAMEWORK
    _refused_options: ClassVar[Mapping[str, str]] = {
        "message": "the input is committed with the run.",
        "stream": "call stream() on what durable returned.",
        "responses": "answer the run's waits, with ledger.waits.answer.",
        "checkpoint_id": _BY_THE_RECORD,
        "checkpoint_storage": _BY_THE_RECORD,
    }
    _final_errors = (WorkflowConvergenceException, NoAnswer)

    def __init__(
        self,
        workflow: Workflow | Callable[[], Workflow],
        ledger: LedgerLike = None,
        *,
        name: str | None = None,
        **settings: Unpack[DurableSettings],
    ) -> None:
        seams.install()
        workflow_probe.SEAMS.check(functools.partial(workflow_probe.program, DurableWorkflow))
        self._build: Callable[[], Workflow] | None = None
        self._lasting: list[object] = []
        """What the function built first. An executor that it returns again is not a run's own."""
        if callable(workflow) and not isinstance(workflow, tuple(REFUSED)):
            self._build = workflow
            self._lasting, workflow = parts_in(self._built()), self._built()
        copier = Copier(is_fresh=self._is_fresh)
        self.workflow: Workflow = copier.copy(workflow)
        """A copy, as it was when `durable` was called."""
        own = (
            self.workflow.start_executor_id if is_random(self.workflow.name) else self.workflow.name
        )
        super().__init__(as_ledger(ledger), own if name is None else name, **settings)
        self._names(self.workflow, late=bool(settings.get("options")))

    def _names(self, workflow: Workflow, *, late: bool) -> wiring.Names:
        """A name in `effects=` must be that of a tool, or something would be left unguarded."""
        return wiring.Names(self.policies, agents_in(workflow), late=late)

    def _built(self) -> Workflow:
        assert self._build is not None
        built: object = self._build()
        if not isinstance(built, (Workflow, *REFUSED)):
            raise UsageError(
                f"A function given to durable must return a Workflow, not a {type(built).__name__}."
            )
        return built  # type: ignore[return-value]

    def _is_fresh(self, executor: Executor) -> bool:
        return self._build is not None and not any(executor is one for one in self._lasting)

    def _is_final(self, error: BaseException) -> bool:
        return isinstance(error, self._final_errors) or wiring.is_guardrails_stop(error)

    def _prepare_input(self, input: Any) -> Any:
        start = self.workflow.get_start_executor()
        if input is None or not start.can_handle(WorkflowMessage(input, "input")):
            takes = " or ".join(getattr(one, "__name__", str(one)) for one in start.input_types)
            raise UsageError(f"Executor {start.id!r} takes {takes}, not {type(input).__name__}.")
        return encoding.dump(input, "input")

    async def _execute(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        replay = Replay(attempt)
        copier = Copier(replay, self._is_fresh)
        workflow = copier.copy(self._built() if self._build else self.workflow)
        names = self._names(workflow, late="tools" in options)
        with places.recording(replay, self.policies, names), at(replay.root):
            result = await _run(workflow, copier.engines[id(workflow)], options)
        await replay.finish.aio()
        outputs = [one for one in result if one.type in ("output", "intermediate")]
        stored = [[one.type, one.executor_id, one.data] for one in outputs]
        output, text = encoding.dump(stored, "The workflow's output"), _text_of(result)
        for last in result.get_outputs()[-1:]:
            await speaking.say_output(
                attempt, text if isinstance(last, AgentResponseUpdate) else last
            )
        return Finished(result, text, output)

    async def _load_output(self, run: Run) -> Any:
        if run.output is None:
            return None
        origin = WorkflowEventSource.FRAMEWORK
        events = [
            WorkflowEvent(kind, data, origin=origin, executor_id=executor)
            for kind, executor, data in encoding.load(run.output)
        ]
        idle: Any = WorkflowEvent("status", origin=origin, state=WorkflowRunState.IDLE)
        return WorkflowRunResult(events, [idle])


async def _run(workflow: Workflow, engine: Engine, options: dict[str, Any]) -> WorkflowRunResult:
    """Run it until it is idle, and again with each round of responses."""
    attempt, requests = engine.replay.attempt, Requests(engine)
    # An agent's outputs are other ones when it streams, so one attempt decides for all. An earlier
    # one that died before it had recorded any work has no say.
    if attempt.emit is not None and (attempt.number == 1 or not attempt.trail.marks):
        await attempt.record.aio(_STREAMS, True, kind=StepKind.NOTE, name=_STREAMS)
    engine.streams, engine.emit = attempt.has_record(_STREAMS), attempt.emit
    engine.may_be_caught = False
    events: list[WorkflowEvent[Any]] = []
    statuses: list[WorkflowEvent[Any]] = []
    engine.claim_classes()
    given = {"message": encoding.load(attempt.input)}
    while True:
        stream = workflow.run(**given, **options, stream=True)
        async for event in stream:
            if attempt.emit and id(event) not in engine.positions and not attempt.halted:
                attempt.emit(event)
        result = await stream.get_final_response()
        statuses += result.status_timeline()
        events += (event for event in result if event.type != "request_info")
        # The result hides a new request that has the id of one that was just answered.
        pending = await engine.get_pending_request_info_events()
        hidden = [pending[id] for id in given.get("responses", ()) if id in pending]
        for event in (*result.get_request_info_events(), *hidden):
            requests.add(event)
        if not (responses := await requests.responses()):
            return WorkflowRunResult(events, statuses)
        given = {"responses": responses}


def _text_of(result: WorkflowRunResult) -> str | None:
    """Of the last output. A streamed reply is many outputs."""
    outputs = [event for event in result if event.type == "output"]
    if not outputs:
        return None
    last = outputs[-1]
    if isinstance(last.data, AgentResponseUpdate):
        pieces = itertools.takewhile(
            lambda one: (
                isinstance(one.data, AgentResponseUpdate) and one.executor_id == last.executor_id
            ),
            reversed(outputs),
        )
        return "".join(reversed([one.data.text for one in pieces]))
    shown = outline(last.data)
    return shown if isinstance(shown, str) else values.canonical(shown)
