"""Cached sets of Python packages. Environments see them through a `.pth` file, so they cost no copy."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from torchkiln import process, report, settings
from torchkiln.errors import Failed, Offline
from torchkiln.model import platforms
from torchkiln.model.platforms import Platform
from torchkiln.model.records import Substitution
from torchkiln.model.versions import numbers
from torchkiln.store import cache, download, failures, mirrors
from torchkiln.toolchain import conda, tools

UV_CACHE = "uv"
EMULATED_GLIBC = "2.28"


@dataclass(frozen=True)
class Python:
    version: str
    prefix: Path
    substitutions: tuple[Substitution, ...]
    program: Path | None = None  # of a Python that is not ours

    @property
    def executable(self) -> Path:
        return self.program or self.prefix / "bin" / f"python{self.version}"

    def site_packages(self, environment: Path) -> Path:
        return environment / "lib" / f"python{self.version}" / "site-packages"


@dataclass(frozen=True)
class Layer:
    folder: Path
    site_packages: Path

    def versions(self) -> dict[str, str]:
        stems = sorted(folder.stem for folder in self.site_packages.glob("*.dist-info"))
        return {stem.partition("-")[0].lower().replace("_", "-"): stem.partition("-")[2] for stem in stems}


def python_request(version: str, platform: Platform | None = None) -> conda.Request:
    # From 3.13 on, a build named cp313t is free-threaded: another ABI.
    build = f"*_cp{version.replace('.', '')}" if numbers(version) >= (3, 13) else "*_cpython"
    return conda.Request(
        f"python{version}",
        (f"python {version.removesuffix('t')}.* {build}",),
        ("pip", "setuptools", "wheel"),
        platform=platform or platforms.default(),
    )


def python(version: str, platform: Platform | None = None) -> Python:
    prefix = conda.prefix(python_request(version, platform))
    return Python(version, prefix.path, prefix.substitutions)


def index_is_within_reach() -> bool:
    pip = mirrors.pip_mirrors()
    return any(
        download.is_within_reach(f"{index}/pip/")
        for index in (pip.index_url, *pip.extra_index_urls)
        if index.startswith("http")
    )


def layer_name(label: str, version: str, inputs: object, platform: Platform | None = None) -> str:
    suffix = (platform or platforms.default()).suffix
    return cache.keyed(f"{label}-py{version}{suffix}", [python_request(version).entry_name, inputs])


def options_for(platform: Platform) -> list[str]:
    """For uv. A layer has the host's Python, and may hold another platform's packages."""
    return (
        ["--python-platform", f"{platform.machine}-manylinux_{EMULATED_GLIBC.replace('.', '_')}"]
        if platform.is_foreign
        else []
    )


def of_wheels(requires: Sequence[str], version: str) -> Layer:
    """Programs that come as wheels, and need no torch."""

    def install(folder: Path) -> None:
        with report.step(f"fetch {', '.join(requires)}"):
            run_uv(["pip", "install", "--python", folder, "--only-binary=:all:", *requires])

    return layer("packages", layer_name("programs", version, requires), python(version), install)


def layer(kind: str, name: str, interpreter: Python, install: Callable[[Path], None]) -> Layer:
    """A virtual environment in the cache, which `install(folder)` fills."""

    def fill(folder: Path) -> None:
        new_environment(interpreter, folder)
        install(folder)

    def forget_shared_files() -> None:
        # The layer's files are hard links into uv's cache, so that copy is damaged too.
        damaged = Layer(cache.path_of(kind, name), interpreter.site_packages(cache.path_of(kind, name)))
        if names := list(damaged.versions()):
            run_uv(["cache", "clean", *names])

    folder = cache.entry(kind, name, fill, forget_shared_files)
    return Layer(folder, interpreter.site_packages(folder))


def new_environment(interpreter: Python, folder: Path, sees: Sequence[Path] = ()) -> Path:
    """An empty virtual environment that also sees these site-packages. Returns its `python`."""
    # By hand, since starting `venv` or uv would be most of a warm environment's cost.
    (folder / "bin").mkdir(parents=True)
    for name in ("python", "python3", f"python{interpreter.version}"):
        (folder / "bin" / name).symlink_to(interpreter.executable)
    (folder / "pyvenv.cfg").write_text(
        f"home = {interpreter.executable.parent}\ninclude-system-site-packages = false\n", encoding="utf-8"
    )
    site_packages = interpreter.site_packages(folder)
    site_packages.mkdir(parents=True)
    if sees:
        lines = (f"import site; site.addsitedir({str(path)!a})\n" for path in sees)
        (site_packages / "torchkiln-layers.pth").write_text("".join(lines))
    return folder / "bin" / "python"


def run_uv(arguments: Sequence[str | Path], *, stdin: str = "", offline: bool = False) -> str:
    """Run uv against pip's configured indexes. URLs go by environment, since they may hold passwords."""
    pip, offline = mirrors.pip_mirrors(), offline or settings.offline()
    links = [link for link in pip.find_links if "://" in link or Path(link).exists()]
    extras = [url for url in pip.extra_index_urls if offline or is_alive(f"{url}/pip/")]
    variables = {
        "PATH": "/usr/bin:/bin",
        "HOME": str(Path.home()),
        "UV_CACHE_DIR": str(settings.cache_dir() / UV_CACHE),
        "UV_NO_CONFIG": "1",
        "UV_OFFLINE": "1" if offline else "",
        "UV_PYTHON_DOWNLOADS": "never",
        "UV_SYSTEM_CERTS": "1",
        "UV_HTTP_TIMEOUT": "180",
        "UV_LINK_MODE": "hardlink",
        "UV_DEFAULT_INDEX": pip.index_url,
        "UV_INDEX": " ".join(extras),
        "UV_INDEX_STRATEGY": "unsafe-best-match",  # as pip does
        "UV_FIND_LINKS": ",".join(link for link in links if offline or is_alive(link)),
        "UV_INSECURE_HOST": " ".join(pip.trusted_hosts),
        **settings.network_environment(),
        **({"SSL_CERT_FILE": pip.cert} if pip.cert else {}),
        **({"SSL_CLIENT_CERT": pip.client_cert} if pip.client_cert else {}),
        **({"ALL_PROXY": pip.proxy} if pip.proxy else {}),
    }

    def attempt() -> str:
        done = process.run(
            [tools.uv(), "--color=never", *arguments],
            env={name: value for name, value in variables.items() if value},
            cwd=settings.cache_dir(),
            stdin=stdin.encode(),
            check=False,
        )
        if done.status == 0:
            return done.stdout
        message = f"cannot install Python packages:\n{done.tail(8)}"
        if offline and "network" in done.output.lower():
            raise Offline(message, Offline.FIX)
        # A failed build's own output pushes its name out of the last lines.
        if (subject := re.search(r"Failed to (download and )?build\s+`.*?`", done.output)) and subject[
            0
        ] not in message:
            said = re.findall(r"\w+Error: .*|.*unsatisfiable.*|.*no version of.*", done.output)[-2:]
            message = "\n".join([f"cannot install Python packages: {subject[0]}", *said, done.tail(8)])
        raise failures.of_transfer(message, "pip's index-url, extra-index-url and find-links") or Failed(
            message, "check the requirements of the project and its recipe"
        )

    with cache.sharing_downloads():
        return download.retried(attempt)


def is_alive(url: str) -> bool:
    """Tell whether to hand uv a further source. pip passes over one that is dead, and uv would stop there.

    NVIDIA's containers and `nvidia-pyindex` leave such an index in pip's configuration.
    """
    if not url.startswith("http") or download.is_within_reach(url):
        return True
    report.info_once(
        f"going on without {urlsplit(url).hostname}, which pip is set to use, and does not answer"
    )
    return False
