"""Run a command on a machine that lacks something, by way of Linux's namespaces."""

import shlex
import subprocess
from pathlib import Path

import pytest

_FOLDERS = ("usr/include", "usr/lib/gcc", "usr/local/cuda*", "usr/local/include")
_PROGRAMS = "*gcc* *g++* cc c++ as ld* *-as *-ld* nvcc ninja make gmake cmake ccache"


def _in_namespace(options, lines):
    start = ["unshare", "--map-root-user", *options]
    if subprocess.run([*start, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no user namespaces")
    return [*start, "sh", "-ec", "\n".join([*lines, 'exec "$@"']), "sh"]


def without_compilers(*more_folders):
    """The words to put before a command, so that it sees no compiler, build tool, toolkit or header."""
    folders = [*(one for pattern in _FOLDERS for one in Path("/").glob(pattern)), *more_folders]
    programs = {
        one
        for folder in ("/usr/bin", "/usr/local/bin")
        for pattern in _PROGRAMS.split()
        for one in Path(folder).glob(pattern)
        if one.is_file() and one.name not in ("ldd", "ld.so") and "ld-linux" not in one.resolve().name
    }
    lines = ["mount -t tmpfs none /mnt"]
    for number, folder in enumerate(sorted({one.parent for one in programs})):
        upper, work = f"/mnt/upper{number}", f"/mnt/work{number}"
        lines.append(f"mkdir {upper} {work}")
        # In an overlay, a device of this number hides the file of its name.
        lines += [f"mknod {upper}/{shlex.quote(one.name)} c 0 0" for one in programs if one.parent == folder]
        lines.append(f"mount -t overlay -o lowerdir={folder},upperdir={upper},workdir={work} none {folder}")
    lines += [f"mount -t tmpfs none {shlex.quote(str(one))}" for one in folders if one.is_dir()]
    return _in_namespace(["--mount"], lines)


def without_network(read_only=None):
    folder = shlex.quote(str(read_only))
    lines = [f"mount --bind {folder} {folder}", f"mount -o remount,bind,ro {folder}"] if read_only else []
    return _in_namespace(["--net", "--mount"], lines)
