"""The effects that a process knows, among which it looks for a row's `reconcile` or `undo`."""

from collections.abc import Iterable
from functools import partial
from types import FunctionType
from typing import TypeAlias

from outlive.base.telemetry import log
from outlive.db import Row
from outlive.effects.policy import EffectPolicy
from outlive.errors import UsageError

Reconcilers: TypeAlias = dict[bytes | None, EffectPolicy]
"""The policies of one name, by an effect's `reconciler`. None is for effects that have none."""

_MOST_NAMESAKES = 256


class Declared:
    def __init__(self) -> None:
        self.agents: set[str] = set()
        """The names of the agents and jobs that were made beside them."""
        self._by_undo: dict[str, dict[bytes | None, EffectPolicy]] = {}
        self._by_name: dict[str, dict[bytes | None, EffectPolicy]] = {}
        self._warned: set[str] = set()
        self._twins: set[tuple[str, bytes | None]] = set()
        """Other functions or clients, which their fingerprints do not tell apart."""

    def __setitem__(self, name: str, policy: EffectPolicy) -> None:
        first = next(iter(self._by_name.get(name, {}).values()), policy)
        if name not in self._warned and not _ask_alike(first, policy):
            self._warned.add(name)
            log.warning(
                "Effects named %r differ in their reconcile. Where a worker cannot tell whose an "
                "effect is, it leaves it to its run or to the next call. Give each its own name=.",
                name,
            )
        self._add(name, policy)
        namesakes = self._by_undo.setdefault(name, {})
        namesakes[policy._undo_fingerprint] = policy
        if len(namesakes) > _MOST_NAMESAKES:
            namesakes.pop(next(iter(namesakes)), None)

    def undoable(self) -> list[tuple[str, EffectPolicy]]:
        known = [(name, list(found.values())) for name, found in list(self._by_undo.items())]
        return [(name, policy) for name, found in known for policy in found if policy.undo]

    def has_undo(self, name: str) -> bool:
        return any(list(self._by_undo.get(name, ())))

    def knows(self, effect: Row) -> bool:
        """Whether its name is declared here, with the very `undo` that it had if it had one."""
        known = list(self._by_undo.get(effect.name, {}).values())
        return any(effect.undoer in (None, policy._undoer(effect.name)) for policy in known)

    def undoing(self, effect: Row) -> EffectPolicy | None:
        """The policy whose `undo` takes it back, or None if there is none.

        A deploy may have added or changed the function, so the only one of its name will do.
        """
        known = list(self._by_undo.get(effect.name, {}).values())
        fitting = [policy for policy in known if policy._undoer(effect.name) == effect.undoer]
        policy = next(iter(fitting or (known if len(known) == 1 else ())), None)
        if effect.undoer is not None and not (policy and policy.undo):
            why = "several, and none is the one that it was sent with" if known[1:] else "none"
            raise UsageError(
                f"{effect.name} was sent with an undo=, but this process declares {why}."
            )
        return policy if policy and policy.undo else None

    def _add(self, name: str, policy: EffectPolicy) -> None:
        known = self._by_name.setdefault(name, {})
        if not _ask_alike(known.setdefault(policy._fingerprint, policy), policy):
            self._twins.add((name, policy._fingerprint))
        if len(known) > _MOST_NAMESAKES:  # a factory may declare one for every run
            known.pop(next(iter(known)), None)

    @staticmethod
    def reconcilers(sources: Iterable["Declared"]) -> dict[str, Reconcilers]:
        merged = Declared()
        for source in dict.fromkeys(sources):
            merged._twins |= source._twins
            for name, known in list(source._by_name.items()):
                for policy in list(known.values()):
                    merged._add(name, policy)
        return {name: merged._of(name) for name, known in merged._by_name.items() if any(known)}

    def _of(self, name: str) -> Reconcilers:
        first, *rest = known = list(self._by_name[name].values())
        sure = [policy for policy in known if (name, policy._fingerprint) not in self._twins]
        found = {policy._reconciler(name): policy for policy in sure if policy.reconcile}
        if len(sure) == len(known) and all(_ask_alike(first, policy) for policy in rest):
            found[None] = first
        return found


def _ask_alike(one: EffectPolicy, other: EffectPolicy) -> bool:
    if one is other or one.reconcile is other.reconcile is None:
        return True
    same = _makings(one.reconcile) == _makings(other.reconcile)
    return same and one.span("settle_after") == other.span("settle_after")


def _makings(fn: object) -> list[object]:
    """Equal for the functions that a factory makes over the very same objects.

    One that closes over another client may well be asking another account.
    """
    if isinstance(fn, partial):
        keywords = [(name, id(value)) for name, value in fn.keywords.items()]
        return [_makings(fn.func), *map(id, fn.args), *keywords]
    if not isinstance(fn, FunctionType):
        return [fn]
    held = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    for cell in fn.__closure__ or ():
        try:
            held.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            held.append(cell)
    return [id(fn.__code__), *map(id, held)]
