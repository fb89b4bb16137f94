"""`torchkiln inspect`: what a wheel, conda package, library or installed package holds."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln import report
from torchkiln.audit import inspection, names, sizes
from torchkiln.audit.inspection import Fields
from torchkiln.errors import BadInput
from torchkiln.host import interpreter
from torchkiln.model.codec import to_json
from torchkiln.packages import contents, installed
from torchkiln.store import atomic

_STDOUT = "-"
_SHOWN = 12
_FILE_ENDINGS = (".whl", ".conda", ".bz2", ".so", ".cubin", ".fatbin", ".ptx")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="a wheel, conda package, library or folder, or an installed package's name",
    )
    parser.add_argument("--compare", metavar="OTHER", help="explain how FILE's size differs from OTHER's")
    parser.add_argument(
        "--interpreter", metavar="EXE", help="the Python in which to look up a package's name"
    )
    parser.add_argument("--all", action="store_true", help=f"list every row, not the largest {_SHOWN}")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--html", nargs="?", const=_STDOUT, metavar="PAGE", help="draw it, to that file or to stdout"
    )


def run(args: argparse.Namespace) -> int:
    _check_page(args)
    source = _locate(args.file, args.interpreter)
    other = None if args.compare is None else _locate(args.compare, args.interpreter)
    found = _read(source[0], mentions=True)
    fields = inspection.describe(found, source[1])
    if other:
        fields["compare"] = to_json(sizes.compare(found, _read(other[0], mentions=False)))
    if args.html is not None:
        if args.html == _STDOUT:
            report.result(inspection.as_page(fields))
            return 0
        atomic.write(Path(args.html), inspection.as_page(fields))
        report.info(f"wrote {args.html}")
    limit = None if args.all else _SHOWN
    if args.json:
        report.result_json(fields)
    elif other:
        _show_comparison(fields, limit)
    else:
        _show(fields, limit)
    return 0


def _check_page(args: argparse.Namespace) -> None:
    if args.html == _STDOUT and args.json:
        raise BadInput("--json and --html both want stdout", "give --html the name of a file")
    if args.html not in (None, _STDOUT):
        page = Path(args.html)
        if page.is_dir() or page.name.endswith(_FILE_ENDINGS) or args.html in (args.file, args.compare):
            raise BadInput(f"--html would write over {page}", "give it a name such as sizes.html")


def _locate(word: str, exe: str | None) -> tuple[Path | installed.Distribution, list[installed.Distribution]]:
    """A path, or an installed package with the others beside it."""
    path = Path(word)
    could_be_name = re.fullmatch(r"[A-Za-z0-9][\w.-]*", word) and not word.endswith(_FILE_ENDINGS)
    if word and path.exists() and not (exe and could_be_name and path.is_dir()):
        return path, []
    if not could_be_name:
        raise BadInput(f"there is no file {word!r}")
    python = interpreter.chosen(exe)
    everything = installed.distributions(python.site_packages)
    for distribution in everything:
        if distribution.name == canonicalize_name(word):
            return distribution, [other for other in everything if other is not distribution]
    raise BadInput(f"{word} is neither a file nor a package installed for {python.executable}")


def _read(source: Path | installed.Distribution, *, mentions: bool) -> contents.Contents:
    return (
        contents.read(source, mentions=mentions)
        if isinstance(source, Path)
        else source.read(mentions=mentions)
    )


def _headline(fields: Fields) -> None:
    download = f"; {report.size(fields['download_size'])} to download" if fields["download_size"] else ""
    count = f" in {fields['files']:,} files" if fields["files"] != 1 else ""
    report.result(f"{fields['file']}: {report.size(fields['size'])}{count}{download}")


def _show(fields: Fields, limit: int | None) -> None:
    _headline(fields)
    parts = [
        (name, report.size(size), f"{size / fields['size']:.0%}") for name, size in fields["parts"].items()
    ]
    _table(("content", "size", "share"), parts)
    if total := inspection.device_total(fields):
        report.result(total)
    binaries = fields["binaries"]
    for binary in binaries[:limit]:
        _show_binary(binary)
    if rest := binaries[len(binaries[:limit]) :]:
        size = report.size(sum(binary["size"] for binary in rest))
        report.result(f"\n{len(rest)} smaller binaries, {size} together (--all lists them)")
    if not fields["runs_on"]:
        report.result("\nIt holds no CUDA kernels of its own." if binaries else "\nIt holds no binaries.")
        return
    _table(
        ("arch", "such as", "runs", "oldest driver"),
        [(s["arch"], s["gpus"], inspection.how(s), s["driver"] or "") for s in fields["runs_on"]],
    )
    _table(
        ("dropping", "saves", "of the download", "cost"),
        [
            (
                saving["arch"],
                report.size(saving["bytes"]),
                "" if saving["download_bytes"] is None else f"about {report.size(saving['download_bytes'])}",
                inspection.consequence(saving),
            )
            for saving in fields["savings"]
        ],
    )


def _show_binary(binary: Fields) -> None:
    host = {"code": "host_code_bytes", "data": "host_data_bytes", "debug info and symbols": "debug_bytes"}
    abi = {True: "new C++ ABI", False: "old C++ ABI", None: ""}[binary["cxx11_abi"]]
    cuda = [f"CUDA {', '.join(binary['cuda_compilers'])}"] if binary["cuda_compilers"] else []
    lines = {
        "host": [f"{name} {report.size(binary[key])}" for name, key in host.items() if binary[key]],
        "device": [
            f"{code['arch']} {report.size(code['bytes'])}" + ("" if code["has_code"] else " (no kernel)")
            for code in binary["device_code"]
        ],
        "built by": cuda + binary["host_compilers"],
        "needs": [name for name in binary["needed"] if not names.is_system(name) or names.is_openmp(name)],
        "system": [f"glibc {binary['glibc']}" if binary["glibc"] else "", abi],
        "rpath": binary["rpath"],
        "delete?": [inspection.verdict(binary)],
    }
    report.result(f"\n{binary['path']}  {report.size(binary['size'])}")
    for title, words in lines.items():
        if any(words):
            report.result(f"  {title:<9} {', '.join(filter(None, words))}")


def _show_comparison(fields: Fields, limit: int | None) -> None:
    _headline(fields)
    comparison = fields["compare"]
    download = comparison["download_bytes"]
    report.result(
        f"against {comparison['other']}: {_signed(comparison['bytes'])} installed"
        + ("" if download is None else f", {_signed(download)} to download")
    )
    for title, changes in (("content", comparison["causes"]), ("file", comparison["files"])):
        rows = [
            (
                _signed(c["bytes"]),
                c["cause"],
                report.size(c["size"]),
                report.size(c["other_size"]),
                c["mostly"],
            )
            for c in changes[:limit]
        ]
        if rest := changes[len(rows) :]:
            rows.append((_signed(sum(change["bytes"] for change in rest)), f"{len(rest):,} more", "", "", ""))
        _table(("change", title, "here", "there", "mostly"), rows)
    for key, whose in (("added_requirements", fields["file"]), ("dropped_requirements", comparison["other"])):
        if comparison[key]:
            report.result(f"\nOnly {whose} requires: {', '.join(comparison[key])}")


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        report.result()
        report.table(header, rows)


def _signed(count: int) -> str:
    return "+" * (count > 0) + report.size(count)
