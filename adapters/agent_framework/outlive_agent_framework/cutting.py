"""Cutting a JSON text where the next version of it is likely to be cut too.

Each checkpoint holds all of a workflow's state, and the ledger stores equal pieces once. A list of
pieces is cheap to name again if it has only grown at its end, so each large member gets lists of
its own. Joined, the pieces are the text.
"""

import json
from typing import Any

_SMALL = 256  # in characters: neighbours are joined until a piece is worth its row
_LARGE = 4096  # a text that grows keeps all but its last piece
_SHARE = 8  # a member gets lists of its own if it is more than one part in this many

_write = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def cut(text: str) -> list[list[bytes]]:
    parts: list[list[str]] = [[""]]
    _cut(json.loads(text), len(text), parts)
    return [[piece.encode("utf-8", "surrogatepass") for piece in part] for part in parts]


def _cut(node: Any, size: int, parts: list[list[str]]) -> None:
    is_dict = isinstance(node, dict)
    members = (
        ((f"{_write(k)}:", v) for k, v in node.items()) if is_dict else (("", v) for v in node)
    )
    parts[-1][-1] += "{" if is_dict else "["
    for index, (key, member) in enumerate(members):
        lead, text = ("," if index else "") + key, _write(member)
        if len(text) <= max(2 * _SMALL, size // _SHARE):
            _add(parts[-1], lead + text)
            continue
        _add(parts[-1], lead)
        parts.append([""])
        if isinstance(member, dict | list):
            _cut(member, len(text), parts)
        else:
            _add(parts[-1], text)
        parts.append([""])
    if len(parts) > 1 and parts[-1] == [""] and len(parts[-2]) == 1 and len(parts[-2][0]) < _SMALL:
        parts.pop()  # closing brackets share a part
    _add(parts[-1], "}" if is_dict else "]")


def _add(part: list[str], text: str) -> None:
    if len(part[-1]) < _SMALL and len(text) < _SMALL:
        part[-1] += text
        return
    if not part[-1]:
        part.pop()
    part += (text[at : at + _LARGE] for at in range(0, len(text) or 1, _LARGE))
