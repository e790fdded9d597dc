"""Logs, spans and metrics. They carry names, ids and states, and never a payload.

OpenTelemetry's API does nothing until the application installs an SDK. It is imported on first use.
"""

import contextlib
import functools
import logging
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

log = logging.getLogger("outlive")


class _Instruments(NamedTuple):
    tracer: Any
    recoveries: Any
    unknown: Any
    queue_age: Any
    ended: Any


@functools.cache
def _instruments() -> _Instruments:
    from opentelemetry import metrics, trace

    meter = metrics.get_meter("outlive")
    return _Instruments(
        trace.get_tracer("outlive"),
        meter.create_counter("outlive.runs.recovered", "{run}", "Runs taken from a dead owner"),
        meter.create_counter("outlive.effects.unknown", "{effect}", "Effects that became unknown"),
        meter.create_histogram("outlive.queue.age", "s", "How long a run was due before its claim"),
        meter.create_counter("outlive.runs.ended", "{run}", "Runs that ended"),
    )


@contextlib.contextmanager
def span(name: str, **attributes: str | int) -> Iterator[Any]:
    # An exception's message can quote arguments and results, so none is recorded.
    with _instruments().tracer.start_as_current_span(
        f"outlive.{name}",
        attributes={f"outlive.{key}": value for key, value in attributes.items()},
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        yield current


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
