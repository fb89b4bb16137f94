import ast
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings, strategies as st

from support.cells import cell_of
from support.files import contents, write_files
from torchkiln.binary.elf import Elf
from torchkiln.build.stamp import guard, metadata
from torchkiln.errors import Failed
from torchkiln.model.records import BuildRecord

CELL = cell_of("demo", "2.11.0", "cu130", "3.11")
RECORD = BuildRecord("demo", "1.0", CELL.spec, "", {}, "native", "2.11.0+cu130", True, {})


@settings(derandomize=True, deadline=None)
@given(
    header=st.sampled_from(["", "#!/usr/bin/python\n", "# coding: latin-1\n", "\n# note\n\n"]),
    docstring=st.sampled_from(["", '"""Caf\xe9\n\nfrom x import y\n"""', "'a' 'b'", "('a'\n 'b')"]),
    future=st.sampled_from(
        ["", "from __future__ import annotations", "from __future__ import (\n division,\n)"]
    ),
    body=st.sampled_from(
        ["", "import os", "from os import sep", "'text'.upper()", "(a, b) = 1, 2", "x = '\x0c'"]
    ),
    separator=st.sampled_from(["\n", "; ", "  # note\n\n"]),
    ending=st.sampled_from(["", "\n"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    bom=st.booleans(),
)
def test_the_guard_goes_after_the_prologue_and_changes_nothing_else(
    header, docstring, future, body, separator, ending, newline, bom
):
    text = (header + separator.join(filter(None, [docstring, future, body])) + ending).replace("\n", newline)
    source = text.encode("latin-1" if "latin" in header else "utf-8-sig" if bom else "utf-8")
    statements = [ast.dump(node) for node in ast.parse(source).body]
    statements.insert(bool(docstring) + bool(future), ast.dump(ast.parse("guard()").body[0]))
    assert [ast.dump(node) for node in ast.parse(guard.insert(source, "guard()\n")).body] == statements


def test_the_guard_goes_into_a_file_for_a_newer_python():
    assert (
        guard.insert(b'"doc"\ntype X[T] = list[T]\n', "guard()\n") == b'"doc"\nguard()\ntype X[T] = list[T]\n'
    )


def test_packages_below_a_namespace_are_guarded_and_inner_ones_are_not(tmp_path):
    for name in ("space/demo/__init__.py", "space/demo/inner/__init__.py", "single.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    guard.add(tmp_path, {}, RECORD, None)
    guarded = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.py") if path.stat().st_size}
    assert guarded == {"space/demo/__init__.py", "single.py"}


@pytest.mark.parametrize(
    ("version", "cuda", "abi", "message"),
    [
        (
            "2.1.0+cu121",
            "12.1",
            True,
            r"built for torch 2.11, but torch 2.1.0\+cu121.*\n.*example.org/whl/torch2.1/cu121/",
        ),
        ("2.11.0", "13.0", False, "built for the new C\\+\\+ ABI"),
        ("2.11.0+cpu", None, True, r"needs libc10_cuda.so, which the installed torch 2.11.0\+cpu lacks"),
    ],
)
def test_the_guard_says_what_was_built_and_what_to_install(
    tmp_path, monkeypatch, version, cuda, abi, message
):
    (tmp_path / "demo.py").touch()
    libraries = {tmp_path / "ops.so": Elf(needed=("libc10_cuda.so", "libm.so.6"))}
    guard.add(tmp_path, libraries, RECORD, "https://me:hunter2@example.org")
    torch = SimpleNamespace(
        __version__=version,
        __file__=str(tmp_path / "torch/__init__.py"),
        version=SimpleNamespace(cuda=cuda),
        _C=SimpleNamespace(_GLIBCXX_USE_CXX11_ABI=abi),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert "hunter2" not in (tmp_path / "demo.py").read_text()
    with pytest.raises(ImportError, match=message):
        exec((tmp_path / "demo.py").read_text(), {"__name__": "demo"})


def test_metadata_keeps_everything_but_the_version_and_the_pins():
    headers = metadata.Headers(
        "Name: demo\r\nVersion: 1.0\r\nLicense: one\r\n  Version: two\r\nRequires-Python: >=3.8\r\n"
        "Requires-Dist: Torch (>=1.4) ; extra == 'gpu'\r\nRequires-Dist: torchvision\r\n\r\nVersion: body\r\n"
    )
    metadata.label(headers, "1.0+cu130.torch2.11", CELL)
    assert str(headers) == (
        "Name: demo\nVersion: 1.0+cu130.torch2.11\nLicense: one\n  Version: two\n"
        "Requires-Python: <3.15,>=3.10,>=3.8\nRequires-Dist: torch==2.11.*\nRequires-Dist: torchvision\n\n"
        "Version: body\n"
    )


def test_a_python_that_the_project_excludes_is_refused():
    with pytest.raises(Failed, match=r"requires Python >=3\.12"):
        metadata.label(metadata.Headers("Requires-Python: >=3.12\n"), "1.0", CELL)


def test_the_guard_stays_out_of_templates_data_and_shared_namespace_files(tmp_path):
    untouched = {
        "space/__init__.py": "__path__ = __import__('pkgutil').extend_path(__path__, __name__)\n",
        "space/templates/kernel.py": "import torch\n",
        "old/__init__.py": "__import__('pkg_resources').declare_namespace(__name__)\n",
        "data/loader.py": "import {{ package }}._C\n",
        "data/project/__init__.py": "",
        "template.py": "def {{ name }}(): pass\n",
    }
    entries = {"space/demo/__init__.py": "", "space/ops.py": "torch.ops.load_library(path)\n"}
    write_files(tmp_path, {**untouched, **entries})
    libraries = {tmp_path / name: Elf(defined={"PyInit__C"}) for name in ("space/demo/_C.so", "old/_C.so")}
    guard.add(tmp_path, libraries, RECORD, None)
    guarded = {name for name, content in contents(tmp_path).items() if b"_torchkiln_guard" in content}
    assert guarded == {*entries, "old/_C/__init__.py"}


def test_the_guard_names_what_the_cpu_lacks_before_anything_loads(tmp_path):
    (tmp_path / "demo.py").touch()
    guard.add(tmp_path, {}, replace(RECORD, cpu_features=("sse2", "avx1024")), None)
    with pytest.raises(ImportError, match=r"this CPU lacks avx1024\.\nfix: .*build.cpu-baseline"):
        exec((tmp_path / "demo.py").read_text(), {"__name__": "demo"})


@pytest.mark.parametrize(
    ("index", "trusted"),
    [("http://me:pw@wheels.lan:8080/x", ["wheels.lan:8080"]), ("https://wheels.lan", []), (None, [])],
)
def test_the_guards_fix_trusts_a_host_that_pip_would_ignore(tmp_path, index, trusted):
    (tmp_path / "demo.py").touch()
    guard.add(tmp_path, {}, RECORD, index)
    assert re.findall(r"--trusted-host (\S+)", (tmp_path / "demo.py").read_text()) == trusted
