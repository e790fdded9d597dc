"""Model replies: committed before their tools start, and never asked for twice."""

import contextlib
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from google.adk.agents import Context, InvocationContext, RunConfig
from google.adk.agents.invocation_context import LlmCallsLimitExceededError
from google.adk.events import Event, EventActions
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.sessions import Session
from google.genai import types

from outlive import StepKind
from outlive.adapter import Entry, Items, ModelUsage, Place, Said, Speech, current_place, digest
from outlive_adk import encoding, private, quoted_text
from outlive_adk.items import read_content, text_of
from outlive_adk.pending_changes import screens_replies
from outlive_adk.places import Call, Lanes, current_call, outer_call
from outlive_adk.retries import Exchange
from outlive_adk.streaming import streamed
from outlive_adk.withholding import is_same, look

_OWN_RUNNER = "own runner"
"""Marks the replies in an `AgentTool`, which ADK gives a runner, and so a limit, of its own."""


class ErrorReply(Exception):
    """How the record holds an error that a model gave in place of a reply."""


@dataclass(eq=False)
class Reply:
    """A reply that an agent asks for."""

    key: str
    path: str
    branch: str | None
    actions: EventActions
    """ADK gives this same object to the reply's event."""
    place: Place
    """Of the agent's run, which has the reply and its calls."""
    around: Place
    """Where its callbacks are."""
    has_own_runner: bool
    invocation: InvocationContext
    agent: str
    speech: Speech[Event] | None = None
    is_said: bool = False
    """Its record tells readers of it, so its events need not."""
    model: str = ""
    raised: bool = False
    events: list[Event] = field(default_factory=list)
    calls: dict[Context, Call] = field(default_factory=dict)
    _taken: set[tuple[str, int]] = field(default_factory=set)

    def said(self, responses: list[LlmResponse]) -> Said | None:
        messages = [one for r in responses for one in read_content(r.content, self.agent)]
        return self.speech.said(messages) if self.speech else None

    def call(self, name: str, args: dict[str, Any], context: Context) -> Call:
        if context not in self.calls:
            id, outer = context.function_call_id or "", current_call.get()
            key = self._key_of_call(name, id, args)
            # An AgentTool's inner session is thrown away, so its effects count as the outer call's.
            if outer is not None and outer.context.session is not context.session:
                id = outer.id
            around = Place(f"around {key}", outer=self.place, anchored=True)
            self.calls[context] = Call(key, name, id, context=context, outer=outer, around=around)
            self.calls[context].own_id = context.function_call_id
        return self.calls[context]

    def _key_of_call(self, name: str, call_id: str, args: dict[str, Any]) -> str:
        """By position in the reply, whatever the order in which the calls arrive here."""
        calls = [call for e in self.events for call in e.get_function_calls() if call.name == name]
        free = [i for i in range(len(calls) + len(self._taken) + 1) if (name, i) not in self._taken]
        same_id = [i for i in free if i < len(calls) and calls[i].id == call_id]
        same_args = [i for i in same_id if (calls[i].args or {}) == args]
        position = (same_args or same_id or free)[0]
        self._taken.add((name, position))
        return digest("call", self.key, name, position).hex()


class _Contents(Items[types.Content]):
    def identify(self, item: types.Content) -> str:
        """Without the values of results, which may have been through JSON since."""
        return repr(
            [
                (part.text, named.name if named else None)
                for part in item.parts or ()
                for named in [part.function_call or part.function_response]
            ]
        )

    def message(self, text: str) -> types.Content:
        return types.Content(role="user", parts=[types.Part(text=text)])


