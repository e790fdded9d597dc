"""Every use of a name that ADK keeps private. `tests/test_private.py` fails when one moves."""

from typing import Any

from google.adk.artifacts import artifact_util
from google.adk.sessions import BaseSessionService, Session, _session_util
from google.genai import types


def revision_of(session: Session) -> int | None:
    """The revision that a handle holds; None if Outlive did not give it out.

    It travels where ADK's own services keep theirs, which `BufferedSessionService` copies.
    """
    marker = getattr(session, "_storage_update_marker", None) or ""
    return int(marker.removeprefix("outlive:")) if marker.startswith("outlive:") else None


def set_revision(session: Session, revision: int) -> None:
    session._storage_update_marker = f"outlive:{revision}"


def skip_table_setup(service: BaseSessionService, *, legacy: bool) -> None:
    """Keep a `DatabaseSessionService` from adding indexes to a database that it only reads."""
    from google.adk.sessions.migration import _schema_check_utils as schema

    version = schema.SCHEMA_VERSION_0_PICKLE if legacy else schema.SCHEMA_VERSION_1_JSON
    vars(service).update(_tables_created=True, _db_schema_version=version)


def json_safe(state: dict[str, Any]) -> dict[str, Any]:
    """State as ADK's persistent services store it, which no public function gives."""
    return _session_util.make_json_safe_state(state)


def is_tombstone(part: types.Part) -> bool:
    """Whether a rewind saved this part to remove an artifact. ADK alone defines the marker."""
    return artifact_util._is_rewind_tombstone(part)


# How many references in a row ADK's own artifact services follow.
REFERENCE_DEPTH = artifact_util._MAX_ARTIFACT_REFERENCE_DEPTH
