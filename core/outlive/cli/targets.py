"""Finding the durable agents, jobs and handlers that a `MODULE:OBJECT` argument names."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from outlive.errors import UsageError
from outlive.kernel.durable import Durable
from outlive.ledger import Ledger
from outlive.values import scripts

_MISSING = object()


def load(target: str) -> list[Durable]:
    where, _, attribute = target.partition(":")
    module = _import_file(where) if where.endswith(".py") else _import(where, attribute)
    scripts.served.add(module.__name__)
    offered = {key: value for key, value in vars(module).items() if isinstance(value, Durable)}
    if offered:
        instead = f"Serve one of: {', '.join(f'{where}:{key}' for key in offered)}."
    else:
        instead = f"{where} has nothing that durable(...) or @ledger.job returned."
    if not attribute:
        if not (held := list(offered.values()) or _handlers_of(module)):
            raise UsageError(f"{instead[:-1]}, and no ledger with handlers.")
        return held

    found: Any = module
    for part in attribute.split("."):
        if (found := getattr(found, part, _MISSING)) is _MISSING:
            raise UsageError(f"{where} has no {attribute!r}. {instead}")
    if isinstance(found, Ledger) and found._handlers:
        return list(found._handlers.values())
    agents = list(found) if isinstance(found, list | tuple) else [found]
    if not agents or not all(isinstance(agent, Durable) for agent in agents):
        raise UsageError(
            f"{target} is of type {type(found).__name__}. A worker serves what durable(...) or "
            f"@ledger.job returns, or a list of those. {instead if offered else ''}"
        )
    return agents


def _handlers_of(module: ModuleType) -> list[Durable]:
    """Those of its ledgers, or else of the ledgers of the modules that it has imported."""
    own = list(vars(module).values())
    beside = [v for one in own if isinstance(one, ModuleType) for v in list(vars(one).values())]
    for values in (own, beside):
        # By type: `isinstance` would wake every lazy proxy in another library's module.
        ledgers = [value for value in values if issubclass(type(value), Ledger)]
        if found := [job for ledger in ledgers for job in ledger._handlers.values()]:
            return found
    return []


def _import(name: str, attribute: str) -> ModuleType:
    if not name or name.startswith("."):
        raise UsageError(f"{name!r} names no module. Write it like my_app:support.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
    hint = ""
    parent, _, last = name.rpartition(".")
    if "/" in name:
        dotted = name.strip("/").replace("/", ".")
        hint = f" For one in a folder, write it like {dotted}:{attribute or 'support'}."
    elif not attribute and parent in sys.modules:
        hint = f" For an object in {parent}, write it like {parent}:{last}."
    raise UsageError(f"There is no module {name!r} in {os.getcwd()} or on the path.{hint}")


def _import_file(name: str) -> ModuleType:
    path = Path(name).absolute()
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    sys.path.insert(0, str(path.parent))
    module = _import(path.stem, "")
    # Python imports a name once, so two files called agent.py would both give the first.
    if Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
        raise UsageError(
            f"Another module is called {path.stem!r}, so {name} cannot be imported as a file. "
            "Name it with its package, like apps.shop.agent:support, or rename it."
        )
    return module
