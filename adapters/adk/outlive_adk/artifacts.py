"""ADK's artifact service on a ledger."""

from typing import Any

from google.adk.artifacts import BaseArtifactService, artifact_util
from google.adk.artifacts.base_artifact_service import ArtifactVersion, ensure_part
from google.adk.errors.input_validation_error import InputValidationError
from google.adk.platform import time as platform_time
from google.genai import types

from outlive import OutliveError
from outlive.adapter import LedgerLike, as_ledger, store_of
from outlive.history.artifacts import Artifacts, Folder, Version
from outlive_adk import encoding, private
from outlive_adk.history import FRAMEWORK

_USER = "user:"


class InvalidArtifact(InputValidationError, OutliveError):
    """ADK's error for an artifact that no artifact service takes."""


class OutliveArtifactService(BaseArtifactService):
    """Stands in for ADK's in-memory, file and GCS artifact services.

    A version of an artifact may have 128 MiB. A larger one raises `UnstorableValue`, and nothing is
    stored.

    Args:
        ledger: A `Ledger`, or whatever `Ledger()` takes. `ledger.scoped("acme")` gives a tenant its
            own artifacts.
    """

    def __init__(self, ledger: LedgerLike = None) -> None:
        self.ledger = as_ledger(ledger)
        self._artifacts = Artifacts(store_of(self.ledger), FRAMEWORK)

    async def save_artifact(
        self,
        *,
        app_name: str,
        user_id: str,
        filename: str,
        artifact: types.Part | dict[str, Any],
        session_id: str | None = None,
        custom_metadata: dict[str, Any] | None = None,
    ) -> int:
        folder, name = _locate(app_name, user_id, session_id, filename)
        part = ensure_part(artifact)
        mime_type = _mime_type(part, Folder(app_name, user_id, session_id))
        content = b""
        if part.inline_data is not None and part.inline_data.data:
            # The bytes are stored as they are: in JSON they would grow by a third.
            content = part.inline_data.data
            blob = part.inline_data.model_copy(update={"data": b""})
            part = part.model_copy(update={"inline_data": blob})
        # JSON has no raw newline, so the first one ends it.
        content = b"\n".join([encoding.dump(part, types.Part, f"Artifact {name!r}"), content])
        details = {
            "custom_metadata": dict(custom_metadata or {}),
            "mime_type": mime_type,
            "create_time": platform_time.get_time(),
        }
        return await self._artifacts.save.aio(folder, name, content, details)

    async def load_artifact(
        self,
        *,
        app_name: str,
        user_id: str,
        filename: str,
        session_id: str | None = None,
        version: int | None = None,
    ) -> types.Part | None:
        depth = private.reference_depth()
        while True:
            folder, name = _locate(app_name, user_id, session_id, filename)
            found = await self._artifacts.get.aio(folder, name, version)
            if found is None or found.content is None:
                return None
            head, _, data = found.content.partition(b"\n")
            part = encoding.load(head, types.Part)
            if data and part.inline_data is not None:
                part.inline_data.data = data
            if (uri := _reference(part)) is None:
                return None if private.is_tombstone(part) else part
            _, _, session_id, filename, version = artifact_util.resolve_artifact_reference(
                file_uri=uri,
                app_name=app_name,
                user_id=user_id,
                session_id=session_id,
                remaining_depth=depth,
            )
            depth -= 1

    async def list_artifact_keys(
        self, *, app_name: str, user_id: str, session_id: str | None = None
    ) -> list[str]:
        folders = {_folder(app_name, user_id, None), _folder(app_name, user_id, session_id)}
        return await self._artifacts.names.aio(*folders)

    async def delete_artifact(
        self, *, app_name: str, user_id: str, filename: str, session_id: str | None = None
    ) -> None:
        await self._artifacts.delete.aio(*_locate(app_name, user_id, session_id, filename))

    async def list_versions(
        self, *, app_name: str, user_id: str, filename: str, session_id: str | None = None
    ) -> list[int]:
        found = await self._artifacts.versions.aio(
            *_locate(app_name, user_id, session_id, filename)
        )
        return [version.number for version in found]

    async def list_artifact_versions(
        self, *, app_name: str, user_id: str, filename: str, session_id: str | None = None
    ) -> list[ArtifactVersion]:
        folder, name = _locate(app_name, user_id, session_id, filename)
        found = await self._artifacts.versions.aio(folder, name)
        return [_describe(folder, name, version) for version in found]

    async def get_artifact_version(
        self,
        *,
        app_name: str,
        user_id: str,
        filename: str,
        session_id: str | None = None,
        version: int | None = None,
    ) -> ArtifactVersion | None:
        folder, name = _locate(app_name, user_id, session_id, filename)
        found = await self._artifacts.get.aio(folder, name, version, content=False)
        return None if found is None else _describe(folder, name, found)


def _folder(app_name: str, user_id: str, session_id: str | None) -> Folder:
    """Ids become part of `artifact://` URIs, so ADK's rules for those apply."""
    artifact_util.validate_path_segment(app_name, "app_name")
    artifact_util.validate_path_segment(user_id, "user_id")
    if session_id is not None:
        artifact_util.validate_path_segment(session_id, "session_id")
    return Folder(app_name, user_id, session_id)


def _locate(
    app_name: str, user_id: str, session_id: str | None, filename: str
) -> tuple[Folder, str]:
    if session_id is None or filename.startswith(_USER):
        return _folder(app_name, user_id, None), _USER + filename.removeprefix(_USER)
    return _folder(app_name, user_id, session_id), filename


def _reference(part: types.Part) -> str | None:
    if part.file_data is not None and artifact_util.is_artifact_ref(part):
        return part.file_data.file_uri
    return None


def _mime_type(part: types.Part, caller: Folder) -> str | None:
    """The type of a part that may be saved. A reference has none of its own."""
    if part.inline_data is not None:
        return part.inline_data.mime_type
    if part.text is not None:
        return "text/plain"
    if part.file_data is None:
        raise InvalidArtifact("Not supported artifact type. Give inline_data, text or file_data.")
    if (uri := _reference(part)) is None:
        return part.file_data.mime_type
    artifact_util.resolve_artifact_reference(
        file_uri=uri,
        app_name=caller.app,
        user_id=caller.user,
        session_id=caller.session,
        remaining_depth=1,
    )
    return None


def _describe(folder: Folder, name: str, version: Version) -> ArtifactVersion:
    uri = artifact_util.get_artifact_uri(
        folder.app, folder.user, name, version.number, folder.session
    )
    return ArtifactVersion(version=version.number, canonical_uri=uri, **version.details)
