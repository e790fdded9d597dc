"""A model's reply is committed before anything acts on it, and is never asked for twice."""

import asyncio
import contextlib
import copy
import functools
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from agent_framework import (
    BaseChatClient,
    ChatResponse,
    ChatResponseUpdate,
    FunctionTool,
    Message,
    ResponseStream,
    normalize_tools,
)

from outlive import StepKind
from outlive.adapter import ModelUsage, Speech, flow
from outlive_agent_framework import encoding, items, private, speaking, withholding
from outlive_agent_framework.loops import Loop, original_of
from outlive_agent_framework.messages import Codec, contents, is_call
from outlive_agent_framework.places import Recording, Scope, scope_here

# Not a structured reply's value, which is read from its text again.
_FIELDS = (
    "messages",
    "response_id",
    "conversation_id",
    "model",
    "created_at",
    "finish_reason",
    "usage_details",
    "continuation_token",
    "additional_properties",
)


def recorded(recording: Recording, client: BaseChatClient[Any]) -> BaseChatClient[Any]:
    """A copy for one request."""
    loop = scope_here(recording)

    def request(*, messages: Sequence[Message], stream: bool, options: Any, **rest: Any) -> Any:
        scope = loop if isinstance(loop, Loop) else Scope(recording, "model", messages)
        turn = _Turn(scope, original_of(client), messages, options, rest)
        if stream:
            return private.stream_of(client, turn.updates(), options.get("response_format"))
        return turn.reply()

    return private.with_request(client, request)


class _Turn:
    """One request to a model.

    In a loop, a reply is matched with its record by position, not by the model's input: middleware
    may read the clock, and the reply that was acted on is the truth either way.
    """

    _speech: Speech[Message]
    """Set by `_prepared`."""

    def __init__(
        self,
        scope: Scope,
        client: BaseChatClient[Any],
        request: Sequence[Message],
        options: Mapping[str, Any],
        rest: dict[str, Any],
    ) -> None:
        self._scope, self._client, self._request = scope, client, request
        self._options, self._rest = options, rest
        self._speaker = scope.speaker if isinstance(scope, Loop) and scope.is_for(client) else None
        model = options.get("model") or getattr(client, "model", None)
        self._model = model if isinstance(model, str) else None

    async def reply(self) -> ChatResponse[Any]:
        if (found := await self._recorded()) is not None:
            return found
        with self._scope.replay.in_flight():
            ask = await self._prepared()
            with self._speech:
                async with self._asking():
                    reply = await speaking.reply(self._speech, ask)
                await self._keep(reply)
        return reply

    async def updates(self) -> AsyncIterator[ChatResponseUpdate]:
        if (found := await self._recorded()) is not None:
            for update in found.to_updates():
                yield update
            return
        ask = await self._prepared()
        with self._speech:
            async with self._asking():
                stream = ask(stream=True)
                async with stream if isinstance(stream, ResponseStream) else await stream as stream:
                    async for update in self._scope.replay.pulled(stream):
                        speaking.heard(self._speech, update)
                        # Middleware may change it in place, and will do so to the record's again.
                        shown = copy.copy(update)
                        shown.contents = list(map(copy.copy, update.contents))
                        yield shown
                    reply = await stream.get_final_response()
            with self._scope.replay.in_flight():
                await self._keep(reply)

    async def _recorded(self) -> ChatResponse[Any] | None:
        scope = self._scope
        if not isinstance(scope, Loop):
            await scope.open()
        name = self._model or type(self._client).__name__
        self._entry = scope.replay.entry(
            scope.take_reply(), StepKind.MODEL, name, place=scope.place
        )
        if (found := await scope.replay.turn.aio(self._entry)) is None:
            return None
        fields = self._entry.load(encoding.Values[dict[str, Any]](), found)
        was, now = fields.pop("tools", {}), self._tools_of(fields.get("messages", ()))
        # A call would be made in another place than before, where its record is not found.
        for tool in sorted(name for name in was if was[name] != now.get(name)):
            change = f"no longer {was[tool]}" if tool in now else "is gone"
            scope.replay.left_path(f"a reply calls {tool}, which {change}")
        return ChatResponse(**fields, response_format=self._options.get("response_format"))

    def _tools_of(self, reply: Sequence[Message]) -> dict[str, str]:
        """How the framework treats each tool that the reply calls and that is on offer."""
        called = {one.name for one in contents(reply) if is_call(one)}
        offered = normalize_tools(self._options.get("tools")) if called else ()
        tools = {t.name: t for t in offered if isinstance(t, FunctionTool) and t.name in called}
        if isinstance(self._scope, Loop):
            self._scope.note_tools(tools)
        return {name: _treatment(tool) for name, tool in tools.items()}

    async def _prepared(self) -> Callable[..., Any]:
        """The client's own request, less what is withheld. It lacks only `stream=`."""
        scope, speaker = self._scope, self._speaker
        about = {"agent": speaker and speaker.name, "shown": speaker is not None}
        self._speech, request, options = await withholding.request(
            scope, self._client, self._request, self._options, **about
        )
        if speaker is not None and speaker.is_screened:
            self._speech.is_shown = self._speech.is_live = False
        if isinstance(scope, Loop) and scope.is_briefed:
            request = await scope.replay.briefed.aio(request, Codec())
        ask = private.request_of(self._client)
        return functools.partial(ask, messages=request, options=options, **self._rest)

    @contextlib.asynccontextmanager
    async def _asking(self) -> AsyncIterator[None]:
        """Middleware may act on an error or a timeout, by asking again or by asking another."""
        began = time.monotonic()
        try:
            yield
        except asyncio.CancelledError as error:
            await flow.arun(self._entry.keep_cancellation(error, began))
            raise
        except Exception as error:
            await self._entry.keep_error.aio(error)
            raise

    async def _keep(self, reply: ChatResponse[Any]) -> None:
        used = reply.usage_details or {}
        usage = ModelUsage(
            self._model or reply.model or type(self._client).__name__,
            used.get("input_token_count") or 0,
            used.get("output_token_count") or 0,
            cached_tokens=used.get("cache_read_input_token_count") or 0,
            reasoning_tokens=used.get("reasoning_output_token_count") or 0,
        )
        fields = {name: value for name in _FIELDS if (value := getattr(reply, name))}
        if tools := self._tools_of(reply.messages):
            fields["tools"] = tools
        stored = encoding.dump(fields, "The model's reply")
        said = self._speech.said([one for each in reply.messages for one in items.read(each)])
        await self._entry.keep.aio(stored, usage=usage, said=said)
        if self._speech.is_shown:
            self._scope.recording.latest_said = self._entry.key
        if isinstance(loop := self._scope, Loop) and loop.stops_at_unknown_calls:
            unknown = any(
                is_call(one) and one.name not in tools for one in contents(reply.messages)
            )
            loop.recording.malformed = self._entry.key if unknown else None


def _treatment(tool: FunctionTool) -> str:
    if tool.approval_mode == "always_require":
        return "needs an approval"
    return "waits for its result" if tool.declaration_only else "runs at once"
