"""The public API, the command line and the console's routes, one fact a line: `make api`."""

import dataclasses
import enum
import importlib
import inspect
import typing
from pathlib import Path

import typer
from pydantic import BaseModel

from outlive import Ledger, cli
from outlive.base import flow
from outlive.console import create_app

SNAPSHOT = Path(__file__).parents[1] / "released" / "api.txt"

MODULES = [
    "outlive",
    "outlive.a2a",
    "outlive.adapter",
    "outlive.adapter.memory",
    "outlive.agui",
    "outlive.console",
    "outlive.alembic",
    "outlive.tokens",
    "outlive_adk",
    "outlive_agent_framework",
    "outlive_langgraph",
    "outlive_openai_agents",
    "outlive_pydantic_ai",
    "outlive_conformance.protocol",
    "outlive_conformance.testing",
]
# An adapter only passes these on. Their members are core's own.
HANDLES = {"Execution", "Keys", "Library", "Shelves", "Store", "Tx"}
# Modules of which an adapter may use these functions.
FUNCTIONS = {
    "outlive.adapter.values": [
        "canonical",
        "capture",
        "dumps",
        "identical",
        "loads",
        "plain",
        "restore",
    ],
    "outlive.adapter.mcp": ["check_arguments", "is_read_only", "raise_if_error"],
}


def ours(thing):
    return getattr(thing, "__module__", "").startswith("outlive")


def default(value):
    if value is inspect.Parameter.empty:
        return ""
    plain = (
        isinstance(value, str | int | float | tuple | None) or type(value).__module__ == "datetime"
    )
    return f" = {value!r}" if plain else " = ..."


def function(name, fn):
    kind = "async " if inspect.iscoroutinefunction(fn) else ""
    yield f"{name} {kind}function"
    parameters = [
        p for p in inspect.signature(fn).parameters.values() if p.name not in ("self", "cls")
    ]
    for position, parameter in enumerate(parameters):
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            (keywords,) = typing.get_args(parameter.annotation)
            yield from (f"{name}(*, {keyword} = ...)" for keyword in keywords.__annotations__)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{name}(*, {parameter.name}{default(parameter.default)})"
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}({str(parameter).partition(':')[0]})"
        else:
            yield f"{name}({position}: {parameter.name}{default(parameter.default)})"


def members(name, cls):
    own = [base for base in reversed(cls.__mro__) if ours(base)]
    found = {key: value for base in own for key, value in vars(base).items()}
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in cls)
        return
    if issubclass(cls, BaseModel):
        yield from (f"{name}.{field} field" for field in cls.model_fields)
    elif dataclasses.is_dataclass(cls):
        fields = [field.name for field in dataclasses.fields(cls)]
        yield from (f"{name}.{field} field" for field in fields if not field.startswith("_"))
    for key, value in found.items():
        hidden = key.startswith(("_", "model_")) and key != "__init__"
        if hidden:
            continue
        if isinstance(value, flow.operation):
            yield f"{name}.{key}.aio async function"
            yield from function(f"{name}.{key}", value.__wrapped__)
        elif inspect.isfunction(value := getattr(value, "__func__", value)):
            yield from function(name if key == "__init__" else f"{name}.{key}", value)
        elif inspect.isdatadescriptor(value) or hasattr(value, "attrname"):
            yield f"{name}.{key} attribute"


def library():
    for module in map(importlib.import_module, MODULES):
        defined = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        for export in getattr(module, "__all__", [k for k in defined if not k.startswith("_")]):
            name, value = f"{module.__name__}.{export}", getattr(module, export)
            if inspect.isclass(value):
                yield f"{name} class"
                if issubclass(value, BaseException):
                    yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-3])
                yield from () if export in HANDLES else members(name, value)
            elif inspect.isfunction(value):
                yield from function(name, value)
            else:
                yield name
                for key in FUNCTIONS.get(name, ()):
                    yield from function(f"{name}.{key}", getattr(value, key))
    ledger = Ledger(":memory:")
    for part in (
        "runs",
        "effects",
        "waits",
        "memory",
        "schedules",
        "usage",
        "settings",
        "handlers",
    ):
        lines = members(f"ledger.{part}", type(getattr(ledger, part)))
        yield from (line for line in lines if line.startswith(f"ledger.{part}."))
    yield from function("ledger.runs.follow", ledger.runs.follow)
    with ledger.testing() as run:
        lines = members("current_run().plan", type(run.plan))
        yield from (line for line in lines if line.startswith("current_run().plan."))
        yield from (
            f"current_run().{key} attribute" for key in vars(run) if not key.startswith("_")
        )


def commands(name, command):
    yield f"$ {name}"
    for parameter in command.params:
        required = " (required)" if parameter.required else ""
        yield from (
            f"$ {name} {option}{required}" for option in parameter.opts + parameter.secondary_opts
        )
    for key, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {key}", inner)


def routes():
    app = create_app(Ledger(":memory:"), who=lambda request: "ann")
    while not hasattr(app, "routes"):
        app = app.app
    for route in app.routes:
        yield from (f"console {method} {route.path}" for method in route.methods - {"HEAD"})


def describe():
    return {*library(), *commands("outlive", typer.main.get_command(cli.build_app())), *routes()}


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(describe())))
