"""Keyed terms. In an encrypted ledger no dictionary reads the index, and no two shelves share one.

Each memory is indexed under one key, or under none. A search looks under all that are in use, so
it finds the same before, during and after `reencrypt()`.
"""

import hashlib
import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from outlive.db import Tx, envelope, marking
from outlive.db.keys import Key

# A memory's list of terms names their key, in whole terms. An older build takes those for words
# that it need not remove, and leaves no name behind when it replaces the list.
_KEYED = b"\x03keyed\x00\x00"
LONGEST_LABEL = len(_KEYED) + envelope.LONGEST_HEADER


class KeyedTerms(NamedTuple):
    """How one shelf's terms are stored."""

    label: bytes = b""
    secret: bytes | None = None

    @classmethod
    def of(cls, key: Key | None, shelf_key: bytes) -> Self:
        if key is None:
            return cls()
        secret = hashlib.blake2b(shelf_key, key=key.derive("memory index"), digest_size=32)
        return cls(label(key), secret.digest())

    def term(self, term: int) -> int:
        if self.secret is None:
            return term
        keyed = hashlib.blake2b(term.to_bytes(8, signed=True), key=self.secret, digest_size=8)
        return int.from_bytes(keyed.digest(), signed=True)

    def terms(self, counts: Mapping[int, int]) -> Mapping[int, int]:
        if self.secret is None:
            return counts
        # Sorted, so that the list does not tell in which order the words came.
        return dict(sorted((self.term(term), count) for term, count in counts.items()))

    def pack(self, stored: Mapping[int, int]) -> bytes:
        """What `terms` gave, as a memory's row lists it."""
        return self.label + struct.pack(f"<{len(stored)}q", *stored) if stored else b""


def label(key: Key) -> bytes:
    header = envelope.header(key)
    return _KEYED + header + bytes(-len(header) % 8)


def key_id(packed: bytes) -> str | None:
    return envelope.key_id(packed[len(_KEYED) :]) if packed.startswith(_KEYED) else None


def unpack(packed: bytes) -> list[int]:
    start = 0
    if packed.startswith(_KEYED):
        header = envelope.header_of(packed[len(_KEYED) :])
        start = len(_KEYED) + len(header) + -len(header) % 8
    return [term for (term,) in struct.iter_unpack("<q", packed[start:])]


def writing_key(tx: Tx) -> Callable[[], Key | None]:
    """In a write, the key for new terms and vectors. Asking costs no round trip of its own."""
    if not tx.encrypts:
        return lambda: None
    keys = marking.index_keys(tx)
    return lambda: keys().writing
