"""DBOS, as it comes, on an empty database. It exports no telemetry and has no conductor."""

import asyncio

from dbos import DBOS
from harness import Bench


async def launch(bench: Bench) -> str:
    """Returns its database."""
    database = bench.empty()
    url = f"sqlite:///{database}" if bench.on_sqlite else database
    DBOS(
        config={
            "name": "bench",
            "system_database_url": url,
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    await asyncio.to_thread(DBOS.launch)
    bench.callback(DBOS.destroy)
    return database
