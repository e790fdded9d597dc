"""How things are going, as small charts."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from starlette.responses import Response

from outlive.console.visit import Visit
from outlive.errors import UsageError
from outlive.operating.overview import live_workers
from outlive.operating.showing import span, stamp
from outlive.operating.trends import QUEUE_AGES, trends

_SPANS = {
    "hour": (timedelta(hours=1), 30),
    "day": (timedelta(days=1), 24),
    "week": (timedelta(days=7), 28),
    "month": (timedelta(days=30), 30),
}
_OUTCOMES = ("completed", "failed", "cancelled", "open")


class Slice(NamedTuple):
    """Of a stacked bar, in a chart that is 100 high."""

    series: str
    column: int
    top: float
    height: float


class Chart(NamedTuple):
    labels: Sequence[str]
    series: Mapping[str, Sequence[int]]

    @property
    def most(self) -> int:
        return max(map(sum, zip(*self.series.values(), strict=True)))

    @property
    def slices(self) -> list[Slice]:
        found, most = [], self.most
        for column in range(len(self.labels)):
            top = 100.0
            for name, numbers in self.series.items():
                if numbers[column]:
                    # One failure among thousands must still be seen.
                    height = max(numbers[column] / most * 94, 1.5)
                    top -= height
                    found.append(Slice(name, column, round(top, 2), round(height, 2)))
        return found


def overview(visit: Visit) -> Response:
    if (name := visit.asked("last") or "day") not in _SPANS:
        raise UsageError(f"last must be one of {', '.join(_SPANS)}.")
    found = trends(visit.ledger, span=_SPANS[name][0], buckets=_SPANS[name][1])

    def over_time(*fields: str) -> Chart:
        series = {field: [getattr(one, field) for one in found.buckets] for field in fields}
        return Chart([stamp(one.start) for one in found.buckets], series)

    ages = [span(timedelta(seconds=age)) for age in QUEUE_AGES]
    return visit.render(
        "overview",
        last=name,
        spans=_SPANS,
        trends=found,
        outcomes=over_time(*_OUTCOMES),
        tokens=over_time("tokens"),
        queue=Chart([*(f"<{age}" for age in ages), "older"], {"queued": found.queue}),
        workers=live_workers(visit.ledger),
    )
