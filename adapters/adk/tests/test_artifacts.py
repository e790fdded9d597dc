import asyncio
import os
import threading

import pytest
from google.genai import types

from outlive.db import envelope
from outlive.errors import UnstorableValue
from outlive_adk import OutliveArtifactService, OutliveSessionService

S1 = {"app_name": "shop", "user_id": "ann", "session_id": "s1"}
FILE = {**S1, "filename": "report"}


def blob(data):
    return types.Part.from_bytes(data=data, mime_type="application/pdf")


async def test_saves_that_race_each_get_a_version_of_their_own(ledger):
    service = OutliveArtifactService(ledger)
    parts = [types.Part(text=str(n)) for n in range(12)]
    versions = await asyncio.gather(*(service.save_artifact(**FILE, artifact=p) for p in parts))
    assert sorted(versions) == list(range(12))
    assert [await service.load_artifact(**FILE, version=n) for n in versions] == parts


async def test_64_megabytes_are_stored_and_what_cannot_be_is_named(ledger, monkeypatch):
    service = OutliveArtifactService(ledger)
    large = blob(os.urandom(1024) * 65536)
    await service.save_artifact(**FILE, artifact=large)
    monkeypatch.setattr(envelope, "MAX_BYTES", 4000)
    with pytest.raises(UnstorableValue, match="Artifact 'report' takes"):
        await service.save_artifact(**FILE, artifact=blob(bytes(4001)))
    with pytest.raises(UnstorableValue, match=r"'report'\['custom_metadata'\]\['lock'\]"):
        metadata = {"lock": threading.Lock()}
        await service.save_artifact(**FILE, artifact=blob(b"x"), custom_metadata=metadata)
    assert await service.list_versions(**FILE) == [0]
    same = await service.load_artifact(**FILE) == large
    assert same


async def test_artifacts_stay_when_their_session_goes_and_are_one_tenants_own(ledger):
    service, sessions = OutliveArtifactService(ledger), OutliveSessionService(ledger)
    other = OutliveArtifactService(ledger.scoped("acme"))
    await sessions.create_session(**S1)
    for name in "report", "user:photo":
        await service.save_artifact(**S1, filename=name, artifact=blob(b"x"))
        assert await other.load_artifact(**S1, filename=name) is None
        await other.delete_artifact(**S1, filename=name)
    await sessions.delete_session(**S1)
    assert await service.list_artifact_keys(**S1) == ["report", "user:photo"]
    assert await other.list_artifact_keys(**S1) == []


async def test_a_versions_uri_can_be_saved_as_a_reference_to_it(ledger):
    service = OutliveArtifactService(ledger)
    await service.save_artifact(**FILE, artifact=blob(b"x"))
    uri = (await service.get_artifact_version(**FILE)).canonical_uri
    await service.save_artifact(**S1, filename="link", artifact={"fileData": {"fileUri": uri}})
    assert await service.load_artifact(**S1, filename="link") == blob(b"x")
