"""The templates, in which whatever is printed stays text."""

from urllib.parse import quote

import jinja2
from markupsafe import Markup

from outlive.operating import roles, showing

_LONGEST = 20_000


def _as_text(value: object) -> object:
    """Applied to whatever a template prints, before it is escaped."""
    if isinstance(value, Markup):
        return value
    return "" if value is None else showing.visible(str(value))


def _clipped(text: str) -> str:
    """For what a page only tells of. An image in a message may be megabytes of text."""
    left = len(text) - _LONGEST
    return text if left <= 0 else f"{text[:_LONGEST]}\n… and {left:,} more characters"


templates = jinja2.Environment(
    loader=jinja2.PackageLoader("outlive.console"),
    autoescape=True,
    auto_reload=False,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
for _name in ("ago", "as_json", "brief", "in_full", "span", "stamp", "timing", "tone", "used"):
    templates.filters[_name] = getattr(showing, _name)
templates.filters.update(
    agent=roles.title,
    clipped=_clipped,
    more_than_a_call=lambda shown: not isinstance(shown, dict) or shown.keys() - {"tool", "args"},
    number="{:,}".format,
    # A browser changes the line ends of what it posts, and an id may have any.
    quoted=lambda text: quote(text, safe=""),
)
