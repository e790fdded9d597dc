"""What the controls on DBOS need: its packages, and a database. This does not import DBOS."""

from pathlib import Path

from outlive_conformance import harnesses, postgres
from outlive_conformance.protocol import NotApplicable
from outlive_conformance.scenario import DBOS_ON_POSTGRES
from outlive_conformance.servers import Missing

_INTEGRATIONS = {"adk": "dbos-google-adk", "openai-agents": "dbos-openai-agents"}
_URL = "dbos.url"


def check(framework: str, backend: str) -> None:
    """Raise unless the framework can be played on that control."""
    integration = _INTEGRATIONS.get(framework)
    if integration is None and framework in harnesses.KNOWN:  # another harness answers for itself
        raise NotApplicable("The suite has DBOS's integrations for ADK and the Agents SDK only.")
    if integration and not harnesses.has("dbos", integration):
        raise Missing(f"DBOS's integration is missing. Run: pip install {integration}")
    if backend == DBOS_ON_POSTGRES and not postgres.is_available():
        raise Missing("DBOS on PostgreSQL needs the server's binaries or $OUTLIVE_TEST_POSTGRES.")


def assign(folder: Path, url: str) -> None:
    """Give a case this database in the place of a file. A harness is told only the folder."""
    (folder / _URL).write_text(url)


def database_of(folder: Path) -> str:
    assigned = folder / _URL
    return assigned.read_text() if assigned.exists() else f"sqlite:///{folder}/dbos.db"
