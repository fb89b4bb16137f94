"""What git knows about a checkout, and a repository that tells a build the same, less any credential."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

from torchkiln import process, report, settings
from torchkiln.recipes.load import PROJECT_FILES
from torchkiln.recipes.schema import GitHistory
from torchkiln.store import atomic

FILL_SUBMODULES = "git submodule update --init --recursive"
_SUBMODULE_PATH = re.compile(r'(?im)^[ \t]*path[ \t]*=[ \t]*(?:"(.+)"|([^#;\n]*[^#;\s]))')


def ignored(folder: Path) -> set[str]:
    """The files and whole folders that git ignores, relative to `folder`. Empty outside a checkout."""
    if not _has_repository(folder):
        return set()
    listing = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    done = _git(folder, *listing) if shutil.which("git") else process.Completed(1, "", "it is not installed")
    # git refuses to list a folder that lies below an ignored one.
    if done.status and not (shutil.which("git") and _is_ignored(folder)):
        report.warn(f"git cannot read the checkout at {folder}, so ignored files count too: {done.tail(1)}")
    names = {name.removesuffix("/") for name in _fields(done.stdout)}
    # A project that is itself ignored is no part of the repository around it.
    return set() if names.intersection((".", *PROJECT_FILES)) else names


def committed(folder: Path) -> set[str]:
    """The files that git tracks and the folders that hold them, relative to `folder`."""
    if not _has_repository(folder) or not shutil.which("git"):
        return set()
    found: set[str] = set()
    for name in _fields(_git(folder, "ls-files", "-z").stdout):
        while name and name not in found:
            found.add(name)
            name = name.rpartition("/")[0]
    return found


def history(folder: Path) -> GitHistory | None:
    """None outside a checkout, and before its first commit."""
    if not _has_repository(folder) or not shutil.which("git"):
        return None
    found = _git(folder, "rev-parse", "--show-toplevel", "--git-path", "objects", "HEAD")
    if found.status or _is_ignored(folder):
        return None
    top, objects, commit = found.stdout.splitlines()
    branch = _git(folder, "symbolic-ref", "--quiet", "HEAD").stdout.strip()
    refs = ("for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/remotes", "refs/tags")
    changes = _git(folder, "status", "--porcelain", "-z", "--untracked-files=no", "--no-renames").stdout
    return GitHistory(
        top=Path(top),
        objects=(folder / objects).resolve(),
        prefix=folder.resolve().relative_to(Path(top).resolve()).as_posix(),
        commit=commit,
        head=f"ref: {branch}" if branch else commit,
        refs=_git(folder, *refs).stdout,
        tags=tuple(_git(folder, "tag", "--points-at", "HEAD").stdout.split()),
        changed=tuple(line[3:] for line in _fields(changes)),
        remote=without_credentials(_git(folder, "config", "remote.origin.url").stdout.strip()),
    )


def empty_submodules(folder: Path) -> list[Path]:
    """Return the submodules at or below `folder` that are not checked out, nested ones too.

    They are read from .gitmodules files, since a downloaded zip has no repository to ask.
    """
    folder = folder.resolve()
    listed = (one for owner in (folder, *folder.parents) for one in _submodules(owner))
    waiting = [one for one in listed if one.is_relative_to(folder)]
    for submodule in waiting:
        waiting += [one for one in _submodules(submodule) if one not in waiting]
    return sorted({one for one in waiting if all(entry.name == ".git" for entry in one.glob("*"))})


def _submodules(owner: Path) -> list[Path]:
    with suppress(OSError, ValueError):
        text = (owner / ".gitmodules").read_text(encoding="utf-8-sig", errors="replace")
        paths = [(owner / (quoted or bare)).resolve() for quoted, bare in _SUBMODULE_PATH.findall(text)]
        # An entry often outlives its submodule, and git makes a folder for each one that is still there.
        return [path for path in paths if owner in path.parents and path.is_dir()]
    return []


def without_credentials(address: str) -> str:
    return re.sub(r"(?<=://).*@", "", address).partition("?")[0]


def recreate(past: GitHistory, top: Path) -> None:
    """Make `top` a checkout. It borrows the objects, and gets no settings, hooks or logs."""
    folder = top / ".git"
    (folder / "refs").mkdir(parents=True)
    atomic.write(folder / "objects/info/alternates", f"{past.objects}\n")
    atomic.write(folder / "HEAD", f"{past.head}\n")
    atomic.write(folder / "packed-refs", past.refs)
    atomic.write(folder / "config", _config(past))
    if (shallow := past.objects.with_name("shallow")).is_file():
        shutil.copyfile(shallow, folder / "shallow")
    entries = _fields(_git(past.top, "ls-files", "-z", "--stage").stdout)
    # The copy lacks some tracked files, which must not make it look edited.
    same = {entry.partition("\t")[2] for entry in entries}.difference(past.changed)
    for options, lines in ((["--index-info"], entries), (["--assume-unchanged", "--stdin"], same)):
        _git(top, "update-index", "-z", *options, stdin="".join(f"{line}\0" for line in lines), check=True)


def _config(past: GitHistory) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    lines = ["[status]\nshowUntrackedFiles = no"]
    if len((past.refs or past.head).split()[0]) == 64:
        lines.append("[core]\nrepositoryFormatVersion = 1\n[extensions]\nobjectFormat = sha256")
    if past.remote:
        lines.append(f'[remote "origin"]\nurl = {quoted(past.remote)}')
    # `git submodule update` would try to clone over the files that the copy already has.
    modules = _git(past.top, "config", "-z", "--file", ".gitmodules", "--get-regexp", r"\.path$").stdout
    for key, _, path in (field.partition("\n") for field in _fields(modules)):
        if any((past.top / path).glob("*")):
            name = key.removeprefix("submodule.").removesuffix(".path")
            lines.append(f"[submodule {quoted(name)}]\nupdate = none")
    return "\n".join(lines) + "\n"


def _has_repository(folder: Path) -> bool:
    return any((parent / ".git").exists() for parent in (folder, *folder.parents))


def _is_ignored(folder: Path) -> bool:
    present = [name for name in PROJECT_FILES if (folder / name).exists()]
    return not _git(folder, "check-ignore", *(present or ["."])).status


def _fields(text: str) -> list[str]:
    return text.split("\0")[:-1]


def _git(folder: Path, *arguments: str, stdin: str | None = None, check: bool = False) -> process.Completed:
    # Without optional locks, git writes nothing to the user's repository.
    variables = {**settings.git_environment(), "GIT_OPTIONAL_LOCKS": "0"}
    return process.run(
        ["git", "-c", "core.fsmonitor=false", *arguments],
        cwd=folder,
        env=variables,
        stdin=None if stdin is None else stdin.encode(),
        check=check,
    )
