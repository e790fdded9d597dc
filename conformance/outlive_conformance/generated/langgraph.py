"""A program as a graph's nodes, or as the tasks of an `@entrypoint`."""

import asyncio
import functools
from typing import Any, TypedDict

from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph

import outlive_langgraph
from outlive import Durable
from outlive_conformance.generated import grammar as g
from outlive_conformance.generated.forms import NAME
from outlive_conformance.generated.interpreter import Interpreter, Unit


class _State(TypedDict, total=False):
    request: str


class _Nothing(TypedDict):
    """What a subgraph hands back: several that wrote one key in one step would collide."""


def _unit(code: Interpreter) -> Unit:
    @task
    async def apart(label: str) -> str:
        return await code.inside(label)

    unit: Any = apart
    return lambda label: unit(label)


def nodes(program: g.Program, code: Interpreter) -> Durable:
    unit = _unit(code)

    async def run(label: str, part: g.Node, state: _State) -> None:
        await code.part(part, label, unit)

    def graph(inner: g.Program, outer: str) -> Any:
        builder: Any = StateGraph(_State, output_schema=_Nothing)
        before: list[str] | str = START
        for parts in g.labelled(inner, outer):
            for label, part in parts:
                if isinstance(part, g.Nested):
                    builder.add_node(label, graph(part.rounds, label))
                else:
                    builder.add_node(label, functools.partial(run, label, part))
                builder.add_edge(before, label)
            before = [label for label, _ in parts]
        return builder.compile()

    return outlive_langgraph.durable(graph(program, ""), code.ledger, name=NAME)


def tasks(program: g.Program, code: Interpreter) -> Durable:
    unit = _unit(code)
    known: dict[str, g.Node | g.Nested] = {}

    @task
    async def work(label: str) -> Any:
        part = known[label]
        if isinstance(part, g.Nested):
            return await flow(part.rounds, label).ainvoke({"request": label})
        return await code.part(part, label, unit)

    def flow(inner: g.Program, outer: str) -> Any:
        @entrypoint()
        async def rounds(_: Any) -> str:
            for parts in g.labelled(inner, outer):
                known.update(parts)
                started: list[Any] = [work(label) for label, _ in parts]
                await asyncio.gather(*started)
            return "Finished."

        return rounds

    return outlive_langgraph.durable(flow(program, ""), code.ledger, name=NAME)
