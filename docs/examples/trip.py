"""A trip whose car is refused, and whose process is killed while it cancels the other bookings.

    python trip.py                # both starts, in a temporary folder
    python trip.py FOLDER [URL]   # one start: the first is killed, and the second finishes

The travel agency is a file with a line for each request. It does not deduplicate.
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from outlive import (
    Applied,
    Effect,
    EffectFailed,
    Ledger,
    NotApplied,
    Refused,
    current_effect,
    current_run,
)

EXPECTED = ["book flight", "book hotel", "book car", "cancel hotel", "cancel flight"]


def travel(folder: Path, url: str | None = None) -> None:
    agency = folder / "agency.txt"
    # On PostgreSQL the second start waits for the first one's lease to end.
    ledger = Ledger(url or folder / "trip.db", lease=3)

    def send(request: str) -> None:
        with agency.open("a") as file:
            print(f"{request}: {current_effect().key}", file=file)
        print(f"The agency is asked to {request}.", flush=True)

    def look_up(effect: Effect) -> Applied | NotApplied:
        return Applied() if effect.key in agency.read_text() else NotApplied()

    @ledger.effect(reconcile=look_up)
    def cancel(booking: Effect) -> None:
        send(f"cancel {booking.args['what']}")
        if booking.args["what"] == "hotel":
            # The worst moment: the agency has cancelled it, and the ledger does not know.
            os.kill(os.getpid(), signal.SIGKILL)

    @ledger.effect(undo=cancel)
    def book(what: str) -> None:
        send(f"book {what}")
        if what == "car":
            raise Refused("No car is left.")

    @ledger.job
    def booker(what: str) -> None:
        book(what)

    @ledger.job(undo_on=["failed"])
    def trip() -> None:
        for what in ("flight", "hotel", "car"):
            current_run().start(booker, what).result()

    folder.mkdir(exist_ok=True)
    with ledger:
        with suppress(EffectFailed):
            trip.run_sync(run_id="trip")  # with the same id, a second start continues the first
        undone = [effect.args["what"] for effect in ledger.effects.list() if effect.undone]
        print(f"The trip has {ledger.runs.get('trip').status}. Undone: {', '.join(undone)}.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            if subprocess.run([sys.executable, __file__, folder]).returncode == -signal.SIGKILL:
                print("Killed. Starting again.", flush=True)
        lines = Path(folder, "agency.txt").read_text().splitlines()
    sys.exit(0 if [line.split(":")[0] for line in lines] == EXPECTED else 1)


if __name__ == "__main__":
    travel(Path(sys.argv[1]), *sys.argv[2:]) if sys.argv[1:] else main()
