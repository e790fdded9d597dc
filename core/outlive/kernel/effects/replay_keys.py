"""Finding the key of an effect or a child, though each replay makes its defaults anew."""

import dataclasses
from collections.abc import Callable

from outlive.kernel.attempt import Attempt
from outlive.kernel.marks import label_of
from outlive.kernel.places import Place
from outlive.kernel.trail import Spot
from outlive.runs.model import StepKind


def spot_despite_defaults(
    attempt: Attempt,
    place: Place,
    name: str,
    exact: bytes,
    loose: bytes | None,
    next_key: Callable[[], str],
    label: str | None = None,
) -> Spot:
    """The key that was recorded for the `exact` request, or else for the `loose` one, or a new one.

    `loose` leaves out what looks fresh. It is None if nothing can be.
    """
    trail, label = attempt.trail, label or label_of(StepKind.EFFECT, name)

    def find(request: bytes, hint: str | None = None) -> Spot:
        def fits(key: str) -> bool:
            return attempt.is_free_for(key, ["effect", name])

        return trail.find(place, label, request, next_key, hint=hint, fits=fits)

    if loose is None or any(c.request == exact for c in trail.record.untraced_calls.values()):
        return find(exact)
    hint = exact.hex()[:16]
    for mark in trail.hinted(place, hint):
        trace = mark.trace
        if trace.hint == hint:
            if f"lent {trace.key}" in place.taken:
                # So the value was not fresh, and under another key this would be sent again.
                attempt.diverged(f"another call of {name} was taken for this one")
            if trace.key not in place.taken:
                place.taken.add(trace.key)
                spot = trail.at(place, trace.key, label)
                return dataclasses.replace(spot, request=trace.request, hint=hint)
    spot = find(loose, hint)
    if (other := trail.marks.get(spot.key)) is not None and other.sent:
        place.taken.add(f"lent {spot.key}")
    return spot
