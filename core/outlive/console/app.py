"""The console's routes, and the checks that stand before every one of them."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias
from urllib.parse import parse_qsl, urlsplit

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import ImmutableMultiDict
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from outlive.console import actions, bulk, pages
from outlive.console.visit import Page, Visit
from outlive.decisions import deciding
from outlive.errors import OutliveError, UsageError
from outlive.ledger import LedgerLike, as_ledger


@dataclass(frozen=True)
class ReadOnly:
    """What `who` returns for a person who may see everything and decide nothing."""

    name: str


Who: TypeAlias = Callable[[Request], str | ReadOnly | Awaitable[str | ReadOnly | None] | None]

_MAX_FORM = 2**20
_FILES = {"style.css": "text/css", "console.js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
        "img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # under no-referrer a browser hides a form's origin too
    "Cache-Control": "no-store",
}


def create_app(ledger: LedgerLike, *, who: Who) -> Starlette:
    """The console for `ledger`: of every tenant, or of one if the ledger is scoped.

    Mount it in FastAPI, Starlette or any ASGI router. Signing people in and checking the host name
    are your application's job.

    Args:
        who: Gets the Starlette request, on the event loop, and may be async. It returns the
            person's name, which is recorded with each decision; `ReadOnly(name)` to let them only
            look; or None to turn them away with a 403.
    """
    served = as_ledger(ledger)
    if not callable(who):
        raise UsageError("who= takes a function that names the person behind a request.")

    async def answer(request: Request, page: Page) -> Response:
        person = who(request)
        if inspect.isawaitable(person):
            person = await person
        name = person.name if isinstance(person, ReadOnly) else person
        if not isinstance(name, str) or not name:
            return PlainTextResponse("You may not use this console. Sign in first.", 403)
        may_decide, body = not isinstance(person, ReadOnly), bytearray()
        if request.method == "POST":
            if not _from_own_page(request):
                return PlainTextResponse("Only the console's own pages may post here.", 403)
            if not may_decide:
                return PlainTextResponse("Your access is read-only. Nothing was changed.", 403)
            async for chunk in request.stream():
                body += chunk
                if len(body) > _MAX_FORM:
                    return PlainTextResponse("The form is too large. Nothing was changed.", 413)
        fields = parse_qsl(body.decode(errors="replace"), keep_blank_values=True)
        # With the line ends that were typed, not those that a form sends.
        form = ImmutableMultiDict([(key, text.replace("\r\n", "\n")) for key, text in fields])
        return await run_in_threadpool(page, Visit(request, served, name, may_decide, form))

    def route(path: str, name: str, page: Page, method: str = "GET") -> Route:
        async def endpoint(request: Request) -> Response:
            response = await answer(request, page)
            response.headers.update(_HEADERS)
            return response

        return Route(f"/{path}", endpoint, methods=[method], name=f"outlive_{name}")

    # Ids go in the query: a run's id may hold slashes, or be "..".
    return Starlette(
        routes=[
            *(route(path, path or "inbox", _explaining(page)) for path, page in pages.ALL.items()),
            *(route(name, Path(name).stem, _file(name)) for name in _FILES),
            *(
                route(action.__name__, action.__name__, _explaining(action), "POST")
                for action in (*actions.ALL, *bulk.ALL)
            ),
        ]
    )


def _file(name: str) -> Page:
    return lambda _: Response(Path(__file__).with_name(name).read_bytes(), media_type=_FILES[name])


def _from_own_page(request: Request) -> bool:
    """Browsers set both headers themselves, and no page can change them."""
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    try:
        origin = urlsplit(request.headers.get("origin", "")).netloc
    except ValueError:
        return False
    return bool(origin) and origin == request.headers.get("host")


def _explaining(page: Page) -> Page:
    def explaining(visit: Visit) -> Response:
        try:
            visit.begin()
            with deciding.as_of(visit.seen):
                return page(visit)
        except OutliveError as error:
            visit.error = error
            return visit.render("error")

    return explaining
