"""Small real binaries for the tests of inspect, audit and doctor, and the packages that hold them."""

import hashlib
import io
import json
import shutil
import subprocess
import tarfile
import zipfile
from functools import cached_property

import zstandard

from support.cells import cuda_of, cuda_version, spec_of
from torchkiln.model import platforms
from torchkiln.model.codec import to_json
from torchkiln.model.records import BuildRecord
from torchkiln.store import cache, download, mirrors, package_pages
from torchkiln.toolchain import compilers
from torchkiln.toolchain.cuda import sources

TAG = "py3-none-manylinux_2_28_x86_64"
LABELLED = "1.0+cu130.torch2.11"
ALL_ARCHS = "75 80 86 90 100 120 ptx120"
KERNEL = 'extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }\n'
TORCH_HEADER = """
#include <string>
namespace c10 {
struct SourceLocation { const char* file; };
struct Error { Error(SourceLocation, std::string); };
void warn(const std::string&);
namespace cuda { int device_count(); }
}
namespace at { int relu(int); int added_later(int, float); namespace cuda { int blas_handle(); } }
extern "C" int aoti_torch_dtype_float32();
extern "C" int cudaGetLastError();
"""
# An empty extension module for any CPython with a GIL, named by the macro NAME.
MODULE = """
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
extern "C" void* PyModuleDef_Init(void*);
static struct { long references; void* head[4]; const char* name; void* rest[7]; } definition = {1, {}, "m"};
extern "C" void* INIT(NAME)() { return PyModuleDef_Init(&definition); }
"""
TORCH_PACKAGE = """
import ctypes, pathlib
from types import SimpleNamespace as space
from . import version
for pattern in ("libcudart*", "libtorch_python.so"):
    for path in pathlib.Path(__file__).parent.glob("lib/" + pattern):
        ctypes.CDLL(str(path))
__version__ = {version!r}
_C = space(_cuda_getArchFlags=lambda: {archs!r}, _GLIBCXX_USE_CXX11_ABI={abi})
cuda = space(is_available=lambda: True)
ops = space(load_library=lambda path: ctypes.CDLL(str(path)))
"""
REAL_WHEELS = {
    "torchopt": (
        "torchopt-0.4.2-cp39-cp39-manylinux_2_17_x86_64.manylinux2014_x86_64.whl",
        "ccac95841cc4256faf14cf5420b9a44b73f2658ef3bcf4591dc06ed01817b699",
    ),
    "torchvision-0.13": (
        "torchvision-0.13.1-cp310-cp310-manylinux1_x86_64.whl",
        "ef5fe3ec1848123cd0ec74c07658192b3147dcd38e507308c790d5943e87b88c",
    ),
    "torchvision-0.26": (
        "torchvision-0.26.0-cp312-cp312-manylinux_2_28_x86_64.whl",
        "d61a5abb6b42a0c0c311996c2ac4b83a94418a97182c83b055a2a4ae985e05aa",
    ),
    "torchaudio": (
        "torchaudio-2.11.0-cp312-cp312-manylinux_2_28_x86_64.whl",
        "6503c0bdb29daf2e6281bb70ea2dfe2c3553b782b619eb5d73bdadd8a3f7cecf",
    ),
    "xformers": (
        "xformers-0.0.35-py39-none-manylinux_2_28_x86_64.whl",
        "ccc73c7db9890224ab05f5fb60e2034f9e6c8672a10be0cf00e95cbbae3eda7c",
    ),
    "numpy": (
        "numpy-2.2.6-cp312-cp312-manylinux_2_17_x86_64.manylinux2014_x86_64.whl",
        "fd83c01228a688733f1ded5201c678f0c53ecc1006ffbc404db9f7a899ac6249",
    ),
    "numpy-2-cp310": (
        "numpy-2.2.6-cp310-cp310-manylinux_2_17_x86_64.manylinux2014_x86_64.whl",
        "fc7b73d02efb0e18c000e9ad8b83480dfcd5dfd11065997ed4c6747470ae8915",
    ),
    "cython-numpy-1": (
        "cftime-1.6.2-cp310-cp310-manylinux_2_17_x86_64.manylinux2014_x86_64.whl",
        "acb294fdb80e33545ae54b4421df35c4e578708a5ffce1c00408b2294e70ecef",
    ),
    "cython-numpy-2": (
        "cftime-1.6.4-cp310-cp310-manylinux_2_17_x86_64.manylinux2014_x86_64.whl",
        "18b132d9225b4a109929866200846c72302316db9069e2de3ec8d8ec377f567f",
    ),
    "old-pybind11": (
        "contourpy-1.0.7-cp310-cp310-manylinux_2_17_x86_64.manylinux2014_x86_64.whl",
        "87f4d8941a9564cda3f7fa6a6cd9b32ec575830780677932abdec7bcb61717b0",
    ),
    "new-pybind11": (
        "contourpy-1.2.1-cp310-cp310-manylinux_2_17_x86_64.manylinux2014_x86_64.whl",
        "39f3ecaf76cd98e802f094e0d4fbc6dc9c45a8d0c4d185f0f6c2234e14e5f75b",
    ),
    "torch-1.12": (
        "torch-1.12.1-cp310-cp310-manylinux1_x86_64.whl",
        "9c038662db894a23e49e385df13d47b2a777ffd56d9bcd5b832593fab0a7e286",
    ),
    "torch-1.13": (
        "torch-1.13.1-cp310-cp310-manylinux1_x86_64.whl",
        "fd12043868a34a8da7d490bf6db66991108b00ffbeecb034228bfcbbd4197143",
    ),
}


