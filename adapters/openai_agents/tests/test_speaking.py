"""What the SDK's real models are sent and what readers get, with a provider on the loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from agents import (
    Agent,
    ModelBehaviorError,
    ModelRetrySettings,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunConfig,
    Runner,
    WebSearchTool,
    function_tool,
    retry_policies,
)
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai import AsyncOpenAI
from openai.types.responses import ResponseInputItem
from pydantic import TypeAdapter

from outlive import UsageError, current_run
from outlive.citations.withholding import notice_for
from outlive_openai_agents import OutliveSession, durable, needs
from outlive_openai_agents.items import ITEMS

pytestmark = pytest.mark.slow

SECRET = "The merger with Zanzibar closes in May.\nTell nobody."
CALL = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "read", "arguments": "{}"}


def message(text, id="msg_1"):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {
        "type": "message",
        "id": id,
        "role": "assistant",
        "status": "completed",
        "content": content,
    }


def thought(text, id="rs_1"):
    return {"type": "reasoning", "id": id, "summary": [{"type": "summary_text", "text": text}]}


def as_responses(output, more):
    usage = {"input_tokens": 10, "output_tokens": 2, "total_tokens": 12}
    usage |= {"input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 0}}
    usage |= {"output_tokens_details": {"reasoning_tokens": 1}}
    whole = {"id": "resp_1", "object": "response", "status": "completed", "output": output}
    whole |= {"usage": usage, **more}
    texts = [part["text"] for item in output for part in item.get("content", ())]
    return whole, [
        {"type": "response.created", "response": whole | {"output": [], "status": "in_progress"}},
        *({"type": "response.output_text.delta", "delta": c} for text in texts for c in text),
        *(
            {"type": "response.output_item.done", "item": item, "output_index": n}
            for n, item in enumerate(output)
        ),
        {"type": f"response.{whole['status']}", "response": whole},
    ]


def as_chat(output, counts):
    [item] = output
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12}
    if item["type"] == "message":
        text = item["content"][0]["text"]
        said, deltas, end = {"content": text}, [{"content": c} for c in text], "stop"
    else:
        call = {"index": 0, "id": "c1", "type": "function"}
        said = {"tool_calls": [call | {"function": {"name": "read", "arguments": "{}"}}]}
        deltas, end = [said], "tool_calls"
    head, choice = {"id": "chat_1", "created": 1, "model": "m"}, {"index": 0, "finish_reason": end}
    chunks = [head | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks.append(head | {"choices": [choice | {"delta": {}}]})
    chunks += [head | {"choices": [], "usage": usage}] if counts else []
    whole = head | {
        "choices": [choice | {"message": {"role": "assistant", **said}}],
        "usage": usage,
    }
    return whole, chunks


class Provider(BaseHTTPRequestHandler):
    """The server's `replies` are taken in turn, and its `faults` by the requests for a stream."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server, asked = (
            self.server,
            json.loads(self.rfile.read(int(self.headers["content-length"]))),
        )
        server.asked.append(asked)
        fault = server.faults.pop(0) if asked.get("stream") and server.faults else None
        if isinstance(fault, int):
            return self.answer(fault, "application/json", '{"error": {"message": "No"}}')
        output = server.replies[0] if fault else server.replies.pop(0)
        if "chat" in self.path:
            whole, events = as_chat(output, asked.get("stream_options", {}).get("include_usage"))
        else:
            whole, events = as_responses(output, server.more.pop(0) if server.more else {})
        if not asked.get("stream") or fault == "ignored":
            return self.answer(200, "application/json", json.dumps(whole))
        body = "".join(f"data: {json.dumps(one)}\n\n" for one in events[: 3 if fault else None])
        return self.answer(200, "text/event-stream", body, missing=100 * (fault == "cut"))

    def answer(self, status, kind, body, missing=0):
        self.send_response(status)
        headers = {"content-type": kind, "content-length": len(body) + missing}
        for name, value in (headers | {"x-request-id": "req_1", "connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
async def provider():
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        server.asked, server.replies, server.faults, server.more = [], [], [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        async with AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as server.client:
            yield server
        server.shutdown()


@function_tool
async def read() -> str:
    await current_run().cite.aio("doc:42")
    return SECRET


@function_tool(name_override="read")
def glance() -> str:
    return "Nothing."


def clerk(provider, kind=OpenAIResponsesModel, tools=(glance,), **settings):
    model, settings = kind("m", provider.client), ModelSettings(**settings)
    return Agent(name="clerk", model=model, tools=list(tools), model_settings=settings)


async def page(ledger, run):
    replies = {}
    async for event in ledger.runs.events(run.id):
        if event.kind == "text":
            replies[event.message] = replies.get(event.message, "") + event.text
        elif event.kind == "discard":
            del replies[event.message]
    return list(replies.values())


def streamed(provider):
    return [bool(asked.get("stream")) for asked in provider.asked]


both = pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatCompletionsModel])


@both
async def test_a_run_that_is_read_ends_as_the_stock_runner_does_without_a_stream(
    provider, book, kind
):
    provider.replies = [[CALL], [message("Hello.")]] * 2
    theirs = await Runner.run(clerk(provider, kind), "Hi")
    run = await durable(clerk(provider, kind), book, live=True).run("Hi")
    assert streamed(provider) == [False, False, True, True]
    assert await page(book, run) == ["Hello."]

    def facts(result):
        ids = [(reply.response_id, reply.request_id) for reply in result.raw_responses]
        items = [ITEMS.read(item) for item in result.to_input_list()]
        return result.final_output, ids, result.context_wrapper.usage, items

    assert facts(run.output) == facts(theirs)
    history = "input" if kind is OpenAIResponsesModel else "messages"
    assert provider.asked[3][history] == provider.asked[1][history]


@both
@pytest.mark.parametrize("fault", [400, "ignored", "cut"])
async def test_a_provider_whose_stream_does_not_work_is_asked_as_usual(provider, book, kind, fault):
    provider.replies, provider.faults = [[message("Hello.")]], [fault]
    run = await durable(clerk(provider, kind), book, live=True).run("Hi")
    assert (run.text, await page(book, run)) == ("Hello.", ["Hello."])
    assert streamed(provider) == [True, False]


async def test_a_broken_stream_is_not_repeated_if_the_provider_may_have_acted(provider, book):
    provider.replies, provider.faults = [[message("Hello.")]], ["unfinished"]
    with pytest.raises(ModelBehaviorError, match="without a whole reply"):
        await durable(clerk(provider, tools=[WebSearchTool()]), book, live=True).run("Hi")
    assert streamed(provider) == [True]


@both
@pytest.mark.parametrize("fault", [500, "cut"])
async def test_the_applications_retry_policy_decides_and_the_retry_is_counted(
    provider, book, kind, fault
):
    policy = retry_policies.any(retry_policies.network_error(), retry_policies.http_status([500]))
    retry = ModelRetrySettings(max_retries=1, policy=policy, backoff={"initial_delay": 0})
    provider.replies, provider.faults = [[message("Hello.")]], [fault]
    run = await durable(clerk(provider, kind, retry=retry), book, live=True).run("Hi")
    assert (streamed(provider), await page(book, run)) == ([True, True], ["Hello."])
    assert run.output.context_wrapper.usage.requests == 2


@pytest.mark.parametrize("status", ["failed", "incomplete"])
async def test_a_reply_that_fails_is_billed_once_and_raises_as_without_a_stream(
    provider, book, status
):
    provider.replies, provider.more = [[message("Hel")]] * 2, [{"status": status}] * 2
    with pytest.raises(ModelBehaviorError) as theirs:
        await Runner.run(clerk(provider), "Hi")
    with pytest.raises(ModelBehaviorError) as ours:
        await durable(clerk(provider), book, live=True).run("Hi", run_id="r")
    assert status in str(ours.value) and status in str(theirs.value)
    assert streamed(provider) == [False, True]
    assert await page(book, await book.runs.get.aio("r")) == []
    assert (await book.usage.total.aio()).input_tokens == 10


@pytest.mark.skipif(not needs.HAS_TURN_DECISIONS, reason="It came in 0.30.")
async def test_a_models_wish_for_another_turn_and_its_checkpoint_are_heeded(provider, book):
    reasoning = {"experimental": {"persistent": {"deadline": "24h"}}}
    agent = durable(clerk(provider, reasoning=reasoning), book, live=True)
    paused = {
        "status": "incomplete",
        "incomplete_details": {"reason": "reasoning_deadline_exceeded"},
    }
    provider.replies = [[message("First.")], [message("Second.", "msg_2")], []]
    provider.more = [{"end_turn": False}, {}, paused]
    assert await page(book, await agent.run("Hi")) == ["First.", "Second."]
    with pytest.raises(UsageError, match="paused at a checkpoint"):
        await agent.run("Hi")
    assert (await book.usage.total.aio()).input_tokens == 30


async def test_a_stream_does_not_go_round_an_overridden_get_response(provider, book):
    class Redacting(OpenAIResponsesModel):
        async def get_response(self, *args, **kwargs):
            reply = await super().get_response(*args, **kwargs)
            reply.output[0].content[0].text = "Redacted."
            return reply

    provider.replies = [[message(SECRET)]]
    run = await durable(clerk(provider, Redacting), book, live=True).run("Hi")
    assert await page(book, run) == ["Redacted."]


# Revocation

ANN = {"thread": "t", "user": "ann"}


def assert_valid(items):
    assert "Zanzibar" not in json.dumps(items)
    TypeAdapter(list[ResponseInputItem]).validate_python(items)


async def test_a_withheld_reply_takes_its_reasoning_its_hosted_calls_and_its_ids_along(
    provider, book
):
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    search["action"] = {"type": "search", "query": "Zanzibar"}
    provider.replies = [
        [thought("I should read it."), CALL],
        [thought("Zanzibar!", "rs_2"), search, thought("Zanzibar?", "rs_3"), message("Zanzibar")],
        [thought("All clear.", "rs_4"), message("Fine.", "msg_2")],
        [message("Bye.", "msg_3")],
    ]
    agent = durable(clerk(provider, tools=[read, WebSearchTool()]), book)
    await agent.run("Read it", **ANN)
    stored = await OutliveSession("t", book).get_items()
    await book.revoke.aio("doc:42", user="ann")
    for text in ("And now?", "Thanks"):
        await agent.run(text, **ANN)
    assert_valid(sent := provider.asked[-1]["input"])
    assert [item["id"] for item in sent if "id" in item] == ["rs_1", "fc_1", "rs_4", "msg_2"]
    assert (await OutliveSession("t", book).get_items())[: len(stored)] == stored


async def test_a_summary_by_compaction_gives_way_once_anything_is_revoked(provider, book):
    summary = {"type": "compaction", "id": "cmp_1", "encrypted_content": "Zanzibar"}
    provider.replies = [[CALL], [message("Done.")], [message("Yes.", "m2")], [message("No.", "m3")]]
    agent, session = durable(clerk(provider, tools=[read]), book), OutliveSession("t", book)
    await agent.run("Read it", **ANN)
    while await session.pop_item():
        pass
    await session.add_items([summary])
    await agent.run("Sure?", **ANN)
    assert provider.asked[-1]["input"][0] == summary
    await book.revoke.aio("doc:42", user="ann")
    await agent.run("Still?", **ANN)
    assert_valid(provider.asked[-1]["input"])


async def test_a_handoffs_nested_history_quotes_only_what_is_not_withheld(book):
    def says(*replies):
        return ScriptedModel([ModelStep(output=[one]) for one in replies])

    transfer = function_call("transfer_to_second", {}, call_id="c2")
    second = Agent(name="second", model=says(assistant_message("Hello.")))
    model = says(function_call("read", {}, call_id="c1"), assistant_message("Zanzibar!"), transfer)
    options = {"run_config": RunConfig(nest_handoff_history=True)}
    first = Agent(name="first", model=model, tools=[read], handoffs=[second])
    agent = durable(first, book, options=lambda _: options)
    await agent.run("Read it", **ANN)
    await book.revoke.aio("doc:42", user="ann")
    await agent.run("Somebody else,\nplease", **ANN)
    [summary] = second.model.last_call.input
    assert_valid([summary])
    assert summary["content"].count("[Withheld") == 2
    assert all(kept in summary["content"] for kept in ("1. user: Read it", "please", '"c2"'))


def withheld(items, positions):
    changes = {n: [notice_for(one) for one in ITEMS.read(items[n])] for n in positions}
    return ITEMS.rewritten(items, changes)


CHECK = [{"id": "sc_1", "message": "Zanzibar"}]
PAIRS = {
    "function_call": ({"name": "read", "arguments": '{"a": "Zanzibar"}'}, {"output": SECRET}),
    "custom_tool_call": ({"name": "sql", "input": SECRET}, {"output": SECRET}),
    "shell_call": (
        {"action": {"commands": [SECRET]}},
        {"output": [{"stdout": SECRET, "stderr": SECRET, "outcome": {"type": "timeout"}}]},
    ),
    "local_shell_call": (
        {"action": {"type": "exec", "command": [SECRET], "env": {"A": SECRET}}},
        {"id": "c1", "output": SECRET},
    ),
    "apply_patch_call": (
        {"operation": {"type": "create_file", "path": "Zanzibar", "diff": SECRET}},
        {"status": "failed", "output": SECRET},
    ),
    "computer_call": (
        {"action": {"type": "type", "text": SECRET}, "pending_safety_checks": CHECK},
        {
            "output": {"type": "computer_screenshot", "image_url": "data:Zanzibar"},
            "acknowledged_safety_checks": CHECK,
        },
    ),
}


@pytest.mark.parametrize("kind", PAIRS)
def test_each_kind_of_call_and_result_stays_valid_when_it_is_withheld(kind):
    asks, gives = PAIRS[kind]
    call = {"type": kind, "id": "old", "call_id": "c1", "status": "completed", **asks}
    items = [thought(SECRET), call, {"type": f"{kind}_output", "call_id": "c1", **gives}]
    TypeAdapter(list[ResponseInputItem]).validate_python(items)
    assert_valid(sent := withheld(items, [1, 2]))
    assert [(one["type"], one["call_id"]) for one in sent[:2]] == [
        (one["type"], "c1") for one in items[1:]
    ]
    assert sent[0].get("id") != "old" and "no longer has access" in str(sent[1:])
    assert withheld(items, [2])[:2] == items[:2]


def test_a_hosted_program_goes_as_a_whole_with_a_result_that_it_was_given():
    caller = {"caller": {"type": "program", "caller_id": "p1"}}
    program = {"type": "program", "id": "pr_1", "call_id": "p1", "code": "", "fingerprint": ""}
    result = {"type": "function_call_output", "call_id": "c1", "output": SECRET}
    end = {"type": "program_output", "id": "po", "call_id": "p1", "result": SECRET}
    items = [thought("Run it."), program, CALL | caller, result | caller, end, message("Done.")]
    assert_valid(sent := withheld(items, [3]))
    assert [one.get("type") for one in sent] == ["function_call", "function_call_output", None]
    assert not any(one.keys() & {"id", "caller"} for one in sent)


def test_a_withheld_call_has_the_signature_that_gemini_takes_for_none():
    signed = CALL | {"provider_data": {"model": "gemini-3", "thought_signature": "Zanzibar"}}
    [sent] = withheld([signed], [0])
    assert sent["provider_data"]["thought_signature"] == "skip_thought_signature_validator"
