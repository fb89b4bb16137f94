"""Run uv's resolver against a description of an environment, so that nothing in it can change."""

import re
import tomllib
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from torchkiln import process
from torchkiln.install import installers
from torchkiln.install.installers import Installer
from torchkiln.install.own_torch import FAMILY
from torchkiln.install.wanted import Request, Wanted
from torchkiln.packages.installed import Distribution
from torchkiln.store import atomic, cache
from torchkiln.toolchain import tools

_ON_TORCH = re.compile(r"(?i)torch(vision|audio)?\s*[(<>=~!]")


class DryRun:
    def __init__(self, installer: Installer) -> None:
        self._installer, self._folder = installer, installer.folder / "resolving"

    def describe(
        self, present: Mapping[str, Distribution], torch: str | None, recipes: Mapping[str, str]
    ) -> None:
        """Show uv the installed packages, with no requirement of torch's and no pin on it.

        Each of `recipes` gets an empty wheel of its version, so that uv fetches no source for it.
        """
        cache.remove_tree(self._folder)
        (self._folder / "recipes").mkdir(parents=True)
        for name, one in present.items():
            extras = sorted(set(re.findall(r"""extra *== *["']([^"']+)""", " ".join(one.requires))))
            lines = [f"Requires-Dist: {line}" for line in one.requires if not _ON_TORCH.match(line)]
            info = self._pretend(name, one.version, [*lines, *(f"Provides-Extra: {each}" for each in extras)])
            for file in ("direct_url.json", "uv_cache.json"):
                if name not in FAMILY and (one.info / file).is_file():
                    atomic.copy(one.info / file, info / file)
        if torch:
            self._pretend("torch", torch, [])
        for name, version in recipes.items():
            with zipfile.ZipFile(
                self._folder / f"recipes/{_stem(name, version)}-py3-none-any.whl", "w"
            ) as wheel:
                wheel.writestr(f"{_stem(name, version)}.dist-info/METADATA", _metadata(name, version, []))

    def install(
        self,
        asked: Sequence[Wanted],
        request: Request,
        lists: Mapping[str, Sequence[str]],
        *,
        dependencies: bool,
    ) -> process.Completed:
        """`lists` has the lines for each of uv's options that take a file, such as `constraints`."""
        options = [
            "--dry-run",
            "--target",
            str(self._folder / "site"),
            *([] if dependencies else ["--no-deps"]),
        ]
        for option, lines in lists.items():
            atomic.write(self._folder / f"{option}.txt", "\n".join(lines))
            # Relative, since uv splits these paths at spaces.
            options += [f"--{option}={self._folder.name}/{option}.txt"] if lines else []
        return self._uv(["install", *options, *self._installer.reading(asked, request)], request)

    def files(
        self, pins: Iterable[Wanted], request: Request
    ) -> dict[str, tuple[list[str], dict[str, str] | None]]:
        """Return each version's wheels that fit, and the `[source]` table for its sdist."""
        if not (plain := [Wanted(one.name, one.specifier) for one in pins]):
            return {}
        request = replace(request, only_binary=set(), no_binary=set())
        _, file, *options = self._installer.reading(plain, request)
        done = self._uv(["compile", "--no-deps", "--format", "pylock.toml", file, *options], request)
        if done.status:
            raise installers.failure(done, ["uv", "pip", "compile"])
        known = " ".join(self._installer.variables(request, for_uv=True).values())
        logins = {host: login for login, host in re.findall(r"https?://([^/\s]+@)([^/\s,]+)", known)}

        def url_of(entry: dict[str, Any]) -> str:
            """A lock file has no passwords, so the index's own are put back."""
            url: str = entry.get("url") or (self._installer.folder / entry["path"]).resolve().as_uri()
            return url.replace("://", f"://{logins.get(urlsplit(url).netloc, '')}", 1)

        def source(sdist: dict[str, Any] | None) -> dict[str, str] | None:
            return (
                {"url": url_of(sdist), "sha256": sdist.get("hashes", {}).get("sha256", "")} if sdist else None
            )

        return {
            entry["name"]: (list(map(url_of, entry.get("wheels", ()))), source(entry.get("sdist")))
            for entry in tomllib.loads(done.stdout).get("packages", ())
        }

    def _pretend(self, name: str, version: str, lines: Sequence[str]) -> Path:
        info = self._folder / f"site/{_stem(name, version)}.dist-info"
        atomic.write(info / "METADATA", _metadata(name, version, lines))
        return info

    def _uv(self, arguments: Sequence[str], request: Request) -> process.Completed:
        request = replace(request, find_links=[*request.find_links, (self._folder / "recipes").as_uri()])
        options = [f"--python={self._installer.python.executable}", "--color=never"]
        options += ["--prerelease=allow"] if request.prereleases else []
        variables = self._installer.variables(request, for_uv=True)
        with cache.sharing_downloads():
            command = [str(tools.uv()), "pip", *arguments, *options]
            return process.run(command, cwd=self._installer.folder, env=variables, check=False)


def _stem(name: str, version: str) -> str:
    return f"{name.replace('-', '_')}-{version}"


def _metadata(name: str, version: str, lines: Sequence[str]) -> str:
    return "\n".join(["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *lines, ""])
