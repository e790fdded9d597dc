"""A program builds an agent, a `Workflow` or an `App`, alone or in a `Setup`.

Four exceptions to P9 are ADK's own:
- Stored state is compared in its JSON form, which is the form that ADK's databases give it.
- The events with which a client and ADK settle a pause are left out: a wait stands in for them.
- So is the event in which a resumable workflow repeats an answer as its node's output.
- When one of parallel calls raises, ADK stores the others' results on their own. So results are
  compared reply by reply.
"""

import uuid
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.events import Event
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.sessions import BaseSessionService
from google.genai import types
from pydantic_core import to_jsonable_python

import outlive_adk
from outlive import Durable, Ledger
from outlive_conformance.differential.program import THREAD, USER, Program, Stock
from outlive_conformance.differential.world import INPUT_TOKENS, OUTPUT_TOKENS, Step, World

APP = "shop"
_CONFIRMATION = "adk_request_confirmation"


@dataclass
class Setup:
    root: Any
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords of `Runner.run_async`."""

    @property
    def app(self) -> App:
        return self.root if isinstance(self.root, App) else App(name=APP, root_agent=self.root)


class _Model(BaseLlm):
    world: Any
    steps: Any
    down: int

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        request = {
            "system": llm_request.config.system_instruction,
            "tools": sorted(llm_request.tools_dict),
            "messages": [content.model_dump(exclude_none=True) for content in llm_request.contents],
        }
        reply = self.world.reply(self.model, request, self.steps, self.down)
        if isinstance(reply, str):
            parts = [types.Part(text=reply)]
        else:
            calls = (
                types.FunctionCall(id=uuid.uuid4().hex, name=n, args=dict(a)) for n, a in reply
            )
            parts = [types.Part(function_call=call) for call in calls]
        usage = types.GenerateContentResponseUsageMetadata(
            prompt_token_count=INPUT_TOKENS, candidates_token_count=OUTPUT_TOKENS
        )
        yield LlmResponse(content=types.Content(role="model", parts=parts), usage_metadata=usage)


def model(world: World, name: str, *steps: Step, down: int = 0) -> BaseLlm:
    return _Model(model=name, world=world, steps=steps, down=down)


def agent(world: World, name: str, *steps: Step, down: int = 0, **fields: Any) -> LlmAgent:
    return LlmAgent(name=name, model=model(world, name, *steps, down=down), **fields)


def _setup(built: Any) -> Setup:
    return built if isinstance(built, Setup) else Setup(built)


def _with_results_together(events: Iterable[Event]) -> list[Event]:
    joined: list[Event] = []
    unanswered: list[str | None] = []
    order: list[str | None] = []
    first: int | None = None
    for event in events:
        results = event.get_function_responses()
        if calls := event.get_function_calls():
            order, first = [call.id for call in calls], None
            unanswered = list(order)
        if not results or not all(result.id in unanswered for result in results):
            joined.append(event)
            continue
        unanswered = [id for id in unanswered if id not in {result.id for result in results}]
        if first is None:
            first = len(joined)
            joined.append(event.model_copy(deep=True))
            continue
        results += joined[first].get_function_responses()
        results.sort(key=lambda result: order.index(result.id))
        parts = [types.Part(function_response=result) for result in results]
        joined[first].content = types.Content(role="user", parts=parts)
        joined[first].actions.state_delta.update(event.actions.state_delta)
    return joined


def _said(events: Iterable[Event], program: Program) -> list[dict[str, Any]]:
    said = []
    for event in _with_results_together(events):
        named: list[Any] = [*event.get_function_calls(), *event.get_function_responses()]
        if event.actions.requested_tool_confirmations or any(
            (one.name or "").startswith("adk_") for one in named
        ):
            continue
        if event.output is not None and not (event.node_info.output_for or event.content):
            continue
        compaction = event.actions.compaction
        shown = {
            "content": event.content and event.content.model_dump(exclude_none=True),
            "output": event.output,
            "state": event.actions.state_delta,
            "artifacts": event.actions.artifact_delta,
            "transfer": event.actions.transfer_to_agent,
            "escalate": event.actions.escalate,
            "summary": compaction and compaction.compacted_content.model_dump(exclude_none=True),
            "tokens": event.usage_metadata and event.usage_metadata.prompt_token_count,
        }
        if shown := {key: value for key, value in shown.items() if value}:
            by = {"author": event.author, "node": event.node_info.path, "branch": event.branch}
            said.append(by | to_jsonable_python(shown))
    if program.concurrent:
        said.sort(key=lambda event: (event["author"], event["node"] or ""))
    return said


async def _stored(sessions: BaseSessionService, program: Program) -> dict[str, Any]:
    session = await sessions.get_session(app_name=APP, user_id=USER, session_id=THREAD)
    if session is None:
        return {}
    return {"state": to_jsonable_python(session.state), "history": _said(session.events, program)}


class _Stock:
    def __init__(self, setup: Setup, program: Program) -> None:
        self._runner, self._program = InMemoryRunner(app=setup.app), program
        self._options = setup.options
        self._runner.auto_create_session = True

    async def run(self, input: Any) -> list[Event]:
        events: list[Event] = []
        parts = [types.Part(text=input)]
        while parts:
            message = types.Content(role="user", parts=parts)
            stream = self._runner.run_async(
                user_id=USER, session_id=THREAD, new_message=message, **self._options
            )
            new = [event async for event in stream]
            events += new
            parts = [
                types.Part(function_response=self._answer(call))
                for event in new
                for call in event.get_function_calls()
                if call.id in (event.long_running_tool_ids or ())
            ]
        return events

    def _answer(self, call: types.FunctionCall) -> types.FunctionResponse:
        confirms = call.name == _CONFIRMATION
        response = {"confirmed": True} if confirms else {"result": self._program.answer}
        return types.FunctionResponse(id=call.id, name=call.name, response=response)

    async def stored(self) -> dict[str, Any]:
        return await _stored(self._runner.session_service, self._program)


class Driver:
    def stock(self, built: Any, program: Program) -> Stock:
        return _Stock(_setup(built), program)

    def durable(self, built: Any, ledger: Ledger, **settings: Any) -> Durable:
        setup = _setup(built)
        return outlive_adk.durable(setup.app, ledger, options=lambda run: setup.options, **settings)

    async def stored(self, agent: Any, program: Program) -> dict[str, Any]:
        return await _stored(outlive_adk.OutliveSessionService(agent.ledger), program)

    def result(self, result: Any, program: Program) -> dict[str, Any]:
        return {"output": _said((e for e in result if e.author != "user"), program)}
