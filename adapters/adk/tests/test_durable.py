import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from google.adk.agents import LlmAgent, RunConfig
from google.adk.apps import App
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.events import Event
from google.adk.models import BaseLlm, Gemini, LlmResponse
from google.adk.tools import FunctionTool, ToolContext, google_search, load_memory
from google.adk.workflow import RetryConfig, Workflow
from google.genai import types

from outlive import Applied, EffectPolicy, Ledger, ReplayDiverged, UsageError, current_run
from outlive.adapter import current_attempt
from outlive_adk import ModelError, OutlivePlugin, OutliveSessionService, durable, plan_tools

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PAY = "pay", {"order": "a"}


def shop(world, ledger, *steps, name="shop", reconciles=True, **settings):
    tools = [world.pay(ledger, reconciles=reconciles)]
    agent = world.agent(name, *(steps or (PAY, repr)), tools=tools)
    return durable(agent, ledger, name="shop", **settings)


def test_the_output_is_the_runs_events_also_when_asked_for_later(world, ledger):
    agent = shop(world, ledger)
    first = agent.run_sync("one", thread="t", user="ann")
    agent.run_sync("two", thread="t", user="ann")
    stored = world.session(ledger, "shop", user="ann").events
    assert [event.id for event in first.output] == [event.id for event in stored[1:4]]
    assert agent.resume_sync(first.id).output == stored[1:4]
    assert isinstance(first.output[0], Event) and first.text == "[[{'paid': 'a'}]]"
    assert world.noted("paid") == ["a", "a"]


def test_the_journal_and_the_usage_count_each_reply_once(world, sqlite_ledger, sqlite_url):
    world.kill("model shop 1", lambda: shop(world, Ledger(sqlite_url)).run("go", run_id="r"))
    shop(world, sqlite_ledger).resume_sync("r")
    kinds = [step.kind for step in sqlite_ledger.runs.follow("r") if step.kind in ("model", "tool")]
    assert kinds == ["model", "tool", "model"]
    assert sqlite_ledger.usage.total().input_tokens == 20


def test_an_image_reaches_the_model_after_a_kill(world, sqlite_ledger, sqlite_url):
    parts = ["What is it?", types.Part.from_bytes(data=b"\xff\x00", mime_type="image/png")]
    world.kill("paid", lambda: shop(world, Ledger(sqlite_url)).run(parts, run_id="r"))
    shop(world, sqlite_ledger).run_sync(types.UserContent(parts), run_id="r").raise_for_status()
    assert world.requests[-1].contents[0].parts[1].inline_data.data == b"\xff\x00"


def test_a_stream_gives_adks_events_and_stores_no_partial_one(world, sqlite_ledger):
    async def stream():
        return [
            event
            async for event in shop(world, sqlite_ledger, PAY, "done").stream("go", thread="t")
        ]

    assert [bool(event.partial) for event in asyncio.run(stream())] == [False, False, True, False]
    assert len(world.session(sqlite_ledger, "shop").events) == 4


def test_a_call_that_raises_beside_an_effect_leaves_one_answer_for_each(world, sqlite_ledger):
    async def flaky() -> str:
        while not any(step.state == "completed" for step in await sqlite_ledger.effects.list.aio()):
            await asyncio.sleep(0.01)
        if not world.noted("raised"):
            await asyncio.sleep(0.05)
            world.note("raised", True)
            raise ConnectionError("down")
        return "up"

    root = world.agent("shop", [PAY, ("flaky", {})], repr, tools=[world.pay(sqlite_ledger), flaky])
    agent = durable(root, sqlite_ledger)
    with pytest.raises(ConnectionError):
        agent.run_sync("go", thread="t", run_id="r")
    assert agent.resume_sync("r").text == "[[{'paid': 'a'}, {'result': 'up'}]]"
    events = world.session(sqlite_ledger, "shop").events
    assert [r.name for event in events for r in event.get_function_responses()] == ["pay", "flaky"]
    assert world.noted("paid") == ["a"]


