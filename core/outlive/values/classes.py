"""Finding a stored object's class, and rebuilding the object without its validators."""

import copy
import dataclasses
import importlib
import sys
import weakref
from enum import Enum
from types import ModuleType
from typing import Any, cast

from pydantic import AnyUrl, BaseModel

from outlive.values import scripts
from outlive.values.objects import set_attributes

# Classes defined inside functions cannot be imported; this process still knows them.
_known: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
# Finding another process's `__main__` takes a look at every loaded module.
_in_scripts: weakref.WeakValueDictionary[tuple[str, str | None], type] = (
    weakref.WeakValueDictionary()
)


def remember(cls: type) -> str:
    """Make `cls` readable in this process, and return the name that it is stored under."""
    generic = getattr(cls, "__pydantic_generic_metadata__", {}).get("origin")
    cls = generic or cls
    name = f"{cls.__module__}:{cls.__qualname__}"
    _known[name] = cls
    return name


def label(cls: type) -> dict[str, Any]:
    """The members by which a record names its class."""
    name = remember(cls)
    if cls.__module__ in scripts.MAIN and (script := scripts.script_name()):
        return {"class": name, "script": script}
    return {"class": name}


def find_class(name: str, may_import: bool, script: str | None = None) -> type:
    if (known := _known.get(name)) is not None:
        return known
    if (known := _in_scripts.get((name, script))) is not None:
        return known
    try:
        found = _in_module(name, may_import, script)
    except (ImportError, LookupError):
        if may_import and len(loaded := _loaded(name, script)) == 1:
            return loaded[0]
        raise
    if name.partition(":")[0] in scripts.MAIN:
        _in_scripts[name, script] = found
    return found


def classes_called(name: str, script: str | None) -> list[type]:
    """The class that its module offers under this name, or else all that have it, newest first."""
    try:
        return [_in_module(name, True, script)]
    except (ImportError, LookupError):
        return _loaded(name, script)


def _in_module(name: str, may_import: bool, script: str | None) -> type:
    module, _, qualname = name.partition(":")
    if "<locals>" in qualname:
        raise LookupError("it is defined in a function")
    for modules in scripts.aliases(module, script):
        found = {cls for one in modules if (cls := _defined_in(one, qualname)) is not None}
        if len(found) > 1:
            raise LookupError("several modules define a class of that name")
        if found:
            return found.pop()
    held: Any = importlib.import_module(module) if may_import else sys.modules[module]
    for part in qualname.split("."):
        held = getattr(held, part, None)
    if not isinstance(held, type):
        raise LookupError(f"{module} has no class {qualname}")
    return held


def _defined_in(module: ModuleType, qualname: str) -> type | None:
    held: Any = module
    for part in qualname.split("."):
        held = getattr(held, "__dict__", {}).get(part)  # `getattr` could set off a lazy import
    return held if issubclass(type(held), type) and held.__module__ == module.__name__ else None


def _loaded(name: str, script: str | None) -> list[type]:
    """Finds those that no module offers: defined in a function, or made by a factory."""
    module, _, qualname = name.partition(":")
    homes = {module} | {one.__name__ for group in scripts.aliases(module, script) for one in group}
    found, met, pending = [], set(), [object]
    while pending:
        for cls in type.__subclasses__(pending.pop()):
            if id(cls) not in met:
                met.add(id(cls))
                pending.append(cls)
                if cls.__qualname__ == qualname and cls.__module__ in homes:
                    found.append(cls)
    return found[::-1]


def build(cls: type, node: dict[str, Any]) -> Any:
    value = _build(cls, node)
    if "state" in node:
        set_attributes(value, node["state"])
    return value


def _build(cls: type, node: dict[str, Any]) -> Any:
    fields = node["v"]
    if issubclass(cls, Enum | AnyUrl):
        return cls(fields)
    if issubclass(cls, BaseModel):
        if "generic" in node:
            cls = cast(Any, cls)[tuple(node["generic"]["of"])]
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
