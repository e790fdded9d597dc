"""The ids that users choose, and the digests by which rows are found."""

import hashlib
import json
import secrets
from collections.abc import Callable, Iterable, Mapping
from json.encoder import encode_basestring_ascii as _quoted

from outlive.errors import UsageError

MAX_NAME = 1024
MAX_TENANT = 128  # tenants stand in indexes as they are, and PostgreSQL bounds an index entry


def check_name(value: object, what: str, *, limit: int = MAX_NAME, empty: bool = False) -> str:
    """Return `value` if both databases can hold it as text; otherwise say what is wrong."""
    if not isinstance(value, str):
        raise UsageError(f"{what} must be a string, not {type(value).__name__}.")
    if not value and not empty:
        raise UsageError(f"{what} must not be empty.")
    if len(value) > limit:
        raise UsageError(f"{what} has {len(value)} characters; the limit is {limit}.")
    if printable(value) != value:
        raise UsageError(f"{what} must not contain NUL or a lone surrogate: {value[:80]!r}.")
    return value


def check_optional_name(value: object, what: str) -> str | None:
    return None if value is None else check_name(value, what)


def check_keywords(given: Mapping[str, object], allowed: type) -> None:
    if unknown := sorted(given.keys() - allowed.__annotations__.keys()):
        raise TypeError(
            f"Unexpected keyword argument {unknown[0]!r}. These are taken: "
            f"{', '.join(allowed.__annotations__)}."
        )


def printable(text: str) -> str:
    """`text` with what a text column refuses spelled out. For labels, never for data."""
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\x00")


def digest(*parts: str | int | None) -> bytes:
    """A fixed-size key for `parts`. Stored rows are found by it, so it must never change."""
    # As `json.dumps(parts)` has it, without making an encoder.
    text = ", ".join([_quoted(one) if type(one) is str else json.dumps(one) for one in parts])
    return hashlib.blake2b(f"[{text}]".encode(), digest_size=20).digest()


def digests(kind: str, tenants: Iterable[str]) -> Callable[[str], list[bytes]]:
    """Gives `digest(kind, tenant, name)` for each of many tenants, several times as fast."""
    heads = [json.dumps([kind, tenant]).removesuffix("]").encode() for tenant in tenants]

    def of(name: str) -> list[bytes]:
        tail = f", {json.dumps(name)}]".encode()
        return [hashlib.blake2b(head + tail, digest_size=20).digest() for head in heads]

    return of


def user_key(tenant: str, user: str | None) -> bytes | None:
    """What every table indexes a user's rows by."""
    return None if user is None else digest("user", tenant, user)


def new_id() -> str:
    return secrets.token_hex(16)


def place_id(name: str) -> str:
    """Traces hold it, so it must never change."""
    return hashlib.blake2b(name.encode("utf-8", "surrogatepass"), digest_size=8).hexdigest()
