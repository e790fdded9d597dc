"""What one operation has at hand of large values, and what it lacks. It outlasts a rollback."""

import hashlib
import hmac
import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from outlive.db import envelope
from outlive.db.cipher import Cipher, Encryption, place
from outlive.db.keys import WrongKey
from outlive.db.large import boundaries, frames
from outlive.db.large.record import Record
from outlive.db.tx import Row
from outlive.errors import UnreadableValue


class Lacking(BaseException):
    """Ends a try of an operation, which runs again once `transfers` has seen to its cargo."""


@dataclass
class Parcel:
    """A part, as it is going to be stored."""

    key: bytes
    tenant: str
    digest: bytes
    header: bytes
    stored: bytes
    object: str | None = None
    """Set once it has been uploaded."""


def pack(
    key: bytes | None, tenant: str, digest: bytes, stored: bytes, cipher: Cipher | None
) -> Parcel:
    """`stored` is its content, in a plain envelope."""
    key = key or secrets.token_bytes(16)
    if cipher is None:
        return Parcel(key, tenant, digest, b"", stored)
    return Parcel(key, tenant, digest, cipher.header, cipher.encrypt(stored, _place(key)))


def unpack(key: bytes, header: bytes, stored: bytes, keys: Encryption) -> bytes | None:
    """A part's content. None if it is damaged."""
    if not stored.startswith(header):  # else it could pass for one under a key that is lacking
        return None
    try:
        return envelope.unseal(keys.decrypt(stored, _place(key)) if header else stored)
    except UnreadableValue:
        return None
    except WrongKey:
        if header:
            raise
        return None


def checked(part: Row, stored: bytes, keys: Encryption) -> bytes | None:
    """Like `unpack`, where there is no frame to check a plain part by."""
    content = unpack(part.key, part.header, stored, keys)
    if content is None or part.header or digest_of(part.tenant, content, None) == part.digest:
        return content
    return None


def digest_of(tenant: str, content: bytes, cipher: Cipher | None) -> bytes:
    key = hashlib.sha256(tenant.encode()).digest()
    return hmac.digest(key + (cipher.naming if cipher else b""), content, "sha256")


def _place(key: bytes) -> bytes:
    return place(b"outlive_parts.content", [key])


class Cut(NamedTuple):
    tree: boundaries.Tree
    pieces: list[bytes]
    digest: str


@dataclass
class Cargo:
    record: Record | None = None
    tries: int = 0

    lacks_record: bool = False
    to_get: set[str] = field(default_factory=set)
    to_cut: list[bytes] = field(default_factory=list)
    to_put: list[Parcel] = field(default_factory=list)

    objects: dict[str, bytes | None] = field(default_factory=dict)
    """By name. None for one that the store does not have."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why objects could not be had, in a write that does not wait for the store."""
    missed: set[bytes] = field(default_factory=set)
    """Parts that were not there. A row that still names one on a later try has lost it."""
    values: dict[bytes, bytes] = field(default_factory=dict)
    """By frame."""
    cuts: dict[bytes, Cut] = field(default_factory=dict)
    compressed: dict[bytes, bytes] = field(default_factory=dict)
    """The pieces of what was cut between two tries."""
    parcels: dict[tuple[bytes, bytes | None], Parcel] = field(default_factory=dict)
    """By digest, and by the key of the part that it replaces."""
    uploaded: list[str] = field(default_factory=list)
    uploads: int = 0
    """How many tries have ended in some."""
    cannot_upload: bool = False
    reads_at_once: bool = False
    """A read that was held back has met a frame, and could not ask for its parts from there."""

    # Of the latest try.
    claimed: set[str] = field(default_factory=set)
    released: list[str] = field(default_factory=list)
    purges: bool = False

    def cut(self, sealed: bytes) -> Cut:
        if sealed not in self.cuts:
            data = envelope.unseal(sealed)
            self.cuts[sealed] = Cut(*boundaries.cut(data), frames.digest_of(data))
        return self.cuts[sealed]

    def prepare(self) -> None:
        """The work on `to_cut` that needs no transaction."""
        while self.to_cut:
            pieces = set(self.cut(self.to_cut.pop()).pieces) - self.compressed.keys()
            self.compressed |= {piece: envelope.compressed(piece) for piece in pieces}
