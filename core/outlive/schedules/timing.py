"""When a schedule's next occurrence is."""

from datetime import datetime, timedelta
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from outlive.base.names import check_name
from outlive.db.records import seconds
from outlive.errors import UsageError

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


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
            if not isinstance(at, datetime) or at.tzinfo is None:
                raise UsageError("at= must be a datetime with a time zone.")
            return cls(None, None, None, at.timestamp())
        if every is not None:
            if seconds(every, "every") == 0:
                raise UsageError("every= must be longer than zero.")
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
            rule.first(0)
        except CronSimError as error:
            raise UsageError(f"The cron expression {cron!r} is invalid: {error}.") from None
        return rule

    def first(self, now: float) -> float | None:
        return self.at if self.at is not None else self.after(now, now)

    def after(self, occurrence: float, now: float) -> float | None:
        """The occurrence that follows one. All that were missed up to `now` count as that one."""
        now = max(now, occurrence)
        if self.every is not None:
            return occurrence + self.every * ((now - occurrence) // self.every + 1)
        if self.cron is None:
            return None
        # When clocks go back, a wall time that follows `now` can still lie before it.
        times = CronSim(self.cron, datetime.fromtimestamp(now, ZoneInfo(self.timezone or "UTC")))
        return next((time.timestamp() for time in times if time.timestamp() > now), None)
