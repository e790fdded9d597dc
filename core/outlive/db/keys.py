"""The user's secret keys. They are never stored, and never shown in a message or a repr.

A key is written `id:secret`, and a ring is a comma-separated list of keys. The first key writes and
all of them read, so a key is rotated by putting the new one in front. An encrypted database moves
to the first key only on `ledger.reencrypt()`, so that every process can be given it beforehand.
"""

import base64
import codecs
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from outlive.errors import ConfigurationError, DatabaseError

_BYTES = 32
_ID = re.compile(r"[A-Za-z0-9_-]{1,32}")
_GENERATE = "Make one with `outlive keys generate`, or generate_key()."


class NoKey(ConfigurationError):
    """A key is needed and none was given. There is no default key."""


class BadKey(ConfigurationError):
    """A key is not written as one."""


class WrongKey(DatabaseError):
    """Stored data is encrypted under a key that this process lacks. Nothing was changed.

    Every write raises it, as does every read of an encrypted payload. So such a process deletes
    nothing, sends no effect and fails no run, and its worker stops.
    """

    @classmethod
    def lacking(cls, id: str, ring: "Keyring | None") -> "WrongKey":
        if ring is None:
            has = "no keys"
        elif ring.get(id):
            has = "another secret under that id"
        else:
            has = "only " + ", ".join(repr(key.id) for key in ring)
        return cls(
            f"Stored data is encrypted with key {id!r}, and this process has {has}. "
            "Add that key to keys= or $OUTLIVE_KEYS."
        )


class Key:
    """One secret. It is used only through `derive`, so no two purposes share bytes."""

    __slots__ = ("_derived", "_secret", "id")

    def __init__(self, secret: bytes, id: str | None = None) -> None:
        self._secret = secret
        self._derived: dict[str, bytes] = {}
        self.id: str = self.fingerprint if id is None else id

    def derive(self, purpose: str) -> bytes:
        """32 bytes for `purpose` alone, by HKDF-SHA256. Stored data depends on them."""
        if purpose not in self._derived:
            from cryptography.hazmat.primitives.hashes import SHA256
            from cryptography.hazmat.primitives.kdf.hkdf import HKDF

            hkdf = HKDF(SHA256(), length=_BYTES, salt=None, info=f"outlive {purpose}".encode())
            self._derived[purpose] = hkdf.derive(self._secret)
        return self._derived[purpose]

    @property
    def fingerprint(self) -> str:
        """Safe to publish. It tells another secret under the same id from damaged data."""
        return self.derive("fingerprint")[:6].hex()

    def __repr__(self) -> str:
        return f"<Key {self.id}>"


class Keyring:
    """Keys in order. Make one with `keyring`."""

    def __init__(self, keys: Sequence[Key]) -> None:
        self._by_id = {key.id: key for key in keys}
        if not keys:
            raise NoKey(f"The list of keys is empty. {_GENERATE}")
        if len(self._by_id) < len(keys):
            raise BadKey("Two keys have the same id. Give each key an id of its own.")
        self.primary = keys[0]
        """The key that writes."""

    def get(self, id: str) -> Key | None:
        return self._by_id.get(id)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._by_id.values())

    def __repr__(self) -> str:
        return f"<Keyring {', '.join(self._by_id)}>"


Keys: TypeAlias = Keyring | str | bytes | Sequence[str | bytes] | Mapping[str, str | bytes] | None


def generate_key(id: str | None = None) -> str:
    """A new random key, written as `id:secret`. Outlive never stores it.

    `keys=` and `$OUTLIVE_KEYS` take such keys, separated by commas or lines. For a file, pass
    `Path(name).read_bytes()`. All of them read. An encrypted database goes on writing with the key
    that it has until [`reencrypt`][outlive.Ledger.reencrypt] moves it to the first.

    Nonces are random, so rotate before one key has encrypted about four billion payloads.
    """
    id = secrets.token_hex(4) if id is None else _checked_id(id, "The key")
    return f"{id}:{secrets.token_urlsafe(_BYTES)}"


def keyring(given: object = None) -> Keyring | None:
    """The ring that `given` (any of `Keys`) describes; for None, that of `$OUTLIVE_KEYS` if set."""
    if isinstance(given, Keyring):
        return given
    source = "keys="
    if given is None:
        source, given = "$OUTLIVE_KEYS", os.environ.get("OUTLIVE_KEYS", "").strip()
        if not given:
            return None
    entries = enumerate(_entries(given), 1)
    # Errors name a key by its place: any part of a malformed one may be the secret.
    return Keyring([_key(id, secret, f"Key {n} of {source}") for n, (id, secret) in entries])


def require_keyring(given: object, needed_for: str) -> Keyring:
    ring = keyring(given)
    if ring is None:
        raise NoKey(f"{needed_for} needs a key: pass keys=, or set $OUTLIVE_KEYS. {_GENERATE}")
    return ring


def _entries(given: object) -> Iterator[tuple[object, str]]:
    if isinstance(given, Mapping):
        yield from ((id, _text(secret)) for id, secret in given.items())
        return
    for text in given if isinstance(given, list | tuple) else [given]:
        for entry in _text(text).replace(",", " ").split():
            id, colon, secret = entry.rpartition(":")
            yield (id if colon else None), secret


def _text(value: object) -> str:
    """Without the byte order mark of a file saved on Windows, or the quotes of an env file."""
    if isinstance(value, bytes):
        wide = value.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        value = value.decode("utf-16" if wide else "utf-8", errors="replace")
    if not isinstance(value, str):
        raise BadKey(
            "keys= takes a string, a list of strings or a mapping of ids to secrets, "
            f"not {type(value).__name__}."
        )
    return value.removeprefix("\ufeff").strip().strip("\"'")


def _key(id: object, text: str, place: str) -> Key:
    text = text.rstrip("=")
    if not re.fullmatch(r"[A-Za-z0-9+/_-]*", text) or len(text) % 4 == 1:
        raise BadKey(f"{place} is not `id:secret` with the secret in base64. {_GENERATE}")
    secret = base64.urlsafe_b64decode(text + "==")
    if len(secret) < _BYTES:
        raise BadKey(f"{place} is too short: a secret is {_BYTES} random bytes. {_GENERATE}")
    return Key(secret, None if id is None else _checked_id(id, place))


def _checked_id(id: object, place: str) -> str:
    if not isinstance(id, str) or not _ID.fullmatch(id):
        raise BadKey(f"{place} needs an id of 1 to 32 letters, digits, hyphens or underscores.")
    return id
