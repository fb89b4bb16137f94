"""Read a requirements.txt as pip does, or the entries of an environment.yml."""

import argparse
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn
from urllib.parse import urljoin

import yaml
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln import report, settings
from torchkiln.build.sources import fetch
from torchkiln.errors import BadInput
from torchkiln.install import wanted
from torchkiln.install.wanted import Request, Wanted
from torchkiln.model.codec import read_limited
from torchkiln.store import download

_COMMENT = re.compile(r"(^|\s+)#.*")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
# What `pip freeze` writes of a conda package.
_BUILT_BY_CONDA = re.compile(r"_\d{13}/work\b")
_CONDA_ENTRY = re.compile(r"(?:\S*::)?([\w.-]+)\s*(?:(=|==|[<>!~]=?)?\s*(\d[\d.]*\d|\d))?")


class _Options(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of pip that a file and a command line share."""
    for flags, metavar, about in (
        (("-r", "--requirement"), "FILE", "a requirements.txt, or an environment.yml"),
        (("-c", "--constraint"), "FILE", "a file of constraints"),
        (("-e", "--editable"), "FOLDER", "a project to build in place"),
        (("-f", "--find-links"), "URL", "a page or folder with more packages"),
        (("-i", "--index-url"), "URL", "the package index, in place of pip's"),
        (("--extra-index-url",), "URL", "a further package index"),
        (("--trusted-host",), "HOST", "a host that needs no valid certificate"),
        (("--only-binary",), "NAMES", "take only wheels of these, or of :all:"),
        (("-C", "--config-settings"), "K=V", "a setting for the back end, such as --build-option=--cuda_ext"),
    ):
        parser.add_argument(*flags, action="append", default=[], metavar=metavar, help=about)
    parser.add_argument("--no-index", action="store_true", help="take packages only from --find-links")
    parser.add_argument("--pre", action="store_true", help="admit pre-releases")
    parser.add_argument("--require-hashes", action="store_true", help="refuse a package that has no --hash")


def _line_parser() -> argparse.ArgumentParser:
    parser = _Options(add_help=False)
    add_arguments(parser)
    for flags in (("--hash",), ("--no-binary",), ("--global-option", "--install-option"), ("--use-feature",)):
        parser.add_argument(*flags, action="append", default=[])
    parser.add_argument("--prefer-binary", "--no-build-isolation", action="store_true")
    return parser


def respell(words: Iterable[str]) -> list[str]:
    """Join a setting to its flag. It may look like an option, which argparse takes only after `=`."""
    rest, flags = iter(words), {"-C": "--config-settings"}
    flags |= {flag: flag for flag in ("--config-settings", "--global-option", "--install-option")}
    return [f"{flags[word]}={next(rest, '')}" if word in flags else word for word in rest]


def config_settings(given: Iterable[str]) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {}
    for number, setting in enumerate(given, 1):
        name, equals, value = setting.partition("=")
        if not (name and equals):
            raise BadInput(
                f"--config-settings number {number} is not of the form NAME=VALUE",
                "write --config-settings --build-option=--cuda_ext",
            )
        found[name] = (*found.get(name, ()), value)
    return found


@dataclass(frozen=True)
class Reader:
    """Adds what files and options ask for to one request."""

    request: Request
    python: str
    base: Path  # where a requirement's relative path starts
    within: tuple[str, ...] = ()  # the URLs of the files that are being read, the innermost last
    are_constraints: bool = False

    def read(self, name: str, *, are_constraints: bool = False) -> None:
        """Read a file, which is named relative to the one that includes it."""
        url = self._beside(name)
        if url in self.within:
            raise BadInput(f"{name} includes itself", "take that -r or -c line out")
        inner = replace(self, within=(*self.within, url), are_constraints=are_constraints)
        if not url.startswith("file:"):
            fetch.require_reachable(url)
        content = read_limited(wanted.path_of(url)) if url.startswith("file:") else download.read(url)
        text = content.decode(json.detect_encoding(content), errors="replace")
        if url.lower().endswith((".yml", ".yaml")):
            # conda runs pip in that file's folder.
            replace(inner, base=wanted.path_of(url).parent)._environment(text, name)
        else:
            for number, line in _logical_lines(text):
                inner._line(line, f"{name}:{number}")

    def take_options(self, given: argparse.Namespace, place: str = "") -> None:
        request = self.request
        for name in given.requirement:
            self.read(name)
        for name in given.constraint:
            self.read(name, are_constraints=True)
        for text in given.editable:
            self.add(text, place, editable=True)
        request.index_url = [request.index_url, *given.index_url][-1]
        request.extra_index_urls += given.extra_index_url
        request.find_links += map(self._page, given.find_links)
        request.trusted_hosts += given.trusted_host
        request.no_index |= given.no_index
        request.prereleases |= given.pre
        request.require_hashes |= given.require_hashes
        _choose_format(given.only_binary, request.only_binary, request.no_binary)

    def add(self, text: str, place: str = "", *, editable: bool = False) -> Wanted | None:
        by: wanted.Asker = "file" if self.within else "command"
        found = wanted.parse(text, self.python, self.base, by=by, place=place, editable=editable)
        if found and found.path and not found.path.exists() and self.within:
            # pip starts at the working folder, which a README takes to be the file's own.
            beside = wanted.path_of(self.within[-1]).parent
            other = wanted.parse(text, self.python, beside, by=by, place=place, editable=editable)
            found = other if other and other.path and other.path.exists() else found
        if (
            found
            and found.name
            and found.path
            and _BUILT_BY_CONDA.search(found.url)
            and not found.path.exists()
        ):
            report.info_once(
                f"{place.partition(':')[0]} has paths where conda built packages, so wheels are taken"
            )
            found = replace(found, url="")
            self.request.only_binary.add(found.name)
        if found:
            self._listed.append(found)
        return found

    @property
    def _listed(self) -> list[Wanted]:
        return self.request.constraints if self.are_constraints else self.request.wanted

    def _line(self, line: str, place: str) -> None:
        line = _VARIABLE.sub(lambda found: settings.get(found[1]) or found[0], line)
        text, options = [*re.split(r"(?:^|\s+)(?=-)", line, maxsplit=1), ""][:2]
        try:
            if editable := re.match(r"(?:-e|--editable)[\s=]*(.+?)(\s+--.*)?$", line):
                text, options = editable[1].strip("\"'"), editable[2] or ""
            words = shlex.split(options.replace("\\", "/"))
            given = _line_parser().parse_args(respell(words))
        except ValueError as error:
            raise BadInput(f"{place}: {error}", "correct that line, which pip would refuse too") from error
        self.take_options(given, place)
        _choose_format(given.no_binary, self.request.no_binary, self.request.only_binary)
        self.request.require_hashes |= bool(given.hash)
        if text and (found := self.add(text, place, editable=bool(editable))):
            for_setup_py = (f"--build-option={option}" for option in given.global_option)
            chosen = config_settings([*given.config_settings, *for_setup_py])
            self._listed[-1] = replace(found, hashes=tuple(given.hash), config_settings=chosen)

    def _environment(self, text: str, name: str) -> None:
        try:
            entries = list(yaml.safe_load(text)["dependencies"] or ())
            lines = [
                str(line) for entry in entries if isinstance(entry, dict) for line in entry.get("pip") or ()
            ]
        except (yaml.YAMLError, LookupError, TypeError) as error:
            mark = getattr(error, "problem_mark", None)
            raise BadInput(
                f"{name}{f':{mark.line + 1}' if mark else ''} is not an environment of conda",
                "it must be YAML, with a list under `dependencies:`",
            ) from error
        for line in lines:
            self._line(line.strip(), name)
        for found in filter(None, (_CONDA_ENTRY.match(one) for one in entries if isinstance(one, str))):
            versions = SpecifierSet()
            with suppress(InvalidSpecifier):
                versions &= f"=={found[3]}.*" if found[2] in (None, "=") else f"{found[2]}{found[3]}"
            self.request.from_conda.append(Wanted(found[1].lower(), versions, by="file", place=name))

    def _beside(self, name: str) -> str:
        if "://" in name:
            return name
        if self.within and not self.within[-1].startswith("file:"):
            return urljoin(self.within[-1], name)
        folder = wanted.path_of(self.within[-1]).parent if self.within else self.base
        return (folder / settings.user_path(name)).absolute().as_uri()

    def _page(self, name: str) -> str:
        beside = self._beside(name)
        is_missing = beside.startswith("file:") and not wanted.path_of(beside).exists()
        return replace(self, within=())._beside(name) if is_missing else beside


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Join continued lines, and drop comments. A comment line continues nothing."""
    start, joined = 0, ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        start, is_comment = start or number, bool(_COMMENT.match(line))
        if line.rstrip().endswith("\\") and not is_comment:
            joined += line.rstrip().removesuffix("\\")
            continue
        if whole := _COMMENT.sub("", joined if is_comment else joined + line).strip():
            yield start, whole
        start, joined = 0, ""


def _choose_format(given: Iterable[str], chosen: set[str], other: set[str]) -> None:
    for name in filter(None, (name.strip() for names in given for name in names.split(","))):
        if name in (":all:", ":none:"):
            chosen.clear()
        if name == ":all:":
            other.clear()
        if name != ":none:":
            chosen.add(name if name == ":all:" else canonicalize_name(name))
            other.discard(canonicalize_name(name))
