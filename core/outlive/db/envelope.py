"""The envelope around every stored payload: one byte that names the encoding, then the content.

Another encoding takes another byte and no new column. A build that meets a byte that it does not
know refuses the value. A frame stands for a large value, and transactions swap the two (`large`).

An encrypted envelope holds a plain one. Transactions put it on and take it off (see `cipher`), so
`unseal` meets one only when that could not be done.
"""

import re
import struct
import zlib

from outlive.db.keys import Key, WrongKey
from outlive.errors import UnreadableValue, UnstorableValue

MAX_BYTES = 128 * 2**20
LARGE = 128 * 2**10

_RAW = b"\x01"
_ZLIB = b"\x02"
_CHECKED = _ZLIB + b"\x78\x01\x01"  # then one stored block
ENCRYPTED = b"\x03"  # then a `header`'s rest, a nonce, the ciphertext and its tag
REFUSED = b"\x04"  # then an encrypted envelope that failed authentication, or a plain one
FRAME = b"\x10"
LOST = b"\x11"  # then why a frame's value cannot be had, a NUL, and that frame
AWAITED = b"\x12awaited"  # its parts are yet to be fetched, and this try will be rolled back
LONGEST_HEADER = 40
_COMPRESS_FROM = 4096  # below this, compressing costs more time than the smaller write saves
_TIGHT_FROM = 256


class Awaited(BaseException):
    """The operation cannot go on without a large value."""


def seal(data: bytes, what: str, *, tight: bool = False) -> bytes:
    """With `tight` a short value is compressed too, for some 20 µs a KB, and 7 µs to read it."""
    if len(data) > MAX_BYTES:
        raise UnstorableValue(
            f"{what} takes {len(data):,} bytes; the limit for one value is {MAX_BYTES:,}. "
            "Keep large content elsewhere and store a reference to it."
        )
    if len(data) >= LARGE:  # it is compressed and checked part by part, when it is stored
        return plain(data)
    is_long = len(data) >= (_TIGHT_FROM if tight else _COMPRESS_FROM)
    return compressed(data) if is_long else _checked(data)


def plain(data: bytes) -> bytes:
    return _RAW + data


def compressed(data: bytes) -> bytes:
    """If that is worth it. Samples tell an image, which would take long for nothing."""
    if len(data) < 2 * LARGE or _seems_to_shrink(data):
        packed = zlib.compress(data, 1)
        if len(packed) < 0.9 * len(data):
            return _ZLIB + packed
    return _checked(data)


def _seems_to_shrink(data: bytes) -> bool:
    sample = b"".join(data[at : at + 4096] for at in range(0, len(data), LARGE))
    return len(zlib.compress(sample, 1)) < 0.95 * len(sample)


def _checked(data: bytes) -> bytes:
    """zlib's form for what is not compressed. It ends in a checksum, which every build verifies."""
    if (size := len(data)) > 0xFFFF:
        return _ZLIB + zlib.compress(data, 0)
    # By hand, because setting up a compressor takes longer than all the rest.
    head = struct.pack("<HH", size, size ^ 0xFFFF)
    return b"".join((_CHECKED, head, data, zlib.adler32(data).to_bytes(4)))


def is_bare(sealed: bytes) -> bool:
    """Whether it has no checksum, as an earlier release wrote it."""
    return sealed[:1] == _RAW


def within(sealed: bytes, most: int) -> bytes | None:
    """An envelope of at most `most` bytes, with no checksum, if the content fits one."""
    if len(sealed) <= most + 11 and sealed.startswith(_CHECKED):
        sealed = _RAW + unseal(sealed)
    return sealed if len(sealed) <= most else None


def is_whole(stored: bytes) -> bool:
    """Whether it has its content in it, unencrypted."""
    return stored[:1] in (_RAW, _ZLIB)


def lost(frame: bytes, why: str) -> bytes:
    """Left for `unseal` to raise, so that one lost value holds up no other."""
    return LOST + why.encode(errors="replace") + b"\0" + frame


def frame_of(lost: bytes) -> bytes:
    return lost.partition(b"\0")[2]


def unseal(stored: bytes) -> bytes:
    encoding = stored[:1]
    if encoding == _RAW:
        return stored[1:]
    if encoding == _ZLIB:
        try:
            if len(stored) < _COMPRESS_FROM:  # making zlib's usual buffer takes most of the time
                return zlib.decompress(stored[1:], zlib.MAX_WBITS, len(stored))
            return zlib.decompress(memoryview(stored)[1:])
        except zlib.error as error:
            raise UnreadableValue(f"A stored value is damaged: {error}.") from error
    if encoding == LOST and frame_of(stored)[:1] == FRAME:
        raise UnreadableValue(stored[1:].partition(b"\0")[0].decode(errors="replace"))
    if stored == AWAITED:
        raise Awaited
    if encoding == ENCRYPTED and is_well_formed(stored):
        raise WrongKey.lacking(key_id(stored), None)
    if encoding == REFUSED and stored[1:2] in (_RAW, _ZLIB):
        raise UnreadableValue(
            "A value is not encrypted, in a ledger where all are: it is damaged, or was put here "
            "by someone without the key. Restore it from a backup, or delete its record."
        )
    if encoding in (ENCRYPTED, REFUSED):
        raise UnreadableValue(
            "An encrypted value is damaged, or was moved here from another row. "
            "Restore it from a backup, or delete its record."
        )
    raise UnreadableValue(
        f"A stored value has encoding {encoding!r}, unknown to this build. Upgrade Outlive, or "
        "if no later build has written here, it is damaged."
    )


def header(key: Key) -> bytes:
    """How an envelope that `key` encrypted starts: its fingerprint, its id's length, its id."""
    return ENCRYPTED + bytes.fromhex(key.fingerprint) + bytes([len(key.id)]) + key.id.encode()


def header_of(encrypted: bytes) -> bytes:
    return encrypted[: 8 + int.from_bytes(encrypted[7:8])]


def is_well_formed(encrypted: bytes) -> bool:
    """Whether a key could have made it. If none could, it is damaged, and no key is lacking."""
    head = header_of(encrypted)
    return len(encrypted) > len(head) + 28 and bool(re.fullmatch(rb"[\w-]{1,32}", head[8:]))


def fingerprint(encrypted: bytes) -> str:
    return encrypted[1:7].hex()


def key_id(encrypted: bytes) -> str:
    return header_of(encrypted)[8:LONGEST_HEADER].decode("ascii", "replace")
