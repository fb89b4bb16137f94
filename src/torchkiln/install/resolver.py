"""Ask uv which packages a request comes to, and take out of its answer those that compile against torch."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from urllib.parse import unquote, urlsplit

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln import process, report
from torchkiln.errors import BadInput, Failed, KilnError
from torchkiln.install import installers, own_torch, pages
from torchkiln.install.dry_run import DryRun
from torchkiln.install.installers import Installer
from torchkiln.install.own_torch import FAMILY, OwnTorch
from torchkiln.install.wanted import Request, Wanted
from torchkiln.recipes import load
from torchkiln.recipes.parse import NAME
from torchkiln.toolchain import extensions

_CHANGE = re.compile(r"(?m)^ \+ ([\w.-]+)(?:==(\S+))?(?: @ (\S+)| \(from (\S+)\))?$")
_NOT_BUILT = re.compile(r"Failed to (?:download and )?build\s+`([\w.-]+)(?:==(\S+)| @ (\S+))`")
_WANTS_TORCH = re.compile(rf"{extensions.NO_TORCH}|No module named '?torch")
_NOT_FOUND = re.compile(
    r"([\w.-]+) was not found in the|there (?:is no version|are no versions) of ([\w.-]+)"
    r"|only ([\w.-]+)[<>=]\S* (?:is|are) available and you require"
    r"|([\w.-]+)\S* (?:has|have) no (?:usable )?wheels"
)
_ANY_VERSION = "9999"  # stands for the version of a recipe that states none
ADD_BUILD = "add --build to take it from the package index, which runs its code"


@dataclass(frozen=True)
class Candidate:
    """A package that the installer would have to build."""

    wanted: Wanted  # with the version or the URL that was resolved
    sdist: dict[str, str] | None  # its `[source]` table; None for a recipe's own, or for a URL
    lacked_torch: bool  # its build script has failed without torch
    refusal: KilnError | None  # why it may not be built

    def may_be_extension(self) -> bool:
        """Tell whether its script asked for torch, or it comes from a recipe or a URL."""
        return self.lacked_torch or not self.sdist


# Return whether the candidate is a torch extension, and so is taken care of.
Claim = Callable[[Candidate], bool]


@dataclass
class Resolution:
    packages: list[Wanted] = field(default_factory=list)  # each with one version or URL
    left: list[Wanted] = field(default_factory=list)  # what was asked of the installer
    claimed: set[str] = field(default_factory=set)
    failures: dict[str, KilnError] = field(default_factory=dict)


class Resolver:
    def __init__(
        self,
        installer: Installer,
        request: Request,
        own: OwnTorch | None,
        *,
        may_build: bool,
        dependencies: bool = True,
    ) -> None:
        self._installer, self._own, self._may_build = installer, own, may_build
        self._dependencies = dependencies
        self._pages = pages.Pages(request, own)
        self.request = self._pages.usable
        self.distrusted: dict[str, str] = {}  # why the index's package of each name may be a stranger's
        self.projects: set[str] = set()  # the ordinary packages that come from a folder or a URL
        self.unfit: set[str] = set()  # installed, but not for this torch
        self._overrides_torch = False
        self._uv = DryRun(installer)
        self._listed = {one.name: one for one in request.wanted if one.name}
        self._passed_over: set[str] = set()  # the recipes whose version something rules out

    def resolve(self, asked: Sequence[Wanted], excluded: Collection[str], claim: Claim) -> Resolution:
        """Resolve all that can be. `excluded` are the names that torchkiln itself provides."""
        found, asked = Resolution(), list(asked)
        while asked := [one for one in asked if one.name not in {*excluded, *found.claimed, *found.failures}]:
            request = self._restricted(asked)
            done = self._dry_run(asked, request, {*excluded, *found.claimed, *found.failures})
            if done.status:
                asked = self._recover(done, asked, found, claim)
                continue
            before = len(found.claimed) + len(found.failures)
            changes = self._changes(done.stderr)
            self._look_through(changes, found, claim)
            if len(found.claimed) + len(found.failures) == before:
                found.packages = self._to_install(changes, asked)
                break
        return found

    def refusal(self, name: str, *, is_listed: bool) -> KilnError | None:
        """Say why that name's sdist may not be built without --build."""
        if self._may_build or (is_listed and self._is_vouched_for(name)):
            return None
        if doubt := self._doubt(name, surely=False):
            return BadInput(f"{name} is not taken from the package index: {doubt}", ADD_BUILD)
        if is_listed:
            return None
        return BadInput(f"{name} compiles against torch, and there is no recipe for that version", ADD_BUILD)

    def _doubt(self, name: str, *, surely: bool) -> str | None:
        page = self._pages.held(name) if surely else self._pages.may_have_held(name)
        return self.distrusted.get(name) or (
            page and f"it may be meant to come from {page}, which is set aside"
        )

    def _is_vouched_for(self, name: str) -> bool:
        """A recipe that takes a name from the index shows that the name is its authors'."""
        return name in FAMILY or self._recipe_versions.get(name, _ANY_VERSION) != _ANY_VERSION

    @cached_property
    def _recipe_versions(self) -> dict[str, str]:
        sources = {name: load.find_recipes([str(file)])[0].source for name, file in load.by_name().items()}
        return {name: source.version or _ANY_VERSION for name, source in sources.items()}

    @property
    def _preferred(self) -> set[str]:
        """The names that are held to their recipe's version."""
        return {
            name for name, version in self._recipe_versions.items() if version != _ANY_VERSION
        } - self._passed_over

    def _restricted(self, asked: Sequence[Wanted]) -> Request:
        """Rule out the sdists that may be a stranger's, since uv runs an sdist's code to resolve it."""
        named = (one for one in asked if not one.url and one.by != "package")
        wheels = {one.name for one in named if self.refusal(one.name, is_listed=one.by == "file")}
        links = list(self.request.find_links)
        links += filter(pages.links, self._own.companion_pages() if self._own else ())
        return replace(
            self.request,
            only_binary=self.request.only_binary | wheels,
            no_binary=self.request.no_binary - wheels,
            find_links=links,
        )

    def for_installing(self) -> Request:
        return self._restricted(())

    def _dry_run(self, asked: Sequence[Wanted], request: Request, excluded: set[str]) -> process.Completed:
        present = self._installer.distributions()
        present = {name: one for name, one in present.items() if name not in self.unfit}
        without_recipe = {*present, *(one.name for one in asked if one.hashes)}
        recipes = {name: one for name, one in self._recipe_versions.items() if name not in without_recipe}
        self._uv.describe(present, self._own.version if self._own else None, recipes)
        for_torch = list(self._own.constraints()) if self._own else []
        theirs = (replace(one, extras=frozenset(), hashes=()) for one in request.constraints if one.name)
        lists = {
            "constraints": [
                *(f"{name}=={recipes[name]}" for name in recipes.keys() & self._preferred),
                *(one.line for one in theirs),
                *for_torch,
            ],
            "overrides": [line for line in for_torch if self._overrides_torch and line.startswith(FAMILY)],
            "excludes": sorted(filter(NAME.fullmatch, excluded)),
            "build-constraints": [extensions.NO_TORCH],
        }
        return self._uv.install(asked, request, lists, dependencies=self._dependencies)

    def _changes(self, said: str) -> list[Wanted]:
        changes = []
        for name, version, url, origin in _CHANGE.findall(said):
            listed = self._listed.get(canonicalize_name(name), Wanted(canonicalize_name(name), by="package"))
            pin = SpecifierSet("" if url or origin else f"=={version}")
            changes.append(replace(listed, specifier=pin, extras=frozenset(), url=url or origin))
        return [one for one in changes if not (self._own and one.name == "torch")]

    def _look_through(self, changes: Sequence[Wanted], found: Resolution, claim: Claim) -> None:
        files = self._uv.files([one for one in changes if not one.url], self.for_installing())
        for one in changes:
            wheels, sdist = files.get(one.name, ([], None))
            if {one.name, ":all:"} & self.request.no_binary and one.name not in self.request.only_binary:
                wheels = []
            # The wheel for any platform of a package with a recipe would compile at first use.
            has_recipe = one.name in self._recipe_versions and all("-any.whl" in wheel for wheel in wheels)
            if one.url and one.name not in {*self.projects, *self._listed} and not one.is_wheel:
                self._offer(one, None, found, claim)
            elif not one.url and (has_recipe or not wheels):
                self._offer(one, sdist, found, claim)
            is_unlabelled = not one.url and "+" not in str(one.specifier) and one.name not in found.claimed
            if (
                is_unlabelled
                and self._doubt(one.name, surely=True)
                and (error := self.refusal(one.name, is_listed=True))
            ):
                found.failures[one.name] = error

    def _offer(
        self,
        one: Wanted,
        sdist: dict[str, str] | None,
        found: Resolution,
        claim: Claim,
        *,
        lacked_torch: bool = False,
    ) -> bool:
        version = own_torch.pinned_version(one)
        if version and str(version) == self._recipe_versions.get(one.name):
            sdist, refusal = None, None
        else:
            refusal = None if one.url else self.refusal(one.name, is_listed=one.by == "file")
            if not (one.url or sdist):
                return False
        if is_claimed := claim(Candidate(one, sdist, lacked_torch, refusal)):
            found.claimed.add(one.name)
        return is_claimed

    def _recover(
        self, done: process.Completed, asked: list[Wanted], found: Resolution, claim: Claim
    ) -> list[Wanted]:
        """Deal with what uv has stopped at, and return what to ask for next."""
        said, by_name = done.stderr, {one.name: one for one in asked}
        error = installers.failure(
            done,
            ["uv", "pip", "install", *(["--no-index"] if self._installer.lacks_index(self.request) else [])],
        )
        if unbuilt := _NOT_BUILT.search(said):
            name = canonicalize_name(unbuilt[1])
            (one,) = self._changes(f" + {name}" + (f"=={unbuilt[2]}" if unbuilt[2] else f" @ {unbuilt[3]}"))
            sdist = None if one.url else self._uv.files([one], self.for_installing())[name][1]
            if name not in {*self.projects, *found.claimed} and self._offer(
                one, sdist, found, claim, lacked_torch=bool(_WANTS_TORCH.search(said))
            ):
                return asked
            cause = "".join(f"\n  {line.strip()}" for line in re.findall(r".*(?:Error|error): .*", said)[-3:])
            error = Failed(
                f"{one} has no wheel for this Python, and its source does not build:{cause}",
                "loosen its pin, or use the Python that the project names",
            )
            if name not in by_name:
                raise error
            found.failures[name] = error
            return asked
        if "No solution found" not in said and "unsatisfiable" not in said:
            raise error
        words = set(map(canonicalize_name, re.findall(r"[\w.-]*\w", said)))
        pins_torch = (
            re.search(rf"\b{re.escape(name)}\S* depends? on torch(vision|audio)?[=<>~]\S*\w", said)
            for name in self.projects
        )
        if self._own and not self._overrides_torch and (pin := next(filter(None, pins_torch), None)):
            report.info(f"torch {self._own.torch.version} stays, so this is set aside: {pin[0]}")
            self._overrides_torch = True
        elif self._preferred & words:
            self._passed_over |= words
        elif self._may_build and self.request.only_binary:
            self.request.only_binary.clear()
        else:
            return self._without_the_missing(said, asked, found, error)
        return asked

    def _without_the_missing(
        self, said: str, asked: list[Wanted], found: Resolution, error: KilnError
    ) -> list[Wanted]:
        names = [canonicalize_name("".join(groups)) for groups in _NOT_FOUND.findall(said)]
        reason = re.sub(r"\s+", " ", said.partition("Because")[2].partition("hint:")[0]).strip()[:1500]
        if type(error) is Failed:
            fix = "loosen a pin; if a package needs another torch, take a version of it that fits this one"
            error = Failed(f"the requirements cannot be met, because {reason}", fix)
        one = next((one for one in asked if one.name in names), None)
        if one is None:
            raise error
        if (
            (version := own_torch.pinned_version(one))
            and version.local
            and not one.url
            and one.name not in FAMILY
        ):
            return [own_torch.without_label(each, self.distrusted) if each is one else each for each in asked]
        if one.name in FAMILY and type(error) is Failed:
            error.fix = f"install {one.name} from where this torch came, such as conda or PyTorch's index"
        elif one.by != "package" and (refusal := self.refusal(one.name, is_listed=one.by == "file")):
            error = (
                refusal
                if one.by == "file"
                else BadInput(f"{one} has no recipe, and no wheel that fits", ADD_BUILD)
            )
        elif {one.name, ":all:"} & self.request.only_binary:
            error = BadInput(
                f"{one} has no wheel that fits, and --only-binary rules out its source", ADD_BUILD
            )
        elif type(error) is Failed:
            error = Failed(
                f"{one} cannot be had, because {reason}",
                "correct that line, or name its source, as in git+URL",
            )
        found.failures[one.name] = error
        return asked

    def _to_install(self, changes: Sequence[Wanted], asked: Sequence[Wanted]) -> list[Wanted]:
        """uv hides the passwords in a URL, so what was asked for by URL is installed as it was written."""
        hashes = {one.name: one.hashes for one in (*self.request.constraints, *asked) if one.hashes}
        packages = []
        for one in changes:
            written = next((each for each in asked if one.url and _is_same_place(each.url, one.url)), None)
            packages.append(
                replace(
                    written or one, name=one.name, hashes=(written or one).hashes or hashes.get(one.name, ())
                )
            )
            if self.request.require_hashes and not (
                packages[-1].hashes or packages[-1].path or one.name in FAMILY
            ):
                raise BadInput(
                    f"{one} is needed, and has no --hash, though the file's other lines have",
                    "add it to the file, with its hash",
                )
        return packages


def _is_same_place(written: str, resolved: str) -> bool:
    def place(url: str) -> tuple[str | None, str, list[str]]:
        parts = urlsplit(url)
        path = parts.path.partition("@")[0] if url.startswith("git+") else parts.path
        return (
            parts.hostname,
            unquote(path).rstrip("/").removesuffix(".git"),
            re.findall(r"subdirectory=([^&]+)", url),
        )

    return place(written) == place(resolved)
