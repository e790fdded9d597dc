"""A second process, which is killed with an effect in flight."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from outlive import OutliveError, current_run
from outlive.console.demo import tools
from outlive.console.demo.shop import ledger_at

_PROGRAM = f"import sys, {__name__} as crash; crash.work(sys.argv[1])"


@contextlib.contextmanager
def doomed(path: Path) -> Iterator[None]:
    """It starts up beside the body, and is killed once it has got far enough."""
    pipe = subprocess.PIPE
    command = [sys.executable, "-P", "-c", _PROGRAM, str(path)]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as child:
        assert child.stdout is not None and child.stderr is not None
        try:
            yield
            if not child.stdout.readline():
                raise OutliveError(f"The demo's second process failed.\n{child.stderr.read()}")
        finally:
            child.kill()


def work(path: str) -> None:
    ledger = ledger_at(Path(path))

    @ledger.effect(intent="pay:{supplier}")
    def pay_supplier(supplier: str, cents: tools.Cents) -> tools.Receipt:
        os.write(sys.stdout.fileno(), b"in flight\n")
        sys.stdin.read()  # it ends only if the demo has died first
        os._exit(1)

    # The demo's worker takes this run over. It does not serve the other, which stays dead.
    @ledger.job
    def payout(supplier: str) -> None:
        pay_supplier(supplier, 48_000)

    @ledger.job
    def stocktake(warehouse: str) -> None:
        for aisle, count in enumerate([212, 87, 140], 1):
            current_run().step(f"count aisle {aisle}", int, count)
        paying.start()
        paying.join()

    paying = threading.Thread(
        target=payout.run_sync, args=["kiln-and-co"], kwargs={"run_id": "payout-kiln-and-co"}
    )
    stocktake.run_sync("leeds", run_id="stocktake-leeds")
