"""The console's routes, and the checks that stand before every one of them."""

import inspect
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeAlias
from urllib.parse import parse_qsl, urlsplit

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from outlive.console import actions, pages
from outlive.console.visit import Visit
from outlive.errors import DatabaseError, NotFound, OutliveError, UsageError
from outlive.ledger import LedgerLike, as_ledger

Who: TypeAlias = Callable[[Request], str | Awaitable[str | None] | None]

_MAX_FORM = 2**20
_STYLE = Path(__file__).with_name("style.css")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; "
        "frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # under no-referrer a browser hides a form's origin too
    "Cache-Control": "no-store",
}


def create_app(ledger: LedgerLike, *, who: Who) -> Starlette:
    """The console for `ledger`: of every tenant, or of one if the ledger is scoped.

    Args:
        who: Gives the name of the person behind a request, which is recorded with each decision,
            or None to turn them away. It may be async.
    """
    served = as_ledger(ledger)
    if not callable(who):
        raise UsageError("who= takes a function that names the person behind a request.")

    async def answer(request: Request, page: Callable[[Visit], Response]) -> Response:
        name = who(request)
        if inspect.isawaitable(name):
            name = await name
        if not isinstance(name, str) or not name:
            return PlainTextResponse("You may not use this console. Sign in first.", 403)
        form: dict[str, str] = {}
        if request.method == "POST":
            if not _from_own_page(request):
                return PlainTextResponse("Only the console's own pages may post here.", 403)
            body = b""
            async for chunk in request.stream():
                if len(body := body + chunk) > _MAX_FORM:
                    return PlainTextResponse("The form is too large. Nothing was changed.", 413)
            form = dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
        return await run_in_threadpool(_explaining, page, Visit(request, served, name, form))

    def route(path: str, page: Callable[[Visit], Response], method: str = "GET") -> Route:
        async def endpoint(request: Request) -> Response:
            response = await answer(request, page)
            response.headers.update(_HEADERS)
            return response

        return Route(path, endpoint, methods=[method], name=f"outlive_{page.__name__}")

    def style(_: Visit) -> Response:
        return Response(_STYLE.read_bytes(), media_type="text/css")

    # Ids go in the query: a run's id may hold slashes, or be "..".
    return Starlette(
        routes=[
            route("/", pages.inbox),
            route("/runs", pages.runs),
            route("/run", pages.run),
            route("/schedules", pages.schedules),
            route("/memory", pages.memory),
            route("/style.css", style),
            *(route(f"/{action.__name__}", action, "POST") for action in actions.ALL),
        ]
    )


def _from_own_page(request: Request) -> bool:
    """Browsers set both headers themselves, and no page can change them."""
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    try:
        origin = urlsplit(request.headers.get("origin", "")).netloc
    except ValueError:
        return False
    return bool(origin) and origin == request.headers.get("host")


def _explaining(page: Callable[[Visit], Response], visit: Visit) -> Response:
    try:
        return page(visit)
    except OutliveError as error:
        statuses = ((NotFound, 404), (UsageError, 400), (DatabaseError, 503))
        otherwise = 409 if visit.request.method == "POST" else 500
        status = next((code for kind, code in statuses if isinstance(error, kind)), otherwise)
        return visit.render("error", status=status, error=str(error))
