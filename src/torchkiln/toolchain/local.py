"""The toolchain for one of the user's environments, as `install`, `develop`, `run` and `env` choose it."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from torchkiln import report, settings
from torchkiln.errors import KilnError, Unavailable
from torchkiln.host.interpreter import Interpreter
from torchkiln.inject.config import Layout
from torchkiln.model import platforms
from torchkiln.model.torch import TorchBuild
from torchkiln.model.variant import Variant
from torchkiln.recipes.schema import UPSTREAM_ARCHS
from torchkiln.store import cache, download, hashing, mirrors
from torchkiln.toolchain import activation, advice, compilers, layers, own, selection, shell
from torchkiln.toolchain.activation import Environment, link_all
from torchkiln.toolchain.cuda import resolve
from torchkiln.toolchain.selection import Toolchain, ToolchainOptions
from torchkiln.upstream import facts

_Options = TypeVar("_Options", bound=ToolchainOptions)
_SYSTEM_ROOTS = (Path("/usr/local"), Path("/usr"))


def settle(
    interpreter: Interpreter,
    variant: Variant | None,
    options: _Options,
    *,
    accepted: Sequence[str] = ("nvcc",),
    announce: bool = True,
) -> tuple[TorchBuild, _Options]:
    """Describe the environment's torch, and decide whose compilers, of an `accepted` kind, serve it."""
    platforms.host()
    torch, origin = facts.build_in(interpreter, variant), options.origin or settings.toolchain_origin()
    if origin == "auto" and (obstacle := _why_not_fetched(torch, interpreter.python, accepted, options)):
        try:
            options = _with_host(torch, interpreter, options, f"{obstacle}, so ")
        except Unavailable as error:
            raise Unavailable(f"{obstacle}, and {error.message}", error.fix) from error
    elif origin == "host":
        options = _with_host(torch, interpreter, options, "")
    return resolve.resolved(torch, options.cuda_home, announce=announce), options


def for_commands(
    interpreter: Interpreter, variant: Variant | None, options: ToolchainOptions
) -> shell.Activated:
    """Activate a toolchain for any command, in a folder that is the same for the same toolchain.

    Build tools note a compiler's path, and compile again exactly when it changes.
    """
    torch, options = settle(interpreter, variant, options, announce=False)
    keep_archs = options.cuda_archs == UPSTREAM_ARCHS
    options = replace(options, cuda_archs=()) if keep_archs else options
    archs = selection.local_archs(torch, options)
    notes = []
    is_guess = not (options.cuda_archs or options.env or settings.get("TORCH_CUDA_ARCH_LIST"))
    if torch.cuda and not archs:
        archs, keep_archs = selection.archs_without_a_gpu(torch), True
        notes.append(selection.NO_GPU.format(archs[0]))
    toolchain = selection.choose(
        torch, interpreter.python, archs, cuda_home=options.cuda_home, provider=options.provider
    )
    notes += [f"substitution: {one}" for one in toolchain.substitutions]
    tools, cmake, told = (
        toolchain.tools,
        _cmake(interpreter, options),
        selection.gpu_to_tell_of(toolchain.archs),
    )
    torch_files = [
        torch_folder / name for name in ("version.py", "lib") if (torch_folder := _torch(interpreter))
    ]
    watched = [
        *torch_files,
        *(root / "include" for root in _SYSTEM_ROOTS),
        interpreter.include,
        activation.CODE,
    ]
    watched += [tools.gcc.programs["g++"], *([tools.device.path / "bin"] if tools.device else [])]
    system_headers = [] if options.provider.is_local else list(_system_headers(tools.gcc))

    def fill(folder: Path) -> None:
        environment = _for_any_program(toolchain, toolchain.activate(folder), interpreter, system_headers)
        cuda = environment.config.cuda._replace(keep_archs=keep_archs)
        environment.configured(cuda=cuda, gpu=told, fast=options.fast_compile, port=options.port)
        if options.port:
            # No second try can be made here. It changes nothing for a project that CMake accepts anyway.
            environment = environment.setting(activation.ADMIT_OLD_CMAKE)
        link_all(Layout(folder).tools, cmake)
        link_all(
            folder / shell.USES, [cache.sidecar(entry, "json") for entry in cache.in_use() if entry != folder]
        )
        (folder / shell.USES / "torch").symlink_to(_torch(interpreter))
        (folder / shell.VARIABLES).write_text(json.dumps(environment.variables))

    parts = [
        tools,
        toolchain.archs,
        torch,
        keep_archs,
        told,
        options.fast_compile,
        options.port,
        cmake,
        system_headers,
    ]
    parts += [settings.cache_dir(), interpreter.include.is_dir(), torch_files, shell.fingerprint(torch_files)]
    code = [hashing.tree_sha256(folder) for folder in (activation.CODE, Path(__file__).parent)]
    folder = cache.entry("activated", cache.keyed(str(torch), [repr(parts), code]), fill)
    return shell.Activated(
        folder=str(folder),
        interpreter=str(interpreter.executable),
        is_local=options.provider.is_local,
        chose_archs=is_guess,
        notes=notes,
        watched=[str(path) for path in (*watched, *interpreter.site_packages)],
    )


