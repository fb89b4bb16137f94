"""A Windows machine under Wine, with conda-forge's Python and PyPI's wheels for Windows."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from support.command import REPOSITORY
from support.servers import dead_url
from torchkiln.model.platforms import Platform
from torchkiln.toolchain import conda, layers

PYTHON = "3.11"
_WIN_64 = Platform("win-64", "win_amd64", "", "")


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


class Windows:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "WINEPREFIX": str(folder / "prefix"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",  # or Wine offers to download them
            "KMP_AFFINITY": "disabled",  # torch's OpenMP would call a function that Wine lacks
            "PYTHONPYCACHEPREFIX": on_windows(folder / "bytecode"),
            **dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), dead_url()),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }
        self.base = conda.prefix(layers.python_request(PYTHON, _WIN_64)).path

    def environment(self, name, *requirements):
        """Make a virtual environment. The host's uv fills it, so that Wine contacts no host."""
        folder = self.folder / name
        made = self.run(self.base / "python.exe", "-m", "venv", "--without-pip", on_windows(folder))
        assert made.returncode == 0, made.stderr
        target = ["--target", folder / "Lib/site-packages", "--python-version", PYTHON]
        layers.run_uv(["pip", "install", *target, "--python-platform", "windows", *requirements])
        return folder

    def run(self, program, *words, cwd=None, **variables):
        # Into files, since Wine's own services would keep a pipe open.
        with (self.folder / "out").open("w+") as out, (self.folder / "err").open("w+") as err:
            command = ["wine", str(program), *map(str, words)]
            options = {"cwd": cwd or self.folder, "env": self.variables | variables, "timeout": 600}
            status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, **options)
        said = [(self.folder / name).read_text(errors="replace") for name in ("out", "err")]
        return subprocess.CompletedProcess(command, status, *said)

    def python(self, *words, **options):
        """Run the Python that has torchkiln."""
        return self.run(self.folder / "tool/Scripts/python.exe", *words, **options)

    def torchkiln(self, *words, status=0, **options):
        done = self.python("-m", "torchkiln", *words, **options)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return json.loads(done.stdout) if "--json" in words else done.stdout + done.stderr


@contextmanager
def started(folder):
    if not (shutil.which("wine") and shutil.which("wineserver")):
        pytest.skip("no Wine on PATH (Debian's package is wine)")
    version = subprocess.check_output(["wine", "--version"], text=True, stderr=subprocess.DEVNULL).split()[0]
    if int(version.removeprefix("wine-").partition(".")[0]) < 10:
        pytest.skip(f"{version} is too old for uv and torch, which run under Wine 10")
    (folder / "prefix").mkdir()
    windows = Windows(folder)
    try:
        tool = windows.environment("tool", "-r", REPOSITORY / "pyproject.toml", "--extra", "s3")
        (tool / "Lib/site-packages/torchkiln.pth").write_text(on_windows(REPOSITORY / "src"))
        yield windows
    finally:
        # The server of this prefix alone.
        subprocess.run(["wineserver", "-k"], env=windows.variables)
        shutil.rmtree(folder, ignore_errors=True)
