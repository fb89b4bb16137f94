import pytest

from support import kernels
from support.projects import KERNEL
from support.toolchains import config_in
from torchkiln.model import table
from torchkiln.model.variant import Variant
from torchkiln.toolchain import selection
from torchkiln.toolchain.activation import Environment


@pytest.mark.toolchain
def test_a_torch_and_a_python_are_enough_to_compile_a_kernel(tmp_path):
    toolchain = selection.choose(table.find("2.11", Variant.parse("cu130")), "3.11", ["8.6"])
    environment = toolchain.activate(tmp_path / "toolchain").inheriting({"PATH": "/usr/bin:/bin"})
    (tmp_path / "a.cu").write_text(KERNEL)
    done = environment.run(["nvcc", "-c", "a.cu", "-o", "a.o"], cwd=tmp_path)
    assert done.status == 0, done.output
    found = kernels.kernels_in((tmp_path / "a.o").read_bytes())
    assert [kernel[:2] for kernel in found] == [("86", ".text._Z5twicePf")]


def test_a_shell_adds_to_the_search_paths_and_does_not_choose_the_compilers(tmp_path, capsys):
    ours = Environment(config_in(tmp_path), {"PATH": "/ours", "CC": "ours", "LANG": "C"}, tmp_path)
    shell = {"PATH": "/bin", "CC": "clang", "CUDA_HOME": "/other", "LANG": "de", "MINE": "1"}
    assert ours.inheriting(shell).variables == {"PATH": "/ours:/bin", "CC": "ours", "LANG": "de", "MINE": "1"}
    assert "CC, CUDA_HOME" in capsys.readouterr().err
