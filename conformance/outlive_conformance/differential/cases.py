"""The cases of a program: undisturbed, and disturbed in each way at each point that it passes."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from outlive_conformance.databases import Sites
from outlive_conformance.differential.comparing import Difference, differences
from outlive_conformance.differential.program import Framework, Program
from outlive_conformance.differential.running import is_fault, on_durable, on_stock
from outlive_conformance.differential.world import Disturbance, World


class BrokenProgram(Exception):
    """It does not do on the stock runner what it declares, so there is nothing to compare with."""


@dataclass(frozen=True)
class Result:
    program: str
    disturbance: Disturbance
    differences: list[Difference]

    def __str__(self) -> str:
        lines = "".join(f"\n    {aspect}: {detail}" for aspect, detail in self.differences)
        return f"{self.program} {self.disturbance}{lines or ': as stock'}"


def compare(
    framework: Framework, program: Program, sites: Sites, only: str = "*"
) -> Iterator[Result]:
    """The result of each case whose name matches the pattern `only`."""
    with tempfile.TemporaryDirectory(prefix="outlive-differential-") as name:
        log = Path(name, "log")
        stock = World(log, Disturbance())
        error = on_stock(framework, program, stock)
        if (error and type(error).__name__) != program.raises:
            raise BrokenProgram(f"On stock, {program.name} ended with {error!r}.") from error

        def play(disturbance: Disturbance) -> tuple[World, Result]:
            world = World(log, disturbance)
            with tempfile.TemporaryDirectory(dir=name) as folder, sites.lend(Path(folder)) as site:
                try:
                    on_durable(framework, program, world, site)
                    found = differences(program, stock, world)
                except Exception as error:
                    found = [Difference("case", f"it could not be finished: {error!r}")]
            if found:
                found += [Difference("error", note.value) for note in world.noted("error")]
            elif disturbance.at and not (world.noted("struck") or world.noted("waited")):
                found = [Difference("case", "the run was never disturbed")]
            return world, Result(program.name, disturbance, found)

        calm, result = play(Disturbance())
        if fnmatchcase(str(result.disturbance), only):
            yield result
        for one in _disturbances(calm):
            # An error that the program or its framework handles is no interruption.
            if fnmatchcase(str(one), only) and (
                one.kind != "failed" or is_fault(on_stock(framework, program, World(log, one)))
            ):
                yield play(one)[1]


def _disturbances(calm: World) -> Iterator[Disturbance]:
    for effect in dict.fromkeys(note.name for note in calm.noted("sent")):
        yield Disturbance("approval", effect)
    passes = Counter[str]()
    for _, point, (may_pause, may_fail) in calm.noted("point"):
        passes[point] += 1
        if may_pause and passes[point] == 1:
            yield Disturbance("paused", point)
        if may_fail:
            yield Disturbance("failed", point, passes[point])
        yield Disturbance("killed", point, passes[point])
