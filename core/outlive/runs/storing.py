"""Values of a framework's that a run's record may be unable to hold."""

from collections.abc import Callable
from typing import Any

from outlive import values
from outlive.errors import UnstorableValue


def is_storable(value: object) -> bool:
    try:
        values.dumps(value)
    except UnstorableValue:
        return False
    return True


def storable(value: Any, otherwise: Callable[[Any], Any] = str) -> Any:
    """The value, or else the form in which the framework would show it to a model."""
    return value if is_storable(value) else otherwise(value)
