"""What a reader of `ledger.runs.events` gets of an ADK run.

The model is asked to stream beneath the runner, so the session, the callbacks and `run.output`
still get one whole response. A model that raises `NotImplementedError`, or answers a stream with
status 400, is asked again without one.

- Each reply of an agent or an agent node is a message of its own, with its `agent`, also when
  several run side by side. Thoughts are left out.
- A custom agent's or a node's message, and a callback's stand-in for a reply, come whole.
- A reply that code may change comes in its final form. That code is an `after_model_callback`, a
  plugin's `on_event_callback`, a `PlanReActPlanner` or a code executor. The reply comes in pieces
  only under `stream` or `StreamingMode.SSE`, where ADK passes each piece through that code.
- A result that `after_tool_callback` or `on_event_callback` may change comes in its final form,
  once all of the reply's calls have returned.
- Of an `AgentTool`, a single-turn sub-agent or a workflow as a tool, readers get only the call and
  its result.
- Of summaries, and of nodes' outputs that are no messages, they get nothing. The last event has the
  run's text.
"""

from collections.abc import Callable

from google.adk.agents import InvocationContext
from google.adk.events import Event

from outlive.adapter import Said, Speech
from outlive_adk.items import ITEMS, calls_around, is_adks, text_of
from outlive_adk.places import Lanes
from outlive_adk.replies import Replies

_RELAYING = ("finish_task", "set_model_response")
"""ADK's tools whose result is what their model has said."""


class Speaker:
    def __init__(self, lanes: Lanes, replies: Replies, is_stored: Callable[[Event], bool]) -> None:
        self._lanes, self._replies, self._is_stored = lanes, replies, is_stored
        self._replay, self._attempt = lanes.replay, lanes.attempt

    async def tell(self, invocation: InvocationContext, event: Event) -> None:
        """Called with the event as the last plugin has left it, before it is stored."""
        session, reply = invocation.session, self._replies.reply_in(event)
        if self._attempt.halted or not self._replies.is_heard(invocation):
            return
        if reply is not None and reply.is_said:
            return
        speech = reply.speech if reply and reply.speech and not reply.speech.is_kept else None
        if event.partial:
            if speech is not None:
                speech.add(text_of(event.content))
            return
        if self._is_stored(event):
            return
        relayed = [
            result.id or ""
            for result in event.get_function_responses()
            # A delegated task's result is the user's.
            if result.name in _RELAYING or (event.author == "user" and not is_adks(result))
        ]
        unanswered = self._attempt.voice.unanswered
        messages = [
            m for m in ITEMS.read(event) if m.role == "assistant" or m.call_id in unanswered
        ]
        if not (messages or relayed) or calls_around([*session.events, event])[-1]:
            return
        for call_id in relayed:
            await self._replay.relays.aio(call_id)
        about = repr([(m.text, m.call_id, [call.id for call in m.calls]) for m in messages])
        key = self._lanes.next_key("said", event.node_info.path, event.branch or "", about)
        if not messages or key in self._lanes.notes:
            return
        if speech is None and messages[-1].role == "assistant":
            speech = await self._of_code(session.events, event.author)
        said = speech.said(messages) if speech else Said(messages)
        await self._lanes.notes.entry(key, "said").keep.aio(None, said=said)

    async def _of_code(self, events: list[Event], agent: str) -> Speech[Event] | None:
        """Code can read withheld events, so the log must never vouch for what it says."""
        asked = next(
            ([e] for e in reversed(events) if e.author == "user" and text_of(e.content)), []
        )
        speech = await self._replay.speech.aio(asked, ITEMS, agent=agent, place=self._replay.root)
        if speech.seen and not speech.follows_revoked:
            return None
        speech.seen = 0
        return speech
