"""`approval=` as a function, which picks the calls that a person has to see."""

import inspect
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias

from outlive.base import flow
from outlive.errors import UsageError
from outlive.runs.model import Caller

Approval: TypeAlias = bool | timedelta | Callable[..., bool | timedelta]


class Asked(NamedTuple):
    """What a parameter named `call` gets."""

    name: str
    args: Mapping[str, Any]
    run: Caller


def check_answer(answer: object, preface: str) -> bool | timedelta:
    """Anything else is refused: taken for false, it would send the effect with nobody asked."""
    if not isinstance(answer, bool | timedelta):
        raise UsageError(f"{preface} True, False or a timedelta for its deadline, not {answer!r}.")
    if isinstance(answer, timedelta) and answer <= timedelta(0):
        raise UsageError("approval's deadline must be longer than zero.")
    return answer


class ApprovalRule:
    """Its parameters name the arguments that it wants, as those of an intent's function do."""

    def __init__(self, fn: Callable[..., object]) -> None:
        listed = inspect.signature(fn).parameters.values()
        if flow.is_async(fn) or any(
            p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in listed
        ):
            raise UsageError("approval's function must be a plain one, with named parameters.")
        self._fn, self._takes_all = fn, any(p.kind is p.VAR_KEYWORD for p in listed)
        self._names = {p.name for p in listed if p.kind is not p.VAR_KEYWORD}
        self._required = {p.name for p in listed if p.default is p.empty} & self._names

    def check(self, parameters: Collection[str], effect: str) -> None:
        if unknown := sorted(self._required - {"run", "call", *parameters}):
            raise UsageError(
                f"The approval of {effect} takes {', '.join(unknown)}, but can have only run, "
                f"call and the arguments: {', '.join(parameters) or 'none'}."
            )

    def decide(self, call: Asked) -> bool | timedelta:
        self.check(call.args, call.name)
        scope = {"run": call.run, "call": call, **call.args}
        wanted = {*self._names, *(call.args if self._takes_all else ())} & scope.keys()
        answer = self._fn(**{name: scope[name] for name in wanted})
        return check_answer(answer, f"Nothing was sent. The approval of {call.name} must return")
