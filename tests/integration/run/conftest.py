import os
import subprocess
import sys
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.cells import cell_of
from support.command import command
from support.torch_index import real_torch
from torchkiln.toolchain import environments, torch
from torchkiln.toolchain.activation import link_all

_OF_THE_SHELL = ("CC", "CXX", "CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST", "CONDA_PREFIX")


@pytest.fixture(scope="session")
def new_user():
    """Make an environment of this machine's own Python, with the real torch and a space in its path."""
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the real torch of these tests is for Python 3.11")

    def new(folder, *requires):
        prefix = folder / "my env"
        venv.create(prefix, symlinks=True)
        site = prefix / "lib/python3.11/site-packages"
        choice = torch.choose(cell_of("", "2.11.0", "cu130", "3.11").torch, "3.11", sibling=False)
        tools = environments.requirements_layer(choice, ["pip", "setuptools", *requires]).site_packages
        link_all(site, [*tools.iterdir(), *real_torch().iterdir()])
        variables = {name: value for name, value in os.environ.items() if name not in _OF_THE_SHELL}
        variables |= {"VIRTUAL_ENV": str(prefix), "TORCH_EXTENSIONS_DIR": str(folder / "extensions")}
        variables |= {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "PATH": "/usr/bin:/bin"}

        def start(*words, status=0, stdin=None, **more):
            done = subprocess.run(
                list(map(str, words)),
                cwd=folder,
                env=variables | more,
                input=stdin,
                capture_output=True,
                text=True,
            )
            assert done.returncode == status, done.stdout + done.stderr
            return done

        return SimpleNamespace(
            folder=folder,
            site=site,
            python=prefix / "bin/python",
            headers=Path(sys.base_prefix, "include"),
            variables=variables,
            start=start,
            kiln=lambda *words, **options: start(*command(*words), **options),
            run=lambda *words, **options: start(*command("run", "--", *words), **options),
        )

    return new


@pytest.fixture
def user(new_user, tmp_path):
    return new_user(tmp_path)
