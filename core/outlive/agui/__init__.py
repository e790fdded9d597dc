"""An AG-UI endpoint for a durable agent or job, as an ASGI app."""

from outlive.base.extras import needs_extra

with needs_extra("agui"):
    from outlive.agui.app import create_app

__all__ = ["create_app"]
