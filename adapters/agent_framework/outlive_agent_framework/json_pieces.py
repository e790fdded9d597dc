"""Cutting a JSON text where the next version of it is likely to be cut too.

Each checkpoint holds all of a workflow's state, and the ledger stores equal pieces once. A list of
pieces is cheap to name again if it has only grown at its end, so each large member gets lists of
its own. Joined, the pieces are the text.
"""

import json
from typing import Any, NamedTuple

_SMALL = 256  # in characters: neighbours are joined until a piece is worth its row
_LARGE = 4096  # a text that grows keeps all but its last piece
_SHARE = 8  # a member gets lists of its own if it is more than one part in this many
_AHEAD = 3  # the checkpoint, its state, a value in that: nearly always cut, so written only once

_write = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class _Written(NamedTuple):
    node: Any
    text: str
    members: "list[tuple[str, _Written]] | None" = None
    """Each with what stands before it, if the text was joined from theirs."""


def cut(tree: dict[str, Any] | list[Any]) -> list[list[bytes]]:
    """The pieces of the tree's text."""
    parts: list[list[str]] = [[""]]
    _cut(_written(tree, _AHEAD), parts)
    return [[piece.encode("utf-8", "surrogatepass") for piece in part] for part in parts]


def _written(node: Any, depth: int) -> _Written:
    if not depth or not isinstance(node, dict | list):
        return _Written(node, _write(node))
    members = _members(node, depth - 1)
    text = "".join([lead + member.text for lead, member in members])
    return _Written(node, f"{{{text}}}" if isinstance(node, dict) else f"[{text}]", members)


def _members(node: dict[str, Any] | list[Any], depth: int) -> list[tuple[str, _Written]]:
    keyed = (
        ((f"{_write(k)}:", v) for k, v in node.items())
        if isinstance(node, dict)
        else (("", v) for v in node)
    )
    return [("," + key if n else key, _written(v, depth)) for n, (key, v) in enumerate(keyed)]


def _cut(whole: _Written, parts: list[list[str]]) -> None:
    most = max(2 * _SMALL, len(whole.text) // _SHARE)
    parts[-1][-1] += whole.text[0]
    for lead, member in whole.members or _members(whole.node, 0):
        if len(member.text) <= most:
            _add(parts[-1], lead + member.text)
            continue
        _add(parts[-1], lead)
        parts.append([""])
        if isinstance(member.node, dict | list):
            _cut(member, parts)
        else:
            _add(parts[-1], member.text)
        parts.append([""])
    if len(parts) > 1 and parts[-1] == [""] and len(parts[-2]) == 1 and len(parts[-2][0]) < _SMALL:
        parts.pop()  # closing brackets share a part
    _add(parts[-1], whole.text[-1])


def _add(part: list[str], text: str) -> None:
    if len(part[-1]) < _SMALL and len(text) < _SMALL:
        part[-1] += text
        return
    if not part[-1]:
        part.pop()
    part += (text[at : at + _LARGE] for at in range(0, len(text) or 1, _LARGE))
