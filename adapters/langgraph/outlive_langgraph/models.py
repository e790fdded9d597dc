"""A model's reply is recorded before code acts on it, and a replay is given the same one."""

import contextlib
import uuid
import warnings
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.outputs import ChatGeneration, ChatResult, LLMResult
from langchain_core.runnables.config import ensure_config, merge_configs
from langgraph.errors import GraphBubbleUp

from outlive import StepKind, UnstorableValue
from outlive.adapter import Codec, Flow, ModelUsage, Said, Speech, flow, values
from outlive_langgraph import private, speaking
from outlive_langgraph.items import ITEMS
from outlive_langgraph.places import Scope, identify
from outlive_langgraph.recording import GraphEntry
from outlive_langgraph.run_history import Line
from outlive_langgraph.speaking import Asking

_KEY = "model "
_FORMS = (
    *("tools", "tool_choice", "functions", "function_call", "stop", "format"),
    *("response_format", "response_schema", "response_json_schema", "output_config"),
)
"""The options that say what kind of reply is wanted. Others may hold a fresh id."""


class _Replies(Codec[ChatResult]):
    def dump(self, value: ChatResult) -> Any:
        return value

    def load(self, stored: Any) -> ChatResult:
        said, output = values.restore(stored["reply"])
        generations = [ChatGeneration(message=m, generation_info=info) for m, info in said]
        return ChatResult(generations=generations, llm_output=output)


def _part(details: dict[str, int | None] | None, kind: str) -> int:
    """OpenAI's names begin with the tier of service, as in `priority_cache_read`."""
    return max((n or 0 for name, n in (details or {}).items() if name.endswith(kind)), default=0)


def _line(key: str, model: str, result: ChatResult, said: Said | None) -> Line:
    replies = (one.message for one in result.generations)
    reply = next((m for m in replies if isinstance(m, AIMessage)), AIMessage(""))
    used: Any = reply.usage_metadata or {}
    model = reply.response_metadata.get("model_name") or model
    usage = ModelUsage(
        model,
        used.get("input_tokens", 0),
        used.get("output_tokens", 0),
        cached_tokens=_part(used.get("input_token_details"), "cache_read"),
        reasoning_tokens=_part(used.get("output_token_details"), "reasoning"),
    )
    value = {"text": str(reply.text), "tool_calls": reply.tool_calls}
    return Line(key, StepKind.MODEL, model, value, usage, said)


class _Reply(GraphEntry):
    """The record of one request, whose key says what was asked."""

    def __init__(self, scope: Scope, model: str, request: Any, options: dict[str, Any]) -> None:
        attempt, place = scope.run.attempt, scope.here
        self._scope, self._model = scope, model
        if form := {name: options[name] for name in _FORMS if options.get(name)}:
            request = [request, {k: getattr(v, "__name__", v) for k, v in form.items()}]
        key = _KEY + place.key("model", model, identify(request)[0].hex())
        self._spent = []
        attempt.trail.enter(place)
        while (found := attempt.recorded(key)) is not None and found.kind is StepKind.MODEL:
            # Asking again is how a framework retries, in the hope of a better reply.
            if key in scope.run.replies and not _is_acted_on(scope, key):
                self._spent.append(key)
            elif "reply" in found.value and not attempt.has_record(f"spent {key}"):
                break
            elif "reply" not in found.value:
                scope.task.passed_over.append(key)
            attempt.trail.meet(key)
            key += "+"
        # A prompt may hold the time. Whatever was sent on the old reply is still expected.
        self._instead_of = _excuse_replies(scope) if found is None else []
        scope.task.passed_over += self._instead_of
        self.is_recorded = found is not None and found.kind is StepKind.MODEL
        spot = attempt.trail.at(place, key, f"model {model!r}")
        super().__init__(attempt, spot, StepKind.MODEL, model)

    @flow.operation
    def recall(self) -> Flow[Any]:
        for key in self._spent:
            yield from _spend(self._scope, key)
        found = yield from super().recall.flow()
        self._scope.run.replies[self.key] = found is not None
        self._scope.task.has_progress |= found is None
        return found

    @flow.operation
    def keep(self, /, stored: Any, *, said: Said | None = None, **_: Any) -> Flow[Any]:
        line = _line(self.key, self._model, stored, said)
        choices = [[one.message, one.generation_info] for one in stored.generations]
        with contextlib.suppress(UnstorableValue):  # then it is counted, and asked for again
            line.value["reply"] = values.capture([choices, stored.llm_output])
        self._name = line.name
        if any(key not in self._scope.run.replies for key in self._instead_of):
            # A new outcome waits for the recorded ones, but those come after this one.
            self.attempt.trail.give_up_order(self.spot.place.scope)
        return super().keep.flow(line.value, usage=line.usage, said=said)