def _torch(interpreter: Interpreter) -> Path:
    assert interpreter.torch
    return interpreter.torch.folder


def _why_not_fetched(
    torch: TorchBuild, python: str, accepted: Sequence[str], options: ToolchainOptions
) -> str | None:
    """Tell in seconds whether the pinned compilers are in the cache or within reach."""

    def choose() -> Toolchain:
        known = resolve.resolved(torch, options.cuda_home, announce=False)
        return selection.choose(known, python, cuda_compilers=accepted, cuda_home=options.cuda_home)

    with suppress(Unavailable), settings.offline_block():
        choose().tools  # noqa: B018 (raises for what the cache lacks)
        return None
    if settings.offline():
        return "the cache lacks the compilers, and nothing may be fetched (--offline)"
    if not download.is_within_reach(f"{mirrors.conda_channel()}/noarch/repodata.json.zst"):
        return "conda-forge cannot be reached"
    try:
        choose()
    except Unavailable as error:
        return error.message
    return None


def _with_host(torch: TorchBuild, interpreter: Interpreter, options: _Options, lead: str) -> _Options:
    host = own.examine(torch, interpreter, options.cuda_home)
    toolkit = f" and the toolkit in {host.cuda_home}" if host.cuda_home else ""
    report.info_once(f"{lead}this machine's own compilers are used: {host.compiler.path}{toolkit}")
    return replace(options, provider=host, cuda_home=host.cuda_home)


def _for_any_program(
    toolchain: Toolchain, environment: Environment, interpreter: Interpreter, system_headers: list[Path]
) -> Environment:
    """Give programs what a compiler of the machine's own would have, and the hooks."""
    config, layout, site = environment.config, environment.config.layout, _torch(interpreter).parent
    flags, link_flags = list(config.flags), list(config.link_flags)
    if not (interpreter.include / "Python.h").is_file():
        headers = next(toolchain.tools.python.prefix.glob("include/python3*"))
        flags.append(f"-idirafter{headers}")
        before = environment.variables.get("CMAKE_INCLUDE_PATH", "")
        environment = environment.setting({"CMAKE_INCLUDE_PATH": f"{before}:{headers}".lstrip(":")})
    if not toolchain.provider.is_local:
        link_all(Path(config.work, "system"), system_headers)
        flags.append(f"-idirafter{config.work}/system")
        # The system's libraries may need a newer glibc than the sysroot's, and will find it when they run.
        link_flags += [compilers.system_libraries(platforms.host()), "-Wl,--allow-shlib-undefined"]
    table = advice.table(platforms.host().subdir, ".", has_recipe=False)
    layout.advice.write_text(json.dumps(table))
    # torch's copies first, since they outlast the cache.
    libraries = [*map(str, sorted(site.glob("nvidia/*/lib"))), *config.cuda.library_folders]
    return environment.setting({"PYTHONPATH": str(layout.code)}).configured(
        flags=flags,
        link_flags=link_flags,
        runtime_folder=""
        if toolchain.provider.is_local
        else f"{Path(config.programs['gcc']).parents[1]}/lib",
        # A package that compiles at import lies beside torch, and is no part of the toolchain.
        toolchain=[*({*config.toolchain} - {str(site)}), str(site / "torch"), str(site / "nvidia")],
        pool=config.pool._replace(cores=0, memory=0),
        cuda=config.cuda._replace(library_folders=libraries),
    )


def _system_headers(gcc: compilers.Gcc) -> Iterator[Path]:
    """Yield the system's headers, but none of a name that the sysroot has, lest two glibcs mix."""
    ours = {
        child.name for folder in compilers.include_folders(gcc.programs["g++"]) for child in folder.iterdir()
    }
    multiarch = f"{platforms.host().machine}-linux-gnu"
    for folder in (root / "include" / name for root in _SYSTEM_ROOTS for name in (multiarch, "")):
        yield from (child for child in sorted(folder.glob("*")) if child.name not in (*ours, "c++"))


def _cmake(interpreter: Interpreter, options: ToolchainOptions) -> list[Path]:
    """Return CMake, for a machine that has none. CMake 4 would refuse most older projects."""
    if not (
        options.provider.is_local or shutil.which("cmake") or (interpreter.prefix / "bin/cmake").exists()
    ):
        with suppress(KilnError):
            return [layers.of_wheels(["cmake<4"], interpreter.python).site_packages / "cmake/data/bin/cmake"]
    return []