def test_an_error_in_place_of_a_reply_fails_the_run_and_is_asked_about_again(sqlite_ledger):
    replies = [LlmResponse(error_code="BUSY"), LlmResponse(content=types.ModelContent("hello"))]

    class Busy(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            yield replies.pop(0)

    agent = durable(LlmAgent(name="shop", model=Busy(model="busy")), sqlite_ledger)
    with pytest.raises(ModelError, match="BUSY"):
        agent.run_sync("go", run_id="r")
    assert agent.resume_sync("r").text == "hello"


def test_an_unknown_effect_parks_the_run_and_adds_nothing_to_the_transcript(
    world, sqlite_ledger, sqlite_url
):
    def build(ledger):
        return shop(world, ledger, reconciles=False)

    world.kill("paid", lambda: build(Ledger(sqlite_url)).run("go", thread="t", run_id="r"))
    assert build(sqlite_ledger).resume_sync("r").reason == "unknown"
    assert len(world.session(sqlite_ledger, "shop").events) == 2
    sqlite_ledger.effects.resolve(
        sqlite_ledger.effects.list()[0], Applied({"by": "hand"}), by="ann"
    )
    assert build(sqlite_ledger).resume_sync("r").text == "[[{'by': 'hand'}]]"


def test_the_next_message_is_told_of_an_unknown_effect(world, sqlite_ledger, sqlite_url):
    def build(ledger):
        return shop(world, ledger, reconciles=False)

    world.kill("paid", lambda: build(Ledger(sqlite_url)).run("go", thread="t"))
    assert "was not sent" in build(sqlite_ledger).run_sync("well?", thread="t").text
    assert (
        "is unknown" in world.requests[0].contents[2].parts[0].function_response.response["error"]
    )
    assert world.noted("paid") == ["a"]


def test_state_that_an_effect_set_is_set_again_and_a_callbacks_is_kept(
    world, sqlite_ledger, sqlite_url
):
    def build(ledger):
        @ledger.effect()
        def pay(order: str, tool_context: ToolContext):
            world.note("thread", threading.current_thread() is threading.main_thread())
            tool_context.state["orders"].append(order)

        def ticket(callback_context):
            callback_context.state["ticket"] = len(world.noted("thread"))

        def tool(order: str, tool_context: ToolContext):
            pay(order, tool_context)
            world.point("between")
            return tool_context.state["ticket"]

        step = "tool", {"order": "a"}
        root = world.agent("shop", step, repr, tools=[tool], before_agent_callback=ticket)
        return durable(root, ledger, options=lambda run: {"state_delta": {"orders": []}})

    world.kill("between", lambda: build(Ledger(sqlite_url)).run("go", thread="t", run_id="r"))
    assert build(sqlite_ledger).resume_sync("r").text == "[[{'result': 0}]]"
    assert world.session(sqlite_ledger, "shop").state == {"orders": ["a"], "ticket": 0}
    assert world.noted("thread") == [False]


def test_a_reply_that_a_callback_gave_for_a_failed_model_stands(world, sqlite_ledger, sqlite_url):
    def build(ledger):
        def fall_back(callback_context, llm_request, error):
            world.note("fell back", True)
            call = types.Part.from_function_call(name="pay", args=PAY[1])
            return LlmResponse(content=types.ModelContent([call]))

        steps, tools = (lambda heard: 1 / 0, repr), [world.pay(ledger)]
        root = world.agent("shop", *steps, tools=tools, on_model_error_callback=fall_back)
        return durable(root, ledger)

    world.kill("paid", lambda: build(Ledger(sqlite_url)).run("go", run_id="r"))
    assert build(sqlite_ledger).resume_sync("r").text == "[[{'paid': 'a'}]]"
    assert (world.noted("paid"), world.noted("fell back")) == (["a"], [True])


def test_a_node_that_was_retried_after_a_model_error_pays_once(world, sqlite_ledger, sqlite_url):
    def busy_at_first(heard):
        if not world.noted("busy"):
            world.note("busy", True)
            raise ConnectionError
        return PAY

    def build(ledger):
        retry = RetryConfig(max_attempts=2, initial_delay=0)
        clerk = world.agent("a", busy_at_first, repr, tools=[world.pay(ledger)], retry_config=retry)
        return durable(Workflow(name="shop", edges=[("START", clerk)]), ledger)

    world.kill("paid", lambda: build(Ledger(sqlite_url)).run("go", run_id="r"))
    assert build(sqlite_ledger).resume_sync("r").text == "[[{'paid': 'a'}]]"
    assert (world.noted("paid"), len(world.noted("reply"))) == (["a"], 2)


def test_state_that_another_writer_set_meanwhile_is_seen(world, sqlite_ledger, sqlite_url):
    def build(ledger):
        root = world.agent("shop", PAY, "done", tools=[world.pay(ledger)], instruction="Be {mood}")
        return durable(root, ledger, options=lambda run: {"state_delta": {"mood": "terse"}})

    world.kill("paid", lambda: build(Ledger(sqlite_url)).run("go", thread="t", run_id="r"))
    change = Event(author="user", invocation_id="other", state={"mood": "kind"})
    asyncio.run(
        OutliveSessionService(sqlite_ledger).append_event(
            world.session(sqlite_ledger, "shop"), change
        )
    )
    assert len(build(sqlite_ledger).resume_sync("r").output) == 3
    assert "Be kind" in world.requests[-1].config.system_instruction


def test_calls_keep_their_results_when_a_callback_reorders_them(world, sqlite_ledger, sqlite_url):
    def build(ledger, late):
        async def delay(tool, args, tool_context):
            for _ in range(20 * (args["order"] == late)):
                await asyncio.sleep(0)

        calls, tools = [PAY, ("pay", {"order": "b"})], [world.pay(ledger)]
        root = world.agent("shop", calls, repr, tools=tools, before_tool_callback=delay)
        return durable(root, ledger)

    world.kill("paid", lambda: build(Ledger(sqlite_url), "a").run("go", run_id="r"))
    assert build(sqlite_ledger, "b").resume_sync("r").text == "[[{'paid': 'a'}, {'paid': 'b'}]]"
    assert sorted(world.noted("paid")) == ["a", "b"]


def test_adks_memory_tool_reads_the_ledgers_default_space(world, sqlite_ledger):
    sqlite_ledger.memory.remember("Prefers green tea", user="ann")
    root = world.agent("shop", ("load_memory", {"query": "tea"}), repr, tools=[load_memory])
    assert "green tea" in durable(root, sqlite_ledger).run_sync("go", user="ann").text


def test_a_draining_worker_hands_the_run_back_after_the_step_in_hand(world, sqlite_ledger):
    async def drain():
        async def slow() -> str:
            world.note("slow", True)
            began.set()
            while not current_attempt().draining:
                await asyncio.sleep(0.01)
            return "finished"

        began = asyncio.Event()
        agent = durable(world.agent("shop", ("slow", {}), repr, tools=[slow]), sqlite_ledger)
        await agent.enqueue("go", run_id="r")
        async with sqlite_ledger.worker(agent):
            await began.wait()
        assert ((await sqlite_ledger.runs.get.aio("r")).status, len(world.requests)) == (
            "queued",
            1,
        )
        return await agent.resume("r")

    assert asyncio.run(drain()).text == "[[{'result': 'finished'}]]"
    assert world.noted("slow") == [True]


def test_the_agent_that_took_over_has_the_next_turn_also_after_a_kill(
    world, sqlite_ledger, sqlite_url
):
    def build(ledger):
        clerk = world.agent("clerk", PAY, "paid", tools=[world.pay(ledger)])
        step = "transfer_to_agent", {"agent_name": "clerk"}
        return durable(world.agent("shop", step, sub_agents=[clerk]), ledger)

    build(sqlite_ledger).run_sync("one", thread="t")
    world.kill("paid", lambda: build(Ledger(sqlite_url)).run("two", thread="t", run_id="r"))
    world.kill("model clerk 1", lambda: build(Ledger(sqlite_url)).resume("r"))
    assert [event.author for event in build(sqlite_ledger).resume_sync("r").output] == ["clerk"] * 3
    assert (world.noted("paid"), world.noted("reply")) == (["a"] * 2, ["shop"] + ["clerk"] * 4)


def test_a_delegated_task_goes_on_in_the_next_run_also_after_a_kill(
    world, sqlite_ledger, sqlite_url
):
    def build(ledger):
        def ask_or_pay(heard):
            return PAY if "order a" in repr(world.requests[-1].contents) else "Which order?"

        steps = ask_or_pay, ("finish_task", {"result": "paid"}), "bye"
        clerk = world.agent("clerk", *steps, tools=[world.pay(ledger)], mode="task")
        root = world.agent("shop", ("clerk", {"request": "pay"}), "done", sub_agents=[clerk])
        return durable(root, ledger)

    assert build(sqlite_ledger).run_sync("pay", thread="t").text == "Which order?"
    world.kill("paid", lambda: build(Ledger(sqlite_url)).run("order a", thread="t", run_id="r"))
    assert build(sqlite_ledger).resume_sync("r").text == "done"
    said = world.said(world.session(sqlite_ledger, "shop").events)
    assert world.noted("paid") == ["a"] and len(set(map(repr, said))) == len(said)


def test_a_run_continues_on_a_compacted_session(world, sqlite_ledger, sqlite_url):
    def build(ledger):
        summarizer = LlmEventSummarizer(world.agent("summary", "So far, so good.").model)
        every_turn = EventsCompactionConfig(
            compaction_interval=1, overlap_size=0, summarizer=summarizer
        )
        root = world.agent("shop", PAY, "paid", tools=[world.pay(ledger)])
        return durable(
            App(name="shop", root_agent=root, events_compaction_config=every_turn), ledger
        )

    build(sqlite_ledger).run_sync("one", thread="t")
    world.kill("paid", lambda: build(Ledger(sqlite_url)).run("two", thread="t", run_id="r"))
    assert build(sqlite_ledger).resume_sync("r").text == "paid"
    assert "So far" in repr(world.requests[-2].contents) and world.noted("paid") == ["a"] * 2
    events = world.session(sqlite_ledger, "shop").events
    assert [bool(event.actions.compaction) for event in events] == ([False] * 4 + [True]) * 2


def test_a_renamed_agent_stops_before_any_effect(world, sqlite_ledger, sqlite_url):
    world.kill("model shop 1", lambda: shop(world, Ledger(sqlite_url)).run("go", run_id="r"))
    with pytest.raises(ReplayDiverged):
        shop(world, sqlite_ledger, name="store").resume_sync("r")
    assert world.noted("paid") == ["a"]


def test_a_resumed_model_sees_its_plan_outside_the_transcript(world, sqlite_ledger, sqlite_url):
    def build(ledger):
        plan = {"objective": "Ship it", "steps": [{"id": "s", "description": "Pack"}]}
        root = world.agent("shop", ("set_plan", plan), "done", tools=plan_tools)
        return durable(root, ledger, strict=True)

    world.kill("model shop 1", lambda: build(Ledger(sqlite_url)).run("go", thread="t", run_id="r"))
    assert build(sqlite_ledger).resume_sync("r").plan.objective == "Ship it"
    assert "being continued" in world.requests[0].contents[-1].parts[0].text
    assert "being continued" not in world.session(sqlite_ledger, "shop").model_dump_json()
    assert not sqlite_ledger.effects.list()


def test_a_callback_can_record_a_step(world, sqlite_ledger, sqlite_url):
    def build(ledger):
        async def guardrail(callback_context, llm_request):
            await current_run().step.aio("check", world.note, "checked", True)

        tools = [world.pay(ledger)]
        root = world.agent("shop", PAY, "done", tools=tools, before_model_callback=guardrail)
        return durable(root, ledger)

    world.kill("model shop 1", lambda: build(Ledger(sqlite_url)).run("go", run_id="r"))
    build(sqlite_ledger).resume_sync("r").raise_for_status()
    assert len(world.noted("checked")) == 2


def test_a_workflows_tool_node_takes_its_policy_by_name(world, sqlite_ledger, sqlite_url):
    def build(ledger):
        def mail():
            world.note("mailed", True)
            world.point("mailed")

        flow = Workflow(name="shop", edges=[("START", FunctionTool(mail))])
        return durable(flow, ledger, effects={"mail": EffectPolicy()})

    world.kill("mailed", lambda: build(Ledger(sqlite_url)).run("{}", run_id="r"))
    assert build(sqlite_ledger).resume_sync("r").reason == "unknown"
    assert world.noted("mailed") == [True]


def test_durable_leaves_its_argument_alone_and_takes_its_plugins_policies(world, sqlite_ledger):
    def mail() -> str:
        return "sent"

    root = world.agent("shop", ("mail", {}), "done", tools=[mail])
    plugin = OutlivePlugin(sqlite_ledger, strict=True)
    app = App(name="shop", root_agent=root, plugins=[plugin])
    fields = dict(vars(root))
    durable(app, sqlite_ledger).run_sync("go")
    assert (app.plugins, vars(root), root.tools) == ([plugin], fields, [mail])
    assert [effect.name for effect in sqlite_ledger.effects.list()] == ["mail"]


@pytest.mark.parametrize("input", [None, "", 7, [], {"role": "user"}])
def test_input_that_is_no_message_is_refused_before_it_is_stored(world, sqlite_ledger, input):
    with pytest.raises(UsageError, match="input must be"):
        shop(world, sqlite_ledger).run_sync(input)
    assert not sqlite_ledger.runs.list()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"session_id": "s"}, "thread="),
        ({"run_cnofig": None}, "may give: run_config"),
        ({"run_config": RunConfig(support_cfc=True)}, "live API"),
    ],
)
def test_options_that_would_break_recovery_are_refused(world, sqlite_ledger, options, reason):
    with pytest.raises(UsageError, match=reason):
        shop(world, sqlite_ledger, options=lambda run: options).run_sync("go")


