"""Handing over a result that came with a verdict, in the type that the function declares."""

import functools
from types import NoneType
from typing import Any

from outlive import values
from outlive.base.flow import Flow
from outlive.db import Row, Store
from outlive.effects import return_types, states
from outlive.effects.annotations import parts_of
from outlive.effects.errors import ResultUnavailable
from outlive.effects.return_types import Returns
from outlive.kernel import frameworks
from outlive.kernel.attempt import Attempt
from outlive.runs import failures


def returns_of(annotation: Any, *, for_model: bool, as_data: bool = False) -> Returns | None:
    try:
        return _returns(annotation, for_model, as_data)
    except TypeError:  # it cannot be hashed
        return _returns.__wrapped__(annotation, for_model, as_data)


@functools.lru_cache(maxsize=1024)
def _returns(annotation: Any, for_model: bool, as_data: bool) -> Returns | None:
    # Nobody can enter a framework's own message or command, and it takes text in their place.
    if annotation is Any or any(map(frameworks.owns, parts_of(annotation))):
        return None
    returns = Returns(NoneType if annotation is None else annotation, for_model, as_data)
    return returns if returns.schema is not None else None


def stored_returns(store: Store, row: Row) -> Returns | None:
    expected = return_types.expected_of(store, row)
    if expected is None or expected.annotation is None:
        return None
    return returns_of(values.restore(values.loads(expected.annotation.encode())), for_model=False)


def typed(
    store: Store, attempt: Attempt | None, row: Row, stored: dict[str, Any], returns: Returns | None
) -> Flow[Any]:
    """The value of a completed effect's `stored` result."""
    value = stored["value"]
    if attempt is not None and stored.get(states.SOURCE) == states.CORRECTED:
        attempt.trail.record.distrust_untraced(since=row.updated_at)
    if returns is None:
        return value
    if states.SOURCE not in stored and (
        returns.is_plain
        or not states.may_have_verdict(row)
        or not (yield from store.read(lambda tx: states.with_verdicts(tx, [row])))
    ):
        return value
    try:
        return returns.convert(value)
    except Exception as error:
        # Programs that never read such a result have always been given it as it is.
        if returns.is_plain or row.expected is None:
            return value
        unfit = ResultUnavailable(
            f"{row.name} was done and must not be repeated, but the result that it was given is "
            f"not what it returns. Correct that (effect {row.key.hex()}), and then retry. "
            f"{failures.describe(error)}",
            states.view(store, row),
        )
        if attempt is not None:  # a handler could take it for a failure, and pay another way
            attempt.stop(unfit)
        raise unfit from error
