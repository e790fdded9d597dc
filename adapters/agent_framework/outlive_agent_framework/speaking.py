"""What those who read `ledger.runs.events` get of a run's agents, and when.

Chat and agent middleware may redact or block a reply. So readers get an agent's text whole, from
the response that middleware returns, once the agent has answered or asks for an approval. To let
text stream past middleware that never changes or blocks a reply, mark each piece:

```python
log_replies.outlive_live = True
```

`ToolApprovalMiddleware` and `MessageInjectionMiddleware` need no mark. `stream` gives the
framework's updates either way.

Readers get:

- The agent's replies, as they are produced. The client streams beneath the framework, so middleware
  and `run.output` are those of a plain run. A client that raises `NotImplementedError`, or an error
  about streaming before its first update, is asked again without streaming.
- Calls and results, as chat or function middleware leaves them. What agent middleware does to them
  comes too late.
- The text of a response that middleware makes up, or gets from another agent.
- The same of an agent that a workflow's executor runs, with its name, even if it gives none of the
  workflow's outputs.
- The text of a workflow's last output, if that is a string or holds assistant messages, and no
  agent has said it.

They get nothing of an agent inside a tool, middleware, a context provider or an edge's condition.
Nor do they get a summary, the manager of a group chat or of Magentic, or a client that an executor
calls itself.
"""

import inspect
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from agent_framework import (
    Agent,
    AgentResponse,
    ChatResponse,
    ChatResponseUpdate,
    Message,
    MessageInjectionMiddleware,
    ResponseStream,
    ToolApprovalMiddleware,
)

from outlive import StepKind
from outlive.adapter import Attempt, Said, Speech
from outlive.adapter import Message as Neutral
from outlive_agent_framework import items, messages, private
from outlive_agent_framework.executor_state import at_work
from outlive_agent_framework.places import Scope

_LEAVES_TEXT = ToolApprovalMiddleware, MessageInjectionMiddleware
_ABOUT_STREAMING = re.compile(r"\bstream(ing)?\b", re.IGNORECASE)


def heard(speech: Speech[Message], update: ChatResponseUpdate) -> None:
    if speech.is_live and update.role in (None, "assistant"):
        speech.add(update.text)


async def reply(speech: Speech[Message], ask: Callable[..., Any]) -> ChatResponse[Any]:
    """The whole reply, by way of a stream if someone is listening and the client has one."""
    whole = await _streamed(speech, ask) if speech.is_live else None
    return await ask(stream=False) if whole is None else whole


async def _streamed(speech: Speech[Message], ask: Callable[..., Any]) -> ChatResponse[Any] | None:
    updates: list[ChatResponseUpdate] = []
    try:
        stream = ask(stream=True)
        if inspect.isawaitable(stream) and not isinstance(stream, ResponseStream):
            stream = await stream
        if not isinstance(stream, ResponseStream):
            return stream if isinstance(stream, ChatResponse) else None
        async with stream:
            async for update in stream:
                updates.append(update)
                heard(speech, update)
            whole = await stream.get_final_response()
    except Exception as error:
        # A provider may refuse to stream a model that it otherwise serves.
        cannot = isinstance(error, NotImplementedError) or _ABOUT_STREAMING.search(str(error))
        if updates or not cannot:
            raise
        return None
    return whole if isinstance(whole, ChatResponse) else ChatResponse.from_updates(updates)


class Speaker:
    """One run of an agent whose replies are for readers."""

    def __init__(self, run: Scope, name: str | None) -> None:
        self._run, self._attempt, self.name = run, run.attempt, name
        self.is_screened = False
        """Middleware may change or block a reply, so readers get only what comes out of that."""
        self._texts = itertools.count()

    def meets(self, kind: str, *sources: Any) -> None:
        self.is_screened |= not all(
            type(one) in _LEAVES_TEXT or getattr(one, "outlive_live", False)
            for one in private.middleware_of(kind, *sources)
        )

    async def has_accepted(self, loop: Scope, reply: Sequence[Message]) -> None:
        """Chat middleware has let this through, so its calls are about to start."""
        if self.is_screened and (calls := messages.open_calls(reply)):
            # A model that middleware fell back to has told of its own.
            new = [one for one in calls if one.call_id not in self._attempt.voice.unanswered]
            said = items.read(Message("assistant", new, author_name=self.name))
            key = loop.place.key("calls said", loop.latest_reply)
            await _say(self._attempt, key, said)
            loop.recording.latest_said = key

    async def has_result(self, key: str, call_id: str, result: Any) -> None:
        if call_id in self._attempt.voice.unanswered:
            said = Neutral(role="tool", call_id=call_id, text=items.text_of(result))
            await _say(self._attempt, f"{key} said", [said])

    async def has_answered(self, response: AgentResponse[Any]) -> None:
        """Whatever readers lack of it. It may be a pause, and not the end."""
        attempt, place = self._attempt, self._run.place
        if place.halted:  # middleware has swallowed that, and made up a response
            return
        if attempt.voice.unanswered and not attempt.trail.is_replaying(None):
            found = (messages.result_of(id, response.messages) for id in attempt.voice.unanswered)
            if results := items.read(Message("tool", [one for one in found if one])):
                await _say(attempt, f"{place.name} results said", results)
        for text in _texts_in(response):
            key = f"{place.name} said {next(self._texts)}"
            if self.is_screened or not attempt.voice.has_said(text):
                await _say(attempt, key, [Neutral(role="assistant", text=text, agent=self.name)])


def speaker_of(run: Scope, agent: Agent[Any], middleware: Any) -> Speaker | None:
    """None for an agent that another one uses, or that routes a workflow."""
    if run.outer is not None or (run.recording.history is None and _is_routing()):
        return None
    speaker = Speaker(run, agent.name)
    speaker.meets("agent", agent.middleware, middleware)
    return speaker


def _is_routing() -> bool:
    """In an edge's condition, or as the manager of a group chat. The framework streams neither."""
    orchestrations = sys.modules.get("agent_framework_orchestrations")
    manager: Any = getattr(orchestrations, "BaseGroupChatOrchestrator", ())
    return (found := at_work.get()) is None or isinstance(found.executor, manager)


async def say_output(attempt: Attempt, output: Any) -> None:
    """A workflow's last output, if it is text that no agent has said."""
    for number, text in enumerate(_texts_in(output)):
        if not attempt.voice.has_said(text):
            await _say(attempt, f"output said {number}", [Neutral(role="assistant", text=text)])


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    given = value.messages if isinstance(value, AgentResponse) else value
    return items.texts_of(
        one
        for one in (given if isinstance(given, list) else [given])
        if isinstance(one, Message) and one.role == "assistant" and not messages.is_summary(one)
    )


async def _say(attempt: Attempt, key: str, said: Sequence[Neutral]) -> None:
    await attempt.record.aio(key, None, kind=StepKind.NOTE, name="said", said=Said(said))
