"""The credentials that an exception drags along: in its request's headers, and in URLs."""

import re
from typing import Any

_MASK = "***"
_PARAMETER = (
    r"(?:api[_-]?key|(?:access_|refresh_)?token|password|client_secret|sig|[\w-]{0,9}signature)="
)
_IN_TEXT = re.compile(
    r"(?i)(://[^/:@\s\"]*:)[^/?#\s\"]+(?=@)"
    rf"|([?&]{_PARAMETER})[^&#\s'\"\\]+"
    r"|(authorization['\"]?: ?['\"]?(?:bearer|basic) )[^\s'\"\\]+"
)
_NAME = r"(?:api[_-]?key|secret(?:[_-]?(?:access[_-]?)?key)?|password|token)"
_BY_NAME = re.compile(rf"(?i)({_NAME}['\"]? ?[=:] ?['\"])[^\s'\"]+|(password=)[^\s'\"]+")
_URL_PARTS = {
    ("['userinfo']", ".userinfo"): re.compile(r"(:).+"),
    ("['netloc']", "._netloc"): re.compile(r"(:).+(?=@)"),
    ("['query']", "._query"): re.compile(rf"(?i)^({_PARAMETER})[^&]+"),
}
_HEADERS = re.compile(r"(?i)header|hdrs")
_SECRET_HEADER = re.compile(r"(?i)authorization|cookie|api[-_]?key|secret|password|[-_]token$")
_SECRET_ATTRIBUTE = re.compile(
    r"(?i)(^|_)(cookies|password|secret|credentials?|auth|(api|secret)_?key"
    r"|(access|refresh|auth|bearer|api|session)_token)$"
)


def mask_text(text: str) -> str:
    return _IN_TEXT.sub(_masked, text)


def mask_traceback(text: str) -> str:
    """Its source lines and causes also name secrets. Nothing reads it, so it may mask more."""
    return _BY_NAME.sub(_masked, mask_text(text))


def is_secret(attribute: str) -> bool:
    return _SECRET_ATTRIBUTE.search(attribute) is not None


def mask(value: Any, path: str) -> Any:
    """`value`, found at `path`, without the credentials that it holds directly."""
    kind = type(value)
    if kind is bytes:
        return mask(value.decode("latin-1"), path).encode("latin-1")
    if kind is str:
        for ending, pattern in _URL_PARTS.items():
            if path.endswith(ending):
                value = pattern.sub(_masked, value)
        return mask_text(value)
    # Libraries keep a header as a dict's entry, or as a row that starts with its name.
    if kind is dict and _HEADERS.search(path):
        return {k: _blank(v, k) if _is_secret_header(k) else v for k, v in value.items()}
    if kind in (list, tuple) and value and _is_secret_header(value[0]) and _HEADERS.search(path):
        return _blank(value, value[0])
    return value


def _masked(match: re.Match[str]) -> str:
    return match[match.lastindex or 0] + _MASK


def _is_secret_header(name: object) -> bool:
    if type(name) is bytes:
        name = name.decode("latin-1")
    return issubclass(type(name), str) and _SECRET_HEADER.search(str(name)) is not None


def _blank(value: Any, name: Any) -> Any:
    """Text stays text, because a library reads every header to find one."""
    if type(value) in (list, tuple):
        return type(value)(_blank(item, name) for item in value)
    if value is None or (type(value) is type(name) and value.lower() == name.lower()):
        return value
    return _MASK.encode() if type(value) is bytes else _MASK
