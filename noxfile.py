"""Each session calls the torchkiln command. Arguments after `--` go to it."""

import hashlib
import random
import tomllib
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "docs", "tests"]
nox.options.reuse_existing_virtualenvs = True

_ROOT = Path(__file__).parent
_PROJECT = nox.project.load_toml(_ROOT / "pyproject.toml")
_TABLE = tomllib.loads((_ROOT / "src/torchkiln/model/variants.toml").read_text(encoding="utf-8"))
# A file's tests share their builds. More workers would only wait for the compilers' job pool.
_IN_PARALLEL = ("--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile")


def _install(session: nox.Session, *groups: str) -> None:
    """Install torchkiln, unless this environment has it for today's pyproject.toml."""
    wanted = hashlib.sha256((_ROOT / "pyproject.toml").read_bytes() + bytes(_ROOT)).hexdigest()
    marker = Path(session.virtualenv.bin).parent / "torchkiln-installed"
    if not marker.is_file() or marker.read_text() != wanted:
        session.install(
            "-e",
            ".[s3]" if session.name == "publish" else ".",
            *nox.project.dependency_groups(_PROJECT, *groups),
        )
        marker.write_text(wanted)


def _command_session(name: str, summary: str, *words: str) -> None:
    def run(session: nox.Session) -> None:
        _install(session)
        session.run("torchkiln", *words, *session.posargs)

    run.__doc__ = summary
    nox.session(name=name)(run)


for _variant in ("cpu", *_TABLE["cuda"]):
    _chosen = ("--variant", _variant)
    _command_session(f"build-{_variant}", f"Build, audit and index {_variant} wheels.", "build", *_chosen)
    _command_session(
        f"conda-{_variant}",
        f"The same for {_variant} conda packages.",
        "build",
        "--format",
        "conda",
        *_chosen,
    )
    _command_session(f"test-{_variant}", f"Test the installed {_variant} artifacts.", "test", *_chosen)

_command_session("index", "Write the pages of dist/.", "index")
_command_session("publish", "Copy tested artifacts to a folder, S3 or a git branch.", "publish")
_command_session("bench", "Time every variant, and fail on an outlier.", "bench")
_command_session("image", "Make a local build image for cibuildwheel.", "image")


@nox.session(name="changed-recipes")
def changed_recipes(session: nox.Session) -> None:
    """Build the recipes that differ from a commit, which is the first argument."""
    base, *options = session.posargs or ["main"]
    _install(session)
    session.chdir(session.invoked_from)
    listed = session.run(
        "git", "diff", "-z", "--name-only", f"{base}...HEAD", "--", "recipes", silent=True, external=True
    )
    folders = {Path(*Path(name).parts[:2]) for name in str(listed).split("\0") if name}
    # One that was removed has nothing to build.
    if changed := sorted(str(folder) for folder in folders if (folder / "recipe.toml").is_file()):
        session.run("torchkiln", "build", *changed, *options)


@nox.session
def tests(session: nox.Session) -> None:
    """This repository's tests, with a real build and install."""
    _install(session, "test")
    session.run("pytest", *_IN_PARALLEL, *session.posargs)


@nox.session
def quick(session: nox.Session) -> None:
    """The tests that need no toolchain. Pass --cov to see which lines they reach."""
    _install(session, "test")
    chosen = ("tests/unit", "tests/released", "-m", "not toolchain")
    session.run("pytest", "--numprocesses=auto", *chosen, *session.posargs)


@nox.session(name="tests-slow")
def tests_slow(session: nox.Session) -> None:
    """The tests that take minutes or download gigabytes."""
    _install(session, "test")
    session.run("pytest", "-m", "slow", *session.posargs)


@nox.session(name="tests-kernels")
def tests_kernels(session: nox.Session) -> None:
    """Compare real projects' kernels, symbols and initializers from a fast and a plain compile."""
    _install(session, "test")
    session.run("pytest", "-m", "kernels", *session.posargs)


@nox.session(name="tests-differential")
def tests_differential(session: nox.Session) -> None:
    """Run the two differential tests on new seeds, for half an hour each."""
    _install(session, "test")
    variables = {"TEST_MINUTES": "30", "TEST_SEED": str(random.randrange(10**9))}
    session.run("pytest", "-m", "differential", *session.posargs, env=variables)


@nox.session
def docs(session: nox.Session) -> None:
    """Write the reference, and build the manual into site/."""
    _install(session, "docs")
    session.run("python", "docs/reference/generate.py")
    session.run("mkdocs", "build", *session.posargs)


@nox.session(name="docs-publish")
def docs_publish(session: nox.Session) -> None:
    """Push site/ to the folder manual/ of gh-pages. The index on that branch stays as it is."""
    _install(session, "docs")
    session.run("ghp-import", "--prefix=manual", "--message=Update the manual", "--push", "site")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, strict mypy and the import rules."""
    _install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")
