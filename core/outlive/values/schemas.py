"""Checking a value against a JSON schema, in a process that need not have the code behind it."""

import contextlib
import datetime as dt
import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, TypeAdapter
from pydantic_core import SchemaError, SchemaValidator, core_schema

from outlive.values.comparing import canonical
from outlive.values.kinds import fields_of

Schema = Mapping[str, Any]

_TYPES = {
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "boolean": "true or false",
    "array": "a list",
    "object": "an object",
    "null": "null",
}
_FORMATS: dict[str, tuple[Any, str]] = {
    "date": (dt.date, "a date, such as 2030-01-31"),
    "date-time": (dt.datetime, "a date and time, such as 2030-01-31T09:30:00Z"),
    "time": (dt.time, "a time, such as 09:30"),
    "duration": (dt.timedelta, "a duration, such as PT90M"),
    "uri": (AnyUrl, "a URL"),
    **dict.fromkeys(("uuid", "uuid1", "uuid3", "uuid4", "uuid5", "uuid7"), (UUID, "a UUID")),
    "decimal": (Decimal, "a number"),
}
_BOUNDS = {
    "minimum": "be at least {}",
    "maximum": "be at most {}",
    "exclusiveMinimum": "be more than {}",
    "exclusiveMaximum": "be less than {}",
    "multipleOf": "be a multiple of {}",
    "pattern": "match {}",
}
_SIZES = {"Length": "character", "Items": "item", "Properties": "field"}
_DECIMAL_PATTERN = "^(?!^[-+.]*$)"
"""How pydantic's pattern for a Decimal begins."""
_TOLD = "told"
_judged: ContextVar[dict[tuple[str, int], list[tuple[list[Any], str]]]] = ContextVar("outlive_refs")
"""While one value is checked, the faults of each of its parts under each `$ref`."""


def faults(schema: Schema, plain: Any) -> dict[str, str]:
    """For `InvalidInput`. NaN and infinity fit nowhere. A broken schema finds nothing else."""
    import jsonschema  # it takes as long to import as the rest of Outlive
    import referencing.exceptions

    if found := not_finite(plain):
        return found
    checker = _strict(jsonschema.validators.validator_for(schema))
    _judged.set({})
    with contextlib.suppress(jsonschema.SchemaError, referencing.exceptions.Unresolvable, re.error):
        checker.check_schema(schema, format_checker=None)  # a pattern need not be Python's
        # The empty registry fetches nothing.
        for error in checker(schema, registry=referencing.Registry()).iter_errors(plain):
            for path, words in _told(error):
                found.setdefault(".".join(map(str, path)), words)
    _judged.set({})
    return found


def strays(schema: Schema, plain: Any) -> Iterator[str]:
    """The paths of the fields that their model does not have, and would drop without a word."""

    def find(nodes: list[Any], plain: Any, path: str) -> Iterator[str]:
        options = _all_options(schema, nodes)
        if isinstance(plain, list):
            for at, item in enumerate(plain):
                yield from find([one.get("items") for one in options], item, f"{path}{at}.")
        objects = [one for one in options if {"object", None} & {*_listed(one.get("type"))}]
        for name, item in plain.items() if isinstance(plain, dict) and objects else ():
            if all(_is_model(one) and name not in one["properties"] for one in objects):
                yield f"{path}{name}"
            yield from find([_field(one, name) for one in objects], item, f"{path}{name}.")

    return find([schema], plain, "")


def _is_model(node: Schema) -> bool:
    is_open = node.get("additionalProperties") or node.get("patternProperties")
    return {"title", "properties"} <= node.keys() and not is_open


def not_finite(value: Any, *path: object) -> dict[str, str]:
    """The faults of those numbers, at any depth, that are NaN or infinite."""
    if isinstance(value, float | Decimal) and not Decimal(value).is_finite():
        return {".".join(map(str, path)): f"must be a finite number, not {Decimal(value)}"}
    parts = value if isinstance(value, Mapping) else fields_of(value) or {}
    if isinstance(value, list | tuple | set | frozenset):
        parts = dict(enumerate(value))
    return {k: v for key, part in parts.items() for k, v in not_finite(part, *path, key).items()}


def must_be(what: str, plain: Any) -> str:
    return f"must be {what}, not {_brief(plain)}"


