"""LangChain's messages as neutral ones, and the notices that take their place after a revocation.

Call `cite` inside the tool. After `ledger.revoke`, every chat model in a run gets notices in place
of what is revoked, without its artifact, reasoning, `additional_kwargs` or provider's ids.
`SummarizationMiddleware` summarizes those notices, and an earlier summary gives way whole. A
withheld item of `OutliveStore` gives the notice for any `value[key]`. The state itself, and so
`get_state`, stays as it was.

A revocation does not reach:

- What a node reads outside a tool, or keeps in another channel, and puts into a prompt itself. In
  such a prompt only whole, unchanged quotes of a tool's result or a reply are replaced.
- The result of a tool that is invoked with only its arguments, unless the call is in its node's
  input.
- A graph that is invoked outside a durable run, a `BaseLLM`, a `RemoteGraph`, or a store other than
  `OutliveStore`.
- What a `cache_policy` gives to another thread.
"""

from collections.abc import Sequence
from typing import Any, Literal

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    ToolMessage,
    convert_to_messages,
)

from outlive.adapter import Items, Message, ToolUse, as_args
from outlive_langgraph.places import identify

_ROLES: dict[str, Literal["system", "user", "assistant", "tool"]] = {
    **dict.fromkeys(["human", "HumanMessageChunk", "user"], "user"),
    **dict.fromkeys(["ai", "AIMessageChunk", "assistant"], "assistant"),
    **dict.fromkeys(["tool", "ToolMessageChunk", "function"], "tool"),
}
_NO_ATTACHMENTS = (
    *("text", "reasoning", "thinking", "redacted_thinking"),
    *("tool_call", "tool_use", "function_call", "invalid_tool_call"),
)


def as_message(value: Any) -> BaseMessage | None:
    """A state may hold a message as a dict, a pair or a string, and may hold other things."""
    if isinstance(value, BaseMessage):
        return value
    try:
        return convert_to_messages([value])[0]
    except (ValueError, TypeError, KeyError, NotImplementedError):
        return None


def neutral(item: BaseMessage) -> Message:
    role = _ROLES.get(getattr(item, "role", item.type), "system")
    if item.additional_kwargs.get("lc_source") == "summarization":
        role = "system"  # it is sent as the user's, who has not said it
    calls = [*item.tool_calls, *item.invalid_tool_calls] if isinstance(item, AIMessage) else []
    blocks = [] if isinstance(item.content, str) else item.content
    return Message(
        role=role,
        text=str(item.text),
        calls=tuple(
            ToolUse(id=call["id"] or "", name=call["name"] or "", args=as_args(call["args"]))
            for call in calls
        ),
        call_id=getattr(item, "tool_call_id", None),
        agent=item.name if role == "assistant" else None,
        attachments=tuple(
            str(block.get("mime_type") or block.get("type"))
            for block in blocks
            if isinstance(block, dict) and block.get("type") not in _NO_ATTACHMENTS
        ),
    )


class _Items(Items[BaseMessage]):
    def identify(self, item: BaseMessage) -> str:
        return identify(item)[0].hex()

    def message(self, text: str) -> BaseMessage:
        return HumanMessage(text)

    def read(self, item: BaseMessage) -> Sequence[Message]:
        return [neutral(item)]

    def rewrite(self, item: BaseMessage, messages: Sequence[Message]) -> BaseMessage:
        """Its ids and metadata go too: by those a provider finds its own copy of the reply."""
        [new] = messages
        if isinstance(item, AIMessage):
            calls = [{"id": call.id, "name": call.name, "args": call.args} for call in new.calls]
            return AIMessage(new.text, name=item.name, tool_calls=calls)
        if isinstance(item, ToolMessage):
            return ToolMessage(
                new.text, tool_call_id=item.tool_call_id, name=item.name, status=item.status
            )
        # A system message keeps the role that a provider is to give it.
        kept = {k: v for k, v in item.additional_kwargs.items() if k == "__openai_role__"}
        emptied = {"id": None, "additional_kwargs": kept, "response_metadata": {}}
        return item.model_copy(update={"content": new.text, **emptied})


ITEMS = _Items()
