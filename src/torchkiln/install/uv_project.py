"""Set up a uv project that has a torch extension, so that a plain `uv sync` keeps it.

uv keeps only what it has installed itself. So here uv builds, with the toolchain of `torchkiln run`.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from torchkiln import process, report, settings
from torchkiln.errors import BadInput, Failed
from torchkiln.host import interpreter
from torchkiln.host.interpreter import Interpreter
from torchkiln.install import hook, installers, keeping, origin, plan, repository, wanted
from torchkiln.install.installation import Outcome, Say
from torchkiln.install.installers import Installer
from torchkiln.install.local_build import LocalBuild
from torchkiln.install.plan import Plan, Wish
from torchkiln.install.wanted import Request, Wanted
from torchkiln.model import archs
from torchkiln.packages.installed import Distribution
from torchkiln.recipes.fields import read_toml
from torchkiln.store import atomic, cache
from torchkiln.toolchain import local, tools

_SETTING = "no-build-isolation-package"


def environment_of(folder: Path) -> Path:
    return folder / (settings.get("UV_PROJECT_ENVIRONMENT") or ".venv")


def is_meant(folder: Path, named: str | None) -> bool:
    """Tell whether the folder is a uv project, and its own environment is the one to install into."""
    if not ((folder / "uv.lock").is_file() or _settings(folder)):
        return False
    if meant := named or settings.get("VIRTUAL_ENV"):
        return interpreter.examine(meant).prefix.resolve() == environment_of(folder).resolve()
    return environment_of(folder).exists() or not interpreter.chosen(None).torch


def sources(folder: Path, python: str) -> Iterator[Wanted]:
    """Yield the project's requirements that come from a folder or from git."""
    project, listed = repository.pyproject(folder).get("project", {}), _settings(folder).get("sources", {})
    stated = [
        wanted.parse(line, python, folder, by="file", place="pyproject.toml")
        for line in project.get("dependencies", ())
    ]
    places = {canonicalize_name(name): place for name, place in listed.items()}
    for one in filter(None, stated):
        given = places.get(canonicalize_name(one.name), [])
        for place in given if isinstance(given, list) else [given]:
            url = _url(place, folder, one.name)
            if url and wanted.parse(f"x; {place.get('marker', '')}", python, folder):
                one = replace(one, url=url, editable=bool(place.get("editable") or place.get("workspace")))
        if one.url and not one.is_wheel:
            yield one


def extensions(folder: Path, wish: Wish) -> dict[str, set[str]]:
    """Return the packages that uv must build beside the project's torch, each with its build requirements."""
    found = {str(canonicalize_name(name)): set[str]() for name in _settings(folder).get(_SETTING, ())}
    with ExitStack() as stack:
        for one in sources(folder, interpreter.chosen(None).python):
            plan.require_project(one)
            build = LocalBuild(one, origin.of_url(one), wish.choices, stack)
            if repository.use_of_torch(build.source.project, build.project_files):
                found[one.name] = build.build_requirements
    return found


def sync(
    folder: Path, built: dict[str, set[str]], wish: Wish, hook_options: Sequence[str] | None, say: Say
) -> Outcome:
    """Do what `uv sync` would, with torch first. `hook_options` of None leaves the hook out."""
    environment, names = environment_of(folder), sorted(built)
    steps = [
        "install the project's other packages with uv, if torch is not there",
        f"have uv build {', '.join(names)} beside that torch, with the toolchain of `torchkiln run`",
    ]
    steps += (
        []
        if hook_options is None
        else ["add the hook of `torchkiln env --install`, so that uv can build them again"]
    )
    say("\n  ".join([f"{environment}: this is a uv project, so torchkiln will", *steps]))
    outcome = Outcome(steps)
    if wish.dry_run:
        return outcome
    if not environment.exists():
        _uv(folder, ["venv", str(environment)])
    with installers.opened(interpreter.examine(environment), "uv") as installer, ExitStack() as stack:
        if not installer.python.torch:
            _install_the_others(folder, names, installer)
        present = installer.distributions()
        if not installer.python.torch:
            raise BadInput(
                "the project does not require torch, so `uv sync` would remove it",
                "run: uv add --frozen torch",
            )
        unfit = Plan(wish, Request(), installer, stack).misfits(names)
        unfit |= {name for name in present.keys() & names if keeping.is_for_an_unknown_torch(present[name])}
        # uv does not notice an edit to a C++ file.
        in_folders = {one.name for one in sources(folder, installer.python.python) if one.path}
        again = sorted(unfit | ({*names} - present.keys()) | (in_folders & {*names}))
        if again and (lacking := {"setuptools", "wheel"}.union(*built.values()) - {*present, *names}):
            _uv(folder, ["pip", "install", "--python", str(environment), *sorted(lacking)])
        variables, beside = _toolchain(installer, wish), [f"--{_SETTING}={name}" for name in names]
        if hook_options is not None:
            hook.install(installer.python, hook_options)
        # uv's cache does not tell one torch's build from another's.
        if again:
            _uv(folder, ["cache", "clean", "--force", *again])
        if not settings.get("UV_FROZEN"):
            _uv(folder, ["lock", *beside], variables)
        _require_its_torch(folder, installer, names)
        with report.step(f"uv sync, which builds {', '.join(again) or 'what has changed'}"):
            arguments = ["sync", "--inexact", *beside, *(f"--reinstall-package={name}" for name in again)]
            _uv(folder, arguments, variables)
        for name, one in installer.distributions().items():
            if name in names:
                outcome.installed[name] = one.version
                say(f"installed {name} {one.version}")
    if unlisted := sorted({*names} - set(map(canonicalize_name, _settings(folder).get(_SETTING, ())))):
        report.warn(
            f"so that uv can always build {', '.join(unlisted)} again, add this under [tool.uv] in "
            f"pyproject.toml:\n  {_SETTING} = {json.dumps(names)}"
        )
    return outcome


