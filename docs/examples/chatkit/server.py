"""A ChatKit server whose agent's runs are durable, and whose approvals are cards with buttons."""

from datetime import datetime

from agents import Agent, RunContextWrapper, function_tool
from chatkit.agents import AgentContext, stream_agent_response
from chatkit.server import ChatKitServer
from chatkit.types import (
    ProgressUpdateEvent,
    ThreadItemDoneEvent,
    ThreadItemReplacedEvent,
    WidgetItem,
)
from chatkit.widgets import DynamicWidgetRoot

from outlive_openai_agents import durable


def build(ledger, model):
    @function_tool
    async def look_up(context: RunContextWrapper[AgentContext], order_id: str) -> str:
        """Look up an order."""
        await context.context.stream(ProgressUpdateEvent(text=f"Looking up order {order_id}"))
        return "A teapot, for 2500 cents."

    @function_tool
    @ledger.effect(intent="refund:{order_id}", approval=True)
    def refund(order_id: str, cents: int) -> str:
        """Refund an order."""
        print(f"bank: refunded {cents} cents")
        return "Refunded."

    return Agent(name="support", model=model, tools=[look_up, refund])


class SupportServer(ChatKitServer[str]):
    def __init__(self, store, ledger, model):
        super().__init__(store)
        self.ledger, self.contexts = ledger, {}
        self.support = durable(build(ledger, model), ledger, options=self.options)

    async def options(self, run):
        if (context := self.contexts.get(run.id)) is None:  # a worker has it, and nobody listens
            thread = await self.store.load_thread(run.thread, run.user)
            context = AgentContext(thread=thread, store=self.store, request_context=run.user)
        return {"context": context}

    async def respond(self, thread, message, user):
        # Only the new message: the model's history is the ledger's.
        text = "".join(part.text for part in message.content)
        stream = self.support.stream(text, thread=thread.id, user=user, run_id=message.id)
        async for event in self.relay(stream, thread, user):
            yield event

    async def action(self, thread, action, sender, user):
        # The card has the wait's id, and ChatKit has found it in a thread of this user's.
        decide = self.ledger.waits.approve if action.type == "approve" else self.ledger.waits.reject
        wait = await decide.aio(sender.id, by=user)
        yield ThreadItemReplacedEvent(item=card(thread, wait))
        async for event in self.relay(self.support.resume_stream(wait.run_id), thread, user):
            yield event

    async def relay(self, stream, thread, user):
        context = AgentContext(thread=thread, store=self.store, request_context=user)
        # A run that goes on streams its recorded replies again, under the ids that they had.
        page = await self.store.load_thread_items(thread.id, None, 100, "desc", user)
        shown = {item.id for item in page.data}
        self.contexts[stream.run_id] = context
        try:
            async for event in stream_agent_response(context, stream):
                about = event.item.id if hasattr(event, "item") else getattr(event, "item_id", None)
                if about not in shown or event.type == "thread.item.removed":
                    yield event
        finally:
            self.contexts.pop(stream.run_id, None)
        for wait in stream.run.waits:
            if wait.id not in shown:
                yield ThreadItemDoneEvent(item=card(thread, wait))


def card(thread, wait):
    children = [{"type": "Text", "value": f"{wait.tool} {wait.args}: {wait.status}"}]
    for choice in ("approve", "reject") if wait.status == "open" else ():
        children.append({"type": "Button", "label": choice, "onClickAction": {"type": choice}})
    widget = DynamicWidgetRoot.model_validate({"type": "Card", "children": children})
    return WidgetItem(id=wait.id, thread_id=thread.id, created_at=datetime.now(), widget=widget)
