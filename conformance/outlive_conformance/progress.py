"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from outlive_conformance.scenario import CONTROLS
from outlive_conformance.suite import Result

_LOG_EVERY = 20


class Tally:
    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("", total=None)
        self._done = self._planned = self._kills = self._failed = 0
        self._logged_at = time.monotonic()

    def plan(self, cases: int) -> None:
        self._planned = cases
        self._bar.update(self._task, total=cases)

    def advance(self, result: Result) -> None:
        self._done += 1
        self._kills += result.kills
        if result.status == "failed" and result.cell.backend not in CONTROLS:
            self._failed += 1
            self._say(f"FAILED {result.case} on {result.cell.framework}, {result.cell.backend}")
        text = f"{self._kills} kills, {self._failed} failed"
        self._bar.update(self._task, completed=self._done, description=text)
        if self._bar.disable and time.monotonic() > self._logged_at + _LOG_EVERY:
            self._logged_at = time.monotonic()
            self._say(f"{self._done} of {self._planned} cases so far, {text}")

    def _say(self, line: str) -> None:
        self._bar.console.print(line, markup=False, highlight=False, soft_wrap=True)


@contextlib.contextmanager
def progress() -> Iterator[Tally]:
    console = Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        yield Tally(bar)
