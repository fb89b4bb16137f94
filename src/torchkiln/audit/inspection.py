"""Everything that `inspect` says of a package, as the plain values of its JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from torchkiln import report
from torchkiln.audit import coverage, dependents, sizes
from torchkiln.audit.context import own_binaries, some
from torchkiln.model.codec import to_json
from torchkiln.packages.contents import Contents, File
from torchkiln.packages.installed import Distribution

Fields = dict[str, Any]


def describe(contents: Contents, neighbours: Sequence[Distribution] = ()) -> Fields:
    metadata = contents.metadata
    uses = dependents.uses(contents, neighbours) if contents.kind != "file" else {}
    own = [file for file in own_binaries(contents) if file.device_code]
    binaries = sorted(contents.binaries, key=lambda file: (-file.size, file.path))
    return {
        "file": contents.name,
        "kind": contents.kind,
        "name": metadata.name if metadata else None,
        "version": metadata.version if metadata else None,
        "size": contents.size,
        "download_size": contents.archive_size,
        "files": len(contents.files),
        "parts": dict(sizes.total_parts(contents.files).most_common()),
        "binaries": [_binary(file, uses.get(file.path)) for file in binaries],
        "runs_on": to_json(coverage.supports(own)),
        "savings": to_json(sizes.savings(contents)),
        "record": to_json(metadata.record) if metadata else None,
    }


def device_total(found: Fields) -> str:
    """Return a sentence that adds up the device code of all archs, or nothing if there is none."""
    total = sum(size for name, size in found["parts"].items() if name.startswith(sizes.DEVICE))
    return f"Device code in all: {report.size(total)}, or {_share(total, found['size'])}." if total else ""


def verdict(binary: Fields) -> str:
    """Whether a binary can be deleted, and why."""
    linked, named = (
        some([p.rpartition("/")[2] for p in binary[key]], 4) for key in ("needed_by", "named_by")
    )
    verdicts = {
        "module": "keep: Python imports it",
        "linked": f"keep: linked by {linked}",
        "named": f"probably keep: not linked, but named in {named}, so loaded at run time",
        "program": "a program: nothing links it, so only what runs it needs it",
        "unreferenced": "nothing here links or names it: test without it, then delete it",
    }
    return verdicts.get(binary["role"], "")


def consequence(saving: Fields) -> str:
    """What dropping an arch would cost."""
    lost = [*saving["lost"], *["later GPUs"] * saving["loses_future"]]
    costs = [f"no code for {', '.join(lost)}"] if lost else []
    costs += [f"{', '.join(saving['to_ptx'])} must compile PTX"] if saving["to_ptx"] else []
    return "; ".join(costs) or "no GPU is lost"


def how(support: Fields) -> str:
    if support["by"] is None:
        return "no"
    way = f"{support['by']}, compiled at first use" if support["jit"] else support["by"]
    return f"only some kernels ({way})" if support["partial"] else f"yes ({way})"


def _binary(file: File, use: dependents.Use | None) -> Fields:
    elf, parts = file.elf, sizes.parts(file)
    return {
        "path": file.path,
        "size": file.size,
        "download_size": file.packed,
        "needed": list(elf.needed) if elf else [],
        "rpath": list(elf.rpath) if elf else [],
        "soname": elf.soname if elf else None,
        "machine": elf.machine if elf else None,
        "glibc": elf.glibc if elf else None,
        "cxx11_abi": elf.cxx11_abi if elf else None,
        "host_compilers": list(elf.compilers) if elf else [],
        "cuda_compilers": coverage.compilers(file.device_code),
        "host_code_bytes": parts[sizes.HOST_CODE],
        "host_data_bytes": parts[sizes.HOST_DATA],
        "debug_bytes": parts[sizes.DEBUG],
        "device_code": [
            {"kind": c.kind, "arch": c.arch, "bytes": c.bytes, "images": c.images, "has_code": c.has_code}
            for c in file.device_code
        ],
        "role": use.role if use else None,
        "needed_by": list(use.needed_by) if use else [],
        "named_by": list(use.named_by) if use else [],
    }


def as_page(found: Fields) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(
        size=report.size,
        share=_share,
        verdict=verdict,
        consequence=consequence,
        how=how,
    )
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(found=found, device_total=device_total(found))
    # A file's name need not be valid Unicode.
    return page.encode(errors="backslashreplace").decode()


def _share(part: int, whole: int) -> str:
    """A part that is there never shows as 0%."""
    ratio = part / whole if whole else 0
    return "<1%" if 0 < ratio < 0.01 else f"{ratio:.0%}"
