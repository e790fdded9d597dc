"""A bounded memory of recent results."""

from collections.abc import Iterable
from typing import Any

_HALF = 32 * 2**20


class Memo:
    """Its keys are content or digests of content, so no entry can be out of date, except `tips`.

    Threads may race on it; the worst outcome is that an entry is forgotten early.
    """

    def __init__(self) -> None:
        self._new: dict[object, tuple[Any, int]] = {}
        self._old: dict[object, tuple[Any, int]] = {}
        self._size = 0

    def get(self, key: object) -> Any:
        if found := self._new.get(key):
            return found[0]
        if found := self._old.get(key):
            self.set(key, *found)
            return found[0]
        return None

    def get_all(self, keys: Iterable[object]) -> list[Any]:
        recent = self._new.get
        return [found[0] if (found := recent(key)) else self.get(key) for key in keys]

    def set(self, key: object, value: object, size: int) -> None:
        if size > _HALF // 4:
            return
        if self._size > _HALF:
            self._new, self._old, self._size = {}, self._new, 0
        replaced = self._new.get(key)
        self._new[key] = value, size
        self._size += size - replaced[1] if replaced else size + 300  # the objects around the bytes
