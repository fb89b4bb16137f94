"""Podman and Docker, through their command lines."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torchkiln import process, report, settings
from torchkiln.errors import Unavailable
from torchkiln.process import SCRIPTS
from torchkiln.store import cache, locks

# Podman first: where it poses as `docker`, cibuildwheel must be told its real name.
NAMES = ("podman", "docker")
INSTALL = "install Podman (`sudo apt install podman`, `sudo dnf install podman`), or install and start Docker"
LABEL = "torchkiln.owner"

_ANSWER_SECONDS = 15
_NO_SUCH_IMAGE = re.compile(r"no such (image|object)|image not known|unable to find a name", re.IGNORECASE)
_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy")
_RUN_OPTIONS = (
    "--pull=never",
    "--entrypoint=",
    "--user=0:0",
    # The network that a native build has, which ccache's remote storage needs.
    "--network=host",
    # SELinux would hide the mounts, and relabelling would change the user's files.
    "--security-opt=label=disable",
    # A shell that is process 1 ignores SIGTERM.
    "--stop-signal=SIGKILL",
    # Engines copy the host's proxies in, and cibuildwheel would repeat them in argument lists.
    *(f"--env={name}=" for proxy in _PROXIES for name in (proxy, proxy.upper())),
)


@dataclass(frozen=True)
class Image:
    engine: str
    name: str
    id: str
    platform: str
    labels: dict[str, str]


def find(engine: str, name: str) -> Image | None:
    """The image, if the engine holds it already. Raises when the engine does not answer."""
    if not shutil.which(engine):
        raise Unavailable(f"{engine} is not installed", INSTALL)
    if engine == "docker" and not _docker_may_have_daemon():
        raise Unavailable("docker has no daemon", INSTALL)
    silent = ["silent engine", engine, settings.get("DOCKER_HOST"), settings.get("CONTAINER_HOST")]
    if cache.noted(silent, within=300):
        raise Unavailable(f"{engine} hung less than five minutes ago", INSTALL)
    try:
        done = process.run([engine, "image", "inspect", name], timeout=_ANSWER_SECONDS, check=False)
    except Unavailable as error:
        cache.note(silent)
        raise Unavailable(error.message, INSTALL) from error
    if done.status and _NO_SUCH_IMAGE.search(done.stderr):
        return None
    try:
        facts = json.loads(done.stdout)[0]
        platform = f"{facts['Os']}/{facts['Architecture']}"
        labels = (facts.get("Config") or {}).get("Labels") or {}
        return Image(engine, name, facts["Id"].removeprefix("sha256:"), platform, labels)
    except (ValueError, LookupError, TypeError) as error:
        raise Unavailable(f"{engine} does not answer ({complaint(done)})", INSTALL) from error


def complaint(done: process.Completed) -> str:
    """An engine's error, without its progress lines and its pointer to --help."""
    lines = [line for line in (done.stderr or done.stdout).splitlines() if line and "--help" not in line]
    return lines[-1].removeprefix("Error: ")[:400] if lines else f"exit status {done.status}"


@contextmanager
def run_options(engine: str) -> Iterator[list[str]]:
    """Options for `create` and `run`. Their containers are gone when the block ends, however it does."""
    owner = os.urandom(8).hex()
    with cache.workspace() as work:
        in_use, swept = work / "in-use", work / "swept"
        try:
            with locks.locked(in_use):
                janitor = SCRIPTS / "janitor.py"
                process.run([sys.executable, "-IS", janitor, engine, f"{LABEL}={owner}", in_use, swept])
                yield [
                    *_RUN_OPTIONS,
                    f"--label={LABEL}={owner}",
                    f"--volume={settings.cache_dir()}:{settings.cache_dir()}",
                ]
        finally:
            with locks.locked(swept):
                if complaints := swept.read_text(errors="replace").strip():
                    report.warn(f"a container labelled {LABEL}={owner} may be left: {complaints}")


def _docker_may_have_daemon() -> bool:
    """Spares every build the start of a client that has nothing to talk to."""
    contexts = Path(settings.get("DOCKER_CONFIG") or Path.home() / ".docker") / "contexts"
    return bool(settings.get("DOCKER_HOST")) or contexts.exists() or Path("/var/run/docker.sock").exists()
