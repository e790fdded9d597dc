"""In a durable run, whatever an agent asks its caller for becomes a wait.

- An approval request becomes an approval, also if it comes from middleware or an inner agent. The
  approver may edit the arguments. The model hears of an edit, and of the reason for a rejection.
- A call of a tool without a function becomes a question with `tool` and `args`. The answer is the
  call's result.
- A tool's `UserInputRequiredException` becomes a question. The answer is the call's result, and the
  model may then call again.
- Any other request for input becomes a question. The answer is the user's next message.

A reply's approvals all show at once, and can be answered one by one. As in the framework, none of
its calls starts until all are answered. The rules of a `ToolApprovalMiddleware` apply first.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from agent_framework import Content, FunctionTool, Message

from outlive import UsageError, Wait, WaitKind, WaitStatus
from outlive.adapter import Halt, Place, Replay, Signature, edit_of
from outlive_agent_framework import messages


class Pauses:
    """Those of one run of an agent. A wait is found by its place, since request ids are random."""

    def __init__(self, replay: Replay, agent: str) -> None:
        self._replay, self._agent = replay, agent
        self.edits: dict[str | None, dict[str, Any]] = {}
        """By a call's `id`, the arguments that an approver has put in the place of its own."""
        self.remarks: dict[str | None, str] = {}
        """By `call_id`, what to tell the model beside a result that the framework makes."""
        self.tools: dict[str, FunctionTool] = {}
        """By name, those that its model has called."""

    async def answers(self, requests: Sequence[Content], place: Place) -> list[Message]:
        """The input with which the agent goes on. Parks until every request is answered."""
        waits: list[Wait] = []
        halt: Halt | None = None
        for request in requests:
            try:  # in a task of its own, so that the next is not taken for a handler's question
                waits.append(await asyncio.create_task(self._ask(request, place)))
            except Halt as error:
                halt = error
        if halt is not None:
            raise self._replay.attempt.halts.halt(place)
        given = [self._answer(*pair) for pair in zip(requests, waits, strict=True)]
        results = [one for one in given if one.type == "function_result"]
        others = [one for one in given if one.type != "function_result"]
        both = Message("tool", results), Message("user", others)
        return [message for message in both if message.contents]

    async def _ask(self, request: Content, place: Place) -> Wait:
        call = request.function_call or request
        if call.hosted or call.type == "computer_tool_call":
            self._replay.attempt.stop(UsageError(_refusal(call)))
        if call.type != "function_call":
            return await question(self._replay, [request], place)
        is_approval = request.type == "function_approval_request"
        shown: dict[str, Any] = {"tool": call.name, "args": dict(call.parse_arguments() or {})}
        key, tool = place.key("request", call.name or ""), self.tools.get(call.name or "")
        return await self._replay.decided.aio(
            key,
            WaitKind.APPROVAL if is_approval else WaitKind.QUESTION,
            place=place.within(f"{key} pause"),
            payload=shown | {"agent": self._agent},
            accepts=Signature(tool.input_model, tool.parameters())
            if tool and is_approval
            else None,
            **shown,
        )

    def _answer(self, request: Content, wait: Wait) -> Content:
        if request.type == "function_call":
            return Content.from_function_result(
                request.call_id or "", id=request.id, result=answer_of(wait)
            )
        if (call := request.function_call) is None:
            return Content.from_text(answer_of(wait))
        is_approved = wait.status is WaitStatus.APPROVED
        self.edits.pop(call.id, None)
        if edit := edit_of(wait):
            self.edits[call.id], self.remarks[call.call_id] = wait.answer, edit
        elif not is_approved and (wait.answer or wait.status is WaitStatus.EXPIRED):
            self.remarks[call.call_id] = wait.refusal
        return request.to_function_approval_response(is_approved)


async def question(replay: Replay, requests: Sequence[Content], place: Place) -> Wait:
    """Requests for input that are no calls, such as one for consent."""
    hidden = {"id", "call_id", "user_input_request", "additional_properties"}
    payload = {"requests": [one.to_dict(exclude=hidden) for one in requests]}
    key = place.key("input")
    here = place.within(f"{key} pause")
    return await replay.decided.aio(key, WaitKind.QUESTION, place=here, payload=payload)


def answer_of(wait: Wait) -> str:
    return messages.text_of(wait.answer) if wait.status is WaitStatus.ANSWERED else wait.refusal


def _refusal(call: Content) -> str:
    if call.type == "computer_tool_call":
        return "A durable run cannot guard computer use. Offer its actions as function tools."
    return (
        f"{call.name} runs at the provider and asked for an approval. A request that is cut off "
        "would run it again, so connect to its server from here, with MCPStreamableHTTPTool."
    )