def real_wheel(key):
    """A wheel from the package index, by name and hash, kept in torchkiln's cache."""
    name, sha256 = REAL_WHEELS[key]

    def fetch(folder):
        page = f"{mirrors.pip_mirrors().index_url}/{name.partition('-')[0]}/"
        link = next(link for link in package_pages.links(page) if download.file_name(link) == name)
        download.fetch(link, folder / name, sha256=sha256)

    return cache.entry("samples", sha256[:16], fetch) / name


class Binaries:
    """Compiles with the gcc and the nvcc that torchkiln's own builds use. Each file is made once."""

    def __init__(self, folder):
        self.folder = folder
        self.gxx = compilers.gcc(11, "2.28", platforms.host()).programs["g++"]

    @cached_property
    def toolkit(self):
        return sources.choose(cuda_of("cu130"), ["nvcc"], None).fetch().path

    def library(self, source, *flags, name="_C.so"):
        command = [self.gxx, "-shared", "-fPIC", "-O1", "-Wl,--no-as-needed", f"-Wl,-soname,{name}"]
        return self._make(name, "source.cpp", source, command, flags)

    def nvcc(self, name, *flags, source=KERNEL):
        command = [self.toolkit / "bin/nvcc", "-ccbin", self.gxx, "-Xcompiler", "-fPIC"]
        return self._make(name, "source.cu", source, command, flags)

    def kernels(self, archs=ALL_ARCHS, *flags, source=KERNEL):
        """An object with a fatbin. `archs` is like "80 90a ptx90"; none means nvcc's default."""
        ptx = self.nvcc("kernel.ptx", "-ptx", "-arch=compute_75", source=source)
        codes = [
            f"-gencode=arch=compute_{number},code={'compute' if arch != number else 'sm'}_{number}"
            for arch in archs.split()
            for number in [arch.removeprefix("ptx")]
        ]
        # Starting from PTX spares parsing CUDA's headers once for each arch.
        command = [self.toolkit / "bin/nvcc", "-ccbin", self.gxx, "-fatbin"]
        fatbin = self._make("kernel.fatbin", "source.ptx", ptx.read_text(), command, (*codes, *flags))
        assembly = f'.section .nv_fatbin,"a"\n.balign 8\n.incbin "{fatbin}"\n.section .note.GNU-stack,""\n'
        return self._make("kernels.o", "source.s", assembly, [self.gxx, "-c"], ())

    def extension(self, *flags, calls='c10::warn("x"); at::relu(1);', links=("c10", "torch_cpu"), abi=1):
        """A library that calls into the small torch below."""
        source = f'{TORCH_HEADER}extern "C" void run() {{ {calls} }}'
        libraries = [self.torch_libraries(abi)[link] if isinstance(link, str) else link for link in links]
        return self.library(source, f"-D_GLIBCXX_USE_CXX11_ABI={abi}", *libraries, *flags)

    def torch_libraries(self, abi=1):
        """Libraries with torch's names and a few of its symbols, where a real torch would take gigabytes."""
        c10 = self.library(
            TORCH_HEADER
            + "c10::Error::Error(SourceLocation, std::string) {} void c10::warn(const std::string&) {}",
            f"-D_GLIBCXX_USE_CXX11_ABI={abi}",
            name="libc10.so",
        )
        cpu = "namespace at { int relu(int x) { return x; } } "
        cpu += 'extern "C" int aoti_torch_dtype_float32() { return 6; }'
        found = {"c10": c10, "torch_cpu": self.library(cpu, c10, name="libtorch_cpu.so")}
        for key, name, source in (
            (
                "c10_cuda",
                "libc10_cuda.so",
                "namespace c10 { namespace cuda { int device_count() { return 0; } } }",
            ),
            (
                "torch_cuda",
                "libtorch_cuda.so",
                "namespace at { namespace cuda { int blas_handle() { return 0; } } }",
            ),
            ("cudart", "libcudart.so.13", 'extern "C" int cudaGetLastError() { return 0; }'),
        ):
            found[key] = self.library(source, name=name)
        return {**found, "torch": self.library("", found["torch_cpu"], name="libtorch.so")}

    def install_torch(self, site, version="2.11.0+cu130", abi=1, archs="sm_75 sm_80 sm_90", fails=None):
        variant = version.partition("+")[2]
        folder = site / "torch"
        (folder / "lib").mkdir(parents=True)
        found = {
            k: path for k, path in self.torch_libraries(abi).items() if variant != "cpu" or "cuda" not in k
        }
        bindings = self.library(
            "", *found.values(), "-Wl,--disable-new-dtags,-rpath,$ORIGIN", name="libtorch_python.so"
        )
        for path in (*found.values(), bindings):
            # As in torch's own wheels, the file's name has a hash and its SONAME has none.
            shutil.copy(path, folder / "lib" / path.name.replace("cudart", "cudart-0a1b2c3d"))
        (folder / "version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda_version(variant)!r}\n")
        (folder / "__init__.py").write_text(
            fails or TORCH_PACKAGE.format(version=version, archs=archs, abi=abi)
        )
        return site

    def _make(self, name, source_name, source, command, flags):
        words = [str(word) for word in (*command, source_name, *flags, "-o", name)]
        folder = self.folder / hashlib.sha256(repr((source, words)).encode()).hexdigest()[:16]
        if not (folder / name).exists():
            folder.mkdir(exist_ok=True)
            (folder / source_name).write_text(source)
            done = subprocess.run(
                words, cwd=folder, capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"}
            )
            assert done.returncode == 0, done.stderr
        return folder / name


