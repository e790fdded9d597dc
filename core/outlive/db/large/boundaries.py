"""Finding the content in a large payload, whatever encodings are around it.

One image is base64 of either alphabet in JSON, raw in msgpack or in an artifact, and perhaps in
JSON inside a JSON string. A long run is decoded if encoding it again gives the same bytes, and is
then searched in turn. So a wrong guess costs only the sharing. Each level is one pass, made in C.
"""

import base64
import binascii
import json
import re
import string
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

Tree: TypeAlias = list[Any]
"""What is left around the runs, as a piece's number or as text; then [offset, codec, tree]s."""

_RUN = 64 * 2**10
_DEPTH = 10
_INLINE = 32 * 2**10  # of what is left around runs, so much stays in the tree
_HEADER_WITHIN = 16 * 2**10  # further in, what looks like a wrapping is likely the content
_MSGPACK_STARTS = {*range(0x80, 0xA0), *range(0xC6, 0xCA), *range(0xDB, 0xE0)}
_MSGPACK_RUN = re.compile(rb"[\xc6\xdb][\x00-\x07]")  # bin 32 and str 32, of under 128 MB
_LABEL = re.compile(rb"[a-z][\w+.-]{2,31}\0")  # a serializer's name, before what it wrote
_ARTIFACT = re.compile(rb"\{[^\n]*\}\n")  # a line of JSON, before the bytes that it describes
_STRING = re.compile(rb'"[^"]*"')
_TOKEN = re.compile(rb'"[^"]*"|[][{}]')
_AS_PARENTHESES = bytes.maketrans(b"[{]}", b"(())")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_NESTING = 24
_ALPHABET = (string.ascii_letters + string.digits + "+/-_").encode()
_OUTSIDE_BASE64 = bytes(byte not in _ALPHABET for byte in range(256))


def _escaping(only_ascii: bool) -> Callable[[bytes], bytes]:
    def escape(data: bytes) -> bytes:
        text = json.dumps(data.decode(errors="surrogatepass"), ensure_ascii=only_ascii)
        return text[1:-1].encode(errors="surrogatepass")

    return escape


# Stored frames name these, so none may change.
_CODECS: dict[str, Callable[[bytes], bytes]] = {
    "raw": lambda data: data,
    "json": _escaping(only_ascii=False),
    "ascii": _escaping(only_ascii=True),
    "base64": lambda data: base64.b64encode(data).rstrip(b"="),
    "base64url": lambda data: base64.urlsafe_b64encode(data).rstrip(b"="),
}


class _Run(NamedTuple):
    start: int
    end: int
    codec: str
    content: bytes


def cut(data: bytes) -> tuple[Tree, list[bytes]]:
    """The large pieces of `data`, and how `join` makes it of them."""
    pieces: dict[bytes, int] = {}
    room = _INLINE

    def visit(data: bytes, depth: int) -> Tree:
        nonlocal room
        around, runs, at, offset = [], [], 0, 0
        for run in _runs(data, depth) if depth < _DEPTH else ():
            around.append(data[at : run.start])
            at, offset = run.end, offset + run.start - at
            runs.append([offset, run.codec, visit(run.content, depth + 1)])
        rest = b"".join([*around, data[at:]]) if runs else data
        if len(rest) > room:
            return [pieces.setdefault(rest, len(pieces)), *runs]
        room -= len(rest)
        return [rest.decode("latin-1"), *runs]

    return visit(data, 0), list(pieces)


def join(tree: Tree, pieces: list[bytes]) -> bytes:
    first, *runs = tree
    rest = pieces[first] if isinstance(first, int) else first.encode("latin-1")
    whole, at = [], 0
    for offset, codec, inner in runs:
        whole += [rest[at:offset], _CODECS[codec](join(inner, pieces))]
        at = offset
    return b"".join([*whole, rest[at:]])


