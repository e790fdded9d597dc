"""Saving an artifact, which a replay would otherwise do again."""

import copy
from typing import Any, TypeVar

from google.adk.artifacts import BaseArtifactService
from google.adk.artifacts.base_artifact_service import ensure_part

from outlive.adapter import digest, inside_effect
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
    # A kill may have come between the save and its note: look among the versions made since.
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
