"""The hooks, around a real torch 1.12."""

import subprocess

import pytest

from support.cells import cell_of
from support.files import write_files
from support.toolchains import config_in
from torchkiln.inject import config
from torchkiln.inject.config import Cuda
from torchkiln.toolchain import environments, layers, torch
from torchkiln.toolchain.activation import INSTALL_HOOKS


@pytest.mark.slow
@pytest.mark.parametrize(("gcc", "is_accepted"), [("8.5.0", True), ("9.5.0", False)])
def test_the_real_torch_1_12_takes_the_gcc_that_nvcc_10_2_takes(tmp_path, gcc, is_accepted):
    """No registry has that nvcc, and torch only asks it for its version."""
    choice = torch.TorchChoice(cell_of("", "1.12.1", "cu102", "3.10").torch, "3.10")
    site = torch.fetch(choice).site_packages
    write_files(tmp_path, {"bin/nvcc": "#!/bin/sh\necho 'Cuda compilation tools, release 10.2, V10.2.89'\n"})
    (tmp_path / "bin/nvcc").chmod(0o755)
    layout = config_in(tmp_path / "work", cuda=Cuda(version="10.2", archs=["7.0"])).layout
    tools = environments.requirements_layer(choice, ["setuptools"])
    check = f"e.BuildExtension._check_cuda_version(None, 'g++', e.TorchVersion('{gcc}'))"
    env = {"PYTHONPATH": f"{layout.code}:{site}:{tools.site_packages}", config.VARIABLE: str(layout.config)}
    done = subprocess.run(
        [
            layers.python("3.10").executable,
            "-c",
            f"{INSTALL_HOOKS}\nimport torch.utils.cpp_extension as e\n{check}",
        ],
        env=env | {"CUDA_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode == 0, "greater than the maximum" in done.stderr) == (
        is_accepted,
        not is_accepted,
    ), done.stderr
