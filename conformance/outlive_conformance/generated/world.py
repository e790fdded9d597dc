"""All that is outside the run: what was sent, and what has failed. It outlives a SIGKILL."""

import json
from pathlib import Path


class World:
    def __init__(self, file: Path) -> None:
        self._file = file
        file.touch()

    def note(self, what: str, label: str) -> None:
        with self._file.open("a") as log:
            log.write(json.dumps([what, label]) + "\n")

    def all(self, what: str) -> list[str]:
        return [label for kind, label in map(json.loads, self.lines()) if kind == what]

    def lines(self) -> list[str]:
        return self._file.read_text().splitlines()

    def fails(self, label: str, times: int) -> bool:
        """True the first `times` times that a node asks, in whichever go of a loop."""
        node = label.replace("'", "")
        if self.all("failed").count(node) >= times:
            return False
        self.note("failed", node)
        return True
