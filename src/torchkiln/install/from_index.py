"""Look at an index and at a machine, and settle on one build."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from packaging.utils import canonicalize_name

from torchkiln import formats, report, settings
from torchkiln.errors import BadInput, Failed, Forbidden, NotFound
from torchkiln.formats import instructions
from torchkiln.host import conda_prefix, gpu
from torchkiln.host.interpreter import Interpreter
from torchkiln.host.torch_install import InstalledTorch
from torchkiln.index import catalogue
from torchkiln.install import choose
from torchkiln.install.choose import InstallTarget, Verdict
from torchkiln.install.wanted import Wanted
from torchkiln.model import layout, placement, platforms
from torchkiln.model.artifact import Artifact
from torchkiln.model.variant import Variant
from torchkiln.model.versions import is_public, numbers, release_of
from torchkiln.publish import targets
from torchkiln.publish.targets.github import GitHubTarget


class NothingFits(Failed):
    verdicts: Sequence[Verdict] = ()


@dataclass(frozen=True)
class Offer:
    """The builds under one root, judged for one environment. The best comes first, and fits."""

    wanted: Wanted
    verdicts: Sequence[Verdict]
    root: str
    target: InstallTarget

    @property
    def artifact(self) -> Artifact:
        return self.verdicts[0].artifact

    def arguments(self) -> list[str]:
        """Return what makes pip or uv install this very wheel, and nothing else."""
        artifact, variant = self.artifact, self.target.torch.variant
        # With no label in the version, a pin would admit other builds.
        if "+" in artifact.version and not targets.is_github(self.root):
            pages = placement.served(artifact)
            served = next((one for one in pages if one.variant == variant), pages[0])
            wanted = instructions.pip_arguments(served, instructions.page_of(served, self.root))
        else:
            url = artifact.url or layout.url(self.root, artifact.link())
            wanted = [f"{artifact.name} @ {url}#sha256={artifact.sha256}"]
        # Only a reinstall moves to another build of the same version.
        return [*wanted, "--no-index", "--no-deps", "--force-reinstall"]


def offer(
    wanted: Wanted,
    root: str,
    python: Interpreter,
    variant: Variant | None,
    *,
    may_lack: bool,
    may_build: bool,
) -> Offer | None:
    """Choose among an index's builds. None means that the package must come from elsewhere."""
    artifacts = builds(wanted.name, root, may_lack=may_lack or may_build)
    if not artifacts:
        report.info(f"{root} has no package {wanted.name}")
        return None
    target = look_at(python, artifacts, root)
    verdicts = choose.judge(artifacts, target, wanted.specifier, variant)
    if verdicts[0].objections and may_build:
        report.info(f"no build of {wanted.name} in {root} fits, so it is built here")
        return None
    if verdicts[0].objections:
        raise _nothing_fits(verdicts, target)
    if not formats.of(verdicts[0].artifact.format).PIP_INSTALLS:
        raise _leave_to_conda(verdicts[0].artifact, root)
    return Offer(wanted, verdicts, root, target)


def builds(name: str, root: str, *, may_lack: bool = False) -> list[Artifact]:
    try:
        artifacts = _on_github(root) if targets.is_github(root) else catalogue.read_published(root)
    except Forbidden:
        raise
    except NotFound as error:
        raise BadInput(
            f"{root} is not the root of an index: it has no {layout.CATALOGUE}",
            "give --index the URL or folder that holds index.html and whl/",
        ) from error
    found = [one for one in artifacts if canonicalize_name(one.name) == canonicalize_name(name)]
    if found or may_lack:
        return found
    names = sorted({artifact.name for artifact in artifacts})
    near = difflib.get_close_matches(canonicalize_name(name), names, n=1)
    raise Failed(
        f"{root} has no package {name}",
        f"did you mean {near[0]}?" if near else f"it has: {', '.join(names[:50]) or 'nothing'}",
    )


