"""Every request to a model is counted, and none gets past the budget."""

import pytest
from google.adk.agents import LlmAgent, ParallelAgent
from google.adk.apps import App
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.models import BaseLlm, FallbackModel, LlmRequest, LlmResponse
from google.genai import types

from outlive import Budget
from outlive_adk import durable

pytestmark = pytest.mark.slow


def spent(ledger):
    total = ledger.usage.total()
    return total.model_calls, total.input_tokens


@pytest.mark.parametrize("candidates", [15, 20], ids=["Gemini", "LiteLLM"])
def test_thoughts_are_counted_once_however_the_model_reports_them(sqlite_ledger, candidates):
    class Thinker(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            usage = types.GenerateContentResponseUsageMetadata(
                prompt_token_count=100,
                candidates_token_count=candidates,
                thoughts_token_count=5,
                total_token_count=120,
            )
            yield LlmResponse(content=types.ModelContent("Done"), usage_metadata=usage)

    durable(LlmAgent(name="clerk", model=Thinker(model="deep")), sqlite_ledger).run_sync("Go")
    total = sqlite_ledger.usage.total()
    assert (total.model_calls, total.output_tokens, total.reasoning_tokens) == (1, 20, 5)


@pytest.mark.parametrize("where", ["tool", "callback"])
def test_a_model_that_code_asks_is_stopped_and_counted(world, sqlite_ledger, where):
    judge = world.agent("judge", "Fine").model

    async def ask(place):
        if place == where:
            request = LlmRequest(contents=[types.UserContent("Is it fine?")])
            async for _ in judge.generate_content_async(request):
                break

    async def look() -> str:
        await ask("tool")
        return "found"

    async def check(**_):
        await ask("callback")

    agent = world.agent("clerk", ("look", {}), "Done", tools=[look], before_tool_callback=check)
    run = durable(agent, sqlite_ledger, budget=Budget(model_calls=1)).run_sync("Go")
    assert (run.reason, world.noted("reply")) == ("budget", ["clerk"])
    assert durable(agent, sqlite_ledger).resume_sync(run.id).text == "Done"
    assert (world.noted("reply"), spent(sqlite_ledger)) == (["clerk", "judge", "clerk"], (3, 30))


def test_a_model_that_is_defined_late_is_counted_too(world, sqlite_ledger):
    async def look() -> str:
        class Late(BaseLlm):
            async def generate_content_async(self, llm_request, stream=False):
                yield LlmResponse(content=types.ModelContent("Fine"))

        return str([one async for one in Late(model="late").generate_content_async(LlmRequest())])

    durable(world.agent("clerk", ("look", {}), "Done", tools=[look]), sqlite_ledger).run_sync("Go")
    assert [entry.name for entry in sqlite_ledger.usage.list()] == ["clerk", "late", "clerk"]


def test_a_summary_is_stopped_and_counted(world, sqlite_ledger):
    summarizer = LlmEventSummarizer(llm=world.agent("brief", "In short").model)
    config = EventsCompactionConfig(compaction_interval=1, overlap_size=0, summarizer=summarizer)
    app = App(name="app", root_agent=world.agent("clerk", "Done"), events_compaction_config=config)
    run = durable(app, sqlite_ledger, budget=Budget(model_calls=1)).run_sync("Go")
    assert (run.reason, world.noted("reply")) == ("budget", ["clerk"])
    assert durable(app, sqlite_ledger).resume_sync(run.id).text == "Done"
    assert (world.noted("reply"), spent(sqlite_ledger)) == (["clerk", "brief"], (2, 20))


def test_neither_a_fallback_nor_a_callback_answers_for_a_stop(world, sqlite_ledger):
    def look() -> str:
        return "found"

    heard, steps = [], (("look", {}), "Done")
    model = FallbackModel(models=[world.agent(name, *steps).model for name in ("one", "two")])
    agent = LlmAgent(
        name="clerk", model=model, tools=[look], on_model_error_callback=lambda **_: heard.append(1)
    )
    run = durable(agent, sqlite_ledger, budget=Budget(model_calls=1)).run_sync("Go")
    assert (run.reason, world.noted("reply"), heard) == ("budget", ["one"], [])
    assert spent(sqlite_ledger) == (1, 10)


def test_parallel_agents_are_stopped_and_no_reply_is_paid_for_twice(world, sqlite_ledger):
    def look() -> str:
        return "found"

    steps = ("look", {}), ("look", {}), "Done"
    both = [world.agent(name, *steps, tools=[look]) for name in ("one", "two")]
    agent = ParallelAgent(name="both", sub_agents=both)
    run = durable(agent, sqlite_ledger, budget=Budget(model_calls=2)).run_sync("Go")
    assert run.reason == "budget"
    assert durable(agent, sqlite_ledger).resume_sync(run.id).status == "completed"
    assert (len(world.noted("reply")), spent(sqlite_ledger)) == (6, (6, 60))
