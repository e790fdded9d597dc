"""What a program may send, worked out from its text alone, and the verdict on what it did send."""

from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, assert_never

from outlive_conformance.generated import grammar as g
from outlive_conformance.generated.world import World
from outlive_conformance.protocol import Outcome


class End(Enum):
    RETURNS = auto()
    GIVES_UP = auto()
    FAILS_THE_RUN = auto()


class Path(NamedTuple):
    sent: frozenset[str] = frozenset()
    end: End = End.RETURNS


def paths(node: g.Node, label: str) -> set[Path]:
    """A failure that passes may go unseen, in a process that dies, so both ways are paths."""
    first, second = f"{label}.0", f"{label}.1"
    match node:
        case g.Pause() | g.Outage() | g.Step(failures=0):
            return {Path()}
        case g.Step(failures=g.ALWAYS) | g.Send(failures=g.ALWAYS) | g.Send(approval="denied"):
            return {Path(end=End.GIVES_UP)}
        case g.Step():
            return {Path(), Path(end=End.FAILS_THE_RUN)}
        case g.Send():
            return {Path(frozenset([label])), *([Path(end=End.GIVES_UP)] if node.failures else [])}
        case g.Then():
            return _followed(paths(node.first, first), paths(node.second, second), _returns)
        case g.Both():
            return {
                Path(a.sent | b.sent, b.end if _returns(a) else a.end)
                for a in paths(node.first, first)
                for b in paths(node.second, second)
            }
        case g.Branch():
            return paths(node.first, first) | paths(node.second, second)
        case g.Try():
            return _followed(paths(node.body, first), paths(node.fallback, second), _raises)
        case g.Retry():
            once, again = node.labels(label)
            return _followed(paths(node.body, once), paths(node.body, again), _raises)
        case g.Apart():
            return paths(node.body, first)
    assert_never(node)


def can_raise(node: g.Node) -> bool:
    return any(map(_raises, paths(node, "")))


def _returns(path: Path) -> bool:
    return path.end is End.RETURNS


def _raises(path: Path) -> bool:
    return not _returns(path)


def _followed(heads: set[Path], tails: set[Path], when: Callable[[Path], bool]) -> set[Path]:
    longer = {Path(a.sent | b.sent, b.end) for a in heads if when(a) for b in tails}
    return longer | {head for head in heads if not when(head)}


def _parts(program: g.Program, outer: str = "") -> dict[str, g.Node]:
    found: dict[str, g.Node] = {}
    for parts in g.labelled(program, outer):
        for label, part in parts:
            found |= _parts(part.rounds, label) if isinstance(part, g.Nested) else {label: part}
    return found


def faults(program: g.Program, world: World, outcome: Outcome) -> list[str]:
    sent = world.all("sent")
    found = [f"P2: {label} was sent {n} times." for label, n in Counter(sent).items() if n > 1]
    found += [f"P8: {mix_up}." for mix_up in world.all("mixed up")]
    completed = outcome.status == "completed"
    if not completed and not (outcome.reason == "diverged" and world.all("flipped")):
        found.append(f"The run should have completed. It is {outcome}: {outcome.text}")
    for label, part in _parts(program).items():
        own = {each for each in sent if each.partition(".")[0] == label}
        possible = paths(part, label)
        whole = {path.sent for path in possible if path.end is not End.FAILS_THE_RUN}
        if not any(own <= path.sent for path in possible):
            found.append(f"P8: no one path sends all of {sorted(own)}.")
        elif completed and own not in whole and not label.startswith(tuple(world.all("dropped"))):
            found.append(f"P8: the run completed, but {sorted(own)} is no whole path of {label}.")
    return found
