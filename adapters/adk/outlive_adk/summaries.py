"""Summaries for compaction: paid for once, and written without what is withheld."""

from dataclasses import dataclass
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.base_events_summarizer import BaseEventsSummarizer
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.events import Event
from google.adk.sessions import Session
from google.adk.workflow import BaseNode

from outlive import StepKind
from outlive.adapter import Store, digest
from outlive_adk import encoding, private
from outlive_adk.recording import current_recorder
from outlive_adk.withholding import HEEDS, shown_of, withheld_in


@dataclass(frozen=True)
class History:
    store: Store
    thread: str
    """That of the session's runs."""
    session: Session


class _Summaries(BaseEventsSummarizer):
    def __init__(self, inner: BaseEventsSummarizer | LlmAgent, hosted: History | None) -> None:
        self._inner, self._hosted = inner, hosted

    async def maybe_summarize_events(self, *, events: list[Event]) -> Event | None:
        if isinstance(self._inner, LlmAgent):  # as late as ADK would look for its model
            self._inner = LlmEventSummarizer(llm=self._inner.canonical_model)
        if self._hosted is not None:  # its run may have ended by now
            return await _summarize(self._inner, events, self._hosted)
        if (recorder := current_recorder()) is None:
            return await self._inner.maybe_summarize_events(events=events)
        notes, attempt = recorder.lanes.notes, recorder.attempt
        key = digest("summary", len(events), *(repr(e.timestamp) for e in events[-1:])).hex()
        if (found := notes.get(key)) is not None:
            return encoding.load(found, Event)
        history = History(attempt.store, attempt.thread, recorder.replies.session)
        if (event := await _summarize(self._inner, events, history)) is not None:
            entry = notes.entry(key, private.model_of(self._inner) or "summary", StepKind.MODEL)
            await entry.keep.aio(encoding.dump(event, Event, "The summary"))  # it has been counted
        return event


async def _summarize(
    summarizer: BaseEventsSummarizer, events: list[Event], history: History
) -> Event | None:
    stored = list(history.session.events)
    shown = await shown_of(history.store, history.thread, history.session)
    changed = [(old, new) for old, new in zip(stored, shown, strict=True) if old is not new]
    by_id = {old.id: new for old, new in changed}
    events = [by_id.get(event.id, event) for event in events]
    # ADK puts the last summary first, as an event of its own making.
    for old, new in ((old.actions.compaction, new.actions.compaction) for old, new in changed):
        if old and new and events and events[0].content == old.compacted_content:
            events[0] = events[0].model_copy(update={"content": new.compacted_content})
    summary = await summarizer.maybe_summarize_events(events=events)
    if summary is not None and (heeded := withheld_in(summary, stored, shown)):
        summary.custom_metadata = {**(summary.custom_metadata or {}), HEEDS: heeded}
    return summary


def with_own_summaries(
    config: EventsCompactionConfig, root: BaseNode | None, hosted: History | None = None
) -> Any:
    """For every run of a `durable`, or for one that is `hosted`."""
    inner = config.summarizer or root
    if isinstance(inner, _Summaries):
        inner = inner._inner
    if not isinstance(inner, BaseEventsSummarizer | LlmAgent):
        return config
    return config.model_copy(update={"summarizer": _Summaries(inner, hosted)})
