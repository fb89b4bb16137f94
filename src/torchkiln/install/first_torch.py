"""Choose and install a torch for an environment that has none."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln import report, settings
from torchkiln.doctor import gpus
from torchkiln.errors import Failed, KilnError, Unavailable
from torchkiln.host import gpu
from torchkiln.host.interpreter import Interpreter
from torchkiln.install import changes
from torchkiln.install.installers import Installer
from torchkiln.install.own_torch import FAMILY, label_of_page, pinned_version
from torchkiln.install.resolver import Candidate, Resolver
from torchkiln.install.wanted import Request, Wanted
from torchkiln.model import label, platforms, table
from torchkiln.model.torch import TorchBuild
from torchkiln.model.variant import Variant
from torchkiln.toolchain.torch import compatible_releases


def limits_if_needed(request: Request, installer: Installer) -> list[Wanted] | None:
    """Return the limit that a request's other requirements put on torch, where uv can tell.

    Return None unless a file or a repository asks for torch, or for something that cannot do without it.
    """
    names = {one.name for one in (*request.wanted, *request.from_conda)}
    listed = [one for one in request.wanted if one.by == "file"]
    is_needed = bool(names & {*FAMILY, "pytorch"}) or any(one.url and not one.place for one in listed)
    if is_needed:
        listed = [one for one in listed if not one.url]
        if any(one.name == "torch" and pinned_version(one) for one in (*listed, *request.constraints)):
            return []
    if not listed:
        return [] if is_needed else None
    extensions = []

    def claim(candidate: Candidate) -> bool:
        extensions.append(candidate.may_be_extension())
        return extensions[-1]

    try:
        found = Resolver(installer, request, None, may_build=False).resolve(listed, (), claim)
    except KilnError as error:
        return [] if is_needed or "torch" in error.message else None
    versions = [pinned_version(one) for one in found.packages if one.name == "torch"]
    if not (is_needed or versions or any(extensions)):
        return None
    return [Wanted("torch", SpecifierSet(f"<={version.public}")) for version in versions if version]


def install(
    request: Request, limits: list[Wanted], installer: Installer, say: Callable[[str], None], *, dry_run: bool
) -> list[str]:
    """Install the first of the candidates that can be had, and return the plan's lines."""
    python = installer.python
    is_a_tools = any((python.prefix / name).exists() for name in ("pipx_metadata.json", "uv-receipt.toml"))
    if is_a_tools or python.prefix.parent.name.startswith("archive-v"):  # the latter is uvx's
        raise Unavailable(
            f"{python.prefix} is torchkiln's own environment, and has no torch",
            "activate the project's environment, or name it with --interpreter",
        )
    present, first_error = installer.distributions(), None
    for torch, pages in _candidates(request, python, limits):
        own = replace(
            request, wanted=[], constraints=[], find_links=[*request.find_links, *pages], require_hashes=False
        )
        if (
            own.index_url
            and _variant_of_page(own.index_url)
            and not str(torch.specifier).endswith(str(_variant_of_page(own.index_url)))
        ):
            own.index_url = None
        resolver, numpy = Resolver(installer, own, None, may_build=False), _numpy_for(torch)
        asked = [replace(torch, by="package"), *([] if "numpy" in present else numpy)]
        try:
            found = resolver.resolve(asked, (), lambda _: False)
            if found.failures:
                raise next(iter(found.failures.values()))
        except Failed as error:
            first_error = first_error or error
            continue
        hashes = next(
            (
                one.hashes
                for one in request.wanted
                if one.name == "torch" and pinned_version(one) == pinned_version(torch)
            ),
            (),
        )
        packages = [replace(one, hashes=hashes) if one.name == "torch" else one for one in found.packages]
        steps = changes.of_packages(packages, present, python.python)
        say("\n  ".join([f"{python.executable} has no torch, so torchkiln will first", *steps]))
        if not dry_run:
            installer.install_packages(packages, resolver.for_installing())
        return steps
    assert first_error
    raise first_error


def _variant_of_page(url: str) -> Variant | None:
    return label.parse(label_of_page(url)).variant


def _candidates(
    request: Request, python: Interpreter, limits: list[Wanted]
) -> Iterator[tuple[Wanted, list[str]]]:
    """Yield the torches to try in an environment that has none, each with the pages that have it."""
    from_conda = [replace(one, name=one.name.replace("pytorch", "torch")) for one in request.from_conda]
    asked = [one for one in (*request.wanted, *request.constraints, *from_conda) if one.name in FAMILY]
    known = table.builds(platform=platforms.default())
    named = [build for build in known if all(_admits(one, build) for one in (*asked, *limits))]
    own = next((one for one in asked if one.name == "torch"), Wanted("torch"))
    if own.url or not named or not platforms.is_linux():  # the table lists the builds for Linux
        yield own, []
        return
    survey, index = gpu.survey(), settings.torch_index()
    usable = [build for build in known if python.python in build.pythons]
    if survey.driver and survey.gpus:
        usable = gpus.runnable_builds(python.python, survey.gpus[0], survey.driver)
    pages = [request.index_url or "", *request.extra_index_urls, *request.find_links]
    variant = next(
        filter(None, [label.parse(str(own.specifier)).variant, *map(_variant_of_page, pages)]), None
    )
    usable = [build for build in usable if build.on_pypi or index or build.variant == variant]
    usable.sort(
        key=lambda build: (Version(build.version), build.variant == variant, build.on_pypi, build.variant)
    )
    fitting = [build for build in usable if build in named][::-1]
    if not fitting:
        later = [build for build in usable if Version(build.version) > Version(named[-1].version)]
        fitting = [build for build in later if build.release == later[0].release][::-1]
        where = f"Python {python.python}" + (" with this GPU and driver" if survey.gpus else "")
        if not fitting:
            raise Unavailable(
                f"PyTorch has no build of {own} for {where}", "use another Python, or update the driver"
            )
        report.warn(f"PyTorch has no build of {own} for {where}, so the next release that has one is taken")
    for build in fitting:
        pin = f"==={build.version}" if build.on_pypi else f"=={build.version}+{build.variant}"
        yield (
            Wanted("torch", SpecifierSet(pin)),
            [] if build.on_pypi or not index else [f"{index}/{build.variant}/torch/"],
        )


def _numpy_for(torch: Wanted) -> list[Wanted]:
    """Return the NumPy to install with a torch that cannot use the newest."""
    version = pinned_version(torch)
    caps = [cap for cap in compatible_releases(version.base_version) if cap == "numpy<2"] if version else []
    return [Wanted("numpy", SpecifierSet("<2"), by="file") for _ in caps]


def _admits(one: Wanted, build: TorchBuild) -> bool:
    public = SpecifierSet(re.sub(r"\+[\w.]+", "", str(one.specifier)))
    versions = (
        [build.version]
        if one.name == "torch"
        else table.companion_versions(one.name, build.version, build.variant)
    )
    return any(public.filter(versions))
