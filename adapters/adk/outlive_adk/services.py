"""Outlive's URI schemes for `adk web`, `adk api_server` and `adk run`."""

from collections.abc import Callable
from typing import TypeVar

from outlive import Ledger
from outlive.adapter import as_ledger
from outlive_adk.artifacts import OutliveArtifactService
from outlive_adk.history import OutliveSessionService
from outlive_adk.memory import OutliveMemoryService

T = TypeVar("T")

# ADK matches a scheme exactly, and people keep the driver of the URL that they had.
SCHEMES = (
    "outlive+sqlite",
    "outlive+sqlite+aiosqlite",
    *(
        f"outlive+{name}{driver}"
        for name in ("postgresql", "postgres")
        for driver in ("", "+asyncpg", "+psycopg", "+psycopg2")
    ),
)


def register_services() -> None:
    """Teach ADK's command line the URIs `outlive+sqlite://` and `outlive+postgresql://`.

    Call it from a `services.py` in the folder that you pass to `adk web`, `adk api_server` or `adk
    run`. `--session_service_uri`, `--artifact_service_uri` and `--memory_service_uri` then take a
    URI such as `outlive+sqlite:///agent.db`, and the command stops at once if the database cannot
    be opened.

    ADK ignores a `services.py` whose import fails. If it rejects the URI, check that Outlive is
    installed in the environment that runs `adk`.
    """
    # Imported here because it loads all of ADK's command line.
    from google.adk.cli.service_registry import get_service_registry

    registry = get_service_registry()
    for scheme in SCHEMES:
        registry.register_session_service(scheme, _factory(_hosted_sessions))
        registry.register_artifact_service(scheme, _factory(OutliveArtifactService))
        registry.register_memory_service(scheme, _factory(OutliveMemoryService))


def _hosted_sessions(ledger: Ledger) -> OutliveSessionService:
    service = OutliveSessionService(ledger)
    service._hosted = True
    return service


def _factory(service: Callable[[Ledger], T]) -> Callable[..., T]:
    def build(uri: str, **_: object) -> T:
        ledger = as_ledger(uri)
        # A wrong address should stop the command, not fail its first request.
        OutliveSessionService(ledger)._sessions.user_state("", "")
        return service(ledger)

    return build
