"""An AG-UI endpoint on loopback, and a client that checks each connection and keeps a page."""

import asyncio
import contextlib
import json
import socket
import uuid

import httpx
import uvicorn
from ag_ui.core import Event
from pydantic import TypeAdapter

from outlive import Caller
from outlive.agui import create_app

EVENT = TypeAdapter(Event)


def who(request):
    """X-User is a user, or a tenant and a user with a space between them."""
    tenant, _, user = request.headers.get("x-user", "").rpartition(" ")
    return Caller(tenant=tenant, user=user) if tenant else user


def anything(caller, wait):
    return True


class _Server(uvicorn.Server):
    capture_signals = contextlib.nullcontext


@contextlib.asynccontextmanager
async def serving(agent, **settings):
    """Gives a function that opens a tab."""
    app = create_app(agent, **{"who": who} | settings)
    server = _Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        task = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(base_url=url, timeout=30, verify=False) as http:
                yield lambda user="ann", thread="t1": Tab(http, user, thread)
        finally:
            server.should_exit = True
            await task


class Refused(Exception):
    def __init__(self, response):
        self.status, self.detail = response.status_code, response.json()["detail"]


async def refusal(request):
    try:
        await request
    except Refused as refused:
        return refused
    raise AssertionError("It was not refused.")


def lines(messages):
    """For each message, its role and its text, and for each call its tool and arguments."""
    found = []
    for message in messages:
        found += [(message["role"], message["content"])] if message.get("content") else []
        calls = (call["function"] for call in message.get("toolCalls", ()))
        found += [(call["name"], json.loads(call["arguments"] or "null")) for call in calls]
    return found


class Tab:
    """`until` is a function of the tab. Once it holds, the connection is dropped."""

    def __init__(self, http, user, thread):
        self.http, self.user, self.thread = http, user, thread
        self.messages, self.events, self.last_id = [], [], None

    @property
    def page(self):
        return lines(self.messages)

    @property
    def last(self):
        return self.events[-1]

    @property
    def interrupts(self):
        return self.last["outcome"]["interrupts"]

    def say(self, text, id="r1", run="r1", **how):
        messages = [{"id": id, "role": "user", "content": text}]
        return self.post({"runId": run, "messages": messages}, **how)

    def answer(self, interrupt, payload=None, status="resolved", **how):
        entry = {"interruptId": interrupt["id"], "status": status, "payload": payload}
        return self.post({"runId": uuid.uuid4().hex, "messages": [], "resume": [entry]}, **how)

    def post(self, body, **how):
        return self._connect("POST", json={"threadId": self.thread} | body, **how)

    def load(self, **how):
        return self._connect("GET", params={"threadId": self.thread}, **how)

    async def _connect(self, method, until=None, go_on=False, **request):
        headers = {"X-User": self.user} | ({"Last-Event-ID": self.last_id} if go_on else {})
        begun, opened = len(self.events), set()
        async with (
            asyncio.timeout(30),
            self.http.stream(method, "", headers=headers, **request) as response,
        ):
            if response.status_code != 200:
                await response.aread()
                raise Refused(response)
            async for line in response.aiter_lines():
                if line.startswith("id: "):
                    self.last_id = line[4:]
                elif line.startswith("data: "):
                    EVENT.validate_python(event := json.loads(line[6:]))
                    assert (event["type"] == "RUN_STARTED") == (len(self.events) == begun)
                    self.events.append(event)
                    self._apply(event, opened)
                    if until and until(self):
                        return self
        assert until is None and self.last["type"] in ("RUN_FINISHED", "RUN_ERROR"), self.events
        assert not opened
        return self

    def _reply(self, id):
        if not any(message["id"] == id for message in self.messages):
            self.messages.append({"id": id, "role": "assistant"})
        return next(message for message in self.messages if message["id"] == id)

    def _apply(self, event, opened):
        kind, key = event["type"], event.get("toolCallId") or event.get("messageId")
        if kind in ("TEXT_MESSAGE_START", "TOOL_CALL_START"):
            assert key not in opened
            opened.add(key)
        elif kind.endswith(("_CONTENT", "_ARGS", "_END")):
            assert key in opened
            opened -= {key} if kind.endswith("_END") else set()
        calls = {c["id"]: c["function"] for m in self.messages for c in m.get("toolCalls", ())}
        if kind.startswith("TEXT_MESSAGE") and kind != "TEXT_MESSAGE_END":
            reply = self._reply(key)
            reply["content"] = reply.get("content", "") + event.get("delta", "")
        elif kind == "TOOL_CALL_START" and key not in calls:
            call = {"id": key, "function": {"name": event["toolCallName"], "arguments": ""}}
            self._reply(event["parentMessageId"]).setdefault("toolCalls", []).append(call)
        elif kind == "TOOL_CALL_ARGS":
            calls[key]["arguments"] += event["delta"]
        elif kind == "TOOL_CALL_RESULT":
            result = {"id": event["messageId"], "role": "tool", "content": event["content"]}
            self.messages.append(result)
        elif kind == "MESSAGES_SNAPSHOT":
            # The official client leaves those that it knows in their places.
            given = {
                message["id"]: message for message in json.loads(json.dumps(event["messages"]))
            }
            kept = [given.pop(old["id"]) for old in self.messages if old["id"] in given]
            self.messages = kept + list(given.values())
            assert self.messages == event["messages"]


def has(kind):
    return lambda tab: tab.last["type"] == kind
