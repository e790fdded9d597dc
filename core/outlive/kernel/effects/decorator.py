"""`@ledger.effect`: a function with the same signature, whose calls go through the guard."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from types import GenericAlias, MethodType
from typing import Any, TypeVar, cast

from pydantic.fields import FieldInfo

from outlive import values
from outlive.base import flow
from outlive.base.names import check_name
from outlive.db import Store
from outlive.effects.annotations import annotations_of, returned_by
from outlive.effects.edit_checks import Signature
from outlive.effects.parameters import Arguments
from outlive.effects.policy import EffectPolicy
from outlive.effects.return_types import Returns
from outlive.errors import UsageError
from outlive.kernel import frameworks
from outlive.kernel.calls import current_call
from outlive.kernel.effects import results
from outlive.kernel.effects.guard import aguard, guard

F = TypeVar("F", bound=Callable[..., Any])

_MARK, _BODY = "__outlive_policy__", "__outlive_body__"


def policy_of(fn: object) -> EffectPolicy | None:
    """The policy of a function that `@ledger.effect` guards, also under wrappers and partials."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    policy = getattr(fn, _MARK, None)
    return policy if isinstance(policy, EffectPolicy) else None


def unguarded(fn: Callable[..., Any]) -> Callable[..., Any]:
    """What `@ledger.effect` was put on, bound as `fn` is."""
    if isinstance(fn, functools.partial):
        return functools.partial(unguarded(fn.func), *fn.args, **fn.keywords)
    body: Callable[..., Any] = getattr(fn, _BODY)
    return MethodType(body, fn.__self__) if isinstance(fn, MethodType) else body


def effect_name(fn: object, policy: EffectPolicy) -> str:
    name = policy.name or getattr(fn, "__name__", None)
    if name in (None, "<lambda>"):
        raise UsageError("This effect needs a name=.")
    return check_name(name, "An effect's name")


def decorate(store: Callable[[], Store], policy: EffectPolicy, fn: F) -> F:
    # Any object with `__get__`, such as a framework's tool, passes for a routine.
    is_function = inspect.isroutine(fn) and hasattr(fn, "__name__")
    if not (is_function or isinstance(fn, functools.partial)) or not callable(fn):
        raise UsageError(
            f"@ledger.effect goes directly on a function, under any other decorator, not on a "
            f"{type(fn).__name__}. A tool that others wrote takes its policy through effects=."
        )
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise UsageError("An effect returns one result, so it cannot be a generator.")
    name = effect_name(fn, policy)
    if policy.transactional and flow.is_async(fn):
        raise UsageError(f"{name} is transactional, so it must be a plain function, not async.")
    parameters = _Parameters(fn, name)
    parameters.check(policy, name)
    policy._returns[name] = parameters.returns
    if policy.undo is not None and (undoer := policy_of(policy.undo)) is not None:
        undoer._takes_back.add(name)

    @functools.wraps(fn)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return guard(store(), policy, name, *parameters.split(args, kwargs))

    @functools.wraps(fn)
    async def aguarded(*args: Any, **kwargs: Any) -> Any:
        return await aguard(store(), policy, name, *parameters.split(args, kwargs))

    wrapper = aguarded if flow.is_async(fn) or flow.is_async(inspect.unwrap(fn)) else guarded
    setattr(wrapper, _MARK, policy)
    setattr(wrapper, _BODY, fn)
    return cast(F, wrapper)


class _Parameters:
    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._fn = fn
        self._names = name, getattr(fn, "__name__", None)
        self._signature = inspect.signature(fn)
        listed = self._signature.parameters.values()
        self._rest = next((p.name for p in listed if p.kind is p.VAR_KEYWORD), None)
        self._first = next(iter(self._signature.parameters), None)
        self._edits = functools.partial(Signature, fn, converts=True)

    def check(self, policy: EffectPolicy, name: str) -> None:
        names, intent = list(self._signature.parameters), policy.parsed_intent
        if intent is not None and "run" in intent.names and "run" in names:
            raise UsageError(f"In an intent, `run` is the trusted run. Rename {name}'s parameter.")
        if self._rest is not None:
            return
        if intent is not None:
            intent.check(names, name)
        if policy.approval_rule is not None:
            policy.approval_rule.check(names, name)
        if unknown := sorted({*policy.may_differ, *policy.ignore} - set(names)):
            raise UsageError(
                f"may_differ= or ignore= names {', '.join(unknown)}, but the parameters of {name} "
                f"are: {', '.join(names) or 'none'}."
            )

    @functools.cached_property
    def _annotations(self) -> dict[str, Any]:
        """Resolved at the first call, when the names in them exist."""
        found = annotations_of(self._fn)
        for annotation in found.values():
            for cls in _classes_in(annotation):
                values.remember(cls)
        return found

    @functools.cached_property
    def _types(self) -> dict[str, Any]:
        """`*args` is annotated with the type of one of its items."""
        listed = self._signature.parameters.values()
        many = {p.name for p in listed if p.kind is p.VAR_POSITIONAL}
        return {k: GenericAlias(list, v) if k in many else v for k, v in self._annotations.items()}

    @functools.cached_property
    def _factories(self) -> set[str]:
        """Frameworks fill a parameter that is declared with `Field(default_factory=...)`."""
        return {
            name
            for name, parameter in self._signature.parameters.items()
            for field in (parameter.default, *typing.get_args(self._annotations[name]))
            if isinstance(field, FieldInfo) and field.default_factory is not None
        }

    @functools.cached_property
    def _returns(self) -> list[Returns | None]:
        annotation = returned_by(self._fn)
        return [results.returns_of(annotation, for_model=is_tool) for is_tool in (False, True)]

    def returns(self) -> Returns | None:
        tool_call = current_call.get()
        return self._returns[tool_call is not None and tool_call.name in self._names]

    def _is_receiver(self, name: str, value: object) -> bool:
        is_class = name == "cls" and isinstance(value, type)
        return name == self._first and (name == "self" or is_class)

    def split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any], dict[str, Any]]:
        """The arguments to record, the body, and the arguments that were injected."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        if self._rest is not None:
            given.update(given.pop(self._rest))
        hooks, annotations = frameworks.active(), self._annotations
        injected = {
            name: value
            for name, value in given.items()
            if self._is_receiver(name, value)
            or any(hook.injects(name, annotations.get(name), value) for hook in hooks)
        }

        def body(to_send: dict[str, Any]) -> Any:
            for name, value in to_send.items():
                named = name in bound.arguments and name != self._rest
                (bound.arguments if named else bound.arguments[self._rest or name])[name] = value
            return self._fn(*bound.args, **bound.kwargs)

        recorded = {name: value for name, value in given.items() if name not in injected}
        typed = Arguments(
            recorded,
            self._types,
            factories=self._factories,
            returns=self.returns(),
            signature=self._edits,
        )
        return typed, body, injected


def _classes_in(annotation: Any) -> Iterator[type]:
    if isinstance(annotation, type):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _classes_in(argument)
