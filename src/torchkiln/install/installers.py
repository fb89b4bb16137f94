"""Run pip or uv on one environment, so that a stop leaves each package at its old or its new version.

Whatever takes long is fetched first, and can be stopped. The step that changes the environment cannot.
"""

import ast
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, canonicalize_version

from torchkiln import process, report, settings
from torchkiln.archives.unpack import unpack
from torchkiln.build.stamp.wheel import write_wheel
from torchkiln.errors import BadInput, Failed, KilnError, Unavailable
from torchkiln.host import interpreter
from torchkiln.host.interpreter import Interpreter
from torchkiln.install.wanted import Request, Wanted
from torchkiln.packages import installed
from torchkiln.packages.metadata import read_metadata
from torchkiln.store import atomic, cache, download, failures, locks, mirrors
from torchkiln.toolchain import layers, tools

NAMES = ("auto", "pip", "uv")
_PIP_SETTING = re.compile(r"(?m)^(global|install|:env:)\.([\w-]+)=(.*)$")
_BE_ITS_OWNER = "run this as the environment's owner, or make a virtual environment of your own"
_CAUSES = {
    r"externally.managed": (
        "that Python belongs to the system, and refuses installs",
        "install torch into a virtual environment, and name it with --interpreter",
    ),
    r"DO NOT MATCH THE HASHES|Hash mismatch": (
        "a file does not have the hash that is stated for it",
        "if you stated the hash, correct it; otherwise the index's copy is damaged, or was replaced",
    ),
    r"Permission denied|Read-only file system": (
        "the installer cannot write there",
        _BE_ITS_OWNER,
    ),
    r"command '[^']*(cc|\+\+)' failed: No such file|Python\.h: No such file": (
        "an ordinary package must be compiled, and this machine lacks a compiler or Python's headers",
        "install that one with `torchkiln run -- pip install NAME`, and run this again",
    ),
    r"too many 5\d\d error|HTTP error (5\d\d|429)": (
        "the package's host is failing",
        "run this again when the host is back",
    ),
}


