"""What stays in the row of a large value. It is encrypted for that row like any payload."""

import hashlib
import json
import zlib
from typing import NamedTuple, Self

from outlive.db import envelope
from outlive.db.large import boundaries


class Frame(NamedTuple):
    parts: list[bytes]
    """Their keys."""
    tree: boundaries.Tree
    digest: str
    """Of the whole value, so that no other part can be put in the place of one of these."""

    def pack(self) -> bytes:
        about = [[key.hex() for key in self.parts], self.tree, self.digest]
        return envelope.FRAME + zlib.compress(json.dumps(about).encode(), 1)

    @classmethod
    def unpack(cls, stored: bytes) -> Self | None:
        """None if it is damaged, which zlib's checksum tells."""
        try:
            keys, tree, digest = json.loads(zlib.decompress(stored[1:]))
            return cls([bytes.fromhex(key) for key in keys], tree, digest)
        except (zlib.error, ValueError, TypeError):  # also another payload, with a frame's mark
            return None

    def join(self, pieces: list[bytes]) -> bytes | None:
        """None unless these are its pieces."""
        try:
            data = boundaries.join(self.tree, pieces)
        except ValueError:
            return None
        return data if digest_of(data) == self.digest else None


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
