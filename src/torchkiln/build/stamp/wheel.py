"""Stamp a wheel, and pack it so that the same files always give the same bytes."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from torchkiln.archives.unpack import unpack
from torchkiln.archives.writer import write_zip
from torchkiln.audit.names import oldest_policy
from torchkiln.binary.elf import Elf
from torchkiln.build.stamp import guard, libraries, metadata
from torchkiln.errors import Failed
from torchkiln.model.cell import Cell
from torchkiln.model.codec import to_json
from torchkiln.model.records import BuildRecord
from torchkiln.store import atomic, cache

_PYTHON_SYMBOL = re.compile(r"_?Py[A-Z_]")


def pack(
    tree: Path,
    raw: Path,
    record: BuildRecord,
    cell: Cell,
    folder: Path,
    *,
    index_url: str | None,
    python_abi: bool,
    is_local: bool = False,
) -> Path:
    """Label the unpacked and repaired `tree` of the wheel `raw`, and write the new wheel into `folder`."""
    version = f"{record.version}+{record.local_version}"
    stem = f"{re.sub(r'[-_.]+', '_', record.name).lower()}-{version}"
    flatten_data(tree)
    info = _rename_folders(tree, stem)
    found = libraries.find(tree)
    core = metadata.Headers((info / "METADATA").read_text(encoding="utf-8"))
    if core.all("Name") == ["UNKNOWN"]:
        core.set("Name", [record.name])
    # What a user installs with no compiled code in it serves their next torch too.
    is_tied_to_torch = bool(found) or not is_local
    if is_tied_to_torch:
        guard.add(tree, found, record, index_url, is_local=is_local)
    metadata.label(core, version, cell, pin_torch=is_tied_to_torch)
    atomic.write(info / "METADATA", str(core))

    platform = cell.platform.wheel_tag(oldest_policy(found.values()))
    tag = f"{_python_tag(raw, record, found.values(), python_abi)}-{platform}"
    build = [str(record.build_number)] if record.build_number else []
    description = metadata.Headers((info / "WHEEL").read_text(encoding="utf-8"))
    for name, values in {"Root-Is-Purelib": ["false"], "Build": build, "Tag": [tag]}.items():
        description.set(name, values)
    atomic.write(info / "WHEEL", str(description))
    atomic.write_json(info / BuildRecord.FILE, to_json(record))

    wheel = folder / ("-".join([stem, *build, tag]) + ".whl")
    write_wheel(tree, info, wheel)
    return wheel


def _python_tag(raw: Path, record: BuildRecord, found: Iterable[Elf], python_abi: bool) -> str:
    try:
        tag = max(parse_wheel_filename(raw.name)[3], key=str)
    except InvalidWheelFilename as error:
        raise Failed(f"the build made {raw.name}, which is no wheel's name") from error
    if python_abi:
        return f"{tag.interpreter}-{tag.abi}"
    if not any(_PYTHON_SYMBOL.match(symbol) for elf in found for symbol in elf.undefined):
        return "py3-none"
    if tag.abi == "abi3":
        return f"{tag.interpreter}-abi3"
    raise Failed(
        f"{record.name} calls Python's C API, so one wheel cannot serve every Python",
        "remove `python-abi = false` from its recipe",
    )


def flatten_data(tree: Path) -> None:
    """Code under `.data` installs beside the rest, and must be guarded with it."""
    for folder in [*tree.glob("*.data/purelib"), *tree.glob("*.data/platlib")]:
        shutil.copytree(folder, tree, dirs_exist_ok=True)
        shutil.rmtree(folder)


def write_wheel(tree: Path, info: Path, wheel: Path) -> None:
    for stale in info.glob("RECORD*"):
        stale.unlink()
    files = sorted((path for path in tree.rglob("*") if path.is_file()), key=lambda p: (info in p.parents, p))
    files.append(info / "RECORD")
    metadata.write_record(info / "RECORD", (path.relative_to(tree).as_posix() for path in files))
    write_zip(tree, files, wheel)


def unlabel(wheel: Path, folder: Path) -> Path:
    """Write a wheel of ours again without its local version, as PyPI takes it."""
    name, version, *tags = wheel.name.split("-")
    public = version.partition("+")[0]
    with cache.workspace() as tree:
        unpack(wheel, tree)
        info = _rename_folders(tree, f"{name}-{public}")
        core = metadata.Headers((info / "METADATA").read_text(encoding="utf-8"))
        core.set("Version", [public])
        atomic.write(info / "METADATA", str(core))
        target = folder / "-".join([name, public, *tags])
        write_wheel(tree, info, target)
    return target


def _rename_folders(tree: Path, stem: str) -> Path:
    """Name the `.dist-info` and `.data` folders after the wheel, and return the first."""
    for old in [*tree.glob("*.dist-info"), *tree.glob("*.data")]:
        old.rename(tree / f"{stem}{old.suffix}")
    return tree / f"{stem}.dist-info"
