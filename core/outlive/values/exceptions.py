"""Exceptions taken apart and put together, without running their own constructors."""

import contextlib
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, NoReturn, cast

from pydantic_core import PydanticCustomError, ValidationError

from outlive.errors import OutliveError, UnreadableValue
from outlive.values.classes import classes_called
from outlive.values.masking import mask_text
from outlive.values.objects import set_attributes

_BASE: Any = vars(BaseException)  # its descriptors, which a frozen dataclass cannot refuse


class RecordedError(OutliveError):
    """Stands in, on replay, for an exception whose class is no longer to be found."""


class Lost:
    """Stands for what could not be stored. Any use of it raises, so no branch rests on it."""

    __slots__ = ("_place",)

    def __init__(self, place: str) -> None:
        self._place = place

    def __repr__(self) -> str:
        return f"<{self._place}, not stored>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # printing a traceback looks for these
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UnreadableValue(
            f"{self._place} could not be stored with the exception, so a replay cannot read it. "
            "Read it inside the step, and return or raise what the handler needs."
        )

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse
    __str__ = __format__ = __bytes__ = __int__ = __float__ = __index__ = __call__ = _refuse
    __len__ = __iter__ = __contains__ = __getitem__ = __enter__ = __exit__ = _refuse
    __class__ = property(_refuse)  # `isinstance` asks for it


def message_of(error: BaseException) -> str | None:
    try:
        return mask_text(str(error))
    except Exception:
        return None


def args_of(error: BaseException) -> tuple[Any, ...]:
    return own(error, "args")  # type: ignore[no-any-return]


def own(error: BaseException, name: str) -> Any:
    """What `BaseException` keeps under this name, whatever the error's class has put before it."""
    return _BASE[name].__get__(error)


def members_of(error: BaseException) -> dict[str, Any]:
    """What its builtin classes keep outside `__dict__`, such as `errno`. Unset ones read None."""
    found = {name: member.__get__(error) for name, member in _members(type(error)).items()}
    if isinstance(error, BlockingIOError) and hasattr(error, "characters_written"):
        found["characters_written"] = error.characters_written
    return {name: value for name, value in found.items() if value is not None}


def reduced(error: BaseException) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments and state that it offers to pickle. The callable is never used."""
    with contextlib.suppress(Exception):
        _, arguments, *rest = cast(tuple[Any, ...], error.__reduce__())
        return tuple(arguments), rest[0] if rest and type(rest[0]) is dict else {}
    return args_of(error), {}


def needed_to_create(error: BaseException) -> list[Any]:
    """What an extension's exception can only be given as it is created."""
    if isinstance(error, ValidationError):
        return [error.title, error.errors(include_url=False), *reduced(error)[0][2:]]
    return [] if _creator(type(error)).__module__ == "builtins" else list(reduced(error)[0])


def rebuild(node: dict[str, Any]) -> BaseException:
    cls = class_for(node["classes"], node.get("script"))
    error = _assemble(cls, node)
    message = node.get("message")
    # An address in the text differs in every process, so nothing can rest on it.
    if type(message) is str and " at 0x" not in message and message_of(error) != message:
        with contextlib.suppress(TypeError):  # a class may be final
            return _assemble(_stand_in(cls.__module__, cls.__qualname__, [cls], message), node)
    return error


def class_for(names: list[list[str]], script: str | None = None) -> type[BaseException]:
    """The first of these classes, or one of its name that the same `except` clauses catch.

    A class that is defined in a function exists once for each call, and any of them may be the
    handler's.
    """
    found = [
        [cls for cls in classes_called(":".join(name), script) if _is_real(cls)] for name in names
    ]
    if len(found[0]) == 1:
        return found[0][0]
    bases: list[type] = []
    for cls in (cls for twins in found for cls in twins):
        if not any(issubclass(base, cls) for base in bases):
            bases.append(cls)
    module, qualname = names[0]
    if not bases:
        bases = [Exception if "<locals>" in qualname else RecordedError]
    try:
        return _stand_in(module, qualname, bases)
    except TypeError:  # their slots conflict
        return bases[0]


def create(cls: type[BaseException], *arguments: Any) -> BaseException:
    if issubclass(cls, ValidationError):
        title, lines, *options = arguments
        return cls.from_exception_data(title, [_line(one, options) for one in lines], *options)
    return _creator(cls).__new__(cls, *arguments)  # type: ignore[no-any-return]


def _assemble(cls: type[BaseException], node: dict[str, Any]) -> BaseException:
    error = create(cls, *node.get("create", ()))
    args = tuple(node["v"])
    if "listed" in node:
        inner = node["create"][1]
        args += (tuple(inner) if node["listed"] == "tuple" else inner,)
    _BASE["args"].__set__(error, args)
    members = _members(cls)
    for name, value in node.get("members", {}).items():
        if name in members:
            members[name].__set__(error, value)
        else:
            setattr(error, name, value)
    set_attributes(error, node.get("state", {}))
    cause = node.get("cause")
    _BASE["__cause__"].__set__(error, cause)
    _BASE["__context__"].__set__(error, node.get("context", cause))
    _BASE["__suppress_context__"].__set__(error, node["suppress"])
    return error


def _line(line: dict[str, Any], options: list[Any]) -> Any:
    """Pydantic writes the message of an error type that it knows. Any other brings its own."""
    with contextlib.suppress(KeyError, TypeError):
        known: Any = line
        [again] = ValidationError.from_exception_data("", [known], *options).errors()
        if again["msg"] == line["msg"]:
            return line
    return line | {"type": PydanticCustomError(line["type"], line["msg"], line.get("ctx"))}


def _creator(cls: Any) -> Any:
    """The nearest class whose `__new__` is not written in Python."""
    while not isinstance(vars(cls).get("__new__"), BuiltinFunctionType):
        cls = cls.__base__
    return cls


def _members(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for parent in cls.__mro__
        if parent.__module__ == "builtins" and parent not in (BaseException, BaseExceptionGroup)
        for name, member in vars(parent).items()
        if isinstance(member, MemberDescriptorType)
    }


def _is_real(cls: type) -> bool:
    return issubclass(cls, BaseException) and "_stands_in" not in vars(cls)


def _stand_in(
    module: str, qualname: str, bases: list[type], message: str | None = None
) -> type[BaseException]:
    body: dict[str, Any] = {"__module__": module, "__qualname__": qualname, "_stands_in": True}
    if message is not None:
        body["__str__"] = lambda _: message
    return type(qualname.rpartition(".")[2], tuple(bases), body)
