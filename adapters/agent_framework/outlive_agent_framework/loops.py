"""One loop of a chat client between its model and its tools, with Outlive's middleware in it."""

import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from agent_framework import (
    ChatContext,
    ChatMiddleware,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    FunctionTool,
    Message,
    ResponseStream,
    normalize_messages,
    normalize_tools,
)

from outlive import StepKind, UsageError
from outlive_agent_framework import encoding, messages, private, wiring
from outlive_agent_framework.agent_runs import AgentRun
from outlive_agent_framework.calls import Calls
from outlive_agent_framework.places import Recording, Scope
from outlive_agent_framework.speaking import Speaker

_ORIGINAL = "outlive_original"


def original_of(client: Any) -> Any:
    """Middleware sees a copy of its client, and may call that."""
    return vars(client).get(_ORIGINAL, client)


class Loop(Scope, ChatMiddleware):
    """The arguments are as `AgentRun`'s. As chat middleware it is outside all the application's."""

    def __init__(
        self,
        recording: Recording,
        get_response: Callable[..., Any],
        client: Any,
        request: Sequence[Message],
        given: dict[str, Any],
    ) -> None:
        self._request = normalize_messages(request)
        super().__init__(recording, "chat", self._request)
        self._get_response, self._client, self._given = get_response, original_of(client), given
        parent, session = self.parent, (given.get("client_kwargs") or {}).get("session")
        is_its_own = isinstance(parent, AgentRun) and session is parent.session
        self._run = parent if isinstance(parent, AgentRun) and is_its_own else None
        is_outermost = self._run is not None and self._run.outer is None
        history = recording.history
        self._history = history if history and is_outermost and session is history.session else None
        self._latest: Sequence[Message] = ()
        self._latest_turn = ""
        self.is_briefed: bool = is_outermost or self._stands_in_for(parent)
        spoken_for = parent if self.is_briefed and isinstance(parent, Loop) else self._run
        self.speaker: Speaker | None = spoken_for.speaker if spoken_for else None
        terminates = client.function_invocation_configuration.get("terminate_on_unknown_calls")
        self.stops_at_unknown_calls = bool(terminates and self._history)
        """And that fails the whole run."""
        self._calls = Calls(self, self._run)

    def _stands_in_for(self, parent: Scope | None) -> bool:
        """Whether it takes over a briefed request, as another model does when the first is down."""
        if not isinstance(parent, Loop) or not parent.is_briefed:
            return False
        return messages.contents(parent._latest[-1:]) == messages.contents(self._request[-1:])

    def note_tools(self, called: dict[str, FunctionTool]) -> None:
        """A request for approval only names its tool."""
        if self._run is not None:
            self._run.pauses.tools.update(called)

    def is_for(self, client: Any) -> bool:
        """A client without a loop of its own, such as one that summarises, asks in here too."""
        return original_of(client) is self._client

    def _start(self, *, stream: bool) -> Any:
        client, given = copy.copy(self._client), dict(self._given)
        vars(client)[_ORIGINAL] = self._client
        client.function_middleware = [self._calls.outermost, *client.function_middleware]
        if not isinstance(client, ChatMiddlewareLayer):
            name = type(client).__name__
            advice = "Put ChatMiddlewareLayer among its bases, after FunctionInvocationLayer."
            self.attempt.stop(UsageError(f"A durable run cannot follow a {name}. {advice}"))
        client.chat_middleware = [self, *client.chat_middleware]
        given["middleware"] = [*(given.get("middleware") or ()), self._calls.innermost]
        options = given.get("options") or {}
        tools = [self._counted_here(tool) for tool in normalize_tools(options.get("tools"))]
        if tools:
            given["options"] = {**options, "tools": tools}
        of_the_agent = (given.get("client_kwargs") or {}).get("middleware")
        of_the_agent = of_the_agent if isinstance(of_the_agent, Sequence) else [of_the_agent]
        of_the_agent = [one for one in of_the_agent if one is not None]
        if self.speaker is not None:
            around = self._client.function_middleware, given["middleware"][:-1], of_the_agent
            self.speaker.meets("chat", self._client.chat_middleware, *around)
            self._calls.speaker = (
                self.speaker if private.middleware_of("function", *around) else None
            )
        try:
            wiring.check_middleware([*self._client.function_middleware, *of_the_agent])
            if self._run is not None and self.recording.names is not None:
                self.recording.names.listed(self._run.agent, tools)
        except UsageError as error:
            self.attempt.stop(error)
        return self._get_response(client, self._request, stream=stream, **given)

    def _counted_here(self, tool: Any) -> Any:
        """A tool's limits are counted on the object, which other runs and attempts share."""
        if not isinstance(tool, FunctionTool):
            return tool
        if tool.max_invocations is None and tool.max_invocation_exceptions is None:
            return tool
        limited = self.recording.limited
        if id(tool) not in limited:
            own = copy.copy(tool)
            own.invocation_count = own.invocation_exception_count = 0
            limited[id(tool)] = limited[id(own)] = tool, own
        return limited[id(tool)][1]

    async def response(self) -> ChatResponse[Any]:
        await self.open()
        with self.inside():
            response: ChatResponse[Any] = await self._start(stream=False)
        return response

    def stream(self) -> ResponseStream[ChatResponseUpdate, ChatResponse[Any]]:
        response: ChatResponse[Any]

        async def updates() -> AsyncIterator[ChatResponseUpdate]:
            nonlocal response
            await self.open()
            stream = self._start(stream=True)
            async for update in self.pulled(stream):
                yield update
            with self.inside():
                response = await stream.get_final_response()

        return ResponseStream(updates(), finalizer=lambda _: response)

    async def process(self, context: ChatContext, call_next: Callable[[], Awaitable[None]]) -> None:
        self._latest, remarks = context.messages, self._calls.remarks
        self._latest_turn = self.turn
        for call_id in list(remarks):
            if (result := messages.result_of(call_id, context.messages)) is not None:
                messages.add_to(result, remarks.pop(call_id))
        if self._history is not None:
            self._history.note_request(context.messages)
        if context.stream:
            context.stream_result_hooks.append(self._accept)
        await call_next()
        if isinstance(context.result, ChatResponse):
            await self._accept(context.result)

    async def _accept(self, reply: ChatResponse[Any]) -> ChatResponse[Any]:
        if self.place.halted:  # middleware has swallowed that, and made up a reply
            raise self.attempt.halts.halt(self.place)
        if self.turn == self._latest_turn:
            await self._pass_if_cached(reply)
        if self._history is not None:
            await self._history.note_reply(self.turn, reply.messages)
        if self.speaker is not None:
            await self.speaker.has_accepted(self, reply.messages)
        return reply

    async def _pass_if_cached(self, reply: ChatResponse[Any]) -> None:
        """Middleware has skipped the model. That is the same path if it gives the same reply."""
        found = self.attempt.recorded(self.turn)
        if found is not None and found.kind is StepKind.MODEL:
            first = encoding.load(found.value).get("messages", ())
            if messages.gist(first) == messages.gist(reply.messages):
                key = self.take_reply()
                await self.replay.entry(key, StepKind.MODEL, "model", place=self.place).recall.aio()
