"""How a durable run may not differ from the stock one, and the few ways in which it may.

These are the exceptions to P9 that hold for every program:

- Work in flight runs again: a request without a reply, a tool or node that had not returned, and
  a hook that ran after the last of those ended.
- Where work runs side by side, its order is free, and a kill or a failure can catch a sibling
  between its end and its record, so that too may run again. An effect never may.
- A hook that runs while `current_run().replaying` is not counted (`World.count`).
- The plan's briefing is left out of a request (`World.reply`).
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from outlive_conformance.differential.program import Program
from outlive_conformance.differential.values import first_difference
from outlive_conformance.differential.world import Note, World

_Item = tuple[str, str | None]
_ENDS = ("answered", "returned")


class Difference(NamedTuple):
    aspect: str
    detail: str


def differences(program: Program, stock: World, durable: World) -> list[Difference]:
    """The first difference in each aspect."""
    found = {
        "effects": _effects(program, stock, durable),
        "requests": _work(program, stock, durable, "asked", "answered"),
        "calls": _work(program, stock, durable, "called", "returned"),
        "hooks": _tally(_items(stock, "hook"), _items(durable, "hook"), _hooks(program, durable)),
    }
    for aspect in dict.fromkeys(note.name for note in stock.noted("ended")):
        ours, theirs = ([n.value for n in w.noted("ended", aspect)] for w in (stock, durable))
        found[aspect] = _sequences(ours, theirs)
    return [
        Difference(aspect, detail)
        for aspect, details in found.items()
        if (detail := next(details, None))
    ]


def _items(world: World, kind: str) -> Counter[_Item]:
    return Counter((note.name, note.value) for note in world.noted(kind))


def _sequences(stock: list[str], durable: list[str]) -> Iterator[str]:
    if stock != durable:
        ours, theirs = ([json.loads(one) for one in side] for side in (stock, durable))
        yield first_difference(
            *((*ours, *theirs) if len(ours) == len(theirs) == 1 else (ours, theirs))
        )


def _effects(program: Program, stock: World, durable: World) -> Iterator[str]:
    ours, theirs = ([(n.name, n.value[0]) for n in w.noted("sent")] for w in (stock, durable))
    yield from _tally(Counter(ours), Counter(theirs), Counter())
    if ours != theirs and not program.concurrent:
        yield f"stock sent them in the order {ours}, and durable in the order {theirs}"


def _work(program: Program, stock: World, durable: World, began: str, ended: str) -> Iterator[str]:
    spare = Counter[_Item]()
    if program.concurrent and durable.noted("struck"):
        before = durable.notes[: durable.notes.index(Note("struck"))]
        items = [(note.name, note.value) for note in before if note.kind == ended]
        # A model's reply is recorded before that model is asked again.
        spare.update(dict(items).items() if ended == "answered" else set(items))
    for model, request in _items(stock, ended):
        if ended == "answered" and model in program.unseen:
            spare[model, request] += len(durable.noted("interrupted"))
    yield from _tally(_items(stock, ended), _items(durable, ended), spare)
    ours, theirs = _items(stock, began), _items(durable, began)
    if durable.noted("interrupted"):
        ours, theirs = Counter(set(ours)), Counter(set(theirs))
    yield from _tally(ours, theirs, Counter())


def _hooks(program: Program, durable: World) -> Counter[_Item]:
    """The hooks that were in flight at an interruption."""
    spare, recent = Counter[_Item](), Counter[_Item]()
    for note in durable.notes:
        if note.kind == "hook":
            recent[note.name, None] += 1
        elif note.kind == "interrupted":
            spare, recent = spare + recent, Counter()
        elif note.kind in _ENDS and not program.concurrent:
            recent.clear()
    return spare


def _tally(stock: Counter[_Item], durable: Counter[_Item], spare: Counter[_Item]) -> Iterator[str]:
    """`spare` is how many more of each item `durable` may have."""
    for item in stock + durable:
        if stock[item] <= durable[item] <= stock[item] + spare[item] and stock[item]:
            continue
        name, value = item
        instead = [v for n, v in durable if n == name and v and (n, v) not in stock]
        if value and instead and not durable[item]:
            yield f"{name}: {first_difference(json.loads(value), json.loads(instead[0]))}"
        else:
            shown = f"{name} {value[:300]}" if value else name
            yield f"{stock[item]} on stock and {durable[item]} on durable of {shown}"
