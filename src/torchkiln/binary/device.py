"""Find the device code in any file by its content: fatbins, cubins and PTX text."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from torchkiln.binary import fatbin, kernel_images
from torchkiln.binary.elf import Section
from torchkiln.binary.view import Damaged, View
from torchkiln.model.gpu_support import DeviceTarget, capability
from torchkiln.model.versions import numbers

_WINDOW = 1 << 20
_PTX_MARK = b".version "
_MARKS = (fatbin.MAGIC, kernel_images.CUBIN_MAGIC, _PTX_MARK)
_FATBIN_SECTIONS = (".nv_fatbin", "__nv_relfatbin")
_COMMENTS = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|//[^\n]*+\n|/\*(?>.*?\*/))*+", re.DOTALL)
_PTX_HEAD = 16 << 10
# One sample of this size for each stride gives the estimate of what an arch adds to the download.
_SAMPLE, _STRIDE = 64 << 10, 16 << 20


@dataclass(frozen=True)
class DeviceCode:
    """All of one file's images for one arch."""

    target: DeviceTarget
    bytes: int  # as stored in the file
    images: int = 1
    compilers: tuple[str, ...] = ()  # CUDA releases
    has_code: bool = True  # False for the empty images that nvcc makes of a source with no kernel
    isa: str | None = None  # for PTX, the first CUDA release that reads all of it
    deflated: int = 0  # an estimate of `bytes` inside a zip
    zstd: bool = False  # some of it is compressed in a way that old drivers cannot read

    @property
    def arch(self) -> str:
        return str(self.target)

    @property
    def kind(self) -> str:
        return "cubin" if self.target.is_cubin else "ptx"

    def runs_on(self, gpu: str) -> bool:
        return self.target.runs_on(gpu, min(map(numbers, self.compilers), default=()))


@dataclass
class _Tally:
    size: int = 0
    count: int = 0
    compilers: set[str] = field(default_factory=set)
    has_code: bool = False
    isas: set[str] = field(default_factory=set)
    sampled: int = 0
    deflated: int = 0
    next_sample: int = 0
    zstd: bool = False


