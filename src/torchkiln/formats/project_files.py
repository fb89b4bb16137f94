"""What a user's project writes down to get an artifact, and the variant of torch that goes with it.

A resolver takes torch from PyPI unless it is told otherwise, and PyPI has one variant of each release.
"""

import json
import re

from torchkiln import settings
from torchkiln.formats import instructions, torches
from torchkiln.formats.instructions import InstallPlan, Step
from torchkiln.formats.torches import TorchDownload
from torchkiln.model import layout
from torchkiln.model.artifact import Artifact
from torchkiln.model.versions import numbers


def by_tool(plan: InstallPlan, root: str) -> dict[str, Step]:
    """`root` is the tree's URL. A private torch is on no index, so no file can bring it."""
    if not plan.pip_installs:
        return {"pixi-conda": Step("Save as pixi.toml, and run pixi install", _pixi_conda(plan, root))}
    plan = plan.confirmed
    torch = plan.torch_download
    if torch is None:
        return {}
    return {
        "requirements.txt": Step("Save as requirements.txt, for pip or uv", _requirements(plan, torch, root)),
        "pyproject.toml": Step("Save as pyproject.toml, and run uv sync", _uv(plan, torch, root)),
        "pixi": Step("Save as pixi.toml, and run pixi install", _pixi_wheels(plan, torch, root)),
    }


def _requirements(plan: InstallPlan, torch: TorchDownload, root: str) -> str:
    links = [instructions.page_of(artifact, root) for artifact in plan.artifacts]
    return _lines(
        *(torch.options or [f"# PyPI's torch is the {torch.variant} build."]),
        f"torch{torch.pin}",
        *(f"-c {layout.url(root, path)}" for path in plan.constraints),
        *map(instructions.requirement, plan.artifacts),
        *map(" ".join, instructions.pip_options(plan.artifacts, links + plan.companion_pages)),
    )


def _uv(plan: InstallPlan, torch: TorchDownload, root: str) -> str:
    constraints = [name + pin for name, pin in plan.companion_pins.items()]
    triton = torches.triton_pages(plan.torch, torch.variant)
    requirements = [f"torch=={torch.versions}", *map(instructions.requirement, plan.artifacts)]
    sources = {
        name: (f"pytorch-{url.removeprefix(f'{settings.PYTORCH_INDEX}/').replace('/', '-')}", url)
        for name, url in _pytorch_indexes(plan, torch).items()
    }
    sources |= {one.name: (f"{one.name}-{plan.variant}", _index(one, root)) for one in plan.artifacts}
    names = {url: name for name, url in reversed(sources.values())}
    return _lines(
        "[project]",
        'name = "my-project"',
        'version = "0.1.0"',
        plan.pythons and f'requires-python = "{_python_specifier(plan.pythons)}"',
        "dependencies = [",
        *(f'    "{requirement}",' for requirement in requirements),
        "]",
        "\n[tool.uv]",
        f"environments = [\"sys_platform == 'linux' and platform_machine == '{plan.platform.machine}'\"]",
        constraints and f"constraint-dependencies = {json.dumps(constraints)}",
        triton and f"find-links = {json.dumps(triton)}",
        "\n[tool.uv.sources]",
        not torch.index and f"# torch comes from PyPI, which has its {torch.variant} build.",
        *(f'{package} = {{ index = "{names[url]}" }}' for package, (_, url) in sources.items()),
        *(
            f'\n[[tool.uv.index]]\nname = "{name}"\nurl = "{url}"\nexplicit = true'
            for url, name in reversed(names.items())
        ),
    )


def _pytorch_indexes(plan: InstallPlan, torch: TorchDownload) -> dict[str, str]:
    """Return the index of each package that does not come from PyPI."""
    beside = dict.fromkeys(plan.companion_pins, torches.companion_index(torch.variant))
    return {"torch": torch.index, **beside} if torch.index else {}


def _pixi_wheels(plan: InstallPlan, torch: TorchDownload, root: str) -> str:
    indexes = _pytorch_indexes(plan, torch)

    def from_pytorch(name: str, pin: str) -> str:
        if indexes:
            return f'{name} = {{ version = "{pin or "*"}", index = "{indexes[name]}" }}'
        return f'{name} = "{pin or "*"}"  # PyPI has its {torch.variant} build.'

    return _lines(
        *_pixi_start(plan, ["conda-forge"]),
        *(
            f'\n[pypi-options]\nfind-links = [{{ url = "{page}" }}]'
            for page in torches.triton_pages(plan.torch, torch.variant)
        ),
        "\n[pypi-dependencies]",
        from_pytorch("torch", f"=={torch.versions}"),
        *(
            f'{one.name} = {{ version = "=={one.version}", index = "{_index(one, root)}" }}'
            for one in plan.artifacts
        ),
        plan.companion_pins and "\n[pypi-options.dependency-overrides]",
        *(from_pytorch(name, pin) for name, pin in plan.companion_pins.items()),
    )


def _pixi_conda(plan: InstallPlan, root: str) -> str:
    [artifact] = plan.artifacts
    specs = [
        *map(str.split, instructions.conda_pins(artifact)),
        [artifact.name, f"=={artifact.version}", instructions.conda_build_string(artifact)],
    ]
    return _lines(
        *_pixi_start(plan, [layout.url(root, layout.CHANNEL), "conda-forge"]),
        *(_pixi_dependency(*words) for words in specs if len(words) in (2, 3)),
        plan.needs_driver and f'\n[system-requirements]\ncuda = "{plan.variant.dotted}"',
    )


def _pixi_start(plan: InstallPlan, channels: list[str]) -> list[str]:
    return [
        "[workspace]",
        f"channels = {json.dumps(channels)}",
        f'platforms = ["{plan.platform.subdir}"]',
        "\n[dependencies]",
        f'python = "{_python_specifier(plan.pythons) if plan.pythons else "*"}"',
    ]


def _pixi_dependency(name: str, version: str, build: str = "") -> str:
    key = name if re.fullmatch(r"[\w-]+", name) else json.dumps(name)
    value = json.dumps(version)
    return f"{key} = {{ version = {value}, build = {json.dumps(build)} }}" if build else f"{key} = {value}"


def _index(artifact: Artifact, root: str) -> str:
    return instructions.page_of(artifact, root).removesuffix(layout.PAGE)


def _python_specifier(pythons: tuple[str, ...]) -> str:
    minors = sorted(numbers(python)[1] for python in pythons)
    gaps = (f"!=3.{minor}.*" for minor in range(minors[0], minors[-1]) if minor not in minors)
    return ",".join([f">=3.{minors[0]}", f"<3.{minors[-1] + 1}", *gaps])


def _lines(*lines: object) -> str:
    """A line whose condition failed is left out."""
    return "\n".join(line for line in lines if isinstance(line, str))
