"""conda-build, conda-index and conda, run apart from any conda that the user has."""

import json
import platform
import re
import shlex
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln import process, settings
from torchkiln.archives.writer import write_conda
from torchkiln.errors import Unavailable
from torchkiln.formats import torches
from torchkiln.model import platforms
from torchkiln.model.cell import Cell
from torchkiln.model.versions import numbers
from torchkiln.process import SCRIPTS
from torchkiln.store import atomic, cache, locks, mirrors
from torchkiln.toolchain import conda
from torchkiln.toolchain.tools import patchelf

PYTHON = "3.12"
REQUEST = conda.Request("conda-build", (f"python={PYTHON}", "conda-build=26", "conda-index", "conda"))
PACKAGE_CACHE = "conda-pkgs"
SYSTEM_PATH = "/usr/bin:/bin"

_START_CONDA_BUILD = SCRIPTS / "start_conda_build.py"
_UNSOLVED = re.compile(
    r"Could not solve for environment|The following packages are not available|Unsatisfiable dependencies"
)
_NETWORK_FAULT = re.compile(r"^.*\b(Conda(HTTP|SSL)|UnavailableInvalidChannel|ProxyError).*", re.MULTILINE)
# A new file, since the old one is a hard link into the package cache.
_CLEAR_STACK = """
for library in "${{PREFIX:-$CONDA_PREFIX}}"/lib/python*/site-packages/torch/lib/libtorch_cpu.so; do
    if [ -f "$library" ] && [ "$({patchelf} --print-execstack "$library")" = "execstack: X" ]; then
        {patchelf} --clear-execstack --output "$library.new" "$library" && mv "$library.new" "$library"
    fi
done
"""


@dataclass(frozen=True)
class Session:
    """conda's programs, set up for one cell, with all their state in `folder`."""

    tools: conda.Prefix
    folder: Path
    variables: dict[str, str]
    log: Path

    @property
    def root(self) -> Path:
        """Where conda-build makes its environments."""
        return self.folder / "root"

    def conda_build(self, *arguments: str | Path) -> process.Completed:
        # Fixed folder names, for ccache's keys. The environments stay, for the audit and the tests.
        layout = ("--croot", self.root, "--no-build-id", "--keep-old-work", "--no-remove-work-dir")
        return self._run(_START_CONDA_BUILD, *layout, "--no-locking", "--no-anaconda-upload", *arguments)

    def conda(self, *arguments: str | Path) -> process.Completed:
        return self._run(self.tools.path / "bin/conda", *arguments)

    def _run(self, script: Path, *arguments: str | Path) -> process.Completed:
        """Raises only for a fault of the network; any other failure is the caller's to explain."""
        command = [_python(self.tools), script, *arguments]
        done = process.run(command, cwd=self.folder, env=self.variables, log=self.log, check=False)
        if done.status and (fault := _NETWORK_FAULT.search(done.output)):
            raise Unavailable(
                f"conda cannot reach a channel: {fault[0].strip()}\nfull log: {self.log}",
                "check the network, `channels` under [conda], and conda's mirror settings (.condarc)",
            )
        return done


@contextmanager
def session(
    cell: Cell, channels: Sequence[str], folder: Path, log: Path, *, path: str = SYSTEM_PATH
) -> Iterator[Session]:
    """conda's package cache is not safe under two processes or a kill, so no session writes the shared one.

    Each downloads into a cache of its own, and at its end moves the whole packages over by rename.
    """
    cache.require_usable_path()
    tools = conda.prefix(REQUEST)
    own, shared = folder / "pkgs", settings.cache_dir() / PACKAGE_CACHE
    with _one_download(cell, shared), cache.sharing_downloads():
        for made in (own, shared / "cache", folder / "home", folder / "tmp"):
            made.mkdir(parents=True, exist_ok=True)
        # conda takes a folder without this file for no cache at all.
        (shared / "urls.txt").touch()
        (own / "cache").symlink_to(shared / "cache")
        atomic.write(folder / "condarc", _condarc(channels, [own, shared]))
        finished = threading.Event()
        sweeper = threading.Thread(target=_drop_archives, args=(own, finished), daemon=True)
        sweeper.start()
        try:
            yield Session(tools, folder, _variables(cell, folder, path), log)
        finally:
            finished.set()
            sweeper.join()
            _share_downloads(own, shared)


def offer_activation(name: str, version: str, script: str, channel: Path, scratch: Path) -> None:
    """Add a package to a local channel, which runs `script` whenever its environment is activated."""
    # Scripts run in the order of their names, and nvcc's starts with one tilde.
    file, subdir = f"etc/conda/activate.d/~~{name}.sh", platforms.host().subdir
    atomic.write(scratch / file, script)
    atomic.write(scratch / "info/files", f"{file}\n")
    index = {"name": name, "version": version, "build": "0", "build_number": 0, "subdir": subdir}
    atomic.write_json(scratch / "info/index.json", {**index, "depends": []})
    write_conda(scratch, channel / subdir / f"{name}-{version}-0.conda", level=1)


