"""glibc's dynamic loader, worked out on paper: what `dlopen` would find, and why it would fail."""

import copy
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Self

from torchkiln import process
from torchkiln.audit import libraries, names
from torchkiln.audit.placement import PlacedPackage
from torchkiln.binary import mangling
from torchkiln.errors import KilnError

ORIGIN = re.compile(r"\$ORIGIN\b|\$\{ORIGIN\}")


@dataclass(frozen=True)
class LoaderRules:
    """What differs between one machine, or one kind of audit, and another."""

    machine: str
    program: Path | None = None  # the interpreter, whose RPATH counts for every library
    library_path: tuple[Path, ...] = ()
    refuses_executable_stack: bool = False
    sees_python: bool = False  # its symbols can be looked up
    trusts_host: bool = True  # False for a file that is meant for other machines
    is_assumed: Callable[[str], bool] = lambda name: False  # there when it runs, but not here to read
    is_refused: Callable[[str], bool] = lambda name: False  # here, but not there when it runs
    is_ignored: Callable[[str], bool] = lambda name: False  # its symbols are not there when it runs


@dataclass(frozen=True)
class OldLibrary:
    needed_by: Path
    library: Path
    versions: tuple[str, ...]  # those that it lacks


@dataclass
class LoadFaults:
    missing: dict[str, Path] = field(default_factory=dict)  # each name, and the library that needs it
    unusable: list[Path] = field(default_factory=list)  # no library, or one for another machine
    too_old: list[OldLibrary] = field(default_factory=list)
    executable_stack: list[Path] = field(default_factory=list)
    undefined: dict[Path, set[str]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Loader:
    """One process's loaded libraries."""

    def __init__(self, placement: PlacedPackage, rules: LoaderRules) -> None:
        self._placement, self.rules = placement, rules
        self._by_name: dict[str, Path] = {}
        self._by_identity: dict[Path, Path] = {}
        # Only these lend their symbols to a library that does not link them.
        self._global: list[Path] = [rules.program] if rules.program and rules.sees_python else []

    def fork(self) -> Self:
        other = copy.copy(self)
        other._by_name, other._by_identity = dict(self._by_name), dict(self._by_identity)
        other._global = list(self._global)
        return other

    @property
    def loaded(self) -> list[Path]:
        return list(self._by_identity.values())

    def holds(self, path: Path) -> bool:
        return self._placement.identity(path) in self._by_identity

    def knows(self, name: str) -> bool:
        return name in self._by_name

    def adopt(self, paths: Iterable[Path]) -> None:
        """Take these as loaded, with all that they need."""
        queue = [path for path in paths if self._is_usable(path)]
        needed = {name for path in queue for name in self._placement.elf(path).needed}
        for path in queue:
            self._register(path, path.name if path.name in needed else None)
        for path in queue:
            for name in self._placement.elf(path).needed:
                if not self.knows(name) and (found := self._search(name, (path,))):
                    self._register(found, name)
                    queue.append(found)

    def make_global(self, path: Path) -> None:
        self._global = list(dict.fromkeys([*self._global, *self._closure(path)]))

    def find(self, name: str) -> Path | None:
        """What `dlopen(name)` would open."""
        return self._by_name.get(name) or self._search(name, ())

    def dlopen(self, path: Path, *, is_global: bool = False, symbols: bool = True) -> LoadFaults:
        """With RTLD_NOW, as Python and ctypes always ask. After a fault, nothing has been loaded."""
        faults, trial = LoadFaults(), self.fork()
        if not self.holds(path):
            new, unseen = trial._map(path, faults)
            trial._check_versions(new, faults)
            if symbols and new:
                trial._check_symbols(new, unseen, faults)
        if not faults:
            self._by_name, self._by_identity = trial._by_name, trial._by_identity
            if is_global:
                self.make_global(path)
        return faults

    def _map(self, path: Path, faults: LoadFaults) -> tuple[list[Path], list[str]]:
        """Load breadth first. Gives the new libraries, and the names that are taken on trust."""
        if not self._is_usable(path):
            faults.unusable.append(path)
            return [], []
        self._register(path)
        chains: list[tuple[Path, ...]] = [(path,)]
        unseen = []
        for chain in chains:
            library = chain[0]
            elf = self._placement.elf(library)
            if elf.executable_stack and self.rules.refuses_executable_stack:
                faults.executable_stack.append(library)
            for name in elf.needed:
                is_refused = self.rules.is_refused(name) and self._placement.member(library)
                found = None if is_refused else self._by_name.get(name) or self._search(name, chain)
                if found is None and self.rules.is_assumed(name):
                    unseen.append(name)
                elif found is None:
                    faults.missing.setdefault(name, library)
                elif not self._is_usable(found):
                    faults.unusable.append(found)
                else:
                    chains += [] if self.holds(found) else [(found, *chain)]
                    self._register(found, name)
        return [chain[0] for chain in chains], unseen

    def _is_usable(self, path: Path) -> bool:
        elf = self._placement.elf(path)
        return elf.is_shared and elf.machine == self.rules.machine

    def _register(self, path: Path, asked_as: str | None = None) -> None:
        path = self._by_identity.setdefault(self._placement.identity(path), path)
        for name in filter(None, (asked_as, self._placement.elf(path).soname)):
            self._by_name.setdefault(name, path)

    def _search(self, name: str, chain: tuple[Path, ...]) -> Path | None:
        """`chain` is the library that needs `name`, the one that needed that, and so on."""
        for candidate in self._candidates(name, chain):
            found = self._placement.find(candidate)
            if found and not self._placement.is_for_another_machine(found, self.rules.machine):
                return found
        return None

    def _candidates(self, name: str, chain: tuple[Path, ...]) -> Iterator[Path]:
        rules, elf_of = self.rules, self._placement.elf
        if "/" in name:
            yield from self._expand([name], chain[0] if chain else None)
            return
        runpath_owner = chain[0] if chain and elf_of(chain[0]).is_runpath else None
        for library in () if runpath_owner else (*chain, *filter(None, [rules.program])):
            if not elf_of(library).is_runpath:
                yield from (folder / name for folder in self._expand(elf_of(library).rpath, library))
        yield from (folder / name for folder in rules.library_path)
        if runpath_owner:
            yield from (folder / name for folder in self._expand(elf_of(runpath_owner).rpath, runpath_owner))
        if rules.trusts_host or names.is_system(name):
            yield from _system_candidates(name, rules.machine)

    def _expand(self, entries: Iterable[str], owner: Path | None) -> Iterator[Path]:
        """An entry that is relative to the working folder leads nowhere for most callers."""
        on_host = self.rules.trusts_host or (owner and not self._placement.member(owner))
        for entry in entries:
            if owner and (origin := ORIGIN.match(entry)):
                yield Path(f"{owner.parent}{entry[origin.end() :]}")
            elif entry.startswith("/") and on_host:
                yield Path(entry)

    def _check_versions(self, new: list[Path], faults: LoadFaults) -> None:
        for library in new:
            for name, versions in self._placement.elf(library).versions.items():
                provider = self._by_name.get(name)
                if provider is None or (names.is_system(name) and not self.rules.trusts_host):
                    continue
                # The loader accepts a library that has no versions at all.
                defined = self._placement.elf(provider).defined_versions
                if defined and (lacking := tuple(v for v in versions if v not in defined)):
                    faults.too_old.append(OldLibrary(library, provider, lacking))

    def _check_symbols(self, new: list[Path], unseen: list[str], faults: LoadFaults) -> None:
        scope = dict.fromkeys([*self._closure(new[0]), *self._global])
        absent = {*faults.missing, *unseen, *(path.name for path in faults.unusable)}
        for library in (path for path in new if not names.is_system(path.name)):
            elf = self._placement.elf(library, symbols=True)
            wanted = libraries.foreign_symbols(elf, python=self.rules.sees_python) - elf.weak
            left = {symbol for symbol in wanted if elf.bound_to.get(symbol) not in absent}
            for provider in (path for path in scope if left and not self.rules.is_ignored(path.name)):
                left -= self._placement.elf(provider, symbols=True).defined
            for name in absent:
                left = {symbol for symbol in left if not _may_define(name, symbol)}
            if left:
                faults.undefined[library] = left

    def _closure(self, path: Path) -> list[Path]:
        queue = [self._by_identity.get(self._placement.identity(path), path)]
        for library in queue:
            needed = (self._by_name.get(name) for name in self._placement.elf(library).needed)
            queue += [found for found in dict.fromkeys(needed) if found and found not in queue]
        return queue


def _may_define(library: str, symbol: str) -> bool:
    """Judged by names, for a library that is not here to read."""
    if names.is_torch(library):
        return mangling.is_torch(symbol) and (not names.is_torch_cuda(library) or "cuda" in symbol.lower())
    if pattern := names.symbol_pattern(library):
        return re.match(pattern, symbol) is not None
    return not mangling.is_torch(symbol)


def _system_candidates(name: str, machine: str) -> list[Path]:
    """In the loader's order. A library in a folder of ld.so.conf counts only once ldconfig has seen it."""
    multiarch = f"lib/{machine}-linux-gnu"
    folders = (multiarch, "lib") if Path("/usr", multiarch).is_dir() else ("lib64",)
    built_in = (Path(root, folder, name) for folder in folders for root in ("/", "/usr"))
    return [*_in_ld_cache().get(name, ()), *built_in]


@cache
def _in_ld_cache() -> dict[str, list[Path]]:
    ldconfig = shutil.which("ldconfig", path="/sbin:/usr/sbin:/usr/bin") or "ldconfig"
    try:
        listing = process.run([ldconfig, "-p"], timeout=30).stdout
    except KilnError:
        return {}
    found: dict[str, list[Path]] = {}
    for name, path in re.findall(r"^\s+(\S+) \(.*\) => (/.*)$", listing, re.MULTILINE):
        found.setdefault(name, []).append(Path(path))
    return found
