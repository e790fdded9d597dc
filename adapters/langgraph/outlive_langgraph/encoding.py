"""Channel values as pieces, always through the saver's own serializer.

Lists are cut so that a longer list starts with the same pieces as a shorter one, and a message is
the same piece in a write, in an input and in a channel.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from outlive import UnstorableValue
from outlive.adapter import Store
from outlive.history.checkpoints import pieces
from outlive.history.checkpoints.memo import Memo
from outlive.history.checkpoints.model import Piece, Value
from outlive_langgraph import common_messages, exact
from outlive_langgraph.common_messages import KINDS, plain
from outlive_langgraph.private import DeltaSnapshot, reads_as_stock

_RUN_BYTES = 1024  # smaller elements share a piece, since each piece is a row
_RUN_NUMBERS = 512
_EXACT = exact.KIND.encode()


class Unserializable(UnstorableValue, TypeError):
    """The serializer refused a value. It is a `TypeError` with the stock savers too."""


def memo_owner(serde: SerializerProtocol) -> object:
    """What decides a serializer's output. `with_allowlist` changes only how it reads."""
    if isinstance(serde, EncryptedSerializer):
        return serde.cipher
    return JsonPlusSerializer if type(serde) is JsonPlusSerializer else serde


def _is_simple(value: object) -> bool:
    """Whether it is made of nothing but plain types and common messages."""
    if common_messages.mark(value) or plain(value):
        return True
    return type(value) is list and all(common_messages.mark(one) or plain(one) for one in value)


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
        *,
        reads_once: bool = False,
    ) -> None:
        self._reads_once = reads_once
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
        if type(value) in KINDS:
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
        if self._stock:
            return self._join_stock(part)
        found: list[Any] = []
        for piece in part:
            data = self._store.unseal(piece.sealed)
            run = self.loads(data)
            found += run
            if data.startswith(_EXACT):  # its readers differ in what they get
                continue
            if self._clear is self._serde or b"+" in data[: data.index(b"\0")]:
                # A cipher never gives the same bytes twice, so only this finds the piece again.
                # What was stored before encryption was turned on is left to be encrypted.
                self._recognize(run, piece)
        return found

    def _join_stock(self, part: Sequence[Piece]) -> list[Any]:
        found: list[Any] = []
        unseal, is_usual = self._store.unseal, reads_as_stock(self._serde)
        for piece in part:
            key = None if self._reads_once else (self._serde, piece.digest)
            if key and (known := self._memo.get(key)):
                found.append(common_messages.rebuild(known))
                continue
            data = unseal(piece.sealed)
            run = (is_usual and common_messages.read(data)) or self.loads(data)
            found += run
            is_kept = key and len(run) == 1 and not data.startswith(_EXACT)
            if is_kept and (mark := common_messages.mark(run[0])):
                self._memo.set(key, mark, len(mark))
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
        elements = elements.copy()  # a node on another thread may be adding to it
        marked: list[Any] = list(map(common_messages.mark, elements))
        if not all(marked):
            return [self._run(*run) for run in self._runs(elements, marked, what)]
        known = self._memo.get_all([(self._thread, mark) for mark in marked])
        return [
            piece or self._run([elements[at]], marked[at], f"{what}[{at}]")
            for at, piece in enumerate(known)
        ]

    def _runs(
        self, elements: list[Any], marked: list[bytes | None], what: str
    ) -> Iterator[tuple[list[Any], bytes, str]]:
        """Stretches of a list, each with its mark and its place."""
        start, marks = 0, b""
        for at, element in enumerate(elements):
            place = f"{what}[{at}]"
            mark = marked[at] or self._mark(element, place)
            alone = len(mark) >= _RUN_BYTES or type(element) in KINDS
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
        if mark := common_messages.mark(value):
            return mark
        if packed := plain(value):
            return b"P" + packed
        data = self.dumps([value], what, self._clear)
        if (form := self._exact_form([value], what)) is not None:
            data += repr(form).encode()
        return b"X%d:%b" % (len(data), data)

    def _run(self, run: list[Any], mark: bytes, what: str) -> Piece:
        piece: Piece | None = self._memo.get((self._thread, mark))
        if piece is None:
            piece = self._piece(run, what)
            pieces.remember(self._memo, piece)  # the next turn need not fetch it
            # A node on another thread may have changed the value since it was marked.
            if mark == self._marks(run, what):
                self._memo.set((self._thread, mark), piece, len(mark) + len(piece.sealed))
        return piece

    def _piece(self, value: object, what: str) -> Piece:
        data = self.dumps(value, what)
        if self._run_of is not None and (form := self._exact_form(value, what)) is not None:
            other = {**form, "run": self._run_of.run_id} if "lost" in form else form
            data = b"%b\0%b" % (_EXACT, ormsgpack.packb([data, self.dumps(other, what)]))
        return pieces.make(self._store, data, what)
