"""LangGraph's filters on a stored value, and its conditions on a namespace."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from langgraph.store.base import MatchCondition

from outlive import UsageError

Test = Callable[[Any], bool]

_EQUALITY = {"$eq": operator.eq, "$ne": operator.ne}
_ORDER = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def value_test(wanted: Mapping[str, Any]) -> Test:
    """A test for a whole value. A filter that makes no sense fails here, whatever is stored."""
    tests = {key: _test(one) for key, one in wanted.items()}
    return lambda v: isinstance(v, dict) and all(test(v.get(key)) for key, test in tests.items())


def _test(wanted: Any) -> Test:
    if isinstance(wanted, Mapping):
        if not any(str(key).startswith("$") for key in wanted):
            return value_test(wanted)
        conditions = [_condition(name, operand) for name, operand in wanted.items()]
        return lambda value: all(holds(value) for holds in conditions)
    if isinstance(wanted, list | tuple):
        tests = [_test(one) for one in wanted]
        return lambda value: (
            isinstance(value, list | tuple)
            and len(value) == len(tests)
            and all(test(one) for test, one in zip(tests, value, strict=True))
        )
    return lambda value: bool(value == wanted)


def _condition(name: str, operand: Any) -> Test:
    if name in _EQUALITY:
        return lambda value: bool(_EQUALITY[name](value, operand))
    if name not in _ORDER:
        known = ", ".join([*_EQUALITY, *_ORDER])
        raise UsageError(f"Unsupported operator: {name}. A filter takes {known}.")

    def holds(value: Any) -> bool:
        """Numbers compare as numbers, also in a string; anything else as it is, if it can."""
        try:
            pair = _number(value), _number(operand)
        except (TypeError, ValueError):
            pair = value, operand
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
