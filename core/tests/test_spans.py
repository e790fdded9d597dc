from datetime import UTC, datetime

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from outlive import Job, Refused, TryAgain, WaitFor, current_run
from outlive.base import telemetry

pytestmark = pytest.mark.slow


@pytest.fixture
def tracer(monkeypatch):
    """The global provider can be set only once, so Outlive is handed this one's tracer."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("test")
    instruments = telemetry._instruments()._replace(tracer=tracer)
    monkeypatch.setattr(telemetry, "_instruments", lambda: instruments)
    tracer.ended = lambda name: [s for s in exporter.get_finished_spans() if s.name == name]
    return tracer


def verdict(span, attribute):
    error = span.attributes.get("error.type")
    assert (span.status.status_code is trace.StatusCode.ERROR) == (error is not None)
    assert (span.status.description, span.events) == (None, ())
    assert "secret" not in span.to_json()
    return span.attributes[attribute], error


async def test_an_attempt_that_raises_is_an_error_and_one_that_pauses_is_not(sqlite_ledger, tracer):
    @sqlite_ledger.job(retries=1, backoff=0)
    def work():
        current_run().wait_for("go")
        raise KeyError("secret")

    await work.run()
    await sqlite_ledger.signal.aio("go")
    await sqlite_ledger.worker(work).run(until_idle=True)
    assert [verdict(span, "outlive.status") for span in tracer.ended("outlive.attempt")] == [
        ("waiting", None),
        ("queued", "KeyError"),
        ("failed", "KeyError"),
    ]


@pytest.mark.parametrize(
    ("error", "transactional", "expected"),
    [
        (None, False, ("completed", None)),
        (TimeoutError("secret"), False, ("unknown", "TimeoutError")),
        (Refused("secret"), False, ("failed", "outlive.effects.errors.Refused")),
        (TryAgain("secret", after=60), False, ("retryable", "outlive.effects.errors.TryAgain")),
        (WaitFor("stock", timeout=60), False, ("waiting", None)),
        (None, True, ("completed", None)),
        (KeyError("secret"), True, ("failed", "KeyError")),
    ],
)
async def test_a_send_that_raises_is_an_error_and_one_that_waits_is_not(
    sqlite_ledger, tracer, error, transactional, expected
):
    @sqlite_ledger.effect(intent="pay", transactional=transactional)
    def pay():
        tracer.start_span("inner").end()
        if error is not None:
            raise error

    work = sqlite_ledger.job(lambda: pay(), name="work")
    await work.enqueue(thread="t")
    await sqlite_ledger.worker(work).run(until_idle=True)
    [span], [attempt] = tracer.ended("outlive.effect"), tracer.ended("outlive.attempt")
    assert verdict(span, "outlive.state") == expected
    assert (span.parent, tracer.ended("inner")[0].parent) == (attempt.context, span.context)
    assert span.attributes[gen_ai_attributes.GEN_AI_TOOL_NAME] == "pay"
    assert span.attributes[gen_ai_attributes.GEN_AI_CONVERSATION_ID] == "t"


async def test_each_attempt_links_to_the_span_that_started_its_run(ledger, tracer, spawn):
    pay = ledger.effect(lambda: 1, name="pay", intent="pay", undo=lambda effect: None)
    child = ledger.job(lambda: 1, name="child")
    timed = ledger.job(lambda: 1, name="timed")
    ledger.on("wait.opened", name="told")(lambda notice: None)

    @ledger.job(undo_on=["failed"])
    def parent():
        pay()
        current_run().wait_for("go")
        current_run().start(child, name="a").result()
        raise KeyError

    def enqueue():
        with trace.use_span(request):
            parent.enqueue_sync(run_id="r")

    request, again, declared, asked = (tracer.start_span(name) for name in "abcd")
    spawn(enqueue).join()
    with trace.use_span(again):
        await parent.enqueue(run_id="r")
    with trace.use_span(declared):
        await timed.schedule(name="once", at=datetime.now(UTC))
    with trace.use_span(asked):
        await ledger.schedules.run_now.aio("once")
    await timed.enqueue()
    for _ in range(2):
        await ledger.worker(parent, child, timed).run(until_idle=True)
        await ledger.signal.aio("go")

    links, attempts = {}, tracer.ended("outlive.attempt")
    for span in attempts:
        linked = [(link.context.trace_id, link.context.span_id) for link in span.links]
        links.setdefault(span.attributes["outlive.agent"], []).append(linked)

    def to(span):
        return [(span.context.trace_id, span.context.span_id)]

    parents = [span for span in attempts if span.attributes["outlive.agent"] == "parent"]
    assert len(parents) > 1
    assert links.pop("parent") == [to(request)] * len(parents)
    assert links.pop("child") == [to(parents[1])]
    assert sorted(links.pop("timed")) == sorted([to(declared), to(asked), []])
    assert list(links.values()) == [[to(request)]] * 2  # the handler and the undo


def test_an_attempt_has_the_gen_ai_names_beside_its_own(sqlite_ledger, tracer):
    class Agent(Job):
        framework = "loop"

    Agent(lambda: 1, sqlite_ledger, "support", version="2").run_sync(run_id="r", thread="t")
    sqlite_ledger.job(lambda: 1, name="work").run_sync()
    agent, job = (dict(span.attributes) for span in tracer.ended("outlive.attempt"))
    assert agent == {
        "outlive.run": "r",
        "outlive.agent": "support",
        "outlive.version": "2",
        "outlive.attempt": 1,
        "outlive.status": "completed",
        gen_ai_attributes.GEN_AI_AGENT_NAME: "support",
        gen_ai_attributes.GEN_AI_AGENT_VERSION: "2",
        gen_ai_attributes.GEN_AI_CONVERSATION_ID: "t",
    }
    assert (job["gen_ai.workflow.name"], "gen_ai.agent.name" in job) == ("work", False)
