"""One request by someone who was let in: its tenant, its links and its page."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from urllib.parse import parse_qsl, quote, urlencode

from starlette.datastructures import ImmutableMultiDict
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from outlive.base import flow
from outlive.console import confirmations
from outlive.console.templating import templates
from outlive.errors import DatabaseError, InvalidInput, NotFound, OutliveError, UsageError
from outlive.ledger import Ledger
from outlive.operating import tallies

Page: TypeAlias = Callable[["Visit"], Response]

PAGE = 50
_NOT_OF_THE_PAGE = ("tenant", "done", "of", "page")


@dataclass
class Visit:
    request: Request
    served: Ledger
    """All that this console may see."""
    who: str
    may_decide: bool
    form: ImmutableMultiDict[str, str]
    error: OutliveError | None = None
    """Why the post was refused, or the page cannot be shown."""
    drawn_at: float = field(default=0, init=False)
    is_refilled: bool = field(default=False, init=False)
    """The page has the refused form again."""

    def begin(self) -> None:
        """Before anything is read, so that the page shows every decision made up to this time."""
        self.drawn_at = flow.run(self.ledger._store.read(lambda tx: tx.now, single=True))

    @property
    def seen(self) -> float:
        """When the page that posts was drawn. Without that, only a repeat is known to be stale."""
        try:
            return float(self.asked("seen") or math.inf)
        except ValueError:
            raise UsageError("The form does not say when its page was drawn.") from None

    def asked(self, name: str) -> str | None:
        """A parameter of the query; None if it was left blank."""
        return self.request.query_params.get(name) or None

    @property
    def id(self) -> str:
        return self.asked("id") or ""

    def number(self, name: str) -> int | None:
        if (text := self.asked(name)) is not None and not (text.isdecimal() and len(text) < 10):
            raise UsageError(f"{name} must be a whole number.")
        return None if text is None else int(text)

    def typed(self, name: str) -> str | None:
        """None if it was left blank."""
        return self.form.get(name, "").strip() or None

    def refused(self, action: str) -> Mapping[str, str]:
        """What was typed, for the form whose post has just been refused."""
        if self.posted != action:
            return {}
        self.is_refilled = True
        return self.form

    @property
    def posted(self) -> str | None:
        """The name of the action, if this is a post."""
        return self._path if self.request.method == "POST" else None

    @property
    def _path(self) -> str:
        return str(self.request.scope["path"]).rpartition("/")[2]

    @property
    def faults(self) -> dict[str, str]:
        return self.error.fields if isinstance(self.error, InvalidInput) else {}

    @property
    def only_tenant(self) -> str | None:
        return self.served._store.own_tenant

    @property
    def tenant(self) -> str:
        return self.only_tenant or self.asked("tenant") or "default"

    @property
    def ledger(self) -> Ledger:
        if self.asked("tenant") not in (None, self.tenant):
            raise NotFound(f"This console shows only tenant {self.tenant!r}.")
        return self.served.scoped(self.tenant)

    def link(self, page: str = "", /, **query: object) -> str:
        query = {"tenant": self.tenant, **query}
        if query["tenant"] == (self.only_tenant or "default"):
            del query["tenant"]
        root = quote(self.request.scope.get("root_path", "").rstrip("/"))
        return f"{root}/{_address(page, query)}"

    @property
    def _query(self) -> dict[str, str]:
        given = self.request.query_params.items()
        return {name: value for name, value in given if value and name not in _NOT_OF_THE_PAGE}

    def here(self, **changes: object) -> str:
        """This page with other filters, from its start unless they say where."""
        return self.link(self._path, **{**self._query, "after": None, **changes})

    def post(self, action: str, /, **query: object) -> str:
        """A form's address. It says what was seen, and which page to return to."""
        back = self.asked("back") if self.posted else _address(self._path, self._query)
        return self.link(action, **{"seen": self.drawn_at, "back": back or None, **query})

    def back(self, page: str = "", /, said: Mapping[str, str] = {}, **query: object) -> str:
        """The page that posted, or else this one."""
        if back := self.asked("back"):
            page, _, given = back.partition("?")
            page, query = quote(page, safe=""), dict(parse_qsl(given))
        elif run_id := self.asked("run"):
            page, query = "run", {"id": run_id}
        return self.link(page, **{**query, **said})

    def done(self, kind: str, subject: str, page: str = "", /, **query: Any) -> Response:
        """Go `back`, where a banner will say what became of the subject."""
        return RedirectResponse(self.back(page, {"done": kind, "of": subject}, **query), 303)

    def render(self, page: str, /, **context: Any) -> Response:
        frame: dict[str, Any] = {"waiting": {}, "tenants": [], "banner": None}
        # The page of an error is shown whatever else cannot be read.
        with contextlib.suppress(*([OutliveError] if self.error else [])):
            if not isinstance(self.error, DatabaseError):
                frame["waiting"] = tallies.count_inbox(self.ledger)
                frame["tenants"] = [] if self.only_tenant else tallies.tenants(self.served)
        if not self.error and (kind := self.asked("done")) and (of := self.asked("of")):
            with contextlib.suppress(NotFound, UsageError):
                frame["banner"] = confirmations.banner(self.ledger, self.who, kind, of)
        template = templates.get_template(f"{page}.html")
        text = template.render(visit=self, link=self.link, page=page, **frame, **context)
        return HTMLResponse(text, self.status)

    @property
    def status(self) -> int:
        if self.error is None:
            return 200
        statuses = ((NotFound, 404), (UsageError, 400), (DatabaseError, 503))
        otherwise = 409 if self.posted else 500
        return next((code for kind, code in statuses if isinstance(self.error, kind)), otherwise)


def _address(page: str, query: dict[str, Any]) -> str:
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return f"{page}?{given}" if given else page
