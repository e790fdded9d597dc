"""Logs, spans and metrics carry names, ids and states, and never a payload.

**Logs** go to the `outlive` logger. `outlive worker` shows it from `INFO`, which has a line for
each attempt. Of an exception, only the type and the stack are logged, and its message is in
`run.error`.

**Spans** and metrics go through OpenTelemetry's API, which is imported on first use and does
nothing until you set up an SDK. There are two spans, both with `outlive.attempt` and with the
thread as `gen_ai.conversation.id`:

- `outlive.attempt` is one attempt at a run. It has `outlive.run`, `outlive.agent`,
  `outlive.version` and `outlive.status`. An agent's has `gen_ai.agent.name` and
  `gen_ai.agent.version`, and a job's `gen_ai.workflow.name`.
- `outlive.effect` is one send. It has `outlive.effect`, `outlive.state` and `gen_ai.tool.name`. An
  effect that is answered from its record has no span.

Spans for agents, tools and model calls are your framework's. Outlive's have no
`gen_ai.operation.name`, so that a backend counts nothing twice.

**A span that fails** has the status `ERROR` and the exception's class as `error.type`, such as
`TimeoutError` or `outlive.effects.errors.Refused`. It has no message and no exception event.

- An attempt fails if it raised (even if the run will be retried), diverged or passed a bound, or if
  the database failed. Pausing, being cancelled or handed back, and losing the lease are not errors.
- An effect fails if its body raised or its outcome could not be stored. `WaitFor` and a framework's
  pause are not errors.

**Each attempt links** to the span that started its run, since a run can last for weeks. That span's
ids are stored with the run, without baggage, until the run is pruned or erased.

| A run from | Links to the span |
|---|---|
| `run`, `stream`, `enqueue` | That was current at the first call with its `run_id` |
| A parent, or `current_run().undo()` | That was current in the parent's attempt |
| A schedule | That last declared it, or that called `run_now` |
| A notice, or another undo | That started the run which it is about |

| Metric | Kind | Says |
|---|---|---|
| `outlive.runs.recovered` | counter | Runs taken over from a dead owner, by agent |
| `outlive.runs.ended` | counter | Runs that ended, by agent and status |
| `outlive.effects.unknown` | counter | Effects that became unknown, by name |
| `outlive.queue.age` | histogram | Seconds from a run being due to its claim, by agent |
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
