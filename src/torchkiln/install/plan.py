"""Decide where a package comes from: an index, or a build for this environment."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet

from torchkiln import formats, report
from torchkiln.build.job import Options
from torchkiln.host import interpreter
from torchkiln.index import catalogue
from torchkiln.install import choose, installers, local_build, request, source
from torchkiln.model.artifact import Artifact
from torchkiln.model.variant import Variant
from torchkiln.store import cache


@dataclass(frozen=True)
class Wish:
    """What the user asked for."""

    name: str
    index: str | None
    may_build: bool
    interpreter: str | None
    variant: Variant | None
    installer: str
    options: Options
    config_settings: Mapping[str, tuple[str, ...]]  # in place of the recipe's settings of those names


@dataclass(frozen=True)
class Offer:
    """The builds under one root, judged for one environment. The best comes first."""

    verdicts: Sequence[choose.Verdict]
    root: str
    interpreter: interpreter.Interpreter
    machine: choose.InstallTarget
    needs: Sequence[Artifact] = ()  # wheels under the same root that it requires
    is_local_build: bool = False

    def commands(self, installer: str, *, dependencies: bool) -> list[list[str]]:
        artifact = self.verdicts[0].artifact
        if not formats.of(artifact.format).PIP_INSTALLS:
            raise request.leave_to_conda(artifact, self.root)
        return installers.commands(
            artifact if dependencies else artifact.without_dependencies(),
            self.root,
            self.interpreter,
            self.machine.torch,
            installer,
            self.needs,
            is_local_build=self.is_local_build,
        )


def choose_origin(wish: Wish) -> Offer | local_build.LocalBuild:
    if wish.index is not None and (offer := _from_index(wish, catalogue.root_of(wish.index))):
        return offer
    recipe = source.recipe_for(wish.name, from_pypi=wish.may_build)
    settings = {**recipe.build.config_settings, **wish.config_settings}
    recipe = replace(recipe, build=replace(recipe.build, config_settings=settings))
    planned = local_build.plan(recipe, interpreter.chosen(wish.interpreter), wish.variant, wish.options)
    installers.install_command(planned.interpreter, wish.installer)  # refuses before the compile
    return planned


@contextmanager
def built(wish: Wish, planned: local_build.LocalBuild) -> Iterator[Offer]:
    """Build the wheel, and offer it from a folder that lasts as long as the block."""
    with cache.workspace() as work:
        root = str(work / "dist")
        artifact, needs = planned.run(work / "dist")
        machine = request.look_at(planned.interpreter, [artifact], root)
        verdicts = choose.judge([artifact], machine, SpecifierSet(), wish.variant)
        yield Offer(verdicts, root, planned.interpreter, machine, needs, is_local_build=True)


def _from_index(wish: Wish, root: str) -> Offer | None:
    wanted, python = request.parse_request(wish.name), interpreter.chosen(wish.interpreter)
    artifacts = request.builds(wanted.name, root, may_lack=wish.may_build)
    if not artifacts:
        report.info(f"{root} has no package {wanted.name}, so it is built here")
        return None
    machine = request.look_at(python, artifacts, root)
    verdicts = choose.judge(artifacts, machine, wanted.specifier, wish.variant)
    if verdicts[0].objections and wish.may_build:
        report.info(f"no build in {root} fits, so it is built here")
        return None
    return Offer(verdicts, root, python, machine)
