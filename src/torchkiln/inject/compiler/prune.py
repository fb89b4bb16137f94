"""Take out of a preprocessed file those declarations of torch's headers that cannot matter to it.

A declaration stays if the remaining text spells its name, and so do all others of that name. The table in
docs/fast-compile.md lists the ways in which one can matter without being named, and the rule for each.
"""

from __future__ import annotations

import re
from typing import Iterable, NamedTuple

from .declarations import Declared
from .preprocessed import (
    POSITIONAL_DIRECTIVE,
    Declaration,
    Spelled,
    Stretch,
    Unreadable,
)

_LAUNCHES = re.compile(r"<<<|\(\(global\)\)|cub\s*::|thrust\s*::\s*(?:cuda\b|device)")
_ALWAYS_EMITTED = re.compile(
    r"(?:__attribute__\s*\(\((?:[^()]|\([^()]*\))*?|gnu_*\s*::\s*)"
    r"\b_*(?:constant|managed|used|constructor|destructor|retain|alias|ifunc)_*\b|thrust\s*::"
)
# The compiler looks these up by itself: for a range's loop, and for a structured binding.
_IMPLICIT = frozenset({"begin", "end", "get", "tuple_size", "tuple_element"})
_BARE_FORWARD = re.compile(
    r"(?:template\s*<(?:\s*(?:class|typename)\b[\s.]*\w*\s*,?)*>)?\s*(?:class|struct)\s"
)
_NO_BODY = "{ throw 0; }"  # nvcc refuses this in device code, should a function turn out to be such


class _Placed(NamedTuple):
    stretch: int
    declaration: Declaration
    scope: tuple[str, ...]
    is_root: bool  # it stays as it is, whatever the rest spells


def pruned(stretches: list[Stretch], *, device: bool) -> str:
    """Return the text to compile. For a GPU arch, torch's host functions lose their bodies too."""
    placed, namespaces = _placed(stretches)
    search = _Search(placed, device=device)
    search.open_up(namespaces)
    for stretch in stretches:
        search.take_in(stretch.mentions)
    kept = search.finish()
    cuts: list[list[tuple[int, int, str]]] = [[] for _ in stretches]
    for number, (stretch_number, declaration, _, is_root) in enumerate(placed):
        if number not in kept:
            cuts[stretch_number].append((declaration.start, declaration.end, ""))
        elif device and not is_root:
            cuts[stretch_number] += [(start, end, _NO_BODY) for start, end in declaration.host_bodies()]
    return "".join(map(_cut, stretches, cuts))


def _cut(stretch: Stretch, cuts: list[tuple[int, int, str]]) -> str:
    """Apply the cuts. What remains keeps its line, and the pragmas that hold for a region stay."""
    parts, at = [], 0
    for start, end, replacement in cuts:
        parts += [stretch.text[at:start], replacement]
        if stretch.text.find("\n#", start, end) < 0:
            parts.append("\n" * stretch.text.count("\n", start, end))
        else:
            lines = stretch.text[start:end].split("\n")[1:]
            parts += [f"\n{line}" if POSITIONAL_DIRECTIVE.match(line) else "\n" for line in lines]
        at = end
    return "".join([*parts, stretch.text[at:]])


def _placed(stretches: list[Stretch]) -> tuple[list[_Placed], set[str]]:
    """Return torch's declarations with their namespaces, and the namespaces that other text lies in."""
    placed, namespaces = [], {"std"}
    scopes: list[tuple[str, ...]] = [()]
    after_pragma = False
    virtual = {name for stretch in stretches for name in stretch.virtual_names}
    for number, stretch in enumerate(stretches):
        if not stretch.is_torchs:
            namespaces.update(scopes[-1])
        for item in stretch.items:
            if isinstance(item, Declaration):
                is_emitted = _emits_a_vtable(item.declared, virtual) or bool(
                    _ALWAYS_EMITTED.search(item.code)
                )
                is_root = item.declared.has_effect or is_emitted or after_pragma or item.follows_a_pragma
                placed.append(_Placed(number, item, scopes[-1], is_root))
                after_pragma = False
            elif item is not None:
                scopes.append(scopes[-1] + item)
                namespaces.update(() if stretch.is_torchs else item)
            elif len(scopes) > 1:
                scopes.pop()
            else:
                raise Unreadable
        after_pragma = stretch.ends_in_a_pragma or (after_pragma and not stretch.code.strip())
    if len(scopes) > 1:
        raise Unreadable
    for number in _instantiating([one.declaration for one in placed]):
        placed[number] = placed[number]._replace(is_root=True)
    return placed, namespaces


