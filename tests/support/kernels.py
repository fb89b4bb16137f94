"""What a binary holds: its kernels' machine code, its symbols and its static initializers."""

import hashlib
import io
import re
import struct
import subprocess
import zipfile
from collections import Counter

import lz4.block
import zstandard
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile

from torchkiln.binary import fatbin
from torchkiln.binary.view import View

_FILE_LOCAL = re.compile(r"(\d\d)(_GLOBAL__N_|_INTERNAL)_[0-9a-f]{8}_")


def without_module_id(name):
    """File-local symbols are named after a hash of the source's path, and a name or a second hash."""
    while found := _FILE_LOCAL.search(name):
        name = name[: found.start()] + found[2] + name[found.start(2) + int(found[1]) :]
    return name


def libraries_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name.endswith(".so")}


def kernels_of(wheel):
    return sum(map(kernels_in, libraries_of(wheel).values()), Counter())


def kernels_in(binary):
    """A count of (arch, section, hash of its bytes), for code, constant memory and device variables."""
    found = Counter()
    for arch, cubin in _cubins(_sections(binary).get(".nv_fatbin", b"")):
        for name, content in _sections(cubin).items():
            if name.startswith(".text.") or (name in (".nv.constant3", ".nv.global.init") and content):
                found[arch, without_module_id(name), hashlib.sha256(content).hexdigest()] += 1
    return found


def symbols_in(binary):
    """Those that an object defines for others, or takes from them."""
    table = ELFFile(io.BytesIO(binary)).get_section_by_name(".symtab")
    return {
        (without_module_id(one.name), one["st_shndx"] != "SHN_UNDEF", one["st_other"]["visibility"])
        for one in table.iter_symbols()
        if one["st_info"]["bind"] != "STB_LOCAL"
    }


def exports_in(library):
    """Without the weak copies of inline functions, the standard library's tables and type information."""
    symbols = ELFFile(io.BytesIO(library)).get_section_by_name(".dynsym").iter_symbols()
    return {
        without_module_id(one.name)
        for one in symbols
        if one["st_shndx"] != "SHN_UNDEF" and not one.name.startswith("_ZZNSt")
        if one["st_info"]["bind"] != "STB_WEAK"
        or not (one["st_info"]["type"] == "STT_FUNC" or one.name.startswith(("_ZTI", "_ZTS")))
    }


def initializers_in(library):
    """For each function that the loader runs, the named functions that it calls, in their order.

    The standard library's are left out, since gcc may inline or clone them.
    """
    elf = ELFFile(io.BytesIO(library.read_bytes()))
    array = elf.get_section_by_name(".init_array")
    slots = range(array["sh_addr"], array["sh_addr"] + array["sh_size"])
    relocations = elf.get_section_by_name(".rela.dyn").iter_relocations()
    starts = [one["r_addend"] for one in relocations if one["r_offset"] in slots]
    frames = elf.get_dwarf_info().EH_CFI_entries()
    sizes = {one["initial_location"]: one["address_range"] for one in frames if isinstance(one, FDE)}
    found = []
    for start in filter(sizes.get, starts):
        span = (f"--start-address={start}", f"--stop-address={start + sizes[start]}")
        code = subprocess.run(["objdump", "-d", *span, library], capture_output=True, text=True, check=True)
        found.append(re.findall(r"<(?!_ZN?K?St|_Znw|_Zdl)(\w+)@plt>", code.stdout))
    return found


def _cubins(section):
    offset = 0
    while (offset := section.find(fatbin.MAGIC, offset)) >= 0:
        entries, offset = fatbin.entries(View(section), offset)
        for entry in entries:
            content = section[entry.offset : entry.offset + entry.stored]
            if entry.kind != "cubin":
                continue
            if content.startswith(zstandard.FRAME_HEADER):
                content = zstandard.decompress(content, entry.unpacked)
            elif entry.unpacked != entry.stored:
                content = lz4.block.decompress(content, uncompressed_size=entry.unpacked)
            yield entry.target, content


def _sections(elf):
    table, size, count, names = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ", elf, table + number * size) for number in range(count)]
    strings = elf[headers[names][1] :][: headers[names][2]]
    return {
        strings[at : strings.index(0, at)].decode(): elf[start : start + length]
        for at, start, length in headers
    }
