"""What a project's build scripts name, as far as can be told without running them.

Nothing here decides what is compiled, so a file that it misses cannot make a build stale.
"""

import re
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

_ENTRY_POINTS = (
    *("setup.py", "pyproject.toml", "setup.cfg", "MANIFEST.in"),
    *("CMakeLists.txt", "Makefile", "meson.build"),
)
_MAX_BYTES = 1 << 20
_URL = re.compile(r"\S+://\S+")
_IMPORT = re.compile(r"^\s*(?:from ([\w.]+) import \(?([\w, \n]*)|import ([\w., ]+))", re.MULTILINE)
_BACKEND = re.compile(r"""build-backend\s*=\s*["']([\w.]+)""")
_INCLUDE = re.compile(r'#\s*include\s*[<"]([^>"\n]+)')
_VERSION_FROM_GIT = r"describe|[-_]scm\b|[-_]vcs\b|versioneer|versioningit|git[-_]versioning|dunamai|\bpbr\b"
_MAKEFILE = re.compile(r"[Mm]akefile$|\.mk$")
_VARIABLE = re.compile(r"""(?m)(?:ENV\{|\$[({]?|\bifn?def |\benv *= *["'])([A-Z_]\w*)\b(?!\{)|^(\w+) *\?=""")
_QUOTED_NAME = re.compile(r"""["']([A-Z][A-Z\d_]+)["'](?!\]? *(?:=[^=]|: *["']))""")
_C_SUFFIXES = ("c", "cc", "cpp", "cxx", "cu", "h", "hh", "hpp", "hxx", "cuh", "inc", "inl")
_TEMPLATE_SUFFIXES = ("in", "j2", "jinja", "jinja2", "template", "tpl")
_PYTHON_SUFFIXES = ("py", "pyi", "pyx", "pxd")
_ALWAYS_READ = re.compile(r"PKG-INFO|(LICEN[CS]E|COPYING).*|_*(?i:version)_*(\.py|\.txt)?")
_NOT_THE_PRODUCT = re.compile(r"(tests?|docs?|examples?|benchmarks?)/")


class BuildScripts:
    """The files that a back end starts from, and the project's modules and scripts that they use.

    `names` are those of all the source's files, relative to `root`.
    """

    def __init__(self, root: Path, names: Collection[str], subdirectory: str) -> None:
        self._root = root
        self._project = "" if subdirectory == "." else f"{subdirectory}/"
        self._names = names
        self._by_base: dict[str, list[str]] = {}
        for name in names:
            self._by_base.setdefault(name.rpartition("/")[2], []).append(name)
        self._texts: dict[str, str] = {}
        waiting = [self._project + base for base in _ENTRY_POINTS if self._project + base in names]
        while waiting:
            if (name := waiting.pop()) not in self._texts:
                self._texts[name] = _URL.sub("", self._read(name))
                waiting += self._scripts_used_by(name)
        self._text = "\n".join(self._texts.values())

    @property
    def use_git(self) -> bool:
        return self.take_version_from_git or bool(re.search(r"(?i)\bgit(\b|_)", self._text))

    @property
    def take_version_from_git(self) -> bool:
        return bool(re.search(_VERSION_FROM_GIT, self._text))

    @property
    def run_cmake(self) -> bool:
        code = (text for name, text in self._texts.items() if name.endswith((".py", ".sh")))
        return "CMakeLists.txt" in self._by_base and any(re.search(r"""["'\s]cmake["' ]""", t) for t in code)

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._texts)

    @property
    def variables(self) -> frozenset[str]:
        """Return the environment variables that the build scripts seem to read."""
        texts = [self._read(name) for name in self._names if name in self._texts or _MAKEFILE.search(name)]
        named = {"".join(found) for text in texts for found in _VARIABLE.findall(text)}
        # A copy of the environment can be read unseen.
        return frozenset(named.union(*(_QUOTED_NAME.findall(text) for text in texts if "environ" in text)))

    def mention(self, pattern: str | re.Pattern[str]) -> bool:
        """Tell whether a script holds the pattern outside its URLs."""
        return bool(re.search(pattern, self._text))

    def sources(self) -> set[str]:
        """Return the scripts, the files that they name, the Python packages, and what the C files include."""
        found = {*self._texts, *filter(self._is_source, self._names)}
        waiting = [name for name in found if name.rpartition(".")[2] in _C_SUFFIXES]
        seen: set[str] = set()
        while waiting:
            new = set(_INCLUDE.findall(self._read(waiting.pop()))) - seen
            seen |= new
            included = {name for path in new for name in self._ending_in(path)} - found
            found |= included
            waiting += included
        return found

    def _is_source(self, name: str) -> bool:
        inner = name.removeprefix(self._project)
        *folders, base = name.split("/")
        stem, _, suffix = base.rpartition(".")
        if _NOT_THE_PRODUCT.match(inner):
            return False
        if name in self._named or _ALWAYS_READ.fullmatch(base):
            return True
        if suffix in _PYTHON_SUFFIXES:
            inits = ("/".join([*folders[: depth + 1], "__init__.py"]) for depth in range(len(folders)))
            is_listed = stem in self._words and not self._words.isdisjoint(("py_modules", "py-modules"))
            return is_listed or any(init in self._names for init in inits)
        return suffix in self._globbed and not self._words.isdisjoint(folders)

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"[\w-]+", self._text))

    @cached_property
    def _named(self) -> set[str]:
        # A bare word in a comment or a key, such as "test", names no file.
        paths = re.findall(r"""[\w./+-]+\.\w+|(?<=["'])[\w./+-]+(?=["'])""", self._text)
        return {name for path in set(paths) for name in self._ending_in(path)}

    @cached_property
    def _globbed(self) -> set[str]:
        return set(filter(self._look_for, (*_C_SUFFIXES, *_TEMPLATE_SUFFIXES)))

    def _look_for(self, suffix: str) -> bool:
        return bool(re.search(rf"""[*}}"']\.{re.escape(suffix)}\b|%s\.{re.escape(suffix)}\b""", self._text))

    def _scripts_used_by(self, name: str) -> Iterator[str]:
        text = self._texts[name]
        if "cmake" in text.lower():
            yield from self._by_base.get("CMakeLists.txt", ())
        for path in set(re.findall(r"[\w./-]+\.(?:py|sh|cmake)\b", text)):
            if path.rpartition("/")[2] != "__init__.py":
                yield from (n for n in self._ending_in(path) if not _NOT_THE_PRODUCT.search(n))
        modules = _BACKEND.findall(text) if "backend-path" in text else []
        for package, members, plain in _IMPORT.findall(text):
            modules += [package, *(f"{package}.{member}" for member in re.findall(r"\w+", members))]
            modules += re.findall(r"[\w.]+", plain)
        for module in filter(None, {module.strip(".").replace(".", "/") for module in modules}):
            for found in (*self._ending_in(f"{module}.py"), *self._ending_in(f"{module}/__init__.py")):
                if not _NOT_THE_PRODUCT.search(found):
                    yield found

    def _ending_in(self, path: str) -> list[str]:
        ending = "/" + re.sub(r"^(\.{0,2}/)+", "", path)
        return [
            name for name in self._by_base.get(path.rpartition("/")[2], ()) if f"/{name}".endswith(ending)
        ]

    def _read(self, name: str) -> str:
        try:
            with (self._root / name).open("rb") as file:
                return file.read(_MAX_BYTES).decode(errors="replace")
        except OSError:  # a link to a folder or to nothing
            return ""
