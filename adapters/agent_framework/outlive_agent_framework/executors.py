"""A continued workflow starts from the top, and takes its executors' work from the record.

An executor that has finished with a message does not run again. The record has all that it did:
messages, events, requests, writes to the state, and changes to the executor and to the message. One
that had not finished runs from the top of its handler, over the steps, effects and replies that it
recorded. Conditions are not asked again, and executors that ran side by side keep their order.

Three kinds do run again over their own record, with `current_run().replaying` true: one that sent
or kept something which cannot be stored, an `AgentExecutor`, and one that holds a workflow. The
state of the last two would otherwise be stored over and over. Put what varies there in a step: with
other messages the run stops as diverged, and a request with other data is asked anew, but state and
outputs take their new values.

Each attempt has a copy of the workflow and its executors, with their data, so a list that you gave
an executor stays as it was. What is live is shared by all runs: a client, a lock, a queue, an
object that holds one, and one whose state is out of sight, such as an array, an iterator or a
`StringIO`.

- Keep state in `ctx.set_state` or in an executor's attributes. A change to a global, a closure or a
  class attribute is not made again.
- Make those changes in the handler, in an effect that it awaits itself, or in a tool of its agent.
  A replay skips the body of a step, so a change there is lost. Using `ctx` in the body of a step or
  an effect is refused.
- A tool that is a method of the executor runs alone, and its changes to the executor are recorded,
  even if it is an effect. A tool that uses the handler's `ctx` runs again.
- State inside a live object needs `on_checkpoint_save` and `on_checkpoint_restore`, and a function
  that builds the workflow.
"""

import asyncio
import copy
import dataclasses
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from agent_framework import (
    AgentResponseUpdate,
    Executor,
    WorkflowEvent,
    WorkflowEventSource,
    WorkflowMessage,
)

from outlive import UnstorableValue, UsageError
from outlive.adapter import Codec, Halt, Place, StepKind, digest, values
from outlive_agent_framework import encoding
from outlive_agent_framework.engine import Engine, SharedState
from outlive_agent_framework.executor_state import AtWork, Held, Watch, at_work, restore
from outlive_agent_framework.outlines import outline
from outlive_agent_framework.recording import current_call
from outlive_agent_framework.supersteps import Write, load

_IN_A_BODY = (
    "Executor {!r} has used its ctx inside a step or an effect, whose body a replay skips. Return "
    "a value from there, and use ctx in the handler."
)


class Recorder:
    """Stands in for the `execute` of a run's own copy of an executor.

    Args:
        executor: The copy.
        engine: Its workflow's.
        repeats: Its invocations run again on a replay.
        shared: The ids of what its attributes share with other runs.
    """

    def __init__(self, executor: Executor, engine: Engine, repeats: bool, shared: set[int]) -> None:
        self.executor, self.engine, self.repeats, self.shared = executor, engine, repeats, shared
        self.execute: Callable[..., Awaitable[None]] = executor.execute
        self._lock = asyncio.Lock()
        self._halted = False

    async def __call__(
        self, message: WorkflowMessage, sources: list[str], state: Any, _: Any, **traces: Any
    ) -> None:
        step, attempt = self.engine.step, self.engine.replay.attempt
        if (asked := message.original_request_info_event) is not None:
            asked = self.engine.renamed.pop(asked.request_id, asked)
            message = dataclasses.replace(message, original_request_info_event=asked)
        who = step.place.key("executor", self.executor.id, *sources)
        await step.turn(who, self.executor.id)
        async with self._lock:
            if self._halted:  # its attributes are as the halted invocation left them
                raise attempt.halts.halt(step.place)
            step.at_work += 1
            try:
                await _Invocation(self, who, message, sources, state, traces).perform()
            except Halt:
                self._halted = True
                raise
            finally:
                step.at_work -= 1


