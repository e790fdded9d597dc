"""The web console, as an ASGI app to mount behind a login. `outlive console` serves it alone."""

from outlive.base.extras import needs_extra

with needs_extra("console"):
    from outlive.console.app import ReadOnly, create_app

__all__ = ["ReadOnly", "create_app"]
