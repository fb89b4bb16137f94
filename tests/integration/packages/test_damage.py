"""Damaged input gets one line and exit 2, or a result: never a traceback, a hang or a runaway allocation."""

import bz2
import random
import struct
import tarfile
import time
import tracemalloc
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from support.binaries import conda_package, wheel
from support.command import REPOSITORY
from support.wheels import check_file
from torchkiln.archives import reader
from torchkiln.archives.unpack import unpack
from torchkiln.audit import inspection
from torchkiln.binary import fatbin
from torchkiln.binary.elf import read_elf
from torchkiln.errors import BadInput
from torchkiln.model.variant import Variant
from torchkiln.packages import contents

EXTREMES = (0, 1, 0x7F, 0xFFFF, 0x2FF_FFFF, 0x7FFF_FFFF, 0xFFFF_FFFF, 2**63 - 1, 2**64 - 1)


def damaged(original, chance):
    """Cut short, or overwritten in a few places: mostly in the tables, where a wrong number does harm."""
    content = bytearray(original)
    if chance.random() < 0.1:
        return content[: chance.randrange(len(content))]
    tables = [0, 0, 600, len(content) - 2000, content.find(fatbin.MAGIC), content.rfind(b"\x7fELF")]
    for _ in range(chance.randint(1, 6)):
        start = chance.choice([*tables, chance.randrange(len(content))])
        width = chance.choice((1, 2, 4, 8))
        at = max(0, start + chance.randrange(chance.choice((100, 2000)))) // width * width
        value = chance.choice((*EXTREMES, chance.getrandbits(64), chance.randrange(len(content))))
        content[at : at + width] = value.to_bytes(8, "little")[:width]
    return content


def survives_damage(original, path, rounds):
    outcomes = set()
    tracemalloc.start()
    try:
        for seed in range(rounds):
            path.write_bytes(damaged(original, random.Random(seed)))
            started = time.process_time()
            outcome = "refused"
            with suppress(BadInput):
                inspection.describe(contents.read(path))
                if seed % 4 == 0:
                    check_file(path, variant=Variant.parse("cu130"), torch="2.11")
                outcome = "read"
            outcomes.add(outcome)
            assert time.process_time() - started < 10, f"seed {seed} hangs"
            assert tracemalloc.get_traced_memory()[1] < 150e6, f"seed {seed} allocates without bound"
    finally:
        tracemalloc.stop()
    return outcomes


@pytest.mark.parametrize("kind", ["plain", "speed", "size", "cubin", "ptx", "wheel", "conda", "tar.bz2"])
def test_damaged_copies(binaries, tmp_path, kind):
    files = {"ext/_C.so": binaries.extension(binaries.kernels("80 ptx80"))}
    if kind in ("speed", "size"):
        original = binaries.extension(
            binaries.kernels("80 ptx80", f"--compress-mode={kind}", "-Xfatbin=-compress-all")
        )
    else:
        original = {
            "plain": lambda: files["ext/_C.so"],
            "cubin": lambda: binaries.nvcc("k.cubin", "-cubin"),
            "ptx": lambda: binaries.nvcc("kernel.ptx", "-ptx", "-arch=compute_75"),
            "wheel": lambda: wheel(tmp_path, files),
            "conda": lambda: conda_package(tmp_path, files),
            "tar.bz2": lambda: conda_package(tmp_path, files, old=True),
        }[kind]()
    outcomes = survives_damage(original.read_bytes(), tmp_path / "copy", 100)
    # bzip2's checksums cover every byte.
    assert outcomes == ({"refused"} if kind == "tar.bz2" else {"read", "refused"})


@pytest.mark.slow
@pytest.mark.parametrize("cell", [("cu130", "2.11"), ("cu116", "1.12"), ("cu102", "1.12")])
def test_damaged_copies_of_diffadam(kiln, tmp_path, cell):
    recipe = REPOSITORY / "recipes/diffadam"
    words = ["--variant", cell[0], "--torch", cell[1], "--builder", "native", "--no-test"]
    assert kiln("build", recipe, *words, "--dist", tmp_path / "dist").status == 0
    (built,) = (tmp_path / "dist").rglob("*.whl")
    unpack(built, tmp_path / "tree")
    by_kind = {Path(file.path).suffix: file.path for file in contents.read(built).binaries}
    assert len(by_kind) >= 2
    for member in by_kind.values():
        assert "refused" in survives_damage((tmp_path / "tree" / member).read_bytes(), tmp_path / "copy", 150)


