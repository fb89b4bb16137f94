"""What a shared library is, by its name."""

import re
from collections.abc import Iterable

from torchkiln.binary.elf import Elf
from torchkiln.model import manylinux
from torchkiln.model.versions import numbers

# auditwheel and torch's release scripts put a hash into the name of each library that they copy.
_HASH = re.compile(r"[-.][0-9a-f]{8}(?=[-.])")
_TORCH = re.compile(
    r"lib(c10|torch|shm|caffe2_nvrtc)(_(cpu|cuda|cuda_\w+|python|global_deps|nvshmem|hip|xpu))?"
)
_DRIVER = re.compile(r"libcuda|libnvidia-[\w-]+|libnvcuvid")
# Each CUDA library's stem, and how the names of its symbols start.
_CUDA_SYMBOLS = {
    r"libcudart": r"_*cuda[A-Z]",
    r"libcublas(Lt)?": r"cublas",
    r"libcudnn\w*": r"cudnn|_ZN5cudnn",
    r"libcufftw?": r"cufft|fftw",
    r"libcufile\w*": r"cuFile",
    r"libcupti": r"cupti",
    r"libcurand": r"curand",
    r"libcusolver(Mg)?": r"cusolver",
    r"libcusparse(Lt)?": r"cusparse",
    r"libnccl": r"p?nccl",
    r"libnpp[a-z]+": r"npp",
    r"libnvJitLink": r"_*nvJitLink",
    r"libnvToolsExt": r"nvtx",
    r"libnvjpeg": r"nvjpeg",
    r"libnvrtc(-builtins)?": r"nvrtc",
    r"libnvshmem_host": r"(_Z\d+)?nvshmem",
}
# The libraries whose soname counts along with CUDA's major version.
_CUDA_MAJOR = re.compile(
    r"lib(?:cudart|cublas|cublasLt|cupti|npp[a-z]+|nvJitLink|nvjpeg|nvrtc)\.so\.(\d{1,2})\b"
)
# What every manylinux system has, as auditwheel's policies list it, with the loader and OpenMP.
_SYSTEM = re.compile(
    r"lib(GL|ICE|SM|X11|Xext|Xrender|anl|atomic|c|dl|expat|gcc_s|glib-2\.0|gobject-2\.0|gomp|gthread-2\.0"
    r"|m|mvec|nsl|pthread|resolv|rt|stdc\+\+|util|z)\.so\.\d|ld-linux[\w-]*\.so\.\d|ld64\.so\.\d"
)
_NAMED = {"CXXABI_TM_1": "2.17", "CXXABI_FLOAT128": "2.24", "GLIBC_ABI_DT_RELR": "2.36"}
_VERSION = re.compile(r"(GLIBC|GLIBCXX|CXXABI|GCC)_(\d{1,4}(?:\.\d{1,4})*)", re.ASCII)


def unhashed(name: str) -> str:
    """`libgomp-a34b3233.so.1` as `libgomp.so.1`."""
    return _HASH.sub("", name)


def stem(name: str) -> str:
    """`libgomp-a34b3233.so.1` as `libgomp`."""
    return unhashed(name.rpartition("/")[2]).partition(".")[0]


def is_torch(name: str) -> bool:
    return _TORCH.fullmatch(stem(name)) is not None


def is_torch_cuda(name: str) -> bool:
    """One of torch's own libraries that only its CUDA builds have."""
    return is_torch(name) and any(word in stem(name) for word in ("cuda", "nvrtc", "nvshmem"))


def is_driver(name: str) -> bool:
    return _DRIVER.fullmatch(stem(name)) is not None


def is_toolkit(name: str) -> bool:
    """One of the CUDA libraries that NVIDIA ships apart from the driver."""
    return symbol_pattern(name) is not None and not is_driver(name)


def is_cuda(name: str) -> bool:
    return is_torch_cuda(name) or is_toolkit(name) or is_driver(name)


def is_openmp(name: str) -> bool:
    return stem(name) in ("libgomp", "libiomp5", "libomp")


def is_system(name: str) -> bool:
    return _SYSTEM.fullmatch(name) is not None


def cuda_major(name: str) -> int | None:
    match = _CUDA_MAJOR.match(unhashed(name))
    return int(match[1]) if match else None


def symbol_pattern(name: str) -> str | None:
    """How the symbols of a CUDA library start."""
    word = stem(name)
    if word == "libcuda":
        return r"cu[A-Z]"
    return next((start for library, start in _CUDA_SYMBOLS.items() if re.fullmatch(library, word)), None)


def oldest_policy(elves: Iterable[Elf]) -> str:
    """The glibc of the oldest manylinux tag that they all fit, "2.17" at the oldest."""
    needed = max((numbers(glibc) for elf in elves for glibc in needed_glibcs(elf).values()), default=())
    fitting = (
        policy for policy in manylinux.policies() if numbers(policy) >= max(needed, numbers(manylinux.OLDEST))
    )
    return next(fitting, ".".join(map(str, needed[:2])))


def needed_glibcs(elf: Elf) -> dict[str, str]:
    """For each version asked of the system's libraries, the glibc of the first manylinux that has it."""
    found = {}
    for library, versions in elf.versions.items():
        for version in versions if is_system(library) else ():
            if version in _NAMED:
                found[version] = _NAMED[version]
            elif (match := _VERSION.fullmatch(version)) and (match[1] != "GCC" or elf.machine == "x86_64"):
                found[version] = manylinux.first_with(match[1], match[2])
    return found
