"""One extension, from its source to a wheel for an environment's own torch, Python and GPUs."""

import hashlib
import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln import __version__, report, settings
from torchkiln.audit import names
from torchkiln.build import develop, findings, masking, run
from torchkiln.build.backends import workspace
from torchkiln.build.job import NO_DEVICE_CODE, Options, cell_archs, for_this_machine
from torchkiln.build.sources import fetch, stage
from torchkiln.doctor.machine import Machine
from torchkiln.errors import BadInput, Failed
from torchkiln.formats.base import Metadata
from torchkiln.host import gpu
from torchkiln.host.interpreter import Interpreter
from torchkiln.install import origin as origins, ready_made, repository
from torchkiln.install.origin import Origin
from torchkiln.install.wanted import Wanted, fragment_of
from torchkiln.model import archs, platforms, requirements
from torchkiln.model.artifact import Artifact
from torchkiln.model.cell import Cell
from torchkiln.model.variant import Variant
from torchkiln.packages.installed import Distribution
from torchkiln.recipes import cells, load
from torchkiln.recipes.schema import UPSTREAM_ARCHS, Recipe, StagedSource
from torchkiln.store import cache, hashing
from torchkiln.toolchain import local, selection
from torchkiln.toolchain.own import Host


@dataclass(frozen=True)
class BuildChoices:
    """What the command line says about every build."""

    options: Options
    variant: Variant | None = None
    config_settings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    no_binary: bool = False
    wheelhouse: Path | None = None
    earlier_archs: tuple[str, ...] = ()  # of the build that is replaced, for a machine with no GPU

    @property
    def shape_the_build(self) -> bool:
        """Whether a wheel that was built without them could be another."""
        given = self.options
        is_plain = (
            given.port and given.fast_compile and not (given.env or given.cuda_archs or given.cuda_home)
        )
        return bool(self.no_binary or self.variant or self.config_settings or not is_plain)


@dataclass(frozen=True)
class Wheel:
    file: Path
    origin: Origin
    artifact: Artifact | None = None  # of a build that has just run


