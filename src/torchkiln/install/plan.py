"""Sort what is asked for into ordinary packages, an index's wheels and builds, for one environment."""

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.specifiers import SpecifierSet

from torchkiln import report
from torchkiln.audit.environment import Environment
from torchkiln.build.sources import fetch, git
from torchkiln.doctor import machine
from torchkiln.errors import BadInput, Failed, KilnError
from torchkiln.index import catalogue
from torchkiln.install import from_index, keeping, origin, repository, wanted
from torchkiln.install.installers import Installer
from torchkiln.install.local_build import BuildChoices, LocalBuild
from torchkiln.install.own_torch import FAMILY, OwnTorch, pinned_version
from torchkiln.install.repository import Use
from torchkiln.install.resolver import Candidate, Resolution, Resolver
from torchkiln.install.wanted import Request, Wanted
from torchkiln.model import platforms, requirements
from torchkiln.packages.installed import Distribution
from torchkiln.recipes import load
from torchkiln.store import failures

_COMPILES = re.compile(r"ext.modules|(?i:cmake|meson)|scikit.build|tool\.torchkiln")


@dataclass(frozen=True)
class Wish:
    """How the user wants things installed."""

    choices: BuildChoices
    index: str | None = None
    may_build: bool = False
    dry_run: bool = False

    @property
    def dependencies(self) -> bool:
        return self.choices.options.dependencies


