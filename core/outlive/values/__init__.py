"""Python values as JSON: stored with their types, or compared without them."""

from outlive.values.classes import remember
from outlive.values.comparing import canonical, identical, plain
from outlive.values.storing import capture, dumps, loads, restore

__all__ = ["canonical", "capture", "dumps", "identical", "loads", "plain", "remember", "restore"]
