"""Whether what a person has entered can be carried out, as far as the wait's row can tell."""

import contextlib
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from pydantic_core import to_jsonable_python

from outlive import values
from outlive.errors import InvalidInput, UsageError
from outlive.values import schemas
from outlive.values.kinds import fields_of
from outlive.waits.model import Wait, WaitKind

_TYPING = {"type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"}


def edited(wait: Wait, edits: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The arguments that an approval with these edits lets through."""
    if edits is None:
        return wait.args
    if not isinstance(edits, Mapping):
        raise UsageError("args must map argument names to their new values.")
    args, shown, found = dict(wait.args or {}), wait.args or {}, {}
    listed = (wait.accepts or {}).get("properties", {})
    for name, value in edits.items():
        if name in shown and values.canonical(value) == values.canonical(shown[name]):
            continue
        if name not in shown and name not in listed:
            hint = ". To fill in its payload, answer it" if fills_in(wait, edits) else ""
            names = ", ".join({**shown, **listed}) or "there are none"
            found[str(name)] = f"is not among the arguments shown: {names}{hint}"
        elif listed.get(name, {}).get("readOnly"):
            found[name] = "cannot be edited here: approve the call as it is, or reject it"
        else:
            args[name], faults = _checked(wait, name, value)
            found |= faults
    if found:
        raise InvalidInput(f"This edit of {wait.tool or 'the call'} cannot be carried out", found)
    return args


def answer(wait: Wait, value: Any) -> Any:
    """`value` as its run is to get it."""
    found = schemas.not_finite(value) if wait.kind is WaitKind.APPROVAL else {}
    if wait.kind is WaitKind.QUESTION and (schema := wait.accepts) is not None:
        if isinstance(value, dict) and list(value) == [schema.get("x-envelope")]:
            return {key: answer(wait, inner) for key, inner in value.items()}
        value = schemas.conformed(schema, value, reads_text=True)
        # What JSON cannot say, such as a framework's own message, only the run can judge.
        with contextlib.suppress(ValueError):
            to_jsonable_python(value)
            found = schemas.not_finite(value) or _faults(schema, value)
    if found:
        raise InvalidInput("This answer cannot be taken", found)
    return value


def reason(wait: Wait, given: str | None) -> str | None:
    if not wait.rejectable:
        why = "its agent takes no rejection here. To keep it from being done, cancel the run"
        raise InvalidInput(f"{wait.tool or 'The call'} cannot be rejected", {"": why})
    return given


def fills_in(wait: Wait, answer: Any) -> bool:
    """An approval that shows a payload to fill in is also given by answering with one like it.

    Any other answer is refused, or a person's "no" would count as leave to go ahead.
    """
    form = wait.payload.get("payload") if isinstance(wait.payload, dict) else None
    is_alike = form is not None and _kind(form) == _kind(answer)
    return is_alike and wait.kind is WaitKind.APPROVAL


def has_type(schema: Mapping[str, Any]) -> bool:
    return not _TYPING.isdisjoint(schema)


def is_typed(schema: Mapping[str, Any] | None, name: str) -> bool:
    return has_type((schema or {}).get("properties", {}).get(name, {}))


def _checked(wait: Wait, name: str, value: Any) -> tuple[Any, dict[str, str]]:
    """One argument's new value, and its faults."""
    shown, accepts = wait.args or {}, wait.accepts or {}
    if found := schemas.not_finite(value, name):
        return value, found
    if not is_typed(accepts, name):
        if shown.get(name) is not None and value is not None and _kind(value) != _kind(shown[name]):
            wanted = "a whole number" if type(shown[name]) is int else _kind(shown[name])
            return value, {name: schemas.must_be(wanted, values.plain(value))}
        return value, dict(_lost_numbers(shown.get(name), values.plain(value), name))
    schema = {key: part for key, part in accepts.items() if key != "required"}
    given = schemas.conformed(schema, {name: value})
    found = _faults(schema, given)
    if found and name in shown:  # a part that has stayed as it was is not the approver's fault
        old, new = values.plain({name: shown[name]}), values.plain(given)
        before = schemas.faults(schema, old)
        found = {k: v for k, v in found.items() if before.get(k) != v or _at(old, k) != _at(new, k)}
    if not found:  # a mistyped name would leave the field that was meant at its default
        known = {*schemas.strays(schema, values.plain({name: shown.get(name)}))}
        strays = (path for path in schemas.strays(schema, values.plain(given)) if path not in known)
        found = dict.fromkeys(
            strays if isinstance(value, dict | list) else (), "is not a known field"
        )
    return given[name], found


def _faults(schema: Mapping[str, Any], value: Any) -> dict[str, str]:
    """A Python value fits if it does as Outlive shows it, or as pydantic writes it."""
    found = schemas.faults(schema, values.plain(value))
    with contextlib.suppress(ValueError):
        if found and not schemas.faults(schema, to_jsonable_python(value)):
            return {}
    return found


def _at(plain: Any, path: str) -> str:
    with contextlib.suppress(LookupError, TypeError, ValueError):
        for step in path.split("."):
            plain = plain[int(step) if isinstance(plain, list) else step]
    return values.canonical(plain)


def _lost_numbers(shown: Any, plain: Any, path: str) -> Iterator[tuple[str, str]]:
    fields = shown if isinstance(shown, dict) else fields_of(shown)
    if type(shown) is int and type(plain) is not int:
        yield path, schemas.must_be("a whole number", plain)
    elif isinstance(shown, float | Decimal) and plain is None:
        yield path, schemas.must_be("a number", plain)
    elif fields and isinstance(plain, dict):
        for name, item in plain.items():
            yield from _lost_numbers(fields.get(name), item, f"{path}.{name}")
    elif isinstance(shown, list | tuple) and isinstance(plain, list):
        is_uniform = len(set(map(type, shown))) == 1
        for at, item in enumerate(plain if is_uniform else ()):
            yield from _lost_numbers(shown[min(at, len(shown) - 1)], item, f"{path}.{at}")


def _kind(value: Any) -> str:
    return schemas.kind_of(values.plain(value))
