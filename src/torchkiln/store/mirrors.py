"""Where pip, conda and apt on this machine are configured to fetch from."""

import configparser
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from torchkiln import settings
from torchkiln.errors import BadInput

PYPI = "https://pypi.org/simple"


@dataclass(frozen=True)
class PipMirrors:
    index_url: str
    extra_index_urls: tuple[str, ...]
    find_links: tuple[str, ...]
    trusted_hosts: tuple[str, ...] = ()
    cert: str | None = None
    client_cert: str | None = None
    proxy: str | None = None


def pip_options() -> dict[str, str]:
    """Read pip's configuration files, without running a pip."""
    parser = configparser.RawConfigParser(strict=False)
    try:
        for path in _pip_config_files():
            parser.read(path, encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError) as error:
        raise BadInput(f"pip's configuration {path} cannot be read", "correct that file") from error
    return {
        name.replace("_", "-"): value
        for section in ("global", "install")
        if parser.has_section(section)
        for name, value in parser.items(section)
    }


def pip_mirrors(configured: Mapping[str, str] | None = None) -> PipMirrors:
    """Only where packages come from: pip's constraints and other options stay out of a build."""
    options = pip_options() if configured is None else configured

    def option(name: str) -> str:
        return settings.get("PIP_" + name.upper().replace("-", "_")) or options.get(name, "").strip()

    return PipMirrors(
        index_url=option("index-url").rstrip("/") or PYPI,
        extra_index_urls=tuple(url.rstrip("/") for url in option("extra-index-url").split()),
        find_links=tuple(option("find-links").split()),
        trusted_hosts=tuple(option("trusted-host").split()),
        cert=option("cert") or None,
        client_cert=option("client-cert") or None,
        proxy=option("proxy") or None,
    )


def is_secure(url: str) -> bool:
    """Tell whether nobody on the way can change what comes from this URL."""
    return bool(re.match(r"(?i)https://|http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?/", url))


def conda_channel(name: str = "conda-forge") -> str:
    """A channel's URL, after conda's `mirrored_channels`, `custom_channels` and `channel_alias`."""
    if "://" in name:
        return name.rstrip("/")
    config = _condarc()
    if mirrors := (config.get("mirrored_channels") or {}).get(name):
        return str(mirrors[0]).rstrip("/")
    for channel in config.get("channels") or ():
        if "://" in str(channel) and str(channel).rstrip("/").endswith(f"/{name}"):
            return str(channel).rstrip("/")
    base = (
        (config.get("custom_channels") or {}).get(name)
        or settings.get("CONDA_CHANNEL_ALIAS")
        or config.get("channel_alias")
        or "https://conda.anaconda.org"
    )
    return f"{str(base).rstrip('/')}/{name}"


def debian_mirror() -> str:
    if mirror := settings.get("TORCHKILN_DEBIAN_MIRROR"):
        return mirror.rstrip("/")
    apt = Path("/etc/apt")
    for path in (apt / "sources.list", *sorted(apt.glob("sources.list.d/debian*"))):
        with suppress(OSError):
            pattern = r"^(?:deb|URIs:)\s+(?:\[.*?\]\s+)?(https?://\S+/debian)/?(?:\s|$)"
            if match := re.search(pattern, path.read_text(errors="replace"), re.MULTILINE):
                return match[1]
    return "https://deb.debian.org/debian"


def _pip_config_files() -> list[Path]:
    chosen = settings.get("PIP_CONFIG_FILE")
    if chosen == "/dev/null":
        return []
    shared = [
        Path(folder) / "pip/pip.conf" for folder in (settings.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    ]
    config_home = Path(settings.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    user = [] if chosen else [Path.home() / ".pip/pip.conf", config_home / "pip/pip.conf"]
    return [
        *shared,
        Path("/etc/pip.conf"),
        *user,
        Path(sys.prefix) / "pip.conf",
        *([Path(chosen)] if chosen else []),
    ]


def _condarc() -> dict[str, Any]:
    home = Path.home()
    paths = [Path("/etc/conda/.condarc"), Path("/etc/conda/condarc"), home / ".config/conda/.condarc"]
    paths += [home / ".conda/.condarc", home / ".condarc", home / ".mambarc"]
    paths += [Path(chosen) for name in ("CONDARC", "MAMBARC") if (chosen := settings.get(name))]
    merged: dict[str, Any] = {}
    for path in paths:
        try:
            merged |= yaml.safe_load(path.read_bytes()) or {}
        except OSError:
            continue
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise BadInput(f"conda's configuration {path} cannot be read", "correct that file") from error
    return merged
