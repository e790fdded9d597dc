"""The `outlive_run` fixture, which pytest finds by itself."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from outlive.kernel.current import CurrentRun


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "outlive(user=..., ...): the settings of `outlive_run`")


@pytest.fixture
def outlive_run(request: pytest.FixtureRequest) -> Iterator["CurrentRun"]:
    """`ledger.testing(...)` for every ledger that exists, set by `@pytest.mark.outlive(...)`."""
    from outlive.db.database import all_databases
    from outlive.testing import stand_in

    marker = request.node.get_closest_marker("outlive")
    settings: Any = marker.kwargs if marker else {}
    with stand_in(all_databases(), settings) as run:
        yield run
