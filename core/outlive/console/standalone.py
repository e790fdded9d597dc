"""The console without an application around it: on loopback, for whoever holds the token."""

import contextlib
import re
import secrets
import socket
from collections.abc import Callable

import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from outlive.console.app import create_app
from outlive.errors import ConfigurationError
from outlive.ledger import Ledger

# Any port, so that a tunnel works. Another name may be a stranger's that resolves to here.
_LOOPBACK = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::(\d{1,5}))?", re.IGNORECASE)


class TokenGate:
    """Trades the link's token for a cookie, and lets in only requests that bring it."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        instead = self._stop(Request(scope)) if scope["type"] == "http" else None
        await (instead or self._app)(scope, receive, send)

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(errors="replace"), self._token.encode())

    def _stop(self, request: Request) -> Response | None:
        host = _LOOPBACK.fullmatch(request.headers.get("host", ""))
        if host is None:
            return PlainTextResponse("Open the console as 127.0.0.1 or localhost.", 400)
        cookie = f"outlive_{host[1] or 80}"  # browsers do not keep cookies apart by port
        if self._is_token(request.query_params.get("token")):
            response = RedirectResponse("/", 303, {"Cache-Control": "no-store"})
            response.set_cookie(cookie, self._token, httponly=True, samesite="lax")
            return response
        if self._is_token(request.cookies.get(cookie)):
            return None
        return PlainTextResponse("Open the link that `outlive console` printed.", 403)


def serve(ledger: Ledger, *, port: int, by: str, ready: Callable[[str], None]) -> None:
    """Serve until interrupted. `ready` gets the link once connections are accepted."""
    token = secrets.token_urlsafe(32)
    app = TokenGate(create_app(ledger, who=lambda _: by), token)
    # The access log would hold the token.
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, lifespan="off", ws="none", proxy_headers=False
    )
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise ConfigurationError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
        ) from None
    with listener, contextlib.suppress(KeyboardInterrupt):
        ready(f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}")
        uvicorn.Server(config).run([listener])
