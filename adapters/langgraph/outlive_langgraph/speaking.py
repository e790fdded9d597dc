"""What readers of a run's events hear of its models and its nodes.

```python
router = model.with_config(tags=["nostream"])  # readers of ledger.runs.events do not hear it
```

- A chat model in a node, a `@task` or a subgraph gives its text as it is produced, and then its
  calls, whether by `invoke`, `stream` or their async forms.
- A model or a subgraph that is tagged `nostream` gives only what its node adds to the messages. So
  do summaries, and the replies under `PIIMiddleware`.
- An `AIMessage` that a node makes gives its text when the node ends, unless the run has said the
  same already.
- A model or an agent inside a tool gives only that tool's result.
- A reply that a retry or a replay sets aside is followed by a `discard`.

As in `stream_mode="messages"`, a reply is heard before an `after_model` hook can change it. To
check it first, tag the model `nostream` and change the reply in `wrap_model_call`.

While someone listens, `invoke` uses the model's stream. Your callbacks get no tokens from that. A
reply comes whole if the model cannot stream, has `disable_streaming`, `stream_usage=False` or `n`
above 1, or if its server refuses the stream with status 400, 422 or 501.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatResult
from langchain_core.runnables import RunnableConfig
from langgraph.constants import TAG_NOSTREAM
from langgraph.types import Overwrite

from outlive.adapter import Flow, Said, Speech, call_path, flow, streams_alike
from outlive_langgraph import private
from outlive_langgraph.items import ITEMS, as_message, neutral
from outlive_langgraph.messages import as_list, transcript_key
from outlive_langgraph.places import Scope

_REFUSALS = (400, 422, 501)
"""How a server answers that will not stream for this model, this account or these options."""


def tags_of(config: RunnableConfig) -> list[str]:
    return [*config.get("tags", ()), *getattr(config.get("callbacks"), "inheritable_tags", ())]


class Asking(NamedTuple):
    """One call of a model, with the tags and the metadata that it has."""

    scope: Scope
    tags: Sequence[str] = (TAG_NOSTREAM,)
    about: Mapping[str, Any] = {}

    @property
    def is_shown(self) -> bool:
        is_internal = TAG_NOSTREAM in self.tags or private.INTERNAL_CALL in self.about
        return not (is_internal or self.scope.tool or call_path(self.scope.here))

    def begin(self, messages: Sequence[BaseMessage]) -> Flow[Speech[BaseMessage]]:
        scope, agent = self.scope, self.about.get("lc_agent_name")
        return scope.replay.speech.flow(
            messages, ITEMS, agent=agent, shown=self.is_shown, place=scope.here
        )

    def said(self, speech: Speech[BaseMessage], result: ChatResult) -> Said:
        self.note(result)
        return speech.said([neutral(one.message) for one in result.generations[:1]])

    def note(self, result: ChatResult) -> None:
        """Readers have this reply, or are about to, so a node that passes it on adds nothing."""
        for one in result.generations[:1] if self.is_shown else ():
            self.scope.run.spoken.update(_names(one.message))


def _names(reply: BaseMessage) -> set[str]:
    """Code may pass on a reply under its id with other text, or its text under another id."""
    ids = [call["id"] for call in getattr(reply, "tool_calls", ())]
    return {repr([str(reply.text), ids]), *filter(None, [reply.id])}


class _Listener(BaseCallbackHandler):
    run_inline = True
    has_heard = False

    def __init__(self, speech: Speech[BaseMessage]) -> None:
        self._speech = speech

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        self.has_heard = True
        if chunk is not None:
            self._speech.add(str(chunk.message.text))

    def tap_output_iter(self, run_id: object, output: Any) -> Any:
        """A model streams beneath `invoke` for a handler that has these two."""
        return output

    tap_output_aiter = tap_output_iter


def ask(
    speech: Speech[BaseMessage],
    stock: Callable[..., Any],
    model: BaseChatModel,
    messages: list[BaseMessage],
    options: dict[str, Any],
) -> Flow[Any]:
    """The stock call, by way of the model's stream if someone is listening and it has one."""

    def call(model: BaseChatModel, *handlers: BaseCallbackHandler) -> Flow[Any]:
        given = dict(options)
        if handlers:
            given["run_manager"] = copy.copy(manager)
            given["run_manager"].handlers = list(handlers)
        return flow.call(lambda: stock(model, messages, **given), inline=True)

    manager: Any = options.get("run_manager")
    listener, awaited = _Listener(speech), flow.is_async(stock)
    if not speech.is_live or manager is None:
        return (yield from call(model))
    if private.streams_anyway(model, options, awaited=awaited):
        return (yield from call(model, *manager.handlers, listener))
    if (streaming := _for_streaming(model, options, awaited=awaited)) is not None:
        try:
            # The application's own handlers get no tokens, as when nobody listens.
            return (yield from call(streaming, listener))
        except Exception as error:
            is_refusal = getattr(error, "status_code", None) in _REFUSALS
            if listener.has_heard or not (is_refusal or isinstance(error, NotImplementedError)):
                raise
    return (yield from call(model))


def _for_streaming(
    model: BaseChatModel, options: dict[str, Any], *, awaited: bool
) -> BaseChatModel | None:
    """None if a stream would not give all that a plain call does: its usage, and each choice."""
    counts = getattr(model, "stream_usage", True)
    if (
        counts is False
        or not streams_alike(type(model).__mro__, private.GENERATING, private.STREAMING)
        or (options.get("n") or getattr(model, "n", None)) not in (None, 1)
        or not private.streams_anyway(model, {"stream": True, **options}, awaited=awaited)
    ):
        return None
    return model if counts else model.model_copy(update={"stream_usage": True})


def of_node(
    scope: Scope, config: RunnableConfig, writes: Sequence[tuple[str, Any]]
) -> Iterator[Said]:
    """What a node adds to the conversation that readers have not had from a model or a tool."""
    run, key = scope.run, transcript_key(scope.task.call.graph)
    if key is None or scope.tool or call_path(scope.place) or TAG_NOSTREAM in tags_of(config):
        return
    updates = (v.value if isinstance(v, Overwrite) else v for name, v in writes if name == key)
    written = [m for update in updates for m in map(as_message, as_list(update)) if m is not None]
    if not written:
        return
    before = [as_message(one) for one in as_list(private.state_before(config, key))]
    ids = {one.id for one in before if one is not None}
    voice = run.attempt.voice
    unanswered = voice.unanswered.keys() - run.saver.results_said(scope.task.id)
    for item in written:
        if item.id in ids if item.id else item in before:
            continue
        message = neutral(item)
        if message.call_id in unanswered:
            yield Said([message])
        is_reply = message.role == "assistant" and (message.text or message.calls)
        if is_reply and run.spoken.isdisjoint(_names(item)) and not voice.said_earlier(message):
            run.spoken.update(_names(item))
            unanswered.update(call.id for call in message.calls)
            yield Said([message])
