"""Reading the files of the framework's stock stores.

Their own readers cannot list what they hold, move a damaged session aside, and unpickle.
"""

import base64
import codecs
import hashlib
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from agent_framework import Message

from outlive.adapter import SourceError

SUFFIXES = (".jsonl", ".json", ".msgpack")
_ENCODED, _HASHED = "~session-", "~session-sha256-"
_HEADER = 4  # bytes that give the length of a MessagePack record
_FIRST_MAP = 0x80  # a session starts with a map; no record is long enough to start so


class Torn(SourceError):
    """The file ends within a message."""


def is_history(path: Path) -> bool:
    if path.suffix != ".msgpack":
        return path.suffix == ".jsonl"
    with path.open("rb") as file:
        return file.read(1) < bytes([_FIRST_MAP])


def id_of(path: Path, known: Iterable[str]) -> str:
    """The id that a file is named after. A long one is there only as a digest."""
    if path.stem.startswith(_HASHED):
        for id in known:
            if path.stem == _HASHED + hashlib.sha256(id.encode()).hexdigest():
                return id
        raise SourceError(
            "Its name holds only a digest of the session's id. Read it with the stock store, "
            "which you can give the id, and save it to Outlive's."
        )
    if not path.stem.startswith(_ENCODED):
        return path.stem
    encoded = path.stem.removeprefix(_ENCODED)
    try:
        return base64.b32decode(encoded + "=" * (-len(encoded) % 8), casefold=True).decode()
    except ValueError:
        raise SourceError("Its name is not one that the stock stores give a session.") from None


def read_document(path: Path) -> dict[str, Any]:
    """A session or a checkpoint, as plain data."""
    decode = msgspec.msgpack.decode if path.suffix == ".msgpack" else json.loads
    try:
        found = decode(path.read_bytes())
    except (ValueError, msgspec.DecodeError) as error:
        raise SourceError(f"It is cut short or damaged: {error}.") from None
    if isinstance(found, dict) and (is_session(found) or "graph_signature_hash" in found):
        return found
    raise SourceError("It is neither a session nor a checkpoint. Move it out of the folder.")


def is_session(document: dict[str, Any]) -> bool:
    is_whole = "session_id" in document and isinstance(document.get("state"), dict)
    return is_whole and document.get("type") == "session"


def read_history(path: Path, *, drop_torn: bool) -> list[Message]:
    messages = []
    try:
        for where, record in (_lines if path.suffix == ".jsonl" else _records)(path.read_bytes()):
            try:
                messages.append(Message.from_dict(record))
            except (ValueError, TypeError, AttributeError) as error:
                raise SourceError(f"{where} is not a message: {error}") from None
    except Torn as torn:
        if not drop_torn:
            raise SourceError(
                f"{torn} is cut short, as a crash or an unfinished copy leaves it. To import what "
                "comes before it, add --option torn=drop."
            ) from None
    return messages


def _lines(data: bytes) -> Iterator[tuple[str, Any]]:
    try:
        # Incremental, so that half of a character at the end counts as a torn line.
        text = codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data)
    except UnicodeDecodeError as error:
        raise SourceError(f"It is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            yield f"Line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            if not line.endswith("\n"):
                raise Torn(f"Line {number}") from None
            raise SourceError(f"Line {number} is not JSON, at character {error.pos + 1}.") from None


def _records(data: bytes) -> Iterator[tuple[str, Any]]:
    start, number = 0, 1
    while start < len(data):
        end = start + _HEADER + int.from_bytes(data[start : start + _HEADER], "big")
        if end > len(data):
            raise Torn(f"Record {number}")
        try:
            yield f"Record {number}", msgspec.msgpack.decode(data[start + _HEADER : end])
        except msgspec.DecodeError as error:
            raise SourceError(f"Record {number} is damaged: {error}.") from None
        start, number = end, number + 1


def pickled_in(value: Any) -> str | None:
    """The type of the first object that a checkpoint holds as a pickle."""
    if isinstance(value, dict):
        if "__pickled__" in value:
            return str(value.get("__type__"))
        value = list(value.values())
    return next(filter(None, map(pickled_in, value)), None) if isinstance(value, list) else None
