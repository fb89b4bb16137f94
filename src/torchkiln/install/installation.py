"""Carry out a plan: the ordinary packages, then the builds side by side, in the order of their needs."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln import process, report
from torchkiln.doctor import imports
from torchkiln.errors import BadInput, Failed, KilnError
from torchkiln.install import changes, choose, first_torch, from_index, in_checkout, origin, plan
from torchkiln.install.installers import Installer
from torchkiln.install.local_build import LocalBuild, Wheel
from torchkiln.install.plan import Plan, Wish
from torchkiln.install.repository import Checkout
from torchkiln.install.wanted import Request, Wanted
from torchkiln.model.artifact import Artifact
from torchkiln.packages.installed import Distribution
from torchkiln.packages.metadata import read_metadata
from torchkiln.toolchain.activation import max_jobs

_ORDINARY = "the ordinary packages"
Say = Callable[[str], None]


@dataclass
class Outcome:
    plan: list[str] = field(default_factory=list)
    installed: dict[str, str] = field(default_factory=dict)  # the extensions, each with its version
    failures: dict[str, KilnError] = field(default_factory=dict)
    chosen: list[tuple[Artifact, list[str]]] = field(default_factory=list)  # each with the reasons for it
    commands: list[list[str]] = field(default_factory=list)
    verdicts: list[choose.Verdict] = field(default_factory=list)


def install(
    wish: Wish, request: Request, installer: Installer, checkouts: Sequence[Checkout], say: Say
) -> Outcome:
    """`checkouts` are the folders that the command line names."""
    installer.check_can_install()
    for checkout in checkouts:
        plan.name_empty_submodules(checkout.root)
    if (
        not installer.python.torch
        and (limits := first_torch.limits_if_needed(request, installer)) is not None
    ):
        steps = first_torch.install(request, limits, installer, say, dry_run=wish.dry_run)
        if wish.dry_run:
            return Outcome(steps)
    with ExitStack() as stack:
        planned = Plan(wish, request, installer, stack)
        outcome = Installation(planned, checkouts, say).run(planned.resolver.request.wanted)
    changes.name_conda_entries(request.from_conda, installer)
    if wish.dependencies and not wish.dry_run:
        changes.name_unlisted_companions(checkouts, request, installer)
    return outcome


class Installation:
    def __init__(self, planned: Plan, checkouts: Sequence[Checkout], say: Say) -> None:
        self._plan, self._installer, self._say = planned, planned.installer, say
        self._outcome = Outcome(failures=planned.failures)
        self._waiting: list[tuple[LocalBuild, Wheel]] = []
        self._new: dict[str, LocalBuild] = {}
        self._announced: list[LocalBuild] = []
        self._has_spoken = False
        self._checkouts = {one.root: one for one in checkouts}

    def run(self, asked: Sequence[Wanted]) -> Outcome:
        planned, packages = self._plan, self._resolve_first(asked)
        self._announce(packages)
        for offer in planned.offers:
            self._explain(offer.artifact, offer.target)
            self._outcome.verdicts += offer.verdicts
            self._outcome.commands.append([*self._installer.command, *offer.arguments()])
            self._say(f"$ {process.shell_line(self._outcome.commands[-1])}")
        if planned.wish.dry_run:
            return self._outcome
        with planned.attempting(_ORDINARY):
            self._install_packages(packages)
        self._keep_pins(asked)
        for offer in planned.offers if _ORDINARY not in planned.failures else ():
            with planned.attempting(offer.artifact.name):
                self._install_offer(offer)
        while planned.builds or self._waiting:
            self._build_side_by_side()
        if planned.wish.choices.options.test and self._new:
            self._try_imports()
        return self._outcome

    def _resolve_first(self, asked: Sequence[Wanted]) -> list[Wanted]:
        """Resolve what is asked for, with the requirements of those extensions that need no build."""
        planned, seen, packages = self._plan, -1, []
        while seen != (seen := len(planned.offers) + len(planned.current)):
            more = [
                line
                for one in planned.offers
                for line in planned.requirements(one.artifact.requires, one.wanted.extras, one.wanted.name)
            ]
            more += [
                line
                for build, one in planned.current
                for line in planned.requirements(one.requires, build.wanted.extras, one.name)
            ]
            try:
                found = planned.resolve([*asked, *more])
            except KilnError as error:
                is_mistyped = isinstance(error, BadInput) or any(
                    one.by == "command" and not one.url for one in asked
                )
                # A file's old pins need not cost its builds.
                if is_mistyped or planned.offers or not planned.builds:
                    raise
                planned.failures[_ORDINARY] = error
                return []
            if lacking := next(
                (found.failures[one.name] for one in more if one.name in found.failures), None
            ):
                raise lacking
            packages, asked = found.packages, found.left
        return packages

    def _announce(self, packages: Sequence[Wanted]) -> None:
        """Print what has not been said yet of what is to come."""
        planned, python, present = self._plan, self._installer.python, self._installer.distributions()
        is_first, self._has_spoken = not self._has_spoken, True
        builds = [one for one in planned.builds if one not in self._announced]
        self._announced += builds
        steps = changes.of_packages(packages, present, python.python)
        versions = {one.name: one.version for one in builds if not one.replaces}
        if is_first:
            steps += [f"keep {one.name} {one.version}, which is up to date" for _, one in planned.current]
            versions |= {one.wanted.name: one.artifact.version for one in planned.offers}
        steps += [line for build in builds for line in build.describe()]
        steps += changes.of_versions(versions, present, python.python)
        foreseen = planned.foresee(builds) if builds else {}
        steps += (
            f"then {step}" for step in changes.of_versions(foreseen, present, python.python, only_doubts=True)
        )
        steps += dict.fromkeys(
            line for build in builds for line in build.describe_toolchain() if line not in self._outcome.plan
        )
        if is_first and not (steps or planned.offers or planned.failures):
            self._say(f"{python.executable}: all that is asked for is installed")
        elif steps:
            also = " also" if self._outcome.plan else ""
            self._outcome.plan += map(report.redact, steps)
            self._say("\n  ".join([f"{python.executable}: torchkiln will{also}", *steps]))

    def _explain(self, artifact: Artifact, target: choose.InstallTarget) -> None:
        self._outcome.chosen.append((artifact, reasons := choose.reasons(artifact, target)))
        self._say(f"{self._installer.python.executable}: {from_index.describe(target)}")
        self._say("\n  ".join([f"chose {artifact.file}", *reasons]))
        if warning := choose.warning(artifact, target):
            report.warn(warning)

    def _install_packages(self, packages: Sequence[Wanted]) -> None:
        """Install ordinary packages. A wheel among them that is for another torch is built instead."""
        planned = self._plan
        if not packages:
            return
        self._installer.install_packages(packages, planned.resolver.for_installing())
        present = self._installer.distributions()
        for name in sorted(planned.misfits(one.name for one in packages)):
            with planned.attempting(name):
                pin = Wanted(name, SpecifierSet(f"=={present[name].version.partition('+')[0]}"))
                if not (origin.of_recipe(pin) or planned.wish.may_build):
                    raise Failed(
                        f"{name} {present[name].version} is installed, but is for another torch or GPU",
                        f"to compile it, run: torchkiln install {name}{pin.specifier} --build",
                    )
                planned.add(planned.new_build(pin, origin.of_name(pin, from_pypi=True)))

    def _keep_pins(self, asked: Sequence[Wanted]) -> None:
        """Let no later requirement undo a version that the user has asked for, and got."""
        present = self._installer.distributions()
        self._plan.resolver.request.constraints += [
            one
            for one in asked
            if one.name in present
            and one.specifier
            and one.specifier.contains(present[one.name].version, prereleases=True)
        ]

    def _install_offer(self, offer: from_index.Offer) -> None:
        artifact = offer.artifact
        with report.step(f"install {artifact.name}"):
            self._installer.commit([*self._installer.command, *offer.arguments()])
        installed = self._installer.just_installed(artifact.name, artifact.version)
        origin.record_index(
            installed, origin.Origin(index=offer.root, variant=str(self._plan.wish.choices.variant or ""))
        )
        self._note(installed)

    def _note(self, installed: Distribution) -> None:
        self._outcome.installed[installed.name] = installed.version
        self._say(f"installed {installed.name} {installed.version}")

    def _build_side_by_side(self) -> None:
        """Run the builds that wait for no other, and install each wheel whose requirements are there."""
        planned, present = self._plan, self._installer.distributions()
        self._announce(())
        to_come = {build.name for build in planned.builds} | {build.name for build, _ in self._waiting}
        ready = [
            one for one in planned.builds if not one.build_requirements & (to_come - {one.name})
        ] or planned.builds
        planned.builds = [one for one in planned.builds if one not in ready]

        def obtain(build: LocalBuild) -> None:
            with planned.attempting(build.name):
                if failed := build.build_requirements & planned.failures.keys():
                    raise Failed(f"its build requires {min(failed)}, which failed")
                self._waiting.append((build, build.obtain(planned.machine, present)))

        # One more than there are cores, so that one build's scripts overlap another's compiles.
        with ThreadPoolExecutor(max_jobs() + 1) as pool:
            list(pool.map(obtain, ready))
        process.check_stopping()
        before, waiting, self._waiting = len(self._new), self._waiting, []
        for build, wheel in sorted(waiting, key=lambda pair: self._announced.index(pair[0])):
            with planned.attempting(build.name):
                self._install_when_ready(build, wheel)
        # A setup.py may import another extension without saying so.
        for build in ready if len(self._new) > before else ():
            if (error := planned.failures.get(build.name)) and "ModuleNotFoundError" in error.message:
                del planned.failures[build.name]
                planned.builds.append(build)

    def _install_when_ready(self, build: LocalBuild, wheel: Wheel) -> None:
        planned, metadata = self._plan, read_metadata(wheel.file)
        name = canonicalize_name(metadata.name)
        if name in self._new:
            plan.refuse_namesake(build, self._new[name])
            return
        build.require_the_same_package(metadata)
        planned.provided.setdefault(name, build)
        # A rebuild leaves the other packages alone, unless another CUDA needs other libraries.
        stated = [
            line for line in metadata.requires if not (build.replaces and line in build.replaces.requires)
        ]
        found = planned.resolve(planned.requirements(stated, build.wanted.extras, name))
        if failed := {*found.claimed, *found.failures} & planned.failures.keys():
            raise Failed(f"it is built, but requires {min(failed)}, which is not installed")
        if found.claimed & {one.name for one in planned.builds}:
            self._waiting.append((build, wheel))
            return
        self._announce(found.packages)
        planned.require_version(name, metadata.version)
        present, python = self._installer.distributions(), self._installer.python.python
        for step in changes.of_versions({name: metadata.version}, present, python, only_doubts=True):
            if not (build.version and any(line.startswith(step[:40]) for line in self._outcome.plan)):
                report.warn(f"this will {step}")
        if wheel.artifact:
            self._check_against_the_gpus(wheel.artifact, build)
        self._install_packages(found.packages)
        installed = self._installer.install_wheel(wheel.file, origin.files(wheel.origin))
        self._new[name] = build
        self._place(build, installed)
        self._note(installed)

    def _check_against_the_gpus(self, artifact: Artifact, build: LocalBuild) -> None:
        """It is no error to build for another machine's GPU, as on a cluster's login node."""
        target = from_index.look_at(self._installer.python, [artifact], "")
        (verdict,) = choose.judge([artifact], target, SpecifierSet(), build.choices.variant)
        if verdict.objections:
            report.warn(f"{artifact.name} will not run on this machine: {'; '.join(verdict.objections)}")
        self._outcome.chosen.append((artifact, choose.reasons(artifact, target)))

    def _place(self, build: LocalBuild, installed: Distribution) -> None:
        if build.folder and not build.origin.editable:
            root = _checkout_of(build.folder, self._checkouts)
            in_checkout.place(self._checkouts.setdefault(root, Checkout(root)), build.folder, installed)

    def _try_imports(self) -> None:
        python, present = self._installer.python, self._installer.distributions()
        with ThreadPoolExecutor(max_jobs()) as pool:
            for findings in pool.map(lambda name: imports.check(python, present[name]), self._new):
                for one in findings:
                    report.warn(f"it is installed, but {one.path} {one.message}\n  {one.fix}")


def _checkout_of(project: Path, roots: Collection[Path]) -> Path:
    """Return the outermost folder whose code may import this project's modules."""
    around = [folder for folder in project.parents if folder not in (Path.home(), *Path.home().parents)]
    is_in_use = (
        one
        for one in around
        if one in roots or (one / ".git").exists() or (one == Path.cwd() and any(one.glob("*.py")))
    )
    return [project, *is_in_use][-1]
