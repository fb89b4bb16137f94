"""Environments that hold a cell's torch, and never another."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from torchkiln import report, settings
from torchkiln.errors import Failed, Unavailable
from torchkiln.formats import torches
from torchkiln.model import platforms, table
from torchkiln.model.artifact import Artifact
from torchkiln.model.cell import Cell
from torchkiln.model.requirements import applies, name_of, parse
from torchkiln.model.versions import is_public, numbers
from torchkiln.store import cache
from torchkiln.toolchain import emulation, extensions, layers, nvidia_wheels, torch
from torchkiln.upstream import offers

# Where torch's own layer has one of these, a second copy would cost gigabytes, and hide torch's.
_FROM_TORCH = re.compile(r"(torch|nvidia-.*|cuda-(toolkit|bindings|pathfinder))")
# torchkiln asks for these itself, and can do without them.
_RARELY_NEEDED = ("pip", "wheel", "packaging")


@dataclass(frozen=True)
class TestEnvironment:
    __test__ = False

    python: Path
    variables: dict[str, str]  # the whole environment of the tests
    torch: str = ""
    has_artifact: bool = False  # False leaves it to the runner, which installs with pip
    has_pip: bool = True


def test_environment(
    cell: Cell, requires: Sequence[str], folder: Path, wheels: Sequence[Artifact] = ()
) -> TestEnvironment:
    """A new environment in `folder` with the cell's torch, numpy, pip, `requires` and `wheels`."""
    platforms.require_buildable(cell.platform)
    choice = torch.choose(cell.torch, cell.python, sibling=True)
    torch_layer = torch.fetch(choice)
    tools = requirements_layer(choice, ["pip", *requires], wheels)
    interpreter = _python(choice, cell.platform)
    if own := choice.build.environment:
        # Its own packages come first, since they may be built for its torch alone.
        sites = [*own.site_packages, tools.site_packages]
    else:
        sites = [tools.site_packages, torch_layer.site_packages]
    python = layers.new_environment(interpreter, folder, sites)
    if cell.platform.is_foreign:
        emulation.wrap_python(folder, cell.platform)
    if wheels and own:
        # They are installed over the environment's own builds of those packages, so they must come first.
        files = [one.local_file for one in wheels if one.local_file]
        layers.run_uv(["pip", "install", "--python", python, "--no-deps", "--no-cache", *files])
    if nvidia_wheels.among([*requires, *(line for one in wheels for line in one.requires)]):
        nvidia_wheels.link_libraries(interpreter.site_packages(folder), sites)
    has_pip = any((site / "pip").is_dir() for site in sites)
    variables = {
        "PATH": f"{python.parent}:/usr/local/bin:/usr/bin:/bin",
        "HOME": str(folder),
        "LANG": "C.UTF-8",
        "PIP_CONFIG_FILE": "/dev/null",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PYTHONNOUSERSITE": "1",
        **settings.gpu_environment(),
    }
    return TestEnvironment(python, variables, choice.version, has_pip=has_pip)


def requirements_layer(
    choice: torch.TorchChoice, requires: Sequence[str], wheels: Sequence[Artifact] = ()
) -> layers.Layer:
    """`requires`, at versions that suit this torch. A requirement on torch itself is dropped.

    `wheels` were built for this torch, and stand for any requirement of their names.
    """
    built, platform = sorted(name_of(one.name) for one in wheels), choice.build.platform
    lines = [
        *requires,
        *(line for one in wheels for line in one.requires if applies(parse(line), choice.python, platform)),
    ]
    wanted = sorted({line for line in lines if name_of(line) not in ("torch", *built)})
    names = {name_of(line) for line in wanted}
    interpreter = _python(choice)
    # Many a setup.py still imports pkg_resources, which setuptools 82 dropped.
    caps = [*torch.compatible_releases(choice.build.version), "setuptools<82"]
    constraints = [cap for cap in caps if not _outgrown(cap, wanted)]
    # Only a release is on pip's indexes, where it can decide the versions of what requires it.
    if choice.is_released:
        constraints.insert(0, f"torch=={choice.build.version}")
    if is_public(choice.build.version):
        constraints += [
            f"{name}=={version}"
            for name in torches.COMPANIONS
            for version in table.companion_versions(name, choice.build.version, choice.build.variant)
            if table.lists(choice.build.release) and not choice.build.environment
        ]

    def install(folder: Path) -> None:
        triton = _triton_pins(torch.fetch(choice)) if "triton" in names else []
        unreleased = _unreleased_triton(triton, choice)
        left_out = [*built, *map(name_of, unreleased), *([] if choice.is_released else ["torch"])]
        (folder / "constraints.txt").write_text("\n".join([*constraints, *triton]))
        (folder / "excludes.txt").write_text("\n".join(left_out))
        (folder / "builds.txt").write_text(extensions.NO_TORCH)
        common = ["--python", str(folder), "--build-constraints", str(folder / "builds.txt")]
        common += layers.options_for(platform)
        needed = [line for line in wanted if not _comes_with_torch(line, choice)]
        with (
            report.step(f"{'look for' if is_cut_off else 'fetch'} {', '.join(sorted(names))}"),
            extensions.never_compiled(),
        ):
            options = [*common, "--no-header", "--no-annotate", "-c", str(folder / "constraints.txt")]
            options += ["--excludes", str(folder / "excludes.txt")]
            pins = _solve_without_index(needed, options, choice) if is_cut_off else _solve(needed, options)
            needs_torch = "torch" in pins or not choice.is_released
            if needs_torch and is_cut_off:
                pins = {
                    name: line
                    for name, line in pins.items()
                    if name in names or not _FROM_TORCH.fullmatch(name)
                }
            elif needs_torch:
                if "torch" in pins:
                    # Again without torch, to learn what the others need for themselves.
                    (folder / "constraints.txt").write_text("\n".join(pins.values()))
                    (folder / "excludes.txt").write_text("\n".join(["torch", *left_out]))
                    pins = _solve(needed, options)
                supplied = set(filter(_FROM_TORCH.fullmatch, torch.fetch(choice).versions())) - names
                pins = {name: line for name, line in pins.items() if name not in supplied}
            for name in pins.keys() & set(torches.COMPANIONS):
                pins[name] = _beside_torch(name, pins[name], choice)
            files = [one.local_file.resolve().as_uri() for one in wheels if one.local_file]
            layers.run_uv(
                ["pip", "install", *common, "--no-deps", "-r", "-"],
                stdin="\n".join([*pins.values(), *unreleased, *files]),
                offline=is_cut_off,
            )
        extensions.refuse_misfits(interpreter.site_packages(folder), choice, but=built)

    origin = [choice.version, choice.local_version, choice.candidate]
    inputs: list[object] = [constraints, wanted, *origin, *sorted(one.sha256 for one in wheels)]
    if own := choice.build.environment:
        inputs.append(str(interpreter.executable))
    name = layers.layer_name("requires", choice.python, inputs, platform)
    is_cut_off = bool(own and not cache.holds("packages", name) and not layers.index_is_within_reach())
    if is_cut_off:
        name = cache.keyed(name, _lacking(wanted, choice))
    return layers.layer("packages", name, interpreter, install)


