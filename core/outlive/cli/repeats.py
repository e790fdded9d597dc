"""Telling an operator who has already done what they ask."""

import contextlib
import math
from collections.abc import Iterator

from outlive.cli import output
from outlive.decisions.deciding import as_of
from outlive.decisions.model import AlreadyDecided


def refused() -> contextlib.AbstractContextManager[None]:
    """A command has no page that could be out of date, so only a repeat is `AlreadyDecided`."""
    return as_of(math.inf)


@contextlib.contextmanager
def told() -> Iterator[None]:
    """For a repeat that is no failure, because things are as was asked."""
    try:
        with refused():
            yield
    except AlreadyDecided as repeat:
        output.say(str(repeat), err=True)
