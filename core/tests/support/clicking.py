"""The console as a browser without script uses it: by its links, and by its forms as they stand."""

import html
import re
from html.parser import HTMLParser

from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from outlive.console import ReadOnly, create_app

OWN_PAGE = {"sec-fetch-site": "same-origin"}


def signed_in(ledger, user="ann"):
    """To an application that has the console under /ops. The guest may only look."""

    async def who(request):
        name = request.cookies.get("user")
        return ReadOnly(name) if name == "guest" else name

    app = Starlette(routes=[Mount("/ops", create_app(ledger, who=who))])
    return TestClient(app, cookies={"user": user}, headers=OWN_PAGE)


def links(page):
    return [html.unescape(link) for link in re.findall(r'(?:href|action)="([^"]*)"', page.text)]


def words(page):
    """What a person reads in it."""
    main = page.text.partition("<main")[2].partition(">")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", main)).split())


def next_page(client, page):
    found = re.search(r'rel="next" href="([^"]*)"', page.text)
    return found and client.get(html.unescape(found[1]))


class _Forms(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found, self._fields, self._name = [], {}, None
        self.feed(page.text)

    def handle_starttag(self, tag, attrs):
        has = dict(attrs)
        if tag == "form":
            self._fields = {}
            self.found += [(has["action"], self._fields)] * (has.get("method") == "post")
        elif tag == "input" and "name" in has and has.get("type") != "checkbox":
            self._fields.setdefault(has["name"], []).append(has.get("value", ""))
        elif tag in ("textarea", "select"):
            self._name = has["name"]
        elif tag == "option" and ("selected" in has or self._name not in self._fields):
            self._fields[self._name] = [has.get("value")]

    def handle_data(self, data):
        if self.lasttag == "textarea" and self._name not in self._fields:
            self._fields[self._name] = [data.removeprefix("\n").replace("\n", "\r\n")]


def forms(page, action=""):
    """The address and the fields of each that posts to `action`."""
    return [form for form in _Forms(page).found if form[0].startswith(f"/ops/{action}")]


def submit(client, page, action, typed=None, **more):
    """`page` is a response, which may be old by now, or an address."""
    ((address, fields),) = forms(client.get(page) if isinstance(page, str) else page, f"{action}?")
    return client.post(address, data={**fields, **(typed or {}), **more})