class LocalBuild:
    def __init__(self, wanted: Wanted, origin: Origin, choices: BuildChoices, stack: ExitStack) -> None:
        """Fetch what tells the recipe. Copies of the source last as long as `stack`."""
        platforms.require_linux(f"building {wanted}")
        self.wanted, self._stack = wanted, stack
        self.choices = replace(choices, config_settings={**wanted.config_settings, **choices.config_settings})
        recipe, self.origin = origins.load_recipe(origin)
        given = {**recipe.build.config_settings, **self.choices.config_settings}
        self.recipe = replace(recipe, build=replace(recipe.build, config_settings=given))
        self._source: StagedSource | None = None
        self.replaces: Distribution | None = None  # which the build must match, when it is rebuilt
        self.is_hashed = _check_hashes(wanted, recipe, self.origin.source.get("sha256"))
        is_known = self.origin.recipe or (self.origin.is_listed and wanted.name)
        stated = wanted.name if is_known else repository.declared(self.source.project, "name")
        self.name: str = canonicalize_name(stated or wanted.name or recipe.name).strip("-")
        self.version = recipe.source.version or (
            ""
            if self.origin.recipe and not self.origin.is_listed
            else repository.declared(self.source.project, "version")
        )

    @property
    def source(self) -> StagedSource:
        if self._source is None:
            self._source = self._stack.enter_context(stage.staged(self.recipe, as_is=True))
        return self._source

    @property
    def project_files(self) -> list[str]:
        prefix = "" if self.recipe.source.subdirectory == "." else f"{self.recipe.source.subdirectory}/"
        return [name.removeprefix(prefix) for name in self.source.files if name.startswith(prefix)]

    @property
    def folder(self) -> Path | None:
        """The user's own folder that holds the project."""
        source = self.recipe.source
        return source.path / source.subdirectory if source.path and source.is_folder else None

    def do_without_kernels(self) -> None:
        """Accept the package as pip would build it, where its kernels are an option that is off."""
        self.recipe = replace(
            self.recipe, waivers={NO_DEVICE_CODE: "they are optional", **self.recipe.waivers}
        )

    def settle(self, python: Interpreter) -> None:
        """Choose the toolchain, and refuse what can be known before any download."""
        recipe, self.python = self.recipe, python
        torch, options = local.settle(
            python,
            self.choices.variant,
            self.choices.options,
            accepted=recipe.build.cuda_compilers,
            announce=False,
        )
        self.cell = cells.with_abi(recipe, Cell(recipe.name, torch, python.python))
        listed = [variant for block in recipe.matrix for variant in block.variants or (self.cell.variant,)]
        if not self.cell.cuda and listed and all(one.is_cuda for one in listed) and not recipe.source.path:
            raise BadInput(
                f"{recipe.name} has only CUDA builds, and this one would be for the CPU",
                "install a CUDA build of torch first",
            )
        self.options = for_this_machine(recipe, self.cell, options)
        if not self.options.cuda_archs:
            with suppress(BadInput):  # a newer CUDA may have dropped one
                earlier = replace(self.options, cuda_archs=self.choices.earlier_archs)
                cell_archs(recipe, self.cell, earlier)
                self.options = earlier
        self.archs = cell_archs(recipe, self.cell, self.options)

    def describe(self) -> list[str]:
        verb = (
            "take its authors' wheel if one fits, or else build" if self._may_take_authors_wheel else "build"
        )
        place = " in place" if self.origin.editable else ""
        lines = [f"{verb} {' '.join(filter(None, [self.name, self.version]))}{place}, from {self.origin}"]
        stated = [*self.recipe.build.requires, *self.recipe.build.install_requires]
        first = (
            load.recipe_for_requirement(name, self.recipe)
            for name in load.requirements_by_name(stated, self.cell.python)
        )
        return lines + [f"  and {recipe.name}, which it requires" for recipe in first if recipe]

    def describe_toolchain(self) -> list[str]:
        cell = self.cell
        lines = [f"compile for {cell.label.local} and Python {cell.python}"]
        tools = [f"gcc {cell.torch.gcc}", "Python's headers", "the build requirements"]
        tools += self.recipe.build.conda_requires_for(cell.variant)
        if accelerator := selection.accelerator(cell.torch):
            is_default = not (self.options.cuda_archs or gpu.gpus())
            why = "; no GPU is visible here, and TORCH_CUDA_ARCH_LIST can name fewer" if is_default else ""
            lines[0] += f", with kernels for arch {' '.join(self.archs)}{why}"
            compiler = accelerator.source(self.recipe.build.cuda_compilers, self.options.cuda_home)
            tools.insert(1, f"{compiler.kind} {compiler.version}")
        if self.options.provider.is_local:
            return [*lines, "use this machine's own compilers; torch stays as it is"]
        origin = "take from the cache" if settings.offline() else "download what the cache lacks of"
        return [*lines, f"{origin} {', '.join(tools)}; torch stays as it is"]

    @property
    def shell_variables(self) -> dict[str, str]:
        """The shell's variables that may steer this project's build."""
        shell = settings.environment()
        return {name: shell[name] for name in workspace.steering_variables(self.source, shell)}

    @property
    def build_requirements(self) -> set[str]:
        stated = map(requirements.name_of, self.recipe.build.requires)
        return {
            *stated,
            *(() if self.origin.recipe else repository.build_requirements(self.source.project)),
        } - {"torch"}

    def key(self, present: Mapping[str, Distribution]) -> str:
        """Return a hash that tells this build of a release from any other, but for its archs.

        A folder has none, and nor has a release that is compiled against an extension from a folder.
        """
        needed = (present[name] for name in self.build_requirements & present.keys())
        extensions = {one: known for one in needed if (known := origins.own(one))}
        needs_a_folder = any("path" in known.source and not known.key for known in extensions.values())
        if self.folder or self.origin.editable or needs_a_folder:
            return ""
        recipe, options, torch, host = self.recipe, self.options, self.cell.torch, self.options.provider
        parts = {
            "source": [self.source.sha256, self.origin.source.get("rev"), recipe.source.subdirectory],
            "recipe": [recipe.recorded, recipe.build.config_settings, recipe.build.env, recipe.waivers],
            "options": [options.port, options.fast_compile, options.cuda_archs == UPSTREAM_ARCHS],
            "variables": [archs.without_list(options.env), self.shell_variables],
            "torch": [self.cell.id, torch.version, torch.cxx11_abi, torch.glibc],
            "toolchain": [__version__, str(options.cuda_home)],
            "host": isinstance(host, Host)
            and [host.compiler.version, host.interpreter.glibc, str(host.cuda_home)],
            "extensions": {one.name: [one.version, known.key] for one, known in extensions.items()},
        }
        return hashing.value_sha256(parts)[:32]

    def obtain(self, machine: Callable[[], Machine], present: Mapping[str, Distribution]) -> Wheel:
        """Take a wheel that somebody has built, or build one that has passed its load test."""
        folder = self._stack.enter_context(cache.workspace())
        installed = (present[name] for name in self.build_requirements & present.keys())
        provided = frozenset(one.name for one in installed if one.is_torch_extension(names.is_torch))
        self.options = replace(self.options, provided=provided)
        if self.origin.editable:
            options = replace(self.choices.options, provided=provided)
            done = develop.develop(self.recipe, self.python, self.choices.variant, options, folder)
            return Wheel(done.wheel, self._with_choices(""))
        with report.subject(self.name):
            if self._may_take_authors_wheel:
                gpus, hashes = self.options.cuda_archs, self.wanted.hashes
                if taken := ready_made.from_authors(self.recipe, self.cell, machine(), gpus, folder, hashes):
                    return Wheel(taken[0], replace(self.origin, wheel=taken[1]))
            return self._shared_or_compiled(self.key(present), machine, folder)

    def _shared_or_compiled(self, key: str, machine: Callable[[], Machine], folder: Path) -> Wheel:
        wheelhouse, entry = self.choices.wheelhouse, f"{self.name}-{self.cell.label.local}-{key}"
        if wheelhouse and key and (wheelhouse / entry).is_dir():
            shared = ready_made.from_wheelhouse(wheelhouse / entry, machine(), self.cell, self.archs, folder)
            if shared:
                return Wheel(shared, self._with_choices(key))
        artifact = self._compile(folder / "dist")
        assert artifact.local_file and artifact.record
        secrets = artifact.record.secrets or masking.secrets_among(self.shell_variables)
        reasons = {
            "comes from a folder, which may change": not key,
            "may hold a private variable's value": secrets,
            "has not been tested": not self.options.test,
        }
        if wheelhouse and (reason := next((text for text, holds in reasons.items() if holds), None)):
            report.info(f"it {reason}, so it is not left in {wheelhouse}")
        elif wheelhouse:
            ready_made.share(artifact.local_file, wheelhouse / entry)
        return Wheel(artifact.local_file, self._with_choices(key), artifact)

    def require_the_same_package(self, built: Metadata) -> None:
        """Refuse another name than was asked for, and a rebuild with another version or fewer modules."""
        name = self.wanted.name
        if name and name != canonicalize_name(built.name) and not self.origin.recipe:
            problem = f"{self.origin} gives the package {built.name}, and not {name}"
            if self.wanted.by != "file":
                raise Failed(problem, "name the folder of the right one, as in URL#subdirectory=FOLDER")
            report.warn(problem)
        if not (old := self.replaces):
            return
        self.require_the_installed_version(built.version)
        had, has = (_libraries(paths) for paths in (old.paths, built.members))
        # A recipe may well make other libraries than the authors' wheel has.
        if had - has and not (self.origin.editable or (has and self.origin.recipe)):
            names = ", ".join(self.origin.unrecorded)
            raise Failed(
                f"the new build lacks {', '.join(sorted(had - has))}"
                + (names and f"; the old one had {names} set"),
                f"give the switch that turns it on, as in: torchkiln rebuild {old.name} --env NAME=1",
            )

    def require_the_installed_version(self, version: str) -> None:
        if (old := self.replaces) and version.partition("+")[0] != old.version.partition("+")[0]:
            raise Failed(
                f"{self.origin} now has version {version}, and {old.version} is installed",
                f"to take that version, run: torchkiln install {shlex.quote(str(self.folder or 'SOURCE'))}",
            )

    @property
    def _may_take_authors_wheel(self) -> bool:
        source = self.recipe.source
        if not source.wheels or source.patches or self.choices.shape_the_build:
            return False
        own = self.recipe.build.env_for(self.cell.variant)
        is_switch = (
            name in own or name.startswith(self.name.upper().partition("-")[0])
            for name in settings.environment()
            if not name.startswith("TORCH")
        )
        return not any(is_switch)

    def _compile(self, dist: Path) -> Artifact:
        results = run.build(
            [(self.recipe, self.cell)], replace(self.options, dist=dist), {self.recipe.name: self.source}
        )
        own = results[0]
        doubts = findings.doubts(own.built.findings, own.job) if own.built else []
        doubts = [one for one in doubts if one.code != "loose-torch-pin"]
        # A requirement's failure is the cause of its dependent's.
        if error := next((result.error for result in reversed(results) if result.error), None):
            if doubts and error is own.error:
                said = "".join(f"\n  {one.code}: {one.path}: {one.message}" for one in doubts)
                raise Failed(f"{error.message}\nthe audit found:{said}", doubts[0].fix)
            raise error
        assert own.artifact and own.built
        for one in doubts:
            report.warn(f"{one.code}: {one.path} {one.message}")
        for note in own.built.notes:
            report.warn(note)
        return own.artifact

    def _with_choices(self, key: str) -> Origin:
        """Add what a rebuild must repeat. Of the shell's variables and of secrets, only names are kept."""
        choices = self.choices
        given = archs.without_list(choices.options.env)
        private = masking.secrets_among(
            given | {name: " ".join(values) for name, values in choices.config_settings.items()}
        )
        return replace(
            self.origin,
            wheel="",
            variant=str(choices.variant or ""),
            port=choices.options.port,
            env={name: value for name, value in given.items() if name not in private},
            config_settings={
                name: values for name, values in choices.config_settings.items() if name not in private
            },
            unrecorded=(*private, *self.shell_variables),
            key=key,
        )