def _emits_a_vtable(declared: Declared, virtual: set[str]) -> bool:
    """Tell whether this may define a virtual function outside its class, which makes gcc emit the vtable."""
    # A destructor or an operator can override one without a name in common.
    names, owner = declared.names, declared.kind == "member" and declared.needs
    return bool(owner) and (not names or owner in names or not virtual.isdisjoint(names))


def _instantiating(declarations: list[Declaration]) -> set[int]:
    """Find those that name a kernel, or a template with a variable, directly or through other templates.

    The compiler makes what they name although nothing uses them.
    """
    found = {number for number, one in enumerate(declarations) if _LAUNCHES.search(one.code)}
    new = {name for one in declarations for name in one.declared.spreads}
    new |= _templates_among(declarations, found)
    seen: set[str] = set()
    while new:
        seen |= new
        spelled = re.compile(rf"(?:{'|'.join(new)})\b").search
        users = {
            number
            for number, one in enumerate(declarations)
            if spelled(one.code) and new & one.mentions(without_host_bodies=False).words
        }
        found |= users
        new = _templates_among(declarations, users) - seen
    return found


def _templates_among(declarations: list[Declaration], numbers: set[int]) -> set[str]:
    templates = (
        declarations[number].declared for number in numbers if "template" in declarations[number].code
    )
    return {name for one in templates for name in ((one.needs,) if one.needs else one.names)}


class _Search:
    """Finds what the remaining text can reach: a declaration whose name is spelled, in open namespaces.

    A namespace is open once that text names it or lies in it, which covers argument-dependent lookup.
    """

    def __init__(self, placed: list[_Placed], *, device: bool) -> None:
        self._placed, self._device = placed, device
        self._kept: set[int] = set()
        self._befriended: set[int] = set()
        self._unread: list[int] = []
        self._open: set[str] = set()
        self._spelled: set[str] = set()
        self._by_name: dict[str, list[int]] = {}
        self._by_namespace: dict[str, list[int]] = {}
        self._forward: dict[tuple[str, ...], int] = {}
        by_kind: dict[str, set[str]] = {"class": set(), "alias": set()}
        unnamed = []
        for number, (_, declaration, scope, is_root) in enumerate(placed):
            names, kind, *_ = declaration.declared
            if kind in by_kind:
                by_kind[kind].update(names)
            if kind == "forward" and _BARE_FORWARD.match(declaration.code):
                self._forward.setdefault((*scope, names[0]), number)
            if is_root:
                self._keep(number)
            elif not names or kind == "namespace":
                unnamed.append(number)
            else:
                for name in names:
                    self._by_name.setdefault(name, []).append(number)
        # An alias may stand for a type that is also spelled otherwise.
        self._classes = by_kind["class"].difference(by_kind["alias"], *{one.scope for one in placed})
        self._admit(unnamed)
        self._spell(_IMPLICIT)

    def finish(self) -> set[int]:
        while self._unread:
            _, declaration, scope, is_root = self._placed[self._unread.pop()]
            self.take_in(declaration.mentions(without_host_bodies=self._device and not is_root))
            self.open_up(scope)
        return self._kept | self._befriended

    def take_in(self, mentions: Spelled) -> None:
        self._spell(mentions.words)
        self.open_up(mentions.namespaces)
        for namespace, name in mentions.friends:
            # `friend class space::Name;` gives no way to use the class, so `class Name;` is enough.
            if (namespace, name) in self._forward:
                self._befriended.add(self._forward[namespace, name])
            else:
                self._spell(frozenset([namespace, name]))
                self.open_up([namespace])

    def open_up(self, namespaces: Iterable[str]) -> None:
        for name in namespaces:
            if name not in self._open:
                self._open.add(name)
                self._admit(self._by_namespace.pop(name, ()))

    def _spell(self, words: frozenset[str]) -> None:
        new = words - self._spelled
        self._spelled |= new
        for word in new:
            self._admit(self._by_name.pop(word, ()))

    def _admit(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            _, declaration, scope, _ = self._placed[number]
            names, kind, needs, *_ = declaration.declared
            around = scope + names if kind == "namespace" else scope
            closed = next((name for name in around if name not in self._open), None)
            if closed:
                self._by_namespace.setdefault(closed, []).append(number)
            elif needs in self._classes and needs not in self._spelled:
                self._by_name.setdefault(needs, []).append(number)
            else:
                self._keep(number)

    def _keep(self, number: int) -> None:
        if number not in self._kept:
            self._kept.add(number)
            self._unread.append(number)
