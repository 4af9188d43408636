"""Annotations, as the descriptions that the extension encodes and decodes by."""

import dataclasses
import enum
import functools
import types
import typing
from typing import Annotated, Any, NamedTuple, TypeAlias

from ._errors import InvalidInput
from ._native import RemoteRead, RemoteReadWrite, RemoteWrite


class Width(NamedTuple):
    """Marks a number with the Rust type that it travels as."""

    tag: str


i8: TypeAlias = Annotated[int, Width("i8")]
i16: TypeAlias = Annotated[int, Width("i16")]
i32: TypeAlias = Annotated[int, Width("i32")]
i64: TypeAlias = Annotated[int, Width("i64")]
u8: TypeAlias = Annotated[int, Width("u8")]
u16: TypeAlias = Annotated[int, Width("u16")]
u32: TypeAlias = Annotated[int, Width("u32")]
u64: TypeAlias = Annotated[int, Width("u64")]
f32: TypeAlias = Annotated[float, Width("f32")]
f64: TypeAlias = Annotated[float, Width("f64")]

Description: TypeAlias = tuple[object, ...]

_TAGS: dict[object, str] = {
    Any: "any",
    types.NoneType: "none",
    bool: "bool",
    int: "i64",
    float: "f64",
    str: "str",
    bytes: "bytes",
    RemoteRead: "RemoteRead",
    RemoteWrite: "RemoteWrite",
    RemoteReadWrite: "RemoteReadWrite",
}


def describe(annotation: Any, within: tuple[type, ...] = ()) -> Description:
    """A tag and its parts. `within` has the dataclasses that the annotation is part of."""
    if annotation is None:
        return ("none",)
    origin, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated:
        widths = [mark for mark in parts[1:] if isinstance(mark, Width)]
        return (widths[0].tag,) if widths else describe(parts[0], within)
    if isinstance(annotation, typing.NewType):
        return describe(annotation.__supertype__, within)
    if origin in (typing.Union, types.UnionType) and len(parts) == 2 and types.NoneType in parts:
        return ("optional", describe(parts[1 - parts.index(types.NoneType)], within))
    if origin is list and len(parts) in (0, 1):
        return ("list", *(describe(part, within) for part in parts or [Any]))
    if origin is dict and len(parts) in (0, 2):
        return ("dict", *(describe(part, within) for part in parts or [Any, Any]))
    if origin is tuple and parts and ... not in parts:
        return ("tuple", [describe(part, within) for part in parts])
    if isinstance(annotation, type):
        if annotation in _TAGS:
            return (_TAGS[annotation],)
        if issubclass(annotation, enum.Enum):
            return ("enum", [(member.name, member) for member in annotation])
        if dataclasses.is_dataclass(annotation):
            return _describe_dataclass(annotation, within)
    raise InvalidInput(
        f"an Rpc cannot declare {annotation!r}; use a number, bool, str, bytes, None, a handle, "
        "list[T], dict[K, V], tuple[A, B], T | None, a dataclass, an Enum or Any"
    )


def _describe_dataclass(cls: type, within: tuple[type, ...]) -> Description:
    if cls in within:
        raise InvalidInput(f"{cls.__name__} contains itself; annotate that field as Any")
    try:
        hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    except NameError as error:
        raise InvalidInput(f"cannot read the annotations of {cls.__name__}: {error}") from None
    fields = [
        (field.name, describe(hints[field.name], (*within, cls)), _has_default(field))
        for field in _fields(cls)
    ]
    return ("dataclass", cls, fields)


def _has_default(field: dataclasses.Field[Any]) -> bool:
    missing = dataclasses.MISSING
    return field.default is not missing or field.default_factory is not missing


def _fields(cls: type) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(cls) if field.init]


@functools.lru_cache(maxsize=1024)
def field_names(cls: type) -> tuple[str, ...]:
    """The fields that travel, of a dataclass that no RPC has declared."""
    return tuple(field.name for field in _fields(cls))