@dataclass
class Installer:
    python: Interpreter
    uses_pip: bool
    folder: Path  # for files that the installer reads, which outlast a torchkiln that is killed
    lock: int | None

    @property
    def command(self) -> list[str]:
        if self.uses_pip:
            return [str(self.python.executable), "-m", "pip", "install"]
        return [str(tools.uv()), "pip", "install", "--python", str(self.python.executable)]

    @cached_property
    def pip_options(self) -> dict[str, str]:
        """The settings of the environment's own pip, from its files and variables."""
        if not self.uses_pip:
            return {}
        listed = process.run([self.python.executable, "-m", "pip", "config", "list"], check=False).stdout
        found = sorted(
            _PIP_SETTING.findall(listed), key=lambda one: ("global", "install", ":env:").index(one[0])
        )
        return {name: ast.literal_eval(value) for _, name, value in found}

    def check_can_install(self) -> None:
        """Refuse before any compile what would fail after it."""
        for name in ("target", "prefix", "root"):
            if place := self.pip_options.get(name):
                raise BadInput(
                    f"pip is set to install into {place} (PIP_{name.upper()}, or `{name}` in its "
                    f"configuration), and not into {self.python.prefix}",
                    "unset that, or pass --installer uv",
                )
        falls_back_on_home = self.uses_pip and not (self.python.prefix / "pyvenv.cfg").exists()
        if not (falls_back_on_home or os.access(self.python.platlib, os.W_OK)):
            raise Unavailable(f"{self.python.platlib} is read-only", _BE_ITS_OWNER)

    def find(self, name: str) -> installed.Distribution | None:
        return self.distributions().get(name)

    def distributions(self) -> dict[str, installed.Distribution]:
        return {one.name: one for one in installed.distributions(self.python.site_packages)}

    def install_packages(self, packages: Sequence[Wanted], request: Request) -> None:
        """Install exactly these, without their requirements."""
        # With `==`, another variant's build of that version would do.
        packages = [
            replace(one, specifier=SpecifierSet(str(one.specifier).replace("==", "==="))) for one in packages
        ]
        pinned = [one for one in packages if not one.url]
        # pip takes hashes for all of a file's lines, or for none.
        groups = [[one for one in packages if bool(one.hashes) == hashed] for hashed in (False, True)]
        with report.step(f"fetch {', '.join(one.name or one.url for one in packages)}"[:200]):
            for group in filter(None, ([one for one in group if one in pinned] for group in groups)):
                self._fetch(group, request)
        with report.step("install"):
            if self.uses_pip and pinned:
                self._install_fetched([one.name + str(one.specifier) for one in pinned])
            again = ["--force-reinstall"] if self.uses_pip else []  # pip goes by the version alone
            for group in groups:
                if rest := [one for one in group if one.url or not self.uses_pip]:
                    self.commit(
                        [*self.command, "--no-deps", *again, *self.reading(rest, request)],
                        self.variables(request),
                    )

    def install_wheel(self, wheel: Path, notes: Mapping[str, object]) -> installed.Distribution:
        """Replace a package with this wheel, and with these JSON files in its `.dist-info` folder.

        It goes by its name, so that the installer records no temporary path.
        """
        metadata, tree = read_metadata(wheel), self.folder / "unpacked"
        cache.remove_tree(tree)
        unpack(wheel, tree)
        for name, content in notes.items():
            atomic.write_json(tree / metadata.dist_info / name, content)
        file = "-".join([metadata.dist_info.removesuffix(".dist-info"), *wheel.name.split("-")[2:]])
        self._fetched.mkdir(exist_ok=True)
        write_wheel(tree, tree / metadata.dist_info, self._fetched / file)
        with report.step(f"install {metadata.name}"):
            self._install_fetched([f"{metadata.name}=={metadata.version}"])
        return self.just_installed(metadata.name, metadata.version)

    def just_installed(self, name: str, version: str) -> installed.Distribution:
        found = self.find(canonicalize_name(name))
        if found is None or canonicalize_version(found.version) != canonicalize_version(version):
            finds = (
                f"finds version {found.version} first, in {found.info.parent}"
                if found
                else "does not find it"
            )
            raise Failed(
                f"the installer has put {name} {version} in place, but {self.python.executable} {finds}",
                "check PYTHONPATH, and pip's settings `user`, `target` and `prefix`",
            )
        return found

    def commit(self, command: Sequence[str], variables: dict[str, str] | None = None) -> None:
        """Run a command that changes the environment."""
        env = {**(variables or settings.environment()), "PIP_REQUIRE_HASHES": "0"}
        done = process.run_to_its_end(command, env=env, folder=self.folder, lock=self.lock)
        # It may have brought torch, or made the user's own site-packages.
        self.python = interpreter.examine(self.python.executable)
        if done.status:
            raise failure(done, command)

    def reading(self, packages: Sequence[Wanted], request: Request) -> list[str]:
        """Write a requirements file, which keeps passwords off command lines. Return the arguments for it."""
        formats = {"--only-binary": request.only_binary, "--no-binary": request.no_binary}
        # `:all:` comes first, since it clears the other list.
        chosen = sorted(
            (name != ":all:", f"{flag} {name}") for flag, names in formats.items() for name in names
        )
        lines = [line for _, line in chosen] + [one.line for one in packages]
        atomic.write(self.folder / "requirements.txt", "\n".join(lines))
        return [
            "-r",
            str(self.folder / "requirements.txt"),
            *(["--no-index"] if self.lacks_index(request) else []),
        ]

    def lacks_index(self, request: Request) -> bool:
        index = request.index_url or self._mirrors.index_url
        is_ours = self.uses_pip and index.startswith("http")
        return request.no_index or (is_ours and not download.is_within_reach(f"{index}/pip/"))

    def variables(self, request: Request, *, for_uv: bool = False) -> dict[str, str]:
        """Return the installer's variables, or with `for_uv`, those that let uv see what it sees."""
        found, pip = settings.environment(), self._mirrors
        extras = [
            *(url for url in pip.extra_index_urls if layers.is_alive(f"{url}/pip/")),
            *request.extra_index_urls,
        ]
        links = [
            link if "://" in link else Path(link).absolute().as_uri()
            for link in pip.find_links
            if "://" in link or Path(link).exists()
        ]
        links, hosts = (
            [*filter(layers.is_alive, links), *request.find_links],
            [*pip.trusted_hosts, *request.trusted_hosts],
        )
        if self.uses_pip and not for_uv:
            given = {
                "INDEX_URL": [request.index_url or pip.index_url],
                "EXTRA_INDEX_URL": extras,
                "FIND_LINKS": links,
                "TRUSTED_HOST": hosts,
            }
            return found | {f"PIP_{name}": " ".join(words) for name, words in given.items() if any(words)}
        if self.uses_pip:
            found = {name: value for name, value in found.items() if not name.startswith("UV_")}
            found |= {"UV_NO_CONFIG": "1", "UV_CACHE_DIR": str(settings.cache_dir() / layers.UV_CACHE)}
        own_index = found.pop("UV_INDEX_URL", "") or found.get("UV_DEFAULT_INDEX")
        added = {
            "UV_DEFAULT_INDEX": request.index_url or own_index or pip.index_url.removeprefix(mirrors.PYPI),
            "UV_INDEX": " ".join([*found.get("UV_INDEX", "").split(), *extras]),
            "UV_FIND_LINKS": ",".join(
                filter(None, [found.get("UV_FIND_LINKS"), *(one.replace(",", "%2C") for one in links)])
            ),
            "UV_INSECURE_HOST": " ".join([*found.get("UV_INSECURE_HOST", "").split(), *hosts]),
            "UV_INDEX_STRATEGY": "unsafe-best-match" if extras else "",  # as pip does
            "UV_OFFLINE": "1" if settings.offline() else "",
            "UV_NO_SOURCES": "1",
            "UV_NO_WRAP": "1",
            "UV_SYSTEM_CERTS": "1",
            "SSL_CERT_FILE": pip.cert,
            "SSL_CLIENT_CERT": pip.client_cert,
            "ALL_PROXY": pip.proxy,
        }
        return found | {name: value for name, value in added.items() if value}

    @cached_property
    def _mirrors(self) -> mirrors.PipMirrors:
        return mirrors.pip_mirrors(self.pip_options if self.uses_pip else None)

    @property
    def _fetched(self) -> Path:
        return self.folder / "wheels"

    def _fetch(self, packages: Sequence[Wanted], request: Request) -> None:
        if self.uses_pip:
            command = [*self.command[:-1], "wheel", "--wheel-dir", str(self._fetched)]
        else:
            # uv has no command that only fills its cache.
            command = [*self.command, "--target", str(self.folder / "trial")]
            if os.name != "nt":  # where a link needs a privilege
                command += ["--link-mode", "symlink"]
        command += ["--no-deps", *self.reading(packages, request)]
        done = process.run(command, cwd=self.folder, env=self.variables(request), check=False)
        if done.status:
            raise failure(done, command)

    def _install_fetched(self, pins: Sequence[str]) -> None:
        only_there = dict.fromkeys(
            ("PIP_FIND_LINKS", "UV_FIND_LINKS"), self._fetched.as_uri().replace(",", "%2C")
        )
        variables = {**settings.environment(), **only_there, "PIP_NO_BINARY": ":none:", "UV_NO_CONFIG": "1"}
        options = ["--no-index", "--no-deps", "--force-reinstall", "--no-cache-dir"]
        try:
            self.commit([*self.command, *options, *pins], variables)
        finally:
            cache.remove_tree(self._fetched)


