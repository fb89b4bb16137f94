"""Copy the conda-forge libraries that a wheel links into it, with their licences."""

import shutil
import sys
from pathlib import Path

from torchkiln import process
from torchkiln.archives.unpack import unpack
from torchkiln.audit import names
from torchkiln.audit.environment import header
from torchkiln.build.stamp import libraries, wheel
from torchkiln.errors import Failed
from torchkiln.store import atomic, cache
from torchkiln.toolchain import tools
from torchkiln.toolchain.conda_requires import CondaPackage, CondaRequirements


def bundle(tree: Path, raw: Path, from_conda: CondaRequirements, log: Path) -> list[str]:
    """Bundle into `tree`, which is the wheel `raw` unpacked. Return what was done, for the record."""
    owners = _owners(tree, from_conda)
    bundled = {name: owner for name, owner in owners.items() if owner}
    if bundled:
        _run_auditwheel(
            tree, raw.name, from_conda.prefix / "lib", sorted(owners.keys() - bundled.keys()), log
        )
    # Headers and static libraries go into the wheel's own code.
    compiled_in = [
        package
        for package in from_conda.packages
        if package.name in from_conda.named and any(file.startswith("include/") for file in package.files)
    ]
    for package in {*bundled.values(), *compiled_in}:
        _add_licenses(next(tree.glob("*.dist-info")) / "licenses" / package.name, package)
    return [
        f"it bundles {name} from conda-forge's {package.name} {package.version} ({package.license})"
        for name, package in sorted(bundled.items())
    ]


def _owners(tree: Path, from_conda: CondaRequirements) -> dict[str, CondaPackage | None]:
    """Return each library that the wheel loads from outside, with its package if it is to be bundled."""
    owners: dict[str, CondaPackage | None] = {}
    waiting = sorted(libraries.from_outside(tree))
    for name in waiting:
        package = from_conda.owner(name)
        if names.is_system(name) or names.is_torch(name) or names.is_cuda(name) or not package:
            owners[name] = None
        elif name not in owners:
            owners[name] = None if package.is_nvidias else package
            waiting += header(from_conda.prefix / "lib" / name).needed if owners[name] else ()
    return owners


def _run_auditwheel(tree: Path, file_name: str, folder: Path, excluded: list[str], log: Path) -> None:
    with cache.workspace() as work:
        wheel_file = work / file_name
        wheel.write_wheel(tree, next(tree.glob("*.dist-info")), wheel_file)
        options = ["--no-update-tags", "--disable-isa-ext-check", "-z", "1", "--ldpaths", str(folder)]
        options += [f"--exclude={name}" for name in excluded if not names.is_system(name)]
        done = process.run(
            [sys.executable, "-P", "-m", "auditwheel", "repair", *options, "-w", work / "out", wheel_file],
            # With no package manager on PATH, it writes nothing about this host into the wheel.
            env={"PATH": str(_only_patchelf(work / "bin")), "TMPDIR": str(work), "LANG": "C.UTF-8"},
            log=log,
            check=False,
        )
        if done.status:
            raise Failed(
                f"auditwheel cannot bundle the wheel's libraries:\n{done.tail(4)}\nfull log: {log}",
                "check the packages in build.conda-requires",
            )
        cache.remove_tree(tree)
        unpack(next(work.glob("out/*.whl")), tree)


def _only_patchelf(folder: Path) -> Path:
    folder.mkdir()
    (folder / "patchelf").symlink_to(tools.patchelf())
    return folder


def _add_licenses(folder: Path, package: CondaPackage) -> None:
    if package.licenses.is_dir():
        shutil.copytree(package.licenses, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    atomic.write(
        folder / "ORIGIN.txt", f"{package.name} {package.version}, from conda-forge: {package.license}\n"
    )
