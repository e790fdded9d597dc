"""A payroll job that is killed halfway, and pays everyone once. It needs no agent framework."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from outlive import Ledger, current_run

STAFF = ["Ann", "Bob", "Cy", "Di"]


def pay_everyone(folder: Path) -> None:
    ledger = Ledger(folder / "payroll.db")

    @ledger.effect(intent="salary:{month}:{name}")
    def pay(month: str, name: str) -> None:
        with (folder / "bank.txt").open("a") as bank:
            print(name, file=bank)

    @ledger.job
    def payroll(month: str) -> None:
        for name in STAFF:
            if name == "Cy" and current_run().attempt == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            pay(month, name)

    with ledger:
        payroll.run_sync("May", run_id="payroll-may").raise_for_status()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for start in ("First start", "After the kill"):
            subprocess.run([sys.executable, __file__, folder])
            paid = Path(folder, "bank.txt").read_text().split()
            print(f"{start}, the bank has paid: {', '.join(paid)}")
    sys.exit(0 if paid == STAFF else 1)


if __name__ == "__main__":
    pay_everyone(Path(sys.argv[1])) if sys.argv[1:] else main()
