"""Gives the SDK's tests an `OutliveSession` wherever they ask for a `SQLiteSession`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import agents
import agents.extensions.memory.encrypt_session  # it must go on seeing the stock class
import common
import pytest

from outlive import Ledger
from outlive.names import digest, new_id
from outlive_openai_agents import OutliveSession

_ledger = Ledger(common.database_url())
_made: list[OutliveSession] = []


class StandIn(OutliveSession):
    """Each file that a test names is a tenant, and so is each in-memory database."""

    def __init__(
        self,
        session_id: str,
        db_path: str | Path = ":memory:",
        sessions_table: str = "",
        messages_table: str = "",
        session_settings: Any = None,
    ) -> None:
        file = new_id() if db_path == ":memory:" else os.path.abspath(db_path)
        tenant = digest(file, messages_table).hex()
        super().__init__(session_id, _ledger.scoped(tenant), session_settings=session_settings)
        _made.append(self)


for _module in (agents, agents.memory, agents.memory.sqlite_session):
    vars(_module)["SQLiteSession"] = StandIn


@pytest.fixture(scope="session", autouse=True)
def _close_ledger() -> Iterator[None]:
    with _ledger:
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    _made.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Any:
    report = yield
    if report.when == "call" and report.passed and not _made:
        report.user_properties.append(("counted_as", "that use no such session"))
    return report
