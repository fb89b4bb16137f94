"""Tiny installable wheels and conda packages, and their results."""

import base64
import hashlib
import io
import json
import re
import tarfile
import zipfile
from dataclasses import replace
from urllib.parse import unquote

from support.cells import cell_of, cuda_version, spec_of
from torchkiln.formats import instructions
from torchkiln.index import tree
from torchkiln.index.describe import describe
from torchkiln.model.codec import to_json
from torchkiln.model.records import BuildRecord
from torchkiln.model.results import CaseSpeed, SpeedResult, TestResult
from torchkiln.store.hashing import file_sha256


def write_wheel(folder, name, version, files, headers=(), *, tag="py3-none-any", number=0, record=None):
    stem = f"{name.replace('-', '_')}-{version}"
    info = f"{stem}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *headers]
    build = f"Build: {number}\n" if number else ""
    files = {
        **files,
        f"{info}/METADATA": "\n".join(lines) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: test\nRoot-Is-Purelib: true\n{build}Tag: {tag}\n",
    }
    if record:
        files[f"{info}/{BuildRecord.FILE}"] = json.dumps(to_json(record))
    contents = {path: text if isinstance(text, bytes) else text.encode() for path, text in files.items()}
    rows = [f"{path},sha256={_digest(content)},{len(content)}" for path, content in contents.items()]
    files[f"{info}/RECORD"] = "\n".join([*rows, f"{info}/RECORD,,"]) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "-".join([stem, *([str(number)] if number else []), f"{tag}.whl"])
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(zipfile.ZipInfo(member), text)
    return path


def torch_wheel(folder, version, *, label_in_metadata=True, requires=(), tag="py3-none-any"):
    """A mock named torch. PyPI's real ones have their label in version.py alone."""
    variant = version.partition("+")[2] if version.partition("+")[2].startswith(("cpu", "cu")) else "cu130"
    files = {
        "torch/__init__.py": "from .version import __version__\n",
        "torch/version.py": f"__version__ = {version!r}\ncuda = {cuda_version(variant)!r}\n",
    }
    named = version if label_in_metadata else version.partition("+")[0]
    return write_wheel(folder, "torch", named, files, [f"Requires-Dist: {one}" for one in requires], tag=tag)


def build_record(name, version, cell, **fields):
    cuda = cell.variant.is_cuda
    defaults = {
        "source_sha256": "0" * 64,
        "recipe": {"name": name},
        "builder": "native",
        "torch": f"{cell.torch}+{cell.variant}",
        "cxx11_abi": False,
        "compilers": {"gcc": "9.5.0"},
        "archs": ("7.0", "7.5", "8.6+PTX") if cuda else (),
    }
    return BuildRecord(name=name, version=version, cell=cell, **(defaults | fields))


def wheel(
    folder,
    variant="cu116",
    torch="1.13.1",
    *,
    name="tiny",
    version="0.1.0",
    python=None,
    number=0,
    body="",
    summary="A tiny extension",
    headers=("Requires-Python: >=3.7",),
    stable_abi=False,
    **record_fields,
):
    """A wheel labelled as ours are. With `python`, it is for that Python's ABI."""
    cell = replace(spec_of(name, torch, variant, python or "3.11"), stable_abi=stable_abi)
    label = cell.label
    abi = f"cp{python.replace('.', '')}" if python else None
    return write_wheel(
        folder,
        name,
        f"{version}+{label.local}",
        {f"{name.replace('-', '_')}/__init__.py": f"LABEL = {label.local!r}\nBUILD = {number}\n{body}"},
        [f"Summary: {summary}", f"Requires-Dist: torch{label.specifier}", *headers],
        tag=f"{abi.rstrip('t')}-{abi}-manylinux_2_17_x86_64" if abi else "py3-none-manylinux_2_17_x86_64",
        number=number,
        record=build_record(name, version, cell, build_number=number, **record_fields),
    )


def conda_package(folder, variant="cu116", torch="1.11.0", *, name="tiny", python="3.9", depends=None):
    cell = cell_of(name, torch, variant, python, format="conda")
    build = cell.label.build_string(python, 0)
    if depends is None:
        pytorch = f"pytorch {cell.label.torch}.* {cell.torch.conda_build}*"
        toolkit = [f"cudatoolkit {cuda_version(variant)}.*"] if variant.startswith("cu11") else []
        depends = [f"python {python}.*", pytorch, *toolkit]
    index = {"name": name, "version": "0.1.0", "build": build, "build_number": 0, "subdir": "linux-64"}
    info = f"lib/python{python}/site-packages/{name}-0.1.0.dist-info"
    payload = {
        f"share/{name}/label": build,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.1.0\n",
        f"{info}/{BuildRecord.FILE}": json.dumps(to_json(build_record(name, "0.1.0", cell.spec))),
    }
    paths = [
        {"_path": path, "path_type": "hardlink", "size_in_bytes": len(text)} for path, text in payload.items()
    ]
    files = {
        "info/index.json": json.dumps({**index, "depends": depends}),
        "info/paths.json": json.dumps({"paths_version": 1, "paths": paths}),
        "info/files": "\n".join(payload),
        **payload,
    }
    return write_conda_package(folder / f"{name}-0.1.0-{build}.tar.bz2", files)


def write_conda_package(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:bz2") as archive:
        for member, text in files.items():
            header = tarfile.TarInfo(member)
            header.size = len(text.encode())
            archive.addfile(header, io.BytesIO(text.encode()))
    return path


def result(file, level="kernels", outcome="passed", **fields):
    defaults = {"gpu": None if level == "import" else "Test GPU", "time": "2026-01-01T00:00:00Z"}
    counts = {outcome: 1}
    return TestResult(file.name, file_sha256(file), level, outcome, **counts, **(defaults | fields))


def speed(file, ratio, **fields):
    cases = (CaseSpeed("small", 0.0001, 1.0), CaseSpeed("large", 0.001 * ratio, ratio))
    defaults = {"device": "Test GPU", "passed": ratio <= 1.25, "time": "2026-01-01T00:00:00Z"}
    return SpeedResult(file.name, file_sha256(file), cases=cases, **(defaults | fields))


def add(dist, file, *, results=(), repodata=None):
    return tree.add(dist, describe(file, repodata), results)


def add_tested(dist, *files):
    with tree.changing(dist) as change:
        for artifact in map(describe, files):
            change.add(artifact)
            change.record(
                artifact.path, [result(artifact.local_file, level) for level in ("import", "kernels")]
            )


def install_lines(artifact, root):
    """Each step's purpose, as a comment, and its command."""
    steps = instructions.install_steps(instructions.own_plan(artifact), root)
    return [line for step in steps for line in (f"# {step.purpose}:", step.command)]


def links(page):
    """The names of the wheels that a page links to."""
    text = page if isinstance(page, str) else page.read_text()
    return sorted(unquote(href).rpartition("/")[2] for href in re.findall(r'href="([^"#]+\.whl)[#"]', text))


def _digest(content):
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
