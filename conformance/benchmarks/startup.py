"""What `import outlive` adds to importing SQLAlchemy and pydantic.

Most of it is declaring tables, statements and records. It loads no agent framework.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial

from harness import Bench, Clock

PROGRAM = """
import time, sqlalchemy
from pydantic import BaseModel
started = time.perf_counter()
{}
print(time.perf_counter() - started)
"""


async def fresh_interpreter(cache: str, statement: str, clock: Clock) -> None:
    command = [sys.executable, "-c", PROGRAM.format(statement)]
    # With compiled modules at hand, as after an install. The first round writes them.
    env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
    clock.seconds.append(float(subprocess.check_output(command, env=env)))


async def measure(bench: Bench) -> None:
    if bench.on_sqlite and bench.wants(row := "import"):
        statements = ("import outlive", "from outlive import Ledger; Ledger(':memory:')")
        timed = partial(fresh_interpreter, bench.enter_context(tempfile.TemporaryDirectory()))
        found = await bench.race({one: partial(timed, one) for one in statements})
        bench.say(row, f"adds {found[statements[0]] * 1e3:.0f} ms", found)
