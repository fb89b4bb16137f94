"""Gives cibuildwheel's `python -m build` the cell's variables and the cache's owner, as Python starts."""

from __future__ import annotations

import json
import os
import pwd
import site
import subprocess
import sys
from pathlib import Path


def start(folder: Path) -> None:
    _become_owner_of(folder)
    for name in ("CUDA_HOME", "CUDA_PATH", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    variables = json.loads((folder / "variables.json").read_bytes())
    os.environ.update(variables, PATH=f"{variables['PATH']}:{os.environ['PATH']}")
    # A toolkit of the host's may lean on files that are not mounted.
    if "CUDACXX" in variables and subprocess.call([variables["CUDACXX"], "--version"]):
        sys.exit("Error: nvcc does not run there")
    (folder / "started").touch()
    if Path(site.getusersitepackages(), "torch").exists():
        print("error: before-all or before-build installed another torch than the cell's", flush=True)
        os._exit(1)


def _become_owner_of(folder: Path) -> None:
    """Under a rootless engine the owner is the container's root already; under a rootful one it is not."""
    user, group = folder.stat().st_uid, folder.stat().st_gid
    if user == os.getuid():
        return
    if all(entry.pw_uid != user for entry in pwd.getpwall()):
        with Path("/etc/passwd").open("a") as users:
            users.write(f"builder:x:{user}:{group}::/tmp:/bin/sh\n")
    output = next(word.partition("=")[2] for word in sys.argv if word.startswith("--outdir="))
    subprocess.run(["chown", "-R", f"{user}:{group}", ".", output], check=True)
    Path.home().chmod(0o1777)  # before-all may have installed tools there
    os.setgroups([])
    os.setgid(group)
    os.setuid(user)


if sys.argv[0] == "-m" and "--skip-dependency-check" in sys.argv:
    start(Path(__file__).parent)