class Plan:
    """What is to be installed. It grows as wheels turn out to require more."""

    def __init__(self, wish: Wish, request: Request, installer: Installer, stack: ExitStack) -> None:
        self.wish, self.installer, self._stack = wish, installer, stack
        python, present = installer.python, installer.distributions()
        self.own = OwnTorch(python.torch, python.python, present) if python.torch else None
        self.builds: list[LocalBuild] = []  # still to be made
        self.offers: list[from_index.Offer] = []
        self.current: list[tuple[LocalBuild, Distribution]] = []  # releases that are installed already
        self.failures = dict(request.failures)
        self.provided: dict[str, LocalBuild | None] = {}  # all names that the installer must leave alone
        self._is_lone = len(request.wanted) == 1
        distrusted: dict[str, str] = {}
        if self.own:
            kept = [one for one in self.own.sift(request.constraints, {}) if one.name not in FAMILY]
            request = replace(request, wanted=self.own.sift(request.wanted, distrusted), constraints=kept)
        self.resolver = Resolver(
            installer, request, self.own, may_build=wish.may_build, dependencies=wish.dependencies
        )
        self.resolver.distrusted |= distrusted
        self.resolver.unfit |= self.misfits(one.name for one in request.wanted)
        self.resolver.unfit |= {
            one.name
            for one in request.wanted
            if keeping.was_built_otherwise(present.get(one.name), one, wish.choices)
        }

    @cached_property
    def _machine(self) -> machine.Machine:
        return machine.examine(self.installer.python)

    def machine(self) -> machine.Machine:
        """Describe the machine, with the packages that are installed by now."""
        known, python = self._machine, self.installer.python
        return replace(known, environment=Environment(python.site_packages, python, lambda: known.imported))

    def misfits(self, among: Iterable[str]) -> set[str]:
        """Return those of these names that are installed, and do not fit this torch or GPU."""
        return keeping.misfits({*among}, self.installer.distributions(), self.machine) if self.own else set()

    @contextmanager
    def attempting(self, subject: str) -> Iterator[None]:
        """Note a failure, so that the rest goes on."""
        try:
            yield
        except (KilnError, OSError) as error:
            self.failures[subject] = error if isinstance(error, KilnError) else failures.from_os_error(error)

    def resolve(self, asked: Sequence[Wanted]) -> Resolution:
        """Take on what torchkiln must provide, and resolve the rest."""
        ordinary, taken = [], set()
        # A folder comes before the index's package of its name.
        for one in sorted(asked, key=lambda one: not one.url):
            with ExitStack() as stack:
                # A mistake on the command line stops everything, before anything has changed.
                if one.by != "command":
                    stack.enter_context(self.attempting(one.name or str(one)))
                if one.name in self.provided or self._take(one):
                    taken.add(one.name)
                else:
                    ordinary.append(one)
        found = self.resolver.resolve(ordinary, {*self.provided, *self.failures}, self._claim)
        if mistaken := [one.name for one in ordinary if one.by == "command" and one.name in found.failures]:
            raise found.failures[mistaken[0]]
        found.left = ordinary
        found.claimed |= taken | ({one.name for one in asked} & self.failures.keys())
        self.failures |= found.failures
        return found

    def requirements(self, lines: Iterable[str], extras: Iterable[str], name: str) -> list[Wanted]:
        """Return those of a package's requirements that apply here, and are to be installed."""
        if not self.wish.dependencies:
            return []
        python, stated = (
            self.installer.python.python,
            map(requirements.parse, filter(requirements.is_valid, lines)),
        )
        applying = (
            one
            for one in stated
            if any(requirements.applies(one, python, extra=extra) for extra in ("", *extras))
        )
        found = [replace(wanted.of(one), by="package", place=f"required by {name}") for one in applying]
        own = [one for one in found if one.name == name]
        # An extra may stand for others of the same package.
        if more := {extra for one in own for extra in one.extras} - {*extras}:
            return self.requirements(lines, {*extras, *more}, name)
        others = [one for one in found if one.name not in (name, "torch")]
        return self.own.sift(others, self.resolver.distrusted) if self.own else others

    def add(self, build: LocalBuild) -> None:
        """Plan a build, unless it is of a listed release that is installed."""
        if other := self.provided.get(build.name):
            refuse_namesake(build, other)
            return
        self.provided[build.name] = build
        self.require_version(build.name, build.version)
        if self.resolver.request.require_hashes and "url" in build.origin.source and not build.is_hashed:
            raise BadInput(
                f"{build.wanted} has no --hash, though the file's other lines have", "add its hash"
            )
        build.settle(self.installer.python)
        if build.folder:
            name_empty_submodules(build.folder)
        present = self.installer.distributions()
        installed = keeping.same_release(build, present) if build.wanted.by != "command" else None
        if installed and installed.name not in self.resolver.unfit and not self.misfits([installed.name]):
            self.current.append((build, installed))
            self.provided[installed.name] = build
            return
        self.builds.append(build)
        # uv's answer for the ordinary ones is not needed, since a build gets its own copies of those.
        if lacking := build.build_requirements - {
            *present,
            *load.by_name(),
            *self.provided,
            "setuptools",
            "wheel",
        }:
            with suppress(KilnError):
                self.resolver.resolve(
                    [Wanted(name, by="package") for name in sorted(lacking)], self.provided, self._claim
                )

    def require_version(self, name: str, version: str) -> None:
        """Refuse a build that a line or a constraint of its name rules out."""
        request = self.resolver.request
        for one in (
            each for each in (*request.wanted, *request.constraints) if each.name == name and version
        ):
            public = SpecifierSet(re.sub(r"\+[\w.]+", "", str(one.specifier)).replace("===", "=="))
            if not public.contains(version, prereleases=True):
                raise Failed(
                    f"the source of {name} has version {version}, and {one} is asked for",
                    "change that pin, or name a source of that version",
                )

    def foresee(self, builds: Sequence[LocalBuild]) -> dict[str, str]:
        """Return the versions that these builds' requirements will bring, as far as their sources tell."""
        known = [one for one in builds if not (one.origin.recipe or one.replaces)]
        stated = [
            line
            for one in known
            for line in self.requirements(
                repository.declared_requirements(one.source.project), one.wanted.extras, one.name
            )
            if not line.url
        ]
        with suppress(KilnError):
            found = self.resolver.resolve(stated, self.provided, Candidate.may_be_extension)
            return {one.name: str(pinned_version(one) or "") for one in found.packages}
        return {}

    def new_build(self, one: Wanted, source: origin.Origin) -> LocalBuild:
        return LocalBuild(one, source, self.wish.choices, self._stack)

    def _take(self, one: Wanted) -> bool:
        """Plan a requirement that names its source, or that the command line names. False leaves it to uv."""
        if one.url:
            return self._take_source(one)
        if one.name in FAMILY:
            return False
        for limit in (each for each in self.resolver.request.constraints if each.name == one.name):
            one = replace(one, specifier=one.specifier & limit.specifier)
        is_lone, wish = self._is_lone and one.by == "command", self.wish
        if wish.index is not None and one.by != "package":
            root = catalogue.root_of(wish.index)
            offer = from_index.offer(
                one,
                root,
                self.installer.python,
                wish.choices.variant,
                may_lack=not is_lone,
                may_build=wish.may_build,
            )
            if offer:
                self.offers.append(offer)
                self.provided[one.name] = None
                return True
        if one.by != "command":
            return False
        source = origin.of_name(one, from_pypi=wish.may_build) if is_lone else origin.of_recipe(one)
        if source:
            self.add(self.new_build(one, source))
        return bool(source)

    def _take_source(self, one: Wanted) -> bool:
        require_project(one)
        if one.is_wheel or re.match(r"(hg|svn|bzr)\+", one.url):
            return False
        build = self.new_build(one, origin.of_url(one))
        files = build.project_files
        use = repository.use_of_torch(build.source.project, files)
        compiles = repository.has_compiled_code(files) or _COMPILES.search(build.source.script_text)
        is_named = one.by == "command" and (compiles or build.recipe.name_is_stated)
        if not (use or is_named or repository.has_compiled_code(files, (".cu",))):
            self.resolver.projects.add(build.name)
            return False
        if use != Use.REQUIRED and (one.by == "package" or one.place):
            build.do_without_kernels()
        if one.editable and not build.folder:
            build = self._in_place(build)
        self.add(build)
        return True

    def _in_place(self, build: LocalBuild) -> LocalBuild:
        """Put a repository where pip would, so that it can be edited."""
        if "git" not in build.origin.source:
            raise BadInput(
                f"{build.wanted} is an archive, which cannot be edited", "unpack it, or leave -e out"
            )
        folder = self.installer.python.prefix / "src" / build.name
        if self.wish.dry_run:
            return build
        if folder.exists():
            there, commit = git.history(folder), build.origin.source["rev"]
            is_pinned = origin.of_url(build.wanted).source["rev"] != "HEAD"
            if is_pinned and not (there and there.commit == commit):
                raise BadInput(
                    f"{folder} is there already, and is not at the revision of {build.wanted}",
                    f"check out {commit} there, or delete that folder if it holds no work of yours",
                )
            report.info(f"{folder} is there already, and is built as it is")
        else:
            shutil.copytree(fetch.fetch(build.recipe), folder, symlinks=True)
        project = folder / build.recipe.source.subdirectory
        return self.new_build(build.wanted, origin.Origin({"path": str(project)}, editable=True))

    def _claim(self, candidate: Candidate) -> bool:
        one = candidate.wanted
        if candidate.sdist and not (candidate.lacked_torch or platforms.is_linux()):
            return False  # it builds without torch, so the installer can do that
        with self.attempting(one.name):
            if one.url:
                return self._take_source(one)
            if candidate.sdist is None:
                pinned = origin.of_recipe(one) or origin.of_recipe(Wanted(one.name))
                assert pinned
                build = self.new_build(one, pinned)
            else:
                build = self.new_build(one, origin.of_sdist(one.name, candidate.sdist))
                use = (
                    Use.REQUIRED
                    if candidate.lacked_torch
                    else repository.use_of_torch(build.source.project, build.project_files)
                )
                if use == Use.OPTIONAL and candidate.refusal:
                    report.warn(f"{one.name} is installed without its code for torch, which --build may add")
                if not use or (use == Use.OPTIONAL and candidate.refusal):
                    return False
                if candidate.refusal:
                    raise candidate.refusal
                if use == Use.OPTIONAL:
                    build.do_without_kernels()
            self.add(build)
        return True


