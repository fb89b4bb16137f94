"""Install old sdists from PyPI with plain pip and with torchkiln, and print which of them then load.

    python benchmarks/old_sdists.py PYTHON [--only NAME]... [--tool pip|torchkiln] [--jobs N] [--folder DIR]

PYTHON's environment has torch, NumPy, Cython, setuptools and ninja, and stays as it is. pip needs the host's
nvcc and gcc. Neither tool installs a package's requirements. Exits 1 if under nine in ten of the complete
sdists install with torchkiln.
"""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torchkiln.build.sources import fetch
from torchkiln.recipes.parse import parse

SDISTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["sdists"]
LOAD_MODULES = Path(fetch.__file__).parents[2] / "testing/runner/load_modules.py"
TOOLS = ("pip", "torchkiln")
TARGET = 0.9


def download(sdist, folder):
    file = folder / f"{sdist['pypi']}-{sdist['version']}.tar.gz"
    if not file.is_file():
        source = {key: sdist[key] for key in ("pypi", "version", "sha256")}
        file.write_bytes(fetch.fetch(parse({"source": source}, "sdist", Path(), name="sdist")).read_bytes())
    if hashlib.sha256(file.read_bytes()).hexdigest() != sdist["sha256"]:
        sys.exit(f"{file} has another hash")
    return file


def environment_beside(python, folder):
    """Return the Python and the site-packages of a new environment with links to all that `python` has."""
    subprocess.run([python, "-m", "venv", "--without-pip", "--clear", folder], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    asked = [python, "-c", "import torch; print(torch.__path__[0])"]
    for entry in Path(subprocess.check_output(asked, text=True).strip()).parent.iterdir():
        (site / entry.name).symlink_to(entry)
    return folder / "bin/python", site


def install(tool, sdist, file, python):
    """Return "installs", or what went wrong."""
    own, site = environment_beside(python, file.with_name(f"{file.name}.{tool}"))
    command = [own, "-m", "pip", "install", "--no-build-isolation", "--no-cache-dir", "--verbose"]
    if tool == "torchkiln":
        command = [sys.executable, "-m", "torchkiln", "install", "--interpreter", own]
    command += [file, "--no-deps", *(f"--config-settings={one}" for one in sdist.get("settings", ()))]
    variables = {"TORCH_CUDA_ARCH_LIST": "9.0", "FORCE_CUDA": "1", **sdist.get("env", {})}
    variables["PATH"] = f"{Path(python).parent}:{os.environ['PATH']}"
    log = file.with_name(f"{file.name}.{tool}.log")
    with log.open("wb") as output:
        done = subprocess.run(command, env=os.environ | variables, stdout=output, stderr=output)
    if done.returncode:
        said = log.read_text(errors="replace")
        found = re.search(r"(?m)^cause: (.*)", said) or re.search(r"(?:[Ee]rror|fatal) *: (.*)", said)
        return f"fails: {found[1][:90] if found else 'see the log'}"
    new = (entry for entry in site.iterdir() if not entry.is_symlink())
    files = [one for entry in new for one in (entry, *entry.rglob("*")) if one.suffix == ".so"]
    if not files:
        return "fails: it has no compiled module"
    names = [one.relative_to(site) for one in files]
    loaded = subprocess.run([own, LOAD_MODULES, *names], cwd=site, capture_output=True)
    return "fails: a module does not load" if loaded.returncode else "installs"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=lambda name: Path(name).absolute())
    parser.add_argument("--only", action="append", metavar="NAME")
    parser.add_argument("--tool", choices=TOOLS)
    parser.add_argument("--jobs", type=int, default=1, help="installs at once")
    parser.add_argument(
        "--folder", type=Path, default=Path("build/old-sdists"), help="for sdists, logs and environments"
    )
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    chosen = [one for one in SDISTS if not args.only or one["pypi"] in args.only]
    tools = [args.tool] if args.tool else TOOLS

    def row(sdist):
        file = download(sdist, args.folder.absolute())
        outcomes = {tool: install(tool, sdist, file, args.python) for tool in tools}
        print(f"| {sdist['pypi']} {sdist['version']} | {' | '.join(outcomes.values())} |", flush=True)
        return outcomes

    print(f"| sdist | {' | '.join(tools)} |")
    with ThreadPoolExecutor(args.jobs) as threads:
        rows = list(threads.map(row, chosen))
    complete = [one for one, sdist in zip(rows, chosen, strict=True) if "lacks" not in sdist]
    counts = {tool: sum(one[tool] == "installs" for one in complete) for tool in tools}
    print(f"of {len(complete)} complete sdists, these install: {counts}")
    return int(counts.get("torchkiln", len(complete)) < TARGET * len(complete))


if __name__ == "__main__":
    sys.exit(main())
