"""What a tool declares of its parameters: their schema for an approver, and a check of an edit."""

import contextlib
import functools
import inspect
import json
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from types import GenericAlias
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from outlive import values
from outlive.effects.annotations import adapter_of, annotations_of, schema_of
from outlive.values import freshness, schemas
from outlive.values.kinds import fields_of

_JSON = (str, int, float, dict, list)


@dataclass(frozen=True)
class Signature:
    """What is known of a tool's parameters. Nothing is worked out until a person is asked."""

    source: Any = None
    """The tool's function, or the pydantic model of its arguments."""
    schema: Mapping[str, Any] | None = None
    """As the model is shown it. An approver may also set what it lists and the call left out."""
    _: KW_ONLY
    validate: Callable[[dict[str, Any]], object] | None = None
    """The framework's own check of all the arguments, which raises."""
    converts: bool = False
    """The tool gets an edit as `typed` gives it. Otherwise its framework converts it from JSON."""
    editable: bool = True

    def accepts(self, args: Mapping[str, Any], without: Collection[str] = ()) -> dict[str, Any]:
        """For `Wait.accepts`. A parameter of no known type has an empty schema."""
        if not self.editable:
            return {"type": "object", "properties": {name: {"readOnly": True} for name in args}}
        given = self.schema or {}
        listed, properties = given.get("properties") or {}, {}
        defined: dict[str, Any] = {}
        offered = {*args, *(name for name in listed if name not in without)}
        for name in (name for name in {**listed, **self._fields, **args} if name in offered):
            own = dict(listed[name]) if isinstance(listed.get(name), Mapping) else {}
            # A framework's schema may leave out constraints, or require what has a default.
            if (field := self._field(name)) and (exact := self._schema_of(field, defined)):
                own = {k: own[k] for k in ("title", "description", "default") if k in own} | exact
            properties[name] = own
        kept = {key: given[key] for key in ("$schema", "definitions") if key in given}
        required = [name for name in properties if name in args and self._is_required(name)]
        whole = {"type": "object", "properties": properties, "required": required}
        defined = {**(given.get("$defs") or {}), **defined}
        return kept | whole | ({"$defs": defined} if defined else {})

    def typed(self, args: Mapping[str, Any], edits: Mapping[str, Any]) -> dict[str, Any]:
        """The edits of parameters that have a type, as the tool is to get them.

        Raises `ValueError`, in words for the approver, if the tool's own validators refuse one.
        """
        given = {name: over(args.get(name), value) for name, value in edits.items()}
        found: dict[str, Any] = {}
        if _is_model(self.source):
            with _blaming(edits):
                model = self.source.model_validate({**args, **given}, by_name=self.converts or None)
                found = {name: getattr(model, name) for name in edits if self._field(name)}
        for name in (name for name in edits if name not in found):
            if (field := self._field(name)) and (adapter := _adapter(field)):
                with _blaming(edits, name):
                    found[name] = _validated(adapter, given[name], self.converts or None)
                    if type(found[name]) in type(args.get(name)).__mro__[1:-1]:
                        found[name] = _in_subclass(args[name], given[name], found[name])
        for name, value in found.items():
            _check_numbers(name, args.get(name), edits[name], value, converts=self.converts)
        if self.validate is not None:
            with _blaming(edits):
                self.validate({**args, **given})
        if self.schema and self.source is None:
            _check_together(self.schema, args, given)
        return found if self.converts else {}

    def problem(self, args: Mapping[str, Any], edits: Mapping[str, Any]) -> str | None:
        try:
            self.typed(args, edits)
        except ValueError as error:
            return str(error)
        return None

    def _field(self, name: str) -> FieldInfo | None:
        return self._fields.get(name) or (None if self.schema else self._fields.get("**"))

    def _is_required(self, name: str) -> bool:
        if (field := self._fields.get(name)) is not None:
            return field.is_required()
        return name in (self.schema or {}).get("required", ())

    @functools.cached_property
    def _fields(self) -> dict[str, FieldInfo]:
        if _is_model(self.source):
            return dict(self.source.model_fields)
        found: dict[str, FieldInfo] = {}
        with contextlib.suppress(TypeError, ValueError):  # it has no signature
            kinds = annotations_of(self.source)
            for name, one in inspect.signature(self.source).parameters.items():
                kind = kinds[name]
                if kind is one.empty or isinstance(kind, str):
                    kind = Any
                if one.kind is one.VAR_POSITIONAL:
                    kind = GenericAlias(tuple, (kind, ...))
                elif one.default is None and self.converts and kind is not Any:
                    kind = typing.Optional[kind]  # noqa: UP045
                default = ... if one.default is one.empty else one.default
                field = FieldInfo.from_annotated_attribute(kind, default)
                found["**" if one.kind is one.VAR_KEYWORD else name] = field
        return found

    def _schema_of(self, field: FieldInfo, defined: dict[str, Any]) -> dict[str, Any] | None:
        if (schema := schema_of(field.rebuild_annotation())) is None:
            return None
        # A model is shown with the names of its fields, whatever aliases it takes.
        by_name = self.converts and schema_of(field.rebuild_annotation(), by_alias=False)
        if by_name and by_name != schema:
            schema = {"anyOf": [_hoisted(by_name, defined), _hoisted(schema, defined)]}
        schema = _hoisted(schema, defined)
        return schema | ({"description": field.description} if field.description else {})


