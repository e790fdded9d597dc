"""What the guard needs to know about this framework."""

from outlive.adapter import FrameworkHooks

HOOKS = FrameworkHooks()
