"""Imports that fail or hang, beside a small compiled torch."""

import pytest

from support.binaries import MODULE, record, wheel
from torchkiln.archives.unpack import unpack
from torchkiln.doctor import extensions, imports, machine
from torchkiln.host import interpreter
from torchkiln.packages.installed import Distribution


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
