"""Whether a run that raised is tried again, and which of its recorded errors are tried with it."""

from collections.abc import Callable
from dataclasses import dataclass

from outlive.kernel.attempt import Attempt
from outlive.runs import failures, journal
from outlive.runs.model import ReplayDiverged
from outlive.values.exceptions import own

NOT_RETRIED = (
    "`retries=` does not try this again, because a signal, an answer or the like was sent while "
    "the error was handled, and may have had the work done another way. If it has not, use "
    "`runs.retry`."
)


@dataclass(frozen=True)
class Retries:
    limit: int = 0
    backoff: float = 1
    on: tuple[type[BaseException], ...] = (Exception,)
    stops: Callable[[BaseException], bool] = lambda _: False
    """Whether the framework stops a run on purpose with this: a guardrail, a limit."""

    def is_final(self, error: BaseException) -> bool:
        return any(map(self.stops, _behind(error, contexts=False)))

    def allow(self, error: BaseException, failed: int) -> bool:
        wanted = any(isinstance(cause, self.on) for cause in _behind(error, contexts=False))
        return failed <= self.limit and wanted and not self.is_final(error)


def _behind(error: BaseException, *, contexts: bool) -> list[BaseException]:
    """The error and those that it wraps: frameworks raise their own from a tool's."""
    found: dict[int, BaseException] = {}
    left: list[BaseException | None] = [error]
    while left:
        if (one := left.pop()) is not None and id(one) not in found:
            found[id(one)] = one
            left += [own(one, "__cause__"), own(one, "__context__") if contexts else None]
            left += one.exceptions if isinstance(one, BaseExceptionGroup) else ()
    return list(found.values())


def was_signalled(attempt: Attempt, failure: Exception) -> bool:
    """Whether a retry would try again what a signal has told of, or has had done another way."""
    if not (signalled := set(map(id, attempt.signalled_errors))):
        return False
    again = [failure, *(attempt.raised[key][0] for key in errors_to_retry(attempt, failure))]
    return any(id(one) in signalled for error in again for one in _behind(error, contexts=True))


def errors_to_retry(attempt: Attempt, failure: BaseException) -> dict[str, str]:
    """By key, the recorded errors that failed the run, or may have. Those that it got past stand.

    Even these are tried again only if nothing rests on them, which the next replay finds out.
    """
    raised, chain = dict(attempt.raised), set(map(id, _behind(failure, contexts=True)))
    fatal = {key: spot.asked for key, (error, spot, _) in raised.items() if id(error) in chain}
    marks = attempt.trail.marks
    acts = (mark.first for mark in tuple(marks.values()) if mark.pins or mark.once)
    acted = max(acts, default=(0, 0))
    # Siblings that failed beside it would otherwise fail one retry each. And an error of the
    # code's own may stand for any of those that it has not acted on.
    since = min(fatal.values(), default=(0, 0))
    itself = set(map(id, _behind(failure, contexts=False)))
    return {
        key: journal.FATAL if id(error) in itself else journal.DOUBTFUL
        for key, (error, _, seen) in raised.items()
        if key in fatal or (seen > since and (key not in marks or marks[key].trace.order > acted))
    }


def short_of_its_record(attempt: Attempt, failure: Exception) -> ReplayDiverged | None:
    """A caller would conclude from this error that what comes after it has not been sent."""
    chain, trail = set(map(id, _behind(failure, contexts=False))), attempt.trail
    if any(id(error) in chain for error, _, _ in tuple(attempt.raised.values())):
        return None  # it is on record, so it has come before
    for mark in tuple(trail.marks.values()):
        has_not_begun = mark.trace.sequential and not trail.has_entered(mark.trace.path[0])
        is_unmet = mark.owed or has_not_begun or trail.is_untouched
        if is_unmet and mark.binds and (mark.sent or mark.once):
            why = f"{failures.describe(failure):.200}"
            error = attempt.divergence(f"it failed before it came to {mark.label} again ({why})")
            error.__cause__ = failure
            return error
    return None


def dead_end(attempt: Attempt, failure: Exception) -> ReplayDiverged | None:
    """If an error that may not be tried again has failed the run, every retry would end alike."""
    chain = set(map(id, _behind(failure, contexts=False)))
    for key, mark in attempt.halts.standing.items():
        if key in attempt.raised and id(attempt.raised[key][0]) in chain:
            return attempt.divergence(
                f"it comes to {mark.label} only, if at all, by the error that fails it "
                f"({failures.describe(failure):.200})"
            )
    return None
