"""Logs, spans and metrics. They carry names, ids and states, and never a payload.

OpenTelemetry's API does nothing until the application installs an SDK. It is imported on first use.
"""

import contextlib
import functools
import logging
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

log = logging.getLogger("outlive")


class _Instruments(NamedTuple):
    tracer: Any
    propagator: Any
    recoveries: Any
    unknown: Any
    queue_age: Any
    ended: Any


@functools.cache
def _instruments() -> _Instruments:
    from opentelemetry import metrics, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    meter = metrics.get_meter("outlive")
    return _Instruments(
        trace.get_tracer("outlive"),
        TraceContextTextMapPropagator(),
        meter.create_counter("outlive.runs.recovered", "{run}", "Runs taken from a dead owner"),
        meter.create_counter("outlive.effects.unknown", "{effect}", "Effects that became unknown"),
        meter.create_histogram("outlive.queue.age", "s", "How long a run was due before its claim"),
        meter.create_counter("outlive.runs.ended", "{run}", "Runs that ended"),
    )


def traceparent() -> str | None:
    """The current span, as W3C's header names it. Baggage may be personal, so it is left out."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    carrier: dict[str, str] = {}
    _instruments().propagator.inject(carrier)
    return carrier.get("traceparent")


# The frameworks make the spans that have a `gen_ai.operation.name`. With one here, a backend would
# count each agent and tool twice.
def attempt_span(run: Any, started_by: str | None, *, is_agent: bool) -> Any:
    from opentelemetry import trace

    attributes = {
        "outlive.run": run.id,
        "outlive.agent": run.agent,
        "outlive.version": run.version,
        "outlive.attempt": run.attempt,
        "gen_ai.conversation.id": run.thread,
    }
    if is_agent:
        attributes |= {"gen_ai.agent.name": run.agent, "gen_ai.agent.version": run.version}
    else:
        attributes["gen_ai.workflow.name"] = run.agent
    links = []
    if started_by is not None:
        context = _instruments().propagator.extract({"traceparent": started_by})
        if (starter := trace.get_current_span(context).get_span_context()).is_valid:
            links.append(trace.Link(starter))
    return _instruments().tracer.start_span("outlive.attempt", attributes=attributes, links=links)


def effect_span(name: str, attempt: int, thread: str | None) -> Any:
    attributes = {"outlive.effect": name, "outlive.attempt": attempt, "gen_ai.tool.name": name}
    if thread is not None:
        attributes["gen_ai.conversation.id"] = thread
    return _instruments().tracer.start_span("outlive.effect", attributes=attributes)


def current(span: Any) -> contextlib.AbstractContextManager[Any]:
    from opentelemetry import trace

    return trace.use_span(span, record_exception=False, set_status_on_exception=False)


@contextlib.contextmanager
def within(span: Any) -> Iterator[Any]:
    """Like `current`, and it ends the span."""
    try:
        with current(span):
            yield span
    except Exception as error:
        mark_failed(span, error)
        raise
    finally:
        span.end()


def mark_failed(span: Any, error: BaseException) -> None:
    """An exception's message can quote arguments and results, so only its type is recorded."""
    from opentelemetry.trace import StatusCode

    name = f"{type(error).__module__}.{type(error).__qualname__}"
    span.set_attribute("error.type", name.removeprefix("builtins."))
    span.set_status(StatusCode.ERROR)


def run_claimed(agent: str, run_id: str, waited: float, recovered: bool) -> None:
    _instruments().queue_age.record(max(waited, 0), {"outlive.agent": agent})
    if recovered:
        log.info("Run %s of %s is taken over from an owner that is gone", run_id, agent)
        _instruments().recoveries.add(1, {"outlive.agent": agent})


def attempt_ended(agent: str, run_id: str, status: str, reason: str | None) -> None:
    log.info("Run %s of %s is %s%s", run_id, agent, status, f" ({reason})" if reason else "")


def run_ended(agent: str, status: str) -> None:
    _instruments().ended.add(1, {"outlive.agent": agent, "outlive.status": str(status)})


def effect_unknown(name: str, effect_id: str, why: str) -> None:
    log.warning("The outcome of %s is unknown (effect %s): %s", name, effect_id, why)
    _instruments().unknown.add(1, {"outlive.effect": name})


def failure(what: str, error: BaseException) -> None:
    """Log where an exception came from, without its message."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s raised %s\n%s", what, type(error).__qualname__, frames)
