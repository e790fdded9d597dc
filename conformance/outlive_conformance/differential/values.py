"""Values in a form that can be logged and compared, and that still shows their types."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

_ID = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def plain(value: Any) -> Any:
    """JSON that tells `Decimal("25")` from "25", a tuple from a list and a model from a dict."""
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {k if type(k) is str else repr(k): plain(v) for k, v in value.items()}
    if kind is list:
        return [plain(member) for member in value]
    if isinstance(value, BaseModel):
        return {kind.__name__: plain(dict(value))}
    if dataclasses.is_dataclass(value):
        return {kind.__name__: plain(vars(value))}
    if isinstance(value, tuple | list):
        return {kind.__name__: [plain(member) for member in value]}
    if isinstance(value, set | frozenset):
        return {kind.__name__: sorted(map(repr, value))}
    return repr(value)


def text(value: Any) -> str:
    """One text for equal values. Random ids are numbered, which keeps a call with its result."""
    numbers: dict[str, str] = {}
    dumped = json.dumps(plain(value), sort_keys=True)
    return _ID.sub(lambda id: numbers.setdefault(id[0], f"#{len(numbers) + 1}"), dumped)


def first_difference(stock: Any, durable: Any, path: str = "") -> str:
    """Where two unequal JSON values part, and what each has there."""
    if isinstance(stock, dict) and isinstance(durable, dict):
        for key in stock | durable:
            if key not in stock or key not in durable:
                return _sides(f"{path}.{key}", _show(stock, key), _show(durable, key))
            if text(stock[key]) != text(durable[key]):
                return first_difference(stock[key], durable[key], f"{path}.{key}")
    if isinstance(stock, list) and isinstance(durable, list):
        for at, (ours, theirs) in enumerate(zip(stock, durable, strict=False)):
            if text(ours) != text(theirs):
                return first_difference(ours, theirs, f"{path}[{at}]")
        at = min(len(stock), len(durable))
        sides = (_show(dict(enumerate(side)), at) for side in (stock, durable))
        return _sides(f"{path}[{at}]", *sides)
    return _sides(path, json.dumps(stock), json.dumps(durable))


def _show(holder: dict[Any, Any], key: Any) -> str:
    return json.dumps(holder[key]) if key in holder else "nothing"


def _sides(path: str, stock: str, durable: str) -> str:
    pairs = enumerate(zip(stock, durable, strict=False))
    if (shared := next((at for at, (a, b) in pairs if a != b), 0)) > 100:
        stock, durable = (f"...{side[shared - 60 :]}" for side in (stock, durable))
    return f"at {path or 'the top'}, stock has {stock[:300]} and durable has {durable[:300]}"
