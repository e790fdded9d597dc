"""Channel values as pieces, always through the saver's own serializer.

Lists are cut so that a longer list starts with the same pieces as a shorter one, and a message is
the same piece in a write, in an input and in a channel.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import ormsgpack
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from outlive import UnstorableValue
from outlive.adapter import Store
from outlive.history.checkpoints import pieces
from outlive.history.checkpoints.memo import Memo
from outlive.history.checkpoints.model import Piece, Value
from outlive_langgraph import exact
from outlive_langgraph.private import DeltaSnapshot

# Exactly these classes are known to be nothing but their fields.
_MESSAGES: dict[type, bytes] = {
    HumanMessage: b"H",
    AIMessage: b"A",
    ToolMessage: b"T",
    SystemMessage: b"S",
}
_ONLY_PLAIN_TYPES = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_RUN_BYTES = 1024  # smaller elements share a piece, since each piece is a row
_RUN_NUMBERS = 512
_set = object.__setattr__


class Unserializable(UnstorableValue, TypeError):
    """The serializer refused a value. It is a `TypeError` with the stock savers too."""


def memo_owner(serde: SerializerProtocol) -> object:
    """What decides a serializer's output. `with_allowlist` changes only how it reads."""
    if isinstance(serde, EncryptedSerializer):
        return serde.cipher
    return JsonPlusSerializer if type(serde) is JsonPlusSerializer else serde


def _plain(value: object) -> bytes | None:
    try:
        return ormsgpack.packb(value, option=_ONLY_PLAIN_TYPES)
    except TypeError:
        return None


def _fields(value: Any) -> bytes | None:
    """All that a common message holds, many times faster than a serializer finds it out."""
    if type(value) not in _MESSAGES or value.__pydantic_extra__ or value.__pydantic_private__:
        return None
    return _plain(value.__dict__)


def _is_simple(value: object) -> bool:
    """Whether it is made of nothing but plain types and common messages."""
    if _fields(value) or _plain(value):
        return True
    return type(value) is list and all(_fields(one) or _plain(one) for one in value)


class Reader(NamedTuple):
    """The run for which a saver keeps values as they are."""

    run_id: str
    is_continued: bool


