"""ADK's models and state as bytes and plain values, in the forms that ADK's own stores give back.

Pydantic's JSON turns NaN into null and refuses or mangles a lone surrogate. Those are put back.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from google.adk.sessions.state import State as AdkState
from google.genai import types
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_jsonable_python

from outlive import UnreadableValue, UnstorableValue, UsageError
from outlive.history.sessions import Scope, State
from outlive_adk import private

M = TypeVar("M", bound=BaseModel)

_PREFIXES = {Scope.APP: AdkState.APP_PREFIX, Scope.USER: AdkState.USER_PREFIX, Scope.SESSION: ""}
_SURROGATE = re.compile("[\ud800-\udfff]")
_REPLACEMENT = "\ufffd".encode()
_REFUSALS = (ValueError, TypeError, RecursionError)
_STARTS_WITH_TEXT = b'{"content":{"parts":[{"text":'
_set = object.__setattr__


def dump(model: BaseModel, kind: type[BaseModel], what: str) -> bytes:
    """Encode `model` so that it loads as a `kind`, or raise `UnstorableValue` with the place."""
    try:
        data = _dump(model)
    except _REFUSALS as error:
        raise _unstorable(what, model, _encodes, error) from error
    try:
        # Models accept any assignment, and one unreadable event would block its whole session.
        _load(data, kind)
    except ValidationError as error:
        problem = error.errors()[0]
        place = "".join(f".{step}" for step in problem["loc"])
        raise UnstorableValue(f"{what}{place} cannot be stored: {problem['msg']}.") from None
    except _REFUSALS as error:
        raise UnstorableValue(f"{what} cannot be stored: {error}") from None
    return data


def _dump(model: BaseModel) -> bytes:
    try:
        data = model.__pydantic_serializer__.to_json(model, exclude_none=True, warnings=False)
        if b"null" not in data and _REPLACEMENT not in data:
            return data
    except ValueError:
        pass
    options: dict[str, Any] = {"exclude_none": True, "warnings": False}
    exact = _restore(model.model_dump(**options), model.model_dump(mode="json", **options))
    text = json.dumps(exact, ensure_ascii=False, separators=(",", ":"))
    return text.encode("utf-8", "surrogatepass")


def load(data: bytes, kind: type[M]) -> M:
    try:
        return _load(data, kind)
    except ValueError as error:
        raise UnreadableValue(
            f"A stored {kind.__name__} does not fit the installed google-adk. Run the version "
            "that stored it, or a later one."
        ) from error


def _load(data: bytes, kind: type[M]) -> M:
    if data.startswith(_STARTS_WITH_TEXT):
        with contextlib.suppress(ValueError):
            fields = from_json(data)
            return kind.model_validate(fields | {"content": _if_only_text(fields["content"])})
    try:
        return kind.model_validate_json(data)
    except ValidationError:
        # The faster parser takes no lone surrogate and no deep nesting.
        return kind.model_validate(json.loads(data.decode("utf-8", "surrogatepass")))


def _if_only_text(content: dict[str, Any]) -> types.Content | dict[str, Any]:
    """Check and build a plain message here: google-genai's validators take most of a load."""
    if content.keys() - {"parts", "role"} or type(content.get("role", "")) is not str:
        return content
    parts = []
    for part in content["parts"]:
        if type(part) is not dict or len(part) > 1 or type(part.get("text")) is not str:
            return content
        parts.append(_build(types.Part, part))
    return _build(types.Content, content | {"parts": parts})


def _build(kind: type[M], fields: dict[str, Any]) -> M:
    """`model_construct`, which is slow, for a model whose defaults are all None."""
    model = kind.__new__(kind)
    _set(model, "__dict__", dict.fromkeys(kind.__pydantic_fields__) | fields)
    _set(model, "__pydantic_fields_set__", set(fields))
    _set(model, "__pydantic_extra__", None)
    _set(model, "__pydantic_private__", None)
    return model


def _restore(exact: Any, plain: Any) -> Any:
    """`plain`, the JSON form of `exact`, with what that form lost."""
    if isinstance(exact, float) and not math.isfinite(exact):
        return float(exact)
    if isinstance(exact, str) and _SURROGATE.search(exact):
        return str(exact)
    if isinstance(exact, dict) and isinstance(plain, dict) and len(exact) == len(plain):
        pairs = zip(exact.items(), plain.items(), strict=True)
        return {_restore(k, key): _restore(v, value) for (k, v), (key, value) in pairs}
    if isinstance(exact, list | tuple) and isinstance(plain, list) and len(exact) == len(plain):
        return list(map(_restore, exact, plain))
    return plain


def to_scoped(state: Mapping[str, Any], what: str) -> State:
    """ADK's prefixed state by scope, without what is temporary."""
    scoped = {}
    for key, value in state.items():
        if not isinstance(key, str):
            raise UsageError(f"{what} has the key {key!r}. Keys of state must be strings.")
        if not key.startswith(AdkState.TEMP_PREFIX):
            scope = next(scope for scope, prefix in _PREFIXES.items() if key.startswith(prefix))
            try:
                scoped[scope, key.removeprefix(_PREFIXES[scope])] = _json_safe(value)
            except _REFUSALS as error:
                raise _unstorable(f"{what}[{key!r}]", value, _json_safe, error) from error
    return scoped


def from_scoped(state: State) -> dict[str, Any]:
    return {_PREFIXES[scope] + name: value for (scope, name), value in state.items()}


def _json_safe(value: Any) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    return _restore(value, private.json_safe({"value": value})["value"])


def _encodes(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return _dump(value)
    return to_jsonable_python(value, bytes_mode="base64")


def _unstorable(
    place: str, value: Any, encode: Callable[[Any], Any], error: Exception
) -> UnstorableValue:
    """Descend to the innermost part of `value` that `encode` refuses."""
    above: set[int] = set()
    while id(value) not in above:
        above.add(id(value))
        for step, part in _parts(value):
            try:
                encode(part)
            except _REFUSALS as inner:
                place, value, error = place + step, part, inner
                break
        else:
            return UnstorableValue(
                f"{place} ({type(value).__name__}) cannot be stored: {error}. "
                "Use JSON's types, or a pydantic model."
            )
    return UnstorableValue(f"{place} cannot be stored: it contains itself.")


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, BaseModel):
        return [(f".{name}", part) for name, part in value]
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    return []