def test_what_cannot_be_guarded_is_named(world, sqlite_ledger, caplog):
    with pytest.raises(UsageError, match="names pya, but the tools are: pay"):
        shop(world, sqlite_ledger, effects={"pya": EffectPolicy()})
    durable(world.agent("shop", tools=[google_search]), sqlite_ledger)
    assert "cannot guard" in caplog.text and "google_search" in caplog.text


@pytest.mark.parametrize("streams", [False, True])
def test_geminis_own_client_is_not_asked_again_after_a_kill(
    world, sqlite_ledger, sqlite_url, streams
):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            world.note("request", body["contents"])
            call = {"functionCall": {"name": "pay", "args": PAY[1]}, "thoughtSignature": "c2ln"}
            part = call if len(body["contents"]) == 1 else {"text": "Paid."}
            candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
            reply = json.dumps({"candidates": [candidate]})
            self.send_response(200)
            self.end_headers()
            self.wfile.write((f"data: {reply}\n\n" if "stream" in self.path else reply).encode())

        def log_message(self, *_):
            pass

    async def go(ledger):
        address = f"http://127.0.0.1:{server.server_port}"
        model = Gemini(model="gemini-2.5-flash", base_url=address)
        agent = durable(LlmAgent(name="shop", model=model, tools=[world.pay(ledger)]), ledger)
        if streams:
            async for _ in agent.stream("go", run_id="r"):
                pass
        return await agent.run("go", run_id="r")

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("GOOGLE_API_KEY", "dummy")
        patch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE"):
            patch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            world.kill("paid", lambda: go(Ledger(sqlite_url)))
            assert asyncio.run(go(sqlite_ledger)).text == "Paid."
        finally:
            server.shutdown()
    _, second = world.noted("request")
    assert second[1]["parts"][0]["thoughtSignature"] == "c2ln"
    assert second[2]["parts"][0]["functionResponse"]["response"] == {"paid": "a"}
    assert world.noted("paid") == ["a"]
