"""One request by someone who was let in: its tenant, its links and its page."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from outlive.errors import NotFound
from outlive.ledger import Ledger
from outlive.operating import roles, showing, timeline


def _as_text(value: object) -> object:
    """Applied to whatever a template prints, before it is escaped."""
    if isinstance(value, Markup):
        return value
    return "" if value is None else showing.visible(str(value))


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("outlive.console"),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
for _name in ("ago", "as_json", "brief", "in_full", "span", "stamp", "timing", "tone", "used"):
    _templates.filters[_name] = getattr(showing, _name)
_templates.filters.update(agent=roles.title, folded=timeline.folded)


@dataclass(frozen=True)
class Visit:
    request: Request
    served: Ledger
    """All that this console may see."""
    who: str
    form: dict[str, str]

    def asked(self, name: str) -> str | None:
        """A parameter of the query; None if it was left blank."""
        return self.request.query_params.get(name) or None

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

    def link(self, page: str = "", **query: str | None) -> str:
        query = {"tenant": self.tenant, **query}
        if query["tenant"] == (self.only_tenant or "default"):
            del query["tenant"]
        given = urlencode({name: value for name, value in query.items() if value is not None})
        root = quote(self.request.scope.get("root_path", "").rstrip("/"))
        return f"{root}/{page}?{given}" if given else f"{root}/{page}"

    def render(self, page: str, *, status: int = 200, **context: Any) -> Response:
        template = _templates.get_template(f"{page}.html")
        return HTMLResponse(
            template.render(visit=self, link=self.link, page=page, **context), status
        )
