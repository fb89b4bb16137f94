"""Stamp a conda package, and take out of it every trace of the machine and the hour of its build."""

import csv
import io
import json
import os
import re
from pathlib import Path
from typing import Any

from torchkiln import process, settings
from torchkiln.archives.writer import write_conda
from torchkiln.build.stamp import guard, libraries, metadata
from torchkiln.errors import Failed
from torchkiln.model.codec import to_json
from torchkiln.model.records import BuildRecord
from torchkiln.store import atomic, hashing

_COMPRESSION = 16
_OF_THE_MACHINE = ("channels", "env_vars", "root_pkgs")
_COMPILE = (
    "import compileall, sys; from py_compile import PycInvalidationMode as Mode; "
    "compileall.compile_dir(sys.argv[1], quiet=2, invalidation_mode=Mode.CHECKED_HASH)"
)


def pack(
    tree: Path, record: BuildRecord, folder: Path, *, host: Path, work: Path, index_url: str | None
) -> Path:
    """Finish the unpacked and repaired `tree`, which was built in `work` with the environment `host`."""
    site_packages, info = tree / f"lib/python{record.cell.python}/site-packages", tree / "info"
    distributions = sorted(site_packages.glob("*.dist-info"))
    if not distributions:
        raise Failed(
            f"the package has no *.dist-info in {site_packages.relative_to(tree)}",
            "install the project with `$PYTHON -m pip install` in meta.yaml's script",
        )
    for stale in [*tree.rglob("__pycache__/*.pyc"), *site_packages.glob("*.dist-info/direct_url.json")]:
        stale.unlink()
    guard.add(site_packages, libraries.find(tree), record, index_url)
    # Checked by hash, since conda keeps no file's time. The paths are relative, and Python corrects them.
    process.run(
        [host / "bin/python", "-SB", "-c", _COMPILE, site_packages.relative_to(tree)],
        cwd=tree,
        env={"PYTHONHASHSEED": "0", "LANG": "C.UTF-8"},
    )
    placeholders = _replace_prefix(tree, work)
    for distribution in distributions:
        atomic.write_json(distribution / BuildRecord.FILE, to_json(record))
        _rewrite_record(distribution)
    atomic.write_json(info / BuildRecord.FILE, to_json(record))
    index = _edit_json(info / "index.json", ("timestamp",))
    _edit_json(info / "about.json", _OF_THE_MACHINE)
    _scrub_recipe(info, work)
    _list_files(tree, placeholders)
    name = f"{index['name']}-{index['version']}-{index['build']}.conda"
    return write_conda(tree, folder / name, level=_COMPRESSION)


def _payload(tree: Path) -> list[Path]:
    found = (path for path in tree.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(path for path in found if not path.is_relative_to(tree / "info"))


def _replace_prefix(tree: Path, work: Path) -> dict[Path, tuple[str, str]]:
    """conda replaces a placeholder on install. Any will do that is as long as the one in the binaries."""
    found = {}
    for entry in json.loads((tree / "info/paths.json").read_bytes())["paths"]:
        path, placeholder = tree / entry["_path"], entry.get("prefix_placeholder")
        content = path.read_bytes() if placeholder and path.is_file() and path.suffix != ".pyc" else b""
        if content and (old := os.fsencode(placeholder)) in content:
            if Path(placeholder).is_relative_to(work):
                placeholder = ("/opt/conda" + "_placeholder" * len(old))[: len(old)]
                path.write_bytes(content.replace(old, placeholder.encode()))
            found[path] = (placeholder, entry["file_mode"])
    return found


def _rewrite_record(distribution: Path) -> None:
    listing = distribution / "RECORD"
    if listing.is_file():
        names = {row[0] for row in csv.reader(io.StringIO(listing.read_text(encoding="utf-8"))) if row}
        names.add(f"{distribution.name}/{BuildRecord.FILE}")
        metadata.write_record(
            listing, sorted(name for name in names if (distribution.parent / name).is_file())
        )


def _edit_json(path: Path, dropped: tuple[str, ...]) -> dict[str, Any]:
    kept = {key: value for key, value in json.loads(path.read_bytes()).items() if key not in dropped}
    atomic.write_json(path, dict(sorted(kept.items())))
    return kept


def _scrub_recipe(info: Path, work: Path) -> None:
    (info / "git").unlink(missing_ok=True)
    rendered = info / "recipe/meta.yaml"
    if rendered.is_file():
        # The opening comment says where and when it was rendered.
        atomic.write(rendered, re.sub(rb"\A(?:#.*\n|\n)*", b"", rendered.read_bytes()))
    in_work, in_cache = (re.escape(os.fsencode(folder)) for folder in (work, settings.cache_dir()))
    places = {in_work + rb"[\w/]*/_h_env\w*": b"$PREFIX", in_work: b"/build", in_cache: b"/torchkiln"}
    for path in info.rglob("*"):
        if path.is_file() and not path.is_symlink():
            content = original = path.read_bytes()
            for place, neutral in places.items():
                content = re.sub(place, neutral, content)
            if content != original:
                path.write_bytes(content)


def _list_files(tree: Path, placeholders: dict[Path, tuple[str, str]]) -> None:
    """Write the three lists from which conda links a package."""
    info = tree / "info"
    before = {entry["_path"]: entry for entry in json.loads((info / "paths.json").read_bytes())["paths"]}
    entries, with_prefix = [], []
    for path in _payload(tree):
        name = path.relative_to(tree).as_posix()
        entry: dict[str, object] = {
            "_path": name,
            "path_type": "softlink" if path.is_symlink() else "hardlink",
        }
        if path.is_file():
            entry |= {"sha256": hashing.file_sha256(path), "size_in_bytes": path.stat().st_size}
        if before.get(name, {}).get("no_link"):
            entry["no_link"] = True
        if path in placeholders:
            entry["prefix_placeholder"], entry["file_mode"] = placeholders[path]
            with_prefix.append(f'"{placeholders[path][0]}" {placeholders[path][1]} "{name}"\n')
        entries.append(entry)
    atomic.write_json(info / "paths.json", {"paths": entries, "paths_version": 1})
    atomic.write(info / "files", "".join(f"{entry['_path']}\n" for entry in entries))
    (info / "has_prefix").unlink(missing_ok=True)
    if with_prefix:
        atomic.write(info / "has_prefix", "".join(with_prefix))
