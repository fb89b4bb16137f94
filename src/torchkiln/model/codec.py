"""Dataclasses to and from JSON. A class with `SCHEMA` is a stored format, and its JSON has `schema`."""

import dataclasses
import json
import sys
import types
import typing
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from torchkiln.errors import BadInput

_T = TypeVar("_T")


def to_json(value: object) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if dataclasses.is_dataclass(value):
        fields = {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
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
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}", "restore the file, or make it again") from error
    return from_json(kind, value, str(path))


def _decode(kind: Any, value: object, source: str, where: str) -> Any:
    if kind is Any or kind is type(value):
        return value
    if kind is float and type(value) is int and abs(value) <= sys.float_info.max:
        return float(value)
    origin, arguments = _parts(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value, source, where)
    if origin is Literal and value in arguments:
        return value
    if origin in (tuple, list) and isinstance(value, list):
        return origin(_decode(arguments[0], item, source, where) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, source, repr(key)) for key, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _decode_fields(kind, value, source)
    raise _damaged(source, f"{where} has the wrong type or value")


def _decode_fields(kind: Any, value: dict[str, object], source: str) -> Any:
    if hasattr(kind, "SCHEMA"):
        schema = value.get("schema")
        if type(schema) is not int:
            raise _damaged(source, "it has no schema number")
        if schema > kind.SCHEMA:
            raise BadInput(f"{source} has schema {schema}, from a newer torchkiln", "upgrade torchkiln")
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
    }


def _damaged(source: str, cause: str) -> BadInput:
    return BadInput(f"{source} cannot be read: {cause}", "restore the file, or make it again")
