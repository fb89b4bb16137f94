"""The one reader of the environment."""

import os
from pathlib import Path

from platformdirs import user_cache_path

from torchkiln.errors import BadInput

PYTORCH_INDEX = "https://download.pytorch.org/whl"
DEBIAN_ARCHIVE = "https://archive.debian.org/debian"

# What a program needs to reach the registries through this machine's proxy and certificates.
_NETWORK_VARIABLES = frozenset(
    {"ALL_PROXY", "CURL_CA_BUNDLE", "HTTPS_PROXY", "HTTP_PROXY", "NETRC", "NO_PROXY"}
    | {"REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE"}
)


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


def cache_dir() -> Path:
    if chosen := get("TORCHKILN_CACHE"):
        return user_path(chosen).resolve()
    return user_cache_path("torchkiln").resolve()


def registries_only() -> bool:
    value = (get("TORCHKILN_REGISTRIES_ONLY") or "0").lower()
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("0", "false", "no", "off"):
        return False
    raise BadInput(f"TORCHKILN_REGISTRIES_ONLY is {value!r}", "set it to 1 or 0")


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
