"""Each private name of ADK's that the adapter relies on is still there, and means the same."""

import datetime as dt

from google.adk.artifacts import artifact_util
from google.adk.sessions import Session, _session_write_buffer
from google.adk.sessions.database_session_service import DatabaseSessionService
from google.genai import types

from outlive_adk import private


def test_adk_copies_the_revision_from_handle_to_handle():
    first, second = (Session(id="s", app_name="shop", user_id="ann") for _ in range(2))
    private.set_revision(first, 17)
    assert private.revision_of(second) is None
    _session_write_buffer._copy_version(first, second)
    assert private.revision_of(second) == 17


def test_adk_still_gives_state_its_json_form():
    assert private.json_safe({"day": dt.date(2026, 1, 2)}) == {"day": "2026-01-02"}


def test_adk_still_defines_the_tombstone_and_the_depth_of_references():
    assert private.is_tombstone(artifact_util._new_rewind_tombstone())
    assert not private.is_tombstone(types.Part(text=""))
    assert private.REFERENCE_DEPTH >= 1


async def test_the_stock_service_can_be_kept_from_creating_tables(tmp_path):
    async with DatabaseSessionService(f"sqlite+aiosqlite:///{tmp_path}/stock.db") as stock:
        assert hasattr(stock, "_db_schema_version")
        private.skip_table_setup(stock, legacy=False)
        await stock.prepare_tables()
    assert not (tmp_path / "stock.db").exists()
