"""Each `request_info` of a workflow becomes a question.

Its `payload` is the request's data, with any message as its role and text. The questions open when
the workflow is idle. They can be answered singly, and each answer lets its own branch go on. On a
replay, the engine gets each answer in the round in which it first got it.

What to answer with depends on the response type:

- For a scalar, a dataclass or a model: the value, or what pydantic converts to it, such as a dict.
- For `Message` or `Content`: a text. For `list[Message]`, as in a handoff's turn: a text or a list
  of texts. `[]` ends a handoff's conversation.
- For `AgentRequestInfoResponse` or `MagenticPlanReviewResponse`: `[]` to approve, or a text to ask
  for changes.

An answer that does not fit the type is refused. If only a validator or the framework can tell, the
question is asked again, with its `problem`. A rejection, or 48 hours without an answer, fails the
run with [`NoAnswer`][outlive.NoAnswer], which is not retried. To say no to a `bool`, answer
`False`.

A handoff's conversation is one run. While it waits, the agent's reply is
`run.waits[0].payload["agent_response"]`, and the user's next message is the answer to that wait. A
new run knows nothing of it, even on the same thread.
"""

import dataclasses
import itertools
import logging
import typing
from collections.abc import Iterator
from typing import Any

from agent_framework import Content, InProcRunnerContext, Message, WorkflowEvent
from pydantic import ConfigDict, TypeAdapter

from outlive import NoAnswer, UnstorableValue, Wait, WaitKind, WaitStatus
from outlive.adapter import StepKind, reason_of, schema_of
from outlive_agent_framework import encoding
from outlive_agent_framework.engine import Engine
from outlive_agent_framework.outlines import outline
from outlive_agent_framework.supersteps import load

log = logging.getLogger("outlive")


@dataclasses.dataclass
class _Request:
    event: WorkflowEvent[Any]
    key: str
    wait: Wait | None = None
    response: tuple[Any, ...] = ()


class Requests:
    """Those of the outermost workflow. An inner one's reach it through the engine, or never."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._replay, self._attempt = engine, engine.replay, engine.replay.attempt
        self._pending: dict[str, _Request] = {}
        self._rounds = itertools.count()

    def add(self, event: WorkflowEvent[Any]) -> None:
        key = self._engine.request_keys[event.request_id]
        self._pending[event.request_id] = _Request(event, key)

    async def responses(self) -> dict[str, Any]:
        """Call when the workflow is idle. Parks until one has an answer. Empty if none is open."""
        if not self._pending:
            return {}
        key = f"responses {next(self._rounds)}"
        self._engine.claim_classes()
        recorded = self._attempt.recorded(key)
        for request in self._pending.values():
            if recorded is None or request.wait is None:
                await self._ask(request)
        if recorded is None:
            given = await self._new_round(key)
        else:
            given = self._recorded_round(recorded.value) or await self._new_round(f"{key} anew")
        return {
            one.event.request_id: self._pending.pop(one.event.request_id).response[0]
            for one in given
        }

    async def _new_round(self, key: str) -> list[_Request]:
        given = [request for request in self._pending.values() if request.response]
        if not given:
            waits = [request.wait for request in self._pending.values() if request.wait]
            for wait in waits:
                if wait.status is not WaitStatus.OPEN:
                    raise NoAnswer(wait)
            self._attempt.park(waits)
        stored = {request.key: _stored(request.response) for request in given}
        await self._attempt.record.aio(key, stored, kind=StepKind.NOTE, name="responses")
        return given

    def _recorded_round(self, stored: dict[str, Any]) -> list[_Request]:
        given = [one for one in self._pending.values() if one.key in stored and one.response]
        if len(given) < len(stored):
            self._replay.left_path("a request for input that was answered is no longer made")
        for request in given:
            # Converting it again would give a field's default factory another go.
            request.response = load(self._replay, stored[request.key]) or request.response
        return given

    async def _ask(self, request: _Request) -> None:
        """An answer that cannot be made the response type has the same question asked again."""
        attempt, event = self._attempt, request.event
        terms: dict[str, Any] = {"accepts": _schema_of(event)}
        for number in itertools.count():
            key = f"{request.key} {number}"
            spot = attempt.trail.at(self._replay.root, key, "a request for input")
            attempt.trail.meet(key)
            request.wait = wait = await attempt.ask.aio(
                key, WaitKind.QUESTION, payload=outline(event.data), spot=spot, **terms
            )
            if wait.status is not WaitStatus.ANSWERED:
                return
            why = f"it is no {event.response_type}"
            try:
                for response in _readings(wait.answer, event):
                    if await _fits(event, response):
                        request.response = (response,)
                        return
            except Exception as error:  # a validator may raise anything
                why = reason_of(error)
            terms["problem"] = wait.describe_problem(why)
            log.warning(
                "The answer to wait %s is no %s, so it is asked again", wait.id, event.response_type
            )


def _stored(response: tuple[Any, ...]) -> Any:
    try:
        return encoding.dump(response)
    except UnstorableValue:
        return ()


async def _fits(event: WorkflowEvent[Any], response: Any) -> bool:
    """By the engine's own test."""
    trial = InProcRunnerContext()
    await trial.add_request_info_event(event)
    try:
        await trial.send_request_info_response(event.request_id, response)
    except (TypeError, AttributeError):  # the second, when its message names a union
        return False
    return True


def _readings(answer: Any, event: WorkflowEvent[Any]) -> Iterator[Any]:
    """What the answer may stand for. One that comes from a console or a command is JSON."""
    yield answer
    if _is_approval(event):
        yield event.data.to_function_approval_response(_converted(answer, bool))
    else:
        yield _converted(answer, event.response_type)


def _is_approval(event: WorkflowEvent[Any]) -> bool:
    return isinstance(event.data, Content) and event.data.type == "function_approval_request"


def _schema_of(event: WorkflowEvent[Any]) -> dict[str, Any] | None:
    """None for messages, and for a class that reads a dict in its own way."""
    wanted = bool if _is_approval(event) else event.response_type
    return None if hasattr(wanted, "from_dict") else schema_of(wanted)


def _converted(answer: Any, wanted: Any) -> Any:
    if wanted is Message:
        return Message("user", [answer]) if isinstance(answer, str) else Message.from_dict(answer)
    if wanted is Content:
        return Content.from_text(answer) if isinstance(answer, str) else Content.from_dict(answer)
    if wanted == list[Message]:
        items = answer if isinstance(answer, list) else [answer]
        return [_converted(item, Message) for item in items]
    if isinstance(wanted, type) and dataclasses.is_dataclass(wanted):
        fields = typing.get_type_hints(wanted)
        if list(fields.values()) == [list[Message]]:  # how the orchestrations take a review
            (name,) = fields
            is_named = isinstance(answer, dict) and answer.keys() == {name}
            review: Any = wanted
            return review(_converted(answer[name] if is_named else answer, list[Message]))
    elif isinstance(answer, dict) and hasattr(wanted, "from_dict"):
        return wanted.from_dict(answer)
    # In a tuple, since a model or a dataclass takes no settings from outside.
    adapter = TypeAdapter(tuple[wanted], config=ConfigDict(arbitrary_types_allowed=True))
    return adapter.validate_python([answer])[0]
