"""The envelope around every stored payload: one byte that names the encoding, then the content.

Another encoding (a cipher, a pointer to content kept elsewhere) takes another byte and no new
column. A build that meets a byte that it does not know refuses the value.
"""

import zlib

from outlive.errors import UnreadableValue, UnstorableValue

MAX_BYTES = 128 * 2**20

_RAW = b"\x01"
_ZLIB = b"\x02"
_COMPRESS_FROM = 4096  # below this, compressing costs more time than the smaller write saves


def seal(data: bytes, what: str) -> bytes:
    if len(data) > MAX_BYTES:
        raise UnstorableValue(
            f"{what} takes {len(data):,} bytes; the limit for one value is {MAX_BYTES:,}. "
            "Keep large content elsewhere and store a reference to it."
        )
    if len(data) >= _COMPRESS_FROM:
        packed = zlib.compress(data, 1)
        if len(packed) < 0.9 * len(data):
            return _ZLIB + packed
    return _RAW + data


def unseal(stored: bytes) -> bytes:
    encoding = stored[:1]
    if encoding == _RAW:
        return stored[1:]
    if encoding == _ZLIB:
        try:
            return zlib.decompress(memoryview(stored)[1:])
        except zlib.error as error:
            raise UnreadableValue(f"A stored value is damaged: {error}.") from error
    raise UnreadableValue(
        f"A stored value has encoding {encoding!r}, unknown to this build. Upgrade Outlive."
    )
