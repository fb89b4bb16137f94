"""The commands that install an artifact, for the terminal and the landing page."""

import re
import shlex
from dataclasses import dataclass, replace

from torchkiln import formats
from torchkiln.formats import torches
from torchkiln.model import layout, placement, table
from torchkiln.model.artifact import Artifact
from torchkiln.model.platforms import LINUX_64, Platform
from torchkiln.model.variant import Variant
from torchkiln.model.versions import python_range
from torchkiln.store import hashing

_TORCH = re.compile(r"(?i)torch(?![\w.-])")
_OF_AN_EXTRA = re.compile(r"\bextra *==")
_REMEMBERED = re.compile(r"(pytorch|cudatoolkit|cuda-version)(?![^\s=<>!~\[])")


@dataclass(frozen=True)
class Step:
    """One command of the install instructions, or a file's text."""

    purpose: str
    command: str
    optional: bool = False  # only some users want it


@dataclass(frozen=True)
class InstallPlan:
    """Wheels of one variant that are installed together, or one conda package."""

    artifacts: tuple[Artifact, ...]  # as `placement.served` gives them
    torch: str  # as `torches.required` gives it
    pythons: tuple[str, ...]
    platform: Platform = LINUX_64
    patch: str = ""  # the user's version of that release, if it is known not to be the newest

    @property
    def variant(self) -> Variant:
        return self.artifacts[0].variant

    @property
    def pip_installs(self) -> bool:
        return formats.of(self.artifacts[0].format).PIP_INSTALLS

    @property
    def torch_download(self) -> torches.TorchDownload | None:
        """PyPI's variant, where PyTorch may lack this one for all of the plan's Pythons."""
        may_lack = self.unconfirmed_pythons and self.unconfirmed_pythons == self.pythons
        variant = self.pypi_variant if may_lack else self.variant
        return torches.download(self.patch or self.torch, variant, self.platform)

    @property
    def companion_pins(self) -> dict[str, str]:
        """The specifiers of torchvision and torchaudio, since any requirement but torch may bring them."""
        stated = (line for one in self.artifacts for line in one.requires if not _OF_AN_EXTRA.search(line))
        if not (self.pip_installs and any(not _TORCH.match(line) for line in stated) and self.torch_download):
            return {}
        torch, variant = self.patch or self.torch, self.torch_download.variant
        return torches.companion_pins(torches.COMPANIONS, torch, variant, self.platform)

    @property
    def companion_pages(self) -> list[str]:
        torch = self.torch_download
        if not (torch and torch.index):
            return []
        return [f"{torches.companion_index(torch.variant)}/{name}/" for name in self.companion_pins]

    @property
    def constraints(self) -> dict[str, bytes]:
        """The file of `companion_pins`, if there are any, by its path in a tree. Its content names it."""
        if not (lines := [name + pin for name, pin in self.companion_pins.items()]):
            return {}
        text = "\n".join([f"# Written by {layout.GENERATOR}.", *lines, ""])
        return {f"{layout.CONSTRAINTS}/{hashing.value_sha256(text)[:12]}.txt": text.encode()}

    @property
    def earlier_patches(self) -> dict[str, "InstallPlan"]:
        """The plan for each earlier patch of its torch that has its own torchvision or torchaudio."""
        pins = self.companion_pins
        versions = (one.version for one in table.builds(self.torch, platform=self.platform)) if pins else ()
        plans = {version: replace(self, patch=version) for version in versions}
        return {version: plan for version, plan in plans.items() if plan.companion_pins != pins}

    @property
    def unconfirmed_pythons(self) -> tuple[str, ...]:
        unconfirmed = table.unconfirmed_pythons(self.torch, self.variant) if self.pip_installs else ()
        return tuple(python for python in self.pythons if python in unconfirmed)

    @property
    def confirmed(self) -> "InstallPlan":
        """For a new environment: with only the Pythons that are known to get this variant, if any is."""
        pythons = tuple(python for python in self.pythons if python not in self.unconfirmed_pythons)
        return replace(self, pythons=pythons or self.pythons)

    @property
    def pypi_variant(self) -> Variant:
        return next(build.variant for build in table.builds(self.torch) if build.on_pypi)

    @property
    def needs_driver(self) -> bool:
        """conda-forge's CUDA builds of pytorch 2 ask for one, which a login node or an image build lacks."""
        return self.variant.is_cuda and not self.torch.startswith("1.")


def install_steps(plan: InstallPlan, root: str) -> list[Step]:
    """`root` is the tree's URL or folder."""
    return _pip_steps(plan, root) if plan.pip_installs else _conda_steps(plan, root)


def own_plan(artifact: Artifact) -> InstallPlan:
    """Return the plan for the very torch that an artifact was built for."""
    pythons = formats.of(artifact.format).pythons(artifact)
    plan = InstallPlan((artifact,), torches.required(artifact), pythons, artifact.platform or LINUX_64)
    earlier = (own for version, own in plan.earlier_patches.items() if f"-torch{version}-" in artifact.cell)
    return next(earlier, plan)


def install_command(artifact: Artifact, root: str) -> str:
    """Return the one command for an environment that has the artifact's torch."""
    return install_steps(own_plan(artifact), root)[-1].command


