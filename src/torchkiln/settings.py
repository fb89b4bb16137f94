"""The one reader of the environment."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from platformdirs import user_cache_path

from torchkiln.errors import BadInput, Offline

PYTORCH_INDEX = "https://download.pytorch.org/whl"
DEBIAN_ARCHIVE = "https://archive.debian.org/debian"

# What a program needs to reach the registries through this machine's proxy and certificates.
_NETWORK_VARIABLES = frozenset(
    {"ALL_PROXY", "CURL_CA_BUNDLE", "HTTPS_PROXY", "HTTP_PROXY", "NETRC", "NO_PROXY"}
    | {"REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE"}
)
# Under `run` and `env`: the toolchain's folder, and what these variables were before it.
ACTIVE, OUTER, REMEMBERED = "TORCHKILN_ACTIVE", "TORCHKILN_OUTER_", ("CC", "CXX", "CUDA_HOME", "CUDA_PATH")
CHOSEN_ARCHS = "TORCHKILN_BUILD_CHOSEN_ARCHS"  # the arch list, if it is not the user's
ORIGINS = ("auto", "fetched", "host")
_offline_blocks: list[None] = []
_left: dict[str, str] = {}  # the variables as they were before `leave_toolchain`


def get(name: str) -> str | None:
    """A variable's value; one that is blank counts as unset."""
    return os.environ.get(name, "").strip() or None


def environment() -> dict[str, str]:
    """A copy of the whole environment, for programs that act on the user's behalf (git, pip)."""
    return dict(os.environ)


def git_environment() -> dict[str, str]:
    """A git hook that runs torchkiln has these set, and they would steer git to the user's repository."""
    steering = ("GIT_COMMON_DIR", "GIT_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_WORK_TREE")
    return {name: value for name, value in os.environ.items() if name not in steering} | {
        "GIT_TERMINAL_PROMPT": "0"
    }


def network_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.upper() in _NETWORK_VARIABLES}


def gpu_environment() -> dict[str, str]:
    """What a test needs to find the driver and the GPUs that it may use."""
    return {
        name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH") if name in os.environ
    }


def user_path(text: str) -> Path:
    """A path as people type it, where no shell has expanded `~`."""
    try:
        return Path(text).expanduser()
    except RuntimeError as error:
        raise BadInput(
            f"{text} starts with a home folder that does not exist", "write the path in full"
        ) from error


def path_of_url(url: str) -> Path:
    """Return the path in a file URL. On Windows, that starts with a drive or names a share."""
    parts = urlsplit(url)
    path = unquote(parts.path)
    if sys.platform == "win32":
        host = "" if parts.netloc in ("", "localhost") else f"//{parts.netloc}"
        path = re.sub(r"^/+(?=[A-Za-z]:)", "", host + path)
    return Path(path)


def cache_dir() -> Path:
    """Return the cache that is written to. Beside a read-only one, that is the user's own."""
    if not read_only_cache():
        return _chosen_cache()
    usual = user_cache_path("torchkiln").resolve()
    if _is_writable(next(folder for folder in (usual, *usual.parents) if folder.exists())):
        return usual
    private = Path(tempfile.gettempdir(), f"torchkiln-{os.getuid()}")
    private.mkdir(mode=0o700, exist_ok=True)
    if private.lstat().st_uid != os.getuid():
        raise BadInput(f"the cache is read-only, and {private} is somebody else's", "set TMPDIR to your own")
    return private.resolve()


def read_only_cache() -> Path | None:
    """Return the chosen cache, if it has been filled and this user cannot write to it."""
    chosen = _chosen_cache()
    return chosen if (chosen / "entries").is_dir() and not _is_writable(chosen) else None


def caches() -> list[Path]:
    return list(filter(None, [read_only_cache(), cache_dir()]))


def _chosen_cache() -> Path:
    named = get("TORCHKILN_CACHE")
    return (user_path(named) if named else user_cache_path("torchkiln")).resolve()


def _is_writable(cache: Path) -> bool:
    return all(os.access(folder, os.W_OK) for folder in (cache, cache / "entries") if folder.exists())


def registries_only() -> bool:
    return _switch("TORCHKILN_REGISTRIES_ONLY")


def offline() -> bool:
    return bool(_offline_blocks) or _switch("TORCHKILN_OFFLINE")


@contextmanager
def offline_block() -> Iterator[None]:
    """Contact nothing, from any thread."""
    _offline_blocks.append(None)
    try:
        yield
    finally:
        _offline_blocks.pop()


