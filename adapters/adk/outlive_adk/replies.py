"""Model replies: committed before their tools start, and never asked for twice."""

import contextlib
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from google.adk.agents import Context
from google.adk.events import Event, EventActions
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse

from outlive import CurrentRun, StepKind
from outlive.adapter import ModelUsage, current_place, digest
from outlive_adk import encoding, private
from outlive_adk.places import Call, Lanes
from outlive_adk.retries import Exchange


@dataclass(eq=False)
class Reply:
    """A reply that an agent asks for."""

    key: str
    path: str
    branch: str | None
    actions: EventActions
    """ADK gives this same object to the reply's event."""
    raised: bool = False
    events: list[Event] = field(default_factory=list)
    started: dict[Context, Call] = field(default_factory=dict)
    """Its calls that reached their tools."""
    returned: set[Context] = field(default_factory=set)
    _taken: set[tuple[str, int]] = field(default_factory=set)

    def place_of_call(self, name: str, call_id: str | None, args: dict[str, Any]) -> str:
        """By position in the reply: callbacks decide in which order the calls arrive here."""
        calls = [call for e in self.events for call in e.get_function_calls() if call.name == name]
        free = [i for i in range(len(calls) + len(self._taken) + 1) if (name, i) not in self._taken]
        same_id = [i for i in free if i < len(calls) and calls[i].id == call_id]
        same_args = [i for i in same_id if (calls[i].args or {}) == args]
        position = (same_args or same_id or free)[0]
        self._taken.add((name, position))
        return digest("call", self.key, name, position).hex()


class Replies:
    """`expects_calls` says whether the transcript has further tool calls at a path and branch."""

    def __init__(self, lanes: Lanes, expects_calls: Callable[[str, str | None], bool]) -> None:
        self.lanes, self.attempt, self._expects_calls = lanes, lanes.attempt, expects_calls
        self._latest: dict[Hashable, Reply] = {}
        self._exchanges: dict[Hashable, Exchange] = defaultdict(Exchange)

    def _replies_of(self, context: Context) -> tuple[str, ...]:
        path = private.invocation_of(context).node_path
        return "reply", *self.lanes.lane(path, context.branch), context.agent_name

    def agent_starts(self, context: Context) -> None:
        self._exchanges[self._replies_of(context)].start(private.running_context())

    def next_reply(self, context: Context, request: LlmRequest) -> Reply:
        lane, path = self._replies_of(context), private.invocation_of(context).node_path
        self._exchanges[lane].restore(request.contents)
        reply = Reply(self.lanes.next_key(*lane), path or "", context.branch, context.actions)
        self._latest[lane] = reply
        return reply

    def agent_raised(self, context: Context) -> None:
        """A node's retry asks again for the reply that failed, and a replay must find it there."""
        reply = self._latest.pop(lane := self._replies_of(context), None)
        if reply is not None and reply.raised and not self.attempt.has_record(reply.key):
            self.lanes.take_back(*lane)

    async def reply(
        self, reply: Reply, model: BaseLlm, request: LlmRequest, stream: bool
    ) -> AsyncGenerator[LlmResponse, None]:
        """The model's responses. Those that are not partial are committed first, as one."""
        attempt, error_key = self.attempt, f"{reply.key} error"
        found, whole = attempt.recorded(reply.key), []
        async with self.lanes.step():
            inner = current_place.get() is not None
            if found is None and not inner and self._expects_calls(reply.path, reply.branch):
                found = attempt.recorded(error_key) or attempt.diverged(
                    "the model is asked where the transcript has other calls"
                )
            if found is not None:
                whole = [encoding.load(data, LlmResponse) for data in _as_bytes(found.value)]
            else:
                attempt.proceed()
                if briefing := await CurrentRun(attempt).plan.briefing.aio():
                    request.append_instructions([briefing])
                reply.raised = True
                responses = model.generate_content_async(request, stream=stream)
                async with contextlib.aclosing(responses):
                    async for response in responses:
                        if response.partial:
                            yield response
                        else:
                            whole.append(response)
                reply.raised = False
                for call in (call for response in whole for call in response.get_function_calls()):
                    # As ADK would, but before the record: it names branches after these ids.
                    call.id = call.id or f"adk-{uuid.uuid4()}"
                # An error in place of a reply is asked about again, unless the run went on from it.
                failed = bool(whole) and all(r.error_code and not r.content for r in whole)
                await attempt.record.aio(
                    error_key if failed else reply.key,
                    [_as_text(response) for response in whole],
                    kind=StepKind.MODEL,
                    name=model.model,
                    usage=_usage(model, whole),
                )
        for response in whole:
            yield response

    async def saw(self, event: Event) -> None:
        reply = next((r for r in self._latest.values() if r.actions is event.actions), None)
        if reply is None or event.partial or event.content is None:
            return
        reply.events.append(event)
        # A callback that stands in for the model may not do so again on replay.
        if not (self.attempt.has_record(reply.key) or self.attempt.halted):
            made = [_as_text(LlmResponse(content=event.content))]
            await self.attempt.record.aio(reply.key, made, kind=StepKind.NOTE, name="reply")


def _as_text(response: LlmResponse) -> str:
    return encoding.dump(response, LlmResponse, "The model's reply").decode(errors="surrogatepass")


def _as_bytes(texts: list[str]) -> list[bytes]:
    return [text.encode(errors="surrogatepass") for text in texts]


def _usage(model: BaseLlm, responses: list[LlmResponse]) -> ModelUsage:
    used = next((r.usage_metadata for r in reversed(responses) if r.usage_metadata), None)
    if used is None:
        return ModelUsage(model.model)
    output = (used.candidates_token_count or 0) + (used.thoughts_token_count or 0)
    return ModelUsage(model.model, used.prompt_token_count or 0, output)
