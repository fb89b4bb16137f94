"""NVIDIA's container of device images, as CUDA 10.2 to 13 write it."""

import struct
from dataclasses import dataclass

import lz4.block
import zstandard

from torchkiln.binary import kernel_images
from torchkiln.binary.view import Damaged, View

MAGIC = b"\x50\xed\x55\xba\x01\x00\x10\x00"
_HEADER = struct.Struct("<8xQ")
_ENTRY = struct.Struct("<H2xIQI4xHHI8xQ8xQ")
_KINDS: dict[int, kernel_images.Kind] = {1: "ptx", 2: "cubin"}
_LZ4, _ZSTD = 0x2000, 0x8000
_ARCH_SPECIFIC, _FAMILY_SPECIFIC = 0x100000, 0x200000
MAX_IMAGE = 48 << 20


@dataclass(frozen=True, slots=True)
class FatbinEntry:
    kind: kernel_images.Kind | None  # None for what only a linker reads, such as LTO IR
    target: str
    isa: str | None
    size: int  # in the file, with its header
    offset: int  # of the payload
    stored: int  # the payload, less its padding
    unpacked: int
    flags: int

    @property
    def is_zstd(self) -> bool:
        return bool(self.flags & _ZSTD)


def entries(view: View, offset: int) -> tuple[list[FatbinEntry], int]:
    """The entries of the fatbin at `offset`, and where it ends."""
    (size,) = view.unpack(_HEADER, offset, "a fatbin's header")
    offset += _HEADER.size
    view.require(offset, size, "a fatbin")
    end, found = offset + size, []
    while offset < end:
        number, header, padded, stored, minor, major, arch, flags, unpacked = view.unpack(
            _ENTRY, offset, "a fatbin entry"
        )
        kind = _KINDS.get(number)
        if header < _ENTRY.size or offset + header + padded > end or (kind and not 10 <= arch < 1000):
            raise Damaged("a fatbin entry has a wrong size or arch")
        suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
        compressed = flags & (_LZ4 | _ZSTD)
        found.append(
            FatbinEntry(
                kind=kind,
                target=f"{arch}{suffix}",
                isa=kernel_images.cuda_of_isa(major, minor) if kind == "ptx" else None,
                size=header + padded,
                offset=offset + header,
                stored=min(stored, padded) if compressed else padded,
                unpacked=unpacked if compressed else padded,
                flags=flags,
            )
        )
        offset += header + padded
    return found, end


def open_image(view: View, entry: FatbinEntry) -> kernel_images.KernelImage | None:
    """Look inside an entry. None when it is too large, or in a form that only NVIDIA's libraries read."""
    if not 0 < entry.unpacked <= MAX_IMAGE or entry.stored > MAX_IMAGE:
        return None
    content = view.peek(entry.offset, entry.stored)
    try:
        if entry.flags & _LZ4:
            content = lz4.block.decompress(content, uncompressed_size=entry.unpacked)
        elif entry.is_zstd:
            content = zstandard.ZstdDecompressor().stream_reader(content).read(entry.unpacked)
        if entry.kind == "ptx":
            return kernel_images.ptx(content[:8192], len(content), kernel_images.ptx_has_code(content))
        return kernel_images.cubin(View(content), 0) if kernel_images.is_cubin(content) else None
    except (Damaged, lz4.block.LZ4BlockError, zstandard.ZstdError):
        return None
