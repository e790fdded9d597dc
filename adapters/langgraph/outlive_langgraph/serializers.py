"""The serializers with which a thread may have been written, for a reader that has no graph."""

import weakref
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

_STOCK = JsonPlusSerializer()
_savers: weakref.WeakValueDictionary[int, BaseCheckpointSaver[Any]] = weakref.WeakValueDictionary()


def note(saver: BaseCheckpointSaver[Any]) -> None:
    _savers[id(saver)] = saver


def known() -> list[SerializerProtocol]:
    """Those of this process's savers. One that encrypts also reads plain text, so it goes last."""
    savers = (saver for ref in _savers.valuerefs() if (saver := ref()) is not None)
    own = list({id(saver.serde): saver.serde for saver in savers}.values())
    plain = [serde for serde in own if type(serde) is JsonPlusSerializer]
    return [*plain, _STOCK, *(serde for serde in own if serde not in plain)]
