"""Errors that no callback has answered. What those sent was an alert, and no fallback."""

from dataclasses import dataclass, field

from outlive import StepKind
from outlive.adapter import Entry, Place
from outlive_adk.notes import Notes


@dataclass
class Report:
    """The callbacks that have been told of one error."""

    error: Exception
    key: str | None
    """Of the error's record."""
    name: str
    places: list[Place] = field(default_factory=list)
    declined: int = 0
    """How many of them have finished without an answer."""


class Alerts:
    def __init__(self, notes: Notes) -> None:
        self._notes, self._attempt = notes, notes.replay.attempt
        self._reports: dict[Place, Report] = {}

    def told(self, around: Place, place: Place, news: Report) -> Report:
        """A callback starts at `place`, which is one of those in `around`."""
        report = self._reports.get(around)
        if report is None or report.error is not news.error:
            report = self._reports[around] = news
        report.places.append(place)
        return report

    def occasion(self, key: str) -> str:
        """Tells apart the errors that one key has had."""
        return str(self._notes.get(self._note(key)) or self._attempt.trail.marks[key].trace.order)

    def _note(self, key: str) -> str:
        return f"unanswered {key} {self._attempt.trail.marks[key].trace.order}"

    async def raised_in(self, place: Place) -> None:
        """A reply, an agent or a node has failed, and no code outside it has seen that yet."""
        for around in [one for one in self._reports if place in (one, one.outer)]:
            report = self._reports.pop(around)
            if report.declined == len(report.places) and not self._attempt.halted:
                await self._leave_behind(report)

    async def _leave_behind(self, report: Report) -> None:
        attempt, trail, key = self._attempt, self._attempt.trail, report.key
        marks = [mark for place in report.places for mark in trail.under(place.id)]
        if not marks:
            return
        last = max(mark.trace.order for mark in marks)
        if key is None or key not in attempt.raised:
            await self._notes.leave_behind(f"unanswered {last}", report.places)
            return
        trail.excuse(marks)
        if last < trail.marks[key].trace.order or self._note(key) in self._notes:
            return
        # Only what comes after an error can rest on it, so it is recorded again, after the alerts.
        occasion = self.occasion(key)
        error, spot, _ = attempt.raised[key]
        assert isinstance(error, Exception)
        entry = Entry(attempt, spot, StepKind.ERROR, report.name)
        entry.replaces = True
        await entry.keep_error.aio(error)
        await self._notes.keep(self._note(key), report.name, occasion)
