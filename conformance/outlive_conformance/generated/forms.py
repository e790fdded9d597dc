"""The forms that a program can take: a job, an agent's tools, or a framework's own graph."""

import asyncio
import functools
import pkgutil
import uuid
from collections.abc import Sequence
from typing import Any

from outlive import Durable, current_run
from outlive_conformance import harnesses
from outlive_conformance.generated import grammar as g
from outlive_conformance.generated.interpreter import DONE, Interpreter
from outlive_conformance.protocol import Blueprint, Call, Message

NAME = "generated"
_GRAPHS = {
    "langgraph-nodes": "langgraph:nodes",
    "langgraph-tasks": "langgraph:tasks",
    "adk-workflow": "adk:workflow",
    "agent-framework-workflow": "agent_framework:workflow",
}
FORMS = ["job", *harnesses.KNOWN, *_GRAPHS]


def build(form: str, program: g.Program, code: Interpreter) -> Durable:
    if form == "job":
        return _job(program, code)
    if form not in _GRAPHS:
        return _agent(form, program, code)
    built: Durable = pkgutil.resolve_name(f"{__package__}.{_GRAPHS[form]}")(program, code)
    return built


def _job(program: g.Program, code: Interpreter) -> Durable:
    async def part(label: str, node: g.Node | g.Nested) -> None:
        if isinstance(node, g.Nested):
            await current_run().step.aio("nested", functools.partial(rounds, node.rounds), label)
        else:
            await code.part(node, label)

    async def rounds(inner: g.Program, label: str) -> None:
        for parts in g.labelled(inner, label):
            await (
                asyncio.gather(*(part(*each) for each in parts)) if parts[1:] else part(*parts[0])
            )

    async def job(_: object) -> None:
        await rounds(program, "")

    return code.ledger.job(name=NAME)(job)


def _agent(framework: str, program: g.Program, code: Interpreter) -> Durable:
    nodes: dict[str, g.Node] = {}
    agents: list[Blueprint] = []

    async def work(label: str) -> str:
        """Do one part."""
        return await code.part(nodes[label], label)

    def blueprint(inner: g.Program, outer: str) -> Blueprint:
        rounds = list(g.labelled(inner, outer))
        for label, part in (each for parts in rounds for each in parts):
            if isinstance(part, g.Nested):
                agents.append(blueprint(part.rounds, label))
            else:
                nodes[label] = part

        def call(label: str) -> Call:
            id = f"{label}_{uuid.uuid4().hex[:8]}"
            if label in nodes:
                return Call(id, "work", {"label": label})
            return Call(id, label, {"request": "Go"})

        async def model(shown: Sequence[Message]) -> Message:
            for result in (m for m in shown if m.role == "tool" and DONE not in m.text):
                # ADK hands an inner agent's failure to the outer model, which lets it be.
                if (
                    framework == "adk"
                    and (label := str(result.answers).partition("_")[0]) not in nodes
                ):
                    code.world.note("dropped", label)
            due = rounds[sum(bool(message.calls) for message in shown) :]
            if not due:
                return Message("model", DONE)
            return Message("model", calls=tuple(call(label) for label, _ in due[0]))

        return Blueprint(outer or NAME, model, [work])

    root = blueprint(program, "")
    settings: dict[str, Any] = {"agents": agents, "tool_errors": "raise"}
    return harnesses.load(framework).durable(root, code.ledger, **settings)