def page_of(artifact: Artifact, root: str) -> str:
    """The page is named in full, since not every bucket answers for a folder."""
    return layout.url(root, f"{placement.release_folder(artifact)}/{layout.PAGE}")


def pip_arguments(artifact: Artifact, links: str) -> list[str]:
    return _pip_arguments((artifact,), [links])


def requirement(artifact: Artifact) -> str:
    return f"{artifact.name}=={artifact.version}"


def pip_options(artifacts: tuple[Artifact, ...], links: list[str]) -> list[tuple[str, str]]:
    """With full versions and no sdists, a missing page cannot fall through to another index."""
    return [
        ("--only-binary", ",".join(artifact.name for artifact in artifacts)),
        *(("-f", link) for link in dict.fromkeys(links)),
        *(
            ("--trusted-host", host)
            for host in dict.fromkeys(filter(None, map(layout.untrusted_host, links)))
        ),
    ]


def conda_pins(artifact: Artifact) -> list[str]:
    """Those of its requirements that choose pytorch and CUDA."""
    return list(filter(_REMEMBERED.match, (artifact.repodata or {}).get("depends", ())))


def conda_build_string(artifact: Artifact) -> str:
    return str((artifact.repodata or {}).get("build", "*"))


def _pip_steps(plan: InstallPlan, root: str) -> list[Step]:
    variant, folder, pythons = plan.variant, layout.local_folder(root), plan.confirmed.pythons
    python = table.nearest_python(pythons)
    # On disk, every uv reads a folder of wheels, and only recent ones read a page.
    links = [
        str(folder / artifact.path.rpartition("/")[0]) if folder else page_of(artifact, root)
        for artifact in plan.artifacts
    ]
    steps = [
        Step(
            f"For a new environment (Python {python_range(pythons)})",
            f"uv venv --seed --python {python} env-{variant} && . env-{variant}/bin/activate",
            optional=True,
        )
    ]
    purpose = f"Install {', '.join(artifact.name for artifact in plan.artifacts)}"
    beside: list[str] = []
    if torch := plan.torch_download:
        # A range leaves any installed torch of the release alone. Otherwise the local version wins.
        command = " ".join([f'pip install "torch=={torch.versions}"', *torch.options])
        gives = str(torch.variant)
        if plan.unconfirmed_pythons and torch.index:
            others = python_range(plan.unconfirmed_pythons)
            gives += f"; Python {others} may get {plan.pypi_variant}, which works too"
        steps.append(Step(f"If you lack torch {plan.patch or plan.torch} ({gives})", command, optional=True))
        for path in plan.constraints:
            links += plan.companion_pages
            # The torchvision of another patch would replace torch, if there were a wheel of that to take.
            beside = ["-c", str(folder / path) if folder else layout.url(root, path), "--no-binary", "torch"]
        if plan.patch or plan.earlier_patches:
            purpose += f" beside torch {torch.newest}"
    steps += _stack_steps(plan, 'pip install "patchelf>=0.18"')
    command = f"pip install {_shell_words([*_pip_arguments(plan.artifacts, links), *beside])}"
    return [*steps, Step(purpose, command)]


def _pip_arguments(artifacts: tuple[Artifact, ...], links: list[str]) -> list[str]:
    return [*map(requirement, artifacts), *(word for pair in pip_options(artifacts, links) for word in pair)]


def _conda_steps(plan: InstallPlan, root: str) -> list[Step]:
    [artifact], variant = plan.artifacts, plan.variant
    # Specs on the command line are remembered, so later installs keep this pytorch too.
    pins = [*(f"python={python}" for python in plan.pythons), *conda_pins(artifact)]
    channels = ["--override-channels", "-c", layout.url(root, layout.CHANNEL), "-c", "conda-forge"]
    package = f"{artifact.name}={artifact.version}={conda_build_string(artifact)}"
    conda = f"CONDA_OVERRIDE_CUDA={variant.dotted} conda" if plan.needs_driver else "conda"
    return [
        Step(
            "For a new environment",
            f"{conda} create {_shell_words(['-n', f'{artifact.name}-{variant}', *channels, package, *pins])}",
            optional=True,
        ),
        *_stack_steps(plan, 'conda install -c conda-forge "patchelf>=0.18"'),
        Step(
            f"Beside an installed pytorch {plan.torch} ({variant})",
            f"{conda} install --freeze-installed {_shell_words([*channels, package])}",
        ),
    ]


def _stack_steps(plan: InstallPlan, get_patchelf: str) -> list[Step]:
    if not torches.asks_for_executable_stack(plan.torch):
        return []
    site = """"$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')\""""
    return [
        Step(
            f"With glibc 2.41 or later, run this in the environment, or torch {plan.torch} will not import",
            f"{get_patchelf} && patchelf --clear-execstack {site}/torch/lib/libtorch_cpu.so",
            optional=True,
        )
    ]


def _shell_words(words: list[str]) -> str:
    # zsh and fish read some bare specs as patterns, and people know requirements in double quotes.
    return " ".join(
        f'"{word}"' if "=" in word and re.fullmatch(r"[\w.,+*=<> -]+", word) else shlex.quote(word)
        for word in words
    )