def name_empty_submodules(folder: Path) -> None:
    for empty in git.empty_submodules(folder):
        shown = empty.relative_to(Path.cwd()) if empty.is_relative_to(Path.cwd()) else empty
        report.info_once(f"warning: {shown} is an empty git submodule; `{git.FILL_SUBMODULES}` fills it")


def require_project(one: Wanted) -> None:
    if not one.path:
        return
    if not one.path.exists():
        raise BadInput(f"there is no recipe, folder or file {one}", "correct that path")
    if one.path in git.empty_submodules(one.path):
        raise BadInput(f"{one} is an empty git submodule", git.FILL_SUBMODULES)
    if one.path.is_dir() and not repository.is_project(one.path):
        raise BadInput(f"{one} has no setup.py or pyproject.toml", "name the folder that has one")


def refuse_namesake(build: LocalBuild, first: LocalBuild) -> None:
    """Refuse a second, different source for one package name, or pass over it if it was only found.

    An environment holds one package of a name. What the user lists goes before what was only found.
    """
    is_found = build.wanted.by == "file" and not build.wanted.place
    if build.origin.source == first.origin.source or build.source.sha256 == first.source.sha256:
        return
    if is_found and (first.wanted.place or first.wanted.by == "command"):
        report.info(f"{build.wanted} is not built, since {build.name} comes from {first.origin}")
        return
    raise BadInput(
        f"{build.origin} and {first.origin} are both named {build.name}, and only the latter is installed",
        "an environment holds one package of a name; to take the other, run: torchkiln install FOLDER",
    )
