"""Which GPU runs which code, for the rule itself and for each command that asks it."""

from dataclasses import replace

import pytest

from support.cells import cell_of, cuda_of
from torchkiln.host.gpu import Gpu
from torchkiln.model import gpu_support
from torchkiln.testing.runner import machine
from torchkiln.toolchain import selection

GPUS = "5.0 5.2 5.3 6.0 6.1 6.2 7.0 7.2 7.5 8.0 8.6 8.7 8.9 9.0 10.0 10.1 10.3 11.0 12.0 12.1"


def served(name, compiler=()):
    (target,) = gpu_support.from_names([name])
    return " ".join(gpu for gpu in GPUS.split() if target.runs_on(gpu, compiler))


@pytest.mark.parametrize(
    ("code", "gpus"),
    [
        ("sm_50", "5.0 5.2"),
        ("sm_53", "5.3"),
        ("sm_60", "6.0 6.1"),
        ("sm_62", "6.2"),
        ("sm_70", "7.0 7.5"),
        ("sm_72", "7.2"),
        ("sm_80", "8.0 8.6 8.9"),
        ("sm_86", "8.6 8.9"),
        ("sm_87", "8.7"),
        ("sm_90a", "9.0"),
        ("sm_100", "10.0 10.3"),
        ("sm_100f", "10.0 10.3"),
        ("compute_100f", "10.0 10.3"),
        ("compute_100a", "10.0"),
        ("sm_101", "10.1 11.0"),
        ("sm_101f", "10.1 11.0"),
        ("sm_110a", "10.1 11.0"),
        ("sm_120", "12.0 12.1"),
        ("compute_86", "8.6 8.7 8.9 9.0 10.0 10.1 10.3 11.0 12.0 12.1"),
        ("compute_87", "8.7 8.9 9.0 10.0 10.1 10.3 11.0 12.0 12.1"),
    ],
)
def test_the_gpus_that_run_some_code(code, gpus):
    assert served(code) == gpus


def test_orin_runs_desktop_cubins_from_cuda_13_2():
    assert [served("sm_86", compiler) for compiler in ((13, 0), (13, 2))] == ["8.6 8.9", "8.6 8.7 8.9"]
    assert served("sm_87", (13, 2)) == "8.7"


def test_the_runner_names_the_code_that_really_runs():
    assert machine.image(["sm_80", "sm_87"], "8.9") == "cubin sm_80"
    assert machine.image(["sm_80", "compute_80"], "8.7") == "PTX compute_80 through the JIT"
    assert machine.image(["sm_101"], "10.3") is None


@pytest.mark.parametrize(
    ("variant", "gpu", "arch"),
    [("cu116", "8.9", "8.6"), ("cu113", "8.7", "8.6+PTX"), ("cu128", "10.3", "10.0")],
)
def test_develop_compiles_code_that_the_gpu_runs(monkeypatch, variant, gpu, arch):
    monkeypatch.setattr("torchkiln.host.gpu.gpus", lambda: [Gpu("GPU", gpu)])
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    torch = replace(cell_of("tiny", "2.11.0", "cu130", "3.11").torch, cuda=cuda_of(variant))
    assert selection.local_archs(torch, selection.ToolchainOptions()) == (arch,)


def test_a_recipes_specific_arch_is_taken_for_that_gpu_unless_the_user_names_one(monkeypatch):
    torch, stated = cell_of("tiny", "2.11.0", "cu130", "3.11").torch, ("8.0", "9.0a", "10.0a", "12.0+PTX")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(selection.gpu, "gpus", lambda: [Gpu("GPU", one) for one in ("8.6", "9.0")])
    assert selection.local_archs(torch, selection.ToolchainOptions(), stated) == ("8.6", "9.0a")
    assert selection.local_archs(torch, selection.ToolchainOptions(cuda_archs=("9.0",)), stated) == ("9.0",)
