"""What an entry of the journal says to a reader, who need not have its framework.

Nearly all of that text is in the entry's value already, in the framework's own form. So it is
deflated with the value as its dictionary, and takes a few dozen bytes however long it is.
"""

import json
import zlib
from typing import Any

from outlive.db import Row, Store, envelope
from outlive.errors import UnreadableValue
from outlive.history.messages import as_text

_CHUNK = 16_000
_AS_IT_IS = b"\0\0"  # no chunk has this length
_RAW = -zlib.MAX_WBITS


def _dictionary(value: bytes, offset: int) -> bytes:
    """Deflate looks back 32 KB, so each chunk gets the part of the value where it should be."""
    return value[max(offset - 2_000, 0) : offset + 28_000]


def pack(store: Store, saying: dict[str, Any], value: bytes) -> bytes:
    """`value` is the entry's, sealed."""
    text = json.dumps(saying, ensure_ascii=False, separators=(",", ":"), default=as_text)
    data, known, packed = text.encode(errors="surrogatepass"), store.unseal(value), []
    for offset in range(0, len(data), _CHUNK):
        deflater = zlib.compressobj(wbits=_RAW, zdict=_dictionary(known, offset))
        chunk = deflater.compress(data[offset : offset + _CHUNK]) + deflater.flush()
        packed += [len(chunk).to_bytes(2), chunk]
    # Where the value escapes it otherwise, the two drift apart. A large text is shared as it is.
    if len(data) > envelope.LARGE and sum(map(len, packed)) > len(data) / 20:
        packed = [_AS_IT_IS, data]
    return store.seal(b"".join(packed), "What a reply says")


def unpack(store: Store, entry: Row) -> dict[str, Any]:
    """Of one that cannot be read, only that it is `damaged`. No run's path rests on it."""
    chunks: list[bytes] = []
    at = 0
    try:
        packed, known = store.unseal(entry.said), store.unseal(entry.value)
        if packed.startswith(_AS_IT_IS):
            chunks, at = [packed[len(_AS_IT_IS) :]], len(packed)
        while at < len(packed):
            end = at + 2 + int.from_bytes(packed[at : at + 2])
            inflater = zlib.decompressobj(_RAW, _dictionary(known, len(chunks) * _CHUNK))
            chunks.append(inflater.decompress(packed[at + 2 : end]))
            at = end
        saying: dict[str, Any] = json.loads(b"".join(chunks).decode(errors="surrogatepass"))
    except (zlib.error, ValueError, UnreadableValue):
        return {"damaged": f"Step {entry.seq} is damaged."}
    return saying
