"""See that whatever an artifact loads will be there: bundled, or in a package that it requires."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln import formats
from torchkiln.audit.environment import Environment
from torchkiln.build.job import BuildOutput, Job
from torchkiln.build.stamp import bundling, libraries, requires, wheel
from torchkiln.model import requirements
from torchkiln.toolchain import conda_specs, environments, nvidia_wheels, torch


@dataclass(frozen=True)
class Supplied:
    adjustments: list[str]
    site_packages: tuple[Path, ...]  # where the audit finds torch and the required libraries


def supply(job: Job, output: BuildOutput, tree: Path) -> Supplied:
    """Bundle or require what the unpacked and repaired output in `tree` loads."""
    done, sites = [], output.site_packages
    if added := job.recipe.build.install_requires:
        is_conda = not formats.of(job.cell.format).PIP_INSTALLS
        requires.add(tree, added, conda_specs.from_requirements(added if is_conda else (), job.cell.python))
        done += [f"it requires {line.partition('@')[0].strip()} (build.install-requires)" for line in added]
    if not formats.of(job.cell.format).PIP_INSTALLS:
        return Supplied(done, sites)
    wheel.flatten_data(tree)
    if output.from_conda:
        done += bundling.bundle(tree, output.path, output.from_conda, job.log)
    if job.cell.cuda:
        with_torch = Environment(sites)
        lacking = sorted(name for name in libraries.from_outside(tree) if not with_torch.find(name))
        done += _require_nvidia_wheels(job, output, tree, lacking)
        if wanted := _nvidia_requirements(job, tree):
            choice = torch.choose(job.cell.torch, job.cell.python, sibling=job.recipe.build.sibling_torch)
            site = environments.requirements_layer(choice, wanted).site_packages
            found = (path for path in nvidia_wheels.libraries(site) if path.name in lacking)
            libraries.search_in(tree, {path.name: path.parent.relative_to(site) for path in found})
            sites += (site,)
    return Supplied(done, sites)


def _require_nvidia_wheels(job: Job, output: BuildOutput, tree: Path, lacking: list[str]) -> list[str]:
    assert job.cell.cuda
    declared = set(map(requirements.name_of, _nvidia_requirements(job, tree)))
    added: dict[str, str] = {}
    for name in lacking:
        package = output.from_conda.owner(name) if output.from_conda else None
        line = nvidia_wheels.requirement_for(name, job.cell.cuda.major, package.version if package else None)
        if line and requirements.name_of(line) not in declared:
            added.setdefault(line, name)
    if added:
        requires.add(tree, list(added), ())
    return [f"it links {name}, so it requires {line}" for line, name in added.items()]


def _nvidia_requirements(job: Job, tree: Path) -> list[str]:
    # The stamp names a malformed one.
    lines = nvidia_wheels.among(filter(requirements.is_valid, requires.declared(tree)))
    return [
        line
        for line in lines
        if requirements.applies(requirements.parse(line), job.cell.python, job.cell.platform)
    ]