def _excuse_replies(scope: Scope) -> list[str]:
    """Those that are owed here. A chain whose input has changed had a place beside this one."""
    trail, place = scope.run.attempt.trail, scope.here
    around = place if place is scope.place else place.outer or place
    marks = [
        mark
        for mark in (trail.owed(around.id) if trail.owes(around.id) else ())
        if mark.trace.key.startswith(_KEY)
        and len(mark.trace.path) == len(place.path)
        and mark.trace.scope == place.scope
    ]
    trail.excuse(marks)
    return [mark.trace.key for mark in marks]


def _is_acted_on(scope: Scope, key: str) -> bool:
    trail = scope.run.attempt.trail
    seen = trail.marks[key].trace
    return any(mark.pins and mark.first > seen.order for mark in trail.under(seen.path[0]))


def _spend(scope: Scope, key: str) -> Flow[None]:
    yield from scope.run.attempt.record.flow(
        f"spent {key}", None, kind=StepKind.NOTE, name="reply set aside", said=Said(retracts=key)
    )


def after_success(scope: Scope) -> Flow[None]:
    """Readers discard the recorded replies that the task has finished without."""
    attempt = scope.run.attempt
    for key in scope.task.passed_over:
        if key not in scope.run.replies and not attempt.has_record(f"spent {key}"):
            yield from attempt.record.flow(
                f"unused {key}",
                None,
                kind=StepKind.NOTE,
                name="reply unused",
                said=Said(retracts=key),
            )


def after_failure(scope: Scope, error: BaseException) -> Flow[None]:
    """A reply that its task cannot use would fail every retry, so the model is asked again.

    That shows when it does not parse, or when the task fails on it a second time.
    """
    attempt, replies = scope.run.attempt, scope.run.replies
    if isinstance(error, GraphBubbleUp) or attempt.halted:
        return
    for mark in list(attempt.trail.under(scope.place.id)):
        key = mark.trace.key
        is_suspect = key in replies and (replies[key] or isinstance(error, ValueError))
        if is_suspect and mark.result and not _is_acted_on(scope, key):
            yield from _spend(scope, key)


def _prepare(scope: Scope, speech: Speech[BaseMessage], options: dict[str, Any]) -> Flow[Any]:
    for tool in options.get("tools") or ():
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind not in (None, "function", "custom", "object", "namespace"):
            warnings.warn(
                f"The model's provider runs the tool {kind!r}, so Outlive cannot guard it: after "
                "a crash in a model call it may run again.",
                stacklevel=1,
            )
    if scope.tool is not None:
        return speech.request
    return (yield from scope.replay.briefed.flow(speech.request, ITEMS))


def generate(
    scope: Scope, stock: Callable[..., Any], model: BaseChatModel, /, messages: Any, **kwargs: Any
) -> Flow[Any]:
    task, name, manager = scope.task, private.name_of(model, kwargs), kwargs.get("run_manager")
    asking = Asking(scope, manager.tags, manager.metadata) if manager else Asking(scope, ())
    entry = None
    # Otherwise no code sees this reply before the task's writes are stored.
    if not (
        task.checkpointed and scope.here is task.place and private.only_asks_a_model(task.bound)
    ):
        entry = _Reply(scope, name, messages, kwargs)
        if entry.is_recorded:
            result = yield from entry.perform.flow(lambda: None, _Replies())
            asking.note(result)
            return result
    speech = yield from asking.begin(messages)
    briefed = yield from _prepare(scope, speech, kwargs)

    def request() -> Flow[Any]:
        yield from scope.replay.afford.flow()
        return (yield from speaking.ask(speech, stock, model, briefed, kwargs))

    async def awaited() -> Any:
        return await flow.arun(request())

    ask = awaited if flow.is_async(stock) else lambda: flow.run(request())
    with scope.replay.in_flight(), contextlib.ExitStack() as unless_kept:
        unless_kept.enter_context(speech)
        if entry is not None:
            entry.says = lambda result: asking.said(speech, result)
            return (yield from entry.perform.flow(ask, _Replies(), cancellations=True))
        scope.run.attempt.proceed()
        result = yield from flow.call(ask)
        task.journal(_line(f"{_KEY}{uuid.uuid4()}", name, result, asking.said(speech, result)))
        unless_kept.pop_all()
    return result


