"""`env --install`."""

import json

import pytest

from support.files import write_files
from support.jit import SCRIPT, jit_project
from support.namespaces import without_compilers
from support.torch_index import real_torch, renamed_version_py
from torchkiln.toolchain.activation import link_all

IS_ACTIVE = "import os; print('TORCHKILN_ACTIVE' in os.environ)"


@pytest.fixture
def hooked(user):
    jit_project(user.folder)
    user.kiln("env", "--install", "--cuda-arch", "9.0")
    return user


def test_a_plain_python_compiles_until_the_hook_is_removed(hooked):
    bare = without_compilers(hooked.headers)
    assert "answer 42 True" in hooked.start(*bare, hooked.python, "jit.py", "kernel.cu").stdout
    assert "removed" in hooked.kiln("env", "--uninstall").stdout
    assert not list(hooked.site.glob("*torchkiln*"))
    hooked.start(*bare, hooked.python, "jit.py", "kernel.cu", status=1)


def test_nothing_happens_until_something_compiles(hooked):
    listed = "import sys; print(*sorted(sys.modules))"
    loaded = set(hooked.start(hooked.python, "-c", listed).stdout.split())
    idle = "from torch.utils.cpp_extension import load\n"
    idle += f"import ctypes.util; ctypes.util.find_library('none'); {IS_ACTIVE}"
    assert hooked.start(hooked.python, "-c", idle).stdout == "False\n"
    by_hand = "import os, subprocess\n"
    by_hand += f"subprocess.check_output('cd . && nvcc -V', shell=True, env=dict(os.environ)); {IS_ACTIVE}"
    assert hooked.start(hooked.python, "-c", by_hand).stdout == "True\n"
    hooked.kiln("env", "--uninstall")
    added = loaded - set(hooked.start(hooked.python, "-c", listed).stdout.split())
    assert added - {"__future__"} == {"_torchkiln_hook", "_torchkiln_hook.imports"}


def test_it_follows_a_change_of_torch(hooked):
    hooked.start(hooked.python, "jit.py")
    (hooked.site / "torch").unlink()
    link_all(
        hooked.site / "torch",
        (one for one in real_torch().glob("torch/*") if one.stem not in ("version", "__pycache__")),
    )
    write_files(hooked.site, {"torch/version.py": renamed_version_py("2.11.1+cu130")})
    hooked.start(hooked.python, "jit.py")
    assert sorted(one.name[:11] for one in hooked.folder.glob("extensions/*")) == [
        "torch2.11.0",
        "torch2.11.1",
    ]


def test_a_running_python_survives_a_pruned_cache(hooked):
    prune = "import os, shutil; f = os.environ['TORCHKILN_ACTIVE']; os.unlink(f + '.json'); shutil.rmtree(f)"
    flag = "-DPyInit_tiny_native=PyInit_tiny_native_v1"
    again = f"print('again', load('tiny_native', ['module.cpp', 'kernel.cu'], ['{flag}']).answer())"
    assert "again 42" in hooked.start(hooked.python, "-c", f"{SCRIPT}\n{prune}\n{again}").stdout


def test_it_is_harmless_once_torchkiln_is_gone(hooked):
    file = hooked.site / "_torchkiln_hook/command.json"
    file.write_text(json.dumps({"needs": ["/gone/python"], "command": ["/gone/python"]}))
    done = hooked.start(hooked.python, "-c", f"from torch.utils.cpp_extension import CUDA_HOME; {IS_ACTIVE}")
    assert done.stdout == "False\n" and "Error" not in done.stderr


@pytest.mark.slow
def test_a_jupyter_kernel_compiles(new_user, tmp_path):
    user = new_user(tmp_path, "ipykernel")
    jit_project(user.folder)
    user.kiln("env", "--install")
    cells = [
        SCRIPT.replace("*sys.argv[1:]", "'kernel.cu'"),
        "import torch; print('compiled', torch.compile(lambda x: x + 1)(torch.ones(2)).sum().item())",
    ]
    client = f"""from jupyter_client.manager import start_new_kernel
manager, kernel = start_new_kernel()
for cell in {cells!r}:
    kernel.execute_interactive(cell, timeout=600)
manager.shutdown_kernel(now=True)"""
    done = user.start(*without_compilers(user.headers), user.python, "-c", client)
    assert "answer 42 True" in done.stdout and "compiled 4.0" in done.stdout, done.stdout + done.stderr
