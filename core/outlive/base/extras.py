"""Telling a user how to install what an optional part needs."""

import contextlib
import json
import shlex
from collections.abc import Iterator
from importlib import metadata
from urllib.parse import unquote, urlsplit

from outlive.errors import ConfigurationError


class MissingExtra(ConfigurationError, ImportError):
    """A part of Outlive was used without its packages. The message says what to install."""


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the import of a module that needs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "outlive").partition(".")[0] == "outlive":
            raise
        raise MissingExtra(
            f"This needs Outlive's `{extra}` extra ({error}). Install it: {install_command(extra)}"
        ) from None


def install_command(extra: str) -> str:
    """Outlive is not on PyPI, so this names the place that it was installed from."""
    try:
        origin = json.loads(metadata.distribution("outlive").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    url = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        source = f"outlive[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif url.startswith("file:"):
        source = f"{unquote(urlsplit(url).path)}[{extra}]"
    else:
        return f"pip install '.[{extra}]', in a clone of Outlive"
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    return f"pip install {editable}{shlex.quote(source)}"