def find(view: View, sections: Sequence[Section] = ()) -> tuple[DeviceCode, ...]:
    """Raises Damaged when the file itself, or a section made for fatbins, holds a broken image."""
    scan = _Scan(view, [section for section in sections if section.name in _FATBIN_SECTIONS])
    scan.run()
    found = (
        DeviceCode(
            DeviceTarget(kind == "cubin", *capability(re.sub(r"(\d[af]?)$", r".\1", target))),
            tally.size,
            tally.count,
            tuple(sorted(tally.compilers, key=numbers)),
            tally.has_code,
            max(tally.isas, key=numbers, default=None),
            min(tally.size, tally.size * tally.deflated // max(tally.sampled, 1)),
            tally.zstd,
        )
        for (kind, target), tally in scan.tallies.items()
    )
    return tuple(sorted(found, key=lambda code: (code.kind, code.target)))


class _Scan:
    def __init__(self, view: View, fatbin_sections: list[Section]) -> None:
        self.tallies: dict[tuple[kernel_images.Kind, str], _Tally] = {}
        self._view = view
        self._fatbin_sections = fatbin_sections
        # What may be unpacked or read again, so that no content makes the work grow past the file's size.
        self._allowance = 4 * view.size + 2 * fatbin.MAX_IMAGE

    def run(self) -> None:
        if self._whole_ptx():
            return
        position = 0
        while position < self._view.size:
            if self._view.peek(position, len(fatbin.MAGIC)) == fatbin.MAGIC:
                position = self._take(fatbin.MAGIC, position)
            else:
                position = self._search(position)

    def _search(self, start: int) -> int:
        """Take each image that starts in one window, and say where to go on."""
        window = self._view.peek(start, _WINDOW + len(_PTX_MARK))
        upcoming = dict.fromkeys(_MARKS, -1)
        at = 0
        while at < _WINDOW:
            for mark, index in upcoming.items():
                if index < at:
                    index = window.find(mark, at)
                    upcoming[mark] = _WINDOW if index < 0 else index
            mark = min(upcoming, key=upcoming.__getitem__)
            if upcoming[mark] >= _WINDOW:
                return start + _WINDOW
            at = self._take(mark, start + upcoming[mark]) - start
        return start + at

    def _take(self, mark: bytes, offset: int) -> int:
        try:
            if mark == fatbin.MAGIC:
                return self._fatbin(offset)
            if mark == _PTX_MARK:
                return self._ptx_string(offset)
            if kernel_images.is_cubin(self._view.peek(offset, 20)):
                image = kernel_images.cubin(self._view, offset)
                self._add(image, offset)
                return offset + image.size
        except Damaged:
            # Anywhere else a mark may be chance, such as a constant in code that reads fatbins.
            if offset == 0 or any(0 <= offset - s.offset < s.size for s in self._fatbin_sections):
                raise
            self._allowance -= 1 << 16
            if self._allowance < 0:
                raise
        return offset + 1

    def _fatbin(self, offset: int) -> int:
        entries, end = fatbin.entries(self._view, offset)
        for entry in entries:
            if entry.kind is None:
                continue
            tally = self._count(entry.kind, entry.target, entry.offset, entry.size)
            tally.zstd |= entry.is_zstd
            if entry.isa:
                tally.isas.add(entry.isa)
                tally.compilers.add(entry.isa)
            # Opening each image would unpack gigabytes. The 1st, 2nd, 4th, 8th... show the compilers.
            if tally.has_code and (entry.isa or tally.count.bit_count() > 1):
                continue
            self._allowance -= min(entry.unpacked, fatbin.MAX_IMAGE)
            image = fatbin.open_image(self._view, entry) if self._allowance > 0 else None
            tally.has_code |= image is None or image.has_code
            if image and image.compiler and not entry.isa:
                tally.compilers.add(image.compiler)
        return end

    def _whole_ptx(self) -> bool:
        head = self._view.peek(0, _PTX_HEAD)
        comments = _COMMENTS.match(head) if b".version" in head else None
        if not comments or not kernel_images.PTX_HEADER.match(head, comments.end()):
            return False
        _, has_code = self._text_end(0)
        if image := kernel_images.ptx(head, self._view.size, has_code):
            self._add(image, 0)
        return image is not None

    def _ptx_string(self, offset: int) -> int:
        """PTX that a binary keeps as a C string. In a text file, such as a manual, it is only quoted."""
        if not kernel_images.PTX_HEADER.match(self._view.peek(offset, 256)):
            return offset + 1
        end, has_code = self._text_end(offset)
        lead = self._view.peek(max(offset - 512, 0), min(offset, 512)).rpartition(b"\0")[2]
        start = offset - len(lead) if _COMMENTS.fullmatch(lead) else offset
        image = kernel_images.ptx(self._view.peek(start, 1024), end - start, has_code)
        if image and has_code and end < self._view.size:
            self._add(image, start)
        return end

    def _text_end(self, offset: int) -> tuple[int, bool]:
        has_code, tail = False, b""
        while chunk := self._view.peek(offset, 1 << 16):
            text, ended, _ = chunk.partition(b"\0")
            has_code = has_code or kernel_images.ptx_has_code(tail + text)
            offset, tail = offset + len(text), text[-8:]
            if ended:
                break
        return offset, has_code

    def _add(self, image: kernel_images.KernelImage, offset: int) -> None:
        tally = self._count(image.kind, image.target, offset, image.size)
        tally.has_code |= image.has_code
        tally.compilers.update(filter(None, [image.compiler]))
        tally.isas.update(filter(None, [image.isa]))

    def _count(self, kind: kernel_images.Kind, target: str, offset: int, size: int) -> _Tally:
        tally = self.tallies.setdefault((kind, target), _Tally())
        before = tally.size
        tally.size += size
        tally.count += 1
        while tally.next_sample < tally.size:
            skip = tally.next_sample - before
            sample = self._view.peek(offset + skip, min(_SAMPLE, size - skip))
            tally.sampled += len(sample)
            tally.deflated += len(zlib.compress(sample, 3))
            # Close together at first, so that small files get several samples too.
            tally.next_sample += min(_STRIDE, max(_SAMPLE, tally.next_sample // 2))
        return tally