def bad_files(binaries, folder):
    library = binaries.extension(binaries.kernels())
    content = library.read_bytes()
    whole = wheel(folder, {"ext/_C.so": library}).read_bytes()
    broken_fatbin = bytearray(content)
    struct.pack_into("<Q", broken_fatbin, content.find(fatbin.MAGIC) + 8, 2**40)
    cases = {
        "empty.whl": b"",
        "text.whl": b"<html>404</html>",
        "cut.whl": whole[: len(whole) // 2],
        "flipped.whl": whole[:200] + bytes(50) + whole[250:],
        "cut.so": content[: len(content) // 2],
        "fatbin.so": broken_fatbin,
        "cut.cubin": binaries.nvcc("k.cubin", "-cubin").read_bytes()[:-100],
        "cut.conda": conda_package(folder, {"ext/_C.so": library}).read_bytes()[:-30],
        "cut.tar.bz2": conda_package(folder, {"ext/_C.so": library}, old=True).read_bytes()[:-300],
        "member.whl": wheel(folder, {"ext/_C.so": content[:5000]}).read_bytes(),
        "escapes.whl": wheel(folder, {"../x.py": b""}).read_bytes(),
    }
    for name, bad in cases.items():
        (folder / name).write_bytes(bad)
    with zipfile.ZipFile(folder / "plain.zip", "w") as archive:
        archive.writestr("notes.txt", "no wheel")
    return [folder / name for name in (*cases, "plain.zip", "absent.whl")]


@pytest.mark.parametrize("command", ["inspect", "audit"])
def test_bad_files_get_one_line(kiln, binaries, tmp_path, command):
    for path in bad_files(binaries, tmp_path):
        done = kiln(command, path)
        assert (done.status, done.out, len(done.err.splitlines())) == (2, "", 1), done.err
        assert path.name in done.err


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_MEMBERS"])
def test_archives_past_the_limits_get_one_line(kiln, tmp_path, monkeypatch, limit):
    files = {f"ext/{number}.py": b"#" for number in range(20)}
    monkeypatch.setattr(reader, limit, 10)
    for path in (
        wheel(tmp_path, files),
        conda_package(tmp_path, files),
        conda_package(tmp_path, files, old=True),
    ):
        done = kiln("inspect", path)
        assert (done.status, len(done.err.splitlines()), "more than" in done.err) == (2, 1, True)


def test_overlapping_names_cannot_multiply_a_string_table(binaries, tmp_path):
    source = "".join(f"int function_with_a_long_name_{number}() {{ return 0; }}\n" for number in range(600))
    library = binaries.library(source, "-O0")
    table = next(section for section in read_elf(library).sections if section.name == ".dynstr")
    content = bytearray(library.read_bytes())
    content[table.offset : table.offset + table.size - 1] = b"x" * (table.size - 1)
    (tmp_path / "long.so").write_bytes(content)
    with pytest.raises(BadInput, match="string table"):
        read_elf(tmp_path / "long.so")


def test_a_tar_that_ends_between_members_is_truncated(tmp_path):
    path = conda_package(tmp_path, {"ext/a.py": b"a"}, old=True)
    tar = bz2.decompress(path.read_bytes())
    path.write_bytes(bz2.compress(tar[:1024]))
    with pytest.raises(BadInput, match="truncated"):
        contents.read(path)


def test_a_tar_header_cannot_fill_the_memory(tmp_path):
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.XHDTYPE, 1 << 30
    path = tmp_path / "bomb.tar.bz2"
    path.write_bytes(bz2.compress(header.tobuf()) + bz2.compress(bytes(1 << 20)) * 1024)
    with pytest.raises(BadInput, match="header"):
        contents.read(path)


def test_a_zip_is_refused_by_the_count_at_its_end(tmp_path):
    end = struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, 45, 45, 0, 0, 500_001, 500_001, 0, 0)
    locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, 0, 1)
    (tmp_path / "many.whl").write_bytes(end + locator + b"PK\x05\x06" + bytes(18))
    with pytest.raises(BadInput, match="more than 500,000 members"):
        contents.read(tmp_path / "many.whl")
