"""Imports that fail, hang, or find another copy of the package."""

import shutil
import subprocess

import pytest

from support.binaries import MODULE, record, wheel
from support.files import write_files
from support.torch_index import environment_with_real_torch
from torchkiln.archives.unpack import unpack
from torchkiln.doctor import extensions, imports, machine
from torchkiln.host import interpreter
from torchkiln.packages.installed import Distribution
from torchkiln.toolchain import layers


@pytest.fixture
def check(binaries, env, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    binaries.install_torch(env.site)

    def run(files):
        unpack(wheel(tmp_path, files, "1.0"), env.site)
        return imports.check(interpreter.examine(env.python), Distribution(env.site / "ext-1.0.dist-info"))

    return run


@pytest.mark.parametrize(
    ("line", "severity", "cause", "fix"),
    [
        ("import einops", "error", "No module named 'einops'", "the package that provides einops"),
        ("from os import gone", "error", "cannot import name 'gone'", "change that line"),
        ("raise RuntimeError('Found no NVIDIA driver')", "warning", "NVIDIA driver", "where there is one"),
        ("raise OSError('CUDA_HOME is not set')", "error", "CUDA_HOME", "torchkiln run --"),
        ("import ctypes; ctypes.string_at(0)", "error", "Segmentation fault", "import torch, ext"),
        ("import sys; sys.exit(0)", "error", "SystemExit", "import torch, ext"),
    ],
)
def test_a_failed_import_names_its_own_line(check, line, severity, cause, fix):
    (finding,) = check({"ext/__init__.py": b"from . import ops", "ext/ops.py": f"\n{line}".encode()})
    assert (finding.path, finding.severity) == ("ext", severity)
    assert f"ext/ops.py:2 ({line}): " in finding.message
    assert cause in finding.message.rpartition("): ")[2]
    assert fix in finding.fix


@pytest.mark.parametrize("deaf", ["", "signal.signal(signal.SIGALRM, signal.SIG_IGN)"])
def test_an_import_that_hangs(check, monkeypatch, deaf):
    monkeypatch.setattr(imports, "SECONDS", 1)
    (finding,) = check({"ext.py": f"import signal, threading\n{deaf}\nthreading.Event().wait()".encode()})
    assert (finding.code, finding.severity) == ("import-hangs", "error")
    assert "ext.py:3 (threading.Event().wait())" in finding.message


def test_only_a_stray_package_beside_a_module_that_loads_is_a_warning(check, binaries):
    module = binaries.library(MODULE, "-DNAME=ops", name="ops.so")
    broken = {"modules/__init__.py": b"from ..functions import f", "ext/__init__.py": b"import einops"}
    found = check({"ops.abi3.so": module, **broken})
    assert {finding.path: finding.severity for finding in found} == {"ext": "error", "modules": "warning"}


def test_a_build_for_another_torch_is_not_ok_though_it_links_none(binaries, env, tmp_path):
    binaries.install_torch(env.site)
    for name, torch in (("old", "2.10.0"), ("new", "2.11.0")):
        files, built = {f"{name}/_C.so": binaries.library("")}, record("cpu", torch)
        unpack(wheel(tmp_path, files, "1.0", name=name, requires=[], record=built), env.site)
    found = machine.examine(interpreter.examine(env.python))
    assert {one.name: one.ok for one in extensions.check(found)} == {"old": False, "new": True}
    assert [one.name for one in extensions.check(found, {"new"})] == ["new"]


def test_a_lock_that_a_killed_compile_left(kiln, tmp_path, monkeypatch, binaries):
    python = environment_with_real_torch(tmp_path / "real", "2.11.0+cu130")
    site = next(tmp_path.glob("real/lib/*/site-packages"))
    script = b"from torch.utils.cpp_extension import load\nload('stuck', [__file__])"
    unpack(wheel(tmp_path, {"ext/__init__.py": script, "ext/libx.so": binaries.library("")}, "1.0"), site)
    write_files(tmp_path, {"jit/stuck/lock": "", "jit/busy/lock": ""})
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "jit"))
    monkeypatch.setattr(imports, "SECONDS", 4)
    with (tmp_path / "jit/busy/lock").open():
        findings = kiln("doctor", "--interpreter", python, "--json").json["findings"]
    naming = [row["code"] for row in findings if row["fix"].endswith(f"rm {tmp_path}/jit/stuck/lock")]
    assert naming == ["import-hangs", "stale-lock"]
    assert "jit/busy" not in str(findings)


@pytest.mark.parametrize(
    ("folder", "layout"),
    [("python/ext", {"": "python"}), ("code/here", {"ext": "code/here"})],
    ids=["by a path", "by a finder"],
)
def test_an_editable_install_is_found_wherever_its_modules_lie(kiln, binaries, env, tmp_path, folder, layout):
    binaries.install_torch(env.site)
    script = f"from setuptools import setup\nsetup(name='ext', packages=['ext'], package_dir={layout})"
    project = write_files(
        tmp_path / "p", {"setup.py": script, f"{folder}/__init__.py": "import torch, einops"}
    )
    (project / folder / "lib").mkdir()
    shutil.copy(binaries.library(""), project / folder / "lib")
    layers.run_uv(["pip", "install", "--python", env.python, "-e", project])
    # `develop` installs an editable wheel, whose origin does not say that it is one.
    next(env.site.glob("ext-*/direct_url.json")).write_text('{"url": "file:///a.whl", "archive_info": {}}')
    (extension,) = kiln("doctor", "--interpreter", env.python, "--json").json["extensions"]
    assert f"{project / folder}/__init__.py:1 (import torch, einops)" in extension["findings"][0]["message"]


def test_what_hides_an_installed_package_from_this_folder(kiln, binaries, env, tmp_path, monkeypatch):
    binaries.install_torch(env.site)
    files = {"ext/__init__.py": b"import torch\nfrom . import _C"}
    unpack(wheel(tmp_path, files | {"ext/_C.so": binaries.library(MODULE, "-DNAME=_C")}, "1.0"), env.site)
    checkout = write_files(tmp_path / "checkout", {"setup.py": "", "ext/notes.txt": ""})
    monkeypatch.chdir(checkout)
    copy = checkout / "ext/_C.so"

    def fixes():
        found = kiln("doctor", "--interpreter", env.python, "--json").json
        imported = subprocess.run([env.python, "-Bc", "import ext"], capture_output=True)
        assert found["ok"] == (imported.returncode == 0)
        return [finding["fix"] for finding in found["findings"] if finding["code"] == "hidden-package"]

    assert fixes() == []
    shutil.copy(env.site / "ext/__init__.py", checkout / "ext")
    assert fixes() == ["run: torchkiln install ."]
    copy.symlink_to(env.site / "ext/_C.so")
    assert fixes() == []
    copy.unlink()
    shutil.copy(binaries.extension(abi=0), copy)
    assert fixes() == [f"run: rm {copy} && torchkiln install ."]
    copy.unlink()
    copy.symlink_to(tmp_path / "deleted/site-packages/ext/_C.so")
    assert fixes() == ["run: torchkiln install ."]
    shutil.rmtree(env.site / "ext-1.0.dist-info")
    assert fixes() == ["run: torchkiln install ."]
