"""YAML whose text stays text, although conda-build first runs Jinja and its line selectors over it."""

import re
import sys
from typing import Any

import yaml

_PLAIN = re.compile(r"[\w.+=<>!~,*/ -]*", re.ASCII)
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if _PLAIN.fullmatch(text) else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def dump(value: dict[str, Any]) -> str:
    """Block style throughout: conda-build reads a flow-style list of variants as nothing."""
    text = yaml.dump(value, Dumper=_Dumper, sort_keys=False, width=sys.maxsize)
    return _QUOTED.sub(lambda quoted: re.sub(r"[{#\[]", _escape, quoted[0]), text)


def _escape(character: re.Match[str]) -> str:
    return f"\\x{ord(character[0]):02x}"