def is_managed(installed: Distribution, python: Interpreter) -> bool:
    """Tell whether a uv project's lock has this package, so that `uv sync` would undo another's install."""
    lock = python.prefix.parent / "uv.lock"
    known = (
        origin.recorded(installed)
        if lock.is_file() and not (installed.info / origin.Origin.FILE).exists()
        else None
    )
    return bool(known and "url" not in known.source) and installed.name in _locked(lock.parent)


def rebuild(installed: Distribution, wish: Wish, installer: Installer, outcome: Outcome, say: Say) -> None:
    known, name, folder = origin.recorded(installed), installed.name, installer.python.prefix.parent
    assert known
    outcome.plan.append(report.redact(f"have uv build {name} again, from {known}"))
    say(f"torchkiln will {outcome.plan[-1]}")
    if wish.dry_run:
        return
    source = known.source
    place = source.get("path") or f"{name} @ git+{source['git']}@{source['rev']}" + (
        f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    )
    install = ["pip", "install", "--python", str(installer.python.executable)]
    if "setuptools" not in installer.distributions():
        _uv(folder, [*install, "setuptools"])
    _uv(folder, ["cache", "clean", "--force", name])
    with report.step(f"uv builds {name}"):
        arguments = [
            *install,
            "--no-deps",
            "--no-build-isolation",
            "--reinstall",
            *(["-e"] if known.editable else []),
            place,
        ]
        _uv(folder, arguments, _toolchain(installer, wish))
    outcome.installed[name] = installed.version
    say(f"installed {name} {installed.version}")


def _install_the_others(folder: Path, names: Sequence[str], installer: Installer) -> None:
    """Without a lock there can be none yet, since uv runs an extension's setup.py to make one."""
    if (folder / "uv.lock").is_file():
        arguments = [
            "sync",
            "--frozen",
            "--inexact",
            "--no-install-project",
            *(f"--no-install-package={name}" for name in names),
        ]
    else:
        atomic.write(installer.folder / "excludes.txt", "\n".join(names))
        arguments = [
            "pip",
            "install",
            "--python",
            str(installer.python.executable),
            "-r",
            "pyproject.toml",
            "--excludes",
            str(installer.folder / "excludes.txt"),
        ]
    with report.step("install the project's other packages"):
        _uv(folder, arguments)
    installer.python = interpreter.examine(installer.python.executable)


def _require_its_torch(folder: Path, installer: Installer, names: Sequence[str]) -> None:
    torch, locked = installer.find("torch"), _locked(folder).get("torch", [])
    if torch and torch.version not in locked:
        others = " ".join(f"--no-install-package {name}" for name in names)
        raise Failed(
            f"uv.lock has torch {' or '.join(locked) or 'in no version'}, and {torch.version} is installed",
            f"to keep this torch, run `uv add --frozen torch=={torch.version}`; "
            f"to take the lock's, run `uv sync {others}`; then run this again",
        )


def _toolchain(installer: Installer, wish: Wish) -> dict[str, str]:
    options = wish.choices.options
    choosing = replace(options, env=archs.only_list(options.env))
    activated = local.for_commands(installer.python, wish.choices.variant, choosing)
    for note in activated.notes:
        report.info(note)
    # uv builds in the project's folder, where setuptools would take another torch's module for up to date.
    atomic.write(forced := installer.folder / "setup.cfg", "[build]\nforce = 1\n[build_ext]\nforce = 1\n")
    return activated.variables({"DIST_EXTRA_CONFIG": str(forced), **options.env})


def _uv(folder: Path, arguments: Sequence[str], variables: dict[str, str] | None = None) -> None:
    """Run the user's own uv if there is one, so that the lock keeps its format."""
    command, log = [shutil.which("uv") or str(tools.uv()), *arguments], cache.new_log("uv")
    offline = {"UV_OFFLINE": "1"} if settings.offline() else {}
    done = process.run(
        command, cwd=folder, env=(variables or settings.environment()) | offline, log=log, check=False
    )
    if done.status:
        error = installers.failure(done, command)
        error.message += f"\nfull log: {log}"
        raise error


def _settings(folder: Path) -> dict[str, Any]:
    found = repository.pyproject(folder).get("tool", {}).get("uv", {})
    return found if isinstance(found, dict) else {}


def _locked(folder: Path) -> dict[str, list[str]]:
    versions: dict[str, list[str]] = {}
    for package in read_toml(folder / "uv.lock").get("package", ()):
        versions.setdefault(package["name"], []).append(package.get("version", ""))
    return versions


def _url(place: dict[str, Any], folder: Path, name: str) -> str:
    if "path" in place:
        return (folder / str(place["path"])).resolve().as_uri()
    if place.get("workspace"):
        members = (
            one
            for pattern in _settings(folder).get("workspace", {}).get("members", ())
            for one in folder.glob(pattern)
        )
        return next(
            (
                one.resolve().as_uri()
                for one in members
                if canonicalize_name(repository.declared(one, "name")) == name
            ),
            "",
        )
    if "git" not in place:
        return ""
    revision = place.get("rev") or place.get("tag") or place.get("branch")
    below = f"#subdirectory={place['subdirectory']}" if "subdirectory" in place else ""
    return f"git+{place['git'].removeprefix('git+')}{f'@{revision}' if revision else ''}{below}"
