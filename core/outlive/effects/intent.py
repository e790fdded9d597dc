"""An intent: the text that says which action a call stands for."""

import inspect
import re
import string
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from outlive import values
from outlive.errors import UnstorableValue, UsageError
from outlive.runs.model import Caller

IntentLike: TypeAlias = str | Callable[..., object]

_ACCESSOR = re.compile(r"\.(\w+)|\[([^\]]+)\]")
_FIELD = re.compile(rf"([^\W\d]\w*)((?:{_ACCESSOR.pattern})*)")


class Intent:
    """A template or a callable over a call's arguments and the trusted `run`."""

    def __init__(self, given: IntentLike) -> None:
        self._given = given
        self._parts: list[tuple[str, str | None, str]] = []
        self._takes_all = False
        if isinstance(given, str):
            self.names = self._parse(given)
        elif callable(given):
            parameters = inspect.signature(given).parameters.values()
            self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
            named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
            self.names = {p.name for p in named}
        else:
            raise UsageError(
                'intent must be a template such as "refund:{order_id}", or a function.'
            )

    def _parse(self, template: str) -> set[str]:
        try:
            parsed = list(string.Formatter().parse(template))
        except ValueError as error:
            raise UsageError(f"The intent {template!r} is malformed: {error}.") from None
        if not template.strip():
            raise UsageError("An intent must not be empty.")
        names, between = set(), None
        for literal, field, spec, conversion in parsed:
            self._parts.append((literal, field, spec or ""))
            between = None if between is None else between + literal
            if field is None:
                continue
            match = _FIELD.fullmatch(field)
            if match is None or conversion:
                raise UsageError(f"In the intent {template!r}, {{{field}}} must name an argument.")
            if between is not None and (not between or between.isalnum()):
                raise UsageError(
                    f"The intent {template!r} needs a separator such as ':' between its fields, "
                    "or different values could spell one intent."
                )
            attribute = _ACCESSOR.match(match[2])
            if match[1] == "run" and (attribute is None or attribute[1] not in Caller.model_fields):
                known = ", ".join(f"run.{name}" for name in Caller.model_fields)
                raise UsageError(f"In the intent {template!r}, {{{field}}} is not one of {known}.")
            names.add(match[1])
            between = ""
        return names

    def check(self, parameters: Collection[str], effect: str) -> None:
        """Fail for a field that no call of a function with these parameters can have."""
        if unknown := sorted(self.names - {"run", *parameters}):
            raise UsageError(
                f"The intent of {effect} uses {', '.join(unknown)}, but its parameters are: "
                f"{', '.join(parameters) or 'none'}."
            )

    def render(self, arguments: Mapping[str, Any], caller: Caller, effect: str) -> str:
        scope = {**arguments, "run": caller}
        if missing := sorted(self.names - scope.keys()):
            raise UsageError(
                f"The intent of {effect} needs {', '.join(missing)}. Nothing was sent."
            )
        if not isinstance(self._given, str):
            made = self._given(**(scope if self._takes_all else {n: scope[n] for n in self.names}))
            if isinstance(made, tuple | list) and made:
                return ":".join(_escape(_text(part, "a part", effect), ":") for part in made)
            return _text(made, "the function's result", effect)
        separators = {c for literal, _, _ in self._parts for c in literal if not c.isalnum()}
        pieces = []
        for literal, field, spec in self._parts:
            pieces.append(literal)
            if field is not None:
                value = _look_up(field, scope)
                shown = format(value, spec) if spec and value is not None else value
                pieces.append(_escape(_text(shown, f"{{{field}}}", effect), separators))
        return "".join(pieces)


def _look_up(field: str, scope: Mapping[str, Any]) -> Any:
    root = re.split(r"[.\[]", field)[0]
    value = scope[root]
    for attribute, index in _ACCESSOR.findall(field[len(root) :]):
        try:
            if attribute:
                # One framework passes a model where another passes its dict.
                value = value[attribute] if isinstance(value, dict) else getattr(value, attribute)
            else:
                value = value[int(index) if isinstance(value, list | tuple) else index]
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
    return value


def _text(value: object, field: str, effect: str) -> str:
    if value is None or value == "":
        hint = " Call it inside a run that has one." if field.startswith("{run.") else ""
        raise UsageError(
            f"In the intent of {effect}, {field} is missing or empty. Nothing was sent.{hint}"
        )
    try:
        values.dumps(value, f"In the intent of {effect}, {field}")
    except UnstorableValue as error:
        raise UsageError(str(error)) from None
    simple = values.plain(value)
    return simple if isinstance(simple, str) else values.canonical(simple)


def _escape(text: str, separators: Collection[str]) -> str:
    return "".join(f"%{ord(c):02X}" if c == "%" or c in separators else c for c in text)
