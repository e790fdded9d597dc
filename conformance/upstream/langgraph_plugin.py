"""Gives LangGraph's tests an `OutliveSaver` in place of the stock SQLite savers.

Tests that take no checkpointer, and the repeats of a test for the other stock savers, are dropped.
The transcript tests make an `InMemorySaver` themselves, so there that name is replaced.
"""

import contextlib
import os
import sys
from typing import Any

import common
import pytest

from outlive.base.names import new_id
from outlive_langgraph import OutliveSaver

os.environ["NO_DOCKER"] = "true"

_REPLACED = {"sync_checkpointer": "sqlite", "async_checkpointer": "sqlite_aio"}
_TRANSCRIPTS = "test_pregel_transcript.py"


class StandIn(OutliveSaver):
    def __init__(self, *, serde: Any = None) -> None:
        super().__init__(common.tenant(new_id()), serde=serde)


class MemoryStandIn(StandIn):
    async def aput(self, *args: Any) -> Any:
        """The tests watch both forms by overriding `put`, which `InMemorySaver.aput` calls."""
        return self.put(*args)


def _takes_outlive(item: Any) -> bool:
    params = item.callspec.params if hasattr(item, "callspec") else {}
    savers = [params[name] == stock for name, stock in _REPLACED.items() if name in params]
    return all(savers) if savers else item.path.name == _TRANSCRIPTS


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[Any]) -> None:
    items[:] = filter(_takes_outlive, items)
    for factory in ("_checkpointer_sqlite", "_checkpointer_sqlite_aio"):
        vars(sys.modules["tests.conftest"])[factory] = lambda: contextlib.nullcontext(StandIn())
    if transcripts := sys.modules.get("tests.test_pregel_transcript"):
        del transcripts.RollbackSaver.delete_for_runs  # so that Outlive's own is tested


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: Any) -> Any:
    with pytest.MonkeyPatch.context() as patch:
        if collector.name == _TRANSCRIPTS:
            patch.setattr("langgraph.checkpoint.memory.InMemorySaver", MemoryStandIn)
        return (yield)
