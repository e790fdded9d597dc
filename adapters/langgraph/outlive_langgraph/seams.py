"""The methods through which a run sees the graphs, models, tools and retries that its code calls.

`durable` can copy and wire a graph, but not the objects that the graph's functions hold. Callbacks
only watch those: they can neither guard a tool nor answer for a model. So these methods are wrapped
on their classes, as tracers do it. Outside a durable run's tasks, each is the stock method.
"""

import functools
from collections.abc import Callable
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable
from langchain_core.runnables.retry import RunnableRetry
from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel

from outlive.adapter import Flow, flow
from outlive_langgraph import calls, models, private, retries, subgraphs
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
    _wrap_both(BaseTool, "run", "arun", calls.run_tool)
    _wrap_both(RunnableRetry, "invoke", "ainvoke", retries.invoke)
    _wrap(RunnableRetry, "batch", _one_by_one(Runnable.batch))
    _wrap(RunnableRetry, "abatch", _one_by_one(Runnable.abatch))


def _one_by_one(batch: Callable[..., Any]) -> Callable[..., Any]:
    return lambda scope, stock, *args, **kwargs: batch(*args, **kwargs)


def _wrap_both(cls: type, name: str, async_name: str, ours: Callable[..., Flow[Any]]) -> None:
    _wrap(cls, name, lambda *args, **kwargs: flow.run(ours(*args, **kwargs)))
    _wrap(cls, async_name, lambda *args, **kwargs: flow.arun(ours(*args, **kwargs)))


def _wrap(cls: type, name: str, ours: Callable[..., Any]) -> None:
    stock = getattr(cls, name)
    if hasattr(stock, _MARK):
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        scope: Scope | None = current_scope()
        return stock(*args, **kwargs) if scope is None else ours(scope, stock, *args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    wrapper = functools.wraps(stock)(awaited if flow.is_async(stock) else call)
    setattr(wrapper, _MARK, True)
    setattr(cls, name, wrapper)