def _check_hashes(wanted: Wanted, recipe: Recipe, sha256: str | None) -> bool:
    """Check an archive against its `--hash` options and its URL's fragment. Return whether it has either.

    `sha256` is the archive's own, where fetching it has checked or found that.
    """
    in_url = [
        f"{kind}:{digest}"
        for kind in hashlib.algorithms_guaranteed
        if (digest := fragment_of(wanted.url, kind))
    ]
    if not (wanted.hashes or in_url) or recipe.source.git or recipe.source.is_folder:
        return False
    archive = recipe.source.path or fetch.fetch(recipe)

    def digest_of(kind: str) -> str:
        if kind == "sha256" and sha256:
            return sha256
        with archive.open("rb") as file:
            return hashlib.file_digest(file, kind).hexdigest()

    def matches(stated: str) -> bool:
        kind, _, digest = stated.partition(":")
        return (
            kind in hashlib.algorithms_guaranteed
            and "shake" not in kind
            and digest_of(kind) == digest.lower()
        )

    if not all(any(map(matches, allowed)) for allowed in (wanted.hashes, in_url) if allowed):
        raise BadInput(
            f"the source of {wanted} has sha256 {digest_of('sha256')}, and not a stated hash",
            "check where it came from; if it is the right one, correct the hash",
        )
    return True


def _libraries(paths: Iterable[str]) -> set[str]:
    """Return the names of a package's own libraries, which those that it bundles are not."""
    return {
        Path(path).name.partition(".")[0] for path in paths if path.endswith(".so") and ".libs/" not in path
    }
