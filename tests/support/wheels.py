"""Look inside a built wheel, and run it under a real torch."""

import json
import subprocess
import zipfile

from support.cells import cell_of
from support.command import torchkiln
from torchkiln.audit import rules
from torchkiln.audit.expected import expected_of
from torchkiln.packages import contents
from torchkiln.toolchain import environments


def only_wheel(dist):
    (wheel,) = dist.rglob("*.whl")
    return wheel


def member(wheel, ending):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith(ending)]
        return archive.read(name)


def record_of(wheel):
    return json.loads(member(wheel, "/torchkiln.json"))


def device_code(wheel):
    binaries = json.loads(torchkiln("inspect", wheel, "--json").stdout)["binaries"]
    return {image["arch"] for binary in binaries for image in binary["device_code"]}


def environment(folder, torch="2.11.0", variant="cu130", python="3.11", platform="linux-64", requires=()):
    cell = cell_of("tests", torch, variant, python, platform=platform)
    return environments.test_environment(cell, requires, folder)


def python_in(env, *arguments):
    words = [env.python, *map(str, arguments)]
    return subprocess.run(words, env=env.variables, cwd=env.python.parent, capture_output=True, text=True)


def run_installed(wheel, folder, code, **cell):
    """Force a wheel into a new environment with that torch, and run `code` there."""
    env = environment(folder, **cell)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(next(folder.glob("lib/*/site-packages")))
    return python_in(env, "-c", code)


def check_file(path, *, site_packages=(), ours=False, **promises):
    """Audit a file against its label, or against the variant, torch and archs that are given."""
    found = contents.read(path)
    return rules.check(found, expected_of(found, **promises), site_packages=site_packages, ours=ours)
