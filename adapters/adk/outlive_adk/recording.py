"""All that follows one attempt through ADK."""

import contextlib
import contextvars
from collections.abc import Iterator

from google.adk.agents import RunConfig
from google.adk.events import Event
from google.adk.sessions import Session

from outlive.adapter import current_attempt
from outlive_adk.callbacks import Callbacks
from outlive_adk.calls import Calls
from outlive_adk.guarding import ToolGuard
from outlive_adk.nodes import Nodes
from outlive_adk.notes import Notes, bound_notes
from outlive_adk.places import Lanes
from outlive_adk.replies import Replies
from outlive_adk.run_history import RunSessionService
from outlive_adk.speaking import Speaker

_recorder: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar(
    "outlive_adk_recorder", default=None
)


def current_recorder() -> "Recorder | None":
    recorder = _recorder.get()
    return recorder if recorder and recorder.attempt is current_attempt() else None


class Recorder:
    """Answers from the record what is in it, and records the rest.

    Args:
        session: The run's own.
        history: None in a host, whose runner has its own session service.
        own_pauses: For `Calls`.
    """

    def __init__(
        self,
        notes: Notes,
        guard: ToolGuard,
        session: Session,
        history: RunSessionService | None,
        *,
        own_pauses: bool,
    ) -> None:
        self.attempt = notes.replay.attempt
        self.lanes = lanes = Lanes(notes, in_host=history is None)
        self.replies = Replies(
            lanes, session, history.expects_calls if history else lambda *_: False
        )
        self.calls = Calls(lanes, guard, own_pauses=own_pauses)
        is_stored = history.has_stored if history else lambda _: False
        self.callbacks = Callbacks(lanes, self.replies, is_stored)
        self.speaker = Speaker(lanes, self.replies, is_stored)
        self.nodes = Nodes(
            lanes,
            history.catch_up if history else lambda _: None,
            history.at_work if history else {},
        )

    @contextlib.contextmanager
    def bind(self, run_config: RunConfig | None) -> Iterator[None]:
        pooled = run_config is not None and run_config.tool_thread_pool_config is not None
        tokens = _recorder.set(self), bound_notes.set(self.lanes.notes)
        try:
            with self.lanes.bind(one_thread=not pooled):
                yield
        finally:
            bound_notes.reset(tokens[1])
            _recorder.reset(tokens[0])

    async def saw(self, event: Event) -> None:
        """Called before the event is stored, and before any tool that it asks for starts."""
        await self.replies.saw(event)
        self.calls.saw(event)