def _runs(data: bytes, depth: int) -> Iterator[_Run]:
    if len(data) < _RUN:
        return
    if label := _LABEL.match(data) or (None if depth else _ARTIFACT.match(data, 0, _HEADER_WITHIN)):
        yield _Run(label.end(), len(data), "raw", data[label.end() :])
    elif data[0] in _MSGPACK_STARTS:
        yield from _msgpack_runs(data)
    elif bulk := _bulk(unescaped := data.replace(b"\\\\", b"__").replace(b'\\"', b"__")):
        yield _Run(*bulk, "raw", data[slice(*bulk)])
    else:
        at = 0
        for run in _strings(data, unescaped):
            yield from _base64_runs(data, at, run.start)
            yield run
            at = run.end
        yield from _base64_runs(data, at, len(data))


def _msgpack_runs(data: bytes) -> Iterator[_Run]:
    """Not parsed, since a framework's objects are in extensions that only it knows."""
    at = last = 0
    for _ in range(len(data) // 1024):  # more false headers than that are not worth the time
        if not (found := _MSGPACK_RUN.search(data, at)):
            return
        start = found.start() + 5
        end, at = start + int.from_bytes(data[start - 4 : start]), found.start() + 1
        if start + _RUN <= end <= len(data) and (
            _is_text(data[start : start + 256]) or start - last <= _HEADER_WITHIN
        ):
            yield _Run(start, end, "raw", data[start:end])
            at = last = end


def _is_text(start: bytes) -> bool:
    return "\N{REPLACEMENT CHARACTER}" not in start.decode(errors="replace")[:-1]


def _stretches(data: bytes, stop: bytes) -> Iterator[tuple[int, int]]:
    """The long ones without the byte `stop`."""
    at = 0
    while len(data) - at >= _RUN:
        if (found := data.rfind(stop, at, at + _RUN)) < 0:
            found = data.find(stop, at + _RUN)
            found = len(data) if found < 0 else found
            yield at, found
        at = found + 1


def _bulk(unescaped: bytes) -> tuple[int, int] | None:
    """Where the innermost list or object is that has all of this JSON but its two ends.

    Each record puts its own few fields around a tool's rows.
    """
    if unescaped[0] not in b"[{":
        return None
    opens, start = _open_brackets(unescaped, b"[{")
    closes, from_end = _open_brackets(unescaped[::-1], b"]}")
    middle = unescaped[start : len(unescaped) - from_end].translate(_AS_PARENTHESES, _NOT_STRUCTURE)
    middle = _STRING.sub(b"", middle.replace(b'""', b""))
    for _ in range(_NESTING):
        middle = middle.replace(b"()", b"")
    level = len(opens) - middle.count(b")")
    if start + from_end > len(unescaped) or level < 2 or len(closes) - middle.count(b"(") != level:
        return None
    return opens[level - 1], len(unescaped) - closes[level - 1]


def _open_brackets(unescaped: bytes, opening: bytes) -> tuple[list[int], int]:
    """Where those are that are open at the end of its first part, and where that ends."""
    found: list[int] = []
    at = _HEADER_WITHIN
    for token in _TOKEN.finditer(unescaped):
        if token.start() >= _HEADER_WITHIN:
            break
        at, first = max(at, token.end()), unescaped[token.start()]
        if first in opening:
            found.append(token.start())
        elif first != ord('"'):
            del found[-1:]
    return found, at


def _strings(data: bytes, unescaped: bytes) -> Iterator[_Run]:
    for start, end in _stretches(unescaped, b'"'):
        if not start or end == len(data):
            continue
        literal = data[start:end]
        if b"\\" not in literal:
            yield _Run(start, end, "raw", literal)
            continue
        try:
            text = json.loads(data[start - 1 : end + 1].decode(errors="surrogatepass"))
        except ValueError:
            continue
        content = text.encode(errors="surrogatepass")
        if codec := next((c for c in ("json", "ascii") if _CODECS[c](content) == literal), None):
            yield _Run(start, end, codec, content)


def _base64_runs(data: bytes, since: int, until: int) -> Iterator[_Run]:
    for start, end in _stretches(data[since:until].translate(_OUTSIDE_BASE64), b"\x01"):
        text = data[since + start : since + end]
        codec = "base64url" if b"-" in text or b"_" in text else "base64"
        try:
            content = base64.urlsafe_b64decode(text + b"==")  # which takes either alphabet
        except binascii.Error:
            continue
        if _CODECS[codec](content) == text:
            yield _Run(since + start, since + end, codec, content)
