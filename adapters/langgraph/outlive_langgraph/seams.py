"""The methods through which a run sees the graphs, models, tools and retries that its code calls.

`durable` can copy and wire a graph, but not the objects that the graph's functions hold. Callbacks
only watch those: they can neither guard a tool nor answer for a model. So these methods are wrapped
on their classes, as tracers do it. Outside a durable run's tasks, each is the stock method.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable
from langchain_core.runnables.retry import RunnableRetry
from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel

from outlive.adapter import Flow, flow
from outlive_langgraph import calls, models, private, retries, subgraphs, summaries
from outlive_langgraph.places import Scope, current_scope

_MARK = "__outlive_seam__"


def install() -> None:
    _wrap(Pregel, "stream", subgraphs.stream)
    _wrap(Pregel, "astream", subgraphs.astream)
    _wrap(BaseChatModel, "stream", models.stream)
    _wrap(BaseChatModel, "astream", models.astream)
    _wrap(BaseChatModel, "stream_events", models.stream_events)
    _wrap(BaseChatModel, "astream_events", models.stream_events)
    _wrap_both(BaseChatModel, *private.GENERATE, models.generate)
    _wrap_both(SummarizationMiddleware, *private.SUMMARIZE, summaries.summarize)
    _wrap_both(BaseTool, "run", "arun", calls.run_tool)
    _wrap_both(RunnableRetry, "invoke", "ainvoke", retries.invoke)
    _wrap(RunnableRetry, "batch", _one_by_one(Runnable.batch))
    _wrap(RunnableRetry, "abatch", _one_by_one(Runnable.abatch))


def _one_by_one(batch: Callable[..., Any]) -> Callable[..., Any]:
    return lambda scope, stock, /, *args, **kwargs: batch(*args, **kwargs)


def _wrap_both(cls: type, name: str, async_name: str, ours: Callable[..., Flow[Any]]) -> None:
    _wrap(cls, name, lambda *args, **kwargs: flow.run(ours(*args, **kwargs)))
    _wrap(cls, async_name, lambda *args, **kwargs: flow.arun(ours(*args, **kwargs)))


class _Generating:
    """A method that returns a generator, and that `inspect` takes for a generator function.

    LangChain and web frameworks ask that to decide how to call it.
    """

    def __init__(self, stock: Callable[..., Any], call: Callable[..., Any]) -> None:
        as_a_function = "__code__", "__defaults__", "__kwdefaults__"
        functools.update_wrapper(self, stock, (*functools.WRAPPER_ASSIGNMENTS, *as_a_function))
        self._call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def _wrap(cls: type, name: str, ours: Callable[..., Any]) -> None:
    stock = getattr(cls, name)
    if hasattr(stock, _MARK):
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        scope: Scope | None = current_scope()
        return stock(*args, **kwargs) if scope is None else ours(scope, stock, *args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    wrapper: Any = functools.wraps(stock)(awaited if flow.is_async(stock) else call)
    if inspect.isgeneratorfunction(stock) or inspect.isasyncgenfunction(stock):
        wrapper = _Generating(stock, call)
    setattr(wrapper, _MARK, True)
    setattr(cls, name, wrapper)