class _Invocation(Codec[Any]):
    """It is also the runner context that the handler is given, and so sees all that that does."""

    def __init__(
        self,
        recorder: Recorder,
        who: str,
        message: WorkflowMessage,
        sources: list[str],
        state: Any,
        traces: dict[str, Any],
    ) -> None:
        self._recorder, self._executor, self._engine = recorder, recorder.executor, recorder.engine
        self._replay, self._step = recorder.engine.replay, recorder.engine.step
        self._who, self._message, self._sources, self._traces = who, message, sources, traces
        self._state = SharedState(self._engine, who, state, self._write)
        self._did: list[Any] = []
        self._position = 0
        self._request_ids: list[str] = []
        self._has_run, self._outer_call = False, current_call.get()
        # Only a workflow's input can be another than before: a sender answers for the rest.
        is_sent = sources[0] in self._engine.executor_ids
        is_input = not is_sent and message.original_request_info_event is None
        self._entry = self._replay.entry(
            who,
            StepKind.STEP,
            self._executor.id,
            request=values.canonical(outline(message.data)) if is_input else None,
            place=self._step.place,
        )
        self._place: Place = self._entry.spot.inside(anchored=not self._engine.may_be_caught)
        self._sent_key = f"{self._entry.key} sent"
        self._sent = self._replay.attempt.recorded(self._sent_key)
        """If it has finished before and runs again: a digest of its messages, and its requests."""

    async def perform(self) -> None:
        self._place.repeats |= self._sent is not None
        async with self._replay.busy(self._place):
            await self._step.log_before(self._executor.id)
            if self._is_new():  # it may stand where another stood, which has sent
                await self._replay.hold.aio(self._entry.spot)
            self._engine.claim_classes()
            done = await self._entry.perform.aio(
                self._run,
                self,
                place=self._place,
                errors=self._engine.may_be_caught,
                beside_pauses=True,
            )
            if not self._has_run:
                await self._redo(load(self._replay, done))
            elif done is None:
                await self._check_sent()

    def _is_new(self) -> bool:
        attempt, place = self._replay.attempt, self._place
        has_begun = bool(attempt.trail.under(place.id))
        return not (has_begun or place.repeats or attempt.has_record(self._entry.key))

    def stands(self, value: Any) -> bool:
        return value is not None

    def dump(self, value: Any) -> Any:
        return value

    def load(self, stored: Any) -> Any:
        return stored

    # The first time

    async def _run(self) -> Any:
        recorder, self._has_run = self._recorder, True
        repeats = recorder.repeats or self._place.repeats
        watch = None if repeats else Watch(self._executor, self._message.data, recorder.shared)
        task = None if repeats else asyncio.current_task()
        token = at_work.set(AtWork(self._executor, recorder.shared, self._entry.key, task))
        try:
            await recorder.execute(self._message, self._sources, self._state, self, **self._traces)
        except (Halt, Exception):
            if not self._replay.attempt.halts.is_over:
                await self._step.log()
            raise
        finally:
            at_work.reset(token)
        self._step.forget_unmet(self._who)
        try:
            stored = watch and await self._stored(watch)
        except UnstorableValue:
            stored = None
        await self._step.log()
        return stored

    async def _stored(self, watch: Watch) -> Any:
        held = Held(self._executor, self._message.data)
        did: list[Any] = []
        for deed in self._did:
            if isinstance(deed, WorkflowMessage):
                did.append(["send", held.refer(deed.data), deed.target_id])
            elif isinstance(deed, Write):
                did.append(["set", *deed])
            elif deed.origin is WorkflowEventSource.EXECUTOR or deed.type == "request_info":
                (bare := copy.copy(deed)).data = None
                did.append(["event", bare, held.refer(deed.data)])
            elif deed.type == "executor_completed":
                is_hidden = self._engine.classify_yielded_output(self._executor.id) is None
                sent = sum(isinstance(one, WorkflowMessage) for one in self._did)
                did.append(["end", (deed.data or [])[sent:] if is_hidden else []])
            elif deed.type != "executor_invoked":
                did.append(["yield", deed.type, held.refer(deed.data), deed.executor_id])
        changes = await watch.changes(held)
        return encoding.dump({"did": did, "values": held.values, **changes})

    async def _check_sent(self) -> None:
        """What follows an invocation that runs again is served by position, so it must agree."""
        attempt, name = self._replay.attempt, self._executor.id
        sent = (deed for deed in self._did if isinstance(deed, WorkflowMessage))
        now = digest(values.canonical([[one.target_id, outline(one.data)] for one in sent]))
        if self._sent is None:
            note = {"messages": now, "requests": self._request_ids}
            await attempt.record.aio(self._sent_key, note, kind=StepKind.NOTE, name=name)
        elif self._sent.value["messages"] != now:
            self._replay.left_path(
                f"executor {name!r}, which runs again since its work cannot be stored, has sent "
                "other messages than before"
            )

    # From the record

    async def _redo(self, done: dict[str, Any]) -> None:
        id, data, sent, yielded = self._executor.id, self._message.data, [], []
        await self._announce("executor_invoked", copy.deepcopy(data), id)
        held = await restore(self._executor, data, done)
        for verb, *about in done["did"]:
            if verb == "send":
                sent.append(held.find(about[0]))
                await self.send_message(WorkflowMessage(sent[-1], id, about[1]))
            elif verb == "set":
                self._write(Write(*about))
            elif verb == "yield":
                yielded.append(held.find(about[1]))
                await self._announce(about[0], yielded[-1], about[2])
            elif verb == "end":
                await self._announce("executor_completed", sent + yielded + about[0] or None, id)
            else:
                about[0].data = held.find(about[1])
                is_request = about[0].type == "request_info"
                await (self.add_request_info_event if is_request else self.add_event)(about[0])
        self._step.forget_unmet(self._who)

    async def _announce(self, kind: Any, data: Any, id: str | None) -> None:
        origin = WorkflowEventSource.FRAMEWORK
        await self.add_event(WorkflowEvent(kind, data, origin=origin, executor_id=id))

    # As the runner context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def send_message(self, message: WorkflowMessage) -> None:
        self._add(message)
        self._engine.positions[id(message)] = self._step.note(self._who, "send"), message
        await self._engine.send_message(message)

    async def add_event(self, event: WorkflowEvent[Any]) -> None:
        self._note(event)
        await self._engine.add_event(event)

    async def add_request_info_event(self, event: WorkflowEvent[Any]) -> None:
        """A response that another executor has recorded names the request by its first id."""
        number, first = len(self._request_ids), self._sent.value["requests"] if self._sent else []
        if number < len(first) and first[number] != event.request_id:
            self._engine.renamed[first[number]] = event
            event = WorkflowEvent.request_info(
                first[number], event.source_executor_id, event.data, event.response_type
            )
        self._request_ids.append(event.request_id)
        self._engine.request_keys[event.request_id] = f"{self._entry.key} asks {number}"
        self._note(event)
        await self._engine.add_request_info_event(event)

    def _add(self, deed: object) -> None:
        here = self._replay.attempt.locate()
        around = itertools.takewhile(
            lambda one: one is not self._place, here.and_outers() if here else ()
        )
        if here and self._place.id in here.path and any(one.is_a_body for one in around):
            self._replay.attempt.stop(UsageError(_IN_A_BODY.format(self._executor.id)))
        self._did.append(deed)
        if (call := current_call.get()) is not None and call is not self._outer_call:
            call.runs_again = True

    def _note(self, event: WorkflowEvent[Any]) -> None:
        self._add(event)
        # A recorded reply streams in other pieces, so those stay behind the event before them.
        if not isinstance(event.data, AgentResponseUpdate):
            self._position = self._step.note(self._who, event.type)
        self._engine.positions[id(event)] = self._position, event
        if self._engine.emit is not None and not self._place.halted:
            self._engine.emit(event)

    def _write(self, write: Write) -> None:
        self._add(write)
        self._step.write(self._who, write)
