"""What code sends at a moment that an undisturbed run has once or never, such as a pause.

LangGraph tells its callbacks of a graph's start each time that it goes on. They see other
arguments then, so they cannot be held to a path. But what they send anew would be a repeat.
"""

import sys
from typing import Any

from outlive.base.flow import Flow
from outlive.errors import UsageError
from outlive.kernel.attempt import Attempt
from outlive.kernel.halts import inside_effect
from outlive.runs.model import Halt, StepKind


def answers_a_halt(attempt: Attempt) -> bool:
    """Whether this code, such as a `finally` or an error callback, takes a pause for an ending."""
    error, place = sys.exception(), attempt.locate()
    if not attempt.halted or (inside_effect.get() and not isinstance(error, Halt)):
        return False  # an effect's body is left to finish
    # A task group wraps a halt in a group, and cancels the other tasks for it.
    if place is None or (error is not None and not isinstance(error, Exception)):
        return True
    # `gather` can hand it over as a value. The tasks beside it go on, as they may bring its answer.
    return place.halted and (attempt.halts.was_swallowed or place._is_its_own_code)


def check_it_is_no_repeat(attempt: Attempt, label: str, key: str) -> Flow[None]:
    """For a send from outside any place, which is about to be recorded under `key`."""
    if attempt.occasion is None:
        return
    position = attempt.occasion.key("occasion", label)
    if attempt.has_record(key):
        return
    earlier = attempt.recorded(position)
    if earlier is not None and attempt.has_record(earlier.value):
        raise UsageError(
            f"Outlive has not sent {label}: this callback runs again when its run is continued, "
            "and has sent another one here before. Send it from a node, or leave out what varies."
        )
    about: dict[str, Any] = {
        "kind": StepKind.NOTE,
        "name": "callback",
        "replaces": earlier is not None,
    }
    yield from attempt.record.flow(position, key, **about)