def kind_of(plain: Any) -> str:
    """Its JSON type in words. Whole numbers are numbers too."""
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return _TYPES[names.get(type(plain), "number")]


def conformed(schema: Schema, value: Any, *, reads_text: bool = False) -> Any:
    """`value` with 150.0 as 150 where only a whole number fits.

    If it `reads_text`, also with "150" as 150 or "yes" as True where no text fits.
    """

    def conform(nodes: list[Any], value: Any) -> Any:
        options = _all_options(schema, nodes)
        kinds = {kind for one in options for kind in _listed(one.get("type"))}
        if reads_text and type(value) is str and not kinds & {"string", None}:
            value = _read(value, kinds)
        if type(value) is dict:
            return {k: conform([_field(one, k) for one in options], v) for k, v in value.items()}
        if type(value) is list:
            return [conform([one.get("items") for one in options], item) for item in value]
        if isinstance(value, float | Decimal) and "integer" in kinds and "number" not in kinds:
            exact = Decimal(str(value))
            if exact.is_finite() and math.isfinite(exact) and exact == int(exact):
                return int(exact)
        return value

    return conform([schema], value)


def _all_options(root: Schema, nodes: list[Any]) -> list[Schema]:
    """Each once, or a union that holds itself would double them at every level."""
    return list({id(one): one for node in nodes for one in _options(root, node)}.values())


def _options(root: Schema, node: Any, met: tuple[str, ...] = ()) -> Iterator[Schema]:
    if not isinstance(node, Mapping):
        return
    if (ref := str(node.get("$ref"))).startswith("#/") and ref not in met:
        with contextlib.suppress(LookupError, TypeError):
            target = functools.reduce(lambda at, key: at[key], ref[2:].split("/"), root)
            yield from _options(root, target, (*met, ref))
    elif listed := node.get("anyOf") or node.get("oneOf") or node.get("allOf"):
        for one in listed:
            yield from _options(root, one, met)
    else:
        yield node


def _field(node: Schema, name: Any) -> Any:
    return (node.get("properties") or {}).get(name, node.get("additionalProperties"))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read(text: str, kinds: set[str]) -> Any:
    readers = {"integer": int, "number": float, "boolean": bool, "object": dict, "array": list}
    for kind, cls in readers.items():
        if kind in kinds:
            with contextlib.suppress(ValueError):
                given = json.loads(text) if cls in (dict, list) else text
                return TypeAdapter(cls).validate_python(given)
    return text


@functools.cache
def _strict(base: Any) -> Any:
    import jsonschema

    def multiple_of(_: Any, step: Any, value: Any, __: Any) -> Iterator[Any]:
        # As floats, 19.99 is no multiple of 0.01.
        if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
            yield jsonschema.ValidationError("")

    def format(_: Any, name: str, value: Any, __: Any) -> Iterator[Any]:
        if isinstance(value, str) and name in _FORMATS and not _reads_as(_FORMATS[name][0], value):
            yield jsonschema.ValidationError("")

    def any_of(checker: Any, options: Any, value: Any, schema: Any) -> Iterator[Any]:
        # A Decimal may be given as text, but only its form as a number says what its bounds are.
        if isinstance(value, str) and _is_decimal(options):
            is_number = _reads_as(Decimal, value) and math.isfinite(Decimal(value))
            number = float(value) if is_number else value
            if errors := list(checker.descend(number, options[0])):
                yield from errors
                return
        yield from base.VALIDATORS["anyOf"](checker, options, value, schema)

    def pattern(_: Any, wanted: str, value: Any, __: Any) -> Iterator[Any]:
        if isinstance(value, str) and not _matcher(wanted)(value):
            yield jsonschema.ValidationError("")

    def unique_items(_: Any, is_wanted: bool, value: Any, __: Any) -> Iterator[Any]:
        # Its own compares every object with every other.
        if is_wanted and isinstance(value, list) and len({*map(canonical, value)}) < len(value):
            yield jsonschema.ValidationError("")

    def ref(checker: Any, target: str, value: Any, schema: Any) -> Iterator[Any]:
        # Each member of a union that holds itself would go through all the levels below again.
        if (told := _judged.get().get(key := (target, id(value)))) is not None:
            for path, words in told:
                yield jsonschema.ValidationError(words, validator=_TOLD, path=path)
            return
        errors = list(base.VALIDATORS["$ref"](checker, target, value, schema))
        if isinstance(value, dict | list):
            _judged.get()[key] = [fault for error in errors for fault in _told(error)]
        yield from errors

    own = {"multipleOf": multiple_of, "format": format, "anyOf": any_of, "pattern": pattern}
    own |= {"uniqueItems": unique_items, "$ref": ref}
    return jsonschema.validators.extend(base, {k: own[k] for k in own.keys() & base.VALIDATORS})


