"""Make a build image out of conda-forge's packages. That needs no root, and no image registry."""

import io
import tarfile
from pathlib import Path

from torchkiln import process, report
from torchkiln.errors import Unavailable
from torchkiln.store import cache
from torchkiln.toolchain import compilers, conda
from torchkiln.toolchain.container import engine, images, trial
from torchkiln.toolchain.container.engine import Image

# The newest that any cell has, so that one image serves them all.
GLIBC = "2.28"
_LABEL = "torchkiln.contents"
_PROGRAMS = (
    "bash",
    "coreutils",
    "diffutils",
    "findutils",
    "gawk",
    "git",
    "grep",
    "gzip",
    "patch",
    "sed",
    "tar",
)
# Manylinux wheels, torch among them, expect these of the system.
_LIBRARIES = ("libgcc_s.so.1", "libgomp.so.1", "libstdc++.so.6", "libz.so.1")
_FILES = {
    "etc/passwd": "root:x:0:0::/tmp:/bin/bash\n",
    "etc/group": "root:x:0:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}


def request(glibc: str = GLIBC) -> conda.Request:
    specs = (*_PROGRAMS, "libgomp", "libstdcxx", "libzlib", f"sysroot_linux-64={glibc}")
    return conda.Request(f"image-glibc{glibc}", specs)


def make(name: str, glibc: str = GLIBC) -> Image:
    """An image of that name that is up to date is kept. Either way, it is known to start."""
    program = images.first_engine()
    contents = cache.keyed(request(glibc).entry_name, [_LIBRARIES, _FILES])
    image = engine.find(program, name)
    if not image or image.labels.get(_LABEL) != contents:
        prefix = conda.prefix(request(glibc)).path
        with report.step(f"make {name}"), cache.workspace() as work:
            with tarfile.open(work / "image.tar", "w") as archive:
                _fill(archive, prefix)
            changes = (f"--change=LABEL {_LABEL}={contents}", "--change=ENV PATH=/usr/bin")
            done = process.run([program, "import", *changes, work / "image.tar", name], check=False)
        image = engine.find(program, name)
        if done.status or not image:
            raise Unavailable(
                f"{program} cannot store the image: {engine.complaint(done)}", f"check `{program} info`"
            )
    trial.start(image, retry=True)
    return image


def _fill(archive: tarfile.TarFile, prefix: Path) -> None:
    """The prefix becomes /usr, and its sysroot's glibc becomes the system's."""
    sysroot = prefix / compilers.TRIPLE / "sysroot"
    for folder in ("usr", "etc", "opt", "tmp"):
        _add(archive, folder, tarfile.DIRTYPE, 0o1777 if folder == "tmp" else 0o755)
    for folder in ("bin", "lib", "libexec", "share/git-core", "ssl"):
        _copy(archive, prefix / folder, f"usr/{folder}", prefix)
    _copy(archive, sysroot / "lib64", "lib64", prefix)
    _copy(archive, sysroot / "usr/lib64/locale/C.utf8", "usr/lib/locale/C.utf8", prefix)
    links = {"bin": "usr/bin", **{f"lib64/{name}": f"../usr/lib/{name}" for name in _LIBRARIES}}
    if not (prefix / "bin/sh").exists():
        links["usr/bin/sh"] = "bash"
    for name, target in links.items():
        _add(archive, name, tarfile.SYMTYPE, 0o777, link=target)
    for name, text in _FILES.items():
        _add(archive, name, tarfile.REGTYPE, 0o644, content=text.encode())


def _copy(archive: tarfile.TarFile, source: Path, name: str, prefix: Path) -> None:
    if source.is_symlink():
        _add(archive, name, tarfile.SYMTYPE, 0o777, link=str(source.readlink()))
    elif source.is_dir():
        _add(archive, name, tarfile.DIRTYPE, 0o755)
        for child in sorted(source.iterdir()):
            _copy(archive, child, f"{name}/{child.name}", prefix)
    elif source.is_file() and source.suffix != ".a":
        content = source.read_bytes()
        if b"\0" not in content:
            content = content.replace(bytes(prefix), b"/usr")
        _add(archive, name, tarfile.REGTYPE, 0o755 if source.stat().st_mode & 0o100 else 0o644, content)


def _add(
    archive: tarfile.TarFile, name: str, kind: bytes, mode: int, content: bytes = b"", link: str = ""
) -> None:
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.size, member.linkname = kind, mode, len(content), link
    archive.addfile(member, io.BytesIO(content))
