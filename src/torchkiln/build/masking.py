"""Which parts of a build's variables are known to be safe to show. Everything else is masked."""

import os
import re
import shlex
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from torchkiln.audit import secrets
from torchkiln.build.job import Job
from torchkiln.errors import KilnError
from torchkiln.model.records import MASK, Secret
from torchkiln.store import cache

_SWITCH = r"(?i:[01]|true|false|on|off|yes|no|)"
_ARCHS = r"(?:(?:sm_)?\d\d?\.?\d[af]?(?:\+PTX|-real|-virtual)?(?:[;, ]+|$))+"
_SAFE_VALUES = {
    r"MAX_JOBS|NVCC_THREADS|CMAKE_BUILD_PARALLEL_LEVEL|SOURCE_DATE_EPOCH": r"\d+",
    r"CMAKE_BUILD_TYPE": r"(?i:debug|release|relwithdebinfo|minsizerel)",
    r"BUILD_VERSION|SETUPTOOLS_SCM_PRETEND_VERSION\w*": r"\d+(\.\d+)*((a|b|rc|\.dev|\.post)\d+)*",
    r"\w*CUDA_?ARCH(S|_LIST|ITECTURES)": _ARCHS,
}
_HOLDS_FLAGS = re.compile(r"(C|CPP|CXX|LD|CUDA|NVCC_?|NVCC_APPEND_|NVCC_PREPEND_)FLAGS|CMAKE_ARGS")
_SAFE_FLAG = re.compile(
    r"-O[0-3sgz]?|-Ofast|-g[0-3]?|-[GswD]|-pipe|-pthread|-lineinfo|--use_fast_math|--expt-[a-z-]+"
    r"|--?std=(c|gnu)(\+\+)?\d\w|-W[a-z+-]+|-Werror=[a-z+-]+|-f[a-z-]+|-fPI[CE]|-fvisibility=(hidden|default)"
    r"|-m[a-z][a-z0-9.-]{1,20}|-m(arch|tune|cpu)=[a-z0-9.+-]{2,20}|-Wl,--(no-)?(as-needed|gc-sections)"
    r"|-gencode|(-gencode=)?arch=compute_\d+[af]?,code=(sm|compute)_\d+[af]?|-arch=(native|sm_\d+[af]?)"
    r"|--threads(=\d{1,3})?|-X(compiler|linker|ptxas)|-include|-isystem"
    rf"|-[DU][A-Za-z_]\w*(={_SWITCH})?"
)
# The part of a flag that stays when its value goes.
_OPTION = re.compile(r"-D[A-Za-z_]\w*(:[A-Z]+)?=|-[ILl]|--[a-z-]+=|")
_NAMES_A_SECRET = re.compile(
    r"(?i)token|secret|passw|passphrase|credential|(?<![a-z])(key|pass|auth|pat)(?![a-z])|apikey"
)
_MAY_BE_SECRET = re.compile(r"://[^/\s]+@|\A[^\s/]\S{11,}\Z")
_HARMLESS = re.compile(r"USER|LOGNAME|HOST(NAME)?|TERM.*|LANG.*|LC_.*|.*PATH|.*_PROMPT.*|CONDA_DEFAULT_ENV")
# Below this length, a text is masked only where it stands alone.
_DISTINCTIVE = 8


def private_among(shell: Mapping[str, str]) -> dict[str, str]:
    """Pick those of a shell's variables that may be credentials. To mask all would garble the messages."""
    return {
        name: value
        for name, value in shell.items()
        if _NAMES_A_SECRET.search(name) or (_MAY_BE_SECRET.search(value) and not _HARMLESS.fullmatch(name))
    }


def secrets_among(given: Mapping[str, str]) -> list[str]:
    """Name those of a command line's variables and settings that may be credentials. A flag is none."""
    flags = (
        name
        for name, value in given.items()
        if value.startswith("-") and not _NAMES_A_SECRET.search(name + value) and "@" not in value
    )
    return sorted(private_among(given).keys() - set(flags))


def private_texts(job: Job) -> dict[bytes, str]:
    """Return the texts that may not be published, each with its variable's name.

    A recipe's values are written down for all to read, so they count only under a name such as TOKEN.
    """
    private = {
        name: value
        for name, value in job.env.items()
        if name in job.options.env or _NAMES_A_SECRET.search(name)
    }
    return {os.fsencode(text): name for text, name in Masker(private).texts.items()}


