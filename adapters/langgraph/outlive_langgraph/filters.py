"""LangGraph's filters on a stored value, and its conditions on a namespace."""

import contextlib
import operator
from collections.abc import Callable, Mapping
from typing import Any

from langgraph.store.base import MatchCondition

from outlive import UsageError

Test = Callable[[Any], bool]

_MISSING = object()
_ORDER = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def value_test(wanted: Mapping[str, Any]) -> Test:
    """A test for a whole value. A filter that makes no sense fails here, whatever is stored."""
    tests = {key: _test(one) for key, one in wanted.items()}
    return lambda v: isinstance(v, dict) and all(test(_at(v, key)) for key, test in tests.items())


def _at(value: Any, key: str) -> Any:
    """A dot is part of the key in `PostgresStore`, and leads into a dict in `SqliteStore`."""
    if key in value:
        return value[key]
    for name in str(key).split("."):
        value = value.get(name, _MISSING) if isinstance(value, dict) else _MISSING
    return value


def _test(wanted: Any) -> Test:
    if not isinstance(wanted, Mapping):
        return _condition("$eq", wanted)
    if wanted and not any(str(key).startswith("$") for key in wanted):
        return value_test(wanted)
    conditions = [_condition(name, operand) for name, operand in wanted.items()]
    return lambda value: all(holds(value) for holds in conditions)


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_json(member) for key, member in value.items()}
    return [_as_json(member) for member in value] if isinstance(value, list | tuple) else value


def _condition(name: str, operand: Any) -> Test:
    operand = _as_json(operand)
    if name == "$eq":
        return lambda value: bool((None if value is _MISSING else _as_json(value)) == operand)
    if name == "$ne":
        return lambda value: value is not _MISSING and bool(_as_json(value) != operand)
    if name not in _ORDER:
        known = ", ".join(["$eq", "$ne", *_ORDER])
        raise UsageError(f"Unsupported operator: {name}. A filter takes {known}.")

    def holds(value: Any) -> bool:
        """With a number, a string that holds one counts as that. Two strings compare as text."""
        pair = value, operand
        if not (isinstance(value, str) and isinstance(operand, str)):
            with contextlib.suppress(TypeError, ValueError):
                pair = _number(value), _number(operand)
        try:
            return bool(_ORDER[name](*pair))
        except TypeError:
            return False

    return holds


def _number(value: Any) -> Any:
    return value if isinstance(value, int) else float(value)


def namespace_test(condition: MatchCondition) -> Test:
    if condition.match_type not in ("prefix", "suffix"):
        raise UsageError(f"Unsupported match type: {condition.match_type}. Use prefix or suffix.")
    step = 1 if condition.match_type == "prefix" else -1
    path = condition.path[::step]
    return lambda namespace: (
        len(namespace) >= len(path)
        and all(want in ("*", label) for want, label in zip(path, namespace[::step], strict=False))
    )
