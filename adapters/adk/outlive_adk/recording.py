"""What runs again after a crash, a pause or a retry.

A run continues by starting its invocation over, on the session and state as they were when it
began. Events that are already stored are not stored again. If the replay leaves the path that the
run took, it stops as diverged before it sends anything new.

- A model reply, a tool call and a summary for compaction are taken from the record, with the tool's
  changes to state.
- So is a finished [callback][outlive_adk.callbacks] of an agent or a plugin.
- A finished workflow node is skipped, unless it is inside a tool call that had not returned. Its
  state and output keep their types.
- An error of a tool, a model or `run_node`, or a parent's timeout on `run_node`, happens again if
  the run went on from it. The error that failed the run is tried again.
- A tool, node or callback that was in flight runs again. Its effects are not repeated, and
  `save_artifact` returns the version that it had.
- A custom agent's own code, instruction providers, `on_event_callback` and callbacks on partial
  responses always run again, and can read `current_run().replaying`. Record their costly or varying
  work with `current_run().step(...)`.

`temp:` state lasts for the whole run. It never reaches the session, and is removed from the record
when the run completes. A live object there, such as a client, cannot be stored. Set it in a
callback, since one that a finished tool or node has set is gone when the run continues.

The record goes by the names of agents and nodes, so rename or move them only with a new `version`.
A run that meets a renamed or moved one stops as diverged, before any effect.
"""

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
    """Follows one attempt through ADK: answers what is in the record, and records the rest.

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
