"""Take out of a preprocessed file those declarations of torch's headers that cannot matter to it.

A declaration or member stays if the remaining text spells its name, and so do all others of that name.
The table in docs/fast-compile.md lists the ways in which one can matter without being named.
"""

from __future__ import annotations

import re
from typing import Iterable, Iterator, NamedTuple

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
# The compiler looks these up by itself: for a range's loop, a structured binding or a coroutine.
_IMPLICIT = frozenset(
    {"begin", "end", "get", "tuple_size", "tuple_element"}
    | {"await_transform", "get_return_object_on_allocation_failure"}
)
_BARE_FORWARD = re.compile(
    r"(?:template\s*<(?:\s*(?:class|typename)\b[\s.]*\w*\s*,?)*>)?\s*(?:class|struct)\s"
)
_ON_THE_DEVICE = re.compile(r"\(\((?:device|shared)\)\)|\b(?:texture|surface)\b")
_HAS_A_BASE = re.compile(r"(?<!:):(?!:)")
_TEMPLATE = re.compile(r"template ?< ?[^ >]")
_NO_BODY = "{ throw 0; }"  # nvcc refuses this in device code, should a function turn out to be such


class _Placed(NamedTuple):
    stretch: int
    declaration: Declaration
    scope: tuple[str, ...]
    is_root: bool  # it stays, whatever the rest spells
    is_whole: bool  # if it stays, then with all its members and bodies


def pruned(stretches: list[Stretch], *, device: bool) -> str:
    """Return the text to compile. For a GPU arch, torch's host functions lose their bodies too."""
    virtual = {name for stretch in stretches for name in stretch.virtual_names}
    placed, namespaces = _placed(stretches, virtual, device=device)
    instantiated = {name for stretch in stretches for name in stretch.instantiated}
    search = _Search(placed, virtual, instantiated, device=device)
    search.open_up(namespaces)
    for stretch in stretches:
        search.take_in(stretch.mentions)
    kept = search.finish()
    cuts: list[list[tuple[int, int, str]]] = [[] for _ in stretches]
    for number, (stretch_number, declaration, _, _, is_whole) in enumerate(placed):
        if number not in kept:
            cuts[stretch_number].append((declaration.start, declaration.end, ""))
        elif device and not is_whole:
            body = declaration.host_body()
            cuts[stretch_number] += [(*body, _NO_BODY)] if body else []
    return "".join(map(_cut, stretches, map(sorted, cuts)))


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


def _placed(stretches: list[Stretch], virtual: set[str], *, device: bool) -> tuple[list[_Placed], set[str]]:
    """Return torch's declarations with their namespaces, and the namespaces that other text lies in."""
    placed, namespaces = [], {"std"}
    scopes: list[tuple[str, ...]] = [()]
    after_pragma = False
    for number, stretch in enumerate(stretches):
        if not stretch.is_torchs:
            namespaces.update(scopes[-1])
        for item in stretch.items:
            if isinstance(item, Declaration):
                is_whole = after_pragma or item.follows_a_pragma or bool(_ALWAYS_EMITTED.search(item.code))
                if item.declared.has_effect:
                    # A function stays for the GPU too, since an alias names it only in a string.
                    is_a_variable = bool(item.declared.names) and item.outline.endswith(";")
                    is_whole |= not (device and is_a_variable) or bool(_ON_THE_DEVICE.search(item.code))
                placed.append(_Placed(number, item, scopes[-1], is_whole, is_whole))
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
        placed[number] = placed[number]._replace(is_root=True, is_whole=True)
    for number in () if device else _emitting_vtables(placed, virtual):
        placed[number] = placed[number]._replace(is_root=True)
    return placed, namespaces


def _emitting_vtables(placed: list[_Placed], virtual: set[str]) -> Iterator[int]:
    """Find what may define a virtual function outside its class, which makes gcc emit the vtable."""
    may_have_one: dict[str, bool] = {}
    for number, (_, one, scope, _, _) in enumerate(placed):
        names, kind, owner, *_ = one.declared
        if kind in ("class", "alias") and names:
            is_plain = kind == "class" and "virtual" not in one.code and not _HAS_A_BASE.search(one.head)
            may_have_one[names[0]] = may_have_one.get(names[0], False) or not is_plain
        # pybind11 exports nothing, and each file that uses it has all its definitions.
        elif kind == "member" and may_have_one.get(owner, True) and scope[:1] != ("pybind11",):
            # A destructor or an operator can override one without a name in common.
            may_be_virtual = (
                "~" in one.outline if owner in names else not names or not virtual.isdisjoint(names)
            )
            if may_be_virtual and not _TEMPLATE.match(one.outline):
                yield number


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
            if spelled(one.code) and new & Spelled(one.code).words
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

    def __init__(
        self, placed: list[_Placed], virtual: set[str], instantiated: set[str], *, device: bool
    ) -> None:
        self._placed, self._virtual, self._instantiated, self._device = placed, virtual, instantiated, device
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
        for number, (_, declaration, scope, is_root, _) in enumerate(placed):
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
        """Return the numbers of what stays. The members of the classes that stay are added to the list."""
        while self._unread:
            placed = self._placed[self._unread.pop()]
            self.take_in(placed.declaration.mentions(without_host_body=self._device and not placed.is_whole))
            self.open_up(placed.scope)
            if placed.declaration.head:
                self._place_members(placed)
        return self._kept | self._befriended

    def _place_members(self, owner: _Placed) -> None:
        head = owner.declaration.head
        own_names = set(re.findall(r"\w+", head))
        is_whole = owner.is_whole or not self._instantiated.isdisjoint(owner.declaration.declared.names)
        for member in owner.declaration.members():
            number, (name,) = len(self._placed), member.declared.names or ("",)
            self._placed.append(_Placed(owner.stretch, member, owner.scope, False, is_whole))
            may_override = name in self._virtual and _HAS_A_BASE.search(head)
            if is_whole or not name or may_override or name in own_names or name in self._spelled:
                self._keep(number)
            else:
                self._by_name.setdefault(name, []).append(number)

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
            _, declaration, scope, *_ = self._placed[number]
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
