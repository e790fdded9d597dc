"""Sends the server what ChatKit's page would: `chat.py say TEXT`, then `chat.py approve|reject`."""

import asyncio
import json
import sys

from agents import set_tracing_disabled
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from server import SupportServer
from store import SqliteStore

from outlive import Ledger


def reply(call):
    results = [item["output"] for item in call.input if item.get("type") == "function_call_output"]
    if not results:
        look_up = function_call("look_up", {"order_id": "17"}, call_id="1")
        return [assistant_message("Let me see.", item_id="msg_1"), look_up]
    if len(results) == 1:
        return [function_call("refund", {"order_id": "17", "cents": 2500}, call_id="2")]
    return [assistant_message(f"Order 17: {results[-1]}", item_id="msg_2")]


MODEL = ScriptedModel([ModelStep.respond(reply)] * 3)  # or a real model's name, with OPENAI_API_KEY


async def request_for(store, command, text=""):
    if command == "say":
        content = [{"type": "input_text", "text": text}]
        message = {"content": content, "attachments": [], "inference_options": {}}
        return {"type": "threads.create", "params": {"input": message}}
    [thread] = (await store.load_threads(1, None, "desc", "ann")).data
    [card] = (await store.load_thread_items(thread.id, None, 1, "desc", "ann")).data
    params = {"thread_id": thread.id, "item_id": card.id, "action": {"type": command}}
    return {"type": "threads.custom_action", "params": params}


def show(event):
    item = event.get("item", {})
    if event["type"] in ("progress_update", "error"):
        print(f"{event['type']}: {event.get('text') or event['code']}")
    elif "delta" in event.get("update", {}):
        print(f"text: {event['update']['delta']}")
    elif item.get("type") == "widget":
        print(f"card: {item['widget']['children'][0]['value']}")


async def main(*arguments):
    store = SqliteStore("chatkit.db")
    async with Ledger("agent.db") as ledger:
        server = SupportServer(store, ledger, MODEL)
        request = json.dumps(await request_for(store, *arguments))
        async for line in await server.process(request, "ann"):
            show(json.loads(line.removeprefix(b"data: ")))


if __name__ == "__main__":
    set_tracing_disabled(True)
    asyncio.run(main(*sys.argv[1:]))
