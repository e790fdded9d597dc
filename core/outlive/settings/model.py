from datetime import datetime
from typing import Any

from pydantic import SecretStr

from outlive.db.records import Record
from outlive.errors import OutliveError


class AgentSettings(Record):
    """One version of an agent's settings. `settings["model"]` reads a value."""

    agent: str
    version: int = 0
    """0 if none were ever stored."""
    values: dict[str, Any] = {}  # noqa: RUF012
    secrets: dict[str, SecretStr] = {}  # noqa: RUF012
    by: str | None = None
    """Who stored this version."""
    at: datetime | None = None
    damaged: tuple[str, ...] = ()
    """The fields that could not be read, and are empty."""

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def get(self, name: str, default: Any = None) -> Any:
        """The value with this name, or else `default`."""
        return self.values.get(name, default)

    def secret(self, name: str) -> str:
        """The secret with this name, in the clear."""
        return self.secrets[name].get_secret_value()


class StaleSettings(OutliveError):
    """Someone else has edited the settings since the version that the caller saw."""