@functools.lru_cache(maxsize=256)
def _matcher(pattern: str) -> Callable[[str], object]:
    """Pydantic's engine takes linear time. Python's may take years, and stops every thread."""
    with contextlib.suppress(SchemaError):  # it cannot look around
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    with contextlib.suppress(re.error):
        return re.compile(pattern).search
    return lambda _: True


def _reads_as(cls: Any, text: str) -> bool:
    try:
        TypeAdapter(cls).validate_python(text)
    except ValueError:
        return False
    # Pydantic would take "17" for a moment in 1970.
    return cls not in (dt.date, dt.datetime) or text[4:5] == "-"


def _is_decimal(options: list[Any]) -> bool:
    kinds = [one.get("type") if isinstance(one, Mapping) else None for one in options]
    if kinds not in (["number", "string"], ["number", "string", "null"]):
        return False
    text: dict[str, str] = options[1]
    return text.get("format") == "decimal" or text.get("pattern", "").startswith(_DECIMAL_PATTERN)


def _told(error: Any) -> Iterator[tuple[list[Any], str]]:
    """Each field that `error` is about, and what is wrong with it."""
    path, rule = list(error.absolute_path), error.validator
    if error.context:
        yield from _told_of_options(error)
    elif rule == "required":
        missing = (name for name in error.validator_value if name not in error.instance)
        yield from (([*path, name], "is required") for name in missing)
    elif rule == "additionalProperties" and "patternProperties" not in error.schema:
        unknown = (k for k in error.instance if k not in error.schema.get("properties", {}))
        yield from (([*path, name], "is not a known field") for name in unknown)
    else:
        yield path, _words(error)


def _told_of_options(error: Any) -> Iterator[tuple[list[Any], str]]:
    """The faults under the option that comes nearest, or else the types that would do."""
    options: dict[int, list[Any]] = {}
    for one in error.context:
        options.setdefault(one.relative_schema_path[0], []).append(one)
    types = [one for one in error.context if one.validator == "type" and not one.relative_path]
    alike = [errors for errors in options.values() if not any(one in types for one in errors)]
    if not alike:
        kinds = [kind for one in types for kind in _listed(one.validator_value)]
        yield list(error.absolute_path), must_be(_either(kinds), error.instance)
        return
    # A constant that differs is the tag of another member of the union.
    nearest = min(alike, key=lambda all: (any(e.validator == "const" for e in all), len(all)))
    for one in nearest:
        yield from _told(one)


def _words(error: Any) -> str:
    rule, wanted, value = error.validator or "", error.validator_value, error.instance
    if rule == _TOLD:
        return str(error.message)
    if rule == "type":
        return must_be(_either(_listed(wanted)), value)
    if rule in ("enum", "const"):
        allowed = wanted if rule == "enum" else [wanted]
        return must_be(f"{' or '.join(map(_brief, allowed)):.300}", value)
    if rule == "format":
        return must_be(_FORMATS[wanted][1], value)
    if rule == "pattern" and wanted.startswith(_DECIMAL_PATTERN):
        return must_be("a number in plain digits, and no more of them than are allowed", value)
    if rule in _BOUNDS:
        return f"must {_BOUNDS[rule].format(wanted)}, not {_brief(value)}"
    if unit := _SIZES.get(rule[3:]):
        limit = "least" if rule.startswith("min") else "most"
        return f"must have at {limit} {wanted} {unit}{'s' * (wanted != 1)}, not {len(value)}"
    if rule == "uniqueItems":
        return "must not hold the same item twice"
    if rule in ("not", ""):
        return f"cannot be {_brief(value)}"
    return f"is not valid ({error.message:.300})"


def _either(kinds: list[str]) -> str:
    return " or ".join(_TYPES.get(kind, kind) for kind in dict.fromkeys(kinds))


def _brief(plain: Any) -> str:
    text = json.dumps(plain, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:60]}…"
