import json
import os
import subprocess
import sys

# In a process of its own, because OpenTelemetry's providers can be set only once.
PROGRAM = """
import asyncio, json, logging, os, signal, sys
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from outlive import Ledger

ledger = Ledger(sys.argv[1])

def reconcile(effect):
    raise ValueError(effect.args)

@ledger.effect(reconcile=reconcile, settle_after=0)
def pay(card):
    os.kill(os.getpid(), signal.SIGKILL)

@ledger.job
def work(card):
    if card.endswith("bad"):
        raise ValueError(card)
    pay(card)

if child := os.fork():
    os.waitpid(child, 0)
else:
    work.run_sync(os.environ["CARD"])

logging.basicConfig(level=logging.DEBUG)
reader, spans, tracing = InMemoryMetricReader(), InMemorySpanExporter(), TracerProvider()
tracing.add_span_processor(SimpleSpanProcessor(spans))
trace.set_tracer_provider(tracing)
metrics.set_meter_provider(MeterProvider([reader]))
work.enqueue_sync(os.environ["CARD"] + "-bad")
asyncio.run(ledger.worker(work).run(until_idle=True))
ledger.effect(intent="mail:{to}", name="mail")(lambda to: to)(os.environ["CARD"])
print(json.dumps({
    "spans": [json.loads(span.to_json()) for span in spans.get_finished_spans()],
    "metrics": json.loads(reader.get_metrics_data().to_json()),
}))
"""


def test_a_recovery_is_reported_without_any_payload(sqlite_url):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, sqlite_url],
        env={**os.environ, "CARD": "visa-secret"},
        capture_output=True,
        text=True,
        check=True,
    )
    seen = json.loads(done.stdout)
    (scope,) = seen["metrics"]["resource_metrics"][0]["scope_metrics"]
    points = {metric["name"]: metric["data"]["data_points"][0] for metric in scope["metrics"]}
    assert points["outlive.runs.recovered"]["value"] == 1
    assert points["outlive.effects.unknown"]["value"] == 1
    assert points["outlive.queue.age"]["count"] == 2
    outcomes = {
        (
            span["name"],
            span["attributes"].get("outlive.status") or span["attributes"]["outlive.state"],
        )
        for span in seen["spans"]
    }
    assert outcomes == {
        ("outlive.attempt", "waiting"),
        ("outlive.attempt", "failed"),
        ("outlive.effect", "completed"),
    }
    assert "The outcome of pay is unknown" in done.stderr
    assert "raised ValueError" in done.stderr
    assert "visa-secret" not in done.stdout + done.stderr