class _Streamed:
    """A replay gets the whole reply as one chunk."""

    def __init__(
        self, scope: Scope, model: BaseChatModel, input: Any, config: Any, options: Any
    ) -> None:
        self._scope, self._options, config = scope, options, ensure_config(config)
        tags = [*speaking.tags_of(config), *(model.tags or ())]
        self._asking = Asking(scope, tags, config.get("metadata", {}))
        self.messages = private.messages_for(model, input)
        self.entry = _Reply(scope, private.name_of(model, options), self.messages, options)
        self._chunks: list[AIMessageChunk] = []

    def begin(self) -> Flow[BaseMessage | None]:
        if (found := (yield from self.entry.recall.flow())) is not None:
            result = self.entry.load(_Replies(), found)
            self._asking.note(result)
            return result.generations[0].message
        yield from self._scope.replay.afford.flow(beside_pauses=False)
        self.speech = yield from self._asking.begin(self.messages)
        self.messages = yield from _prepare(self._scope, self.speech, self._options)
        return None

    def add(self, chunk: AIMessageChunk) -> None:
        self._chunks.append(chunk)
        self.speech.add(str(chunk.text))

    def end(self) -> Flow[None]:
        whole = ChatGeneration(message=add_ai_message_chunks(*self._chunks))
        result = ChatResult(generations=[whole])
        with self._scope.replay.in_flight():
            said = self._asking.said(self.speech, result)
            yield from self.entry.keep.flow(result, said=said)


class _Counter(BaseCallbackHandler):
    raise_error = True

    def __init__(self, scope: Scope, model: str, speech: Speech[BaseMessage]) -> None:
        self._scope, self._model, self._speech = scope, model, speech

    def on_llm_end(self, response: LLMResult, *, run_id: uuid.UUID, **kwargs: Any) -> None:
        choices = [one for one in response.generations[0] if isinstance(one, ChatGeneration)]
        result = ChatResult(generations=choices)
        said = Asking(self._scope).said(self._speech, result)
        line = _line(f"{_KEY}{run_id}", self._model, result, said)
        flow.run(line.record(self._scope.run.attempt))


def stream_events(
    scope: Scope,
    stock: Callable[..., Any],
    model: Any,
    /,
    input: Any,
    config: Any = None,
    **kw: Any,
) -> Any:
    """Version 3 hands out a live object, which no record can stand in for. It is only counted."""
    if kw.get("version") == "v3":
        scope.replay.afford(beside_pauses=False)
        # A replay asks again, so readers get only what the node makes of it.
        speech = flow.run(Asking(scope).begin(private.messages_for(model, input)))
        input, counter = speech.request, _Counter(scope, private.name_of(model, {}), speech)
        config = merge_configs(ensure_config(config), {"callbacks": [counter]})
    return stock(model, input, config, **kw)


def stream(
    scope: Scope,
    stock: Callable[..., Any],
    model: Any,
    /,
    input: Any,
    config: Any = None,
    **kw: Any,
) -> Iterator[Any]:
    if not private.streams(model, kw, awaited=False):  # then it invokes the model
        yield from stock(model, input, config, **kw)
        return
    reply = _Streamed(scope, model, input, config, kw)
    if (recorded := flow.run(reply.begin())) is not None:
        yield recorded
        return
    with reply.speech:
        try:
            for chunk in stock(model, reply.messages, config, **kw):
                reply.add(chunk)
                yield chunk
        except Exception as error:
            reply.entry.keep_error(error)
            raise
        flow.run(reply.end())


async def astream(
    scope: Scope,
    stock: Callable[..., Any],
    model: Any,
    /,
    input: Any,
    config: Any = None,
    **kw: Any,
) -> AsyncIterator[Any]:
    if not private.streams(model, kw, awaited=True):
        async for chunk in stock(model, input, config, **kw):
            yield chunk
        return
    reply = _Streamed(scope, model, input, config, kw)
    if (recorded := await flow.arun(reply.begin())) is not None:
        yield recorded
        return
    with reply.speech:
        try:
            async with contextlib.aclosing(stock(model, reply.messages, config, **kw)) as chunks:
                async for chunk in scope.replay.pulled(chunks):
                    reply.add(chunk)
                    yield chunk
        except Exception as error:
            await reply.entry.keep_error.aio(error)
            raise
        await flow.arun(reply.end())
