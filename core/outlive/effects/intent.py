"""An intent: the text that says which action a call stands for.

Both the intent and the comparison with an earlier call read each value as its parameter's type, at
any depth. An intent function gets the values so read, while the body gets them as they came. These
count as one value:

- `datetime`: the object and its ISO text, and one instant in any zone. A naive time differs.
- `Decimal`, `UUID`, `date`, an enum, `int`, `float`, `bool`: the value and its text, such as
  `Decimal("25.5")` and `"25.50"`.
- A model or dataclass: an instance, and a dict with or without its defaults.
- `str`: only the same text, so `"017"` is not `"17"`.
- No known type: equal values, such as 17 and 17.0, or a model and its whole dict.

An intent that tells the time without its zone, such as `"report:{when:%F}"`, goes by the caller's
clock, so two local days stay two actions. The same instant from another zone still finds the first
effect. A new intent that holds a time costs about 20 ms more, because the other ways to write that
time are looked up.

A `default_factory` such as `uuid4` gives an argument another value on each call. That causes no
conflict, no divergence and no new approval: later attempts send what was first shown or sent. A
field that a pydantic model was given always counts. A dataclass does not know what it was given, so
a field with a factory is passed over if it holds a random id, the present time or today's date. An
intent that reads such a field, or the whole object, makes each new object a new action, so name the
fields that identify it: `"pay:{payment.invoice}"`.
"""

import contextlib
import functools
import inspect
import re
import string
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from typing import Any, TypeAlias

from outlive import values
from outlive.base.names import digest
from outlive.effects import parameters, spelling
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
            listed = inspect.signature(given).parameters.values()
            self._takes_all = any(p.kind is p.VAR_KEYWORD for p in listed)
            named = [p for p in listed if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
            self.names = {p.name for p in named}
        else:
            raise UsageError(
                'intent must be a template such as "refund:{order_id}", or a function.'
            )
        self.formats = not isinstance(given, str) or any(spec for _, _, spec in self._parts)
        """Whether code or a format spec writes a value, and not only `values.plain`."""
        self.wording = digest(*_words_of(given))
        """Changes when a deploy rewrites it, though not with a function that it calls."""
        literals = "".join(literal for literal, _, _ in self._parts)
        self._escapes = _escapes(c for c in literals if not c.isalnum())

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
                return ":".join(_text(part, "a part", effect).translate(_COLON) for part in made)
            return _text(made, "the function's result", effect)
        pieces = []
        for literal, field, spec in self._parts:
            pieces.append(literal)
            if field is not None:
                value = _look_up(field, scope)
                shown = format(value, spec) if spec and value is not None else value
                pieces.append(_text(shown, f"{{{field}}}", effect).translate(self._escapes))
        return "".join(pieces)

    def fields(self, arguments: Mapping[str, Any]) -> list[Any]:
        """The values that a template takes from these arguments."""
        named = (field for _, field, _ in self._parts if field is not None)
        return [_look_up(f, arguments) for f in named if re.split(r"[.\[]", f)[0] in arguments]

    def reads(self, name: str) -> bool:
        return self._takes_all or name in self.names


def _words_of(given: IntentLike) -> list[str]:
    if isinstance(given, str):
        return [given]
    code = getattr(given, "__code__", None)
    parts = (code.co_code.hex(), *code.co_varnames, *code.co_names, *code.co_consts) if code else ()
    return [part for part in parts if isinstance(part, str)]


class Spelled:
    """The intent of one call.

    Attributes:
        text: The same for equal values, however they came.
        as_given: From the values as they came. The call's key in its run is made from this.
        instant: If `text` tells the time by the caller's clock, what it would be in UTC.
    """

    def __init__(
        self,
        intent: Intent,
        args: Mapping[str, Any],
        types: Mapping[str, Any],
        injected: Mapping[str, Any],
        caller: Caller,
        effect: str,
    ) -> None:
        self._intent = intent
        self._args, self._injected, self._caller, self._effect = args, injected, caller, effect
        self._read = {
            name: parameters.read(value, types.get(name, Any))
            for name, value in args.items()
            if intent.reads(name)
        }
        self.instant: str | None = None
        self._is_plain = all(v is args[k] and type(v) in (str, int) for k, v in self._read.items())
        text = None if self._is_plain else self._try(spelling.local(self._read))
        if text is None:
            self.text = self.as_given = self._render({})
            return
        self.text, self.as_given = text, self._try({}) or text
        in_utc = self._try(spelling.normal(self._read)) or text
        if intent.formats and self._tells_local_time(text):
            self.instant = in_utc  # as in "{day:%F}": in UTC, two days could become one
        else:
            self.text = in_utc

    def _tells_local_time(self, text: str) -> bool:
        """Whether the text changes with the time on the caller's clock, but not with its zone."""
        if self._try(spelling.moved(self._read)) != text:
            return False
        return any(self._try(far) != text for far in spelling.far_apart(self._read))

    def _render(self, spelled: Mapping[str, Any]) -> str:
        scope = {**self._args, **spelled, **self._injected}
        return self._intent.render(scope, self._caller, self._effect)

    def _try(self, spelled: Mapping[str, Any]) -> str | None:
        with contextlib.suppress(Exception):  # an intent need not take every spelling
            return self._render(spelled)
        return None

    @functools.cached_property
    def others(self) -> set[str]:
        """The texts under which the same action may be on record."""
        if self._is_plain and not self._intent.formats:
            return set()
        read = self._read
        if not self._intent.formats and not self._depends_on_spelling():
            return {self.as_given} - {self.text}
        probes = (spelling.moved(read), *spelling.far_apart(read))
        has_time = any(self._try(probe) != self.text for probe in probes)
        spelled = spelling.others(read, numbers=self._intent.formats, zones=has_time)
        return {self.as_given, *filter(None, map(self._try, spelled))} - {self.text}

    def _depends_on_spelling(self) -> bool:
        """False for "{order.id}", whatever else the order holds."""
        fields = self._intent.fields(self._read)
        return not all(type(value) in (str, int) for value in fields)


def _look_up(field: str, scope: Mapping[str, Any]) -> Any:
    if field.isidentifier():
        return scope[field]
    root = re.split(r"[.\[]", field)[0]
    value = scope[root]
    for attribute, index in _ACCESSOR.findall(field[len(root) :]):
        try:
            if attribute:
                # One framework passes a model where another passes its dict.
                value = value[attribute] if isinstance(value, dict) else getattr(value, attribute)
            elif not hasattr(value, "__getitem__"):
                value = getattr(value, index)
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
    if type(value) is str and value.isascii():
        return value
    if type(value) is datetime or (type(value) is int and value.bit_length() < 64):
        return str(values.plain(value))
    try:
        values.dumps(value, f"In the intent of {effect}, {field}")
    except UnstorableValue as error:
        raise UsageError(str(error)) from None
    simple = values.plain(value)
    return simple if isinstance(simple, str) else values.canonical(simple)


def _escapes(separators: Iterable[str]) -> dict[int, str]:
    return {ord(c): f"%{ord(c):02X}" for c in ("%", *separators)}


_COLON = _escapes(":")
