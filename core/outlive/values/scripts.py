"""One file under two names: `__main__` where it is run, and its own where it is imported."""

import sys
import sysconfig
from collections.abc import Iterator
from pathlib import PurePath
from types import ModuleType

MAIN = ("__main__", "__mp_main__")
served: set[str] = set()
"""The modules that a worker was told to serve."""


def script_name() -> str | None:
    """The last part of the name that the running script has when it is imported."""
    return _path(sys.modules.get("__main__")).stem or None


def aliases(module: str, script: str | None) -> Iterator[list[ModuleType]]:
    """Loaded modules that may be what another process called `module`, the likeliest first.

    None is imported: a script may do its work as it loads, and would define its classes anew.
    """
    main = [sys.modules[name] for name in MAIN[:1] if name in sys.modules]
    if module not in MAIN:
        if module not in sys.modules:
            parts = tuple(module.split("."))
            yield [
                m for m in main if (*_path(m).parent.parts, _path(m).stem)[-len(parts) :] == parts
            ]
        return
    if script is None or script == script_name():
        yield main
    others = [m for m in list(sys.modules.values()) if type(m) is ModuleType and m not in main]
    if script is not None:
        namesakes = [m for m in others if m.__name__.rpartition(".")[2] == script]
        yield [m for m in namesakes if m.__name__ in served]
        yield namesakes
        yield main
    # The script has been renamed, or an earlier release did not record its name.
    yield [m for m in others if m.__name__ in served]
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    yield [
        m
        for m in others
        if _path(m).name
        and m.__name__.partition(".")[0] != "outlive"
        and not any(map(_path(m).is_relative_to, libraries))
    ]


def _path(module: ModuleType | None) -> PurePath:
    return PurePath(getattr(module, "__dict__", {}).get("__file__") or "")
