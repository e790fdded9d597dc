"""A program builds an `Agent`, alone or in a `Setup`.

One exception to P9 is the SDK's own. When only some calls of a reply need approval, it lists their
results in the order in which they ran, so the results of one reply are compared in call order.
"""

import itertools
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from agents import Agent, Model, ModelResponse, ModelSettings, Runner, SQLiteSession, Usage
from agents.testing import assistant_message, function_call

import outlive_openai_agents
from outlive import Durable, Ledger
from outlive_conformance.differential.program import THREAD, USER, Program, Stock
from outlive_conformance.differential.world import INPUT_TOKENS, OUTPUT_TOKENS, Step, World


@dataclass
class Setup:
    agent: Agent[Any]
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords of `Runner.run`."""
    keep: tuple[str, ...] = ()
    """The fields of the context that tools change, for `durable`."""


class _Model(Model):
    def __init__(self, world: World, name: str, steps: tuple[Step, ...], down: int) -> None:
        self._world, self._name, self._steps, self._down = world, name, steps, down

    async def get_response(
        self,
        system_instructions: str | None,
        input: Any,
        model_settings: ModelSettings,
        tools: list[Any],
        output_schema: Any,
        handoffs: list[Any],
        *_: Any,
        **__: Any,
    ) -> ModelResponse:
        request = {
            "system": system_instructions,
            "tools": [tool.name for tool in tools] + [one.tool_name for one in handoffs],
            "tool_choice": model_settings.tool_choice,
            "messages": _in_call_order(
                [{"role": "user", "content": input}] if isinstance(input, str) else input
            ),
        }
        reply = self._world.reply(self._name, request, self._steps, self._down)
        output: list[Any]
        if isinstance(reply, str):
            output = [assistant_message(reply, item_id=uuid.uuid4().hex)]
        else:
            output = [function_call(n, args, call_id=uuid.uuid4().hex) for n, args in reply]
        usage = Usage(
            requests=1,
            input_tokens=INPUT_TOKENS,
            output_tokens=OUTPUT_TOKENS,
            total_tokens=INPUT_TOKENS + OUTPUT_TOKENS,
        )
        return ModelResponse(output=output, usage=usage, response_id=None)

    def stream_response(self, *_: Any, **__: Any) -> AsyncIterator[Any]:
        raise RuntimeError("No program streams, so nothing should ask this model to.")


def agent(world: World, name: str, *steps: Step, down: int = 0, **fields: Any) -> Agent[Any]:
    return Agent(name=name, model=_Model(world, name, steps, down), **fields)


def _in_call_order(items: list[Any], raw: Callable[[Any], Any] = dict) -> list[Any]:
    calls = [raw(item).get("call_id") for item in items]
    runs = itertools.groupby(items, lambda item: raw(item).get("type") == "function_call_output")
    ordered: list[Any] = []
    for are_results, run in runs:
        ordered += sorted(run, key=lambda r: calls.index(raw(r)["call_id"])) if are_results else run
    return ordered


def _setup(built: Any) -> Setup:
    return built if isinstance(built, Setup) else Setup(built)


class _Stock:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._session = setup, SQLiteSession(THREAD)

    async def run(self, input: Any) -> Any:
        agent, options = self._setup.agent, self._setup.options
        result = await Runner.run(agent, input, session=self._session, **options)
        while result.interruptions:
            state = result.to_state()
            for asked in result.interruptions:
                state.approve(asked)
            rest = {key: value for key, value in options.items() if key != "context"}
            result = await Runner.run(agent, state, session=self._session, **rest)
        return result

    async def stored(self) -> dict[str, Any]:
        try:
            return {"history": _in_call_order(await self._session.get_items())}
        finally:
            self._session.close()


class Driver:
    def stock(self, built: Any, program: Program) -> Stock:
        return _Stock(_setup(built))

    def durable(self, built: Any, ledger: Ledger, **settings: Any) -> Durable:
        setup = _setup(built)
        return outlive_openai_agents.durable(
            setup.agent, ledger, options=lambda run: setup.options, keep=setup.keep, **settings
        )

    async def stored(self, agent: Any, program: Program) -> dict[str, Any]:
        session = outlive_openai_agents.OutliveSession(THREAD, agent.ledger, user=USER)
        return {"history": _in_call_order(await session.get_items())}

    def result(self, result: Any, program: Program) -> dict[str, Any]:
        usage = result.context_wrapper.usage
        # On `durable` a wait stands in for an approval's item.
        new = [item for item in result.new_items if item.type != "tool_approval_item"]
        items = [
            {"type": item.type, "agent": item.agent.name}
            | {name: getattr(item, name, None) for name in ("output", "custom_data")}
            for item in _in_call_order(new, lambda item: item.to_input_item())
        ]
        verdicts = [*result.input_guardrail_results, *result.output_guardrail_results]
        return {
            "output": {"final": result.final_output, "agent": result.last_agent.name},
            "items": items,
            "guardrails": [[one.guardrail.get_name(), one.output] for one in verdicts],
            "state": result.context_wrapper.context,
            "sdk-usage": [usage.requests, usage.total_tokens, len(usage.request_usage_entries)],
        }
