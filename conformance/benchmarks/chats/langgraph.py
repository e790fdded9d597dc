from graphs import chatbot
from harness import text
from langchain_core.messages import HumanMessage

from chats import Ways, durably
from outlive import Ledger
from outlive_langgraph import OutliveSaver, durable


def ways(ledger: Ledger) -> Ways:
    graph = chatbot(OutliveSaver(ledger))

    async def turn(thread: str) -> object:
        config = {"configurable": {"thread_id": thread}}
        return await graph.ainvoke({"messages": [HumanMessage(text())]}, config, durability="sync")

    return Ways(turn, durably(durable(chatbot(), ledger, name="chat")))
