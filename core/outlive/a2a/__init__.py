"""A task store for the `a2a-sdk`. The SDK is imported on first use: the schema loads without it."""

from typing import TYPE_CHECKING, Any

from outlive.base.extras import needs_extra

if TYPE_CHECKING:
    from outlive.a2a.store import OutliveTaskStore

__all__ = ["OutliveTaskStore"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("a2a"):
        from outlive.a2a.store import OutliveTaskStore
    return OutliveTaskStore