class Codec:
    """Encodes and decodes for one thread."""

    def __init__(
        self,
        store: Store,
        serde: SerializerProtocol,
        memo: Memo,
        thread: bytes,
        run: Reader | None = None,
    ) -> None:
        self._store, self._serde, self._memo, self._thread = store, serde, memo, thread
        self._clear = serde.serde if isinstance(serde, EncryptedSerializer) else serde
        self._stock, self._run_of = type(serde) is JsonPlusSerializer, run

    def dumps(self, value: object, what: str, serde: SerializerProtocol | None = None) -> bytes:
        try:
            kind, data = (serde or self._serde).dumps_typed(value)
        except Exception as error:
            raise Unserializable(
                f"{what} cannot be stored: {error}. Keep it out of the state, or give the saver "
                "a `serde=` that can encode it."
            ) from error
        return b"%b\0%b" % (kind.encode(), data)

    def loads(self, stored: bytes) -> Any:
        kind, _, data = stored.partition(b"\0")
        if kind.decode() == exact.KIND:
            return self._loads_exact(*ormsgpack.unpackb(data))
        return self._serde.loads_typed((kind.decode(), data))

    def _loads_exact(self, usual: bytes, other: bytes) -> Any:
        if self._run_of is None:
            return self.loads(usual)
        if "text" in (form := self.loads(other)):
            return exact.value_of(form)
        value = self.loads(usual)
        if self._run_of.is_continued:
            exact.check(form, self._run_of.run_id)
        return value

    def _exact_form(self, value: object, what: str) -> dict[str, str] | None:
        if self._run_of is None or _is_simple(value):
            return None
        return exact.exact_form(self._clear, value, what)

    def as_usual(self) -> "Codec":
        """For what no run's code reads back."""
        return Codec(self._store, self._serde, self._memo, self._thread)

    def encode(self, value: Any, what: str) -> Value:
        if type(value) is list:
            return Value("list", [self._cut(value, what)])
        if type(value) is DeltaSnapshot and type(value.value) is list:
            return Value("snapshot", [self._cut(value.value, what)])
        if type(value) in _MESSAGES:
            return Value("item", [[self.item(value, what)]])
        if type(value) is dict:
            # A subgraph's input is a dict that holds the whole conversation.
            lists = {
                at: key
                for at, (key, member) in enumerate(value.items())
                if type(member) is list and member and type(key) is str
            }
            if 0 < len(lists) <= 8 and all(type(key) is str for key in value):
                rest = {**value, **dict.fromkeys(lists.values())}
                parts = [self._cut(value[key], f"{what}[{key!r}]") for key in lists.values()]
                return Value("dict", [[self._piece([rest, [*lists.values()]], what)], *parts])
        return Value("", [[self._piece(value, what)]])

    def decode(self, value: Value) -> Any:
        first, *others = value.parts
        if value.form == "list":
            return self.join(first)
        if value.form == "snapshot":
            return DeltaSnapshot(self.join(first))
        if value.form == "item":
            return self.join(first)[0]
        whole = self.loads(self._store.unseal(first[0].sealed))
        if value.form == "dict":
            rest, keys = whole
            return {**rest, **dict(zip(keys, map(self.join, others), strict=True))}
        return whole

    def item(self, value: object, what: str) -> Piece:
        """The piece that holds a list of just this value."""
        return self._run([value], self._mark(value, what), what)

    def join(self, part: Sequence[Piece]) -> list[Any]:
        found: list[Any] = []
        for piece in part:
            if self._stock and (known := self._memo.get((self._serde, piece.digest))):
                found.append(_rebuild(*known))
                continue
            data = self._store.unseal(piece.sealed)
            run = self.loads(data)
            found += run
            if data.startswith(exact.KIND.encode()):  # its readers differ in what they get
                continue
            if self._stock:
                if len(run) == 1 and (fields := _fields(run[0])):
                    key = self._serde, piece.digest
                    self._memo.set(key, (type(run[0]), fields), len(fields))
            elif self._clear is self._serde or b"+" in data[: data.index(b"\0")]:
                # A cipher never gives the same bytes twice, so only this finds the piece again.
                # What was stored before encryption was turned on is left to be encrypted.
                self._recognize(run, piece)
        return found

    def _recognize(self, run: list[Any], piece: Piece) -> None:
        try:
            mark = self._marks(run, "")
        except Unserializable:
            return
        self._memo.set((self._thread, mark), piece, len(mark) + len(piece.sealed))

    def _cut(self, elements: list[Any], what: str) -> list[Piece]:
        if elements and type(elements[0]) in (int, float):  # too many to look at one by one
            starts = range(0, len(elements), _RUN_NUMBERS)
            return [self._piece(elements[at : at + _RUN_NUMBERS], what) for at in starts]
        return [self._run(*run) for run in self._runs(elements, what)]

    def _runs(self, elements: list[Any], what: str) -> Iterator[tuple[list[Any], bytes, str]]:
        """Stretches of a list, each with its mark and its place."""
        start, marks = 0, b""
        for at, element in enumerate(elements):
            place = f"{what}[{at}]"
            mark = self._mark(element, place)
            alone = len(mark) >= _RUN_BYTES or type(element) in _MESSAGES
            if marks and (alone or len(marks) >= _RUN_BYTES):
                yield elements[start:at], marks, what
                start, marks = at, b""
            if alone:
                yield [element], mark, place
                start = at + 1
            else:
                marks += mark
        if marks:
            yield elements[start:], marks, what

    def _marks(self, run: list[Any], what: str) -> bytes:
        return b"".join([self._mark(element, what) for element in run])

    def _mark(self, value: object, what: str) -> bytes:
        """Bytes that are equal only for equal values. They are read from the value every time,
        because nodes change messages in place, and they never leave this process.
        """
        if fields := _fields(value):
            return _MESSAGES[type(value)] + fields
        if plain := _plain(value):
            return b"P" + plain
        data = self.dumps([value], what, self._clear)
        if (form := self._exact_form([value], what)) is not None:
            data += repr(form).encode()
        return b"X%d:%b" % (len(data), data)

    def _run(self, run: list[Any], mark: bytes, what: str) -> Piece:
        piece: Piece | None = self._memo.get((self._thread, mark))
        if piece is None:
            piece = self._piece(run, what)
            # A node on another thread may have changed the value since it was marked.
            if mark == self._marks(run, what):
                self._memo.set((self._thread, mark), piece, len(mark) + len(piece.sealed))
        return piece

    def _piece(self, value: object, what: str) -> Piece:
        data = self.dumps(value, what)
        if self._run_of is not None and (form := self._exact_form(value, what)) is not None:
            other = {**form, "run": self._run_of.run_id} if "lost" in form else form
            data = b"%b\0%b" % (
                exact.KIND.encode(),
                ormsgpack.packb([data, self.dumps(other, what)]),
            )
        return pieces.make(self._store, data, what)


def _rebuild(kind: Any, packed: bytes) -> Any:
    """A message of its own for each reader, equal to what the stock serializer gave before."""
    fields = ormsgpack.unpackb(packed)
    message = kind.__new__(kind)
    _set(message, "__dict__", fields)
    _set(message, "__pydantic_fields_set__", set(fields))
    _set(message, "__pydantic_extra__", {})
    _set(message, "__pydantic_private__", None)
    return message
