"""Two of ADK's services that a replay would otherwise use again: saving, and summarising."""

import copy
from typing import Any, TypeVar

from google.adk.agents import LlmAgent
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.base_events_summarizer import BaseEventsSummarizer
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.artifacts import BaseArtifactService
from google.adk.artifacts.base_artifact_service import ensure_part
from google.adk.events import Event
from google.adk.workflow import BaseNode

from outlive import StepKind
from outlive.adapter import digest, inside_effect
from outlive_adk import encoding, private
from outlive_adk.notes import Notes, current_notes

S = TypeVar("S", bound=BaseArtifactService)


def with_recorded_saves(service: S) -> S:
    """A copy for one attempt, through which code that runs again gets the version that it had."""
    contents: dict[str, bytes] = {}

    async def save_artifact(*, artifact: Any, **about: Any) -> int:
        notes = current_notes()
        place = notes.replay.attempt.locate() if notes else None
        if notes is None or place is None or inside_effect.get():
            return await service.save_artifact(artifact=artifact, **about)
        key, content = place.key("artifact", about["filename"]), _digest(artifact)
        if contents.setdefault(key, content) != content:  # a node's retry has made another
            key += content.hex()
        return await _save_once(service, notes, key, artifact, about)

    twin = copy.copy(service)
    vars(twin)["save_artifact"] = save_artifact
    return twin


async def _save_once(
    service: BaseArtifactService, notes: Notes, key: str, artifact: Any, about: dict[str, Any]
) -> int:
    """The service may be anywhere, so the save cannot share a transaction with its record."""
    where = {name: value for name, value in about.items() if name != "custom_metadata"}
    versions, saved = await service.list_versions(**where), notes.get(f"{key} saved")
    if saved in versions:
        return int(saved)
    latest, saved = notes.get(key), None
    for version in (one for one in versions if latest is not None and one > latest):
        found = await service.load_artifact(**where, version=version)
        if found is not None and _digest(found) == _digest(artifact):
            saved = version
            break
    if saved is None:
        await notes.keep(key, "artifact", max(versions, default=-1))
        saved = await service.save_artifact(artifact=artifact, **about)
    await notes.keep(f"{key} saved", "artifact", saved)
    return int(saved)


def _digest(artifact: Any) -> bytes:
    return digest(ensure_part(artifact).model_dump_json(exclude_none=True))


class _RecordedSummaries(BaseEventsSummarizer):
    def __init__(self, inner: BaseEventsSummarizer | LlmAgent) -> None:
        self._inner = inner

    async def maybe_summarize_events(self, *, events: list[Event]) -> Event | None:
        if isinstance(self._inner, LlmAgent):  # as late as ADK would look for its model
            self._inner = LlmEventSummarizer(llm=self._inner.canonical_model)
        if (notes := current_notes()) is None:
            return await self._inner.maybe_summarize_events(events=events)
        key = digest("summary", len(events), *(repr(e.timestamp) for e in events[-1:])).hex()
        if (found := notes.get(key)) is not None:
            return encoding.load(found, Event)
        if (event := await self._inner.maybe_summarize_events(events=events)) is not None:
            entry = notes.entry(key, private.model_of(self._inner) or "summary", StepKind.MODEL)
            await entry.keep.aio(encoding.dump(event, Event, "The summary"))  # it has been counted
        return event


def with_recorded_summaries(config: EventsCompactionConfig, root: BaseNode) -> Any:
    inner = config.summarizer or root
    if isinstance(inner, _RecordedSummaries) or not isinstance(
        inner, BaseEventsSummarizer | LlmAgent
    ):
        return config
    return config.model_copy(update={"summarizer": _RecordedSummaries(inner)})
