"""`with_retry()`: each try is a replay of the one before, as with a node's `RetryPolicy`."""

import asyncio
from collections.abc import Callable
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.output_parsers import BaseLLMOutputParser
from langchain_core.prompts import BasePromptTemplate
from langchain_core.runnables import Runnable, RunnableConfig, RunnableSequence
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.retry import RunnableRetry

from outlive.adapter import Flow, Spot, at, flow
from outlive_langgraph import guarding
from outlive_langgraph.places import Scope
from outlive_langgraph.recording import Fallible


def invoke(
    scope: Scope,
    stock: Callable[..., Any],
    chain: RunnableRetry[Any, Any],
    /,
    input: Any,
    *args: Any,
    **kwargs: Any,
) -> Flow[Any]:
    attempt, here = scope.run.attempt, scope.here
    if guarding.sends_once.get() and not _only_asks(chain.bound):
        # The guard around this tool takes a try for a send, and decides itself about another.
        chain = chain.model_copy(update={"max_attempt_number": 1})
    # A run from before tries had places has its steps and waits in the place around them.
    if attempt.trail.record.untraced_calls:
        return (yield from flow.call(lambda: stock(chain, input, *args, **kwargs), inline=True))
    name = chain.bound.get_name()
    spot = yield from scope.match(f"chain {name!r}", input, lambda: here.key("chain", name))
    twin = chain.model_copy(update={"bound": _Try(scope, spot, chain.bound)})
    error = Fallible(attempt, here, spot.key, name)
    yield from error.recall.flow()
    try:
        return (yield from flow.call(lambda: stock(twin, input, *args, **kwargs), inline=True))
    except (Exception, asyncio.CancelledError) as failure:
        yield from error.failed(failure)
        raise


class _Try(Runnable[Any, Any]):
    def __init__(self, scope: Scope, spot: Spot, chain: Runnable[Any, Any]) -> None:
        self._scope, self._spot, self._chain = scope, spot, chain
        self.name = chain.get_name()

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return flow.run(self._run(lambda: self._chain.invoke(input, config, **kwargs)))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await flow.arun(self._run(lambda: self._chain.ainvoke(input, config, **kwargs)))

    def _run(self, work: Callable[[], Any]) -> Flow[Any]:
        place = self._spot.inside()
        self._scope.run.attempt.trail.enter(place)
        with at(place):
            result = yield from flow.call(work, inline=True)
        yield from self._scope.replay.finish.flow(place, self._spot.label)
        return result


def _only_asks(chain: Runnable[Any, Any]) -> bool:
    """Whether it is known to be a model with nothing around it that could change anything."""
    if isinstance(chain, RunnableSequence):
        return all(map(_only_asks, chain.steps))
    if isinstance(chain, RunnableBindingBase):
        return _only_asks(chain.bound)
    return isinstance(chain, BaseLanguageModel | BasePromptTemplate | BaseLLMOutputParser)
