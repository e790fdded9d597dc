"""Python values as JSON: stored with their types, or compared without them."""

from outlive.values.classes import remember
from outlive.values.comparing import canonical, plain
from outlive.values.storing import dumps, loads

__all__ = ["canonical", "dumps", "loads", "plain", "remember"]
