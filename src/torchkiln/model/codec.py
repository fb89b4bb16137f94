"""Dataclasses to and from JSON. A class with `SCHEMA` is a stored format, and its JSON has `schema`."""

import dataclasses
import json
import os
import sys
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from torchkiln.errors import BadInput
from torchkiln.model.torch import FormatName
from torchkiln.model.variant import Variant

_T = TypeVar("_T")
_MAX_BYTES = 64 * 10**6
_FROM_TEXT: dict[object, Callable[[str], object]] = {Variant: Variant.parse, FormatName: FormatName}


class NewerSchema(BadInput):
    """The file is sound, and must not be taken for a damaged one."""


def to_json(value: object) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Variant):
        return str(value)
    if dataclasses.is_dataclass(value):
        kind: Any = type(value)
        fields = {name: to_json(getattr(value, name)) for name in _fields(kind)}
        for name, default in _omitted_defaults(kind):
            if getattr(value, name) == default:
                del fields[name]
        return {"schema": value.SCHEMA, **fields} if hasattr(value, "SCHEMA") else fields
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    return value


def from_json(kind: type[_T], value: object, source: str) -> _T:
    """Check `value` against the annotations of `kind`. Unknown keys are ignored; `source` is for errors."""
    return typing.cast(_T, _decode(kind, value, source, "its content"))


def read_json(kind: type[_T], path: Path) -> _T:
    return from_json(kind, loads(read_limited(path), str(path)), str(path))


def read_limited(path: Path) -> bytes:
    """Read a file that ought to be small, and refuse a large one before it fills the memory."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device
        content = file.read(size or _MAX_BYTES + 1) if size <= _MAX_BYTES else b""
    if max(size, len(content)) > _MAX_BYTES:
        raise BadInput(
            f"{path} is larger than 64 MB, the limit for such a file", "check that it is the right one"
        )
    return content


def loads(content: bytes, source: str) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{source} is not valid JSON: {error}", "restore the file, or make it again"
        ) from error


def dumps(value: object) -> bytes:
    return (json.dumps(to_json(value), indent=2) + "\n").encode()


def check_schema(value: object, newest: int, source: str) -> dict[str, Any]:
    if not isinstance(value, dict) or type(value.get("schema")) is not int:
        raise _damaged(source, "it has no schema number")
    if value["schema"] > newest:
        raise NewerSchema(
            f"{source} has schema {value['schema']}, from a newer torchkiln", "upgrade torchkiln"
        )
    return value


def _decode(kind: Any, value: object, source: str, where: str) -> Any:
    if kind is Any or kind is type(value):
        return value
    if kind is float and type(value) is int and abs(value) <= sys.float_info.max:
        return float(value)
    if kind in _FROM_TEXT and isinstance(value, str):
        with suppress(ValueError):
            return _FROM_TEXT[kind](value)
    origin, arguments = _parts(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value, source, where)
    if origin is Literal and value in arguments:
        return value
    if origin in (tuple, list) and isinstance(value, list):
        return origin(_decode(arguments[0], item, source, where) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, source, repr(key)) for key, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict) and kind not in _FROM_TEXT:
        return _decode_fields(kind, value, source)
    raise _damaged(source, f"{where} has the wrong type or value")


def _decode_fields(kind: Any, value: dict[str, object], source: str) -> Any:
    if hasattr(kind, "SCHEMA"):
        check_schema(value, kind.SCHEMA, source)
    found = {}
    for name, (hint, required) in _fields(kind).items():
        if name in value:
            item = value[name]
            found[name] = item if hint is type(item) else _decode(hint, item, source, repr(name))
        elif required:
            raise _damaged(source, f"{name!r} is missing")
    return kind(**found)


@cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


@cache
def _fields(kind: Any) -> dict[str, tuple[Any, bool]]:
    hints = typing.get_type_hints(kind)
    return {
        field.name: (hints[field.name], field.default is field.default_factory is dataclasses.MISSING)
        for field in dataclasses.fields(kind)
        if field.metadata.get("stored", True)
    }


@cache
def _omitted_defaults(kind: Any) -> list[tuple[str, object]]:
    return [(one.name, one.default) for one in dataclasses.fields(kind) if one.metadata.get("omit_default")]


def _damaged(source: str, cause: str) -> BadInput:
    return BadInput(f"{source} cannot be read: {cause}", "restore the file, or make it again")
