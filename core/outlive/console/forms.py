"""A value as a form, made from its JSON schema or from what it looks like, and that form read back.

A form cannot hold every value exactly. So a field counts only if its text has changed, and the
rest of the value stays the very object that it was. Core checks the result.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal
from urllib.parse import quote

from outlive.errors import InvalidInput
from outlive.operating.showing import jsonable, visible
from outlive.values.kinds import fields_of

ABSENT: Any = object()
"""The value of what a person has yet to enter."""

_DEEPEST, _MOST_PARTS = 3, 100
_LONGEST = 20_000
"""A longer text is only shown: a few of them would make a post too large to be taken."""
_LINE = 22
"""So many characters are all seen in a field of one line, also on a phone."""
_NUMBER = re.compile(r"[+-]?[0-9]{1,100}(\.[0-9]{1,100})?([eE][+-]?[0-9]{1,3})?")
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", dict: "object"}
_HINTS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "more than {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "less than {}",
    "maxLength": "up to {} characters",
    "format": "{}",
}

Kind = Literal["group", "choice", "integer", "number", "amount", "string", "json"]


@dataclass
class Field:
    form_name: str
    path: tuple[str, ...]
    kind: Kind
    value: Any
    node: Mapping[str, Any]
    optional: bool = False
    choices: list[Any] = field(default_factory=list)
    parts: list["Field"] = field(default_factory=list)

    @property
    def name(self) -> str:
        steps = (quote(step, errors="surrogatepass").replace(".", "%2E") for step in self.path)
        return ".".join([self.form_name, *steps])

    @property
    def key(self) -> str:
        """As `InvalidInput` names it."""
        return ".".join(self.path)

    @property
    def is_given(self) -> bool:
        return self.value is not ABSENT

    @property
    def is_fixed(self) -> bool:
        return self.is_given and (bool(self.node.get("readOnly")) or len(self.text) > _LONGEST)

    @cached_property
    def text(self) -> str:
        """What it holds until a person changes it."""
        if self.value is ABSENT or (self.value is None and self.kind not in ("json", "choice")):
            return ""
        if self.kind == "choice":
            return _ascii_json(self.value)
        plain = jsonable(self.value)
        if self.kind != "json":
            return plain if isinstance(plain, str) else json.dumps(plain)
        text = json.dumps(plain, ensure_ascii=False, indent=2)
        return text if visible(text) == text else json.dumps(plain, indent=2)

    @property
    def options(self) -> list[tuple[str, str]]:
        """Each choice as it is posted, and as it is shown."""
        shown = (one if isinstance(one, str) else json.dumps(one) for one in self.choices)
        return list(zip(map(_ascii_json, self.choices), shown, strict=True))

    def rows(self, text: str) -> int:
        """Enough to show all of it, or 0 if a single line does."""
        rows = sum(len(line) // _LINE + 1 for line in text.split("\n"))
        return rows if rows > 1 or self.kind == "json" else 0

    @property
    def hint(self) -> str:
        kind = {"integer": "a whole number", "string": "", "json": "JSON", "choice": ""}
        bounds = [words.format(self.node[at]) for at, words in _HINTS.items() if at in self.node]
        may_be_empty = "may be empty" * (self.optional and self.kind not in ("choice", "json"))
        if not self.is_given and self.node.get("default") is not None:
            may_be_empty = f"by default {json.dumps(self.node['default'], ensure_ascii=False)}"
        return ", ".join(filter(None, [kind.get(self.kind, "a number"), *bounds, may_be_empty]))

    def faults_among(self, faults: Mapping[str, str]) -> list[str]:
        """Its own, and those inside it that have no field."""
        inside = f"{self.key}." if self.path else ""
        found = [f"It {faults[self.key]}."] if self.key in faults else []
        if self.kind != "group":
            deeper = (name for name in faults if name.startswith(inside) and name != self.key)
            found += [f"{name} {faults[name]}." for name in deeper]
        return found


def form_of(schema: Mapping[str, Any] | None, value: Any = ABSENT, name: str = "value") -> Field:
    return _field(name, (), schema or {}, schema or {}, value, optional=False)


def changes(form: Field, posted: Mapping[str, str]) -> dict[str, Any]:
    """Of a group: the parts that were changed, each as a whole."""
    faults: dict[str, str] = {}
    read = {part.path[-1]: (part, _read(part, posted, faults)) for part in form.parts}
    _refuse(faults)
    return {name: value for name, (part, value) in read.items() if value is not part.value}


def entered(form: Field, posted: Mapping[str, str]) -> Any:
    faults: dict[str, str] = {}
    value = _read(form, posted, faults)
    _refuse(faults)
    if value is ABSENT:  # core then names each field that is needed
        return {} if form.kind == "group" and not form.optional else None
    return value


def _refuse(faults: dict[str, str]) -> None:
    if faults:
        raise InvalidInput("The form cannot be read", faults)


def _ascii_json(value: Any) -> str:
    return json.dumps(jsonable(value))


def _options(node: Any, root: Mapping[str, Any], depth: int = 0) -> list[dict[str, Any]]:
    """The alternatives that a schema allows, each with what the schema says of them all."""
    if not isinstance(node, Mapping) or depth > 8:
        return [{}]
    own = {k: v for k, v in node.items() if k not in ("$ref", "anyOf", "oneOf", "allOf")}
    if isinstance(node.get("$ref"), str):
        target: Any = root
        for step in node["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        inner = [target]
    elif isinstance(node.get("type"), list):
        return [{**own, "type": one} for one in node["type"]]
    else:
        inner = node.get("anyOf") or node.get("oneOf") or node.get("allOf") or []
    found = [one for part in inner[:16] for one in _options(part, root, depth + 1)][:16]
    return [{**one, **own} for one in found] or [own]


def _field(
    name: str,
    path: tuple[str, ...],
    node: Any,
    root: Mapping[str, Any],
    value: Any,
    *,
    optional: bool,
) -> Field:
    options = _options(node, root)
    kept = [one for one in options if one.get("type") != "null"]
    nullable = len(kept) < len(options)
    if value is not ABSENT and (members := _members(value)):
        # Of several kinds of object, it stays the one that it is.
        kept = [one for one in kept if members.keys() <= _described(one).keys()][:1] or kept
    node, types = (kept or options)[0], [one.get("type") for one in kept]
    made = Field(name, path, "json", value, node, optional or nullable)
    is_blank = value is ABSENT or value is None
    plain = None if is_blank else jsonable(value)
    if types == [None]:  # nothing is said of it
        types = ["amount" if isinstance(value, Decimal) else _TYPES.get(type(plain))]
    listed = [False, True] if types == ["boolean"] else node.get("enum")
    if len(kept) == 1 and isinstance(listed, list):
        made.kind, made.choices = "choice", [*listed, *[None] * (nullable and None not in listed)]
        if value is not ABSENT and made.text not in dict(made.options):
            made.choices.insert(0, plain)
    elif types in (["amount"], ["number", "string"]):  # the second is pydantic's for a Decimal
        made.kind = "amount" if is_blank or _NUMBER.fullmatch(str(plain)) else "json"
    elif types in (["integer"], ["number"]) and (is_blank or type(plain) in (int, float)):
        made.kind = types[0]
    elif types == ["string"] and (is_blank or _survives_a_form(plain)):
        made.kind = "string"
    elif types == ["object"] and len(path) < _DEEPEST and value is not None:
        made.parts = _parts(made, root)
        made.kind = "group" if made.parts else "json"
    return made


def _survives_a_form(plain: Any) -> bool:
    return isinstance(plain, str) and visible(plain) == plain


def _members(value: Any) -> Mapping[Any, Any] | None:
    return value if isinstance(value, Mapping) else fields_of(value)


def _described(node: Mapping[str, Any]) -> Mapping[str, Any]:
    return found if isinstance(found := node.get("properties"), Mapping) else {}


def _parts(group: Field, root: Mapping[str, Any]) -> list[Field]:
    described, required = _described(group.node), group.node.get("required") or ()
    given = {} if group.value is ABSENT else _members(group.value)
    if (
        given is None
        or len(given) > _MOST_PARTS
        or not all(isinstance(name, str) for name in given)
    ):
        return []
    left_out = described.keys() - given.keys() if given.keys() <= described.keys() else ()
    names = [*given, *(name for name in described if name in left_out)]
    return [
        _field(
            group.form_name,
            (*group.path, name),
            described.get(name),
            root,
            given.get(name, ABSENT),
            optional=name in left_out and name not in required,
        )
        for name in names
    ]


def _read(one: Field, posted: Mapping[str, str], faults: dict[str, str]) -> Any:
    if one.kind == "group":
        read = {part.path[-1]: _read(part, posted, faults) for part in one.parts}
        if all(read[part.path[-1]] is part.value for part in one.parts):
            return one.value
        return {name: value for name, value in read.items() if value is not ABSENT}
    text = posted.get(one.name, one.text)
    if text == one.text:
        return one.value
    if one.kind == "string":
        return _string(one, text)
    try:
        return _parsed(one, text.strip())
    except (json.JSONDecodeError, RecursionError) as error:
        faults[one.key] = f'is not JSON ({error}); text goes in "double quotes"'
    except ValueError as error:
        faults[one.key] = str(error)
    return one.value


def _parsed(one: Field, text: str) -> Any:
    if not text and one.is_given and not one.optional:
        raise ValueError("must not be empty")
    if not text:
        return None if one.is_given else ABSENT
    if one.kind in ("json", "choice"):
        return json.loads(text, parse_float=_float)
    return _number(one, text)


def _string(one: Field, text: str) -> Any:
    if one.value is not ABSENT:
        if "\n" not in one.text:  # Enter, pressed in a field that only its length made tall
            text = text.strip("\n")
        if text == one.text:
            return one.value
        return None if one.optional and not text else text
    # It has been copied from somewhere, perhaps out of the service's JSON.
    quoted = re.fullmatch(r'"([^"\\]*)"', text := text.strip())
    return quoted[1] if quoted else text or ABSENT


def _number(one: Field, text: str) -> Any:
    """What is no plain number stays text, for core to refuse: "1,500" is never guessed at."""
    if not _NUMBER.fullmatch(text):
        return None if text == "null" else text
    if one.kind == "amount" and not isinstance(one.value, int | float):
        return Decimal(text) if isinstance(one.value, Decimal) else text
    if text.lstrip("+-").isdecimal():
        return int(text)
    if one.kind == "integer":  # "1.000" may mean a thousand, and "150.00" dollars and not cents
        raise ValueError(f"must be a whole number in digits alone, not {text}")
    return text if one.kind == "amount" and _is_rounded(text) else _float(text)


def _is_rounded(text: str) -> bool:
    return Decimal(repr(float(text))) != Decimal(text)


def _float(text: str) -> float:
    if not _NUMBER.fullmatch(text) or _is_rounded(text):
        raise ValueError(f"cannot hold {text[:40]} exactly")
    return float(text)
