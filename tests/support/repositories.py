"""A paper's repository in small: extensions that compile in a second, and the sdists and pages around it."""

import shutil
import subprocess
from pathlib import Path

from support.files import write_files
from support.projects import MODULE
from support.torch_index import environment_with_real_torch, renamed_version_py
from torchkiln.store import hashing

# It is a torch extension by its words, and spares the seconds that importing torch takes.
SETUP = """
import importlib.util, os
from setuptools import Extension, setup
if not importlib.util.find_spec("torch"):
    from torch.utils.cpp_extension import BuildExtension
{prelude}
modules = [Extension({module!r}, ["module.cpp"])]
setup(name={name!r}, version={version!r}, ext_modules=modules, **{arguments!r})
"""


def op(folder, name, module=None, *, answer=42, version="1.0", prelude="", files=None, **arguments):
    """Write a project whose compiled module has `answer()`."""
    module = module or name.replace("-", "_")
    arguments.setdefault("packages", [])
    own = {
        "setup.py": SETUP.format(
            name=name, version=version, module=module, prelude=prelude, arguments=arguments
        ),
        "module.cpp": MODULE.replace("tiny_native", module.rpartition(".")[2]),
        "answer.h": f"#define ANSWER {answer}\n",
    }
    return write_files(folder, own | (files or {}))


def sdist(index, project, name, version="1.0"):
    """Put a project's folder on a plain index, and return the archive's hash."""
    stem = f"{name.replace('-', '_')}-{version}"
    shutil.copytree(project, index.parent / "packing" / stem)
    archive = shutil.make_archive(index / name / stem, "gztar", index.parent / "packing", stem)
    sha256 = hashing.file_sha256(Path(archive))
    with (index / name / "index.html").open("a") as page:
        page.write(f'<a href="{stem}.tar.gz#sha256={sha256}">{stem}.tar.gz</a>\n')
    return sha256


def environment(folder):
    return environment_with_real_torch(folder, "2.11.0+cu130")


def upgrade_torch(python, version="2.12.0+cu130"):
    site = python.parents[1] / "lib/python3.11/site-packages"
    shutil.rmtree(next(site.glob("torch-*.dist-info")))
    shutil.rmtree(site / "torch/__pycache__", ignore_errors=True)
    metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
    write_files(
        site,
        {"torch/version.py": renamed_version_py(version), f"torch-{version}.dist-info/METADATA": metadata},
    )


def says(python, code, cwd=None):
    """What the code prints, or else its error."""
    done = subprocess.run([python, "-c", code], cwd=cwd or python.parent, capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else done.stderr


def answer(python, module):
    return says(python, f"import {module}; print({module}.answer())")
