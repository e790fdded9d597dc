"""Gives the SDK's tests an `OutliveSession` wherever they ask for a `SQLiteSession`."""

import os
from pathlib import Path
from typing import Any

import agents
import agents.extensions.memory.advanced_sqlite_session  # it must go on extending the stock class
import agents.extensions.memory.encrypt_session  # it must go on seeing the stock class
import common

from outlive.base.names import digest, new_id
from outlive_openai_agents import OutliveSession


class StandIn(OutliveSession):
    """Each file that a test names is a tenant, and so is each in-memory database."""

    _preserves_history_on_append = vars(OutliveSession)["_preserves_history_on_append"]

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
        super().__init__(session_id, common.tenant(tenant), session_settings=session_settings)


for _module in (agents, agents.memory, agents.memory.sqlite_session):
    vars(_module)["SQLiteSession"] = StandIn
