"""The hooks, in a Python of their own, around a small stand-in for torch."""

import json
import subprocess
import sys

import pytest

from support.files import write_files
from support.toolchains import config_in
from torchkiln.inject import config
from torchkiln.inject.config import Cpu, Cross, Cuda, Project
from torchkiln.toolchain.activation import INSTALL_HOOKS

TORCH = {
    "torch/__init__.py": "__version__ = '2.11.0'\nfrom . import backends, cuda, utils, version\n",
    "torch/version.py": "cuda = '13.0'\n",
    "torch/backends.py": "class cuda:\n    is_built = lambda: True\n",
    "torch/cuda.py": "is_available = device_count = current_device = get_device_capability = lambda *_: 0\n"
    "get_device_name = get_device_properties = is_bf16_supported = get_arch_list = is_available\n"
    "def asks_itself():\n    return sys.modules[__name__].is_available()\nimport sys\n",
    "torch/utils/__init__.py": "",
    "torch/utils/cpp_extension.py": "CUDA_HOME = '/usr/local/cuda'\n"
    "include_paths = _write_ninja_file = list\n"
    "def _get_cuda_arch_flags():\n    raise ValueError('Unknown CUDA arch')\n",
}
CUDA = Cuda(version="12.8", archs=["8.0", "10.0f"])
ASK = "import torch\nshow(torch.cuda.is_available(), torch.cuda.get_device_capability(), torch.version.cuda)"


@pytest.fixture
def script(tmp_path):
    """Run text as a project's setup.py, and return what it gives to `show`."""

    def run(text, files=None, variables=None, **fields):
        project = fields.pop("project", Project())._replace(source=str(tmp_path / "source"))
        toolchain = config_in(tmp_path / "work", project=project, **fields)
        run.layout = toolchain.layout
        write_files(tmp_path / "site", {**TORCH, **(files or {})})
        start = f"{INSTALL_HOOKS}\nimport json\nshow = lambda *values: print(json.dumps(values))\n"
        write_files(tmp_path, {"source/setup.py": start + text})
        path = f"{toolchain.layout.code}:{tmp_path / 'site'}"
        env = {"PYTHONPATH": path, config.VARIABLE: str(toolchain.layout.config), **(variables or {})}
        done = subprocess.run([sys.executable, tmp_path / "source/setup.py"], env=env, capture_output=True)
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr.decode()

    return run


def test_a_script_is_told_of_the_gpu_that_it_builds_for(script):
    assert script(ASK, cuda=CUDA, gpu="8.6") == [True, [8, 6], "12.8"]
    assert (script.layout.asked / "gpu").exists()


def test_the_real_gpu_shows_where_none_is_named(script):
    assert script(ASK, cuda=CUDA) == [0, 0, "12.8"]


def test_a_cpu_build_finds_no_cuda_in_a_cuda_torch(script):
    text = "import torch.utils.cpp_extension as e, torch\n"
    text += "show(torch.version.cuda, torch.backends.cuda.is_built(), e.CUDA_HOME)"
    assert script(text) == [None, False, None]


def test_torch_itself_keeps_the_true_answer(script):
    assert script("import torch\nshow(torch.cuda.asks_itself())", cuda=CUDA, gpu="8.6") == [0]


@pytest.mark.parametrize("archs", ["8.0;10.0f", "a typo"])
def test_only_our_own_archs_are_let_past_torchs_check(script, archs):
    text = "from torch.utils import cpp_extension as e\nshow(e._get_cuda_arch_flags())"
    found = script(text, variables={"TORCH_CUDA_ARCH_LIST": archs}, cuda=CUDA, gpu="8.0")
    assert found == [[]] if archs != "a typo" else "Unknown CUDA arch" in found


def test_a_patch_fails_loudly_once_its_target_is_gone(script):
    found = script("import torch.utils.cpp_extension", {"torch/utils/cpp_extension.py": ""})
    assert "AttributeError" in found and "_get_cuda_arch_flags" in found


def test_a_module_that_was_only_looked_for_is_still_patched(script):
    text = f"import importlib.util\nimportlib.util.find_spec('torch')\n{ASK}"
    assert script(text, cuda=CUDA, gpu="9.0")[1] == [9, 0]


def test_an_old_torch_gets_packaging_from_a_setuptools_without_pkg_resources(script):
    files = {
        "torch/__init__.py": TORCH["torch/__init__.py"].replace("2.11.0", "1.13.1"),
        "torch/utils/cpp_extension.py": "from pkg_resources import packaging\n"
        "_get_cuda_arch_flags = include_paths = _write_ninja_file = list",
        "pkg_resources.py": "raise ImportError",
    }
    text = "import sys, torch.utils.cpp_extension as e\n"
    text += "show(e.packaging.version.parse('1.2').minor, 'pkg_resources' in sys.modules)"
    assert script(text, files) == [2, False]


def test_the_cpu_and_the_toolkit_are_ours_however_a_script_reaches_them(script, tmp_path):
    text = f"""import subprocess
open({str(tmp_path / "work/shims/cpuinfo")!r}, "w").write("baseline")
said = subprocess.check_output("/bin/cat /proc/cpuinfo; echo /usr/local/cuda/bin/nvcc", shell=True, text=True)
show(open("/proc/cpuinfo").read(), said)"""
    assert script(text, cpu=Cpu("x86-64")) == ["baseline", f"baseline{tmp_path}/work/cuda/bin/nvcc\n"]
    assert {file.name for file in script.layout.asked.iterdir()} == {"cpu", "toolkit"}


def test_only_the_withheld_variables_that_the_project_reads_are_noted(script):
    text = "import os, library\nshow(os.getenv('WITH_X'), os.environ.get('OTHER'))"
    files = {"library.py": "import os\nos.getenv('WITH_Y')"}
    assert script(text, files, project=Project(withheld=["WITH_X", "WITH_Y"])) == [None, None]
    assert (script.layout.asked / "variables").read_text() == "WITH_X\n"


def test_a_cross_build_runs_the_hosts_torch_and_names_the_targets_files(script, tmp_path):
    extra = "class _C:\n    pass\n"
    write_files(tmp_path / "host", {**TORCH, "torch/__init__.py": TORCH["torch/__init__.py"] + extra})
    write_files(tmp_path, {"data.py": "build_time_vars = {'EXT_SUFFIX': '.arm.so'}"})
    target = Cross("aarch64", str(tmp_path / "data.py"), "/arm/include", str(tmp_path / "host"))
    text = "import platform, sysconfig, torch\n"
    text += "show(platform.machine(), sysconfig.get_config_var('EXT_SUFFIX'), torch.__path__)"
    found = script(text, {"torch/__init__.py": "raise OSError('an Arm library')"}, cross=target)
    assert found == ["aarch64", ".arm.so", [str(tmp_path / "site/torch")]]