def record(variant="cu130", torch="2.11.0", **changes):
    fields = {
        "name": "ext",
        "version": "1.0",
        "cell": spec_of("ext", torch, variant, "3.11"),
        "source_sha256": "0" * 64,
        "recipe": {},
        "builder": "native",
        "torch": f"{torch}+{variant}",
        "cxx11_abi": True,
        "compilers": {"nvcc": "13.0.88"},
    }
    return BuildRecord(**{**fields, **changes})


def wheel(folder, files, version=LABELLED, *, requires=("torch==2.11.*",), tag=TAG, record=None, name="ext"):
    members = {**_contents(files), **_dist_info(name, version, requires, tag, record)}
    members[f"{name}-{version}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in members).encode()
    path = folder / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    return path


def conda_package(
    folder, files, *, build="cu130_torch2.11_py311_0", depends=("pytorch 2.11.* cuda*",), old=False
):
    inside = {**_contents(files), **_dist_info("ext", "1.0", (), TAG, None)}
    package = {f"lib/python3.11/site-packages/{path}": content for path, content in inside.items()}
    index = {"name": "ext", "version": "1.0", "build": build, "depends": list(depends)}
    info = {"info/index.json": json.dumps(index).encode()}
    path = folder / f"ext-1.0-{build}{'.tar.bz2' if old else '.conda'}"
    if old:
        path.write_bytes(_tar({**info, **package}, "w:bz2"))
        return path
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", '{"conda_pkg_format_version": 2}')
        for part, members in (("pkg", package), ("info", info)):
            archive.writestr(f"{part}-ext-1.0-{build}.tar.zst", zstandard.compress(_tar(members, "w")))
    return path


def _contents(files):
    return {
        path: source if isinstance(source, bytes) else source.read_bytes() for path, source in files.items()
    }


def _dist_info(name, version, requires, tag, record):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    texts = {
        "METADATA": "\n".join([*lines, *(f"Requires-Dist: {line}" for line in requires)]) + "\n",
        "WHEEL": f"Wheel-Version: 1.0\nTag: {tag}\n",
        **({BuildRecord.FILE: json.dumps(to_json(record))} if record else {}),
    }
    return {f"{name}-{version}.dist-info/{file}": text.encode() for file, text in texts.items()}


def _tar(members, mode):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as tar:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return packed.getvalue()
