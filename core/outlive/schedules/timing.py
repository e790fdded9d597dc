"""When a schedule's next occurrence is."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from outlive.base.names import check_name
from outlive.db.records import instant, seconds
from outlive.errors import UnreadableValue, UsageError

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_SHORTEST = 1e-6  # runs are named after their times, to the microsecond


class Rule(NamedTuple):
    cron: str | None
    timezone: str | None
    every: float | None
    at: float | None

    @classmethod
    def of(
        cls,
        cron: str | None,
        timezone: str | None,
        every: timedelta | float | None,
        at: datetime | None,
    ) -> Self:
        if [cron, every, at].count(None) != 2:
            raise UsageError("A schedule takes exactly one of cron=, every= and at=.")
        if cron is None and timezone is not None:
            raise UsageError("timezone= goes with cron=.")
        if at is not None:
            return cls(None, None, None, instant(at, "at="))
        if every is not None:
            if seconds(every, "every") < _SHORTEST:
                raise UsageError("every= must be longer than zero: a microsecond at least.")
            return cls(None, None, seconds(every, "every"), None)
        text = " ".join(check_name(cron, "cron").split())
        rule = cls(_SHORTHANDS.get(text, text), str(timezone or "UTC"), None, None)
        try:
            ZoneInfo(str(rule.timezone))
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise UsageError(
                f"{timezone!r} is no time zone. Name one like 'Europe/Berlin'."
            ) from None
        try:
            next(rule._times(0), None)
        except (CronSimError, ValueError) as error:
            raise UsageError(f"The cron expression {cron!r} is invalid: {error}.") from None
        return rule

    def first(self, now: float) -> float | None:
        return self.at if self.at is not None else self.after(now, now)

    def after(self, occurrence: float, now: float) -> float | None:
        """The occurrence that follows one. All that were missed up to `now` count as that one.

        Raises `UnreadableValue` for a stored rule that this process cannot follow.
        """
        now = max(now, occurrence)
        try:
            if self.every is not None:
                return _next_multiple(occurrence, self.every, now)
            if self.cron is None and self.at is not None:
                return None
            # When clocks go back, a wall time that follows `now` can still lie before it.
            return next((time for time in self._times(now) if time > now), None)
        except (CronSimError, ZoneInfoNotFoundError, ValueError, TypeError, OSError) as error:
            raise UnreadableValue(
                f"The schedule's stored rule cannot be followed ({error}). Declare it again."
            ) from error

    def _times(self, now: float) -> Iterator[float]:
        """From a minute before `now`.

        CronSim allows for a clock change only with five fields, so the seconds are added here.
        """
        cron, zone = self.cron or "", ZoneInfo(self.timezone or "UTC")
        within = sorted(CronSim(cron, datetime.now(UTC)).seconds) if len(cron.split()) > 5 else [0]
        for minute in CronSim(" ".join(cron.split()[-5:]), datetime.fromtimestamp(now - 60, zone)):
            yield from (minute.timestamp() + second for second in within)


def _next_multiple(start: float, every: float, now: float) -> float:
    if not 0 < every < math.inf:
        raise ValueError(f"every={every}")
    every = max(every, _SHORTEST)
    following = start + every * ((now - start) // every + 1)
    # From a start that lies far enough back, a float has no digits left for the step.
    return following if now < following <= now + 2 * every else now + every