def stack_repair(cell: Cell) -> str:
    """A script without which an old pytorch in `$PREFIX` does not import on this host. Empty if it does."""
    if not torches.asks_for_executable_stack(cell.torch.version) or numbers(platform.libc_ver()[1]) < (2, 41):
        return ""
    return _CLEAR_STACK.format(patchelf=shlex.quote(str(patchelf())))


def index_entry(package: Path, subdir: str, scratch: Path, log: Path) -> dict[str, Any]:
    """The repodata entry that conda-index gives a package."""
    (scratch / subdir).mkdir(parents=True)
    shutil.copy(package, scratch / subdir)
    options = ["--threads", "1", "--no-current-repodata", "--subdir", subdir]
    process.run(
        [_python(conda.prefix(REQUEST)), "-I", "-m", "conda_index", *options, scratch],
        env={"HOME": str(scratch), "PATH": SYSTEM_PATH, "LANG": "C.UTF-8"},
        log=log,
    )
    repodata = json.loads((scratch / subdir / "repodata.json").read_bytes())
    entry: dict[str, Any] = repodata["packages.conda"][package.name]
    entry.pop("indexed_timestamp", None)
    return entry


def unsolved(output: str) -> str | None:
    """The solver's own explanation, if it is what failed."""
    start = _UNSOLVED.search(output)
    lines = output[start.start() :].partition("\n\n\n")[0].partition("\nTraceback")[0] if start else ""
    return "\n".join(f"  {line[:200]}" for line in lines.strip().splitlines()[:12]) or None


def _python(tools: conda.Prefix) -> Path:
    return tools.path / "bin" / f"python{PYTHON}"


@contextmanager
def _one_download(cell: Cell, shared: Path) -> Iterator[None]:
    """Cells that lack the same pytorch take turns, so that its gigabytes come once."""
    build = f"pytorch-{cell.torch.version}-{cell.torch.conda_build}"

    def missing() -> bool:
        return not any(shared.glob(f"{build}*py{cell.python.replace('.', '')}[h_]*"))

    if missing():
        with locks.locked(settings.cache_dir() / "locks" / build):
            if missing():
                cache.require_space(int((12 if cell.cuda else 3) * 1e9), f"conda-forge's {build}")
                yield
                return
    yield


def _downloads(own: Path) -> Iterator[Path]:
    """The folders of those that are unpacked."""
    # conda writes this record last, once a package is whole.
    for record in own.glob("*/info/repodata_record.json"):
        with suppress(OSError, ValueError, KeyError):
            # A package from a folder may come again under the same name, with other bytes.
            if not json.loads(record.read_bytes())["url"].startswith("file:"):
                yield record.parents[1]


def _drop_archives(own: Path, finished: threading.Event) -> None:
    """With a CUDA build of pytorch they are 4 GB, for which a hosted runner has no room."""
    while not finished.wait(2):
        with suppress(OSError):
            for unpacked in _downloads(own):
                for suffix in (".conda", ".tar.bz2"):
                    unpacked.with_name(unpacked.name + suffix).unlink(missing_ok=True)


def _share_downloads(own: Path, shared: Path) -> None:
    for unpacked in list(_downloads(own)):
        with suppress(OSError):
            unpacked.rename(shared / unpacked.name)


def _condarc(channels: Sequence[str], package_caches: list[Path]) -> str:
    options = {
        "channels": [mirrors.conda_channel(name) for name in channels],
        "pkgs_dirs": [str(folder) for folder in package_caches],
        "create_default_packages": [],
        "pinned_packages": [],
        "channel_priority": "strict",
        "ssl_verify": settings.get("REQUESTS_CA_BUNDLE") or settings.get("SSL_CERT_FILE") or True,
        "local_repodata_ttl": 3600,
        "safety_checks": "disabled",  # each download's hash is checked all the same
        "register_envs": False,
        "auto_activate": False,
        "notify_outdated_conda": False,
        "number_channel_notices": 0,
        "report_errors": False,
        "quiet": True,
    }
    # `#!final` keeps /etc/conda from adding to a list.
    return "".join(
        f"{name}: #!final\n  {json.dumps(value, ensure_ascii=False)}\n" for name, value in options.items()
    )


def _variables(cell: Cell, folder: Path, path: str) -> dict[str, str]:
    netrc = Path.home() / ".netrc"
    return {
        **({"NETRC": str(netrc)} if netrc.is_file() else {}),
        **settings.network_environment(),
        "PATH": f"{path}:{conda.prefix(REQUEST).path / 'bin'}",
        "HOME": str(folder / "home"),
        "TMPDIR": str(folder / "tmp"),
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",
        "PYTHONNOUSERSITE": "1",
        "PYTHONUNBUFFERED": "1",
        "CONDA_OFFLINE": str(settings.offline()),
        "CONDARC": str(folder / "condarc"),
        # Building and importing need no driver, so the solver is told of one that suits the cell.
        "CONDA_OVERRIDE_CUDA": cell.cuda.version if cell.cuda else "",
    }
