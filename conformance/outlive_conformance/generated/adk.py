"""A program as the nodes of an ADK workflow."""

from contextvars import ContextVar
from typing import Any

from google.adk.agents import Context
from google.adk.workflow import JoinNode, Workflow, node

import outlive_adk
from outlive import Durable
from outlive_conformance.generated import grammar as g
from outlive_conformance.generated.forms import NAME
from outlive_conformance.generated.interpreter import Interpreter

_running: ContextVar[Context] = ContextVar("running_node")


def workflow(program: g.Program, code: Interpreter) -> Durable:
    return outlive_adk.durable(_workflow(program, "", code), code.ledger, name=NAME)


def _workflow(program: g.Program, outer: str, code: Interpreter) -> Workflow:
    edges: list[Any] = []
    before: Any = "START"
    for parts in g.labelled(program, outer):
        join = JoinNode(name=f"after_{parts[0][0]}")
        edges += [(before, _node(part, label, code), join) for label, part in parts]
        before = join
    return Workflow(name=outer or NAME, edges=edges)


def _node(part: g.Node | g.Nested, label: str, code: Interpreter) -> Any:
    if isinstance(part, g.Nested):
        return _workflow(part.rounds, label, code)

    @node(rerun_on_resume=True)
    async def apart(ctx: Context, node_input: str) -> str:
        _running.set(ctx)
        return await code.inside(node_input)

    async def unit(inner: str) -> Any:
        try:
            return await _running.get().run_node(apart, inner)
        except Exception as wrapped:
            raise getattr(wrapped, "error", wrapped) from None

    async def run(ctx: Context) -> str:
        _running.set(ctx)
        return await code.part(part, label, unit)

    return node(run, name=label, rerun_on_resume=True)