def _hoisted(schema: dict[str, Any], defined: dict[str, Any]) -> dict[str, Any]:
    """`schema` with its definitions moved to `defined`, where a namesake may be already."""
    while any(defined.get(name, own) != own for name, own in schema.get("$defs", {}).items()):
        schema = json.loads(json.dumps(schema).replace('"#/$defs/', '"#/$defs/_'))
        schema["$defs"] = {f"_{name}": own for name, own in schema["$defs"].items()}
    defined |= schema.pop("$defs", {})
    return schema


def over(shown: Any, edited: Any) -> Any:
    """`with_defaults`, and with the very parts that were shown wherever they have not changed.

    Read back from JSON, bytes would be their base64, and a model would be validated twice.
    """
    if type(edited) in _JSON and values.canonical(shown) == values.canonical(edited):
        return shown
    if isinstance(shown, list | tuple) and isinstance(edited, list):
        if len(shown) == len(edited):
            return [over(*pair) for pair in zip(shown, edited, strict=True)]
        known = {values.canonical(item): item for item in shown}
        return [over(known.get(values.canonical(item)), item) for item in edited]
    fields = shown if isinstance(shown, dict) else fields_of(shown)
    if fields is None or not isinstance(edited, dict):
        return edited
    kept = {name: fields[name] for name in freshness.factory_fields(shown)}
    return kept | {name: over(fields.get(name), item) for name, item in edited.items()}


def with_defaults(shown: Any, edited: Any) -> Any:
    """A fresh default that an edit leaves out stays as it was shown."""
    if isinstance(shown, list | tuple) and isinstance(edited, list) and len(shown) == len(edited):
        return [with_defaults(*pair) for pair in zip(shown, edited, strict=True)]
    fields = shown if isinstance(shown, dict) else fields_of(shown)
    if fields is None or not isinstance(edited, dict):
        return edited
    kept = {name: fields[name] for name in freshness.factory_fields(shown)}
    return kept | {name: with_defaults(fields.get(name), item) for name, item in edited.items()}


def reason_of(error: Exception, *path: str, among: Collection[str] | None = None) -> str:
    """What a validator has said, on one line. With `among`, only of those fields or of all."""
    if not isinstance(error, ValidationError):
        return ": ".join([*path, str(error) or type(error).__name__])
    faults = []
    for one in error.errors():
        where = [*path, *map(str, one["loc"])]
        if among is None or not where or where[0] in among:
            words = one["msg"].removeprefix("Value error, ")
            faults.append(f"{'.'.join(where)}: {words}" if where else words)
    return "; ".join(faults)


@contextlib.contextmanager
def _blaming(edits: Collection[str], *path: str) -> typing.Iterator[None]:
    try:
        yield
    except Exception as error:  # a validator may raise anything
        if words := reason_of(error, *path, among=edits):
            raise ValueError(words) from error


def _check_together(
    schema: Mapping[str, Any], args: Mapping[str, Any], edits: Mapping[str, Any]
) -> None:
    """`accepts` has each argument's own rules, but not those that relate one to another."""
    before, after = (schemas.faults(schema, values.plain(one)) for one in (args, {**args, **edits}))
    for name, fault in after.items():
        if name not in before and name.partition(".")[0] not in edits:
            raise ValueError(f"{name or 'the call'} {fault}")


def _in_subclass(shown: Any, given: Any, typed: Any) -> Any:
    """The declared class would drop the fields that the shown one adds."""
    is_model = fields_of(shown) is not None and isinstance(given, dict)
    return _validated(adapter_of(type(shown)), given, by_name=True) if is_model else typed


def _check_numbers(name: str, shown: Any, entered: Any, typed: Any, *, converts: bool) -> None:
    """A validator may scale an amount that it has scaled before, and a float may overflow."""
    for path, fault in schemas.not_finite(typed, name).items():
        raise ValueError(f"{path} {fault}")
    if not converts or (isinstance(shown, dict) and not isinstance(typed, dict)):
        return  # the call as it was shown would be validated too
    before, after = _numbers(values.plain(shown), name), _numbers(values.plain(typed), name)
    for path, number in _numbers(values.plain(entered), name).items():
        # A model's validators have the say on those of its fields that the approver has set.
        if after.get(path, number) != number and (path == name or before.get(path) == number):
            raise ValueError(f"{path} would be sent as {after[path]}, not as {number}")


def _numbers(plain: Any, path: str) -> dict[str, int | float]:
    if not isinstance(plain, dict | list):
        return {path: plain} if type(plain) in (int, float) else {}
    parts = plain.items() if isinstance(plain, dict) else enumerate(plain)
    return {k: v for key, part in parts for k, v in _numbers(part, f"{path}.{key}").items()}


def _validated(adapter: TypeAdapter[Any], value: Any, by_name: bool | None) -> Any:
    try:
        return adapter.validate_python(value, by_name=by_name)
    except ValidationError:  # a strict type takes a date's text only from JSON
        with contextlib.suppress(ValidationError):
            return adapter.validate_json(values.canonical(value), by_name=by_name)
        raise


def _adapter(field: FieldInfo) -> TypeAdapter[Any] | None:
    kind = field.rebuild_annotation()
    return adapter_of(kind) if schema_of(kind) else None


def _is_model(source: Any) -> bool:
    return isinstance(source, type) and issubclass(source, BaseModel)