@contextmanager
def throwaway_caches() -> Iterator[Path]:
    """Give torchkiln, pip and uv caches that are deleted when the block ends. Yield the folder of logs.

    That folder stays if it is still there by then.
    """
    before, folder = dict(os.environ), Path(tempfile.mkdtemp(prefix="torchkiln-"))
    os.environ.update(TORCHKILN_CACHE=str(folder), UV_CACHE_DIR=f"{folder}/uv", PIP_CACHE_DIR=f"{folder}/pip")
    try:
        yield folder / "logs"
    finally:
        os.environ.clear()
        os.environ.update(before)
        is_kept = (folder / "logs").exists()
        for gone in [one for one in folder.iterdir() if one.name != "logs"] if is_kept else [folder]:
            shutil.rmtree(gone, ignore_errors=True)


def require_online(what: str) -> None:
    if offline():
        raise Offline(f"{what} is not in the cache, and nothing may be fetched", Offline.FIX)


def toolchain_origin() -> str:
    value = (get("TORCHKILN_TOOLCHAIN") or "auto").lower()
    if value not in ORIGINS:
        raise BadInput(f"TORCHKILN_TOOLCHAIN is {value!r}", f"set it to one of: {', '.join(ORIGINS)}")
    return value


def leave_toolchain() -> None:
    """Take out the variables of the `run` or `env` that this process was started under."""
    if not (folder := os.environ.get(ACTIVE)):
        return
    _left.update(os.environ)
    for name, value in _left.items():
        is_our_choice = name == "TORCH_CUDA_ARCH_LIST" and value == _left.get(CHOSEN_ARCHS)
        if is_our_choice or name == "CUDAARCHS" or name.startswith(("TORCHKILN_BUILD_", OUTER)):
            del os.environ[name]
        elif folder in value:
            os.environ[name] = ":".join(part for part in value.split(":") if not part.startswith(folder))
            if not os.environ[name]:
                del os.environ[name]
    os.environ.update({name: _left[OUTER + name] for name in REMEMBERED if OUTER + name in _left})


def changes_to(variables: Mapping[str, str]) -> dict[str, str | None]:
    """Return what the calling shell must set, or unset with None, to have these variables."""
    before = _left or dict(os.environ)
    changed = {
        name: value
        for name, value in variables.items()
        if value != os.environ.get(name) or value != before.get(name)
    }
    return {**dict.fromkeys(sorted(before.keys() - variables.keys())), **changed}


def as_started(variables: Mapping[str, str]) -> dict[str, str]:
    """Leave out the LC_CTYPE that Python sets for itself in the C locale."""
    was_given = b"\0LC_CTYPE=" in b"\0" + Path("/proc/self/environ").read_bytes()
    is_pythons = not was_given and variables.get("LC_CTYPE") == os.environ.get("LC_CTYPE")
    return {name: value for name, value in variables.items() if name != "LC_CTYPE" or not is_pythons}


def _switch(name: str) -> bool:
    value = (get(name) or "0").lower()
    if value not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise BadInput(f"{name} is {value!r}", "set it to 1 or 0")
    return value in ("1", "true", "yes", "on")


def torch_index() -> str | None:
    """The root of PyTorch's wheel index, or None when it must not be contacted."""
    return _outside_host("TORCHKILN_TORCH_INDEX", PYTORCH_INDEX)


def nvidia_mirror() -> str | None:
    """The root of NVIDIA's redistributable archives, or None when it must not be contacted."""
    return _outside_host(
        "TORCHKILN_NVIDIA_MIRROR", "https://developer.download.nvidia.com/compute/cuda/redist"
    )


def debian_archive() -> str | None:
    """Where Debian keeps the releases that have ended, or None when it must not be contacted."""
    return _outside_host("TORCHKILN_DEBIAN_ARCHIVE", DEBIAN_ARCHIVE)


def must_answer(url: str) -> bool:
    """Whether the user has said that this machine reaches a host, by naming it or by saying so of all."""
    named = filter(None, map(get, ("TORCHKILN_TORCH_INDEX", "TORCHKILN_NVIDIA_MIRROR")))
    return any(url.startswith(f"{root.rstrip('/')}/") for root in named) or (
        get("TORCHKILN_REGISTRIES_ONLY") is not None and not registries_only()
    )


def github_server() -> str:
    return (get("GITHUB_SERVER_URL") or "https://github.com").rstrip("/")


def github_api() -> str:
    """Never github.com's for another server, whose token that would give away."""
    server = github_server()
    usual = "https://api.github.com" if server == "https://github.com" else f"{server}/api/v3"
    return (get("GITHUB_API_URL") or usual).rstrip("/")


def max_jobs() -> int | None:
    value = get("MAX_JOBS")
    if value is None:
        return None
    if not value.isdecimal() or int(value) < 1:
        raise BadInput(f"MAX_JOBS is {value!r}", "set it to a whole number of 1 or more, or unset it")
    return int(value)


def _outside_host(variable: str, default: str) -> str | None:
    if mirror := get(variable):
        return mirror.rstrip("/")
    return None if registries_only() else default
