"""`SummarizationMiddleware` puts a history into one prompt, where no message can be told apart."""

from collections.abc import Callable
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.config import get_config

from outlive.adapter import Flow, flow
from outlive_langgraph import private
from outlive_langgraph.messages import as_list
from outlive_langgraph.places import Scope
from outlive_langgraph.speaking import Asking


def summarize(
    scope: Scope,
    stock: Callable[..., Any],
    middleware: object,
    /,
    messages_to_summarize: list[BaseMessage],
    *args: Any,
    **kwargs: Any,
) -> Flow[Any]:
    older = messages_to_summarize
    # Messages are paired with the record from the end, so those that it leaves out count too.
    whole = as_list(private.state_before(get_config(), "messages"))
    speech = yield from Asking(scope).begin(whole if whole[: len(older)] == older else older)
    shown = speech.request[: len(older)]
    return (yield from flow.call(lambda: stock(middleware, shown, *args, **kwargs), inline=True))