def leaked_into(tree: Path, job: Job, public: str) -> tuple[Secret, ...]:
    """Find the private values in a build's files, now, since no later command knows them.

    A value within `public`, the package's name and version, is no secret.
    """
    texts = {text: name for text, name in private_texts(job).items() if text not in public.encode()}
    found = secrets.in_folder(tree, texts) if texts else []
    # The stamp masks conda's copy of the recipe, and `publish` finds the other kinds by itself.
    return tuple(
        replace(one, path=Masker(job.env).mask(one.path))
        for one in found
        if one.kind.startswith(secrets.MASKED)
        and not one.path.startswith(("info/recipe/", "info/about.json"))
    )


def public_value(name: str, value: str) -> str:
    """Return a variable's value as an artifact may show it."""
    return " ".join(shown + MASK if hidden else shown for shown, hidden in _parts(name, value))


class Masker:
    """Takes the masked parts of some variables out of any text."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.texts: dict[str, str] = {}  # too long to occur by chance, each with its variable's name
        patterns = set()
        for name, value in variables.items():
            for shown, hidden in _parts(name, value):
                # A path is masked in an artifact, but its owner needs it in a compiler's error.
                if not hidden or shown in ("-I", "-L") or (hidden[0] == "/" and os.path.lexists(hidden)):
                    continue
                label = shown.removeprefix("-D") if _HOLDS_FLAGS.fullmatch(name) else f"{name}="
                patterns |= {f"(?<={re.escape(label)}){re.escape(hidden)}"} if label else set()
                # Shells and compilers quote a value, or split it, before they print it.
                for text in (hidden, *re.split(r"""[\s"'\\$`]+""", hidden)):
                    if len(text) >= _DISTINCTIVE:
                        self.texts[text] = name
                        patterns.add(re.escape(text))
                    elif len(text) >= 4:
                        patterns.add(rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])")
        self._pattern = re.compile("|".join(sorted(patterns, key=len, reverse=True)) or "(?!)")

    def mask(self, text: str) -> str:
        return self._pattern.sub(MASK, text)


def _parts(name: str, value: str) -> list[tuple[str, str]]:
    """Return, for each word, what is shown and what is hidden after it."""
    shapes = (_SWITCH, *(shape for names, shape in _SAFE_VALUES.items() if re.fullmatch(names, name)))
    if any(re.fullmatch(shape, value) for shape in shapes):
        return [(value, "")]
    try:
        words = shlex.split(value) if _HOLDS_FLAGS.fullmatch(name) else None
    except ValueError:
        words = None
    return [("", value)] if words is None else list(map(_flag_parts, words))


def _flag_parts(word: str) -> tuple[str, str]:
    kept = _SAFE_FLAG.fullmatch(word) or _OPTION.match(word)
    assert kept
    return kept[0], word[kept.end() :]


@contextmanager
def masked_log(job: Job) -> Iterator[Job]:
    """Yield the job with a private log, whose lines reach the real one masked. So do errors."""
    masker, finished = Masker(private_among(job.shell) | job.env), threading.Event()

    def copy(private: TextIO, public: TextIO) -> None:
        unfinished, is_last = "", False
        # A full disk stops the build too, which says so.
        with suppress(OSError):
            while not is_last:
                is_last = finished.wait(0.2)
                lines, end, unfinished = (unfinished + private.read() + ("\n" if is_last else "")).rpartition(
                    "\n"
                )
                public.write(masker.mask(lines if is_last else lines + end))
                public.flush()

    job.log.parent.mkdir(parents=True, exist_ok=True)
    with (
        cache.workspace() as folder,
        (folder / "log").open("w+", encoding="utf-8", errors="replace") as private,
        job.log.open("a", encoding="utf-8") as public,
    ):
        copier = threading.Thread(target=copy, args=(private, public), daemon=True)
        copier.start()
        try:
            yield replace(job, log=folder / "log")
        except KilnError as error:
            error.message = str(job.log).join(map(masker.mask, error.message.split(str(folder / "log"))))
            error.fix = error.fix and masker.mask(error.fix)
            raise
        finally:
            finished.set()
            copier.join()