def _python(choice: torch.TorchChoice, platform: platforms.Platform | None = None) -> layers.Python:
    if own := choice.build.environment:
        return layers.Python(choice.python, own.python.parents[1], (), own.python.resolve())
    return layers.python(choice.python, platform)


def _lacking(wanted: Sequence[str], choice: torch.TorchChoice) -> list[str]:
    """Return the requirements that the user's own environment does not meet."""
    assert choice.build.environment
    versions: dict[str, str] = {}
    for site in reversed(choice.build.environment.site_packages):
        versions |= layers.Layer(site, site).versions()
    applying = (line for line in wanted if applies(parse(line), choice.python))
    return [
        line
        for line in applying
        if name_of(line) not in versions
        or not parse(line).specifier.contains(versions[name_of(line)], prereleases=True)
    ]


def _solve_without_index(
    wanted: Sequence[str], options: Sequence[str], choice: torch.TorchChoice
) -> dict[str, str]:
    """Count on the environment's own packages, as pip does with no isolation, and then on local files."""
    pins: dict[str, str] = {}
    for line in _lacking(wanted, choice):
        try:
            pins |= _solve([line], options, offline=True)
        except (Failed, Unavailable):
            if name_of(line) not in _RARELY_NEEDED:
                report.warn(f"the package index is out of reach, and the environment lacks {line}")
    return pins


def _comes_with_torch(line: str, choice: torch.TorchChoice) -> bool:
    wanted = parse(line)
    version = torch.fetch(choice).versions().get(name_of(line)) if nvidia_wheels.among([line]) else None
    return version is not None and not wanted.url and wanted.specifier.contains(version)


def _beside_torch(name: str, pin: str, choice: torch.TorchChoice) -> str:
    """The build of that release which was made with this torch. Another does not import."""
    version = pin.partition("==")[2].partition("+")[0]
    if not version or choice.build.environment:
        return pin
    if not (choice.local_version or choice.folder):
        return f"{name}==={version}"
    day = choice.build.version.partition(".dev")[2]
    link = torch.find_wheel(choice, name, rf"[\d.]+dev{day}" if day else re.escape(version))
    if not link and choice.folder and not choice.is_released:
        # The released ones keep to the stable ABI, so they serve a later torch too.
        link = torch.find_wheel(
            choice, name, re.escape(version), offers.pytorch_folder(choice.build.variant, "")
        )
    if not link:
        raise Unavailable(
            f"the index of torch {choice.version} has no {name} {version} for it, and PyPI's would not load",
            f"add that {name} to the index, or set TORCHKILN_TORCH_INDEX to a whole mirror of PyTorch's",
        )
    return f"{name} @ {link}"


def _unreleased_triton(pins: Sequence[str], choice: torch.TorchChoice) -> list[str]:
    """Return a requirement for the triton of a nightly or a candidate, which only its own index has."""
    if choice.is_released or not choice.folder:
        return []
    versions = (re.escape(one.version) for pin in pins for one in parse(pin).specifier)
    links = (torch.find_wheel(choice, "triton", version) for version in versions)
    return [f"triton @ {link}" for link in links if link][:1]


def _solve(wanted: Sequence[str], options: Sequence[str], *, offline: bool = False) -> dict[str, str]:
    solved = layers.run_uv(
        ["pip", "compile", *options, "-"], stdin="\n".join(wanted), offline=offline
    ).splitlines()
    return {name_of(line): line for line in solved if line.strip()}


def _outgrown(cap: str, wanted: Sequence[str]) -> bool:
    """Whether the project itself asks for a version at or above a cap such as `numpy<2`."""
    name, _, limit = cap.partition("<")
    floors = (one for line in wanted if name_of(line) == name for one in Requirement(line).specifier)
    return any(
        one.operator[0] in "=>~" and tuple(map(int, re.findall(r"\d+", one.version))) >= numbers(limit)
        for one in floors
    )


def _triton_pins(torch_layer: layers.Layer) -> list[str]:
    metadata = next(torch_layer.site_packages.glob("torch-*.dist-info")) / "METADATA"
    return re.findall(r"^Requires-Dist: (triton\b.*)", metadata.read_text(errors="replace"), re.MULTILINE)
