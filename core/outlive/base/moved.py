"""The released names of modules that have moved. Stored values and programs still use them."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "background": "base.background",
    "effects.approval": "kernel.effects.approval",
    "effects.call": "kernel.effects.call",
    "effects.current": "kernel.effects.current",
    "effects.declaring": "kernel.tools",
    "effects.decorator": "kernel.effects.decorator",
    "effects.guard": "kernel.effects.guard",
    "effects.outcomes": "kernel.effects.outcomes",
    "effects.sending": "kernel.effects.sending",
    "effects.starting": "kernel.effects.starting",
    "effects.telling": "kernel.effects.telling",
    "extras": "base.extras",
    "flow": "base.flow",
    "frameworks": "kernel.frameworks",
    "importing": "operating.importing",
    "keys": "db.keys",
    "leases": "db.leases",
    "names": "base.names",
    "plans.api": "kernel.planning",
    "plans.tools": "kernel.plan_tools",
    "pytest_plugin": "testing.pytest_plugin",
    "records": "db.records",
    "runs.attempt": "kernel.attempt",
    "runs.current": "kernel.current",
    "runs.driving": "kernel.driving",
    "runs.durable": "kernel.durable",
    "runs.execution": "kernel.execution",
    "runs.hosting": "kernel.hosting",
    "runs.jobs": "kernel.jobs",
    "runs.leftovers": "kernel.leftovers",
    "runs.places": "kernel.places",
    "runs.streaming": "kernel.streaming",
    "schedules.firing": "worker.firing",
    "tables": "db.declared",
    "telemetry": "base.telemetry",
    "waits.deferring": "kernel.deferring",
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        is_moved = name.startswith("outlive.") and name.removeprefix("outlive.") in MOVED
        return ModuleSpec(name, self) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        new = MOVED[module.__name__.removeprefix("outlive.")]
        sys.modules[module.__name__] = importlib.import_module(f"outlive.{new}")


def install() -> None:
    sys.meta_path.append(_Finder())