def _on_github(address: str) -> list[Artifact]:
    """Read from the branch, since its site may have any address. Each artifact gets its own URL."""
    settings.require_online(address)
    with targets.opened(address) as target:
        assert isinstance(target, GitHubTarget)
        target.refresh()
        if layout.CATALOGUE not in target.listing():
            raise BadInput(f"{address} has no index", "name its branch, like github:OWNER/REPO#BRANCH")
        artifacts = catalogue.load(target.read(layout.CATALOGUE), address).artifacts
        return [replace(one, url=one.url or f"{target.raw_root}/{quote(one.path)}") for one in artifacts]


def look_at(interpreter: Interpreter, artifacts: Sequence[Artifact], root: str) -> InstallTarget:
    torch = interpreter.torch
    if torch is None:
        page = "the index's landing page" if targets.is_github(root) else f"{root.rstrip('/')}/{layout.PAGE}"
        raise Failed(
            f"{interpreter.executable} has no torch, so no build can be chosen; nothing was changed\n"
            f"there are builds for: {_offered(artifacts)}",
            f"install one of those torches first ({page} gives the commands), "
            "or name another environment with --interpreter",
        )
    survey = gpu.survey()
    return InstallTarget(
        python=interpreter.python,
        glibc=interpreter.glibc,
        processor=interpreter.machine,
        torch=torch,
        conda_variant=_conda_variant(interpreter.prefix, torch),
        driver=survey.driver,
        gpus=survey.gpus,
    )


def describe(target: InstallTarget) -> str:
    gpus = ", ".join(f"{one.name} ({one.arch})" for one in dict.fromkeys(target.gpus)) or "no GPU"
    driver = f"driver {target.driver.version}" if target.driver else "no driver"
    return f"torch {target.torch.version} ({target.torch.variant}), Python {target.python}, {driver}, {gpus}"


def _nothing_fits(verdicts: Sequence[Verdict], target: InstallTarget) -> Failed:
    artifacts = [verdict.artifact for verdict in verdicts]
    name, torch = artifacts[0].name, target.torch
    flags = f"--torch {torch.release} --variant {torch.variant} --python {target.python}"
    otherwise = (
        "add --build, or build it from its source: "
        f"torchkiln build SOURCE {flags if is_public(torch.plain_version) else '--interpreter EXE'}"
        if platforms.is_linux()
        else "if one of those builds is for this system; torchkiln compiles only on Linux, which includes WSL"
    )
    failure = NothingFits(
        f"no build of {name} fits {describe(target)}; nothing was changed",
        f"use a torch that it is built for ({_offered(artifacts)}), {otherwise}",
    )
    failure.verdicts = verdicts
    return failure


def _leave_to_conda(artifact: Artifact, root: str) -> Failed:
    if targets.is_github(root):
        root = artifact.url.rpartition(f"/{layout.CHANNEL}/")[0]
    return Failed(
        f"this torch is conda's, and what fits it is the conda package {artifact.file}; nothing was changed",
        instructions.install_command(artifact, root),
    )


def _conda_variant(prefix: Path, torch: InstalledTorch) -> Variant | None:
    version, _ = conda_prefix.packages(prefix).get("pytorch", ("", ""))
    if release_of(version) != torch.release:
        return None
    toolkit = conda_prefix.cuda(prefix) if torch.cuda else None
    release = re.match(r"\d+\.\d", toolkit.version) if toolkit else None
    return Variant("cuda", numbers(release[0])) if release else torch.variant


def _offered(artifacts: Sequence[Artifact]) -> str:
    variants: dict[str, set[str]] = {}
    for artifact in artifacts:
        if not artifact.yanked:
            variants.setdefault(artifact.label.torches, set()).add(str(artifact.variant))
    releases = sorted(variants, key=lambda torches: numbers(torches.split()[1]))
    return "; ".join(f"{torch} {', '.join(sorted(variants[torch]))}" for torch in releases) or "none"