@contextmanager
def opened(python: Interpreter, name: str = "auto") -> Iterator[Installer]:
    """Yield the installer, once no other is at work there. pip comes first, and a uv environment has none."""
    has_pip = any((site / "pip").is_dir() for site in python.site_packages)
    if name == "pip" and not has_pip:
        raise Unavailable(f"{python.executable} has no pip", "use --installer uv")
    folder = settings.cache_dir() / "installing" / cache.keyed("environment", str(python.platlib))
    lock = locks.acquire(cache.sidecar(folder, "lock"), wait=False)
    if lock is None:
        report.info(f"waiting for another install into {python.prefix}")
        lock = locks.acquire(cache.sidecar(folder, "lock"))
    assert lock is not None
    try:
        cache.remove_tree(folder)
        folder.mkdir(mode=0o700)
        yield Installer(python, has_pip and name != "uv", folder, lock)
    finally:
        cache.remove_tree(folder)
        os.close(lock)


def failure(done: process.Completed, command: Sequence[str]) -> KilnError:
    """Name the cause of an installer's failure."""
    said = "".join(f"\n  {line}" for line in done.tail(12).splitlines() if line.strip())
    for pattern, (cause, fix) in _CAUSES.items():
        if re.search(pattern, done.output):
            return Unavailable(f"{cause}:{said}", fix)
    if ("--no-index" in command or settings.offline()) and re.search(
        "No matching dist|was not found in", done.output
    ):
        return Unavailable(
            f"a requirement is not installed, and no package index is within reach:{said}",
            "install that requirement where there is a network, and run this again",
        )
    message = f"the installer failed:\n  $ {shlex.join(command[:6])} ...{said}"
    return failures.of_transfer(message, "the index's address") or Failed(message)