class Replies:
    """`expects_calls` says whether the transcript has further tool calls at a path and branch."""

    def __init__(
        self, lanes: Lanes, session: Session, expects_calls: Callable[[str, str | None], bool]
    ) -> None:
        self.session = session
        self.lanes, self.replay, self.attempt = lanes, lanes.replay, lanes.attempt
        self._expects_calls = expects_calls
        self._latest: dict[Hashable, Reply] = {}
        self._places: dict[Hashable, tuple[Place, Place]] = {}
        self._exchanges: dict[Hashable, Exchange] = defaultdict(Exchange)
        marks = self.attempt.trail.under(self.replay.root.id)
        self._counted = {
            mark.trace.key
            for mark in marks
            if mark.label.startswith(f"{StepKind.MODEL} ") and mark.trace.hint != _OWN_RUNNER
        }

    def _replies_of(self, context: Context) -> tuple[str, ...]:
        path = private.invocation_of(context).node_path
        return "reply", *self.lanes.lane(path, context.branch), context.agent_name

    def place_of_agent(self, context: Context) -> Place:
        lane, around = self._replies_of(context), self.lanes.around()
        known = self._places.get(lane)
        if known is None or known[0] is not around:
            place = around.within(digest(*lane).hex())
            if known is not None:  # a retried agent goes on with its next reply
                self.replay.pass_over(place)
            self._places[lane] = known = around, place
        return known[1]

    def agent_starts(self, context: Context) -> None:
        self.place_of_agent(context)
        self._exchanges[self._replies_of(context)].start(private.running_context())

    def has_begun(self, context: Context) -> bool:
        """Whether the record has the reply that the agent would ask for next."""
        key = self.lanes.next_key(*(lane := self._replies_of(context)))
        self.lanes.take_back(*lane)
        return self.attempt.has_record(key)

    def reply_of(self, context: Context) -> Reply:
        """The one that a model callback's context is about."""
        lane, path = self._replies_of(context), private.invocation_of(context).node_path
        reply = self._latest.get(lane)
        if reply is None or reply.actions is not context.actions:
            key, place = self.lanes.next_key(*lane), self.place_of_agent(context)
            around = place.within(f"around {key}")
            top = outer_call.get()
            own = top is not None and top.session is not context.session
            if reply is not None and reply.speech is not None:
                reply.speech.end()
            by = private.invocation_of(context), context.agent_name
            reply = Reply(key, path or "", context.branch, context.actions, place, around, own, *by)
            self._latest[lane] = reply
        return reply

    def is_heard(self, invocation: InvocationContext) -> bool:
        """Readers hear no agent that is inside a tool, or under a runner that code has started."""
        return current_call.get() is None and is_same(invocation.session, self.session)

    def reply_in(self, event: Event) -> Reply | None:
        return next((one for one in self._latest.values() if one.actions is event.actions), None)

    async def withholding(
        self, invocation: InvocationContext, request: LlmRequest
    ) -> InvocationContext:
        """The invocation from whose session ADK is to make the request's contents."""
        context, session = Context(invocation), invocation.session
        key = self.lanes.next_key(*(lane := self._replies_of(context)))
        self.lanes.take_back(*lane)
        if self._is_recorded(key):
            return invocation
        place = self.place_of_agent(context)
        async with self.lanes.halting(place), self.replay.busy(Place(f"contents of {key}")):
            sight = await look(self.replay, session, self.session, place, "", shown=False)
        if not sight.changed:
            return invocation
        request.previous_interaction_id = None  # so that ADK sends all of the history
        shown = session.model_copy(update={"events": sight.events})
        return invocation.model_copy(update={"session": shown})

    def next_reply(self, context: Context, request: LlmRequest) -> Reply:
        self._exchanges[self._replies_of(context)].restore(request.contents)
        return self.reply_of(context)

    def call_of(self, name: str, args: dict[str, Any], context: Context) -> Call | None:
        """None for a call that follows no reply: a workflow's, or one that ADK has resumed."""
        reply = self._latest.get(self._replies_of(context)) if context.node is None else None
        return reply.call(name, args, context) if reply else None

    async def agent_raised(self, context: Context) -> None:
        """A node's retry asks again for the reply that failed, and a replay must find it there.

        So it does for a reply with an unanswered call that has sent something. ADK would hide that
        call from the model, which would then make another.
        """
        if (reply := self._latest.pop(lane := self._replies_of(context), None)) is None:
            return
        if reply.speech is not None:
            reply.speech.end()
        await self.lanes.alerts.raised_in(reply.place)
        under = self.attempt.trail.under
        failed = (call for call in reply.calls.values() if not call.returned)
        if reply.raised or any(m.sent for call in failed for m in under(Place(call.key).id)):
            self.lanes.take_back(*lane)

    def is_recorded(self, reply: Reply) -> bool:
        return self._is_recorded(reply.key)

    def _is_recorded(self, key: str) -> bool:
        found = self.attempt.recorded(key)
        return found is not None and found.kind is not StepKind.ERROR

    def count(self, reply: Reply, config: RunConfig | None) -> None:
        """ADK counts only the requests of this attempt, and none of a node that it skips."""
        if reply.has_own_runner or reply.key in self._counted:
            return
        if config is not None and 0 < config.max_llm_calls <= len(self._counted):
            raise LlmCallsLimitExceededError(
                f"Max number of llm calls limit of `{config.max_llm_calls}` exceeded"
            )
        self._counted.add(reply.key)

    async def reply(
        self, reply: Reply, model: BaseLlm, request: LlmRequest, stream: bool
    ) -> AsyncGenerator[LlmResponse, None]:
        """The model's responses. Those that are not partial are committed first, as one."""
        entry = self.replay.entry(reply.key, StepKind.MODEL, model.model, place=reply.place)
        if reply.has_own_runner:
            entry.spot = replace(entry.spot, hint=_OWN_RUNNER)
        reply.model, reply.raised, whole = model.model, True, []
        is_screened = self.is_heard(reply.invocation) and screens_replies(reply.invocation)
        async with self.lanes.halting(reply.around), self.replay.busy(reply.around):
            if (texts := await self._recorded(reply, entry)) is not None:
                whole = [encoding.load(_as_bytes(text), LlmResponse) for text in texts]
            else:
                reply.speech = speech = await self._prepare(reply, request)
                reply.is_said = not is_screened
                is_beneath = speech.is_live and not (stream or is_screened)
                if is_beneath:
                    responses = streamed(model, request)
                else:
                    responses = model.generate_content_async(request, stream=stream)
                try:
                    async with contextlib.aclosing(responses):
                        async for response in self.replay.pulled(responses):
                            if not response.partial:
                                whole.append(response)
                                continue
                            if not is_screened:
                                speech.add(text_of(response.content))
                            if not is_beneath:
                                yield response
                except BaseException as error:
                    speech.end()
                    reply.speech, reply.is_said = None, False
                    if isinstance(error, Exception):
                        await entry.keep_error.aio(error)
                    raise
                await self._keep(entry, model, whole, None if is_screened else reply)
        reply.raised, reply.is_said = False, not is_screened
        for response in whole:
            yield response

    async def _prepare(self, reply: Reply, request: LlmRequest) -> Speech[Event]:
        """It looks again, since the request's callbacks may have revoked something."""
        session, place = reply.invocation.session, reply.place
        shown = self.is_heard(reply.invocation)
        sight = await look(self.replay, session, self.session, place, reply.agent, shown=shown)
        quoted_text.take_out(request, sight)
        request.contents = await self.replay.briefed.aio(request.contents, _Contents())
        return sight.speech

    async def _recorded(self, reply: Reply, entry: Entry) -> list[str] | None:
        is_behind = current_place.get() is None and not self.attempt.has_record(reply.key)
        if is_behind and self._expects_calls(reply.path, reply.branch):
            if (found := self.attempt.recorded(f"{reply.key} error")) is not None:
                return list(found.value)
            self.replay.left_path("the model is asked where the transcript has other calls")
        try:
            found = await self.replay.turn.aio(entry)
        except ErrorReply as error:
            return list(error.args)
        return None if found is None else list(found.value)

    async def _keep(
        self, entry: Entry, model: BaseLlm, whole: list[LlmResponse], spoken: Reply | None
    ) -> None:
        """Without `spoken`, readers are told of its event."""
        for response in whole:
            name_calls(response)
        texts, usage = list(map(_as_text, whole)), usage_of(model.model, whole)
        if not whole or not all(map(is_error, whole)):
            await entry.keep.aio(texts, usage=usage, said=spoken.said(whole) if spoken else None)
            return
        if spoken is not None and spoken.speech is not None:
            spoken.speech.end()
        # Like an exception, it is asked about again unless the run has gone on from it.
        paid = self.lanes.notes.entry(f"{entry.key} error", model.model, StepKind.MODEL)
        await paid.keep.aio(texts, usage=usage)
        await entry.keep_error.aio(ErrorReply(*texts))

    async def saw(self, event: Event) -> None:
        reply = self.reply_in(event)
        if reply is None or event.partial:
            return
        if is_error(event):
            await self.lanes.alerts.raised_in(reply.around)
        if event.content is None:
            return
        reply.events.append(event)
        # A callback that has stood in for the model may be gone on replay.
        if not (self.attempt.has_record(reply.key) or self.attempt.halted):
            made = [_as_text(LlmResponse(content=event.content))]
            await self.lanes.notes.keep(reply.key, "reply", made)


def is_error(response: LlmResponse) -> bool:
    return bool(response.error_code and not response.content)


def name_calls(response: LlmResponse) -> None:
    """As ADK would, but before the record: it names branches after these ids."""
    for call in response.get_function_calls():
        call.id = call.id or f"adk-{uuid.uuid4()}"


def _as_text(response: LlmResponse) -> str:
    return encoding.dump(response, LlmResponse, "The model's reply").decode(errors="surrogatepass")


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def usage_of(model: str, responses: list[LlmResponse]) -> ModelUsage:
    used = next((r.usage_metadata for r in reversed(responses) if r.usage_metadata), None)
    if used is None:
        return ModelUsage(model)
    input, output = used.prompt_token_count or 0, used.candidates_token_count or 0
    thoughts = used.thoughts_token_count or 0
    # Gemini counts thoughts beside the candidates, and LiteLLM among them.
    if used.total_token_count != input + output:
        output += thoughts
    input += used.tool_use_prompt_token_count or 0
    return ModelUsage(model, input, output, used.cached_content_token_count or 0, thoughts)
