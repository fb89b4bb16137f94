"""Can this machine's GPUs and driver run some device code, and if not, which build could they run?"""

from collections.abc import Iterator, Sequence

from torchkiln import settings
from torchkiln.audit import advice, coverage
from torchkiln.binary.device import DeviceCode
from torchkiln.doctor.machine import Machine
from torchkiln.host.gpu import Driver, Gpu
from torchkiln.model import gpu_support, platforms, table
from torchkiln.model.records import Finding
from torchkiln.model.torch import TorchBuild
from torchkiln.model.versions import numbers


def check(machine: Machine, name: str, codes: Sequence[DeviceCode]) -> Iterator[Finding]:
    """`name` is the package that holds `codes`."""
    driver = machine.nvidia.driver
    if driver is None or not codes:
        return
    for gpu in dict.fromkeys(machine.nvidia.gpus):
        here = f"the {gpu.name} (arch {gpu.arch}, driver {driver.version})"
        fitting = [code for code in codes if code.runs_on(gpu.arch)]
        if not fitting:
            # Kernels for exactly one arch are, as a rule, extras that a package can do without.
            extras = name != "torch" and any(code.target.suffix == "a" for code in codes)
            yield Finding(
                "missing-arch",
                "warning" if extras else "error",
                name,
                f"has no code for {here}; it holds {coverage.listing(codes)}",
                _advice(machine, name, gpu, driver),
            )
        elif not any(_driver_runs(code, driver) for code in fitting):
            code = coverage.best(fitting, gpu.arch) or fitting[0]
            newer = coverage.driver_needed(code) or f"one for CUDA {coverage.cuda_needed(code)}"
            yield Finding(
                "ptx-too-new" if code.kind == "ptx" else "driver-too-old",
                "error",
                name,
                f"has only {code.arch} for {here}, which needs a driver for CUDA "
                f"{coverage.cuda_needed(code)}, and this one stops at {driver.cuda}",
                f"update the driver to {newer} or later, or {_advice(machine, name, gpu, driver)}",
            )


def torch_codes(machine: Machine) -> list[DeviceCode]:
    """torch's own device code, as it lists it."""
    torch = machine.python.torch
    if torch is None or torch.cuda is None:
        return []
    upstream = table.find(torch.release, torch.variant, platform=platforms.default())
    targets = gpu_support.from_names(machine.imported.archs) or gpu_support.from_archs(
        upstream.archs if upstream else ()
    )
    return [DeviceCode(target, 0, compilers=(torch.cuda,), isa=torch.cuda) for target in targets]


def runnable_builds(python_version: str, gpu: Gpu, driver: Driver) -> list[TorchBuild]:
    """Return PyTorch's builds for this Python that run on this GPU and driver, the newest last."""
    return [
        build
        for build in table.builds(platform=platforms.default())
        if python_version in build.pythons
        and (target := gpu_support.best(gpu_support.from_archs(build.archs), gpu.arch, build.variant.version))
        and target.cuda_needed(build.variant.version) <= numbers(driver.cuda)
    ]


def torch_to_install(machine: Machine, gpu: Gpu, driver: Driver) -> str:
    """The command for a torch that runs on this GPU and driver: of the installed release, if there is one."""
    torch = machine.python.torch
    fitting = runnable_builds(machine.python.python, gpu, driver)
    same = [build for build in fitting if torch and build.release == torch.release]
    if not fitting:
        return f"use a Python and a driver for which PyTorch has a build with arch {gpu.arch}"
    build = (same or fitting)[-1]
    return f"run: pip install torch=={build} --index-url {settings.PYTORCH_INDEX}/{build.variant}"


def _driver_runs(code: DeviceCode, driver: Driver) -> bool:
    needed = coverage.cuda_needed(code)
    return needed is None or numbers(needed) <= numbers(driver.cuda)


def _advice(machine: Machine, name: str, gpu: Gpu, driver: Driver) -> str:
    torch = machine.python.torch
    if name == "torch" or torch is None or torch.cuda is None or not _torch_runs(machine, gpu, driver):
        rest = "" if name == "torch" else f", and then {advice.rebuild(machine.environment, name)}"
        return torch_to_install(machine, gpu, driver) + rest
    return advice.rebuild(machine.environment, name)


def _torch_runs(machine: Machine, gpu: Gpu, driver: Driver) -> bool:
    codes = torch_codes(machine)
    return not codes or any(code.runs_on(gpu.arch) and _driver_runs(code, driver) for code in codes)
