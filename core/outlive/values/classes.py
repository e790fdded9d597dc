"""Finding a stored object's class, and rebuilding the object without its validators."""

import copy
import dataclasses
import importlib
import sys
import weakref
from enum import Enum
from typing import Any

from pydantic import AnyUrl, BaseModel

from outlive.values.objects import set_attributes

# Classes defined inside functions cannot be imported; this process still knows them.
_known: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def remember(cls: type) -> str:
    """Make `cls` readable in this process, and return the name that it is stored under."""
    generic = getattr(cls, "__pydantic_generic_metadata__", {}).get("origin")
    cls = generic or cls
    name = f"{cls.__module__}:{cls.__qualname__}"
    _known[name] = cls
    return name


def find_class(name: str, may_import: bool) -> type:
    if (known := _known.get(name)) is not None:
        return known
    module, _, qualname = name.partition(":")
    try:
        found: Any = importlib.import_module(module) if may_import else sys.modules[module]
        for part in qualname.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError, KeyError):
        # A script's classes live in `__main__`, and under its own name once a worker imports it.
        twins = [
            cls
            for other, cls in list(_known.items())
            if cls.__qualname__ == qualname and "__main__" in (module, other.partition(":")[0])
        ]
        if len(twins) != 1:
            raise
        found = twins[0]
    if not isinstance(found, type):
        raise TypeError("not a class")
    return found


def build(cls: type, node: dict[str, Any]) -> Any:
    value = _build(cls, node)
    if "state" in node:
        set_attributes(value, node["state"])
    return value


def _build(cls: Any, node: dict[str, Any]) -> Any:
    fields = node["v"]
    if issubclass(cls, Enum | AnyUrl):
        return cls(fields)
    if issubclass(cls, BaseModel):
        if "generic" in node:
            cls = cls.__class_getitem__(tuple(node["generic"]["of"]))
        model = _build_model(cls, fields, set(node["set"]), node.get("extra", {}))
        if "private" in node and model.__pydantic_private__ is not None:
            model.__pydantic_private__.update(node["private"])
        return model
    if dataclasses.is_dataclass(cls):
        value = object.__new__(cls)
        for field in dataclasses.fields(cls):
            if field.default is not dataclasses.MISSING:
                fields.setdefault(field.name, field.default)
            elif field.default_factory is not dataclasses.MISSING and field.name not in fields:
                fields[field.name] = field.default_factory()
            if field.init or field.name in fields:
                _require([field.name], fields)
                object.__setattr__(value, field.name, fields[field.name])
        return value
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return cls(**fields)
    raise TypeError("not a model, dataclass, enum or named tuple")


def _build_model(
    cls: type[BaseModel], stored: dict[str, Any], given: set[str], extras: dict[str, Any]
) -> BaseModel:
    """`model_construct` would take one field's name for another's alias, and some coerce."""
    stored = {**extras, **stored}  # an extra may have become a field since
    _require([name for name, field in cls.model_fields.items() if field.is_required()], stored)
    fields: dict[str, Any] = {}
    for name, field in cls.model_fields.items():
        if name in stored:
            fields[name] = stored.pop(name)
        else:
            fields[name] = field.get_default(call_default_factory=True, validated_data=fields)
    model = cls.__new__(cls)
    state: dict[str, Any] = {"__dict__": fields, "__pydantic_fields_set__": given}
    if not cls.__pydantic_root_model__:
        allowed = cls.model_config.get("extra") == "allow"
        state["__pydantic_extra__"] = {**stored, **extras} if allowed else None
        state["__pydantic_private__"] = None
    if cls.__pydantic_post_init__:
        # It sets up private attributes. Whatever it does to fields is in the stored ones already.
        model.__setstate__(copy.deepcopy(state))
        model.model_post_init(None)
        state["__pydantic_private__"] = model.__pydantic_private__
    model.__setstate__(state)
    return model


def _require(names: list[str], fields: dict[str, Any]) -> None:
    if missing := [name for name in names if name not in fields]:
        raise TypeError(f"the stored value has no {', '.join(missing)}")
